from typing import TYPE_CHECKING

from django.apps import AppConfig

from dashboard.alerts.registry import Step, register_step

if TYPE_CHECKING:
    from dashboard.alerts.context import EvaluationContext, EvaluationLease


class ReservationRequestsConfig(AppConfig):
    name = "dashboard.reservation_requests"

    def ready(self) -> None:
        register_step(Step("reservation_requests", ("nodes", "actions", "reservations"), _follow_up))


def _follow_up(lease: "EvaluationLease", context: "EvaluationContext") -> None:
    from dashboard.reservation_requests.outcomes import follow_up  # late, or every command would load all of alerts

    follow_up(lease, context)
