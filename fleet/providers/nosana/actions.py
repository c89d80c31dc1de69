"""Acting on jobs and deployments: when an action is possible, what it costs, and how its effect is read back."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from fleet.providers.base import Ability, Evidence, Order, Param, Plan
from fleet.providers.errors import Cause, ProviderError, framed
from fleet.providers.nosana import schemas
from fleet.providers.nosana.client import deployment_path, job_path
from fleet.providers.nosana.jobs import (
    DeploymentRef,
    JobReader,
    Origin,
    deployment_ref,
    dollars,
    origin_of,
    posted_report,
)
from fleet.providers.reports import ENDED_STATES, JobReport, JobState
from fleet.providers.utils.text import exact_minutes

SHORTEST_LIMIT, LONGEST_LIMIT = 60, 525_600  # minutes; the first is Nosana's
STOPPABLE = ("RUNNING", "ERROR", "INSUFFICIENT_FUNDS")
STARTABLE = ("DRAFT", "STOPPED", "ERROR")
_ARCHIVED = "It is archived, and Nosana lets nothing change it."

POST_A_PAID_JOB = "/jobs/list"


# What is possible


def job_abilities(job: JobReport) -> dict[str, Ability]:
    return {"stop": _stop_ability(job), "extend": _extend_ability(job), "rerun": _rerun_ability(job)}


def _has_ended(job: JobReport) -> bool:
    return job.state in ENDED_STATES or job.native_state in schemas.ENDED


def _rate_text(rate: float | None, each: str = "") -> str:
    price = "a rate that Nosana has not given" if rate is None else f"about {dollars(rate)} an hour{each}"
    return f"Credits are used at {price}."


def _stop_ability(job: JobReport) -> Ability:
    if _has_ended(job):
        return Ability("It has already ended.")
    if origin_of(job).replaced:
        return Ability("Its deployment would replace it with another paid job. Stop the deployment instead.")
    if job.native_state == "QUEUED":
        return Ability(consequence="It is taken off its market's queue.")
    return Ability(consequence="Its containers are stopped, and whatever they have not saved elsewhere is lost.")


def _extend_ability(job: JobReport) -> Ability:
    if _has_ended(job):
        return Ability("It has already ended.")
    if origin_of(job).rotated:
        return Ability(
            "Its deployment replaces it at a set time, so added time would be paid for and never used. "
            "Change the deployment's time limit instead."
        )
    if not job.ref.get("seconds"):
        return Ability("Nosana does not show its time limit yet, so an extension could not be checked.")
    return Ability(consequence=_rate_text(job.ref.get("rate")), spends=True)


def _rerun_ability(job: JobReport) -> Ability:
    if origin_of(job).confidential:
        return Ability("Its definition is confidential, so only its deployment can post it. Start the deployment.")
    if not _has_ended(job):
        return Ability("Stop it first: a rerun would be a second paid job beside it.")
    if not (job.time_limit and all(job.ref.get(name) for name in ("ipfs", "market", "seconds"))):
        return Ability("Nosana no longer has its definition and time limit.")
    rate = job.ref.get("rate")
    total = "" if rate is None else f" That is about {dollars(rate * job.ref['seconds'] / 3600)} if it runs to the end."
    what = f"A new job of up to {exact_minutes(job.time_limit)} is posted to the same market, outside any deployment."
    return Ability(consequence=f"{what} {_rate_text(rate)}{total}", spends=True)


def deployment_abilities(deployment: JobReport) -> dict[str, Ability]:
    status, ref = deployment.native_state, deployment_ref(deployment)
    spending = _rate_text(ref.rate, " for each job")
    stop = Ability(consequence="All its jobs are stopped, and it posts no more until it is started again.")
    start = Ability(consequence=f"{_posting_text(deployment, ref)} {spending}", label="Start", spends=True)
    minutes = Param(
        "minutes",
        "integer",
        "Minutes for each job",
        "The new total, not the time to add. Only operators can raise it.",
        initial=deployment.time_limit,
        minimum=SHORTEST_LIMIT,
        maximum=LONGEST_LIMIT,
    )
    reach = "It applies to later jobs only."
    if ref.strategy in ("SIMPLE-EXTEND", "INFINITE") and status == "RUNNING":
        reach = "Running jobs are lengthened to it, and never shortened."
    limit = Ability(consequence=f"{reach} {spending}", spends=True, params=(minutes,))
    return {
        "stop": stop if status in STOPPABLE else Ability(_why_status_blocks(status, "stop")),
        "extend": Ability("A deployment has no end to put off. Change its time limit instead."),
        "rerun": start if status in STARTABLE else Ability(_why_status_blocks(status, "start"), label="Start"),
        "set_limit": Ability(_ARCHIVED) if status == "ARCHIVED" else limit,
    }


def _posting_text(deployment: JobReport, ref: DeploymentRef) -> str:
    jobs = "its jobs" if ref.replicas is None else f"{ref.replicas} job{'' if ref.replicas == 1 else 's'}"
    length = f" of {exact_minutes(deployment.time_limit)}" if deployment.time_limit else ""
    after = {
        "SIMPLE-EXTEND": ", and keeps extending until it is stopped",
        "INFINITE": ", and posts replacements until it is stopped",
        "SCHEDULED": " at each scheduled time, until it is stopped",
    }.get(ref.strategy, "")
    return f"It posts {jobs}{length}{after}."


def _why_status_blocks(status: str, verb: str) -> str:
    if status == "ARCHIVED":
        return _ARCHIVED
    if status == "INSUFFICIENT_FUNDS":  # Nosana would accept it, and queue a second task to post the jobs
        return (
            "Nosana is still trying to post its jobs, so a start could post them twice and double the bill. "
            "Add credits, and it goes on by itself."
        )
    state = "a draft" if status == "DRAFT" else status.lower()
    return f"Nosana cannot {verb} a deployment that is {state}."


# Stopping, extending and rerunning a job. Each call carries the action's own idempotency key


def plan_job(reader: JobReader, order: Order, job: JobReport) -> Plan:
    expect: dict[str, Any] = {}
    body: dict[str, Any] | None = None
    if order.verb == "stop":
        path = job_path(job.native_id, "/stop")
        expect["queued"] = job.native_state == "QUEUED"
    elif order.verb == "extend":
        path, body = job_path(job.native_id, "/extend"), {"seconds": order.params["minutes"] * 60}
        expect["seconds"] = job.ref["seconds"] + body["seconds"]
    else:
        path = POST_A_PAID_JOB
        body = {"ipfsHash": job.ref["ipfs"], "market": job.ref["market"], "timeout": job.ref["seconds"]}

    def send() -> str:
        reply = reader.client.call("POST", path, json=body, headers={"Idempotency-Key": order.key})
        receipt = reader.client.decode(reply, schemas.Receipt)
        expect["carried_out"] = receipt.tx is not None
        if order.verb == "rerun":
            if not receipt.job:
                raise ProviderError(Cause.BAD_REPLY, "Nosana's answer does not name the new job.")
            expect.update(posted=receipt.job, at=time.time())
        cost = receipt.credits.cost_usd if receipt.credits else None
        if cost is None:
            return "Accepted."
        expect["charge"] = f"Nosana charged {dollars(cost)}."
        return f"Accepted, for {dollars(cost)}."

    return Plan(send, expect)


def check_job(reader: JobReader, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    if order.verb == "rerun":
        return _check_rerun(reader, job, expect)
    if order.verb == "extend" and expect.get("carried_out") is False:
        return Evidence(False, "The job had already ended, so nothing was added and nothing was charged.")
    fresh = reader.read_job(job)
    if fresh is None and order.verb == "stop" and expect["queued"]:
        return Evidence(True, "It was taken off the queue.", jobs=[_delisted_report(job)])
    if fresh is None:
        return Evidence(None, "Nosana no longer shows the job.")
    done, message = (_check_stop if order.verb == "stop" else _check_extension)(fresh, expect)
    return Evidence(done, framed("", message, expect.get("charge", "")), jobs=[fresh])


def _check_stop(job: JobReport, expect: Mapping[str, Any]) -> tuple[bool | None, str]:
    if job.native_state not in schemas.ENDED:
        return None, f"It is still {job.state}."
    if job.state is JobState.STOPPED:
        return True, "It has stopped."
    if expect.get("carried_out"):
        return True, "It has ended."
    if job.state in (JobState.SUCCEEDED, JobState.FAILED):
        return False, f"It had already ended by itself: it {job.state}."
    return None, "It has ended, and nothing says yet whether this stopped it."


def _check_extension(job: JobReport, expect: Mapping[str, Any]) -> tuple[bool | None, str]:
    limit = f"Its time limit is {exact_minutes(job.time_limit)}." if job.time_limit else "Its time limit is not shown."
    if (job.ref["seconds"] or 0) < expect["seconds"]:
        return (False, "It ended without the added time.") if job.native_state in schemas.ENDED else (None, limit)
    if origin_of(job).renewed and not expect.get("carried_out"):
        return None, f"{limit} Its deployment may have added that."
    return True, limit


def _check_rerun(reader: JobReader, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    address = expect.get("posted")
    if not address:
        return Evidence(None, "Nosana did not name a new job, and offers no way to look for one.")
    known = reader.stored(address)
    origin = Origin(name=job.name, owner=job.owner, rerun_of=job.native_id)
    posted = known or posted_report(address, origin, schemas.from_epoch(int(expect["at"])))
    try:
        fresh, why = reader.read_job(posted), ""
    except ProviderError as error:
        fresh, why = None, error.explanation
    if fresh:
        return Evidence(
            True, framed("", f"It was posted as the job {address}.", expect.get("charge", "")), jobs=[fresh]
        )
    return Evidence(
        None, framed(f"Nosana does not show the new job {address} yet.", why), jobs=[] if known else [posted]
    )


def _delisted_report(job: JobReport) -> JobReport:
    """Nosana keeps no record of a job that was stopped while it waited."""
    return msgspec.structs.replace(
        job,
        state=JobState.STOPPED,
        native_state="STOPPED",
        reason="It was stopped before it started",
        ended_at=datetime.now(UTC),
        listed=True,
        details={"Rerun of": origin_of(job).rerun_of},
    )


# Stopping and starting a deployment, and changing its time limit. These routes take no idempotency key


def plan_deployment(reader: JobReader, order: Order, deployment: JobReport) -> Plan:
    method, route, body = "POST", "/stop" if order.verb == "stop" else "/start", None
    if order.verb == "set_limit":
        minutes = order.params["minutes"]
        if minutes == deployment.time_limit:
            raise ProviderError(Cause.REFUSED, f"Its time limit is already {exact_minutes(minutes)}.")
        if minutes > (deployment.time_limit or 0) and not order.privileged:  # it would bypass the extension allowance
            raise ProviderError(Cause.REFUSED, "Only operators can raise a deployment's time limit.")
        method, route, body = "PATCH", "/update-timeout", {"timeout": minutes}
    expect: dict[str, Any] = {"updated_at": deployment_ref(deployment).updated_at}

    def send() -> str:
        reader.client.call(method, deployment_path(deployment.native_id, route), json=body)
        expect["accepted"] = True
        return "Accepted."

    return Plan(send, expect)


def check_deployment(reader: JobReader, order: Order, deployment: JobReport, expect: Mapping[str, Any]) -> Evidence:
    fresh = reader.read_job(deployment)
    if fresh is None:
        return Evidence(None, "Nosana no longer shows the deployment.")
    status = fresh.native_state
    message = f"It is {status.lower()}." if status in ("STARTING", "RUNNING", "STOPPING", "STOPPED") else ""
    message = message or f"Its status is {status}."
    done: bool | None
    if order.verb == "set_limit":
        done = fresh.time_limit == order.params["minutes"] or None
        message = f"Its time limit is {exact_minutes(fresh.time_limit)}." if fresh.time_limit else message
    elif order.verb == "stop":
        done = status in ("STOPPED", "ARCHIVED") or None
    elif status in ("STARTING", "RUNNING"):
        done = True
    elif expect.get("accepted") and deployment_ref(fresh).updated_at != expect["updated_at"]:
        done, message = False, f"It was started, and did not keep running. {message}"
    else:
        done = None
    return Evidence(done, message, jobs=[fresh])
