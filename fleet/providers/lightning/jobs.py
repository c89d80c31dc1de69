"""Lightning's single- and multi-machine jobs: listing them, and making their reports."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, read_where_allowed, suppress_absent
from fleet.providers.lightning import schemas
from fleet.providers.lightning.client import LightningClient, Project
from fleet.providers.lightning.nodes import clusters_of
from fleet.providers.reports import ENDED_STATES, Holding, JobListing, JobReport, JobState, Panel, Stint
from fleet.providers.settings import import_cutoff
from fleet.providers.utils.text import duration, redact_secrets

CURRENCY = "USD"
MAX_MACHINES = 10_000
MAX_COST = 10**9
MAX_SECONDS = 10 * 365 * 86400
RESERVED_FOR = "Machine reserved for"
STATES = {
    **dict.fromkeys(("pending", "creating"), JobState.QUEUED),
    **dict.fromkeys(("running", "restarting"), JobState.RUNNING),
    **dict.fromkeys(("stop", "stopping", "delete", "complete", "fail"), JobState.STOPPING),
    **dict.fromkeys(("stopped", "deleted"), JobState.STOPPED),
    "completed": JobState.SUCCEEDED,
    "failed": JobState.FAILED,
}
STOPPABLE = (JobState.QUEUED, JobState.RUNNING)

PUBLIC_GCP = "gcp-lightning-public-prod"  # Lightning's own cloud account, which a project's list may lack
_RESERVATION_NOTES = {
    True: "the job is stopped when that ends",
    False: "not a time limit",
    None: "on GCP, the job is stopped when that ends",
}

FULL_READ_INTERVAL = timedelta(hours=1)
LIST_OVERLAP = timedelta(minutes=10)  # how much further back a list is read, since Lightning's clock is not ours
COST_SETTLES = timedelta(minutes=10)  # after a job's end, it is still reported for this long
MAX_SINGLE_READS = 10  # of a project's oldest live jobs, rather than paging back to them


# From job records to reports


def _known_state(job: schemas.Job) -> JobState | None:
    return STATES.get((job.state or "").lower().removeprefix("multimachinejob_state_"))


def project_of(job: JobReport) -> Project:
    return Project(job.ref["project"], job.project)


def is_multi_machine(job: JobReport) -> bool:
    return "parts" in job.ref


def single_machine_report(job: schemas.Job, project: Project) -> JobReport:
    report = _job_report(job, project, _known_state(job), job.secrets)
    report.panels = _timings_panel(job)
    return report


def _multi_machine_report(job: schemas.Job, parts: Sequence[schemas.Job], project: Project) -> JobReport:
    """One job for all its machines. `parts` also holds those of runs that were retried."""
    parts = sorted(parts, key=lambda part: (len(part.name or ""), part.name or "", part.id))
    secrets = {secret for each in (job, *parts) for secret in each.secrets}
    states = [_known_state(part) for part in parts]
    state = _known_state(job) or _state_of_parts(job, states)
    if state is JobState.RUNNING and parts and all(each in (*ENDED_STATES, JobState.STOPPING) for each in states):
        state = JobState.STOPPING  # its own state lags, and a stop could relabel the outcome
    costs = [cost for part in parts if (cost := _job_cost(part)) is not None]
    report = _job_report(job, project, state, secrets, sum(costs) if costs else None)

    machines = (job.spec and job.spec.num_instances) or sum(each not in ENDED_STATES for each in states) or len(parts)
    spec = next((part.spec for part in parts if part.spec), None)
    each, model = schemas.spec_gpus(spec) if spec else (None, "")
    each = report.gpus if each is None else each
    counted = 0 < machines <= MAX_MACHINES
    report.gpus, report.gpu_model = each * machines if each is not None and counted else None, model or report.gpu_model
    report.details = {**(_spec_details(spec) if spec else {}), **report.details}
    report.ref |= _spec_ref(spec) if spec else {}
    report.details["Machines"] = str(machines) if counted else "not known"
    report.started_at = report.started_at or min(_parse_times(part.started_at for part in parts), default=None)
    if report.state in ENDED_STATES:
        report.ended_at = report.ended_at or max(_parse_times(part.stopped_at for part in parts), default=None)
    if any(_parse_times(part.started_at for part in parts)):
        report.stints = tuple(_stints(parts, Holding("", each, None, report.gpu_model), report))
    report.ref["parts"] = [[part.id, part.name or part.id] for part in parts]
    report.ref["running"] = [part.id for part in parts if _known_state(part) is JobState.RUNNING]
    rows = tuple(_part_row(part, secrets) for part in parts)
    report.panels = (Panel("Machines", ("Name", "State", "Cost", "Message"), rows),) if rows else ()
    return report


def _stints(parts: Sequence[schemas.Job], holding: Holding, whole: JobReport) -> Iterator[Stint]:
    """Each machine for its own time. One that has ended without a date counts only while it was seen."""
    for part in parts:
        start, end = schemas.past_time(part.started_at), schemas.past_time(part.stopped_at)
        if _known_state(part) in ENDED_STATES or whole.state in ENDED_STATES:
            end = end or (None if whole.end_is_guessed or _known_state(part) in ENDED_STATES else whole.ended_at)
            if start and end:
                yield Stint(start, end, holding)
        elif start and _known_state(part) is not JobState.QUEUED:
            yield Stint(start, None, holding)


def money(amount: float) -> str:
    return f"{amount:,.2f} {CURRENCY}"


def _state_of_parts(job: schemas.Job, states: Sequence[JobState | None]) -> JobState | None:
    """The states of a multi-machine job are not published. Those of its machines are."""
    if schemas.past_time(job.stopped_at) and states and ENDED_STATES.issuperset(states):
        return next(state for state in (JobState.FAILED, JobState.STOPPED, JobState.SUCCEEDED) if state in states)
    return next((state for state in (JobState.RUNNING, JobState.STOPPING, JobState.QUEUED) if state in states), None)


def _job_report(
    job: schemas.Job, project: Project, state: JobState | None, secrets: set[str], cost: float | None = None
) -> JobReport:
    spec = job.spec or schemas.Spec()
    gpus, model = schemas.spec_gpus(spec)
    cost = _job_cost(job) if cost is None else cost
    message, server_error = redact_secrets(job.message or "", secrets), redact_secrets(job.server_error or "", secrets)
    # A restart is no new attempt: `totalCost` is assumed to cover all restarts, and would be counted once for each.
    details = {"Message": message, "Server error": server_error, "Restarts": str(job.restart_count or "")}
    return JobReport(
        native_id=schemas.require_id(job.id),
        attempt=schemas.require_id(job.id),
        name=job.name or "",
        owner=job.user_id or "",
        project=project.name,
        partition=spec.cluster_id or job.cluster_id or "",
        state=state or JobState.QUEUED,
        native_state=job.state or "",
        reason=message or server_error,
        gpus=gpus,
        gpu_model=model,
        submitted_at=schemas.past_time(job.created_at),
        started_at=schemas.past_time(job.started_at),
        ready_at=schemas.past_time(job.ready_at),
        ended_at=schemas.past_time(job.stopped_at) or schemas.past_time(job.updated_at)
        if state in ENDED_STATES
        else None,
        end_is_guessed=state in ENDED_STATES and not schemas.past_time(job.stopped_at),
        cost=cost,
        currency="" if cost is None else CURRENCY,
        details={**_spec_details(spec), **{label: text for label, text in details.items() if text}},
        ref={"project": project.id, "cost": cost, "stoppable": state in STOPPABLE, **_spec_ref(spec)},
    )


def _spec_details(spec: schemas.Spec) -> dict[str, str]:
    """Not the command, in which people put keys."""
    reserved = _reserved_seconds(spec)
    details = {
        "Image": spec.image,
        "Machine": spec.instance_name or spec.instance_type,
        "Spot": None if spec.spot is None else "Yes, so it can be interrupted" if spec.spot else "No",
        RESERVED_FOR: duration(reserved) if reserved else None,
    }
    return {label: text for label, text in details.items() if text}


def _spec_ref(spec: schemas.Spec) -> dict[str, Any]:
    """What the confirmations and the time limit depend on."""
    minutes, seconds = spec.reserve_machines_timeout_minutes or 0, _reserved_seconds(spec)
    return {
        "keeps_machine": bool(spec.keep_machine_after_stop) or minutes > 0,
        "kept_minutes": minutes if 0 < minutes * 60 <= MAX_SECONDS else None,
        "saves_artifacts": bool(spec.artifacts_destination),
        "reservation": seconds
        and {"seconds": seconds, "spot": bool(spec.spot), "cluster": spec.cluster_id, "machine": spec.instance_name},
    }


def _reserved_seconds(spec: schemas.Spec) -> int | None:
    seconds = spec.requested_run_duration_seconds or 0
    return seconds if 0 < seconds <= MAX_SECONDS else None


def _job_cost(job: schemas.Job) -> float | None:
    cost = job.total_cost
    return cost if cost is not None and 0 <= cost <= MAX_COST else None


def _parse_times(texts: Iterable[str | None]) -> list[datetime]:
    return [at for at in map(schemas.past_time, texts) if at]


def _part_row(part: schemas.Job, secrets: set[str]) -> tuple[str, ...]:
    cost = _job_cost(part)
    message = redact_secrets(part.message or part.server_error or "", secrets)
    return part.name or part.id or "", part.state or "", "" if cost is None else money(cost), message


def _timings_panel(job: schemas.Job) -> tuple[Panel, ...]:
    steps = [
        (start, name, schemas.past_time(timing.end))
        for name, timing in (job.timings or {}).items()
        if timing and (start := schemas.past_time(timing.start))
    ]
    rows = tuple((name, duration((end - start).total_seconds()) if end else "") for start, name, end in sorted(steps))
    return (Panel("Timings", ("Step", "Took"), rows),) if rows else ()


# Time limits


class Reservations:
    """Finds out whether a job ends with its machine's reservation. On GCP it does, and elsewhere it runs on.

    One is made for each poll or action. A job's `ref` keeps the answer, so it is looked up once.
    """

    def __init__(self, client: LightningClient) -> None:
        self.client = client
        self._answers: dict[tuple[Project, str, str], bool | None] = {}

    def limit(self, report: JobReport, before: JobReport | None) -> None:
        """Gives the report its time limit and deadline.

        GCP is assumed to count from the job's start, and not from when the job got its machine.
        """
        if not (reservation := report.ref.get("reservation")):
            return
        stops = before.ref.get("stops") if before else None
        if stops is None:
            stops = (
                False
                if reservation["spot"]
                else self._stops(project_of(report), reservation["cluster"], reservation["machine"])
            )
        report.ref["stops"] = stops
        report.details[RESERVED_FOR] += f" ({_RESERVATION_NOTES[stops]})"
        if stops:
            report.time_limit = math.ceil(reservation["seconds"] / 60)
        if stops and report.started_at and report.state not in (*ENDED_STATES, JobState.QUEUED):
            report.deadline = report.started_at + timedelta(seconds=reservation["seconds"])

    def _stops(self, project: Project, cluster: str, machine: str) -> bool | None:
        key = project, cluster, machine
        if key not in self._answers:
            try:
                self._answers[key] = self._is_gcp(project, cluster) and self._can_be_reserved(project, machine)
            except ProviderError:  # the job is still worth showing
                self._answers[key] = None
        return self._answers[key]

    def _is_gcp(self, project: Project, cluster: str) -> bool | None:
        if cluster == PUBLIC_GCP:
            return True
        found = next((each for each in clusters_of(self.client, project).items if each.id == cluster), None)
        return found.spec.google_cloud_v1 is not None if found and found.spec else None

    def _can_be_reserved(self, project: Project, machine: str) -> bool:
        """Lightning ignores the duration for a machine that its catalogue puts outside GCP's workload scheduler."""
        with suppress_absent():
            query = {"cloudProvider": "GCP", "projectId": project.id}
            for each in self.client.get("/v1/core/accelerators", schemas.Accelerators, query).accelerator or ():
                if machine in (each.slug, each.slug_multi_cloud, each.instance_id, each.secondary_instance_id):
                    return bool(each.dws_supported or each.dws_only)
        return True


