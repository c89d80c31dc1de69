"""From Lightning's job records to reports."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from fleet.providers.lightning import wire
from fleet.providers.lightning.api import Project
from fleet.providers.lightning.units import spec_gpus
from fleet.providers.reports import ENDED_STATES, JobReport, JobState, Panel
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


def known_state(job: wire.Job) -> JobState | None:
    return STATES.get((job.state or "").lower().removeprefix("multimachinejob_state_"))


def project_of(job: JobReport) -> Project:
    return Project(job.ref["project"], job.project)


def is_multi_machine(job: JobReport) -> bool:
    return "parts" in job.ref


def single_report(job: wire.Job, project: Project) -> JobReport:
    report = _report(job, project, known_state(job), job.secrets)
    report.panels = _timings(job)
    return report


def multi_machine_report(job: wire.Job, parts: Sequence[wire.Job], project: Project) -> JobReport:
    """One job for all its machines. `parts` also holds those of runs that were retried."""
    parts = sorted(parts, key=lambda part: (len(part.name or ""), part.name or "", part.id))
    secrets = {secret for each in (job, *parts) for secret in each.secrets}
    states = [known_state(part) for part in parts]
    state = known_state(job) or _state_of_parts(job, states)
    if state is JobState.RUNNING and parts and all(each in (*ENDED_STATES, JobState.STOPPING) for each in states):
        state = JobState.STOPPING  # its own state lags, and a stop could relabel the outcome
    costs = [cost for part in parts if (cost := _cost(part)) is not None]
    report = _report(job, project, state, secrets, sum(costs) if costs else None)

    machines = (job.spec and job.spec.num_instances) or sum(each not in ENDED_STATES for each in states) or len(parts)
    spec = next((part.spec for part in parts if part.spec), None)
    each, model = spec_gpus(spec) if spec else (None, "")
    each = report.gpus if each is None else each
    counted = 0 < machines <= MAX_MACHINES
    report.gpus, report.gpu_model = each * machines if each is not None and counted else None, model or report.gpu_model
    report.details = {**(_spec_details(spec) if spec else {}), **report.details}
    report.ref |= _spec_notes(spec) if spec else {}
    report.details["Machines"] = str(machines) if counted else "not known"
    report.started_at = report.started_at or min(_times(part.started_at for part in parts), default=None)
    if report.state in ENDED_STATES:
        report.ended_at = report.ended_at or max(_times(part.stopped_at for part in parts), default=None)
    report.ref["parts"] = [[part.id, part.name or part.id] for part in parts]
    report.ref["running"] = [part.id for part in parts if known_state(part) is JobState.RUNNING]
    rows = tuple(_part_row(part, secrets) for part in parts)
    report.panels = (Panel("Machines", ("Name", "State", "Cost", "Message"), rows),) if rows else ()
    return report


def money(amount: float) -> str:
    return f"{amount:,.2f} {CURRENCY}"


def _state_of_parts(job: wire.Job, states: Sequence[JobState | None]) -> JobState | None:
    """The words for a multi-machine job's state are not published. Those for its machines are."""
    if wire.moment(job.stopped_at) and states and ENDED_STATES.issuperset(states):
        return next(state for state in (JobState.FAILED, JobState.STOPPED, JobState.SUCCEEDED) if state in states)
    return next((state for state in (JobState.RUNNING, JobState.STOPPING, JobState.QUEUED) if state in states), None)


def _report(
    job: wire.Job, project: Project, state: JobState | None, secrets: set[str], cost: float | None = None
) -> JobReport:
    spec = job.spec or wire.Spec()
    gpus, model = spec_gpus(spec)
    cost = _cost(job) if cost is None else cost
    message, server_error = redact_secrets(job.message or "", secrets), redact_secrets(job.server_error or "", secrets)
    # Restarts are a detail, and no new attempt: `totalCost` covers them all, and would be counted once for each.
    details = {"Message": message, "Server error": server_error, "Restarts": str(job.restart_count or "")}
    return JobReport(
        native_id=wire.named(job.id),
        attempt=wire.named(job.id),
        name=job.name or "",
        owner=job.user_id or "",
        project=project.name,
        partition=spec.cluster_id or job.cluster_id or "",
        state=state or JobState.QUEUED,
        native_state=job.state or "",
        reason=message or server_error,
        gpus=gpus,
        gpu_model=model,
        submitted_at=wire.moment(job.created_at),
        started_at=wire.moment(job.started_at),
        ready_at=wire.moment(job.ready_at),
        ended_at=wire.moment(job.stopped_at) or wire.moment(job.updated_at) if state in ENDED_STATES else None,
        cost=cost,
        currency="" if cost is None else CURRENCY,
        details={**_spec_details(spec), **{label: text for label, text in details.items() if text}},
        ref={"project": project.id, "cost": cost, "stoppable": state in STOPPABLE, **_spec_notes(spec)},
    )


def _spec_details(spec: wire.Spec) -> dict[str, str]:
    """Not the command, in which people put keys."""
    reserved = _reserved_seconds(spec)
    details = {
        "Image": spec.image,
        "Machine": spec.instance_name or spec.instance_type,
        "Spot": None if spec.spot is None else "Yes, so it can be interrupted" if spec.spot else "No",
        RESERVED_FOR: duration(reserved) if reserved else None,
    }
    return {label: text for label, text in details.items() if text}


def _spec_notes(spec: wire.Spec) -> dict[str, Any]:
    """What the confirmations and the time limit depend on."""
    minutes, seconds = spec.reserve_machines_timeout_minutes or 0, _reserved_seconds(spec)
    return {
        "keeps_machine": bool(spec.keep_machine_after_stop) or minutes > 0,
        "kept_minutes": minutes if 0 < minutes * 60 <= MAX_SECONDS else None,
        "saves_artifacts": bool(spec.artifacts_destination),
        "reservation": seconds
        and {"seconds": seconds, "spot": bool(spec.spot), "cluster": spec.cluster_id, "machine": spec.instance_name},
    }


def _reserved_seconds(spec: wire.Spec) -> int | None:
    seconds = spec.requested_run_duration_seconds or 0
    return seconds if 0 < seconds <= MAX_SECONDS else None


def _cost(job: wire.Job) -> float | None:
    cost = job.total_cost
    return cost if cost is not None and 0 <= cost <= MAX_COST else None


def _times(texts: Iterable[str | None]) -> list[datetime]:
    return [at for at in map(wire.moment, texts) if at]


def _part_row(part: wire.Job, secrets: set[str]) -> tuple[str, ...]:
    cost = _cost(part)
    message = redact_secrets(part.message or part.server_error or "", secrets)
    return part.name or part.id or "", part.state or "", "" if cost is None else money(cost), message


def _timings(job: wire.Job) -> tuple[Panel, ...]:
    steps = [
        (start, name, wire.moment(timing.end))
        for name, timing in (job.timings or {}).items()
        if timing and (start := wire.moment(timing.start))
    ]
    rows = tuple((name, duration((end - start).total_seconds()) if end else "") for start, name, end in sorted(steps))
    return (Panel("Timings", ("Step", "Took"), rows),) if rows else ()
