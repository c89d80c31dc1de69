"""Starting a new server, which is an action on its provider."""

from datetime import datetime

from fleet.actions.targets import Subject, Targets, Verb, targets_named
from fleet.models import Action, Provider
from fleet.providers.base import Ability, Adapter, Evidence, Order, Plan
from fleet.providers.registry import kinds


class ProviderTargets(Targets[Provider]):
    name = "provider"
    model = Provider
    verbs = (Verb("start_server", "Start a server"),)

    def subject(self, target: Provider) -> Subject:
        return Subject(target, target.name, target.offline_adapter().token_owner() if target.kind in kinds() else None)

    def abilities(self, adapter: Adapter, target: Provider) -> dict[str, Ability]:
        return adapter.provider_abilities()

    def plan(self, adapter: Adapter, action: Action, order: Order, target: Provider) -> Plan:
        return adapter.plan_provider(order)

    def check(self, adapter: Adapter, action: Action, order: Order, target: Provider) -> Evidence:
        return adapter.check_provider(order, action.expect)

    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        targets_named("job").store(provider, evidence, observed_at)