# Listing the jobs of every project, without paging through all their history at each poll


@dataclass
class _ProjectJobs:
    project: Project
    single: Records[schemas.Job]
    multi: Records[schemas.Job]


def list_jobs(client: LightningClient, stored_jobs: StoredJobs, facts: dict[str, Any]) -> JobListing:
    now = datetime.now(UTC)
    projects = client.projects()
    live = stored_jobs.live_jobs()
    last = facts.get("read_all") or {}
    read_at = schemas.past_time(last.get("at"))
    known = last["projects"] if read_at and now - read_at < FULL_READ_INTERVAL else []

    def read(project: Project) -> _ProjectJobs:
        since = read_at if project.id in known else None
        return _read_project(client, project, since, [job for job in live if job.ref["project"] == project.id])

    found, refusals = read_where_allowed(read, projects.items)
    if refusals and not found:
        raise refusals[0][1]
    listing = JobListing(jobs=[], **projects.caveats())
    listing.notices += [f"The jobs of {project.name} are not shown. {error}" for project, error in refusals]
    refused = {project.id for project, _ in refusals}
    listing.unreadable |= {job.native_id for job in live if job.ref["project"] in refused}
    oldest = import_cutoff(client.config)
    for each in found:
        _add_project(listing, client, each, stored_jobs, now, oldest)
    listing.notices = list(dict.fromkeys(listing.notices))
    facts["read_all"] = {
        "at": last["at"] if known else schemas.format_time(now),
        "projects": [each.project.id for each in found],
    }
    return listing


