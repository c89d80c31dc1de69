from django.apps import AppConfig


class DashboardConfig(AppConfig):
    name = "dashboard"

    def ready(self) -> None:
        from dashboard.celery import app

        app.set_default()  # the app that fleet.broker uses, in every thread
