"""Carrying out a rerun of many tasks, in as few calls as their provider allows.

The tasks of a call, a batch, are marked `sent` before it and only ever read back afterwards. So a worker that takes
over from one that died sends only the tasks that are still `requested`.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid5

import msgspec
from django.db import transaction
from django.db.models import Count, Min
from django.utils import timezone

from fleet.actions import engine
from fleet.actions.engine import CALL_SECONDS, HALF_DONE, MAX_WAIT, NOT_REPEATED, TOO_LATE, WATCH_FOR, Run
from fleet.actions.targets import Refusal
from fleet.db import chunks, release_connection, retry_during_outage, storable
from fleet.models import Action, ActionState, ChangeCounter
from fleet.polling.engine import online_adapter
from fleet.polling.validation import encodable, validate_answers
from fleet.providers.base import RUN_SINCE, Evidence, Order, Plan
from fleet.providers.errors import Cause, Message, ProviderError, detail_of, framed
from fleet.providers.reports import JobReport
from fleet.providers.utils.text import clean, counted
from jobs.actions import stored_id
from jobs.models import Job
from jobs.sweeps.rerun import BULKY

MESSAGES_TOLD = 3  # different ones, in the action's own
_WORKER_STOPPED = f"The worker stopped before the provider answered. {NOT_REPEATED}"
_TOO_LATE = "Five minutes have passed since the request."

Task = tuple[int, JobReport]  # the id of its part, and its job as stored


class OpenBatch(msgspec.Struct):
    """A call whose effect has yet to show. The action's `expect` holds these by number."""

    expect: dict[str, Any]
    sent_at: float
    doubt: str = _WORKER_STOPPED  # empty once the provider has accepted the call


class _LeaseLost(Exception):
    pass


