"""Where a training run stands, and whether it will make its deadline."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils import timezone

from fleet.providers.reports import JobState
from jobs.models import Job, Training
from jobs.training.store import MAX_REMAINING

STALL_FACTOR = 3  # times its longest pause so far
SHORTEST_STALL = 600
STALL_WITHOUT_PACE = 6 * 3600  # a trainer_state.json can be saved only every few hours
_MUST_BE_NUMBERS = ("loss", "eval_loss", "grad_norm")


@dataclass(frozen=True)
class Outlook:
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
    def has_nan(self) -> bool:
        return self.nan_from_step is not None


def outlook(job: Job, training: Training, *, current: bool) -> Outlook:
    """`current`: whether the job's own state can be trusted now."""
    step, total = training.step, training.total_steps
    done = step is not None and total is not None and step >= total
    under_way = current and job.state == JobState.RUNNING and not done
    stalled = under_way and _stalled(training)
    finishes_at = _finishes_at(training) if under_way and not stalled else None
    late = (finishes_at - job.deadline).total_seconds() if finishes_at and job.deadline else 0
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
        shortfall_minutes=math.ceil(late / 60) if late > 0 else None,
    )


def _stalled(training: Training) -> bool:
    pause = training.longest_pause
    patience = max(SHORTEST_STALL, STALL_FACTOR * pause) if pause else STALL_WITHOUT_PACE
    return training.moved_at is not None and (timezone.now() - training.moved_at).total_seconds() > patience


def _finishes_at(training: Training) -> datetime | None:
    """By the trainer's own estimate, or else at the pace that we have seen."""
    remaining = training.remaining_seconds
    if remaining is None and training.total_steps and len(training.marks) > 1:
        (began, first), (ended, last) = training.marks[0], training.marks[-1]
        remaining = (training.total_steps - (training.step or 0)) * (ended - began) / (last - first)
    if remaining is None or remaining > MAX_REMAINING or training.moved_at is None:
        return None
    return training.moved_at + timedelta(seconds=remaining)
