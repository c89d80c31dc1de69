from typing import TYPE_CHECKING

from django.apps import AppConfig

from dashboard.alerts.registry import Step, register_step

if TYPE_CHECKING:
    from dashboard.alerts.context import EvaluationContext, EvaluationLease
    from dashboard.alerts.models import Delivery
    from fleet.models import Action


class ReclaimConfig(AppConfig):
    name = "dashboard.reclaim"

    def ready(self) -> None:
        from dashboard.alerts.secret_links import register_secret_link
        from dashboard.reclaim.models import WARNING_TOPIC
        from fleet.actions.engine import register_last_check

        register_step(Step("reclaim", ("metrics", "jobs", "actions", "deliveries"), _review_cases))
        register_last_check("reclaim", _check_stop)
        register_secret_link(WARNING_TOPIC, _link_in_mail)


# These import late, or every command would load all of alerts and reclaim.


def _review_cases(lease: "EvaluationLease", context: "EvaluationContext") -> None:
    from dashboard.reclaim.evaluation import review_cases

    review_cases(lease, context)


def _check_stop(action: "Action") -> None:
    from dashboard.reclaim.evaluation import check_stop

    check_stop(action)


def _link_in_mail(delivery: "Delivery") -> str:
    from dashboard.reclaim.keep_links import link_in_mail

    return link_in_mail(delivery)
