"""Reviewing idle jobs: opening and closing cases, and taking each from warning to second warning to stop.

Whatever changes about a workload or its policy closes its case, so that the warnings start anew.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import cached_property, partial

from django.db import transaction
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.context import EvaluationContext, EvaluationLease
from dashboard.alerts.extensions import attempt_of
from dashboard.alerts.kinds import STOPS
from dashboard.alerts.models import TOPIC, Delivery, DeliveryState, format_time
from dashboard.alerts.notifications import Anonymous, Message, job_noun, job_title, why_unreachable
from dashboard.links import link
from dashboard.reclaim.idleness import Idleness, find_idle
from dashboard.reclaim.models import (
    CASES_TOPIC,
    WARNING_TOPIC,
    Case,
    Mode,
    Policy,
    active_exemptions,
    policy_for,
    why_exempt,
)
from fleet.actions.engine import WATCH_FOR
from fleet.actions.request import offers, request_action, withdraw_action
from fleet.actions.targets import Refusal
from fleet.broker import enqueue_action
from fleet.db import chunks
from fleet.models import Action, ActionState, ChangeCounter, Provider
from fleet.permissions import Actor, Role
from fleet.providers.reports import JobState
from fleet.providers.utils.text import counted, duration
from jobs.models import Job

RECLAIM = Actor(None, "Reclaim policy", Role.OPERATOR)  # no person can have a name with a space
WARN_ANEW_AFTER = timedelta(hours=1)  # when a warning could not be delivered
HOUR = timedelta(hours=1)
DEFERRED_FIELDS = ("held_back", "stop_at", "stopped_at", "saved_gpu_hours")
SAVINGS_STEP = 0.05  # GPU-hours
NO_WINDOW = float(2**31)  # seconds for which nothing has been idle
POLICY_CHANGED = "Its policy changed."


def review_cases(lease: EvaluationLease, context: EvaluationContext) -> None:
    policies = list(Policy.objects.select_related("provider"))
    unclosed = Case.objects.filter(closed_at=None).select_related("job", "action", "first_warning", "second_warning")
    open_cases = list(unclosed)
    windows = [min(item.warn_after, item.later_warn_after) for item in policies if item.mode != Mode.OFF]
    if not (windows or open_cases):
        return
    found = find_idle(context, min(windows, default=NO_WINDOW), [case.attempt_id for case in open_cases])
    providers = Provider.objects.in_bulk()
    for job in [*(case.job for case in open_cases), *(item.job for item in found.values())]:
        job.provider = providers[job.provider_id]
    exempt = set(active_exemptions().values_list("job", flat=True))
    busy = {case.job_id for case in open_cases}
    new = []
    for item in found.values():
        policy = _applicable_policy(policies, item, exempt)
        if isinstance(policy, str) or item.job.pk in busy:
            continue
        if item.since and item.seconds >= policy.windows(from_start=item.from_start)[0]:
            busy.add(item.job.pk)
            new.append(_new_case(policy, item))
    for some in chunks(new):
        with lease.writing(CASES_TOPIC):
            open_cases += Case.objects.bulk_create(some)
    open_cases.sort(key=lambda case: (case.idle_since, case.pk))  # the longest idle is the first to be stopped
    review = Review(lease, context)
    for case in open_cases:
        grounds = _grounds(case, found.get(case.attempt_id), policies, exempt)
        if isinstance(grounds, str):
            CaseReview(review, case).end(grounds)
        else:
            CaseReview(review, case).advance(*grounds)
    review.finish()


def check_stop(action: Action) -> None:
    """Judges a case once more as its stop is sent: after an outage, a worker can get to the stop before any review."""
    ours = Case.objects.filter(action=action, closed_at=None)
    case = ours.select_related("job").first()
    why = _why_not_now(case) if case else "Its case is closed."
    if not why:
        return
    # Withdrawn, and not just failed: it then counts as no stop, and the next review closes the case or goes on.
    with transaction.atomic():
        if (case := ours.select_for_update().first()) and withdraw_stop(case, why):
            case.save()
            ChangeCounter.bump(TOPIC)
            ChangeCounter.bump(CASES_TOPIC)
    raise Refusal(why)


def withdraw_stop(case: Case, why: str) -> bool:
    """True if no stop is on its way any more. The case must be locked, and saved afterwards."""
    if case.action is None:
        return True
    if not withdraw_action(case.action, why):
        return False
    case.action = case.stopped_at = case.saved_gpu_hours = None
    return True


def close_case(case: Case, outcome: str) -> None:
    warnings = Delivery.objects.filter(pk__in=[case.first_warning_id, case.second_warning_id])
    notifications.drop(warnings, "The warning no longer applied.")
    case.closed_at, case.outcome, case.held_back = timezone.now(), outcome, ""
    case.save()


def _why_not_now(case: Case) -> str:
    """Why the job must not be stopped at this moment, from freshly read data."""
    found = find_idle(EvaluationContext(), NO_WINDOW, [case.attempt_id])
    exempt = set(active_exemptions().values_list("job", flat=True))
    grounds = _grounds(case, found.get(case.attempt_id), list(Policy.objects.all()), exempt)
    if isinstance(grounds, str):
        return grounds
    policy, item = grounds
    return item.doubt or (POLICY_CHANGED if item.seconds < policy.windows(from_start=item.from_start)[2] else "")


def _grounds(
    case: Case, item: Idleness | None, policies: Sequence[Policy], exempt: set[int]
) -> tuple[Policy, Idleness] | str:
    """The policy and the idleness that justify the case, or why it is over."""
    if item is None:
        return "The job ended." if case.job.ended else "It was suspended, requeued or is stopping."
    if isinstance(policy := _applicable_policy(policies, item, exempt), str):
        return policy
    return _why_over(case, policy, item) or (policy, item)


def _applicable_policy(policies: Sequence[Policy], item: Idleness, exempt: set[int]) -> Policy | str:
    """The policy, or why there is none."""
    policy = policy_for(policies, item.jobs)
    if policy is None or policy.mode == Mode.OFF:
        return "No policy applies any more."
    if any(job.pk in exempt for job in item.jobs):
        return "It is still needed."
    return why_exempt(policy, item.jobs) or policy


def _new_case(policy: Policy, item: Idleness) -> Case:
    assert item.since
    return Case(
        policy=policy,
        trial=policy.mode == Mode.TRIAL,
        job=item.job,
        job_attempt=attempt_of(item.job),
        attempt=item.attempt,
        gpus=item.gpus,
        idle_since=item.since,
    )


def _why_over(case: Case, policy: Policy, item: Idleness) -> str:
    if (case.policy_id, case.trial) != (policy.pk, policy.mode == Mode.TRIAL):
        return POLICY_CHANGED
    if (case.job_id, case.job_attempt) != (item.job.pk, attempt_of(item.job)):
        return "It was requeued or replaced."
    if case.idle_since != item.since:
        return "It went back to work, or its readings broke off."
    return POLICY_CHANGED if item.seconds < policy.windows(from_start=item.from_start)[0] else ""


class Review:
    """What the cases of one review share, so that only a warning, a stop or an end costs a query of its own."""

    def __init__(self, lease: EvaluationLease, context: EvaluationContext) -> None:
        self.lease, self.context = lease, context
        self.deferred: dict[int, Case] = {}  # with changes that neither warn nor stop, to be stored together

    @cached_property
    def stops(self) -> Counter[tuple[int | None, bool]]:
        """Of the last hour, by policy and by whether they were trials."""
        return Counter(Case.objects.filter(stopped_at__gt=self.context.now - HOUR).values_list("policy", "trial"))

    def finish(self) -> None:
        for some in chunks(list(self.deferred.values())):
            with self.lease.writing(CASES_TOPIC):
                Case.objects.filter(closed_at=None).bulk_update(some, DEFERRED_FIELDS)


class CaseReview:
    """Takes one case a step on, or ends it."""

    def __init__(self, review: Review, case: Case) -> None:
        self.review, self.lease, self.context, self.case = review, review.lease, review.context, case

    def _write(self, change: Callable[[], object]) -> None:
        """Since it was read, a snooze may have closed it, or the last check withdrawn its stop."""
        as_read = Case.objects.filter(pk=self.case.pk, closed_at=None, action=self.case.action_id)
        self.review.deferred.pop(self.case.pk, None)
        with self.lease.writing(CASES_TOPIC):
            if as_read.select_for_update().values("pk").first():
                change()
                self.case.save()

    def _set(self, **values: object) -> None:
        if any(getattr(self.case, name) != value for name, value in values.items()):
            vars(self.case).update(values)
            self.review.deferred[self.case.pk] = self.case

    def _owner(self) -> User | None:
        return self.context.audience.owner(self.case.job.provider, self.case.job.owner)

    def end(self, why: str) -> None:
        case, action = self.case, self.case.action
        if action and (action.state == ActionState.CONFIRMED or _stopped_during_outage(action, case.job)):
            self._write(self._report_stop)
        elif action is None or action.due_at is None:
            case.saved_gpu_hours = None if action else case.saved_gpu_hours
            self._write(partial(close_case, case, f"{case.held_back} {why}" if action else why))
        elif action.state == ActionState.REQUESTED:
            self._write(partial(self._withdraw_and_close, why))

    def _withdraw_and_close(self, why: str) -> None:
        if withdraw_stop(self.case, why):
            close_case(self.case, why)

    def advance(self, policy: Policy, idleness: Idleness) -> None:
        case, owner = self.case, self._owner()
        if case.action:
            self._follow_stop(idleness)
        elif case.stopped_at:
            self._add_up_trial(idleness)
        elif obstacle := idleness.doubt or self._why_no_stop():
            self._set(held_back=obstacle)
        elif case.trial:
            self._run_trial(policy, idleness, self._why_no_warning(owner))
        elif (obstacle := self._why_no_warning(owner)) or owner is None:
            self._set(held_back=obstacle)
        else:
            self._enforce(policy, idleness, owner)

    def _why_no_stop(self) -> str:
        stop = next((offer for offer in offers(RECLAIM, self.case.job) if offer.verb.name == "stop"), None)
        if stop and not stop.blocked and any(param.required for param in stop.params):
            return "Stopping it needs a person's confirmation."
        return stop.blocked if stop else "Its provider cannot stop it."

    def _why_no_warning(self, owner: User | None) -> str:
        why = why_unreachable(owner) if owner else "No active person is linked to its user name."
        return why and f"Its owner cannot be warned. {why}"

    def _enforce(self, policy: Policy, idleness: Idleness, owner: User) -> None:
        """Each wait is counted from when a warning was delivered, so nobody gets less notice than the policy gives."""
        case, now = self.case, self.context.now
        first, second, stop = (timedelta(seconds=item) for item in policy.windows(from_start=idleness.from_start))
        idle = timedelta(seconds=idleness.seconds)
        earliest_stop = now + max(stop - idle, stop - first)
        if idle < first:
            self._set(held_back="")
        elif (warned := self._ensure_warned(policy, owner, "first_warning", earliest_stop)) is None:
            pass
        elif idle < second or now < warned + (second - first):
            self._set(held_back="")
        elif again := self._ensure_warned(policy, owner, "second_warning", now + (stop - second)):
            due = max(case.stop_at or now, warned + (stop - first), again + (stop - second), case.idle_since + stop)
            is_due = idle >= stop and now >= due
            self._set(stop_at=due, held_back=self._why_over_limit(policy) if is_due else "")
            if is_due and not case.held_back:
                self._write(partial(self._stop, policy, idleness))

    def _ensure_warned(self, policy: Policy, owner: User, which: str, stop_at: datetime) -> datetime | None:
        """When this warning reached the owner. It is sent if it has not been."""
        sent: Delivery | None = getattr(self.case, which)
        if sent and sent.user_id == owner.pk:
            if sent.state == DeliveryState.DELIVERED:
                return sent.delivered_at
            if sent.state == DeliveryState.WAITING or self.context.now - sent.created_at < WARN_ANEW_AFTER:
                self._set(held_back=sent.error and f"Its warning has not been delivered. {sent.error}")
                return None
        self._write(partial(self._warn, policy, owner, which, max(stop_at, self.case.stop_at or stop_at)))
        return None

    def _warn(self, policy: Policy, owner: User, which: str, stop_at: datetime) -> None:
        case = self.case
        message = _warning_message(case, policy, owner, stop_at, last=which == "second_warning")
        (delivery,) = notifications.post(message, [owner])
        case.second_warning, case.stop_at, case.held_back = None, stop_at, ""
        setattr(case, which, delivery)

    def _why_over_limit(self, policy: Policy) -> str:
        full = self.review.stops[policy.pk, self.case.trial] >= policy.stops_per_hour
        return f"The policy has made its {counted(policy.stops_per_hour, 'stop')} for this hour." if full else ""

    def _stop(self, policy: Policy, idleness: Idleness) -> None:
        case, now = self.case, self.context.now
        if not Policy.objects.filter(pk=policy.pk, changed_at=policy.changed_at).exists():
            return
        reason = f"All its GPUs were idle for {duration(idleness.seconds)}, and its owner was warned twice."
        try:
            case.action = request_action(
                RECLAIM, case.job, "stop", source="reclaim", reason=reason, attempt=case.job_attempt, enqueue=False
            )
        except Refusal as refusal:
            case.held_back = str(refusal)
            return
        self.review.stops[policy.pk, False] += 1
        case.stopped_at = now
        deadline = min(filter(None, (job.deadline for job in idleness.jobs)), default=None)
        case.stop_at = now
        case.saved_gpu_hours = max(0.0, case.gpus * ((deadline - now) / HOUR)) if deadline else None
        transaction.on_commit(partial(enqueue_action, case.action.pk))

    def _follow_stop(self, idleness: Idleness) -> None:
        case, action = self.case, self.case.action
        assert action
        if action.state == ActionState.CONFIRMED:
            self._write(self._report_stop)
        elif action.state == ActionState.REQUESTED and idleness.doubt:
            self._write(partial(withdraw_stop, case, idleness.doubt))
        elif action.due_at is None and not case.held_back:
            self._write(partial(self._report_failure, action.message))

    def _report_stop(self) -> None:
        close_case(self.case, "It was stopped.")
        recipients = [*filter(None, [self._owner()]), *self.context.audience.recipients(STOPS.name)]
        notifications.post(_stopped_message(self.case), recipients)

    def _report_failure(self, message: str) -> None:
        self.case.held_back = f"Its stop was not confirmed, and is not repeated. {message}"
        self.case.saved_gpu_hours = None
        notifications.post(_not_stopped_message(self.case), self.context.audience.recipients(STOPS.name))

    def _run_trial(self, policy: Policy, idleness: Idleness, unreachable: str) -> None:
        """A job whose owner cannot be warned still counts, since it would be stopped once mail reaches them."""
        window = policy.windows(from_start=idleness.from_start)[2]
        due = self.case.idle_since + timedelta(seconds=window)
        over_limit = self._why_over_limit(policy) if idleness.seconds >= window else ""
        self._set(stop_at=due, held_back=over_limit or unreachable)
        if idleness.seconds >= window and not over_limit:
            self.review.stops[policy.pk, True] += 1
            self._set(stopped_at=self.context.now, saved_gpu_hours=0.0)

    def _add_up_trial(self, idleness: Idleness) -> None:
        """What the stop would have saved: the GPUs' measured idle time since then."""
        case = self.case
        assert case.stopped_at
        read_until = case.idle_since + timedelta(seconds=idleness.seconds)
        saved = case.gpus * ((read_until - case.stopped_at) / HOUR)
        if saved >= (case.saved_gpu_hours or 0) + SAVINGS_STEP:
            self._set(saved_gpu_hours=saved)


