"""Reading batch jobs and their logs. The platform lists every job that it ever ran, one project at a time."""

import time
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.dhbw import batch, wire
from fleet.providers.dhbw.api import LARGEST_PAGE, DhbwApi, same_person
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records, read_where_allowed, segment, suppress_absent
from fleet.providers.reports import ENDED_STATES, JobKind, JobListing, JobReport, JobState, LogTail
from fleet.providers.settings import import_cutoff
from fleet.providers.utils.text import parse_time

J = TypeVar("J", bound=wire.Job)

PATH = "/v1/gpu/jobs"
SHORT_PAGE = 100
SWEEP_SECONDS = 3600  # how often the lists are read to their ends
CLOCK_SLACK = 600
LOG_LINES = 5000
KEPT_LOG_BYTES = 63 * 1024  # about what the platform keeps once the pod is gone
LOG_KEPT_FOR = timedelta(days=30)
_STEPS_BACK = (
    (JobState.QUEUED, JobState.STARTING),
    (JobState.QUEUED, JobState.RUNNING),
    (JobState.STARTING, JobState.RUNNING),
)


def read_one(api: DhbwApi, job_id: str, shape: type[J]) -> J | None:
    return api.find(f"{PATH}/{segment(job_id)}", shape)


def listing(api: DhbwApi, stored_jobs: StoredJobs) -> JobListing:
    live = [job for job in stored_jobs.live_jobs() if job.kind is JobKind.BATCH]
    now, swept_at = time.time(), api.facts.get("swept_at", 0)
    sweep = not 0 <= now - swept_at < SWEEP_SECONDS
    # Whatever is older than this had ended by the last poll.
    horizon = 0 if sweep else min([swept_at, *(job.ref["submitted"] or 0 for job in live)]) - CLOCK_SLACK

    def read(project: str | None) -> list[msgspec.Raw]:
        limit = LARGEST_PAGE if sweep else SHORT_PAGE
        return api.pages(PATH, {"project": project}, limit=limit, enough=lambda page: _is_before(page[-1], horizon))

    raws = read(None)
    projects = _overseen(api, {job.project for job in live if not same_person(job.owner, api.me.email)})
    lists, refusals = read_where_allowed(read, projects.items)
    raws += [raw for page in lists for raw in page]
    projects.notices += [f"Other people's jobs in {slug} are not shown. {error}" for slug, error in refusals]
    records = Records[wire.Job]().read(raws, wire.Job, lambda job: job, lambda plain: plain["id"])
    refused = {slug for slug, _ in refusals}
    records.unreadable |= {job.native_id for job in live if job.project in refused}
    jobs = {job.id: job for job in records.items}
    known = stored_jobs.jobs(jobs)
    reports = [report for job in jobs.values() for report in _news(api, job, known.get(job.id))]
    if sweep:
        api.facts["swept_at"] = int(now)
    return JobListing(
        jobs=reports,
        kinds=(JobKind.BATCH,),
        unreadable=records.unreadable,
        complete=records.complete,
        notices=list(dict.fromkeys(records.notices + projects.notices)),
    )


def _overseen(api: DhbwApi, with_live_jobs: set[str]) -> Records[str]:
    """The projects in which the token sees everyone's jobs and which can have any, and those known to have some."""
    projects = Records[wire.Project]()
    with suppress_absent():
        projects = api.projects()
    slugs = {
        project.slug
        for project in projects.items
        if api.me.is_admin or project.role == "manager"
        if not (project.limits and project.limits.jobs_per_person == 0)
    }
    return Records(sorted(slugs | with_live_jobs), notices=projects.notices)


def _is_before(raw: msgspec.Raw, horizon: float) -> bool:
    jobs = Records[wire.Job]().read([raw], wire.Job, lambda job: job, str).items
    submitted = parse_time(jobs[0].submitted) if jobs else None
    return submitted is not None and submitted.timestamp() < horizon


def _news(api: DhbwApi, job: wire.Job, known: JobReport | None) -> list[JobReport]:
    state = batch.state_of(job)
    if known is None:
        ended_at = parse_time(job.ended) or parse_time(job.submitted)
        cutoff = import_cutoff(api.config)
        return [] if state in ENDED_STATES and (ended_at is None or ended_at < cutoff) else batch.reports(job, None)
    if known.state in ENDED_STATES and known.state is not JobState.LOST:
        return []
    # The list can be a minute behind what an action has read, so a step back must be seen live to count.
    if job.evictions < known.ref["evictions"] or (state, known.state) in _STEPS_BACK:
        job = read_one(api, job.id, wire.Job) or job
    return batch.reports(job, known)


def read_again(api: DhbwApi, job: JobReport) -> list[JobReport]:
    found = read_one(api, job.native_id, wire.Job)
    return batch.reports(found, job) if found else []


def outcome(api: DhbwApi, job: JobReport) -> list[JobReport]:
    """It may turn out to be live. The platform also answers 404 when it cannot look up who manages the project."""
    reports = read_again(api, job)
    if reports or api.me.is_admin or same_person(job.owner, api.me.email):
        return reports
    if not any(project.slug == job.project and project.role == "manager" for project in api.projects().items):
        raise ProviderError(Cause.FORBIDDEN, f"The token is not shown other people's jobs in {job.project}.")
    return []


def why_no_log(job: JobReport) -> str:
    if not job.ref.get("has_run") and job.state in (*batch.WAITING, JobState.STOPPED):
        return "It has not run, so it has no log."
    if job.ended_at and datetime.now(UTC) - job.ended_at > LOG_KEPT_FOR:
        return "DHBW Cloud keeps a log for 30 days. The whole output is in the owner's home, under ~/jobs."
    return ""


def read_log(api: DhbwApi, job: JobReport, max_bytes: int) -> LogTail:
    text = api.get(f"{PATH}/{segment(job.native_id)}/log", wire.Log, {"lines": LOG_LINES}).log
    data = text.encode()
    only_kept_end = job.state is not JobState.RUNNING and KEPT_LOG_BYTES <= len(data) <= 64 * 1024
    cut = len(data) > max_bytes or text.count("\n") >= LOG_LINES or only_kept_end
    return LogTail(text=data[-max_bytes:].decode(errors="ignore"), cut=cut)
