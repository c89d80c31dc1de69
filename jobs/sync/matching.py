"""Which stored job and run a report is about: another run of the same job, or another job with a reused id."""

from datetime import timedelta
from typing import NamedTuple

from fleet.providers.reports import JobKind, JobReport, JobState
from fleet.providers.utils.text import clean
from jobs.sync.batch import Record, Run

# Where a record carries no restart count, runs this close together under one id, owner and name are one job.
REQUEUE_GAP = timedelta(hours=1)
_CUT_SHORT = (JobState.LOST, JobState.FAILED)


class Match(NamedTuple):
    record: Record | None  # None for a new job
    run: Run | None = None  # None for a new run
    is_part: bool = False  # Slurm's accounting ends its record of a run at each resize, and begins another


def match(candidates: list[Record], report: JobReport) -> Match:
    if not candidates:
        return Match(None)
    newest_first = sorted(candidates, key=lambda record: (record.job.listed, record.job.pk or 2**63), reverse=True)
    tests = (_run_queued_then, _ran_then, _continues)
    record = next((record for fits in tests for record in newest_first if fits(record, report)), None)
    if record and (run := _run_of_part(record, report)):
        return Match(record, run, is_part=True)
    return Match(record, _find_run(record, report) if record else None)


def _find_run(record: Record, report: JobReport) -> Run | None:
    run = _run_queued_then(record, report) or _undated_run(record, report)
    if run is None or not report.listed or report.state is JobState.STOPPING:
        return run  # a run that is being requeued already carries the next one's restart count
    restarted = run.attempt.restarts is not None and (report.restarts or 0) > run.attempt.restarts
    began_again = run.attempt.started_at is not None and report.started_at != run.attempt.started_at
    return None if restarted and began_again else run


def _run_queued_then(record: Record, report: JobReport) -> Run | None:
    return next((run for run in reversed(record.runs) if run.attempt.queued_at == report.submitted_at), None)


def _undated_run(record: Record, report: JobReport) -> Run | None:
    """Where one side lacks the submit time, the start tells whether it is the same run."""
    if not record.runs or None not in (report.submitted_at, (attempt := record.runs[-1].attempt).queued_at):
        return None
    if attempt.started_at is None:
        return record.runs[-1] if attempt.ended_at is None and report.listed else None
    return record.runs[-1] if attempt.started_at == report.started_at else None


def _continues(record: Record, report: JobReport) -> bool:
    job = record.job
    if report.submitted_at is None or job.queued_at is None or job.submitted_at is None:
        return True
    if (job.owner, job.group) != (clean(report.owner), clean(report.group)):
        return False
    is_later = report.submitted_at > job.queued_at
    if report.kind is JobKind.SERVER and is_later and job.partition != clean(report.partition):
        return False  # start times are compared by the job's profile, so its attempts share one
    same_name = job.name == clean(report.name)
    if same_name and any(_is_later_part(run, report) for run in record.runs):
        return True
    if same_name and report.goes_on and report.ended_at == job.submitted_at:
        return True  # the part before a resize, where the one after it was stored first
    if is_later:
        if report.restarts is not None:
            return report.restarts >= max(1, job.restarts or 0)
        return same_name and (job.ended_at is None or report.submitted_at - job.ended_at < REQUEUE_GAP)
    if report.listed or job.restarts == 0:
        return False
    if same_name and report.state in _CUT_SHORT and (job.restarts or 0) >= len(record.runs):
        return True  # a run that it is known to have had; history reports the oldest first, however long ago that was
    return same_name and job.submitted_at - (report.ended_at or report.submitted_at) < REQUEUE_GAP


def _is_later_part(run: Run, report: JobReport) -> bool:
    began, at = run.attempt.started_at, report.submitted_at
    if report.listed or began is None or at is None or at != report.started_at:
        return False
    return (run.attempt.queued_at or began) < at and began <= at <= (run.attempt.ended_at or at)


def _ran_then(record: Record, report: JobReport) -> Run | None:
    """The run that is known to have gone on when this part began. No two jobs have one id at once."""
    at = report.started_at
    for run in reversed(record.runs):
        ended_at, resized_at = run.attempt.ended_at, run.attempt.resized_at
        if at and _is_later_part(run, report) and (at < (ended_at or at) or (resized_at and at <= resized_at)):
            return run
    return None


def _run_of_part(record: Record, report: JobReport) -> Run | None:
    """The run that this report is only a part of."""
    if report.listed or not (report.started_at and report.ended_at):
        return None
    if own := _run_queued_then(record, report):
        return own if report.goes_on else None
    if report.goes_on:
        return next((run for run in reversed(record.runs) if _is_later_part(run, report)), None)
    return _ran_then(record, report)  # or else it may be another run, which did not have to wait