class SweepRun(Run):
    def __init__(self, action: Action, lease: str) -> None:
        super().__init__(action, lease)
        self.open = msgspec.convert(action.expect.get("open", {}), dict[str, OpenBatch])
        self.notes = {"batches": 0, "detail": ""} | action.expect

    def send(self) -> None:
        self.check()

    def check(self) -> bool:
        with suppress(_LeaseLost):
            self._check_all()
            if self._send_rest():
                for pause in engine.FIRST_CHECK_DELAYS:
                    time.sleep(pause if self.open else 0)
                    self._check_all()
            self._conclude()
        return False

    # Sending

    def _send_rest(self) -> bool:
        """True if there was anything to send."""
        unsent = self.action.parts.filter(state=ActionState.REQUESTED)
        tasks, attempts = self._tasks(state=ActionState.REQUESTED), dict(unsent.values_list("pk", "attempt"))
        left = [task for task in tasks if task[1].attempt == attempts[task[0]]]
        self._settle(attempts.keys() - {part for part, _ in left}, ActionState.FAILED, RUN_SINCE)
        try:
            while left:
                done = self._send_batch(left)
                left = [task for task in left if task[0] not in done]
        except (Refusal, ProviderError) as error:
            why = _TOO_LATE if error.explanation == TOO_LATE else error.explanation
            self._settle(list(unsent.values_list("pk", flat=True)), ActionState.FAILED, framed("Not sent.", why))
        return bool(attempts)

    def _send_batch(self, tasks: Sequence[Task]) -> set[int]:
        """Returns the parts that it has dealt with, and raises if the others are not to be sent."""
        self._require_still_allowed()
        by_id = {job.native_id: (part, job) for part, job in tasks}
        number = str(self.notes["batches"] + 1)
        adapter = validate_answers(online_adapter(self.action.provider, CALL_SECONDS))
        release_connection()
        try:
            batch = adapter.plan_reruns(self._order(number), [job for _, job in by_id.values()])
            refused = {by_id[native_id][0]: why for native_id, why in batch.refused.items()}
            taken = [by_id[job.native_id][0] for job in batch.jobs] if batch.plan else []
            if not (refused or taken):
                raise ValueError("the batch neither takes nor refuses a job")
        except Exception as raised:
            raise self._as_provider_error(raised) from None
        self._settle_each({part: (False, why) for part, why in refused.items()})
        if batch.plan and taken:
            self._require_still_allowed()
            self.notes["batches"] += 1
            adapter.deadline.restart()
            error = self._send_call(number, batch.plan, taken)
            if error and not error.may_have_acted:
                del self.open[number]
                self._settle(taken, ActionState.FAILED, error.explanation)
            else:
                self._check_batch(number)
            if error and not error.is_about_target:
                raise Refusal(framed("An earlier call failed.", error.explanation))
        return {*refused, *taken}

    def _send_call(
        self, number: str, plan: Plan, new: Collection[int] = (), *, undoes: bool = False
    ) -> ProviderError | None:
        sent = self.open[number] = OpenBatch(storable(encodable(plan.expect)), time.time())
        begun = {"state": ActionState.SENT, "sent_at": self.action.sent_at or timezone.now(), "finished_at": None}
        self._save(new, {"state": ActionState.SENT, "batch": int(number)}, **begun, message="Sending.")
        release_connection()
        error = None
        try:
            # The database can keep that write waiting.
            if not undoes and timezone.now() - self.action.requested_at > MAX_WAIT:
                raise ProviderError(Cause.REFUSED, _TOO_LATE)
            answer, sent.doubt = clean(plan.send() or "Accepted.", 1000), ""
        except Exception as raised:
            error = self._as_provider_error(raised)
            answer = clean(str(error), 1000)
            sent.doubt = clean(f"{error.explanation} {NOT_REPEATED if error.may_have_acted else HALF_DONE}", 1000)
        sent.expect = storable(encodable(plan.expect))
        self._save(answer=answer)
        return error

    def _require_still_allowed(self) -> None:
        self.action.provider.refresh_from_db()
        self._require_in_time()
        self._require_rights()

    def _order(self, number: str) -> Order:
        """To the adapter, each batch is a rerun with a key of its own."""
        excluded = self.action.params.get("exclude_nodes")
        params = {"exclude_nodes": excluded} if excluded else {}
        return replace(self.order, verb="rerun", params=params, key=str(uuid5(self.action.uuid, number)), previous={})

    # Reading back

    def _check_all(self) -> None:
        for number in list(self.open):
            self._check_batch(number)

    def _check_batch(self, number: str) -> None:
        parts = self.action.parts.filter(state=ActionState.SENT, batch=int(number))
        attempts = dict(parts.values_list("pk", "attempt"))
        # As they were when they were sent: a poll may have stored the new attempt since.
        tasks = {
            job.native_id: (part, msgspec.structs.replace(job, attempt=attempts[part]))
            for part, job in self._tasks(state=ActionState.SENT, batch=int(number))
        }
        jobs, order, sent = [job for _, job in tasks.values()], self._order(number), self.open[number]
        evidence = self._read(lambda it: it.check_reruns(order, jobs, sent.expect)) if jobs else Evidence(None)
        settled = {tasks[native_id][0]: it for native_id, it in evidence.settled.items() if native_id in tasks}
        self._settle_each(settled)
        rest, new_job = attempts.keys() - settled.keys(), None
        message: str
        if evidence.then:
            try:
                self._require_still_allowed()
            except Refusal as refusal:
                if evidence.undo and not self.action.provider.why_no_actions:
                    self._send_call(number, evidence.undo, undoes=True)
                    return self._check_batch(number)
                why = _TOO_LATE if str(refusal) == TOO_LATE else str(refusal)
                state, message = ActionState.UNKNOWN, framed(f"{HALF_DONE} {why}", evidence.message)
            else:
                self._send_call(number, evidence.then)
                return self._check_batch(number)
        elif evidence.done is not None:
            state, message = ActionState.CONFIRMED if evidence.done else ActionState.FAILED, evidence.message
            if evidence.done and evidence.jobs and evidence.jobs[-1].native_id not in tasks:
                new_job = retry_during_outage(lambda: stored_id(self.action.provider, evidence.jobs[-1]))
        elif rest and time.time() - sent.sent_at <= WATCH_FOR.total_seconds():
            return None
        else:
            doubt = sent.doubt or "The provider accepted it, but shows no effect."
            state, message = ActionState.UNKNOWN, framed(doubt, evidence.message)
        del self.open[number]
        self._save(rest, self._outcome(state, message) | {"new_job_id": new_job})
        return None

    def _tasks(self, **which: Any) -> list[Task]:
        parts = dict(self.action.parts.filter(**which).order_by("pk").values_list("job_id", "pk"))
        jobs = (job for some in chunks(list(parts)) for job in Job.objects.filter(pk__in=some).defer(*BULKY))
        return sorted(((parts[job.pk], job.as_report()) for job in jobs), key=lambda task: task[0])

    # Storing

    def _outcome(self, state: ActionState, message: str) -> dict[str, Any]:
        self.notes["detail"] = clean(detail_of(message), 1000) or self.notes["detail"]
        return {"state": state, "message": clean(message, 600)}

    def _settle(self, parts: Collection[int], state: ActionState, message: str) -> None:
        if parts:
            self._save(parts, self._outcome(state, message))

    def _settle_each(self, outcomes: Mapping[int, tuple[bool, str]]) -> None:
        alike = defaultdict(list)
        for part, outcome in outcomes.items():
            alike[outcome].append(part)
        for (done, message), parts in alike.items():
            self._settle(parts, ActionState.CONFIRMED if done else ActionState.FAILED, message)

    def _save(self, parts: Collection[int] = (), of_parts: Mapping[str, Any] = {}, **values: Any) -> None:
        """The parts and the open batches change together, and only under the lease."""
        values["expect"] = self.notes | {"open": msgspec.to_builtins(self.open)}

        @transaction.atomic
        def write() -> None:
            for some in chunks(list(parts)):
                self.action.parts.filter(pk__in=some).update(**of_parts)
            if not self._write(values):
                raise _LeaseLost
            if parts:
                ChangeCounter.bump("actions")

        retry_during_outage(write)
        vars(self.action).update(values)

    def _conclude(self) -> None:
        parts = self.action.parts
        outcomes = list(
            parts.values_list("state", "message").annotate(n=Count("pk"), at=Min("pk")).order_by("-n", "at")
        )
        states = {state for state, *_ in outcomes}
        message = Message(self._summary([row[:3] for row in outcomes]), self.notes["detail"])
        made = list(parts.exclude(new_job_id=None).values_list("new_job_id", flat=True).distinct()[:2])
        if len(made) == 1 or self.action.new_job_id:
            self._update(new_job_id=made[0] if len(made) == 1 else None)
        if not self.open:
            worst = next(
                state for state in (ActionState.UNKNOWN, ActionState.FAILED, ActionState.CONFIRMED) if state in states
            )
            self._finish(worst, message)
        elif self._doubt:  # shown now, while we keep watching for a late effect
            self._update(
                state=ActionState.UNKNOWN, message=message, finished_at=self.action.finished_at or timezone.now()
            )
        else:
            self._update(message=message)

    @property
    def _doubt(self) -> str:
        return next(filter(None, (batch.doubt for batch in self.open.values())), "")

    def _summary(self, outcomes: Sequence[tuple[str, str, int]]) -> str:
        """`outcomes`: how many tasks have each state and message, the most first."""
        waiting = self._doubt or "Accepted, and not yet in effect."
        good = [(message, number) for state, message, number in outcomes if state == ActionState.CONFIRMED]
        bad = [(message or waiting, number) for state, message, number in outcomes if state != ActionState.CONFIRMED]
        done, total = sum(number for _, number in good), sum(number for *_, number in outcomes)
        told = bad[:MESSAGES_TOLD] + (good if len(good) <= MESSAGES_TOLD else [])
        sentences = [text if len(outcomes) == 1 else f"{counted(number, 'task')}: {text}" for text, number in told]
        if done and total > 1:
            sentences.insert(
                0, f"{f'{done:,} of ' if bad else ''}{total:,} tasks {'was' if done == 1 else 'were'} rerun."
            )
        if left := self.notes["left_alone"]:
            sentences.append(f"{counted(left, 'other task')} {'was' if left == 1 else 'were'} left alone.")
        return " ".join(sentences)
