"""Stopping and starting servers. A restart is a stop and, once that shows, a start."""

from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Evidence, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.jupyterhub.api import HubApi
from fleet.providers.jupyterhub.servers import notes_of
from fleet.providers.reports import ENDED_STATES, JobReport, JobState

REMOVED = "The hub no longer has this server."


def _run(job: JobReport) -> str:
    return str(job.submitted_at.timestamp()) if job.submitted_at else ""


def plan_stop(api: HubApi, job: JobReport) -> Plan:
    notes = notes_of(job)

    def send() -> str:
        return "It is stopping." if api.stop(notes.user, notes.server).status == 202 else "It has stopped."

    return Plan(send, {"step": "stop", "run": _run(job)})


def plan_start(api: HubApi, job: JobReport, *, after_stop: bool = False) -> Plan:
    notes = notes_of(job)

    def send() -> str:
        try:
            return "It is starting." if api.start(notes.user, notes.server).status == 202 else "It has started."
        except ProviderError as error:
            full = "The hub has too many servers starting or running (HTTP 429). Try again later."
            why = full if error.cause is Cause.RATE_LIMITED else str(error)
            done = "The server was stopped, but its start did not go through. " if after_stop else ""
            raise ProviderError(error.cause, done + why, status=error.status) from None

    return Plan(send, {"step": "start", "run": _run(job)})


def judge(api: HubApi, verb: str, expect: Mapping[str, Any], fresh: JobReport) -> Evidence:
    jobs, another, ended = [fresh], _run(fresh) != expect["run"], fresh.state in ENDED_STATES
    if expect["step"] == "start":
        if not another:
            return Evidence(None, "The server is still stopped.", jobs)
        if fresh.state is JobState.FAILED:
            return Evidence(False, f"The start failed: {fresh.reason}", jobs)
        if ended:
            return Evidence(False, "The server began to start, and has stopped again.", jobs)
        return Evidence(True, f"The server is {'ready' if fresh.state is JobState.RUNNING else 'starting'}.", jobs)
    if not (ended or another):
        return Evidence(None, f"The server is {'stopping' if fresh.state is JobState.STOPPING else 'still up'}.", jobs)
    if verb == "stop":
        return Evidence(True, "The server has stopped" + (", and was started again since." if another else "."), jobs)
    if another:
        return Evidence(False, "The server stopped, and someone else started it again, so no start was sent.", jobs)
    return Evidence(None, "The server has stopped.", jobs, then=plan_start(api, fresh, after_stop=True))
