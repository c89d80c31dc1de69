from django.apps import AppConfig
from django.db.models.signals import post_delete, post_save


class UsageConfig(AppConfig):
    name = "jobs.usage"

    def ready(self) -> None:
        from jobs.models import GpuUse
        from jobs.usage.budgets import note_change
        from jobs.usage.ledger import record_late_readings
        from jobs.usage.models import Budget

        post_save.connect(record_late_readings, GpuUse)
        post_save.connect(note_change, Budget)
        post_delete.connect(note_change, Budget)