def read_job(client: LightningClient, job: JobReport) -> JobReport | None:
    project = project_of(job)
    if not is_multi_machine(job):
        record = client.job(project, job.native_id)
        return _with_history(single_machine_report(record, project), job, Reservations(client)) if record else None
    listed = client.multi_machine_jobs(project, _list_since([job.submitted_at]))
    record = next((each for each in listed.items if each.id == job.native_id), None)
    if record is None and (job.native_id in listed.unreadable or not listed.complete):
        raise ProviderError(Cause.BAD_REPLY, "Lightning AI's record of the job could not be read.")
    if (record := record or client.multi_machine_job(project, job.native_id)) is None:
        return None
    return _with_history(
        _with_parts(client, project, [record], {job.native_id: job}).items[0], job, Reservations(client)
    )


def _read_project(
    client: LightningClient, project: Project, since: datetime | None, live: Sequence[JobReport]
) -> _ProjectJobs:
    singles = sorted(
        (job for job in live if not is_multi_machine(job)),
        key=lambda job: job.submitted_at.timestamp() if job.submitted_at else 0,
    )
    single = client.single_jobs(
        project, _list_since([since, *(job.submitted_at for job in singles[MAX_SINGLE_READS:])])
    )
    seen = {job.id for job in single.items} | single.unreadable
    for job in singles[:MAX_SINGLE_READS]:
        if since and job.native_id not in seen:
            try:
                record = client.job(project, job.native_id)
            except ProviderError as error:
                if error.cause is not Cause.BAD_REPLY:
                    raise
                single.unreadable.add(job.native_id)
                single.notices.append(f"Skipped {job.native_id}. {error}")
            else:
                single.items += [record] if record else []
    try:
        starts = (job.submitted_at for job in live if is_multi_machine(job))
        multi = client.multi_machine_jobs(project, _list_since([since, *starts]))
    except ProviderError as error:
        if error.cause not in (*ABSENT, Cause.REFUSED):
            raise
        unseen = {job.native_id for job in live if is_multi_machine(job)}
        multi = Records(unreadable=unseen, notices=[f"Multi-machine jobs are not shown. {error}"])
    return _ProjectJobs(project, single, multi)


