"""Judging a case once more as its stop is sent: after an outage, a worker can get to the stop before any review."""

from django.db import transaction

from dashboard.alerts.models import TOPIC, Case
from dashboard.alerts.reclaim import cases
from dashboard.alerts.reclaim.review import why_not_now
from fleet.actions.targets import Refusal
from fleet.models import Action, ChangeCounter


def check_stop(action: Action) -> None:
    ours = Case.objects.filter(action=action, closed_at=None)
    case = ours.select_related("job").first()
    why = why_not_now(case) if case else "Its case is closed."
    if not why:
        return
    # Taken back, and not just failed: it then counts as no stop, and the next review closes the case or goes on.
    with transaction.atomic():
        if (case := ours.select_for_update().first()) and cases.take_back_stop(case, why):
            case.save()
            ChangeCounter.bump(TOPIC)
    raise Refusal(why)
