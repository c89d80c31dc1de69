"""Acting on batch jobs, servers and nodes: when an action is possible, what is sent, and how it is confirmed."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from fleet.providers.base import Ability, Evidence, Order, Param, Plan, StoredJobs
from fleet.providers.dhbw import schemas
from fleet.providers.dhbw.client import UNNAMED_OWNER, DhbwClient, may_be_same_person, refusal, same_person
from fleet.providers.dhbw.jobs import (
    JOBS_PATH,
    SERVERS_PATH,
    SHORT_PAGE_SIZE,
    ServerList,
    StartOption,
    batch_reports,
    ended_server_report,
    failed_start_report,
    find_batch_job,
    options_for,
    read_start_options,
    start_stamp,
    stored_start_options,
)
from fleet.providers.dhbw.nodes import FLEET_PATH, has_expired, read_node
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, segment
from fleet.providers.reports import ENDED_STATES, JobReport, JobState, NodeReport

JOB_GONE = "The platform no longer has the job, or the token may not see it."
RECORD_DELETED = "It ended just before a stop arrived, so the platform deleted its record. How it ended is not known"

USES_BUDGET = "It uses up the project's budget for every hour that it runs. The platform publishes no price."
OWNER_CHANGED = "The token is now another person's, and the platform lets it act only on its own servers."


# Stopping and rerunning batch jobs


def batch_abilities(job: JobReport, facts: Mapping[str, Any]) -> dict[str, Ability]:
    what = "Cancels the job. Its command gets time to save, 120 seconds by default, and is then killed."
    if job.state is JobState.QUEUED:
        what = "Cancels the job, which loses its place in the queue."
    what += " If it ends just before the stop arrives, the platform deletes its record and its log instead."
    return {
        "stop": Ability("It has ended." if job.state in ENDED_STATES else "", what),
        "extend": Ability("DHBW Cloud cannot extend a job."),
        "rerun": _batch_rerun_ability(job, facts.get("owner")),
    }


def _batch_rerun_ability(job: JobReport, owner: str | None) -> Ability:
    if not same_person(job.owner, owner):
        return Ability("A rerun would run as the token's owner, in their home, so only their own jobs can be rerun.")
    if job.state is JobState.LOST:
        return Ability(JOB_GONE)
    if job.state not in ENDED_STATES:
        return Ability("Stop it first: a second copy would run beside it and write to the same files.")
    amount = f"up to {job.gpus * job.time_limit / 60:g} GPU-hours" if job.gpus and job.time_limit else "GPU-hours"
    named = job.name not in ("", job.native_id)
    folder = f" It keeps its name, and may overwrite the output and checkpoints in ~/jobs/{job.name}." if named else ""
    return Ability(
        consequence=f"Submits it again as a new job, which uses {amount} of the budget of {job.project}. "
        f"It runs in the project's present environment.{folder}",
        spends=True,
    )


def plan_batch_job(client: DhbwClient, order: Order, job: JobReport) -> Plan:
    if order.verb == "stop":
        return _plan_batch_stop(client, job)
    request = _rerun_request(_read_original(client, job))
    expect: dict[str, Any] = {"before": [copy.id for copy in _matching_jobs(client, request)]}

    def submit() -> str:
        try:
            reply = client.call("POST", JOBS_PATH, json=request)
        except ProviderError as error:
            if "command" in request and request["command"][:24] in str(error):
                note = "Its answer quotes the command, so it is not kept."
                message = f"{client.title} answered HTTP {error.status}. {note}"
                words = f"{client.title} did not accept the job. {note}" if error.cause is Cause.REFUSED else ""
                raise ProviderError(error.cause, message, status=error.status, words=words) from None
            raise
        expect["id"] = client.decode(reply, schemas.Job).id
        return f"Accepted as {expect['id']}."

    return Plan(submit, expect)


def _plan_batch_stop(client: DhbwClient, job: JobReport) -> Plan:
    expect: dict[str, Any] = {}

    def stop() -> str:
        # One route cancels a live job, and deletes an ended one.
        expect["deleted"] = client.call("DELETE", f"{JOBS_PATH}/{segment(job.native_id)}").status == 204
        return "Deleted the record of the ended job." if expect["deleted"] else "Accepted the stop."

    return Plan(stop, expect)


def _read_original(client: DhbwClient, job: JobReport) -> schemas.JobWithCommand:
    original = find_batch_job(client, job.native_id, schemas.JobWithCommand)
    if original is None:
        raise refusal(JOB_GONE)
    if not (original.command or original.notebook):
        raise refusal("The platform does not tell what the job ran.")
    return original


def _rerun_request(job: schemas.JobWithCommand) -> dict[str, Any]:
    request = {
        "project": job.project,
        "name": job.name if job.name != job.id else "",  # one that had no name goes by its id
        "gpu_class": job.gpu_class,
        **({"notebook": job.notebook} if job.notebook else {"command": job.command}),
        "working_dir": job.working_dir,
        "max_hours": job.max_hours,
        "llm_project": job.llm_project or "none",  # left out, it would get a key that the original did not have
        "preemptible": job.guaranteed is False,
    }
    return {name: value for name, value in request.items() if value}


def _matching_jobs(client: DhbwClient, request: Mapping[str, Any]) -> list[schemas.JobWithCommand]:
    """Those of the owner's newest jobs that such a request would make."""
    raws = client.pages(JOBS_PATH, limit=SHORT_PAGE_SIZE, enough=lambda page: True)
    records = Records[schemas.JobWithCommand]().read(
        raws, schemas.JobWithCommand, lambda job: job, lambda plain: plain["id"]
    )
    if not records.complete:
        raise ProviderError(Cause.BAD_REPLY, f"The list of jobs is not complete. {records.notices[0]}")
    # The platform may grant another priority than was asked for.
    wanted = {**request, "preemptible": None}
    return [job for job in records.items if {**_rerun_request(job), "preemptible": None} == wanted]


