"""Stopping and starting a deployment, and changing its time limit. These routes take no idempotency key."""

from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Evidence, Order, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nosana.account import Account
from fleet.providers.nosana.api import deployment_path
from fleet.providers.nosana.deployments import notes_of
from fleet.providers.reports import JobReport
from fleet.providers.utils.text import exact_minutes


def plan(account: Account, order: Order, deployment: JobReport) -> Plan:
    method, route, body = "POST", "/stop" if order.verb == "stop" else "/start", None
    if order.verb == "set_limit":
        minutes = order.params["minutes"]
        if minutes == deployment.time_limit:
            raise ProviderError(Cause.REFUSED, f"Its time limit is already {exact_minutes(minutes)}.")
        if minutes > (deployment.time_limit or 0) and not order.privileged:  # it would bypass the extension allowance
            raise ProviderError(Cause.REFUSED, "Only operators can raise a deployment's time limit.")
        method, route, body = "PATCH", "/update-timeout", {"timeout": minutes}
    expect: dict[str, Any] = {"updated_at": notes_of(deployment).updated_at}

    def send() -> str:
        account.api.call(method, deployment_path(deployment.native_id, route), json=body)
        expect["accepted"] = True
        return "Accepted."

    return Plan(send, expect)


def check(account: Account, order: Order, deployment: JobReport, expect: Mapping[str, Any]) -> Evidence:
    fresh = account.read(deployment)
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
    elif expect.get("accepted") and notes_of(fresh).updated_at != expect["updated_at"]:
        done, message = False, f"It was started, and did not keep running. {message}"
    else:
        done = None
    return Evidence(done, message, jobs=[fresh])
