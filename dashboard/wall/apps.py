from django.apps import AppConfig

from dashboard.runtime.logging import hide_links_in_logs


class WallConfig(AppConfig):
    name = "dashboard.wall"

    def ready(self) -> None:
        hide_links_in_logs()
