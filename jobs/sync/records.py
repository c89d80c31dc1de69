"""Jobs loaded with their attempts and allocations, changed in memory, and written back in bulk."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.db import models, transaction

from fleet.db import dialect, save_all
from jobs.models import OLDEST_FIRST, Allocation, Attempt, Job, JobEvent, Loss
from jobs.usage import ledger
from jobs.usage.models import Resize


def renew_outgrown_statistics() -> None:
    """A first poll fills these tables within one transaction, and joins them as it goes."""
    dialect().refresh_statistics([model._meta.db_table for model in (Job, Attempt, Allocation)])


# Keeping a run's earlier sizes, which decide its hours where its provider names no nodes.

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


@dataclass
class Run:
    attempt: Attempt
    allocations: list[Allocation] = field(default_factory=list)


@dataclass
class Record:
    job: Job
    runs: list[Run] = field(default_factory=list)  # oldest first
    events: list[JobEvent] = field(default_factory=list)  # new ones only
    seen_until: datetime | None = None  # when its latest run was last known to go on, if a listing says
    resized_at: datetime | None = None  # when it came to hold what its latest report says
    parts: list[Resize] = field(default_factory=list)  # the sizes that history has just told
    losses: list[Loss] = field(default_factory=list)  # new ones only


class Batch:
    def __init__(self, jobs: Iterable[Job]) -> None:
        renew_outgrown_statistics()
        self.records = [Record(job, seen_until=job.last_seen_at) for job in jobs]
        by_job = {record.job.pk: record for record in self.records}
        allocations = defaultdict(list)
        for allocation in Allocation.objects.filter(attempt__job__in=list(by_job)):
            allocations[allocation.attempt_id].append(allocation)
        for attempt in Attempt.objects.filter(job__in=list(by_job)).order_by(*OLDEST_FIRST):
            by_job[attempt.job_id].runs.append(Run(attempt, allocations[attempt.pk]))
        self._before = {id(row): _values(row) for _, rows in self._tables() for row in rows}
        attempts = [run.attempt for record in self.records for run in record.runs]
        self._had_ended = {attempt.job_id for attempt in attempts if attempt.ended_at}
        self.changed_runs: list[tuple[Job, Attempt]] = []  # those that `save` wrote
        self._sizes = [
            (record, record.runs[-1], size_of(record.job, record.runs[-1].attempt))
            for record in self.records
            if record.runs
        ]

    def _tables(self) -> list[tuple[type[Any], Sequence[models.Model]]]:
        runs = [run for record in self.records for run in record.runs]
        return [
            (Job, [record.job for record in self.records]),
            (Attempt, [run.attempt for run in runs]),
            (Allocation, [allocation for run in runs for allocation in run.allocations]),
            (JobEvent, [event for record in self.records for event in record.events]),
        ]

    @transaction.atomic(savepoint=False)
    def save(self) -> bool:
        """Writes the rows that are new or differ, and their usage. True if there were any."""
        written: set[int] = set()
        for model, rows in self._tables():
            changed = [row for row in rows if row.pk is None or self._before[id(row)] != _values(row)]
            save_all(model, changed)
            written.update(map(id, changed))
        runs = ((record.job, run.attempt) for record in self.records for run in record.runs)
        self.changed_runs = [(job, attempt) for job, attempt in runs if id(attempt) in written]
        note_resizes(self._resizes())
        for part in (part for record in self.records for part in record.parts):
            if not Resize.objects.filter(attempt=part.attempt, until=part.until, gpus=part.gpus).exists():
                part.save()
                written.add(id(part.attempt))
        losses = {loss.attempt.pk: loss.gone_by for record in self.records for loss in record.losses}
        save_all(Loss, [Loss(attempt_id=attempt, gone_by=gone_by) for attempt, gone_by in losses.items()])
        ledger.record([record.job.pk for record in self.records if self._changes_usage(record, written)])
        return bool(written)

    def _changes_usage(self, record: Record, written: set[int]) -> bool:
        if record.job.pk not in self._had_ended and not any(run.attempt.ended_at for run in record.runs):
            return False  # the ledger holds only what has ended
        rows = [record.job, *(row for run in record.runs for row in (run.attempt, *run.allocations))]
        return not written.isdisjoint(map(id, rows))

    def _resizes(self) -> Iterator[tuple[Attempt, Size, Size, datetime]]:
        for record, run, before in self._sizes:
            if record.resized_at and run is record.runs[-1]:
                yield run.attempt, before, size_of(record.job, run.attempt), record.resized_at


def _values(row: models.Model) -> list[Any]:
    return [getattr(row, column.attname) for column in row._meta.fields]
