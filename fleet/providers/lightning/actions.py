"""Stopping a job, and running a paid copy of it."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from fleet.providers.base import Ability, Evidence, Order, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import segment
from fleet.providers.lightning import schemas
from fleet.providers.lightning.client import LightningClient
from fleet.providers.lightning.jobs import (
    LIST_OVERLAP,
    Reservations,
    is_multi_machine,
    money,
    project_of,
    read_job,
    single_machine_report,
)
from fleet.providers.reports import ENDED_STATES, JobReport, JobState
from fleet.providers.utils.text import clean, exact_minutes

# What a person chooses for a job. The rest of a stored spec belongs to the run that it was.
COPIED_SPEC_FIELDS = (
    "clusterId",
    "cloudspaceId",
    "instanceName",
    "image",
    "command",
    "entrypoint",
    "env",
    "spot",
    "runId",
    "imageClusterCredentials",
    "imageSecretRef",
    "pathMappings",
    "volumes",
    "requestedRunDurationSeconds",
    "maxRunAttempts",
    "machineImageVersion",
    "placementGroupId",
    "keepMachineAfterStop",
    "reserveMachinesTimeoutMinutes",
    "regions",
    "dataPaths",
    "artifactsSource",
    "artifactsDestination",
    "disableArtifactsPersistence",
    "includeCredentials",
    "restartPolicy",
    "shutdownDelaySeconds",
    "shutdownTimeoutSeconds",
)
LONGEST_STEM = 40
RATE_NEEDS_SECONDS = 300  # a shorter run's cost is mostly its start
JOB_GONE = "Lightning AI no longer has the job."
_MASK = re.compile(r".{0,4}[*•]{3,}.{0,4}|[<\[]?(redacted|masked)[>\]]?", re.IGNORECASE)


def job_abilities(job: JobReport) -> dict[str, Ability]:
    extend = "The job has no time limit to extend."
    if job.time_limit or (job.ref.get("reservation") and job.ref.get("stops") is None):
        extend = "Lightning AI cannot lengthen the reservation of a job's machine."
    return {"stop": _stop_ability(job), "extend": Ability(extend), "rerun": _rerun_ability(job)}


def _stop_ability(job: JobReport) -> Ability:
    if job.state in ENDED_STATES:
        return Ability("The job has ended.")
    if job.state is JobState.STOPPING:
        return Ability("The job is already ending, and a stop now could change its recorded outcome.")
    if not job.ref["stoppable"]:
        return Ability(f"Its state, '{job.native_state}', is not known to be one in which a stop is safe.")
    what = "all its machines" if is_multi_machine(job) else "its machine"
    sentences = [
        f"The job ends on {what}. Work that it has not saved is lost.",
        *_kept_machine_text(job, "The job", what),
    ]
    return Ability(consequence=" ".join(sentences))


def _kept_machine_text(job: JobReport, who: str, what: str) -> list[str]:
    if not job.ref.get("keeps_machine"):
        return []
    span = f" for {exact_minutes(minutes)}" if (minutes := job.ref["kept_minutes"]) else ""
    return [f"{who} is set to keep {what}{span} after it stops, and that time may be charged too."]


def _rerun_ability(job: JobReport) -> Ability:
    if is_multi_machine(job):
        return Ability("gpudeck cannot create multi-machine jobs. Start it again in Lightning AI.")
    if job.state is JobState.LOST:
        return Ability("Lightning AI no longer has the job, so there is nothing to copy.")
    sentences = [
        f"A new job with the same machine, image, command and environment is charged to {job.project}.",
        _price_text(job),
        *_kept_machine_text(job, "Like this one, it", "its machine"),
    ]
    if job.time_limit:
        sentences.append(f"It is stopped after {exact_minutes(job.time_limit)}, when its machine's reservation ends.")
    if job.ref.get("saves_artifacts"):
        sentences.append("It saves its artifacts to the same place, and may overwrite this run's.")
    if job.state not in ENDED_STATES:
        sentences.append("This one is not stopped, so both are charged.")
    return Ability(consequence=" ".join(sentences), spends=True)


def _price_text(job: JobReport) -> str:
    cost = job.ref["cost"]
    seconds = (job.ended_at - job.started_at).total_seconds() if job.started_at and job.ended_at else 0
    if cost and seconds >= RATE_NEEDS_SECONDS:
        return f"This run cost {money(cost)}, about {money(cost * 3600 / seconds)} an hour."
    return f"The rate is not known; this run has cost {money(cost)}." if cost else "The rate is not known."


def plan_stop(client: LightningClient, job: JobReport) -> Plan:
    if is_multi_machine(job):
        route, body = "multi-machine-jobs", {"desiredState": "MultiMachineJob_STATE_STOP"}
    else:
        route, body = "jobs", {"state": "stop"}

    def send() -> str:
        client.call("PUT", f"{project_of(job).path}/{route}/{segment(job.native_id)}", json=body)
        return "Accepted."

    return Plan(send)


def check_stop(client: LightningClient, job: JobReport) -> Evidence:
    fresh = read_job(client, job)
    if fresh is None:
        return Evidence(None, JOB_GONE)
    if fresh.state is JobState.STOPPED:
        return Evidence(True, "The job has stopped.", jobs=[fresh])
    if fresh.state in ENDED_STATES:
        return Evidence(False, f"The job {fresh.state} before the stop took effect.", jobs=[fresh])
    return Evidence(None, f"Its state is '{fresh.native_state}'.", jobs=[fresh])


def plan_rerun(client: LightningClient, order: Order, job: JobReport) -> Plan:
    project = project_of(job)
    reply = client.call("GET", f"{project.path}/jobs/{segment(job.native_id)}")
    record, spec = client.decode(reply, schemas.Job), client.decode(reply, schemas.JobWithSpec).spec or {}
    client.secrets |= record.secrets
    _require_copyable(record.spec or schemas.Spec())
    # There is no idempotency key. The name is how the copy is found if no answer comes.
    stem = re.sub(r"-rerun-[0-9a-f]{8}$", "", job.name)[:LONGEST_STEM].rstrip("-") or "job"
    name = f"{stem}-rerun-{order.key[:8]}"
    body = {"name": name, "spec": {key: spec[key] for key in COPIED_SPEC_FIELDS if spec.get(key) is not None}}
    expect = {"name": name, "asked_at": schemas.format_time(datetime.now(UTC))}

    def send() -> str:
        created = client.decode(client.call("POST", f"{project.path}/jobs", json=body), schemas.CreatedJob)
        expect["id"] = created.id or ""
        return f"Created {created.name or name}."

    return Plan(send, expect)


def _require_copyable(spec: schemas.Spec) -> None:
    """Whether Lightning returns environment values unmasked is not verified, so one that looks masked is refused."""
    if not spec.instance_name:
        raise ProviderError(Cause.REFUSED, "Lightning AI does not say which machine the job ran on.")
    for variable in spec.env or ():
        if _MASK.fullmatch(variable.value or ""):
            name = clean(variable.name or "a variable", 80)
            raise ProviderError(Cause.REFUSED, f"Lightning AI hides the value of {name}, so a copy would lack it.")


def check_rerun(client: LightningClient, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    project = project_of(job)
    if expect.get("id"):
        copy = client.job(project, expect["id"])
    else:
        recent = client.single_jobs(project, datetime.fromisoformat(expect["asked_at"]) - LIST_OVERLAP).items
        copy = next((each for each in recent if (each.name or "").startswith(expect["name"])), None)
    if copy is None:
        return Evidence(None, f"No job named {expect['name']} shows yet.")
    report = single_machine_report(copy, project)
    Reservations(client).limit(report, job)
    return Evidence(True, f"The new job is {copy.name or copy.id}.", jobs=[report])
