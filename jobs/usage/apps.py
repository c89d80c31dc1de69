from django.apps import AppConfig
from django.db.models.signals import post_save


class UsageConfig(AppConfig):
    name = "jobs.usage"

    def ready(self) -> None:
        from jobs.models import GpuUse
        from jobs.usage.ledger import record_late_readings

        post_save.connect(record_late_readings, GpuUse)
