from django.apps import AppConfig
from django.conf import settings


class DashboardConfig(AppConfig):
    name = "dashboard"

    def ready(self) -> None:
        from dashboard.celery import app

        app.set_default()  # the app that fleet.broker uses, in every thread
        if settings.DEMO:
            from fleet.providers.registry import BUILT_IN

            BUILT_IN["slurm"] = "fleet.providers.slurm.simulated:DemoSlurmAdapter"
