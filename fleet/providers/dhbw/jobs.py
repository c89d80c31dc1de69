"""Batch jobs and their logs, servers, and the servers that the token's owner can start."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from fleet.providers.base import StoredJobs
from fleet.providers.dhbw import schemas
from fleet.providers.dhbw.client import MAX_PAGE_SIZE, DhbwClient, may_be_same_person, same_person
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, read_where_allowed, segment, suppress_absent
from fleet.providers.reports import (
    ENDED_STATES,
    Event,
    JobKind,
    JobListing,
    JobReport,
    JobState,
    JobUpdates,
    LogTail,
    Stage,
    WaitCause,
    Waiting,
)
from fleet.providers.settings import import_cutoff
from fleet.providers.utils.progress import read_progress, stage_of
from fleet.providers.utils.text import clean, parse_time

J = TypeVar("J", bound=schemas.Job)

JOBS_PATH = "/v1/gpu/jobs"
SHORT_PAGE_SIZE = 100
FULL_READ_SECONDS = 3600  # how often the lists are read to their ends
LIST_OVERLAP_SECONDS = 600  # how much further back a list is read, since the platform's clock is not ours
LOG_LINES = 5000
KEPT_LOG_BYTES = 63 * 1024  # about what the platform keeps once the pod is gone
LOG_KEPT_FOR = timedelta(days=30)
_STEPS_BACK = (
    (JobState.QUEUED, JobState.STARTING),
    (JobState.QUEUED, JobState.RUNNING),
    (JobState.STARTING, JobState.RUNNING),
)

BATCH_STATES = {
    "queued": JobState.QUEUED,
    "running": JobState.RUNNING,
    "succeeded": JobState.SUCCEEDED,
    "failed": JobState.FAILED,
    "cancelled": JobState.STOPPED,
}
WAITING_STATES = (JobState.QUEUED, JobState.STARTING)
_BATCH_REASONS = {
    "DeadlineExceeded": "It reached its time limit",
    "MaxHoursUsed": "It reached its time limit, counted over all its attempts",
    "BackoffLimitExceeded": "Its command failed",
    "CreateFailed": "The platform could not create it in its cluster",
    "Deleted": "It was deleted in the cluster",
}

SERVERS_PATH = "/v1/gpu/servers"
# The platform shows a crash, a stop and a hub that no longer knows the token's owner all alike.
LEFT_THE_LIST = "It left the platform's list, which does not say who or what stopped it"
_PENDING_STATES = {"spawn": JobState.STARTING, "stop": JobState.STOPPING}  # "stop" is assumed


# Reading batch jobs. The platform lists every job that it ever ran, one project at a time


def find_batch_job(client: DhbwClient, job_id: str, shape: type[J]) -> J | None:
    return client.find(f"{JOBS_PATH}/{segment(job_id)}", shape)


def list_batch_jobs(client: DhbwClient, stored_jobs: StoredJobs) -> JobListing:
    live = [job for job in stored_jobs.live_jobs() if job.kind is JobKind.BATCH]
    now, full_read_at = time.time(), client.facts.get("swept_at", 0)
    full_read = not 0 <= now - full_read_at < FULL_READ_SECONDS
    # Whatever is older than this had ended by the last poll.
    horizon = (
        0 if full_read else min([full_read_at, *(job.ref["submitted"] or 0 for job in live)]) - LIST_OVERLAP_SECONDS
    )

    def read(project: str | None) -> list[msgspec.Raw]:
        limit = MAX_PAGE_SIZE if full_read else SHORT_PAGE_SIZE
        return client.pages(
            JOBS_PATH, {"project": project}, limit=limit, enough=lambda page: _submitted_before(page[-1], horizon)
        )

    raws = read(None)
    projects = _managed_projects(client, {job.project for job in live if not same_person(job.owner, client.me.email)})
    lists, refusals = read_where_allowed(read, projects.items)
    raws += [raw for page in lists for raw in page]
    projects.notices += [f"Other people's jobs in {slug} are not shown. {error}" for slug, error in refusals]
    records = Records[schemas.Job]().read(raws, schemas.Job, lambda job: job, lambda plain: plain["id"])
    refused = {slug for slug, _ in refusals}
    records.unreadable |= {job.native_id for job in live if job.project in refused}
    jobs = {job.id: job for job in records.items}
    known = stored_jobs.jobs(jobs)
    reports = [report for job in jobs.values() for report in _changed_reports(client, job, known.get(job.id))]
    if full_read:
        client.facts["swept_at"] = int(now)
    return JobListing(
        jobs=reports,
        kinds=(JobKind.BATCH,),
        unreadable=records.unreadable,
        complete=records.complete,
        notices=list(dict.fromkeys(records.notices + projects.notices)),
    )


def _managed_projects(client: DhbwClient, with_live_jobs: set[str]) -> Records[str]:
    """The projects in which the token sees everyone's jobs and which can have any, and those known to have some."""
    projects = Records[schemas.Project]()
    with suppress_absent():
        projects = client.projects()
    slugs = {
        project.slug
        for project in projects.items
        if client.me.is_admin or project.role == "manager"
        if not (project.limits and project.limits.jobs_per_person == 0)
    }
    return Records(sorted(slugs | with_live_jobs), notices=projects.notices)