def _add_project(
    listing: JobListing,
    client: LightningClient,
    found: _ProjectJobs,
    stored_jobs: StoredJobs,
    now: datetime,
    oldest: datetime,
) -> None:
    project = found.project
    single = {job.id: job for job in found.single.items if not (job.multi_machine_job_id or job.deployment_id)}
    multi = [job for job in found.multi.items if job.id not in single and job.id not in found.single.unreadable]
    stored = stored_jobs.jobs([schemas.require_id(job.id) for job in (*single.values(), *multi)])

    def needs_report(report: JobReport) -> bool:
        before = stored.get(report.native_id)
        if report.state not in ENDED_STATES:
            return True
        if before is None:
            return (report.ended_at or report.submitted_at or now) >= oldest
        repriced = report.cost not in (None, before.ref.get("cost"))
        outdated = not is_multi_machine(report) and (repriced or not report.ref.keys() <= before.ref.keys())
        return before.state is not report.state or outdated or now - (before.ended_at or now) < COST_SETTLES

    def needs_parts(job: schemas.Job) -> bool:
        outline, before = _multi_machine_report(job, (), project), stored.get(schemas.require_id(job.id))
        if outline.state not in ENDED_STATES and before and before.native_state == outline.native_state:
            # Its own state is not one that we know, but its machines may have shown that it is over.
            return before.state is JobState.LOST or before.state not in ENDED_STATES
        return needs_report(outline)

    joined = _with_parts(client, project, [job for job in multi if needs_parts(job)], stored)
    changed = filter(needs_report, [*(single_machine_report(job, project) for job in single.values()), *joined.items])
    reservations = Reservations(client)
    listing.jobs += (_with_history(report, stored.get(report.native_id), reservations) for report in changed)
    listing.notices += joined.notices
    for records in (found.single, found.multi):
        listing.unreadable |= records.unreadable
        listing.complete &= records.complete
        listing.notices += records.notices


