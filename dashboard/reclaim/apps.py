from typing import TYPE_CHECKING

from django.apps import AppConfig

from dashboard.alerts.registry import Step, register_step

if TYPE_CHECKING:
    from dashboard.alerts.context import EvaluationContext, EvaluationLease
    from fleet.models import Action


class ReclaimConfig(AppConfig):
    name = "dashboard.reclaim"

    def ready(self) -> None:
        from fleet.actions.engine import register_last_check

        register_step(Step("reclaim", ("metrics", "jobs", "actions", "deliveries"), _review_cases))
        register_last_check("reclaim", _check_stop)


# These two import late, or every command would load all of alerts and reclaim.


def _review_cases(lease: "EvaluationLease", context: "EvaluationContext") -> None:
    from dashboard.reclaim.evaluation import review_cases

    review_cases(lease, context)


def _check_stop(action: "Action") -> None:
    from dashboard.reclaim.evaluation import check_stop

    check_stop(action)