def _submitted_before(raw: msgspec.Raw, horizon: float) -> bool:
    jobs = Records[schemas.Job]().read([raw], schemas.Job, lambda job: job, str).items
    submitted = parse_time(jobs[0].submitted) if jobs else None
    return submitted is not None and submitted.timestamp() < horizon


def _changed_reports(client: DhbwClient, job: schemas.Job, known: JobReport | None) -> list[JobReport]:
    state = _batch_state(job)
    if known is None:
        ended_at = parse_time(job.ended) or parse_time(job.submitted)
        cutoff = import_cutoff(client.config)
        return [] if state in ENDED_STATES and (ended_at is None or ended_at < cutoff) else batch_reports(job, None)
    if known.state in ENDED_STATES and known.state is not JobState.LOST:
        return []
    # The list can be a minute behind what an action has read, so a step back must be seen live to count.
    if job.evictions < known.ref["evictions"] or (state, known.state) in _STEPS_BACK:
        job = find_batch_job(client, job.id, schemas.Job) or job
    return batch_reports(job, known)


def read_batch_job(client: DhbwClient, job: JobReport) -> list[JobReport]:
    found = find_batch_job(client, job.native_id, schemas.Job)
    return batch_reports(found, job) if found else []


def batch_outcome(client: DhbwClient, job: JobReport) -> list[JobReport]:
    """It may turn out to be live. The platform also answers 404 when it cannot look up who manages the project."""
    reports = read_batch_job(client, job)
    if reports or client.me.is_admin or same_person(job.owner, client.me.email):
        return reports
    if not any(project.slug == job.project and project.role == "manager" for project in client.projects().items):
        raise ProviderError(Cause.FORBIDDEN, f"The token is not shown other people's jobs in {job.project}.")
    return []


def why_no_log(job: JobReport) -> str:
    if not job.ref.get("has_run") and job.state in (*WAITING_STATES, JobState.STOPPED):
        return "It has not run, so it has no log."
    if job.ended_at and datetime.now(UTC) - job.ended_at > LOG_KEPT_FOR:
        return "DHBW Cloud keeps a log for 30 days. The whole output is in the owner's home, under ~/jobs."
    return ""


def read_log(client: DhbwClient, job: JobReport, max_bytes: int) -> LogTail:
    text = client.get(f"{JOBS_PATH}/{segment(job.native_id)}/log", schemas.Log, {"lines": LOG_LINES}).log
    data = text.encode()
    only_kept_end = job.state is not JobState.RUNNING and KEPT_LOG_BYTES <= len(data) <= 64 * 1024
    cut = len(data) > max_bytes or text.count("\n") >= LOG_LINES or only_kept_end
    return LogTail(text=data[-max_bytes:].decode(errors="ignore"), cut=cut)