def check_batch_job(
    client: DhbwClient, stored_jobs: StoredJobs, order: Order, job: JobReport, expect: Mapping[str, Any]
) -> Evidence:
    if expect.get("deleted"):
        message = (
            "The job had already ended, so the platform deleted its record and its log instead of stopping it. "
            "Its output and files are still in the owner's home, under ~/jobs."
        )
        return Evidence(False, message, [replace(job, state=JobState.LOST, reason=RECORD_DELETED, listed=False)])
    job_id = (
        job.native_id if order.verb == "stop" else expect.get("id") or _only_new_copy(client, job, expect["before"])
    )
    if not job_id:
        return Evidence(None, "No job is listed that is certainly the rerun.")
    if (found := find_batch_job(client, job_id, schemas.Job)) is None:
        return Evidence(None, JOB_GONE)
    jobs = batch_reports(found, stored_jobs.jobs([job_id]).get(job_id))
    state = jobs[-1].state
    if order.verb == "rerun":
        if found.reason == "CreateFailed":
            return Evidence(False, f"The platform could not create the new job {job_id} in its cluster.", jobs)
        return Evidence(True, f"Submitted again as {job_id}.", jobs)
    if state not in ENDED_STATES:
        return Evidence(None, f"The job is still {found.state}.", jobs)
    if state is JobState.STOPPED:
        return Evidence(True, "The job is cancelled.", jobs)
    return Evidence(False, f"The job had {found.state} before the stop reached it.", jobs)


def _only_new_copy(client: DhbwClient, job: JobReport, before: list[str]) -> str:
    copies = _matching_jobs(client, _rerun_request(_read_original(client, job)))
    new = [copy.id for copy in copies if copy.id not in (*before, job.native_id)]
    return new[0] if len(new) == 1 else ""


# Starting, stopping and rerunning servers. A start is not idempotent, so its plan records what ran before it


def start_ability(facts: Mapping[str, Any]) -> Ability:
    if "starts" not in facts:
        return Ability("The platform's start options have not been read yet.")
    starts = stored_start_options(facts)
    choices = tuple((start.value, start.label) for start in starts if start.available)
    if not starts:
        return Ability("The platform offers the token's owner nothing to start: every start needs a project.")
    if not choices:
        return Ability("None of the GPU classes of the token owner's projects has GPUs at present.")
    owner = facts.get("owner") or UNNAMED_OWNER
    return Ability(
        consequence=f"Starts a new server as {owner}, beside any that run already. {USES_BUDGET}",
        spends=True,
        params=(Param("option", "choice", "Project, profile and GPU class", choices=choices),),
    )


