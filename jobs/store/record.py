"""Jobs loaded with their attempts and allocations, changed in memory, and written back in bulk."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db import models

from fleet.rows import save_all
from jobs.models import Allocation, Attempt, Job, JobEvent


@dataclass
class Run:
    attempt: Attempt
    allocations: list[Allocation] = field(default_factory=list)


@dataclass
class Record:
    job: Job
    runs: list[Run] = field(default_factory=list)  # oldest first
    events: list[JobEvent] = field(default_factory=list)  # new ones only


class Batch:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self.records = [Record(job) for job in jobs]
        by_job = {record.job.pk: record for record in self.records}
        allocations = defaultdict(list)
        for allocation in Allocation.objects.filter(attempt__job__in=list(by_job)):
            allocations[allocation.attempt_id].append(allocation)
        for attempt in Attempt.objects.filter(job__in=list(by_job)).order_by("queued_at", "pk"):
            by_job[attempt.job_id].runs.append(Run(attempt, allocations[attempt.pk]))
        self._before = {id(row): _values(row) for _, rows in self._tables() for row in rows}

    def _tables(self) -> list[tuple[type[Any], Sequence[models.Model]]]:
        runs = [run for record in self.records for run in record.runs]
        return [
            (Job, [record.job for record in self.records]),
            (Attempt, [run.attempt for run in runs]),
            (Allocation, [allocation for run in runs for allocation in run.allocations]),
            (JobEvent, [event for record in self.records for event in record.events]),
        ]

    def save(self) -> bool:
        """Writes the rows that are new or differ. True if there were any."""
        written = False
        for model, rows in self._tables():
            changed = [row for row in rows if row.pk is None or self._before[id(row)] != _values(row)]
            save_all(model, changed)
            written |= bool(changed)
        return written


def _values(row: models.Model) -> list[Any]:
    return [getattr(row, column.attname) for column in row._meta.fields]
