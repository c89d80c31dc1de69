"""Batch jobs as reports.

The platform keeps a job's first start, a count of its evictions and its GPU-hours in all. The times of an attempt
after an eviction are worked out from those hours and from what was stored before.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from fleet.providers.dhbw import wire
from fleet.providers.reports import ENDED_STATES, JobReport, JobState
from fleet.providers.utils.text import parse_time

STATES = {
    "queued": JobState.QUEUED,
    "running": JobState.RUNNING,
    "succeeded": JobState.SUCCEEDED,
    "failed": JobState.FAILED,
    "cancelled": JobState.STOPPED,
}
WAITING = (JobState.QUEUED, JobState.STARTING)
_REASONS = {
    "DeadlineExceeded": "It reached its time limit",
    "MaxHoursUsed": "It reached its time limit, counted over all its attempts",
    "BackoffLimitExceeded": "Its command failed",
    "CreateFailed": "The platform could not create it in its cluster",
    "Deleted": "It was deleted in the cluster",
}


@dataclass(frozen=True)
class _Attempt:
    number: int
    queued_at: datetime | None
    hours_before: float  # the job's GPU-hours when this attempt began
    started_at: datetime | None = None


def state_of(job: wire.Job) -> JobState:
    """The platform calls a job queued until its pod is ready. A state that is not known keeps the job live."""
    if job.state == "queued" and parse_time(job.admitted) and not (job.evictions or job.started or job.position):
        return JobState.STARTING
    return STATES.get(job.state, JobState.RUNNING if job.started else JobState.QUEUED)


def reports(job: wire.Job, known: JobReport | None) -> list[JobReport]:
    """The present attempt comes last, after the end of one that was evicted since `known` was stored."""
    hours, waits = job.gpu_hours or 0, state_of(job) in WAITING
    if known is None and waits and hours > 0 and job.evictions:  # as if it had been seen before it first ran
        known = _report(replace(job, evictions=0, gpu_hours=0), _Attempt(0, parse_time(job.submitted), 0))
    if known is None:
        return [_report(job, _Attempt(job.evictions, parse_time(job.submitted), hours if waits else 0))]
    old = _Attempt(known.ref["attempt"], known.submitted_at, known.ref["hours_before"], known.started_at)
    began = old.started_at or (parse_time(job.started) if old.number == 0 else None) or old.queued_at
    thrown_out = job.evictions > known.ref["evictions"] or (waits and known.state is JobState.RUNNING)
    # The count includes evictions before the job ever ran, which end no attempt.
    has_run = old.started_at is not None or (waits and hours > old.hours_before)
    if not (thrown_out and has_run and began and old.queued_at):
        return [_report(job, old)]
    # Where it runs again already, all that is known of the old attempt is how far it was last seen to get.
    hours_then = hours if waits else min(hours, known.ref["hours"])
    evicted_at = min(began + _time_of(job, hours_then - old.hours_before), datetime.now(UTC))
    evicted_at = max(evicted_at, began, old.queued_at + timedelta(seconds=1))
    evicted = replace(
        _report(job, old), state=JobState.STOPPED, reason="Evicted", started_at=began, ended_at=evicted_at
    )
    return [evicted, _report(job, _Attempt(max(job.evictions, old.number + 1), evicted_at, hours_then))]


def _time_of(job: wire.Job, gpu_hours: float) -> timedelta:
    return timedelta(seconds=round(max(0, gpu_hours) / (job.gpus or 1) * 3600))


def _started_at(job: wire.Job, attempt: _Attempt) -> datetime | None:
    state, hours = state_of(job), (job.gpu_hours or 0) - attempt.hours_before
    if state in WAITING:
        return None
    if attempt.started_at or (attempt.number == 0 and not job.evictions):
        return attempt.started_at or parse_time(job.started)
    if state in ENDED_STATES and hours <= 0:
        return None
    start = (parse_time(job.ended) or datetime.now(UTC).replace(microsecond=0)) - _time_of(job, hours)
    return max(filter(None, (start, attempt.queued_at, parse_time(job.started))))


def _report(job: wire.Job, attempt: _Attempt) -> JobReport:
    state, started_at = state_of(job), _started_at(job, attempt)
    deadline = None
    if started_at and job.max_hours and state is JobState.RUNNING:
        deadline = started_at + timedelta(hours=job.max_hours) - _time_of(job, attempt.hours_before)
    return JobReport(
        native_id=job.id,
        attempt=str(attempt.number),
        name=job.name,
        owner=job.person,
        project=job.project,
        partition=job.gpu_class,
        state=state,
        native_state=job.state,
        reason=_reason(job),
        native_reason=job.reason,
        gpus=job.gpus,
        submitted_at=attempt.queued_at,
        started_at=started_at,
        ended_at=parse_time(job.ended) if state in ENDED_STATES else None,
        deadline=deadline,
        time_limit=max(1, round(job.max_hours * 60)) if job.max_hours else None,
        exit_code=job.exit_code,
        restarts=attempt.number,
        details=_details(job),
        ref={
            "attempt": attempt.number,
            "evictions": job.evictions,
            "hours": job.gpu_hours or 0,
            "hours_before": attempt.hours_before,
            "has_run": bool(job.started),
            "submitted": submitted.timestamp() if (submitted := parse_time(job.submitted)) else None,
        },
    )


def _reason(job: wire.Job) -> str:
    if job.state != "queued":
        words = _REASONS.get(job.reason, job.reason)
        return (
            f"{words} (exit code {job.exit_code})" if job.reason == "BackoffLimitExceeded" and job.exit_code else words
        )
    if state_of(job) is JobState.STARTING:
        return "It has been given a GPU, and its pod is not ready yet"
    place = f"Position {job.position} in its queue" if job.position else "Waiting in its queue"
    place += " (next)" if job.position == 1 else ""
    return f"{place}. It was evicted, and will start over" if job.started else place


def _details(job: wire.Job) -> dict[str, str]:
    first = parse_time(job.started)
    details = {
        "GPU class": job.gpu_class,
        "Priority": {True: "Guaranteed", False: "Can be evicted", None: ""}[job.guaranteed],
        "GPU-hours": "" if job.gpu_hours is None else f"{job.gpu_hours:,.2f}",
        "Evictions": f"{job.evictions:,}" if job.evictions else "",
        "First started": f"{first:%Y-%m-%d %H:%M} UTC; later times are worked out from its GPU-hours"
        if first and job.evictions
        else "",
        "Image": job.image,
        "Notebook": job.notebook,
        "Working folder": job.working_dir,
        "LLM project": job.llm_project,
        "Result": job.result,
    }
    return {label: value for label, value in details.items() if value}
