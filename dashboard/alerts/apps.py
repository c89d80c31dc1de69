from typing import TYPE_CHECKING

from django.apps import AppConfig

if TYPE_CHECKING:
    from fleet.models import Action


class AlertsConfig(AppConfig):
    name = "dashboard.alerts"

    def ready(self) -> None:
        from fleet.actions.engine import register_last_check

        register_last_check("reclaim", _check_stop)


def _check_stop(action: "Action") -> None:
    from dashboard.alerts.reclaim.last_check import check_stop  # late, or every command would load all of reclaim

    check_stop(action)
