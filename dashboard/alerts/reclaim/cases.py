"""Ending a case, and what its messages say."""

from datetime import datetime

from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts.checks.findings import count, named, noun
from dashboard.alerts.delivery import outbox
from dashboard.alerts.delivery.outbox import Anonymous, Message
from dashboard.alerts.kinds import STOPS
from dashboard.alerts.models import Case, Delivery, Policy
from dashboard.alerts.moments import clock
from dashboard.links import link
from fleet.actions.request import withdraw_action
from fleet.providers.utils.text import duration


def take_back_stop(case: Case, why: str) -> bool:
    """True if no stop is on its way any more. The case must be locked, and saved afterwards."""
    if case.action is None:
        return True
    if not withdraw_action(case.action, why):
        return False
    case.action = case.stopped_at = case.saved_gpu_hours = None
    return True


def close(case: Case, outcome: str) -> None:
    warnings = Delivery.objects.filter(pk__in=[case.first_warning_id, case.second_warning_id])
    outbox.drop(warnings, "The warning no longer applied.")
    case.closed_at, case.outcome, case.held_back = timezone.now(), outcome, ""
    case.save()


def _page(case: Case) -> str:
    return link("job", case.job_id)


def warning(case: Case, policy: Policy, owner: User, stop_at: datetime, *, last: bool) -> Message:
    press = "press" if owner.as_actor().can_act else "ask an operator to press"
    subject = f"{'Last warning' if last else 'Warning'}: {named(case.job)} is idle and will be stopped"
    body = (
        f"It holds {count(case.gpus, 'GPU')} on {case.job.provider.name}, idle since {clock(case.idle_since)}. "
        f"If that goes on, it will be stopped at {clock(stop_at)} or soon after.\n"
        f'If you still need it, {press} "Still need it" on its page, which keeps it for {duration(policy.snooze)}.'
    )
    return Message("reclaim", subject, body, _page(case), "Its page")


def stopped(case: Case) -> Message:
    held = f"It held {count(case.gpus, 'GPU')} on {case.job.provider.name}, idle since {clock(case.idle_since)}."
    body = f"{held} Its owner, {case.job.owner}, was warned twice."
    return _of_stop(case, "was stopped for being idle", body, held)


def not_stopped(case: Case) -> Message:
    return _of_stop(case, "is idle, and its stop was not confirmed", case.held_back, "")


def _of_stop(case: Case, what: str, body: str, anonymous_body: str) -> Message:
    anonymous = Anonymous(f"A {noun(case.job)} on {case.job.provider.name} {what}", anonymous_body, _page(case))
    return Message(STOPS.name, f"{named(case.job)} {what}", body, _page(case), anonymous=anonymous)
