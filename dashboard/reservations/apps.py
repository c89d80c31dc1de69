from typing import TYPE_CHECKING

from django.apps import AppConfig

from dashboard.alerts.registry import Step, register_step

if TYPE_CHECKING:
    from dashboard.alerts.context import EvaluationContext, EvaluationLease
    from fleet.models import Action


class ReservationsConfig(AppConfig):
    name = "dashboard.reservations"

    def ready(self) -> None:
        from fleet.actions.engine import register_last_check
        from fleet.reservations import CORDON_SOURCE

        register_step(Step("cordons", ("nodes", "actions"), _cordon_ahead))
        register_step(Step("reservations", ("nodes", "actions"), _announce))
        register_last_check(CORDON_SOURCE, _check_cordon)


# These import late, or every command would load all of alerts.


def _cordon_ahead(lease: "EvaluationLease", context: "EvaluationContext") -> None:
    from dashboard.reservations.cordons import cordon_ahead

    cordon_ahead(lease, context)


def _announce(lease: "EvaluationLease", context: "EvaluationContext") -> None:
    from dashboard.reservations.notices import announce

    announce(lease, context)


def _check_cordon(action: "Action") -> None:
    from dashboard.reservations.cordons import check_cordon

    check_cordon(action)