def _stopped_during_outage(stop: Action, job: Job) -> bool:
    """Its provider was unreachable while the stop was watched, and has since shown that the job was stopped then."""
    if stop.state != ActionState.UNKNOWN or job.state != JobState.STOPPED or not (stop.sent_at and job.ended_at):
        return False
    return job.ended_at <= stop.sent_at + WATCH_FOR


# The messages about a case.


def _page(case: Case) -> str:
    return link("job", case.job_id)


def _warning_message(case: Case, policy: Policy, owner: User, stop_at: datetime, *, last: bool) -> Message:
    press = "press" if owner.as_actor().can_act else "ask an operator to press"
    where, path, label = "on its page", _page(case), "Its page"
    if owner.as_actor().can_act and (owner.awaits_first_sign_in or not owner.can_sign_in):
        where, path, label = "at the link below", "", "No sign-in is needed"  # see `keep_links.link_in_mail`
    subject = f"{'Last warning' if last else 'Warning'}: {job_title(case.job)} is idle and will be stopped"
    body = (
        f"It holds {counted(case.gpus, 'GPU')} on {case.job.provider.name}, idle since {format_time(case.idle_since)}. "
        f"If that goes on, it will be stopped at {format_time(stop_at)} or soon after.\n"
        f'If you still need it, {press} "Still need it" {where}, which keeps it for {duration(policy.snooze)}.'
    )
    return Message(WARNING_TOPIC, subject, body, path, label)


def _stopped_message(case: Case) -> Message:
    held = (
        f"It held {counted(case.gpus, 'GPU')} on {case.job.provider.name}, idle since {format_time(case.idle_since)}."
    )
    body = f"{held} Its owner, {case.job.owner}, was warned twice."
    return _stop_message(case, "was stopped for being idle", body, held)


def _not_stopped_message(case: Case) -> Message:
    return _stop_message(case, "is idle, and its stop was not confirmed", case.held_back, "")


def _stop_message(case: Case, what: str, body: str, anonymous_body: str) -> Message:
    anonymous = Anonymous(f"A {job_noun(case.job)} on {case.job.provider.name} {what}", anonymous_body, _page(case))
    return Message(STOPS.name, f"{job_title(case.job)} {what}", body, _page(case), anonymous=anonymous)
