"""The jobs feed, fresh reads of one job, and what became of one that has gone."""

from datetime import UTC, datetime, timedelta

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.kubernetes import rights
from fleet.providers.kubernetes.cluster import Cluster, unless_forbidden
from fleet.providers.kubernetes.jobs import reports_of
from fleet.providers.kubernetes.reasons import Why, why_failed
from fleet.providers.kubernetes.runs import notes_of
from fleet.providers.kubernetes.states import DELETED
from fleet.providers.kubernetes.surroundings import around_all, around_one, messages_in
from fleet.providers.kubernetes.workloads import Workload, all_workloads, is_watched, one_workload
from fleet.providers.reports import ENDED_STATES, JobListing, JobReport, JobState


def job_listing(cluster: Cluster, stored_jobs: StoredJobs) -> JobListing:
    records = all_workloads(cluster, stored_jobs)
    cutoff = datetime.now(UTC) - timedelta(days=cluster.config["history_days"])
    workloads = [workload for workload in records.items if workload.known or not _ended_before(workload, cutoff)]
    around = around_all(cluster, workloads)
    jobs = [report for workload in workloads for report in reports_of(cluster, workload, around)]
    listing = JobListing(jobs=jobs, **records.caveats())
    listing.notices += around.notices
    try:
        rights.cover(cluster, {job.project for job in jobs})
    except ProviderError as error:
        if error.cause is Cause.RATE_LIMITED:
            raise
        listing.notices.append(f"Could not ask what the token may do. {error}")
    return listing


def _ended_before(workload: Workload, cutoff: datetime) -> bool:
    standing = workload.standing
    return standing.state in ENDED_STATES and (standing.at or workload.run.released() or cutoff) < cutoff


def fresh_reports(cluster: Cluster, workload: Workload) -> list[JobReport]:
    return reports_of(cluster, workload, around_one(cluster, workload))


def ended(job: JobReport, state: JobState, native: str, why: Why, at: datetime | None = None) -> JobReport:
    """The last word on a job whose record is gone."""
    notes = notes_of(job)
    return msgspec.structs.replace(
        job,
        state=state,
        native_state=native,
        reason=why.text,
        native_reason=why.native,
        started_at=notes.began,
        ended_at=notes.released or at,
        deadline=None,
        listed=False,
    )


def outcome(cluster: Cluster, job: JobReport) -> list[JobReport]:
    """Kubernetes keeps no history, but a Job's events outlive it by up to an hour."""
    workload = unless_forbidden(lambda: one_workload(cluster, job))
    if workload and is_watched(cluster, workload):  # the listing was wrong
        return fresh_reports(cluster, workload)
    if job.ref["resource"] == "jobs":
        for message in messages_in(cluster, job.project, job.native_id) or ():
            if message.reason == "Completed":
                return [ended(job, JobState.SUCCEEDED, "Complete", Why(), message.last)]
            if message.reason in ("BackoffLimitExceeded", "DeadlineExceeded", "PodFailurePolicy"):
                return [ended(job, JobState.FAILED, "Failed", why_failed(None, message.reason), message.last)]
    if job.state is JobState.STOPPING and job.reason == DELETED.text:
        return [ended(job, JobState.STOPPED, "Deleted", DELETED)]
    return []
