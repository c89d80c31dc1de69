from datetime import datetime

from django.db import transaction

from fleet.actions.targets import Subject, Targets, Verb
from fleet.models import Action, ChangeCounter, Provider, Quota
from fleet.polling.quotas import store_quotas
from fleet.providers.base import Ability, Adapter, Evidence, Order, Plan


class QuotaTargets(Targets[Quota]):
    name = "quota"
    model = Quota
    verbs = (Verb("set_quota", "Set quota"), Verb("set_cycle", "Set cycle"))

    def subject(self, target: Quota) -> Subject:
        return Subject(target.provider, str(target), owner=None)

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
