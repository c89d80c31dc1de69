"""The node's jobs and their logs. Its list has no GPU count, error or event, so each job's snapshot is read too."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.mswarm import schemas
from fleet.providers.mswarm.client import JOB_GONE, MswarmClient
from fleet.providers.reports import (
    ENDED_STATES,
    Event,
    Holding,
    JobListing,
    JobReport,
    JobState,
    LogTail,
    Panel,
    WaitCause,
    Waiting,
)
from fleet.providers.utils.deadline import Deadline

THIS_RUN, EARLIER_RUNS = "this run", "earlier runs"
_SINGLE_JOB_CAUSES = (Cause.NOT_FOUND, Cause.REFUSED, Cause.BAD_REPLY, Cause.TOO_LARGE, Cause.SETTINGS)

SLOTS_KEY = "slots"
ROW_ONLY = "row_only"  # in `ref`: the report was made without the job's snapshot
LONGEST_LIMIT = 10 * 365 * 86400  # seconds; a longer limit counts as none

STATES = {
    "queued": JobState.QUEUED,
    "retrying": JobState.QUEUED,
    "scheduled": JobState.STARTING,
    "running": JobState.RUNNING,
    "succeeded": JobState.SUCCEEDED,
    "failed": JobState.FAILED,
    "expired": JobState.FAILED,
    "blocked": JobState.FAILED,
    "cancelled": JobState.STOPPED,
}
_END_REASONS = {"blocked": "The node lacks what it needs", "expired": "Expired", "cancelled": "Cancelled"}
_WAIT_REASONS = {
    "node_at_capacity": "Every job slot of the node is taken",
    "tenant_reserved": "Another tenant has the node",
}
_HIDDEN_EVENT_TYPES = ("stdout", "stderr", "heartbeat", "metric")

RUNNER_JOB_TYPES = ("render.blender", "cuda.run")
RUNNER_TIME_LIMIT = 3600  # seconds, whatever the job's limit and the node's
RUNNER_LOG_LINES = 200  # the first of each stream

_COMMAND_FAILED = re.compile(r"command failed \((-?\d{1,9})\): ")
# Only a space separates the command line from stderr, so each command is known by how its arguments end.
_COMMAND_LINE = re.compile(
    r"blender .*? --render-format \w+ (?:-s -?\d+ -e -?\d+ -a|--render-frame -?\d+)"
    r"|docker .*? /bin/bash /workspace/__mcoda_cuda_run\.sh"
    r"|tar -tv?zf \[job-input\]",
    re.DOTALL,
)
_COMMAND_TIMED_OUT = re.compile(r"command timed out after \d+ms: (?:blender|docker)")
_SHOWN_CHARACTERS = 300


# Reading jobs


def job_rows(ops: schemas.Ops) -> Records[schemas.Row]:
    return Records[schemas.Row]().read(ops.queue.jobs, schemas.Row, lambda row: row, lambda plain: plain["job_id"])


@dataclass
class JobReader:
    client: MswarmClient
    facts: dict[str, Any]
    stored_jobs: StoredJobs
    deadline: Deadline

    @property
    def node_name(self) -> str:
        return str(self.client.config.get("node_name") or self.client.config["node_id"])

    def list_jobs(self, ops: schemas.Ops) -> JobListing:
        self.facts["timeout_ms"] = ops.quota.limits.generic_job_timeout_ms
        rows = job_rows(ops)
        stored = self.stored_jobs.jobs([row.job_id for row in rows.items])
        listing = JobListing(jobs=[], **rows.caveats())
        wanted = [row for row in rows.items if self._needs_reading(row, stored.get(row.job_id))]
        for row in sorted(wanted, key=lambda row: STATES.get(row.state) is not JobState.RUNNING):
            if self.deadline.half_spent():
                listing.unreadable.add(row.job_id)
                listing.more |= row.job_id not in stored
                continue
            try:
                listing.jobs.append(self._read_report(msgspec.structs.asdict(row), row.progress_percent))
            except ProviderError as error:
                if error.cause not in _SINGLE_JOB_CAUSES:
                    raise
                listing.jobs.append(_job_report_from_row(row, self.node_name, stored.get(row.job_id)))
                listing.notices.append(f"Job {row.job_id[:80]} is shown without its details. {error}")
        if self.deadline.half_spent():
            listing.notices.append("The node answers slowly, so some jobs were not read this time.")
        return listing

    def _needs_reading(self, row: schemas.Row, stored: JobReport | None) -> bool:
        if STATES.get(row.state) not in ENDED_STATES:
            return True
        if stored:
            now = _attempt_key(row.created_at, row.retry_count), STATES[row.state]
            return (stored.attempt, stored.state) != now or ROW_ONLY in stored.ref
        ended_at = schemas.parse_time(row.finished_at)
        return not ended_at or datetime.now(UTC) - ended_at <= timedelta(days=self.client.config["history_days"])

    def _read_report(self, claims: Mapping[str, Any], percent: float | None = None) -> JobReport:
        return _job_report(
            self.client.snapshot(claims, schemas.Snapshot), self.node_name, self.facts.get("timeout_ms"), percent
        )

    def read_job(self, claims: Mapping[str, Any]) -> JobReport | None:
        try:
            return self._read_report(claims)
        except ProviderError as error:
            if error.cause is Cause.NOT_FOUND:
                return None
            if error.cause not in _SINGLE_JOB_CAUSES:
                raise
            # A job whose log has outgrown its snapshot must still be stoppable.
            for row in job_rows(self.client.ops()).items:
                if row.job_id == claims["job_id"]:
                    return _job_report_from_row(
                        row, self.node_name, self.stored_jobs.jobs([row.job_id]).get(row.job_id)
                    )
            raise

    def outcome(self, job: JobReport) -> list[JobReport]:
        fresh = self.read_job(job.ref)
        if fresh is None or fresh.ref["created_at"] != job.ref["created_at"]:
            return []
        return [msgspec.structs.replace(fresh, listed=fresh.state not in ENDED_STATES)]

    def gpus_held(self, ops: schemas.Ops) -> int | None:
        rows = job_rows(ops)
        if rows.notices or any(row.state not in STATES for row in rows.items):
            return None
        active = [row for row in rows.items if STATES[row.state] in (JobState.STARTING, JobState.RUNNING)]
        stored = self.stored_jobs.jobs([row.job_id for row in active])
        total = 0
        for row in active:
            job = stored.get(row.job_id)
            if job is None or job.attempt != _attempt_key(row.created_at, row.retry_count):
                try:
                    job = self._read_report(msgspec.structs.asdict(row))
                except ProviderError as error:
                    if error.cause not in _SINGLE_JOB_CAUSES:
                        raise
                    return None
            if job.gpus is None:
                return None
            total += job.gpus
        return total

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        # Not the logs route: only the snapshot shows that the id still means this job, and where its last run began.
        snapshot = self.client.snapshot(job.ref, schemas.LogSnapshot)
        if snapshot.job.created_at != job.ref["created_at"]:
            raise ProviderError(Cause.NOT_FOUND, JOB_GONE)
        retried_at = schemas.parse_time(snapshot.job.queued_at) if snapshot.job.retry.retry_count else None
        runs: dict[str, list[schemas.LogLine]] = {THIS_RUN: []}
        for line in snapshot.logs:
            earlier = retried_at and (schemas.parse_time(line.timestamp) or retried_at) < retried_at
            runs.setdefault(EARLIER_RUNS if earlier else THIS_RUN, []).append(line)
        part = part if part in runs else THIS_RUN
        lines = [line.message.removesuffix("\n") + (" [cut by the node]" * line.truncated) for line in runs[part]]
        if part == THIS_RUN and snapshot.job.job.job_type in RUNNER_JOB_TYPES:
            lines += _missing_output_notes(snapshot.job, runs[part])
        data = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        text = data[-max_bytes:].decode(errors="ignore")
        return LogTail(text=text, cut=len(data) > max_bytes, part=part, parts=tuple(runs) if len(runs) > 1 else ())


def _missing_output_notes(record: schemas.Record, lines: list[schemas.LogLine]) -> list[str]:
    """Blender and CUDA jobs write to their log only once their command has succeeded."""
    if lines or record.state == "succeeded":
        full = [name for name, count in Counter(line.stream for line in lines).items() if count == RUNNER_LOG_LINES]
        return [f"[mswarm keeps only the first {RUNNER_LOG_LINES} lines of {name}.]" for name in full]
    note = f"[mswarm shows this job's output only after it has succeeded, and then the first {RUNNER_LOG_LINES} lines"
    failure = _command_failure(record.result.error.message) if record.result and record.result.error else None
    if failure and failure.stderr:
        return [failure.stderr, f"{note}. The lines above are the stderr that came with its failure.]"]
    return [f"{note}.]"]


# From a snapshot to a report


def _attempt_key(created_at: str, retries: int) -> str:
    """Includes the time of creation, because an id can be used again after a restart of the node."""
    return f"{created_at}#{retries}"


def _job_report(
    snapshot: schemas.Snapshot, node: str, node_timeout_ms: float | None, percent: float | None = None
) -> JobReport:
    record, retries = snapshot.job, snapshot.job.retry.retry_count
    state = STATES.get(record.state) or (JobState.RUNNING if schemas.parse_time(record.started_at) else JobState.QUEUED)
    ended = state in ENDED_STATES
    started_at = None if state is JobState.QUEUED else schemas.parse_time(record.started_at)
    gpu = record.job.resources.gpu
    gpus = 0 if gpu is None else gpu.count or 1
    runner_limit = RUNNER_TIME_LIMIT if record.job.job_type in RUNNER_JOB_TYPES else None
    limits = (record.job.limits.timeout_sec, node_timeout_ms and node_timeout_ms / 1000, runner_limit)
    seconds = min((limit for limit in limits if limit and limit <= LONGEST_LIMIT), default=None)
    events = _events_of_this_run(snapshot) if started_at else []
    progress = _progress(events)
    reason, code = _why_ended(record) if ended else _why_waiting(record) if state is JobState.QUEUED else ("", "")
    details = {"Request": record.request_id, "Automatic retries allowed": str(record.retry.max_retries)}
    if record.priority is not None:
        details["Priority (lower runs first)"] = f"{record.priority:g}"
    return JobReport(
        native_id=record.job_id,
        attempt=_attempt_key(record.created_at, retries),
        name=record.job.job_type,
        owner=record.tenant_id,
        state=state,
        native_state=record.state,
        reason=reason,
        native_reason=code,
        gpus=gpus,
        holdings=(Holding(node, gpus),) if started_at or state is JobState.STARTING else (),
        submitted_at=schemas.parse_time(record.queued_at) or schemas.parse_time(record.created_at),
        started_at=started_at,
        ended_at=schemas.parse_time(record.finished_at) if ended else None,
        deadline=started_at + timedelta(seconds=seconds) if started_at and seconds and not ended else None,
        time_limit=math.ceil(seconds / 60) if seconds else None,
        exit_code=_exit_code(record) if ended else None,
        restarts=retries,
        progress=percent if progress is None and not retries else progress,  # the list's figure outlives a retry
        events=_timeline_events(events),
        waiting=_waiting(record, code) if state is JobState.QUEUED else None,
        waits_on=SLOTS_KEY if code == "node_at_capacity" else "",
        panels=(_artifacts_panel(snapshot.artifacts),) if snapshot.artifacts else (),
        details=details,
        ref={
            "job_id": record.job_id,
            "request_id": record.request_id,
            "schema_version": record.job.schema_version,
            "job_type": record.job.job_type,
            "created_at": record.created_at,
        },
    )


def _job_report_from_row(row: schemas.Row, node: str, stored: JobReport | None) -> JobReport:
    """From the list alone, which has no GPU count, time limit, error or event."""
    record = schemas.Record(
        job_id=row.job_id,
        request_id=row.request_id,
        state=row.state,
        created_at=row.created_at,
        job=schemas.Request(row.schema_version, row.job_type),
        tenant_id=row.tenant_id,
        priority=row.priority,
        queued_at=row.queued_at,
        started_at=row.started_at,
        finished_at=row.finished_at,
        retry=schemas.Retry(row.retry_count, row.max_retries),
    )
    report = _job_report(schemas.Snapshot(record), node, None, row.progress_percent)
    same = stored if stored and stored.attempt == report.attempt else None
    gpus = same.gpus if same else None
    return replace(
        report,
        reason="" if row.state == "failed" else report.reason,
        gpus=gpus,
        holdings=tuple(Holding(node, gpus) for _ in report.holdings),
        time_limit=same.time_limit if same else None,
        deadline=same.deadline if same and report.state not in ENDED_STATES else None,
        events=None,
        ref={**report.ref, ROW_ONLY: True},
    )


def _why_waiting(record: schemas.Record) -> tuple[str, str]:
    if record.backpressure:
        return _WAIT_REASONS.get(record.backpressure.reason, record.backpressure.message), record.backpressure.reason
    return "Waiting to be tried again" if record.state == "retrying" else "", ""


def _waiting(record: schemas.Record, code: str) -> Waiting:
    cause = {"": WaitCause.UNKNOWN, "node_at_capacity": WaitCause.QUOTA}.get(code, WaitCause.OTHER)
    return Waiting(cause=cause, priority=None if record.priority is None else -record.priority, max_nodes=1)


def _why_ended(record: schemas.Record) -> tuple[str, str]:
    result = record.result or schemas.Result()
    error = result.error or record.backpressure or schemas.Problem()
    if record.state == "succeeded":
        return "", ""
    if error.code == "timeout" or _command_timed_out(error.message):
        return "Reached its time limit", "timeout"
    message = "" if record.state == "cancelled" else without_arguments(error.message)
    fallback = f"Exit code {result.exit_code}" if result.exit_code else "Failed; the node gives no reason"
    return ": ".join(filter(None, [_END_REASONS.get(record.state), message])) or fallback, error.code or error.reason


def _exit_code(record: schemas.Record) -> int | None:
    result = record.result or schemas.Result()
    if result.error and (failure := _command_failure(result.error.message)):
        return failure.exit_code
    # These runners report 1 for every failure, even where no command ran.
    return None if result.error and record.job.job_type in RUNNER_JOB_TYPES else result.exit_code


def _events_of_this_run(snapshot: schemas.Snapshot) -> list[schemas.Event]:
    """A retry keeps the old events, and numbers the new ones from the start."""
    events = snapshot.events
    first = next((at for at in range(len(events) - 1, 0, -1) if events[at].sequence <= events[at - 1].sequence), 0)
    begun, queued_at = (
        schemas.parse_time(events[first].timestamp) if events else None,
        schemas.parse_time(snapshot.job.queued_at),
    )
    return [] if begun and queued_at and begun < queued_at else events[first:]


def _progress(events: list[schemas.Event]) -> float | None:
    for data in (event.data for event in reversed(events) if event.type == "progress" and event.data):
        for done, total in ((data.progress_percent, 100), (data.percent, 100), (data.completed, data.total)):
            if {type(done), type(total)} <= {int, float} and 0 <= done <= total and total:
                return float(100 * done / total)
    return None


def _timeline_events(events: list[schemas.Event]) -> tuple[Event, ...]:
    """Output is left to the log, and of several progress events in a row only the last is kept."""
    shown = [event for event in events if event.type not in _HIDDEN_EVENT_TYPES]
    counted = [_progress([event]) is not None for event in shown] + [False]
    return tuple(
        Event(
            without_arguments(event.message or "") or event.type.replace("_", " ").capitalize(),
            schemas.parse_time(event.timestamp),
            warning=event.type in ("failed", "log_truncated"),
        )
        for at, event in enumerate(shown)
        if not (counted[at] and counted[at + 1])
    )


def _artifacts_panel(artifacts: list[schemas.Artifact]) -> Panel:
    rows = tuple(
        (
            item.name or "",
            item.content_type or "",
            "" if item.size_bytes is None else f"{item.size_bytes:,.0f}",
            item.sha256 or "",
            re.sub(r"(?s)(?<=://)[^/]*@|[?#].*", "", item.uri),  # a signed address is a credential
        )
        for item in artifacts
    )
    return Panel("Artifacts", ("Name", "Type", "Bytes", "SHA-256", "Reference"), rows)


# The node's Blender and CUDA runners, which run one command and wait for it to end


@dataclass(frozen=True)
class CommandFailure:
    exit_code: int
    stderr: str  # empty where it cannot be separated from the arguments

    def __str__(self) -> str:
        """With the end of stderr, where the cause usually is."""
        text = " ".join(self.stderr[-10 * _SHOWN_CHARACTERS :].split())
        end = text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"
        return ": ".join(filter(None, [f"Exit code {self.exit_code}", end]))


def _command_failure(message: str) -> CommandFailure | None:
    """The message of a failed command is its exit code, its whole command line, and then its stderr."""
    if not (failed := _COMMAND_FAILED.search(message)):
        return None
    command = _COMMAND_LINE.match(message, failed.end())
    return CommandFailure(int(failed[1]), message[command.end() :].strip() if command else "")


def _command_timed_out(message: str) -> bool:
    return bool(_COMMAND_TIMED_OUT.fullmatch(message))


def without_arguments(message: str) -> str:
    return str(_command_failure(message) or message)
