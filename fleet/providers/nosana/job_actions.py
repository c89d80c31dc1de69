"""Stopping, extending and rerunning a job. Each call carries the action's own idempotency key."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from fleet.providers.base import Evidence, Order, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nosana import wire
from fleet.providers.nosana.account import Account
from fleet.providers.nosana.api import job_path
from fleet.providers.nosana.jobs import dollars, posted_report
from fleet.providers.nosana.records import Origin, origin_of
from fleet.providers.reports import JobReport, JobState
from fleet.providers.utils.text import exact_minutes

POST_A_PAID_JOB = "/jobs/list"


def plan(account: Account, order: Order, job: JobReport) -> Plan:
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
        reply = account.api.call("POST", path, json=body, headers={"Idempotency-Key": order.key})
        receipt = account.api.decode(reply, wire.Receipt)
        expect["carried_out"] = receipt.tx is not None
        if order.verb == "rerun":
            if not receipt.job:
                raise ProviderError(Cause.BAD_REPLY, "Nosana's answer does not name the new job.")
            expect.update(posted=receipt.job, at=time.time())
        cost = receipt.credits.cost_usd if receipt.credits else None
        return "Accepted." if cost is None else f"Accepted, for {dollars(cost)}."

    return Plan(send, expect)


def check(account: Account, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    if order.verb == "rerun":
        return _check_rerun(account, job, expect)
    if order.verb == "extend" and expect.get("carried_out") is False:
        return Evidence(False, "The job had already ended, so nothing was added and nothing was charged.")
    fresh = account.read(job)
    if fresh is None and order.verb == "stop" and expect["queued"]:
        return Evidence(True, "It was taken off the queue.", jobs=[_delisted(job)])
    if fresh is None:
        return Evidence(None, "Nosana no longer shows the job.")
    done, message = (_stopped if order.verb == "stop" else _extended)(fresh, expect)
    return Evidence(done, message, jobs=[fresh])


def _stopped(job: JobReport, expect: Mapping[str, Any]) -> tuple[bool | None, str]:
    if job.native_state not in wire.ENDED:
        return None, f"It is still {job.state}."
    if job.state is JobState.STOPPED:
        return True, "It has stopped."
    if expect.get("carried_out"):
        return True, "It has ended."
    if job.state in (JobState.SUCCEEDED, JobState.FAILED):
        return False, f"It had already ended by itself: it {job.state}."
    return None, "It has ended, and nothing says yet whether this stopped it."


def _extended(job: JobReport, expect: Mapping[str, Any]) -> tuple[bool | None, str]:
    limit = f"Its time limit is {exact_minutes(job.time_limit)}." if job.time_limit else "Its time limit is not shown."
    if (job.ref["seconds"] or 0) < expect["seconds"]:
        return (False, "It ended without the added time.") if job.native_state in wire.ENDED else (None, limit)
    if origin_of(job).renewed and not expect.get("carried_out"):
        return None, f"{limit} Its deployment may have added that."
    return True, limit


def _check_rerun(account: Account, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    address = expect.get("posted")
    if not address:
        return Evidence(None, "Nosana did not name a new job, and offers no way to look for one.")
    known = account.recall(address)
    origin = Origin(name=job.name, owner=job.owner, rerun_of=job.native_id)
    posted = known or posted_report(address, origin, wire.from_epoch(int(expect["at"])))
    try:
        fresh, why = account.read(posted), ""
    except ProviderError as error:
        fresh, why = None, f" {error}"
    if fresh:
        return Evidence(True, f"It was posted as the job {address}.", jobs=[fresh])
    return Evidence(None, f"Nosana does not show the new job {address} yet.{why}", jobs=[] if known else [posted])


def _delisted(job: JobReport) -> JobReport:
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
