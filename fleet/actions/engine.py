"""Carrying out an action.

It is marked `sent` before the call and only ever read back afterwards, so no crash or repeated message can send it
twice. It is `confirmed` only when a fresh read shows its effect.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from fleet import leases
from fleet.actions.targets import Refusal, targets_named
from fleet.broker import ACTION_QUEUE, drop_oldest, enqueue_action
from fleet.db import release_connection, retry_during_outage, storable
from fleet.models import Action, ActionState, ChangeCounter, Feed
from fleet.permissions import actor_of
from fleet.polling.engine import online_adapter
from fleet.polling.validation import encodable, validate_answers, validated
from fleet.providers.base import Adapter, Evidence, Order, Plan
from fleet.providers.errors import Cause, Message, ProviderError, detail_of, framed
from fleet.providers.utils.text import clean

logger = logging.getLogger(__name__)

SWEEP_AFTER = timedelta(seconds=2)
MAX_WAIT = timedelta(minutes=5)
TOO_LATE = "It could not be sent within five minutes, so it was dropped. Nothing was sent."
TARGET_GONE = "Its target no longer exists."
PER_SWEEP = 50
MAX_QUEUED_MESSAGES = 1000


CALL_SECONDS = 30
LEASE_SECONDS = CALL_SECONDS + 15
WATCH_FOR = timedelta(minutes=3)
FIRST_CHECK_DELAYS = (0.0, 0.3, 0.7)  # seconds before each of the first checks, which do not wait for beat
AT_ONCE_PER_PROVIDER = 4
ACTION_SLOTS = 32
NOT_REPEATED = "It may or may not have happened, and it is not sent again: check before you repeat it."
HALF_DONE = "Its first step was carried out, and the next was not sent."
STEP_TOO_LATE = f"{HALF_DONE} Five minutes have passed."


_last_checks: dict[str, Callable[[Action], None]] = {}


def register_last_check(source: str, check: Callable[[Action], None]) -> None:
    """For actions that a policy asks for, whose reason can lapse while they wait.

    `check` runs just before the action is sent, once its target has been read again, and may raise a Refusal.
    """
    _last_checks[source] = check


_runs: dict[str, type["Run"]] = {}


def register_run(target_type: str, run: type["Run"]) -> None:
    """For a kind of target whose actions take many calls, each with an outcome of its own."""
    _runs[target_type] = run


def run_last_check(action: Action) -> None:
    if check := _last_checks.get(action.source):
        check(action)


def sweep_actions() -> None:
    """Run by beat. Enqueues the actions that have work left, and fails those that waited too long."""
    now = timezone.now()
    due = Action.objects.filter(leases.unleased(), due_at__lte=now)
    found = due.order_by("due_at").values_list("pk", "state", "requested_at")[:PER_SWEEP]
    for pk, state, requested_at in found:
        row = due.filter(pk=pk, state=state)
        if state == ActionState.REQUESTED and now - requested_at > MAX_WAIT:
            if row.update(state=ActionState.FAILED, message=TOO_LATE, finished_at=now, due_at=None, lease=""):
                ChangeCounter.bump("actions")
        elif row.update(due_at=now + 2 * SWEEP_AFTER) and not enqueue_action(pk):
            return
    if found:
        drop_oldest(ACTION_QUEUE, keep=MAX_QUEUED_MESSAGES)


def advance(action_id: int) -> None:
    """Run by a worker. Sends the action if it is new, and otherwise checks for its effect."""
    action = Action.objects.select_related("provider").filter(pk=action_id, due_at__isnull=False).first()
    if action is None or _must_wait(action):
        return
    unclaimed = Action.objects.filter(leases.unleased(), pk=action_id, state=action.state, due_at__isnull=False)
    if (lease := leases.claim(unclaimed, LEASE_SECONDS)) is None:
        return
    action.refresh_from_db()
    run = _runs.get(action.target_type, Run)(action, lease)
    try:
        if action.state == ActionState.REQUESTED:
            run.send()
        else:
            run.check()
    finally:
        run.release()
    waiting = Action.objects.filter(leases.unleased(), provider=action.provider, state=ActionState.REQUESTED)
    for pk in waiting.filter(due_at__isnull=False).order_by("pk").values_list("pk", flat=True)[:2]:
        enqueue_action(pk)


def _must_wait(action: Action) -> bool:
    """Actions on one target go in order, and one provider never takes all the workers."""
    others = Action.objects.filter(provider=action.provider, due_at__isnull=False).exclude(pk=action.pk)
    under_way = Q(leased_until__gt=timezone.now())
    same_target = others.filter(target_type=action.target_type, target_id=action.target_id)
    return (
        same_target.filter(under_way | Q(pk__lt=action.pk, state=ActionState.REQUESTED)).exists()
        or others.filter(under_way).count() >= AT_ONCE_PER_PROVIDER
    )


class Run:
    """One worker's handling of one action, for as long as it holds the lease."""

    def __init__(self, action: Action, lease: str) -> None:
        self.action = action
        self.leased = Action.objects.filter(pk=action.pk, lease=lease)
        self.targets = targets_named(action.target_type)
        self.target = self.targets.model._base_manager.filter(pk=action.target_id).first()
        earlier = Action.objects.filter(target_type=action.target_type, target_id=action.target_id, pk__lt=action.pk)
        others = earlier.filter(sent_at__isnull=False).exclude(verb=action.verb).exclude(state=ActionState.FAILED)
        previous = others.order_by("-pk").values_list("expect", flat=True).first() or {}
        self.order = Order(
            action.verb,
            action.params,
            action.reason,
            action.privileged,
            str(action.uuid),
            previous,
            settings.PRIVATE_JOBS,
        )

    def send(self) -> None:
        try:
            plan = self._plan()
        except (Refusal, ProviderError) as error:
            why = error.explanation
            self._finish(ActionState.FAILED, why if why == TOO_LATE else framed("", why, "Nothing was sent."))
            return
        self._call(plan)

    def _call(self, plan: Plan) -> None:
        later_step = self.action.sent_at is not None
        sent = {"state": ActionState.SENT, "sent_at": timezone.now(), "finished_at": None, "answer": ""}
        if not self._update(**sent, expect=storable(encodable(plan.expect)), message="Sent."):
            return
        release_connection()
        if timezone.now() - self.action.requested_at > MAX_WAIT:  # the database can keep that write waiting
            self._finish(ActionState.FAILED, STEP_TOO_LATE if later_step else TOO_LATE)
            return
        try:
            answer = clean(plan.send() or "Accepted.", 1000)
        except Exception as raised:
            self._after_failed_call(self._as_provider_error(raised))
            return
        self._update(answer=answer, expect=storable(encodable(plan.expect)), message="Accepted. Checking.")
        for pause in FIRST_CHECK_DELAYS:
            time.sleep(pause)
            if not self.check():
                break

    def _plan(self) -> Plan:
        self._require_in_time()
        if self.target is None:
            raise Refusal(TARGET_GONE)
        adapter = validate_answers(online_adapter(self.action.provider, CALL_SECONDS))
        release_connection()
        try:
            plan = self.targets.plan(adapter, self.action, self.order, self.target)
        except Refusal:
            raise
        except Exception as raised:
            raise self._as_provider_error(raised) from None
        self.action.provider.refresh_from_db()
        self._require_in_time()
        self._require_rights()
        run_last_check(self.action)
        adapter.deadline.restart()
        return plan

    def _require_in_time(self) -> None:
        if timezone.now() - self.action.requested_at > MAX_WAIT:
            raise Refusal(TOO_LATE)
        if self.action.provider.why_no_actions:
            raise Refusal(self.action.provider.why_no_actions)

    def _require_rights(self) -> None:
        """Since the request, a lead may have been removed, or the target been moved to another project."""
        if self.action.privileged:
            return
        actor, name = actor_of(self.action.user_id), self.action.actor
        target = self.targets.model._base_manager.filter(pk=self.action.target_id).first()
        if target is None:
            raise Refusal(TARGET_GONE)
        if actor is None or actor.why_forbidden(self.targets.subject(target)):
            raise Refusal(f"{name} may no longer act on it.")
        if forbidden := self.targets.why_forbidden(actor, target, self.action.verb):
            raise Refusal(forbidden)

    def _after_failed_call(self, error: ProviderError) -> None:
        if not self._update(answer=clean(str(error), 1000)):
            return
        if not error.may_have_acted:
            self._finish(ActionState.FAILED, error.explanation)
            return
        self._record_evidence(self._read_evidence(), unknown=framed("", error.explanation, NOT_REPEATED))

    def check(self) -> bool:
        """Reads the target back. True if it is worth checking again soon."""
        action = self.action
        later = Action.objects.filter(target_type=action.target_type, target_id=action.target_id, pk__gt=action.pk)
        if later.filter(verb=action.verb, sent_at__isnull=False).exists():
            self._finish(ActionState.UNKNOWN, "It was repeated before its effect showed, so its own part is not known.")
            return False
        evidence = self._read_evidence()
        if evidence.then:
            self._send_next_step(evidence.then)
            return False
        if action.state == ActionState.UNKNOWN:
            unknown: str = Message(action.message, action.detail)
        elif not action.answer:
            unknown = f"The worker stopped before the provider answered. {NOT_REPEATED}"
        elif self._watched_long_enough():
            unknown = framed("The provider accepted it, but shows no effect.", evidence.message)
        else:
            unknown = ""
        self._record_evidence(evidence, unknown)
        return action.state == ActionState.SENT

    def _send_next_step(self, plan: Plan) -> None:
        try:
            self.action.provider.refresh_from_db()
            self._require_in_time()
        except Refusal as refusal:
            self._finish(ActionState.FAILED, STEP_TOO_LATE if str(refusal) == TOO_LATE else f"{HALF_DONE} {refusal}")
        else:
            self._call(plan)

    def _record_evidence(self, evidence: Evidence, unknown: str) -> None:
        if evidence.done and (made := retry_during_outage(lambda: self.targets.note_effect(self.action, evidence))):
            self._update(new_job_id=made)
        if evidence.done is not None:
            self._finish(ActionState.CONFIRMED if evidence.done else ActionState.FAILED, evidence.message)
        elif self._watched_long_enough():
            self._finish(ActionState.UNKNOWN, unknown)
        elif unknown:  # shown now, while we keep watching for a late effect
            self._update(state=ActionState.UNKNOWN, message=unknown, finished_at=timezone.now())
        else:
            self._update(message=framed("Accepted, and not yet in effect.", evidence.message))

    def _watched_long_enough(self) -> bool:
        return timezone.now() - (self.action.sent_at or self.action.requested_at) > WATCH_FOR

    def _read_evidence(self) -> Evidence:
        return self._read(lambda adapter: self.targets.check(adapter, self.action, self.order, self.target))

    def _read(self, check: Callable[[Adapter], Evidence]) -> Evidence:
        provider, observed_at = self.action.provider, timezone.now()
        if provider.archived_at:
            return Evidence(None, provider.why_no_actions)
        self.leased.update(leased_until=observed_at + timedelta(seconds=LEASE_SECONDS))
        release_connection()
        try:
            evidence = check(online_adapter(provider, CALL_SECONDS))
        except Exception as raised:
            return Evidence(None, self._as_provider_error(raised).explanation)
        read = {name: getattr(evidence, name) for name in ("jobs", "nodes", "quotas", "reservations")}
        seen: dict[str, Any] = {name: list(map(validated, items)) for name, items in read.items() if items is not None}
        retry_during_outage(lambda: self.targets.store(provider, replace(evidence, **seen), observed_at))
        return evidence

    def _as_provider_error(self, raised: Exception) -> ProviderError:
        if isinstance(raised, ProviderError):
            return raised
        logger.error("Action %s failed", self.action.pk, exc_info=raised)
        return ProviderError(Cause.INTERNAL, f"The worker's log has the {type(raised).__name__}.")

    def _finish(self, state: ActionState, message: str) -> None:
        now = timezone.now()
        if self._update(state=state, message=message, finished_at=now, due_at=None):
            logger.info("Action %s, %s by %s: %s", self.action.pk, self.action, self.action.actor, state)
        if state == ActionState.CONFIRMED:  # a stopped job frees GPUs: show that too
            healthy = Feed.objects.filter(provider=self.action.provider, essential=True, failures=0)
            healthy.filter(due_at__gt=now, due_at__lte=now + timedelta(minutes=1)).update(due_at=now)

    def _update(self, **values: Any) -> bool:
        if (message := values.get("message")) is not None:
            values |= {"message": clean(message, 1000), "detail": clean(detail_of(message), 1000)}
        if not retry_during_outage(lambda: self._write(values)):
            return False
        for name, value in values.items():
            setattr(self.action, name, value)
        return True

    @transaction.atomic
    def _write(self, values: dict[str, Any]) -> bool:
        if not self.leased.update(leased_until=timezone.now() + timedelta(seconds=LEASE_SECONDS), **values):
            return False
        if any(getattr(self.action, name) != value for name, value in values.items()):
            ChangeCounter.bump("actions")
        return True

    def release(self) -> None:
        now = timezone.now()
        pause = (now - (self.action.sent_at or now)) / 4
        due_at = self.action.due_at and now + pause
        retry_during_outage(lambda: self.leased.update(lease="", leased_until=None, due_at=due_at))