def _with_parts(
    client: LightningClient, project: Project, jobs: Sequence[schemas.Job], stored: Mapping[str, JobReport]
) -> Records[JobReport]:
    if not jobs:
        return Records()
    parts = client.jobs_and_parts(project, _list_since([schemas.past_time(job.created_at) for job in jobs]))
    reports = [
        _multi_machine_report(job, [part for part in parts.items if part.multi_machine_job_id == job.id], project)
        for job in jobs
    ]
    for report in reports if parts.unreadable or not parts.complete else ():
        before = stored.get(report.native_id)
        if before and report.cost is not None:  # the sum may lack a machine
            report.cost = report.ref["cost"] = max(report.cost, before.ref.get("cost") or 0)
    return Records(reports, notices=parts.notices)


def _with_history(report: JobReport, before: JobReport | None, reservations: Reservations) -> JobReport:
    reservations.limit(report, before)  # from the latest start, since a restart reserves a machine anew
    return _from_first_start(report, before)


def _from_first_start(report: JobReport, before: JobReport | None) -> JobReport:
    """A restart is no new attempt, so a later `startedAt` would erase the hours before it."""
    if before is None:
        return report
    if before.state in ENDED_STATES - {JobState.LOST} and report.native_state in ("delete", "deleted"):
        report.state, report.ended_at = before.state, before.ended_at  # deleting an ended job is no part of its run
        report.end_is_guessed = bool(before.ref.get("end_is_guessed"))
    if report.end_is_guessed:
        report.ref["end_is_guessed"] = True
    if first := before.started_at or schemas.past_time(before.ref.get("first_start")):
        if report.stints is None and report.started_at and report.started_at > first:
            # It may have had no machine for part of the time before the restart.
            latest = Stint(report.started_at, report.ended_at, Holding("", report.gpus, None, report.gpu_model))
            report.stints = () if report.end_is_guessed or report.state is JobState.QUEUED else (latest,)
        report.started_at = min(first, report.started_at or first)
        if report.state is JobState.QUEUED and report.ref["stoppable"]:  # it waits again for a machine
            report.ref["first_start"], report.started_at = report.started_at.isoformat(), None
    return report


def _list_since(times: Sequence[datetime | None]) -> datetime | None:
    """How far back a list must go to hold the jobs made at these times. None is all the way."""
    return min(at for at in times if at) - LIST_OVERLAP if all(times) else None
