"""Listing the jobs of every project, without paging through all their history at each poll."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, read_where_allowed
from fleet.providers.lightning import wire
from fleet.providers.lightning.api import Lightning, Project
from fleet.providers.lightning.jobs import is_multi_machine, multi_machine_report, project_of, single_report
from fleet.providers.lightning.reservations import Reservations
from fleet.providers.reports import ENDED_STATES, JobListing, JobReport, JobState
from fleet.providers.settings import import_cutoff

READ_ALL_EVERY = timedelta(hours=1)
CLOCK_SLACK = timedelta(minutes=10)
COST_SETTLES = timedelta(minutes=10)  # after a job's end, it is still reported for this long
READ_SINGLY = 10  # of a project's oldest live jobs, rather than paging back to them


@dataclass
class _Found:
    project: Project
    single: Records[wire.Job]
    multi: Records[wire.Job]


def list_jobs(api: Lightning, stored_jobs: StoredJobs, facts: dict[str, Any]) -> JobListing:
    now = datetime.now(UTC)
    projects = api.projects()
    live = stored_jobs.live_jobs()
    last = facts.get("read_all") or {}
    read_at = wire.moment(last.get("at"))
    known = last["projects"] if read_at and now - read_at < READ_ALL_EVERY else []

    def read(project: Project) -> _Found:
        since = read_at if project.id in known else None
        return _read_project(api, project, since, [job for job in live if job.ref["project"] == project.id])

    found, refusals = read_where_allowed(read, projects.items)
    if refusals and not found:
        raise refusals[0][1]
    listing = JobListing(jobs=[], **projects.caveats())
    listing.notices += [f"The jobs of {project.name} are not shown. {error}" for project, error in refusals]
    refused = {project.id for project, _ in refusals}
    listing.unreadable |= {job.native_id for job in live if job.ref["project"] in refused}
    oldest = import_cutoff(api.config)
    for each in found:
        _add_project(listing, api, each, stored_jobs, now, oldest)
    listing.notices = list(dict.fromkeys(listing.notices))
    facts["read_all"] = {
        "at": last["at"] if known else wire.stamp(now),
        "projects": [each.project.id for each in found],
    }
    return listing


def read_again(api: Lightning, job: JobReport) -> JobReport | None:
    project = project_of(job)
    if not is_multi_machine(job):
        record = api.job(project, job.native_id)
        return _completed(single_report(record, project), job, Reservations(api)) if record else None
    listed = api.multi_machine_jobs(project, _before([job.submitted_at]))
    record = next((each for each in listed.items if each.id == job.native_id), None)
    if record is None and (job.native_id in listed.unreadable or not listed.complete):
        raise ProviderError(Cause.BAD_REPLY, "Lightning AI's record of the job could not be read.")
    if (record := record or api.multi_machine_job(project, job.native_id)) is None:
        return None
    return _completed(_with_parts(api, project, [record], {job.native_id: job}).items[0], job, Reservations(api))


def _read_project(api: Lightning, project: Project, since: datetime | None, live: Sequence[JobReport]) -> _Found:
    singles = sorted(
        (job for job in live if not is_multi_machine(job)),
        key=lambda job: job.submitted_at.timestamp() if job.submitted_at else 0,
    )
    single = api.single_jobs(project, _before([since, *(job.submitted_at for job in singles[READ_SINGLY:])]))
    seen = {job.id for job in single.items} | single.unreadable
    for job in singles[:READ_SINGLY]:
        if since and job.native_id not in seen:
            try:
                record = api.job(project, job.native_id)
            except ProviderError as error:
                if error.cause is not Cause.BAD_REPLY:
                    raise
                single.unreadable.add(job.native_id)
                single.notices.append(f"Skipped {job.native_id}. {error}")
            else:
                single.items += [record] if record else []
    try:
        starts = (job.submitted_at for job in live if is_multi_machine(job))
        multi = api.multi_machine_jobs(project, _before([since, *starts]))
    except ProviderError as error:
        if error.cause not in (*ABSENT, Cause.REFUSED):
            raise
        unseen = {job.native_id for job in live if is_multi_machine(job)}
        multi = Records(unreadable=unseen, notices=[f"Multi-machine jobs are not shown. {error}"])
    return _Found(project, single, multi)


def _add_project(
    listing: JobListing, api: Lightning, found: _Found, stored_jobs: StoredJobs, now: datetime, oldest: datetime
) -> None:
    project = found.project
    single = {job.id: job for job in found.single.items if not (job.multi_machine_job_id or job.deployment_id)}
    multi = [job for job in found.multi.items if job.id not in single and job.id not in found.single.unreadable]
    stored = stored_jobs.jobs([wire.named(job.id) for job in (*single.values(), *multi)])

    def is_news(report: JobReport) -> bool:
        before = stored.get(report.native_id)
        if report.state not in ENDED_STATES:
            return True
        if before is None:
            return (report.ended_at or report.submitted_at or now) >= oldest
        repriced = report.cost not in (None, before.ref.get("cost"))
        outdated = not is_multi_machine(report) and (repriced or not report.ref.keys() <= before.ref.keys())
        return before.state is not report.state or outdated or now - (before.ended_at or now) < COST_SETTLES

    def needs_parts(job: wire.Job) -> bool:
        outline, before = multi_machine_report(job, (), project), stored.get(wire.named(job.id))
        if outline.state not in ENDED_STATES and before and before.native_state == outline.native_state:
            # Its own word is not known, but its machines may have shown that it is over.
            return before.state is JobState.LOST or before.state not in ENDED_STATES
        return is_news(outline)

    joined = _with_parts(api, project, [job for job in multi if needs_parts(job)], stored)
    news = filter(is_news, [*(single_report(job, project) for job in single.values()), *joined.items])
    reservations = Reservations(api)
    listing.jobs += (_completed(report, stored.get(report.native_id), reservations) for report in news)
    listing.notices += joined.notices
    for records in (found.single, found.multi):
        listing.unreadable |= records.unreadable
        listing.complete &= records.complete
        listing.notices += records.notices


def _with_parts(
    api: Lightning, project: Project, jobs: Sequence[wire.Job], stored: Mapping[str, JobReport]
) -> Records[JobReport]:
    if not jobs:
        return Records()
    parts = api.jobs_and_parts(project, _before([wire.moment(job.created_at) for job in jobs]))
    reports = [
        multi_machine_report(job, [part for part in parts.items if part.multi_machine_job_id == job.id], project)
        for job in jobs
    ]
    for report in reports if parts.unreadable or not parts.complete else ():
        before = stored.get(report.native_id)
        if before and report.cost is not None:  # the sum may lack a machine
            report.cost = report.ref["cost"] = max(report.cost, before.ref.get("cost") or 0)
    return Records(reports, notices=parts.notices)


def _completed(report: JobReport, before: JobReport | None, reservations: Reservations) -> JobReport:
    reservations.limit(report, before)  # from the latest start, since a restart reserves a machine anew
    return _from_first_start(report, before)


def _from_first_start(report: JobReport, before: JobReport | None) -> JobReport:
    """A restart is no new attempt, so a later `startedAt` would erase the hours before it."""
    if before is None:
        return report
    if before.state in ENDED_STATES - {JobState.LOST} and report.native_state in ("delete", "deleted"):
        report.state, report.ended_at = before.state, before.ended_at  # tidying it away is no part of its run
    if first := before.started_at or wire.moment(before.ref.get("first_start")):
        report.started_at = min(first, report.started_at or first)
        if report.state is JobState.QUEUED and report.ref["stoppable"]:  # it waits again for a machine
            report.ref["first_start"], report.started_at = report.started_at.isoformat(), None
    return report


def _before(times: Sequence[datetime | None]) -> datetime | None:
    """How far back a list must go to hold the jobs made at these times. None is all the way."""
    return min(at for at in times if at) - CLOCK_SLACK if all(times) else None
