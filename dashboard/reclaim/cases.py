"""Who may see a case, how one is closed, and what its messages say."""

from datetime import datetime

from django.db.models import Q, QuerySet
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.kinds import STOPS
from dashboard.alerts.models import Delivery, format_time
from dashboard.alerts.notifications import Anonymous, Message, counted, job_noun, job_title
from dashboard.links import link
from dashboard.reclaim.models import Case, Policy
from fleet.actions.request import withdraw_action
from fleet.permissions import Actor
from fleet.providers.utils.text import duration


def visible_cases(actor: Actor) -> QuerySet[Case]:
    """Operators see all. Others see those in which they were warned."""
    return Case.objects.filter(Q() if actor.is_operator else Q(first_warning__user=actor.user_id))


def withdraw_stop(case: Case, why: str) -> bool:
    """True if no stop is on its way any more. The case must be locked, and saved afterwards."""
    if case.action is None:
        return True
    if not withdraw_action(case.action, why):
        return False
    case.action = case.stopped_at = case.saved_gpu_hours = None
    return True


def close(case: Case, outcome: str) -> None:
    warnings = Delivery.objects.filter(pk__in=[case.first_warning_id, case.second_warning_id])
    notifications.drop(warnings, "The warning no longer applied.")
    case.closed_at, case.outcome, case.held_back = timezone.now(), outcome, ""
    case.save()


def _page(case: Case) -> str:
    return link("job", case.job_id)


def warning_message(case: Case, policy: Policy, owner: User, stop_at: datetime, *, last: bool) -> Message:
    press = "press" if owner.as_actor().can_act else "ask an operator to press"
    subject = f"{'Last warning' if last else 'Warning'}: {job_title(case.job)} is idle and will be stopped"
    body = (
        f"It holds {counted(case.gpus, 'GPU')} on {case.job.provider.name}, idle since {format_time(case.idle_since)}. "
        f"If that goes on, it will be stopped at {format_time(stop_at)} or soon after.\n"
        f'If you still need it, {press} "Still need it" on its page, which keeps it for {duration(policy.snooze)}.'
    )
    return Message("reclaim", subject, body, _page(case), "Its page")


def stopped_message(case: Case) -> Message:
    held = (
        f"It held {counted(case.gpus, 'GPU')} on {case.job.provider.name}, idle since {format_time(case.idle_since)}."
    )
    body = f"{held} Its owner, {case.job.owner}, was warned twice."
    return _stop_message(case, "was stopped for being idle", body, held)


def not_stopped_message(case: Case) -> Message:
    return _stop_message(case, "is idle, and its stop was not confirmed", case.held_back, "")


def _stop_message(case: Case, what: str, body: str, anonymous_body: str) -> Message:
    anonymous = Anonymous(f"A {job_noun(case.job)} on {case.job.provider.name} {what}", anonymous_body, _page(case))
    return Message(STOPS.name, f"{job_title(case.job)} {what}", body, _page(case), anonymous=anonymous)
