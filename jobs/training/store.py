"""Merging reported points into an attempt's curves. A repeated point changes nothing."""

import math
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

from django.db import transaction
from django.utils import timezone

from fleet.actions.targets import Refusal
from fleet.models import ChangeCounter
from fleet.providers.reports import TrainingPoint
from fleet.rows import finite
from jobs.models import OLDEST_FIRST, Job, Training

FIGURES = ("loss", "eval_loss", "learning_rate", "accuracy", "reward", "grad_norm")
MAX_CURVE = 2000
MAX_STEP = 10**15
MAX_REMAINING = 10 * 365 * 86_400
REPORTS_A_MINUTE = 60
BACKLOG_SECONDS = 15  # a first burst of reports is the run's past, and says nothing of its pace
MARK_SECONDS = 30
MARKS = 40

Curve = dict[int, float | None]


class TooOften(Refusal):
    status = 429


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
    points = _last_pass([point for point in given if 0 <= point.step <= MAX_STEP])
    if not points:
        return False
    before = (training.step, training.total_steps, training.curves)
    curves: dict[str, Curve] = {name: dict(pairs) for name, pairs in training.curves.items()}
    total = next((n for point in reversed(points) if 0 < (n := point.total_steps or 0) <= MAX_STEP), None)
    newest = points[-1].step
    if training.step is not None and newest < training.step and _began_again(curves.get("loss", {}), points):
        curves = {
            name: {at: value for at, value in curve.items() if at < points[0].step} for name, curve in curves.items()
        }
        training.step, training.marks = None, []
    for point in points:
        for name in FIGURES:
            if (value := getattr(point, name)) is not None:
                curves.setdefault(name, {})[point.step] = finite(value)
    training.curves = {name: _thinned(curve) for name, curve in curves.items() if curve}
    if training.step is None or newest >= training.step:
        training.total_steps = total or training.total_steps
    if training.step is None or newest > training.step:
        _move(training, points, now)
    return before != (training.step, training.total_steps, training.curves)


def _last_pass(points: list[TrainingPoint]) -> list[TrainingPoint]:
    """By step. Points may come in any order, but a step with a new loss overrides what was said of the later ones."""
    kept: list[TrainingPoint] = []
    losses: Curve = {}
    highest = 0
    for point in points:
        if point.step < highest and _began_again(losses, [point]):
            kept = [earlier for earlier in kept if earlier.step < point.step]
            losses = {at: loss for at, loss in losses.items() if at < point.step}
            highest = point.step
        kept.append(point)
        highest = max(highest, point.step)
        if point.loss is not None:
            losses[point.step] = finite(point.loss)
    return sorted(kept, key=lambda point: point.step)


def _began_again(known: Curve, points: Sequence[TrainingPoint]) -> bool:
    """An earlier step with another loss is no repeat: the run went back."""
    return any(
        point.loss is not None and known.get(point.step, finite(point.loss)) != finite(point.loss) for point in points
    )


def _thinned(curve: Curve) -> list[list[Any]]:
    """Evenly over the steps, keeping the last point, and the first that is not a number."""
    steps, width = sorted(curve), 1
    while len(firsts := {step // width: step for step in reversed(steps)}) > MAX_CURVE:
        width *= 2
    broken = next((step for step in steps if curve[step] is None), steps[-1])
    return [[step, curve[step]] for step in sorted({*firsts.values(), broken, steps[-1]})]


def _move(training: Training, points: Sequence[TrainingPoint], now: datetime) -> None:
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
