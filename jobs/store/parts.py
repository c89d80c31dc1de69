"""A run that was resized. Slurm's accounting ends its record then, and begins another at that moment."""

from datetime import datetime

from fleet.providers.reports import JobReport
from fleet.providers.text import clean
from jobs.models import Allocation
from jobs.store.record import Record, Run
from jobs.usage.models import Resize


def is_later_part(run: Run, report: JobReport) -> bool:
    began, at = run.attempt.started_at, report.submitted_at
    if report.listed or began is None or at is None or at != report.started_at:
        return False
    return began < at <= (run.attempt.ended_at or at)


def take_part(record: Record, report: JobReport, observed_at: datetime) -> bool:
    """An earlier part of the latest run corrects what that run held meanwhile. False for any other report."""
    job, start, end = record.job, report.started_at, report.ended_at
    if not (report.goes_on and start and end and record.runs):
        return False
    run = record.runs[-1]
    if not (run.attempt.queued_at == report.submitted_at or is_later_part(run, report)):
        return False
    _hold_throughout(run, report, start, end)
    if run.attempt.ended_at:
        job.ended_at = run.attempt.ended_at = max(run.attempt.ended_at, end)
    if report.gpus is not None:  # accounting does not say how many were on each node
        record.parts.append(Resize(attempt=run.attempt, until=end, gpus=report.gpus))
    job.observed_at = max(job.observed_at, seen := min(end, observed_at))
    job.last_seen_at = job.last_seen_at and max(job.last_seen_at, seen)
    record.seen_until = max(record.seen_until or seen, seen)
    return True


def _hold_throughout(run: Run, part: JobReport, start: datetime, end: datetime) -> None:
    held = {clean(holding.node): holding for holding in part.holdings}
    for row in run.allocations:
        if row.node in held:
            row.ended_at = row.ended_at and max(row.ended_at, end)
        elif row.started_at < start < (row.ended_at or end):
            row.ended_at = start
    for node in sorted(held.keys() - {row.node for row in run.allocations}):
        size = {"gpu_model": clean(held[node].model), "gpus": held[node].gpus}
        run.allocations.append(Allocation(attempt=run.attempt, node=node, started_at=start, ended_at=end, **size))
