from datetime import timedelta

from django.utils import timezone

from dashboard.reclaim.models import Case
from dashboard.tasks import prune
from jobs.models import Attempt


def test_a_case_with_a_stop_is_kept_as_long_as_actions_and_one_without_for_90_days(provider):
    attempt, now = Attempt.objects.get(), timezone.now()
    common = {"trial": False, "job": attempt.job, "attempt": attempt, "gpus": 1, "idle_since": now}
    Case.objects.create(outcome="open", **common)
    for days in (89, 91, 731):
        then = now - timedelta(days=days)
        Case.objects.create(outcome=f"stopped {days}", closed_at=then, stopped_at=then, **common)
        Case.objects.create(outcome=f"closed {days}", closed_at=then, **common)
    prune()
    assert set(Case.objects.values_list("outcome", flat=True)) == {"open", "closed 89", "stopped 89", "stopped 91"}