# A batch job's reports. The platform keeps a job's first start, a count of its evictions and its GPU-hours in all.
# The times of an attempt after an eviction are worked out from those hours and from what was stored before


@dataclass(frozen=True)
class _Attempt:
    number: int
    queued_at: datetime | None
    hours_before: float  # the job's GPU-hours when this attempt began
    started_at: datetime | None = None


def _batch_state(job: schemas.Job) -> JobState:
    """The platform calls a job queued until its pod is ready. A state that is not known keeps the job live."""
    if job.state == "queued" and parse_time(job.admitted) and not (job.evictions or job.started or job.position):
        return JobState.STARTING
    return BATCH_STATES.get(job.state, JobState.RUNNING if job.started else JobState.QUEUED)


def batch_reports(job: schemas.Job, known: JobReport | None) -> list[JobReport]:
    """The present attempt comes last, after the end of one that was evicted since `known` was stored."""
    hours, waits = job.gpu_hours or 0, _batch_state(job) in WAITING_STATES
    if known is None and waits and hours > 0 and job.evictions:  # as if it had been seen before it first ran
        known = _attempt_report(replace(job, evictions=0, gpu_hours=0), _Attempt(0, parse_time(job.submitted), 0))
    if known is None:
        return [_attempt_report(job, _Attempt(job.evictions, parse_time(job.submitted), hours if waits else 0))]
    old = _Attempt(known.ref["attempt"], known.submitted_at, known.ref["hours_before"], known.started_at)
    began = old.started_at or (parse_time(job.started) if old.number == 0 else None) or old.queued_at
    was_evicted = job.evictions > known.ref["evictions"] or (waits and known.state is JobState.RUNNING)
    # The count includes evictions before the job ever ran, which end no attempt.
    has_run = old.started_at is not None or (waits and hours > old.hours_before)
    if not (was_evicted and has_run and began and old.queued_at):
        return [_attempt_report(job, old)]
    # Where it runs again already, all that is known of the old attempt is how far it was last seen to get.
    hours_then = hours if waits else min(hours, known.ref["hours"])
    evicted_at = min(began + _run_time(job, hours_then - old.hours_before), datetime.now(UTC))
    evicted_at = max(evicted_at, began, old.queued_at + timedelta(seconds=1))
    evicted = replace(
        _attempt_report(job, old), state=JobState.STOPPED, reason="Evicted", started_at=began, ended_at=evicted_at
    )
    return [evicted, _attempt_report(job, _Attempt(max(job.evictions, old.number + 1), evicted_at, hours_then))]


def _run_time(job: schemas.Job, gpu_hours: float) -> timedelta:
    return timedelta(seconds=round(max(0, gpu_hours) / (job.gpus or 1) * 3600))


def _attempt_start(job: schemas.Job, attempt: _Attempt) -> datetime | None:
    state, hours = _batch_state(job), (job.gpu_hours or 0) - attempt.hours_before
    if state in WAITING_STATES:
        return None
    if attempt.started_at or (attempt.number == 0 and not job.evictions):
        return attempt.started_at or parse_time(job.started)
    if state in ENDED_STATES and hours <= 0:
        return None
    start = (parse_time(job.ended) or datetime.now(UTC).replace(microsecond=0)) - _run_time(job, hours)
    return max(filter(None, (start, attempt.queued_at, parse_time(job.started))))


