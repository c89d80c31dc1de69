"""What the action engine needs to know about each kind of target, and the kinds that this app has: nodes and quotas."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from django.db import models, transaction

from fleet.models import Action, ActionPart, ChangeCounter, Node, Provider, Quota
from fleet.node_intervals import note_gaps
from fleet.permissions import Actor
from fleet.polling.stores import store_nodes, store_quotas
from fleet.providers.base import Ability, Adapter, Evidence, Order, Plan
from fleet.providers.errors import told

T = TypeVar("T", bound=models.Model)

NODE_LEFT = "The node has left the cluster."


class Refusal(Exception):
    """An action that is not accepted, or not sent. `status` is the HTTP status that says so."""

    status = 409

    @property
    def explanation(self) -> str:
        """As it was given, so that a `Message` keeps its detail."""
        return self.args[0] if self.args else ""


class KeyReused(Refusal):
    """The request differs from an earlier one with the same idempotency key."""

    def __init__(self, earlier: Action) -> None:
        super().__init__(f"This idempotency key was used for another request: action {earlier.pk}.")
        self.earlier = earlier


class Forbidden(Refusal):
    status = 403


class Invalid(Refusal):
    status = 422


@dataclass(frozen=True)
class Verb:
    name: str
    label: str
    destructive: bool = False
    needs_reason: bool = False
    adds_up: bool = False  # asking twice means twice as much
    whole_group: bool = False  # it is about the target's group, so the target's own attempt does not matter
    in_bulk: bool = True
    makes_job: bool = False  # its evidence can show a new job
    own_params: tuple[str, ...] = ()  # those that `Targets.validate` checks


class Subject(msgspec.Struct, frozen=True):
    """Whose a target is, and which attempt of it an action would be bound to."""

    provider: Provider
    label: str
    owner: str | None
    project: str
    attempt: str = ""
    group: str = ""


class Targets(ABC, Generic[T]):
    """One kind of target. Each app registers its own at start-up."""

    name: ClassVar[str]
    verbs: ClassVar[tuple[Verb, ...]]
    model: type[T]

    def verb(self, name: str) -> Verb | None:
        return next((verb for verb in self.verbs if verb.name == name), None)

    @property
    def bulk_verbs(self) -> list[Verb]:
        return [verb for verb in self.verbs if verb.in_bulk]

    def locked(self, target: T) -> T:
        """The target as it is stored now. The lock makes simultaneous requests for it run one after the other."""
        return self.model._base_manager.select_for_update(no_key=True).get(pk=target.pk)

    def why_closed(self, target: T, provider: Provider) -> str:
        return provider.why_no_actions

    @abstractmethod
    def subject(self, target: T) -> Subject: ...

    def prefetch(self, targets: Sequence[T]) -> None:
        """Loads for all of them at once what `abilities` would ask for each."""

    @abstractmethod
    def abilities(self, adapter: Adapter, target: T) -> dict[str, Ability]: ...

    def applies(self, target: T, verb: str) -> bool:
        """False if a blocked button for it would only be clutter, as Unhold is on a job that is not held."""
        return True

    def why_forbidden(self, actor: Actor, target: T, verb: str) -> str:
        """Why this person may not use this verb on it, though they may act on it."""
        return ""

    def validate(self, actor: Actor, target: T, verb: str, params: Mapping[str, Any]) -> None:
        """Raises a Refusal if the parameters are not acceptable."""

    def bind(self, actor: Actor, action: Action, target: T) -> list[ActionPart]:
        """The last check of a request, which may raise a Refusal. Returns the parts of an action on many jobs."""
        return []

    def carry_out_here(self, action: Action, target: T) -> str:
        """For what only gpudeck keeps: does it in the request's transaction, and returns the outcome. Else empty."""
        return ""

    # A kind implements these two, unless it registers a `Run` of its own.

    def plan(self, adapter: Adapter, action: Action, order: Order, target: T) -> Plan:
        """Reads the target again, and raises a Refusal if it is no longer what the person saw."""
        raise NotImplementedError

    def check(self, adapter: Adapter, action: Action, order: Order, target: T) -> Evidence:
        """Reads the target back, to see whether the action has taken effect."""
        raise NotImplementedError

    @abstractmethod
    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        """Stores what `check` read."""

    def note_effect(self, action: Action, evidence: Evidence) -> int | None:
        """Called once the evidence is stored, if it confirms the action. Returns the id of a job that was made."""
        return None


