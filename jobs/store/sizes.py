"""Keeping a run's earlier sizes, which decide its hours where its provider names no nodes."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from jobs.models import Attempt, Job
from jobs.usage.models import Resize

UNTIL_IT_RUNS = datetime(9000, 1, 1, tzinfo=UTC)


class Size(NamedTuple):
    gpus: int | None
    started_at: datetime | None
    waiting: bool  # again, after it had run
    ended_at: datetime | None


def size_of(job: Job, attempt: Attempt) -> Size:
    waiting = attempt.started_at is not None and job.started_at is None
    return Size(attempt.gpus, attempt.started_at, waiting, attempt.ended_at)


def note_resizes(changes: Iterable[tuple[Attempt, Size, Size, datetime]]) -> None:
    rows = []
    for attempt, before, now, at in changes:
        if before == now or before.started_at is None:
            continue
        pause = Resize.objects.filter(attempt=attempt, until=UNTIL_IT_RUNS)
        if before.waiting or before.ended_at:
            if now.started_at != before.started_at:
                pause.delete()  # its provider now dates the run itself
            elif not (now.waiting or now.ended_at):
                pause.update(until=at)
            elif before.ended_at and not now.ended_at and before.gpus is not None and not pause.exists():
                rows.append(Resize(attempt=attempt, until=before.ended_at, gpus=before.gpus))
                rows.append(Resize(attempt=attempt, until=UNTIL_IT_RUNS, gpus=0))
        elif before.gpus is not None and not now.ended_at and (now.waiting or now.gpus != before.gpus):
            rows.append(Resize(attempt=attempt, until=at, gpus=before.gpus))
            rows += [Resize(attempt=attempt, until=UNTIL_IT_RUNS, gpus=0)] if now.waiting else []
    Resize.objects.bulk_create(rows)
