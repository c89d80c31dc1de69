"""Stopping and rerunning a job: when each is possible, what is sent, and how its effect is read back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fleet.providers.base import Ability, Evidence, Order, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.mswarm import schemas
from fleet.providers.mswarm.client import JOB_GONE
from fleet.providers.mswarm.jobs import JobReader
from fleet.providers.reports import ENDED_STATES, JobReport, JobState


def job_abilities(job: JobReport) -> dict[str, Ability]:
    waiting = job.state is JobState.QUEUED
    return {
        "stop": Ability(
            "The job has already ended." if job.state in ENDED_STATES else "",
            "The job leaves the queue." if waiting else "The job is killed. Work that it has not saved is lost.",
        ),
        "extend": Ability("mswarm cannot change a job's time limit."),
        "rerun": _rerun_ability(job),
    }


def _rerun_ability(job: JobReport) -> Ability:
    if job.state is JobState.LOST:
        return Ability(JOB_GONE)
    if job.state not in ENDED_STATES:
        return Ability("mswarm runs a job again only once it has ended.")
    if job.state is JobState.SUCCEEDED:
        return Ability(
            consequence="mswarm does not retry a job that succeeded, so a copy of its request is submitted under a new "
            "id. Any input files must still be on the node."
        )
    consequence = (
        "The job goes back to the queue under the same id. When it starts, the node deletes the earlier run's files, "
        "including its outputs, so copy what you need first."
    )
    return Ability(consequence=consequence, label="Retry")


def plan_job(reader: JobReader, order: Order, job: JobReport) -> Plan:
    if order.verb == "stop":
        return Plan(partial(reader.client.act, job.ref, "cancel"))
    if reader.read_job(job.ref) is None:  # an ended job stays on our pages after the node has forgotten it
        raise ProviderError(Cause.REFUSED, JOB_GONE)
    if job.state is not JobState.SUCCEEDED:
        return Plan(partial(reader.client.act, job.ref, "retry"), {"attempt": job.attempt})
    request = reader.client.snapshot(job.ref, schemas.RequestSnapshot).job.job
    request.pop("idempotency_key", None)
    new_id = f"gpudeck-{order.key}"
    copy = {**job.ref, "job_id": new_id, "request_id": new_id}
    return Plan(partial(reader.client.submit, copy, request), {"copy": copy})


def check_job(reader: JobReader, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    if "copy" in expect:
        copy = reader.read_job(expect["copy"])
        if copy is None:
            return Evidence(None, "The node does not list the copy.")
        return Evidence(True, f"Submitted again as job {copy.native_id}.", [copy])
    now = reader.read_job(job.ref)
    if now is None or now.ref["created_at"] != job.ref["created_at"]:
        return Evidence(None, JOB_GONE)
    if order.verb == "rerun":
        retried = now.attempt != expect["attempt"]
        return Evidence(retried or None, "The job was retried." if retried else "The job has not been retried.", [now])
    if now.state is JobState.STOPPED:
        return Evidence(True, "The node cancelled the job.", [now])
    if now.state in ENDED_STATES:
        return Evidence(False, f"The job ended as {now.native_state} before the stop took effect.", [now])
    return Evidence(None, f"The job is {now.state}.", [now])
