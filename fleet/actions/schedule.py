"""Beat's part: nudging the actions that have work left, and failing those that waited too long."""

from datetime import timedelta

from django.utils import timezone

from fleet import leases
from fleet.broker import ACTION_QUEUE, drop_oldest, nudge_action
from fleet.models import Action, ActionState, ChangeCounter

SWEEP_AFTER = timedelta(seconds=2)
MAX_WAIT = timedelta(minutes=5)
TOO_LATE = "It could not be sent within five minutes, so it was dropped. Nothing was sent."
PER_SWEEP = 50
KEPT_NUDGES = 1000


def sweep_actions() -> None:
    now = timezone.now()
    due = Action.objects.filter(leases.unleased(), due_at__lte=now)
    found = due.order_by("due_at").values_list("pk", "state", "requested_at")[:PER_SWEEP]
    for pk, state, requested_at in found:
        row = due.filter(pk=pk, state=state)
        if state == ActionState.REQUESTED and now - requested_at > MAX_WAIT:
            if row.update(state=ActionState.FAILED, message=TOO_LATE, finished_at=now, due_at=None, lease=""):
                ChangeCounter.bump("actions")
        elif row.update(due_at=now + 2 * SWEEP_AFTER) and not nudge_action(pk):
            return
    if found:
        drop_oldest(ACTION_QUEUE, keep=KEPT_NUDGES)
