"""Stopping and starting servers. A restart is a stop and, once the hub shows its effect, a start."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fleet.providers.base import Ability, Evidence, Plan
from fleet.providers.errors import Cause, Message, ProviderError
from fleet.providers.jupyterhub.client import JupyterHubClient
from fleet.providers.jupyterhub.jobs import STARTING_STATES, JobRef, ref_of
from fleet.providers.reports import ENDED_STATES, JobReport, JobState

STOP_SCOPES = ("delete:servers", "servers")
START_SCOPES = ("servers", "start:servers")  # the narrower one is new in 6.0
NO_EXTEND = "JupyterHub gives servers no time limit, so there is nothing to extend."

REMOVED = "The hub no longer has this server."


# What is possible, given the server's state and the token's scopes


def scopes_named(scopes: Iterable[str], names: Sequence[str]) -> list[str]:
    """The scopes that have one of these names, with or without a filter."""
    return [scope for scope in scopes if scope.partition("!")[0] in names]


def _missing_scope(scopes: Sequence[str], names: Sequence[str], doing: str, ref: JobRef) -> str:
    filters = {scope.partition("!")[2] for scope in scopes_named(scopes, names)}
    fitting = {"", f"user={ref.user}", f"server={ref.user}/{ref.server}"}
    fitting |= {f"group={group}" for group in ref.groups or ()}
    # Where the token cannot see groups, only the hub can tell.
    if filters & fitting or (ref.groups is None and any(text.startswith("group=") for text in filters)):
        return ""
    return Message(
        f"gpudeck may not {doing} this server. Do it on the hub's own page, or ask an admin to grant the right.",
        f"Its token lacks the scope {names[0]}{' for it' if filters else ''}.",
    )


def job_abilities(job: JobReport, scopes: Sequence[str]) -> dict[str, Ability]:
    ref = ref_of(job)
    no_stop, no_start = (
        _missing_scope(scopes, STOP_SCOPES, "stop", ref),
        _missing_scope(scopes, START_SCOPES, "start", ref),
    )
    options = f"the same options{ref.options and f' ({ref.options})'}"
    if job.state in ENDED_STATES:
        current = job.listed and job.native_state != "removed"
        past = "" if current else "The server has since been started again or removed, or it stopped too long ago."
        stop = Ability("The server is not running.")
        rerun = Ability(past or no_start, f"The server starts with {options}.", "Start again")
    elif job.state is JobState.STOPPING:
        stop = Ability("The server is already stopping.")
        rerun = Ability("The server is stopping. Start it again once it has stopped.", label="Restart")
    else:
        loss = "Its kernels and terminals end, and unsaved work is lost."
        if job.state in STARTING_STATES:
            loss = "The start is cancelled, and loses its place in any queue."
        stop = Ability(no_stop, f"{loss} The hub keeps the server's name and options.")
        rerun = Ability(no_stop or no_start, f"{loss} It then starts with {options}, and may have to wait.", "Restart")
    return {"stop": stop, "extend": Ability(NO_EXTEND), "rerun": rerun}


# Sending an action, and reading its effect back


def _run_key(job: JobReport) -> str:
    return str(job.submitted_at.timestamp()) if job.submitted_at else ""


def plan_stop(client: JupyterHubClient, job: JobReport) -> Plan:
    ref = ref_of(job)

    def send() -> str:
        return "It is stopping." if client.stop(ref.user, ref.server).status == 202 else "It has stopped."

    return Plan(send, {"step": "stop", "run": _run_key(job)})


def plan_start(client: JupyterHubClient, job: JobReport, *, after_stop: bool = False) -> Plan:
    ref = ref_of(job)

    def send() -> str:
        try:
            return "It is starting." if client.start(ref.user, ref.server).status == 202 else "It has started."
        except ProviderError as error:
            full = Message(
                "The hub has too many servers starting or running. Try again later.", "It answered HTTP 429."
            )
            why = ProviderError(error.cause, full) if error.cause is Cause.RATE_LIMITED else error
            raise why.after("The server was stopped, but its start did not go through." if after_stop else "") from None

    return Plan(send, {"step": "start", "run": _run_key(job)})


def check_job(client: JupyterHubClient, verb: str, expect: Mapping[str, Any], fresh: JobReport) -> Evidence:
    jobs, another, ended = [fresh], _run_key(fresh) != expect["run"], fresh.state in ENDED_STATES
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
    return Evidence(None, "The server has stopped.", jobs, then=plan_start(client, fresh, after_stop=True))