def _attempt_report(job: schemas.Job, attempt: _Attempt) -> JobReport:
    state, started_at = _batch_state(job), _attempt_start(job, attempt)
    deadline = None
    if started_at and job.max_hours and state is JobState.RUNNING:
        deadline = started_at + timedelta(hours=job.max_hours) - _run_time(job, attempt.hours_before)
    return JobReport(
        native_id=job.id,
        attempt=str(attempt.number),
        name=job.name,
        owner=job.person,
        project=job.project,
        partition=job.gpu_class,
        state=state,
        native_state=job.state,
        reason=_batch_reason(job),
        native_reason=job.reason,
        # It lists only some people's jobs, so their positions give no order of the whole queue.
        waiting=Waiting(cause=WaitCause.PRIORITY) if state is JobState.QUEUED and (job.position or 0) > 1 else None,
        gpus=job.gpus,
        submitted_at=attempt.queued_at,
        started_at=started_at,
        ended_at=parse_time(job.ended) if state in ENDED_STATES else None,
        deadline=deadline,
        time_limit=max(1, round(job.max_hours * 60)) if job.max_hours else None,
        exit_code=job.exit_code,
        restarts=attempt.number,
        details=_batch_details(job),
        ref={
            "attempt": attempt.number,
            "evictions": job.evictions,
            "hours": job.gpu_hours or 0,
            "hours_before": attempt.hours_before,
            "has_run": bool(job.started),
            "submitted": submitted.timestamp() if (submitted := parse_time(job.submitted)) else None,
        },
    )


def _batch_reason(job: schemas.Job) -> str:
    if job.state != "queued":
        text = _BATCH_REASONS.get(job.reason, job.reason)
        return f"{text} (exit code {job.exit_code})" if job.reason == "BackoffLimitExceeded" and job.exit_code else text
    if _batch_state(job) is JobState.STARTING:
        return "It has been given a GPU, and its pod is not ready yet"
    place = f"Position {job.position} in its queue" if job.position else "Waiting in its queue"
    place += " (next)" if job.position == 1 else ""
    return f"{place}. It was evicted, and will start over" if job.started else place


def _batch_details(job: schemas.Job) -> dict[str, str]:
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


# Servers. Names are reused, so each run of a name is a job of its own, identified by `started`


