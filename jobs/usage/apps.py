from django.apps import AppConfig
from django.conf import settings
from django.db.models.signals import post_delete, post_save


class UsageConfig(AppConfig):
    name = "jobs.usage"

    def ready(self) -> None:
        from fleet.config import provider_deleting, providers_joined
        from fleet.models import Identity
        from fleet.node_intervals import nodes_added
        from jobs.models import GpuUse
        from jobs.usage import ledger, people
        from jobs.usage.budgets import note_change
        from jobs.usage.models import Budget

        nodes_added.connect(ledger.name_models)
        providers_joined.connect(ledger.check_cluster)
        provider_deleting.connect(ledger.hand_over)
        post_save.connect(ledger.meter_one, GpuUse)
        post_save.connect(note_change, Budget)
        post_delete.connect(note_change, Budget)
        for model in (settings.AUTH_USER_MODEL, Identity):
            post_save.connect(people.note_change, model)
            post_delete.connect(people.note_change, model)
