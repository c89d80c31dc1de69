from django.apps import AppConfig

from dashboard.runtime.logging import redact_wall_links_in_logs


class WallConfig(AppConfig):
    name = "dashboard.wall"

    def ready(self) -> None:
        redact_wall_links_in_logs()
