"""Training progress: taking in what a job reports, and saying whether it will make its deadline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from django.db import transaction
from django.db.models import F, Q
from django.utils import timezone

from fleet.actions.targets import Refusal
from fleet.db import finite
from fleet.models import ChangeCounter
from fleet.permissions import Actor
from fleet.providers.reports import HOLDING_STATES, JobState, TrainingPoint
from fleet.providers.utils.text import exact_minutes
from jobs.models import OLDEST_FIRST, Job, Training

FIGURES = ("loss", "eval_loss", "learning_rate", "accuracy", "reward", "grad_norm")
MAX_CURVE = 2000
MAX_STEP = 10**15
MAX_REMAINING = 10 * 365 * 86_400
REPORTS_A_MINUTE = 60
BACKLOG_SECONDS = 15  # a first burst of reports is the run's past, and says nothing of its pace
MARK_SECONDS = 30
MARKS = 40
CHECKPOINT_MINUTES = 15  # added to what a run lacks, so that it can save its result

Curve = dict[int, float | None]

STALL_FACTOR = 3  # times its longest pause so far
SHORTEST_STALL = 600
STALL_WITHOUT_PACE = 6 * 3600  # a trainer_state.json can be saved only every few hours
_MUST_BE_NUMBERS = ("loss", "eval_loss", "grad_norm")


class TooOften(Refusal):
    status = 429


class NoSuchJob(Refusal):
    status = 404


def reporting_job(actor: Actor, provider: str, name: str) -> Job:
    """Finds the job that reports. `name` is its native id, its label, or an alias such as namespace/pod."""
    jobs = Job.objects.select_related("provider", "front").order_by(F("ended_at").desc(nulls_first=True), "-pk")
    jobs = jobs.filter(provider__name=provider) if provider else jobs
    # Labels are looked for only among live jobs, which keeps this fast.
    holding = jobs.filter(state__in=HOLDING_STATES)
    found = list(holding.filter(Q(native_id=name) | Q(label=name)))
    found = found or [job for job in holding.exclude(aliases=[], runs_as=[]) if name in (*job.aliases, *job.runs_as)]
    found = found or (list(jobs.filter(native_id=name)[:1]) if provider else [])
    shown = {job.front or job for job in found}
    theirs = [job for job in shown if actor.is_operator or actor.owns(job)]
    theirs = theirs or [job for job in shown if actor.may_see(job)]
    if not theirs:
        raise NoSuchJob(f"No running job is known as '{name}'. A new job shows after its provider's next poll.")
    if len(theirs) > 1:
        raise Refusal(f"Several jobs are known as '{name}'. Name the provider, or give the job's id.")
    return theirs[0]


@transaction.atomic
def report_training(job: Job, points: Sequence[TrainingPoint]) -> Training:
    job.provider.lock()
    training, minute = _training_of(job), int(timezone.now().timestamp() // 60)
    training.counted_reports = training.counted_reports + 1 if training.counted_minute == minute else 1
    training.counted_minute = minute
    if training.counted_reports > REPORTS_A_MINUTE:
        raise TooOften(f"A job may report {REPORTS_A_MINUTE} times a minute. Send more points at a time.")
    changed = _merge(training, points, timezone.now())
    training.save()
    if changed:
        ChangeCounter.bump("training")
    return training


def take_from_provider(job: Job, points: Sequence[TrainingPoint], **signal: Any) -> None:
    training = _training_of(job)
    if _merge(training, points, timezone.now()):
        training.save()  # the poll counts this as a change to jobs


def _training_of(job: Job) -> Training:
    attempt = job.attempts.order_by(*OLDEST_FIRST).last()
    return Training.objects.filter(attempt=attempt).first() or Training(attempt=attempt)


def _merge(training: Training, given: Sequence[TrainingPoint], now: datetime) -> bool:
    """Merges points into the curves, and returns whether anything changed. A repeated point changes nothing."""
    points = _without_abandoned_steps([point for point in given if 0 <= point.step <= MAX_STEP])
    if not points:
        return False
    before = (training.step, training.total_steps, training.curves)
    curves: dict[str, Curve] = {name: dict(pairs) for name, pairs in training.curves.items()}
    total = next((n for point in reversed(points) if 0 < (n := point.total_steps or 0) <= MAX_STEP), None)
    newest = points[-1].step
    if training.step is not None and newest < training.step and _went_back(curves.get("loss", {}), points):
        curves = {
            name: {at: value for at, value in curve.items() if at < points[0].step} for name, curve in curves.items()
        }
        training.step, training.marks = None, []
    for point in points:
        for name in FIGURES:
            if (value := getattr(point, name)) is not None:
                curves.setdefault(name, {})[point.step] = finite(value)
    training.curves = {name: _downsampled(curve) for name, curve in curves.items() if curve}
    if training.step is None or newest >= training.step:
        training.total_steps = total or training.total_steps
    if training.step is None or newest > training.step:
        _record_progress(training, points, now)
    return before != (training.step, training.total_steps, training.curves)


def _without_abandoned_steps(points: list[TrainingPoint]) -> list[TrainingPoint]:
    """Sorted by step. Points may come in any order, but a step with a new loss drops the steps above it."""
    kept: list[TrainingPoint] = []
    losses: Curve = {}
    highest = 0
    for point in points:
        if point.step < highest and _went_back(losses, [point]):
            kept = [earlier for earlier in kept if earlier.step < point.step]
            losses = {at: loss for at, loss in losses.items() if at < point.step}
            highest = point.step
        kept.append(point)
        highest = max(highest, point.step)
        if point.loss is not None:
            losses[point.step] = finite(point.loss)
    return sorted(kept, key=lambda point: point.step)


def _went_back(known: Curve, points: Sequence[TrainingPoint]) -> bool:
    """An earlier step with another loss is no repeat: the run went back."""
    return any(
        point.loss is not None and known.get(point.step, finite(point.loss)) != finite(point.loss) for point in points
    )


def _downsampled(curve: Curve) -> list[list[Any]]:
    """Evenly over the steps, keeping the last point, and the first that is not a number."""
    steps, width = sorted(curve), 1
    while len(firsts := {step // width: step for step in reversed(steps)}) > MAX_CURVE:
        width *= 2
    broken = next((step for step in steps if curve[step] is None), steps[-1])
    return [[step, curve[step]] for step in sorted({*firsts.values(), broken, steps[-1]})]


def _record_progress(training: Training, points: Sequence[TrainingPoint], now: datetime) -> None:
    newest = points[-1].step
    backlog = (now - training.created_at).total_seconds() < BACKLOG_SECONDS
    elapsed = [point.elapsed_seconds for point in points[-20:] if finite(point.elapsed_seconds) is not None]
    pauses = [(later or 0) - (earlier or 0) for earlier, later in pairwise(elapsed)]
    if training.moved_at and not backlog:
        pauses.append((now - training.moved_at).total_seconds())
    training.longest_pause = max([*pauses, training.longest_pause or 0]) or None
    estimates = (point.remaining_seconds for point in points if point.step == newest)
    training.remaining_seconds = next(
        (left for left in estimates if left is not None and 0 <= left <= MAX_REMAINING), None
    )
    training.step, training.moved_at = newest, now
    mark = [math.floor(now.timestamp()), newest]
    if backlog or not training.marks:
        training.marks = [mark]
    elif mark[0] - training.marks[-1][0] >= MARK_SECONDS:
        training.marks = [*training.marks[-MARKS:], mark]


@dataclass(frozen=True)
class Outlook:
    """How far a training run is, and whether it will make its deadline."""

    step: int | None
    total_steps: int | None
    percent: float | None
    last_loss: float | None
    loss_points: int
    nan_from_step: int | None
    nan_in: list[str]
    stalled_since: datetime | None
    finishes_at: datetime | None
    shortfall_minutes: int | None

    @property
    def whole_percent(self) -> int:
        """Rounded down, so that 100 means done."""
        return int(self.percent or 0)

    @property
    def needed_minutes(self) -> int | None:
        """The extension to suggest."""
        return self.shortfall_minutes and self.shortfall_minutes + CHECKPOINT_MINUTES

    @property
    def need(self) -> str:
        if not self.shortfall_minutes:
            return ""
        return (
            f"At its pace it needs {exact_minutes(self.shortfall_minutes)} more than its deadline gives it, "
            f"and {CHECKPOINT_MINUTES} min for a last checkpoint."
        )

    @property
    def has_nan(self) -> bool:
        return self.nan_from_step is not None


def outlook(job: Job, training: Training, *, current: bool) -> Outlook:
    """`current`: whether the job's own state can be trusted now."""
    step, total = training.step, training.total_steps
    under_way = current and _is_under_way(job, training)
    stalled = under_way and _stalled(training)
    finishes_at = _finishes_at(training) if under_way and not stalled else None
    losses = training.curves.get("loss", [])
    broken = {name: [at for at, value in training.curves.get(name, []) if value is None] for name in _MUST_BE_NUMBERS}
    return Outlook(
        step=step,
        total_steps=total,
        percent=min(100.0, 100 * step / total) if total and step is not None else None,
        last_loss=losses[-1][1] if losses else None,
        loss_points=len(losses),
        nan_from_step=min((steps[0] for steps in broken.values() if steps), default=None),
        nan_in=[name for name, steps in broken.items() if steps],
        stalled_since=training.moved_at if stalled else None,
        finishes_at=finishes_at,
        shortfall_minutes=shortfall_minutes(job, training) if current else None,
    )


