from datetime import datetime

from django.db import transaction

from fleet.actions.targets import Refusal, Subject, Targets, Verb, require
from fleet.models import Action, ChangeCounter, Node, Provider
from fleet.polling.nodes import store_nodes
from fleet.providers.base import Ability, Adapter, Evidence, Order, Plan

LEFT = "The node has left the cluster."


def _outage(since: datetime | None) -> str:
    """A resume is bound to the outage that the person saw, as a job's action is to an attempt."""
    return str(int(since.timestamp())) if since else "none"


class NodeTargets(Targets[Node]):
    name = "node"
    model = Node
    verbs = (Verb("drain", "Drain", needs_reason=True), Verb("resume", "Resume"))

    def subject(self, target: Node) -> Subject:
        return Subject(target.provider, target.name, owner=None, attempt=_outage(target.reason_at))

    def abilities(self, adapter: Adapter, target: Node) -> dict[str, Ability]:
        abilities = adapter.node_abilities(target.as_report())
        return dict.fromkeys(abilities, Ability(LEFT)) if target.retired_at else abilities

    def plan(self, adapter: Adapter, action: Action, order: Order, target: Node) -> Plan:
        node = adapter.read_node(target.name)
        if node is None:
            raise Refusal(LEFT)
        require(adapter.node_abilities(node), order.verb)
        if order.verb == "resume" and action.attempt != _outage(node.reason_at):
            raise Refusal(f"The node has been taken out of service again since, with the reason: {node.reason}.")
        return adapter.plan_node(order, node)

    def check(self, adapter: Adapter, action: Action, order: Order, target: Node) -> Evidence:
        return adapter.check_node(order, target.name)

    @transaction.atomic
    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        provider.lock()
        if store_nodes(provider, evidence.nodes, observed_at):
            ChangeCounter.bump("nodes")
