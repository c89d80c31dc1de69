"""A run that was resized. Slurm's accounting ends its record then, and begins another at that moment."""

from datetime import datetime

import msgspec

from fleet.providers.reports import JobReport
from fleet.providers.text import clean
from jobs.models import Allocation
from jobs.store.record import Record, Run
from jobs.usage.models import Resize


def is_later_part(run: Run, report: JobReport) -> bool:
    began, at = run.attempt.started_at, report.submitted_at
    if report.listed or began is None or at is None or at != report.started_at:
        return False
    return (run.attempt.queued_at or began) < at and began <= at <= (run.attempt.ended_at or at)


def run_of_part(record: Record, report: JobReport) -> Run | None:
    """The run that this report is only a part of."""
    if report.listed or not (report.started_at and report.ended_at):
        return None
    if own := next((run for run in reversed(record.runs) if run.attempt.queued_at == report.submitted_at), None):
        return own if report.goes_on else None
    run = next((run for run in reversed(record.runs) if is_later_part(run, report)), None)
    return run if run and (report.goes_on or _went_on(record, run, report.started_at)) else None


def _went_on(record: Record, run: Run, at: datetime) -> bool:
    """Otherwise what began then may be another run, which did not have to wait."""
    attempt = run.attempt
    if at < (attempt.ended_at or at) or any(part.attempt is attempt and part.until == at for part in record.parts):
        return True
    return attempt.pk is not None and Resize.objects.filter(attempt=attempt, until=at).exists()


def take_part(record: Record, run: Run, report: JobReport, observed_at: datetime) -> None:
    """A part corrects what its run held meanwhile."""
    job, start, end = record.job, report.started_at, report.ended_at
    assert start and end
    _hold_throughout(run, report, start, end)
    if run.attempt.started_at is None:  # it was last seen waiting
        run.attempt.started_at = start
        for row in run.allocations:
            row.ended_at = run.attempt.ended_at and row.ended_at
    if run.attempt.ended_at:
        run.attempt.ended_at = max(run.attempt.ended_at, end)
    # Accounting does not say how many were on each node.
    record.parts.append(Resize(attempt=run.attempt, until=end, gpus=report.gpus))
    if report.gpus is not None and not report.goes_on:
        run.attempt.gpus = report.gpus
    if run is record.runs[-1]:
        job.ended_at = run.attempt.ended_at or job.ended_at
        job.observed_at = max(job.observed_at, seen := min(end, observed_at))
        job.last_seen_at = job.last_seen_at and max(job.last_seen_at, seen)
        record.seen_until = max(record.seen_until or seen, seen)


def is_stored_apart(record: Record, at: datetime) -> bool:
    """Whether the part that began then is an attempt of its own, as older data can have it."""
    return any(run.attempt.queued_at == run.attempt.started_at == at for run in record.runs[1:])


def as_whole_run(record: Record, run: Run, last_part: JobReport) -> JobReport:
    """So the run stays one attempt, with one wait, one end and all its readings."""
    times = {"submitted_at": run.attempt.queued_at, "started_at": run.attempt.started_at}
    return msgspec.structs.replace(last_part, attempt=record.job.attempt, **times)


def _hold_throughout(run: Run, part: JobReport, start: datetime, end: datetime) -> None:
    held = {clean(holding.node): holding for holding in part.holdings}
    for row in run.allocations:
        if row.node in held:
            row.ended_at = row.ended_at and max(row.ended_at, end)
        elif row.started_at <= start < (row.ended_at or end):
            row.ended_at = start
    for node in sorted(held.keys() - {row.node for row in run.allocations}):
        size = {"gpu_model": clean(held[node].model), "gpus": held[node].gpus}
        run.allocations.append(Allocation(attempt=run.attempt, node=node, started_at=start, ended_at=end, **size))