class ServerList:
    """The servers as of one read of their list."""

    def __init__(self, client: DhbwClient, stored_jobs: StoredJobs) -> None:
        self.client = client
        self.stored_jobs = stored_jobs

    @cached_property
    def _records(self) -> Records[schemas.Server]:
        return Records[schemas.Server]().read(
            self.client.pages(SERVERS_PATH),
            schemas.Server,
            lambda server: server if server.ready or server.pending else None,  # otherwise it is stopped
            lambda plain: plain["name"] or "-",
        )

    def all(self) -> list[schemas.Server]:
        """For actions, which must not take a record that cannot be read for a server that is not there."""
        if self._records.notices:
            raise ProviderError(Cause.BAD_REPLY, f"The list of servers is not complete. {self._records.notices[0]}")
        return self._records.items

    def named(self, name: str) -> schemas.Server | None:
        found = next((server for server in self._records.items if server.id == name), None)
        if found is None and (name in self._records.unreadable or not self._records.complete):
            self.all()
        return found

    def is_run(self, job: JobReport, server: schemas.Server) -> bool:
        if not may_be_same_person(job.owner, self.client.me.email):
            return False
        if job.ref.get("started") and start_stamp(server):
            return bool(job.ref["started"] == start_stamp(server))
        # The hub has no `started` in the first moments of a start and the last of a stop.
        if server.pending == "stop":
            return True
        begun_anew = server.pending == "spawn" and job.state is not JobState.STARTING
        alike = (job.project, job.partition) == (server.project, server.profile)
        return alike and not begun_anew and job.state not in ENDED_STATES

    def list_jobs(self) -> JobListing:
        servers = self._records.items
        known = self.stored_jobs.jobs([server.id for server in servers])
        jobs = [report for server in servers for report in self.reports(server, known.get(server.id))]
        return JobListing(jobs=jobs, kinds=(JobKind.SERVER,), **self._records.caveats())

    def reports(self, server: schemas.Server, known: JobReport | None, gpu_class: str = "") -> list[JobReport]:
        """The server's own report comes last, after the end of any run whose name it has taken."""
        if known and self.is_run(known, server):
            # The list can still show a start that has failed.
            is_over = known.state in (JobState.FAILED, JobState.STOPPED) and not server.ready
            return [] if is_over else [self.report(server, known, gpu_class)]
        new = self.report(server, None, gpu_class)
        if known is None or known.state in ENDED_STATES:
            return [new]
        if known.state is JobState.STARTING or not may_be_same_person(known.owner, self.client.me.email):
            return [
                ended_server_report(known, JobState.LOST, "Another server has its name, and how it ended is not known"),
                new,
            ]
        return [ended_server_report(known, JobState.STOPPED, LEFT_THE_LIST), new]

    def report(self, server: schemas.Server, same: JobReport | None, gpu_class: str = "") -> JobReport:
        state = _PENDING_STATES.get(server.pending or "", JobState.RUNNING if server.ready else JobState.STARTING)
        asked_at = (same and same.submitted_at) or parse_time(server.started) or datetime.now(UTC)
        before = same.ref if same else {}
        ref = {
            "started": start_stamp(server) or before.get("started", ""),
            "gpu_class": gpu_class or before.get("gpu_class", ""),
            "image": server.image,
        }
        return JobReport(
            native_id=server.id,
            label=server.name or "default",
            attempt=asked_at.isoformat(),
            kind=JobKind.SERVER,
            name=server.name or "default",
            owner=self.client.me.email,
            project=server.project,
            partition=server.profile,
            state=state,
            native_state=server.pending or "ready",
            gpus=0 if server.profile in self.client.facts.get("gpuless_profiles", ()) else None,
            submitted_at=asked_at,
            unbroken=bool(start_stamp(server)),
            restarts=0,  # so that the store never takes a later run of the name for another attempt
            url=server.url.partition("?")[0],
            last_activity=parse_time(server.last_activity),
            details=_server_details(ref),
            ref=ref,
        )

    def progress(self, name: str) -> schemas.Progress | None:
        try:
            return self.client.get(f"{SERVERS_PATH}/{segment(name)}/progress", schemas.Progress)
        except ProviderError as error:
            if error.cause is Cause.NOT_FOUND:  # the server was removed, or this version has no such route
                return None
            raise

    def read_starts(self) -> JobUpdates:
        watched = [job for job in self.stored_jobs.starting_jobs() if job.kind is JobKind.SERVER]
        if not watched:
            return JobUpdates(jobs=[])
        # Progress does not say which run it is about, so the list must.
        listed, owner = {server.id: server for server in self._records.items}, self.client.me.email

        def read(job: JobReport) -> JobReport | None:
            server = listed.get(job.native_id)
            if job.kind is not JobKind.SERVER or not may_be_same_person(job.owner, owner):
                return None
            if (server and not self.is_run(job, server)) or not (progress := self.progress(job.native_id)):
                return None
            if progress.failed:
                return failed_start_report(job, progress)
            if server is None or not (progress.starting or progress.ready):
                return None
            report = _with_progress(self.report(server, job), progress)
            if progress.ready and report.state is JobState.STARTING:
                return replace(report, state=JobState.RUNNING, native_state="ready")
            return report

        return read_progress(self.stored_jobs.starting_jobs(), read)

    def outcome(self, job: JobReport) -> list[JobReport]:
        if not may_be_same_person(job.owner, self.client.me.email):
            return []  # the token is now someone else's, and cannot see it
        if progress := self.progress(job.native_id):
            if progress.starting or progress.ready:  # the list missed it, or the next one will show a later run
                return [replace(job, restarts=0, details=_server_details(job.ref))]
            if progress.failed and (job.state is JobState.STARTING or job.started_at is None):
                return [replace(failed_start_report(job, progress), listed=False)]
        return [replace(ended_server_report(job, JobState.STOPPED, LEFT_THE_LIST), listed=False)]