def server_abilities(job: JobReport, facts: Mapping[str, Any]) -> dict[str, Ability]:
    extend = Ability("DHBW Cloud cannot extend a server.")
    if not may_be_same_person(job.owner, facts.get("owner", job.owner)):
        return {"stop": Ability(OWNER_CHANGED), "extend": extend, "rerun": Ability(OWNER_CHANGED)}
    if job.state is JobState.STOPPING:
        return {"stop": Ability("It is stopping already."), "extend": extend, "rerun": Ability("It is still stopping.")}
    over = "It has ended." if job.state in ENDED_STATES else ""
    stop = Ability(over, "Stops the server. Running code and unsaved work are lost; the files in its home stay.")
    return {"stop": stop, "extend": extend, "rerun": _server_rerun_ability(job, facts)}


def _server_rerun_ability(job: JobReport, facts: Mapping[str, Any]) -> Ability:
    starts = _rerun_options(job, facts)
    if not starts:
        return Ability("Its project and profile are not among the platform's start options.")
    choices = tuple((start.gpu_class, start.label) for start in starts if start.available)
    if not choices:
        return Ability("No GPU class that it could use has GPUs at present.")
    first = "Starts" if job.state in ENDED_STATES else "Stops the server, which loses unsaved work, and then starts"
    if _is_certain(job, starts):
        return Ability(consequence=f"{first} a new server ({starts[0].label}). {USES_BUDGET}", spends=True)
    why = "The platform does not tell which one the server had, or no longer offers that one."
    ask = Param("gpu_class", "choice", "GPU class", why, choices=choices)
    return Ability(
        consequence=f"{first} a new server with its project and profile. {USES_BUDGET}", spends=True, params=(ask,)
    )


def _rerun_options(job: JobReport, facts: Mapping[str, Any]) -> list[StartOption]:
    starts = options_for(stored_start_options(facts), job.project, job.partition)
    return [start for start in starts if start.gpu_class == job.ref.get("gpu_class") and start.available] or starts


def _is_certain(job: JobReport, candidates: list[StartOption]) -> bool:
    return len(candidates) == 1 and job.ref.get("gpu_class", "") in ("", candidates[0].gpu_class)


def plan_start(servers: ServerList, order: Order) -> Plan:
    shown_owner = servers.client.facts.get("owner", "")
    if not may_be_same_person(servers.client.me.email, shown_owner):
        raise refusal("The token is now another person's than when you looked.")
    return _plan_new_server(servers, *_offered_now(servers, order.params["option"]))


def plan_server(servers: ServerList, order: Order, job: JobReport) -> Plan:
    def stop() -> str:
        servers.client.call("DELETE", f"{SERVERS_PATH}/{segment(job.native_id)}")
        return "Accepted the stop."

    if order.verb == "stop":
        return Plan(stop)
    starts = _rerun_options(job, servers.client.facts)
    if "gpu_class" in order.params:
        starts = [start for start in starts if start.gpu_class == order.params["gpu_class"]]
    elif not _is_certain(job, starts):
        starts = []
    if not starts:
        raise refusal("The GPU classes on offer have changed since you looked.")
    start, only_class = _offered_now(servers, starts[0].value)
    if job.state in ENDED_STATES:
        return _plan_new_server(servers, start, only_class)
    _require_budget(servers, start)
    return Plan(stop, {"then": list(msgspec.structs.astuple(start)), "only_class": only_class})


def _offered_now(servers: ServerList, value: str) -> tuple[StartOption, bool]:
    """The start, and whether its project and profile allow no other GPU class."""
    starts = read_start_options(servers.client)
    start = next((start for start in starts if start.value == value and start.available), None)
    if start is None:
        raise refusal(f"The platform no longer offers {value}.")
    return start, len(options_for(starts, start.project, start.profile)) == 1


def _require_budget(servers: ServerList, start: StartOption) -> None:
    """A rerun must not stop a server where it is plain that the new one would be refused."""
    try:
        projects = [project for project in servers.client.projects().items if project.slug == start.project]
    except ProviderError as error:
        if error.cause in ABSENT:
            return
        raise
    if any(budget.exhausted for project in projects for budget in project.budget_status or ()):
        raise refusal(f"A budget of {start.project} is used up, so the server could not be started again.")


