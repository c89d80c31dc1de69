"""Reading the node's jobs. Its list has no GPU count, error or event, so each job's snapshot is read too."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.mswarm import runners, wire
from fleet.providers.mswarm.api import FORGOTTEN, NodeApi
from fleet.providers.mswarm.jobs import ROW_ONLY, STATES, attempt_of, job_report, row_report
from fleet.providers.reports import ENDED_STATES, JobListing, JobReport, JobState, LogTail
from fleet.providers.utils.deadline import Deadline

THIS_RUN, EARLIER_RUNS = "this run", "earlier runs"
_OF_ONE_JOB = (Cause.NOT_FOUND, Cause.REFUSED, Cause.BAD_REPLY, Cause.TOO_LARGE, Cause.SETTINGS)


def rows_of(ops: wire.Ops) -> Records[wire.Row]:
    return Records[wire.Row]().read(ops.queue.jobs, wire.Row, lambda row: row, lambda plain: plain["job_id"])


@dataclass
class Queue:
    api: NodeApi
    facts: dict[str, Any]
    stored_jobs: StoredJobs
    deadline: Deadline

    @property
    def node(self) -> str:
        return str(self.api.config.get("node_name") or self.api.config["node_id"])

    def listing(self) -> JobListing:
        ops = self.api.ops()
        self.facts["timeout_ms"] = ops.quota.limits.generic_job_timeout_ms
        rows = rows_of(ops)
        stored = self.stored_jobs.jobs([row.job_id for row in rows.items])
        listing = JobListing(jobs=[], **rows.caveats())
        wanted = [row for row in rows.items if self._is_news(row, stored.get(row.job_id))]
        for row in sorted(wanted, key=lambda row: STATES.get(row.state) is not JobState.RUNNING):
            if self.deadline.half_spent():
                listing.unreadable.add(row.job_id)
                listing.more |= row.job_id not in stored
                continue
            try:
                listing.jobs.append(self._report(msgspec.structs.asdict(row), row.progress_percent))
            except ProviderError as error:
                if error.cause not in _OF_ONE_JOB:
                    raise
                listing.jobs.append(row_report(row, self.node, stored.get(row.job_id)))
                listing.notices.append(f"Job {row.job_id[:80]} is shown without its details. {error}")
        if self.deadline.half_spent():
            listing.notices.append("The node answers slowly, so some jobs were not read this time.")
        return listing

    def _is_news(self, row: wire.Row, stored: JobReport | None) -> bool:
        if STATES.get(row.state) not in ENDED_STATES:
            return True
        if stored:
            now = attempt_of(row.created_at, row.retry_count), STATES[row.state]
            return (stored.attempt, stored.state) != now or ROW_ONLY in stored.ref
        ended_at = wire.moment(row.finished_at)
        return not ended_at or datetime.now(UTC) - ended_at <= timedelta(days=self.api.config["history_days"])

    def _report(self, claims: Mapping[str, Any], percent: float | None = None) -> JobReport:
        return job_report(self.api.snapshot(claims, wire.Snapshot), self.node, self.facts.get("timeout_ms"), percent)

    def read(self, claims: Mapping[str, Any]) -> JobReport | None:
        try:
            return self._report(claims)
        except ProviderError as error:
            if error.cause is Cause.NOT_FOUND:
                return None
            if error.cause not in _OF_ONE_JOB:
                raise
            # A job whose log has outgrown its snapshot must still be stoppable.
            for row in rows_of(self.api.ops()).items:
                if row.job_id == claims["job_id"]:
                    return row_report(row, self.node, self.stored_jobs.jobs([row.job_id]).get(row.job_id))
            raise

    def outcome(self, job: JobReport) -> list[JobReport]:
        fresh = self.read(job.ref)
        if fresh is None or fresh.ref["created_at"] != job.ref["created_at"]:
            return []
        return [msgspec.structs.replace(fresh, listed=fresh.state not in ENDED_STATES)]

    def gpus_held(self, ops: wire.Ops) -> int | None:
        rows = rows_of(ops)
        if rows.notices or any(row.state not in STATES for row in rows.items):
            return None
        active = [row for row in rows.items if STATES[row.state] in (JobState.STARTING, JobState.RUNNING)]
        stored = self.stored_jobs.jobs([row.job_id for row in active])
        total = 0
        for row in active:
            job = stored.get(row.job_id)
            if job is None or job.attempt != attempt_of(row.created_at, row.retry_count):
                try:
                    job = self._report(msgspec.structs.asdict(row))
                except ProviderError as error:
                    if error.cause not in _OF_ONE_JOB:
                        raise
                    return None
            if job.gpus is None:
                return None
            total += job.gpus
        return total

    def log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        # Not the logs route: only the snapshot shows that the id still means this job, and where its last run began.
        snapshot = self.api.snapshot(job.ref, wire.LogSnapshot)
        if snapshot.job.created_at != job.ref["created_at"]:
            raise ProviderError(Cause.NOT_FOUND, FORGOTTEN)
        retried_at = wire.moment(snapshot.job.queued_at) if snapshot.job.retry.retry_count else None
        runs: dict[str, list[wire.LogLine]] = {THIS_RUN: []}
        for line in snapshot.logs:
            earlier = retried_at and (wire.moment(line.timestamp) or retried_at) < retried_at
            runs.setdefault(EARLIER_RUNS if earlier else THIS_RUN, []).append(line)
        part = part if part in runs else THIS_RUN
        lines = [line.message.removesuffix("\n") + (" [cut by the node]" * line.truncated) for line in runs[part]]
        if part == THIS_RUN and snapshot.job.job.job_type in runners.JOB_TYPES:
            lines += _what_the_log_lacks(snapshot.job, runs[part])
        data = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        text = data[-max_bytes:].decode(errors="ignore")
        return LogTail(text=text, cut=len(data) > max_bytes, part=part, parts=tuple(runs) if len(runs) > 1 else ())


def _what_the_log_lacks(record: wire.Record, lines: list[wire.LogLine]) -> list[str]:
    """Blender and CUDA jobs write to their log only once their command has succeeded."""
    if lines or record.state == "succeeded":
        full = [name for name, count in Counter(line.stream for line in lines).items() if count == runners.KEPT_LINES]
        return [f"[mswarm keeps only the first {runners.KEPT_LINES} lines of {name}.]" for name in full]
    note = f"[mswarm shows this job's output only after it has succeeded, and then the first {runners.KEPT_LINES} lines"
    failure = runners.failure_in(record.result.error.message) if record.result and record.result.error else None
    if failure and failure.stderr:
        return [failure.stderr, f"{note}. The lines above are the stderr that came with its failure.]"]
    return [f"{note}.]"]