def start_stamp(server: schemas.Server) -> str:
    started = parse_time(server.started)
    return started.isoformat() if started else ""


def ended_server_report(job: JobReport, state: JobState, reason: str) -> JobReport:
    return replace(
        job, state=state, native_state="", reason=reason, restarts=0, details=_server_details(job.ref), listed=True
    )


def failed_start_report(job: JobReport, progress: schemas.Progress) -> JobReport:
    reason = progress.message or "The start failed, and the platform gives no reason"
    report = _with_progress(ended_server_report(job, JobState.FAILED, reason), progress)
    last = Event(reason, stage=Stage.FAILED, warning=True)
    # With no steps in the reply, those that were stored say more than the failure alone.
    return replace(report, events=(*report.events, last)) if report.events else report


def _with_progress(report: JobReport, progress: schemas.Progress) -> JobReport:
    steps = progress.events or []
    events = tuple(
        Event(step.message, stage=stage_of(step.message), warning="[Warning]" in step.message)
        for step in steps
        if step.message
    )
    percent = next((step.progress for step in reversed(steps) if step.progress is not None), None)
    return replace(report, events=events or None, progress=percent)


def _server_details(ref: Mapping[str, Any]) -> dict[str, str]:
    return {label: ref[key] for label, key in (("GPU class", "gpu_class"), ("Image", "image")) if ref.get(key)}


# Start options


class StartOption(msgspec.Struct, frozen=True, array_like=True):
    """One combination that the platform allows."""

    project: str
    profile: str
    gpu_class: str  # empty for a profile without a GPU
    available: bool  # its class has GPUs at present
    label: str

    @property
    def value(self) -> str:
        return "/".join(filter(None, (self.project, self.profile, self.gpu_class)))

    @property
    def request(self) -> dict[str, str]:
        return {"project": self.project, "profile": self.profile} | (
            {"gpu_class": self.gpu_class} if self.gpu_class else {}
        )


def stored_start_options(facts: Mapping[str, Any]) -> list[StartOption]:
    return msgspec.convert(facts.get("starts", []), list[StartOption])


def options_for(starts: list[StartOption], project: str, profile: str) -> list[StartOption]:
    return [start for start in starts if (start.project, start.profile) == (project, profile)]


def read_start_options(client: DhbwClient) -> list[StartOption]:
    try:
        options = client.get("/v1/gpu/start-options", schemas.StartOptions)
    except ProviderError as error:
        if error.cause not in ABSENT:
            raise
        options = schemas.StartOptions([], [])
    profiles = {profile.slug: profile for profile in options.profiles or ()}
    starts = [
        start
        for project in options.projects or ()
        for slug in project.profiles or ()
        if slug in profiles
        for start in _combinations(project, profiles[slug])
    ]
    classes = {item.id: item for project in options.projects or () for item in project.gpu_classes or ()}
    client.facts["starts"] = [list(msgspec.structs.astuple(start)) for start in starts]
    client.facts["gpuless_profiles"] = sorted(slug for slug, profile in profiles.items() if not profile.gpu)
    client.facts["offered_classes"] = [
        [clean(item.name or item.id), clean(item.hardware), "yes" if item.available else "no"]
        for item in classes.values()
    ]
    return starts


def _combinations(project: schemas.OfferedProject, profile: schemas.Profile) -> list[StartOption]:
    label = f"{project.name or project.slug}: {profile.name or profile.slug}"
    if not profile.gpu:
        return [StartOption(project.slug, profile.slug, "", True, clean(label))]
    return [
        StartOption(project.slug, profile.slug, item.id, item.available, clean(f"{label}, on {_class_label(item)}"))
        for item in project.gpu_classes or ()
    ]


def _class_label(item: schemas.OfferedClass) -> str:
    return (item.name or item.id) + (item.hardware and f" ({item.hardware})")
