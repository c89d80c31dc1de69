"""Starting, stopping and rerunning servers. A start is not idempotent, so its plan notes what ran before it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fleet.providers.base import Ability, Evidence, Order, Param, Plan
from fleet.providers.dhbw import wire
from fleet.providers.dhbw.api import UNNAMED_OWNER, may_be_same_person, refusal
from fleet.providers.dhbw.options import Start, known_starts, learn_starts, starts_of
from fleet.providers.dhbw.servers import PATH, Servers, ended, failed, stamp
from fleet.providers.errors import ProviderError
from fleet.providers.json_api import ABSENT, segment
from fleet.providers.reports import ENDED_STATES, JobReport, JobState

SPENDS = "It uses up the project's budget for every hour that it runs. The platform publishes no price."
NOT_THEIRS = "The token is now another person's, and the platform lets it act only on its own servers."


def start_ability(facts: Mapping[str, Any]) -> Ability:
    if "starts" not in facts:
        return Ability("The platform's start options have not been read yet.")
    starts = known_starts(facts)
    choices = tuple((start.value, start.words) for start in starts if start.available)
    if not starts:
        return Ability("The platform offers the token's owner nothing to start: every start needs a project.")
    if not choices:
        return Ability("None of the GPU classes of the token owner's projects has GPUs at present.")
    owner = facts.get("owner") or UNNAMED_OWNER
    return Ability(
        consequence=f"Starts a new server as {owner}, beside any that run already. {SPENDS}",
        spends=True,
        params=(Param("option", "choice", "Project, profile and GPU class", choices=choices),),
    )


def abilities(job: JobReport, facts: Mapping[str, Any]) -> dict[str, Ability]:
    extend = Ability("DHBW Cloud cannot extend a server.")
    if not may_be_same_person(job.owner, facts.get("owner", job.owner)):
        return {"stop": Ability(NOT_THEIRS), "extend": extend, "rerun": Ability(NOT_THEIRS)}
    if job.state is JobState.STOPPING:
        return {"stop": Ability("It is stopping already."), "extend": extend, "rerun": Ability("It is still stopping.")}
    over = "It has ended." if job.state in ENDED_STATES else ""
    stop = Ability(over, "Stops the server. Running code and unsaved work are lost; the files in its home stay.")
    return {"stop": stop, "extend": extend, "rerun": _rerun_ability(job, facts)}


def _rerun_ability(job: JobReport, facts: Mapping[str, Any]) -> Ability:
    starts = _candidates(job, facts)
    if not starts:
        return Ability("Its project and profile are not among the platform's start options.")
    choices = tuple((start.gpu_class, start.words) for start in starts if start.available)
    if not choices:
        return Ability("No GPU class that it could use has GPUs at present.")
    first = "Starts" if job.state in ENDED_STATES else "Stops the server, which loses unsaved work, and then starts"
    if _is_certain(job, starts):
        return Ability(consequence=f"{first} a new server ({starts[0].words}). {SPENDS}", spends=True)
    why = "The platform does not tell which one the server had, or no longer offers that one."
    ask = Param("gpu_class", "choice", "GPU class", why, choices=choices)
    return Ability(
        consequence=f"{first} a new server with its project and profile. {SPENDS}", spends=True, params=(ask,)
    )


def _candidates(job: JobReport, facts: Mapping[str, Any]) -> list[Start]:
    starts = starts_of(known_starts(facts), job.project, job.partition)
    return [start for start in starts if start.gpu_class == job.ref.get("gpu_class") and start.available] or starts


def _is_certain(job: JobReport, candidates: list[Start]) -> bool:
    return len(candidates) == 1 and job.ref.get("gpu_class", "") in ("", candidates[0].gpu_class)


def plan_start(servers: Servers, order: Order) -> Plan:
    shown_owner = servers.api.facts.get("owner", "")
    if not may_be_same_person(servers.api.me.email, shown_owner):
        raise refusal("The token is now another person's than when you looked.")
    return _start(servers, *_offered_now(servers, order.params["option"]))


def plan(servers: Servers, order: Order, job: JobReport) -> Plan:
    def stop() -> str:
        servers.api.call("DELETE", f"{PATH}/{segment(job.native_id)}")
        return "Accepted the stop."

    if order.verb == "stop":
        return Plan(stop)
    starts = _candidates(job, servers.api.facts)
    if "gpu_class" in order.params:
        starts = [start for start in starts if start.gpu_class == order.params["gpu_class"]]
    elif not _is_certain(job, starts):
        starts = []
    if not starts:
        raise refusal("The GPU classes on offer have changed since you looked.")
    start, only_class = _offered_now(servers, starts[0].value)
    if job.state in ENDED_STATES:
        return _start(servers, start, only_class)
    _require_budget(servers, start)
    return Plan(stop, {"then": list(msgspec.structs.astuple(start)), "only_class": only_class})


def _offered_now(servers: Servers, value: str) -> tuple[Start, bool]:
    """The start, and whether its project and profile allow no other GPU class."""
    starts = learn_starts(servers.api)
    start = next((start for start in starts if start.value == value and start.available), None)
    if start is None:
        raise refusal(f"The platform no longer offers {value}.")
    return start, len(starts_of(starts, start.project, start.profile)) == 1


def _require_budget(servers: Servers, start: Start) -> None:
    """A rerun must not stop a server where it is plain that the new one would be refused."""
    try:
        projects = [project for project in servers.api.projects().items if project.slug == start.project]
    except ProviderError as error:
        if error.cause in ABSENT:
            return
        raise
    if any(budget.exhausted for project in projects for budget in project.budget_status or ()):
        raise refusal(f"A budget of {start.project} is used up, so the server could not be started again.")


def _start(servers: Servers, start: Start, only_class: bool, preface: str = "") -> Plan:
    expect: dict[str, Any] = {
        "start": start.request,
        "only_class": only_class,
        "before": {server.id: stamp(server) for server in servers.all()},
    }

    def send() -> str:
        try:
            server = servers.api.decode(servers.api.call("POST", PATH, json=start.request), wire.Server)
        except ProviderError as error:
            raise ProviderError(error.cause, f"{preface}{error}", status=error.status) from None
        expect["server"] = msgspec.to_builtins(msgspec.structs.replace(server, url=server.url.partition("?")[0]))
        return f"Accepted the start of {server.id}."

    return Plan(send, expect)


def check(servers: Servers, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    if "start" in expect:
        return check_start(servers, expect)
    if not may_be_same_person(job.owner, servers.api.me.email):
        return Evidence(None, NOT_THEIRS)
    stored = servers.stored_jobs.jobs([job.native_id]).get(job.native_id)
    server = servers.named(job.native_id)
    if server and servers.is_run(job, server):
        return Evidence(None, "The server is still listed.", servers.reports(server, stored))
    if server:
        jobs = servers.reports(server, stored)
        if order.verb == "rerun":
            return Evidence(False, "It has stopped, but another server took its name, so none was started.", jobs)
        return Evidence(True, "The server has stopped.", jobs)
    is_open = stored and stored.attempt == job.attempt and stored.state not in ENDED_STATES
    jobs = [ended(stored, JobState.STOPPED, "Stopped on request")] if stored and is_open else []
    if order.verb == "stop":
        return Evidence(True, "The server has stopped.", jobs)
    preface = "The server was stopped. Then, on starting the new one: "
    then = _start(servers, msgspec.convert(expect["then"], Start), expect["only_class"], preface)
    return Evidence(None, "The server has stopped.", jobs, then=then)


def check_start(servers: Servers, expect: Mapping[str, Any]) -> Evidence:
    wanted = expect["start"]
    if "server" in expect:
        answered = msgspec.convert(expect["server"], wire.Server)
        if (server := servers.named(answered.id)) is None:
            return _check_vanished(servers, answered, wanted.get("gpu_class", ""))
        if stamp(answered) and stamp(server) not in ("", stamp(answered)):
            return Evidence(None, "Another server has taken its name.")
    else:
        alike = [
            item for item in servers.all() if (item.project, item.profile) == (wanted["project"], wanted["profile"])
        ]
        new = [item for item in alike if _is_new(item, expect["before"])]
        # The list hides the GPU class, so with a choice of classes a new server may be one that was started elsewhere.
        if len(new) != 1 or not expect["only_class"]:
            return Evidence(None, "No server is listed that is certainly this one.")
        server = new[0]
    jobs = servers.reports(server, servers.stored_jobs.jobs([server.id]).get(server.id), wanted.get("gpu_class", ""))
    if server.pending == "stop":
        return Evidence(None, f"The server {server.id} is stopping again.", jobs)
    return Evidence(True, f"The server {server.id} is {'running' if server.ready else 'starting'}.", jobs)


def _is_new(server: wire.Server, before: Mapping[str, str]) -> bool:
    then, now = before.get(server.id), stamp(server)
    return then is None or bool(then and now and then != now)


def _check_vanished(servers: Servers, answered: wire.Server, gpu_class: str) -> Evidence:
    progress = servers.progress(answered.id)
    if not (progress and progress.failed):
        return Evidence(None, f"The server {answered.id} is not listed.")
    stored = servers.stored_jobs.jobs([answered.id]).get(answered.id)
    same = stored if stored and servers.is_run(stored, answered) else None
    report = failed(servers.report(answered, same, gpu_class), progress)
    return Evidence(False, f"The start failed: {report.reason}", [report])