def shortfall_minutes(job: Job, training: Training) -> int | None:
    """It reads none of the curves, so they need not be loaded."""
    finishes_at = _finishes_at(training) if _is_under_way(job, training) and not _stalled(training) else None
    late = (finishes_at - job.deadline).total_seconds() if finishes_at and job.deadline else 0
    return math.ceil(late / 60) if late > 0 else None


def _is_under_way(job: Job, training: Training) -> bool:
    step, total = training.step, training.total_steps
    return job.state == JobState.RUNNING and not (step is not None and total is not None and step >= total)


def _stalled(training: Training) -> bool:
    pause = training.longest_pause
    longest_wait = max(SHORTEST_STALL, STALL_FACTOR * pause) if pause else STALL_WITHOUT_PACE
    return training.moved_at is not None and (timezone.now() - training.moved_at).total_seconds() > longest_wait


def _finishes_at(training: Training) -> datetime | None:
    """By the trainer's own estimate, or else at the pace that we have seen."""
    remaining = training.remaining_seconds
    if remaining is None and training.total_steps and len(training.marks) > 1:
        (began, first), (ended, last) = training.marks[0], training.marks[-1]
        remaining = (training.total_steps - (training.step or 0)) * (ended - began) / (last - first)
    if remaining is None or remaining > MAX_REMAINING or training.moved_at is None:
        return None
    return training.moved_at + timedelta(seconds=remaining)
