"""Taking one case a step on: warn, warn again, stop."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cached_property, partial

from django.db import transaction

from dashboard.accounts.models import User
from dashboard.alerts.checks.findings import count
from dashboard.alerts.delivery import outbox
from dashboard.alerts.delivery.audience import why_unreachable
from dashboard.alerts.kinds import STOPS
from dashboard.alerts.models import Case, Delivery, DeliveryState, Policy
from dashboard.alerts.reclaim import cases
from dashboard.alerts.reclaim.idleness import Idleness
from dashboard.alerts.scene import Scene
from dashboard.alerts.turn import Turn
from fleet.actions.engine import WATCH_FOR
from fleet.actions.request import offers, request_action
from fleet.actions.targets import Refusal
from fleet.broker import enqueue_action
from fleet.db import chunks
from fleet.models import Action, ActionState
from fleet.permissions import Actor, Role
from fleet.providers.reports import JobState
from fleet.providers.utils.text import duration
from jobs.models import Job

RECLAIM = Actor(None, "Reclaim policy", Role.OPERATOR)  # no person can have a name with a space
WARN_ANEW_AFTER = timedelta(hours=1)  # when a warning could not be delivered
HOUR = timedelta(hours=1)
NOTES = ("held_back", "stop_at", "stopped_at", "saved_gpu_hours")
SAVINGS_STEP = 0.05  # GPU-hours


def _worked_unseen(stop: Action, job: Job) -> bool:
    """Its provider was away while the stop was watched, and has since shown that the job was stopped then."""
    if stop.state != ActionState.UNKNOWN or job.state != JobState.STOPPED or not (stop.sent_at and job.ended_at):
        return False
    return job.ended_at <= stop.sent_at + WATCH_FOR


class Round:
    """What the cases of one review share, so that only a warning, a stop or an end costs a query of its own."""

    def __init__(self, turn: Turn, scene: Scene) -> None:
        self.turn, self.scene = turn, scene
        self.noted: dict[int, Case] = {}  # with changes that neither warn nor stop, to be stored together

    @cached_property
    def stops(self) -> Counter[tuple[int | None, bool]]:
        """Of the last hour, by policy and by whether they were trials."""
        return Counter(Case.objects.filter(stopped_at__gt=self.scene.now - HOUR).values_list("policy", "trial"))

    def finish(self) -> None:
        for some in chunks(list(self.noted.values())):
            with self.turn.writing():
                Case.objects.filter(closed_at=None).bulk_update(some, NOTES)


class Steps:
    def __init__(self, shared: Round, case: Case) -> None:
        self.round, self.turn, self.scene, self.case = shared, shared.turn, shared.scene, case

    def _write(self, change: Callable[[], object]) -> None:
        """Since it was read, a snooze may have closed it, or the last check taken its stop back."""
        as_read = Case.objects.filter(pk=self.case.pk, closed_at=None, action=self.case.action_id)
        self.round.noted.pop(self.case.pk, None)
        with self.turn.writing():
            if as_read.select_for_update().values("pk").first():
                change()
                self.case.save()

    def _set(self, **values: object) -> None:
        if any(getattr(self.case, name) != value for name, value in values.items()):
            vars(self.case).update(values)
            self.round.noted[self.case.pk] = self.case

    def _owner(self) -> User | None:
        return self.scene.audience.owner(self.case.job.provider, self.case.job.owner)

    def end(self, why: str) -> None:
        case, action = self.case, self.case.action
        if action and (action.state == ActionState.CONFIRMED or _worked_unseen(action, case.job)):
            self._write(self._report_stop)
        elif action is None or action.due_at is None:
            case.saved_gpu_hours = None if action else case.saved_gpu_hours
            self._write(partial(cases.close, case, f"{case.held_back} {why}" if action else why))
        elif action.state == ActionState.REQUESTED:
            self._write(partial(self._withdraw_and_close, why))

    def _withdraw_and_close(self, why: str) -> None:
        if cases.take_back_stop(self.case, why):
            cases.close(self.case, why)

    def go_on(self, policy: Policy, idleness: Idleness) -> None:
        case, owner = self.case, self._owner()
        if case.action:
            self._follow_stop(idleness)
        elif case.stopped_at:
            self._add_up_trial(idleness)
        elif hindrance := idleness.doubt or self._why_no_stop():
            self._set(held_back=hindrance)
        elif case.trial:
            self._try_out(policy, idleness, self._why_no_warning(owner))
        elif (hindrance := self._why_no_warning(owner)) or owner is None:
            self._set(held_back=hindrance)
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
        case, now = self.case, self.scene.now
        first, second, stop = (timedelta(seconds=item) for item in policy.windows(from_start=idleness.from_start))
        idle = timedelta(seconds=idleness.seconds)
        if idle < first:
            self._set(held_back="")
        elif (warned := self._warned(policy, owner, "first_warning", now + max(stop - idle, stop - first))) is None:
            pass
        elif idle < second or now < warned + (second - first):
            self._set(held_back="")
        elif again := self._warned(policy, owner, "second_warning", now + (stop - second)):
            due = max(case.stop_at or now, warned + (stop - first), again + (stop - second), case.idle_since + stop)
            ripe = idle >= stop and now >= due
            self._set(stop_at=due, held_back=self._why_enough(policy) if ripe else "")
            if ripe and not case.held_back:
                self._write(partial(self._stop, policy, idleness))

    def _warned(self, policy: Policy, owner: User, which: str, stop_at: datetime) -> datetime | None:
        """When this warning reached the owner. It is sent if it has not been."""
        sent: Delivery | None = getattr(self.case, which)
        if sent and sent.user_id == owner.pk:
            if sent.state == DeliveryState.DELIVERED:
                return sent.delivered_at
            if sent.state == DeliveryState.WAITING or self.scene.now - sent.created_at < WARN_ANEW_AFTER:
                self._set(held_back=sent.error and f"Its warning has not been delivered. {sent.error}")
                return None
        self._write(partial(self._warn, policy, owner, which, max(stop_at, self.case.stop_at or stop_at)))
        return None

    def _warn(self, policy: Policy, owner: User, which: str, stop_at: datetime) -> None:
        case = self.case
        (delivery,) = outbox.post(cases.warning(case, policy, owner, stop_at, last=which == "second_warning"), [owner])
        case.second_warning, case.stop_at, case.held_back = None, stop_at, ""
        setattr(case, which, delivery)

    def _why_enough(self, policy: Policy) -> str:
        full = self.round.stops[policy.pk, self.case.trial] >= policy.stops_per_hour
        return f"The policy has made its {count(policy.stops_per_hour, 'stop')} for this hour." if full else ""

    def _stop(self, policy: Policy, idleness: Idleness) -> None:
        case, now = self.case, self.scene.now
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
        self.round.stops[policy.pk, False] += 1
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
            self._write(partial(cases.take_back_stop, case, idleness.doubt))
        elif action.due_at is None and not case.held_back:
            self._write(partial(self._report_failure, action.message))

    def _report_stop(self) -> None:
        cases.close(self.case, "It was stopped.")
        outbox.post(cases.stopped(self.case), [*filter(None, [self._owner()]), *self.scene.audience.of(STOPS.name)])

    def _report_failure(self, message: str) -> None:
        self.case.held_back = f"Its stop was not confirmed, and is not repeated. {message}"
        self.case.saved_gpu_hours = None
        outbox.post(cases.not_stopped(self.case), self.scene.audience.of(STOPS.name))

    def _try_out(self, policy: Policy, idleness: Idleness, unreachable: str) -> None:
        """An owner who cannot be warned is only noted, or the trial would hide what a mail server then lets loose."""
        window = policy.windows(from_start=idleness.from_start)[2]
        due = self.case.idle_since + timedelta(seconds=window)
        enough = self._why_enough(policy) if idleness.seconds >= window else ""
        self._set(stop_at=due, held_back=enough or unreachable)
        if idleness.seconds >= window and not enough:
            self.round.stops[policy.pk, True] += 1
            self._set(stopped_at=self.scene.now, saved_gpu_hours=0.0)

    def _add_up_trial(self, idleness: Idleness) -> None:
        """What the stop would have saved: the GPUs' measured idle time since then."""
        case = self.case
        assert case.stopped_at
        read_until = case.idle_since + timedelta(seconds=idleness.seconds)
        saved = case.gpus * ((read_until - case.stopped_at) / HOUR)
        if saved >= (case.saved_gpu_hours or 0) + SAVINGS_STEP:
            self._set(saved_gpu_hours=saved)