def _plan_new_server(servers: ServerList, start: StartOption, only_class: bool, preface: str = "") -> Plan:
    expect: dict[str, Any] = {
        "start": start.request,
        "only_class": only_class,
        "before": {server.id: start_stamp(server) for server in servers.all()},
    }

    def send() -> str:
        try:
            server = servers.client.decode(
                servers.client.call("POST", SERVERS_PATH, json=start.request), schemas.Server
            )
        except ProviderError as error:
            raise error.after(preface) from None
        expect["server"] = msgspec.to_builtins(msgspec.structs.replace(server, url=server.url.partition("?")[0]))
        return f"Accepted the start of {server.id}."

    return Plan(send, expect)


def check_server(servers: ServerList, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    if "start" in expect:
        return check_start(servers, expect)
    if not may_be_same_person(job.owner, servers.client.me.email):
        return Evidence(None, OWNER_CHANGED)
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
    jobs = [ended_server_report(stored, JobState.STOPPED, "Stopped on request")] if stored and is_open else []
    if order.verb == "stop":
        return Evidence(True, "The server has stopped.", jobs)
    preface = "The server was stopped. Then, on starting the new one:"
    then = _plan_new_server(servers, msgspec.convert(expect["then"], StartOption), expect["only_class"], preface)
    return Evidence(None, "The server has stopped.", jobs, then=then)


def check_start(servers: ServerList, expect: Mapping[str, Any]) -> Evidence:
    wanted = expect["start"]
    if "server" in expect:
        answered = msgspec.convert(expect["server"], schemas.Server)
        if (server := servers.named(answered.id)) is None:
            return _check_vanished(servers, answered, wanted.get("gpu_class", ""))
        if start_stamp(answered) and start_stamp(server) not in ("", start_stamp(answered)):
            return Evidence(None, "Another server has taken its name.")
    else:
        alike = [
            item for item in servers.all() if (item.project, item.profile) == (wanted["project"], wanted["profile"])
        ]
        new = [item for item in alike if _is_new_server(item, expect["before"])]
        # The list hides the GPU class, so with a choice of classes a new server may be one that was started elsewhere.
        if len(new) != 1 or not expect["only_class"]:
            return Evidence(None, "No server is listed that is certainly this one.")
        server = new[0]
    jobs = servers.reports(server, servers.stored_jobs.jobs([server.id]).get(server.id), wanted.get("gpu_class", ""))
    if server.pending == "stop":
        return Evidence(None, f"The server {server.id} is stopping again.", jobs)
    return Evidence(True, f"The server {server.id} is {'running' if server.ready else 'starting'}.", jobs)


def _is_new_server(server: schemas.Server, before: Mapping[str, str]) -> bool:
    then, now = before.get(server.id), start_stamp(server)
    return then is None or bool(then and now and then != now)


def _check_vanished(servers: ServerList, answered: schemas.Server, gpu_class: str) -> Evidence:
    progress = servers.progress(answered.id)
    if not (progress and progress.failed):
        return Evidence(None, f"The server {answered.id} is not listed.")
    stored = servers.stored_jobs.jobs([answered.id]).get(answered.id)
    same = stored if stored and servers.is_run(stored, answered) else None
    report = failed_start_report(servers.report(answered, same, gpu_class), progress)
    return Evidence(False, f"The start failed: {report.reason}", [report])


# Taking a GPU node out and putting it back, and blocking and unblocking an inference machine


def node_abilities(node: NodeReport, facts: Mapping[str, Any]) -> dict[str, Ability]:
    if "serial" in node.ref:
        blocked = node.ref["blocked"]
        return {
            "drain": Ability(
                "It is blocked already." if blocked else "",
                "The machine is cut off from the service and gets no inference requests until it is unblocked.",
                "Block",
            ),
            "resume": Ability(
                "" if blocked else "It is not blocked.", "The machine can get requests again.", "Unblock"
            ),
        }
    if node.ref.get("assignment"):
        what = "The node leaves its pool and gets no new servers or jobs. Running work stays."
        return {
            "drain": Ability(consequence=what, label="Take out"),
            "resume": Ability("It is in a pool already.", label="Put back"),
        }
    return {"drain": Ability("It is in no pool.", label="Take out"), "resume": _put_back_ability(node, facts)}


def _put_back_ability(node: NodeReport, facts: Mapping[str, Any]) -> Ability:
    choices = tuple(
        (f"{pool}/{tier}", f"{name}, {tier}") for pool, name, _ in facts.get("pools", ()) for tier in facts["tiers"]
    )
    entry = facts.get("assignments", {}).get(node.name)
    if entry and not has_expired(msgspec.convert(entry["assignment"], schemas.Assignment)):
        what = "The node gets new work again, in the pool and tier that it had unless you choose others."
        hint = "Leave this empty for those that it had, last seen as {pool}, {tier}.".format(**entry["assignment"])
        param = Param("assignment", "choice", "Pool and tier", hint, required=False, choices=choices)
        return Ability(consequence=what, label="Put back", params=(param,))
    if not choices:
        return Ability("The platform lists no pool to put it in.", label="Put back")
    hint = "The time for which it was available is over." if entry else "Which it had is not known."
    hint += f" The platform suggests the tier {node.ref['suggested_tier']}." if node.ref.get("suggested_tier") else ""
    return Ability(
        consequence="The node gets new work, in the pool and tier that you choose and with no end date.",
        label="Put back",
        params=(Param("assignment", "choice", "Pool and tier", hint, choices=choices),),
    )


def plan_node(client: DhbwClient, order: Order, node: NodeReport) -> Plan:
    def call(method: str, path: str, body: Any = None) -> str:
        client.call(method, path, json=body)
        return "Accepted."

    if "serial" in node.ref:
        route = f"/v1/fleet/{segment(node.ref['serial'])}/{'block' if order.verb == 'drain' else 'unblock'}"
        return Plan(lambda: call("POST", route))
    path = f"{FLEET_PATH}/nodes/{segment(node.name)}"
    if order.verb == "drain":
        saved = {"assignment": node.ref["assignment"], "at": time.time()}
        return Plan(lambda: call("PUT", path, {"pool": "", "tier": ""}), saved)
    wanted = msgspec.to_builtins(_wanted_assignment(order, _last_assignment(client.facts, order, node.name)))
    return Plan(lambda: call("PUT", path, wanted), {"put_in": wanted})


def _last_assignment(facts: Mapping[str, Any], order: Order, name: str) -> schemas.Assignment | None:
    """What Take out saved, unless a poll has seen the node in a pool since."""
    candidates = (order.previous, facts.get("assignments", {}).get(name))
    saved = [entry for entry in candidates if entry and "assignment" in entry]
    newest = max(saved, key=lambda entry: entry["at"], default=None)
    return msgspec.convert(newest["assignment"], schemas.Assignment) if newest else None


def _wanted_assignment(order: Order, last: schemas.Assignment | None) -> schemas.Assignment:
    if chosen := order.params.get("assignment"):
        pool, _, tier = chosen.rpartition("/")
        if last is None or has_expired(last):
            return schemas.Assignment(pool, tier)
        # The end date is the node's own, wherever it goes. Its model was chosen for the tier.
        return msgspec.structs.replace(
            last, pool=pool, tier=tier, gap_model=last.gap_model if tier == last.tier else ""
        )
    if last is None:
        raise refusal("Which pool and tier the node had is not known: choose them.")
    if has_expired(last):
        raise refusal("The time for which the node was available is over. To use it even so, choose a pool and tier.")
    return last


def check_node(client: DhbwClient, order: Order, name: str) -> Evidence:
    last = _last_assignment(client.facts, order, name)  # before the read, which records the new one
    node = read_node(client, name)
    if node is None:
        return Evidence(None, "The platform no longer lists it.")
    draining = order.verb == "drain"
    if "serial" in node.ref:
        message = "The machine is blocked." if node.ref["blocked"] else "The machine is not blocked."
        return Evidence(node.ref["blocked"] == draining or None, message, nodes=[node])
    assignment = node.ref["assignment"]
    if assignment is None:
        return Evidence(draining or None, "The node is in no pool.", nodes=[node])
    wanted = order.params.get("assignment") or (last and f"{last.pool}/{last.tier}")
    done = not draining and wanted == "{pool}/{tier}".format(**assignment)
    return Evidence(done or None, "The node is in the pool {pool}, tier {tier}.".format(**assignment), nodes=[node])