_registered: dict[str, Targets[Any]] = {}


def register_targets(targets: Targets[Any]) -> None:
    _registered[targets.name] = targets


def targets_named(name: str) -> Targets[Any]:
    return _registered[name]


def targets_of(target: models.Model) -> Targets[Any]:
    return next(targets for targets in _registered.values() if isinstance(target, targets.model))


def require(abilities: Mapping[str, Ability], verb: str, *, admin: bool = False) -> Ability:
    blocked = abilities[verb].blocked if verb in abilities else "This action does not apply here."
    if blocked:
        raise Refusal(told(blocked, admin=True) if admin else blocked)
    return abilities[verb]


def _outage(since: datetime | None) -> str:
    """A resume is bound to the outage that the person saw, as a job's action is to an attempt."""
    return str(int(since.timestamp())) if since else "none"


class NodeTargets(Targets[Node]):
    name = "node"
    model = Node
    verbs = (Verb("drain", "Drain", needs_reason=True), Verb("resume", "Resume"))

    def subject(self, target: Node) -> Subject:
        return Subject(target.provider, target.name, owner=None, project="", attempt=_outage(target.reason_at))

    def abilities(self, adapter: Adapter, target: Node) -> dict[str, Ability]:
        abilities = adapter.node_abilities(target.as_report())
        return dict.fromkeys(abilities, Ability(NODE_LEFT)) if target.retired_at else abilities

    def plan(self, adapter: Adapter, action: Action, order: Order, target: Node) -> Plan:
        node = adapter.read_node(target.name)
        if node is None:
            raise Refusal(NODE_LEFT)
        require(adapter.node_abilities(node), order.verb)
        if order.verb == "resume" and action.attempt != _outage(node.reason_at):
            raise Refusal(f"The node has been taken out of service again since, with the reason: {node.reason}.")
        return adapter.plan_node(order, node)

    def check(self, adapter: Adapter, action: Action, order: Order, target: Node) -> Evidence:
        return adapter.check_node(order, target.name)

    @transaction.atomic
    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        provider.lock()
        note_gaps(provider.pk, observed_at)
        if store_nodes(provider, evidence.nodes, observed_at):
            ChangeCounter.bump("nodes")

    @transaction.atomic
    def note_effect(self, action: Action, evidence: Evidence) -> None:
        if action.verb == "drain":
            action.provider.lock()
            Node.objects.filter(pk=action.target_id).update(drained_by=action.actor, drain_reason=action.reason)
            ChangeCounter.bump("nodes")


class QuotaTargets(Targets[Quota]):
    name = "quota"
    model = Quota
    verbs = (Verb("set_quota", "Set quota"), Verb("set_cycle", "Set cycle"))

    def subject(self, target: Quota) -> Subject:
        return Subject(target.provider, str(target), owner=None, project="")

    def abilities(self, adapter: Adapter, target: Quota) -> dict[str, Ability]:
        return adapter.quota_abilities(target.as_report())

    def plan(self, adapter: Adapter, action: Action, order: Order, target: Quota) -> Plan:
        return adapter.plan_quota(order, target.as_report())

    def check(self, adapter: Adapter, action: Action, order: Order, target: Quota) -> Evidence:
        return adapter.check_quota(order, target.as_report(), action.expect)

    @transaction.atomic
    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        provider.lock()
        if store_quotas(provider, evidence.quotas, observed_at):
            ChangeCounter.bump("quotas")
