"""slurmrestd v0.0.45, with accounting. Also sprio, and the jobs' output files."""

import re
from dataclasses import replace

from dashboard.demo.protocols import Reply, Request
from dashboard.demo.protocols import slurm_accounts as accounts
from dashboard.demo.protocols.slurm_accounts import CLUSTER, Record, boxed, gpu_tres
from dashboard.demo.simulation import logs
from dashboard.demo.simulation.hardware import (
    CPUS_PER_GPU,
    MEMORY_MIB_PER_GPU,
    RACK_FEATURE,
    Node,
    Platform,
)
from dashboard.demo.simulation.planning import WEIGHTS, Reservation
from dashboard.demo.simulation.scheduler import World
from dashboard.demo.simulation.workloads import DEPARTMENTS, PROJECTS, WALL_MINUTES, End, Job
from fleet.providers.utils import hostlist
from fleet.providers.utils.indexes import index_list, index_ranges

VERSION = "v0.0.45"
USER = "gpudeck"
NO_ROUTE = Reply("Unable to find requested URL.", 404)
CONFIGURATION = f"""PriorityType = priority/multifactor
PriorityWeightAge = {WEIGHTS["age"]}
PriorityWeightFairShare = {WEIGHTS["fair_share"]}
PriorityWeightJobSize = {WEIGHTS["size"]}
"""
_SPRIO_LETTERS = {"A": "age", "F": "fair_share", "J": "size", "S": "site"}


# A real record has some 130 more fields, most of them unset, and is about 8 kB.
_UNREAD = {f"unread_field_{number:03}": boxed(None) for number in range(115)}


def _gres(node: Node, indices: list[int]) -> str:
    return f"gpu:{node.pool.name}:{len(indices)}(IDX:{','.join(map(str, indices)) or 'N/A'})"


def _exit(job: Job) -> Record:
    if job.end is End.FAILED:
        return {"status": ["ERROR"], "return_code": boxed(job.exit_code)}
    return {"status": ["SUCCESS"], "return_code": boxed(0)}


def _dependency(job: Job) -> str:
    return f"afterok:{job.after.id}({'failed' if job.after.end else 'unfulfilled'})" if job.after else ""


def _shares_a_record(job: Job) -> bool:
    """An array's tasks do until they first start."""
    return bool(job.sweep) and not (job.started or job.ended or job.restarts)


def _has_record(job: Job) -> bool:
    return not (job.sweep and _shares_a_record(job)) or job.id == job.sweep.id


def _array_fields(job: Job) -> Record:
    if not job.sweep:
        return {}
    fields = {"array_job_id": boxed(job.sweep.id), "array_max_tasks": boxed(job.sweep.at_once)}
    if not _shares_a_record(job):
        return fields | {"array_task_id": boxed(job.task)}
    waiting = index_list(number for number, task in job.sweep.tasks.items() if _shares_a_record(task))
    return fields | {"array_task_string": f"{waiting}%{job.sweep.at_once}"}


def live_job(job: Job, estimate: int, *, bulky: bool) -> Record:
    held = job.by_node
    cpus, memory = job.gpus * CPUS_PER_GPU // 2, job.mem_mib // 1024
    nodes = -(-job.gpus // job.pool.per_node)
    tres = f"cpu={cpus},mem={memory}G,node={nodes},gres/gpu={job.gpus},gres/gpu:{job.pool.name}={job.gpus}"
    return {
        "job_id": job.id,
        "name": job.name,
        "user_name": job.person.name,
        "account": job.person.project,
        "cluster": job.platform.value,
        "partition": job.pool.partition,
        "qos": "normal",
        "job_state": [job.end.value if job.end else "RUNNING" if job.started else "PENDING"],
        "state_reason": "None" if job.ended else job.waits_for,
        "state_description": "job requeued in held state" if job.held_by_requeue else "",
        "excluded_nodes": ",".join(sorted(job.excluded)),
        "priority": boxed(job.points),
        "hold": bool(job.held),
        "dependency": _dependency(job),
        "resv_name": job.reservation,
        "nodes": ",".join(node.name for node in held),
        "node_count": boxed(nodes),
        "cpus": boxed(cpus),
        "gres_detail": [] if job.ended else [_gres(node, indices) for node, indices in held.items()],
        "tres_req_str": tres,
        "tres_per_node": f"gres/gpu:{job.pool.name}:{job.gpus // nodes}",
        "tres_alloc_str": tres if job.started else "",
        "submit_time": boxed(job.submitted),
        "eligible_time": boxed(job.eligible),
        "start_time": boxed(job.started or job.ended or (job.eligible and estimate)),
        "end_time": boxed(job.ended or (job.started and job.deadline)),
        "time_limit": boxed(job.limit),
        "exit_code": _exit(job),
        "restart_cnt": job.restarts,
        "batch_flag": True,
        "requeue": True,
        "standard_output": job.output_path,
        "stdout_expanded": job.output_path,
        **_array_fields(job),
        **(_UNREAD if bulky else {}),
    }


def sprio_line(job: Job, row_format: str) -> str:
    values = {
        "i": job.id,
        "Y": job.points,
        "T": "",
        **{key: job.priority[part] for key, part in _SPRIO_LETTERS.items()},
    }
    return re.sub(r"%(\w)", lambda field: str(values.get(field[1], 0)), row_format) + "\n"


def past_job(job: Job, *, bulky: bool) -> Record:
    tres = [*gpu_tres(job.gpus), {"type": "gres", "name": f"gpu:{job.pool.name}", "id": 1002, "count": job.gpus}]
    tres.append({"type": "mem", "name": "", "id": 2, "count": job.mem_mib})
    return {
        "job_id": job.id,
        "name": job.name,
        "user": job.person.name,
        "account": job.person.project,
        "partition": job.pool.partition,
        "qos": "normal",
        "nodes": ",".join(node.name for node in job.by_node) or "None assigned",
        "state": {"current": [job.end]},
        "time": {
            "submission": job.submitted,
            "eligible": job.eligible,
            "start": job.started,
            "end": job.ended,
            "limit": boxed(job.limit),
        },
        "exit_code": _exit(job),
        "restart_cnt": job.restarts,
        "stdout_expanded": job.output_path,
        "array": {"job_id": job.sweep.id, "task_id": boxed(job.task)} if job.sweep else {},
        "failed_node": job.blow.node if job.blow else "",
        "tres": {"allocated": tres if job.started else [], "requested": tres},
        **(_UNREAD if bulky else {}),
    }


def reservation_record(item: Reservation) -> Record:
    return {
        "name": item.name,
        "start_time": boxed(item.start),
        "end_time": boxed(item.end),
        "node_list": hostlist.compress(sorted(node.name for node in item.nodes)),
        "flags": [*(["MAINT", "IGNORE_JOBS"] if item.maintenance else []), "SPEC_NODES"],
        "users": item.users,
        "accounts": item.accounts,
    }


def node_record(node: Node, under_way: list[Reservation]) -> Record:
    used, here = len(node.holders), [item for item in under_way if node in item.nodes]
    flags = {"DRAIN": node.drained_at, "MAINTENANCE": any(item.maintenance for item in here), "RESERVED": here}
    return {
        "name": node.name,
        "state": ["MIXED" if used else "IDLE", *(flag for flag, is_set in flags.items() if is_set)],
        "reason": node.reason,
        "reason_set_by_user": node.drained_by,
        "reason_changed_at": boxed(node.drained_at),
        "partitions": [node.pool.partition],
        "features": [RACK_FEATURE + node.rack],
        "gres": f"gpu:{node.pool.name}:{node.size}",
        "gres_used": _gres(node, sorted(node.holders)),
        "cpus": node.size * CPUS_PER_GPU,
        "alloc_cpus": used * CPUS_PER_GPU // 2,
        "real_memory": node.size * MEMORY_MIB_PER_GPU,
        "alloc_memory": used * MEMORY_MIB_PER_GPU // 2,
    }


def _reply(status: int = 200, **content: object) -> Reply:
    return Reply({"meta": {"slurm": {"release": "26.05.1", "cluster": CLUSTER}}, "errors": [], **content}, status)


def _error(status: int, number: int, text: str) -> Reply:
    return _reply(status, errors=[{"error_number": number, "error": text}])


NO_SUCH_JOB = _error(404, 2017, "Invalid job id specified")


class Slurm:
    refusal = _error(401, 1007, "Protocol authentication error")

    def __init__(self, world: World, *, bulky: bool) -> None:
        self.world, self.bulky = world, bulky

    def answer(self, request: Request) -> Reply:
        match request.method, *request.path:  # what slurmrestd does not serve, and a login host would
            case "GET", "files":
                return self._output(request.query["path"])
            case "GET", "config":
                return Reply(CONFIGURATION)
            case "GET", "sprio":
                waiting = (job for job in self.world.jobs_of(Platform.SLURM) if not (job.started or job.ended))
                ranked = (job for job in waiting if job.eligible and _has_record(job))
                return Reply("".join(sprio_line(job, request.query["format"]) for job in ranked))
        if request.path[1:2] != (VERSION,):
            return NO_ROUTE
        match request.method, request.path[0], *request.path[2:]:
            case "GET", "slurm", "job", address:
                return self._live(jobs) if (jobs := self._named(address)) else NO_SUCH_JOB
            case "GET", "slurm", what:
                return self._controller(what)
            case "GET", "slurmdb", *_:
                return self._accounting(request)
            case "DELETE", "slurm", "job", address:
                return self._change(self._named(address), None)
            case "POST", "slurm", "job", address:
                return self._change(self._named(address), request.body)
            case "POST", "slurm", "jobs", "requeue":
                jobs = [job for address in request.body["jobs"] for job in self._named(address)]
                return self._requeue(jobs, held="Hold" in request.body.get("flags", ()))
            case "POST", "slurm", "node", name:
                return self._update_node(name, request.body)
            case "POST", "slurm", "reservation":
                return self._reserve(request.body)
            case "DELETE", "slurm", "reservation", name:
                return self._cancel_reservation(name)
        return NO_ROUTE

    def _job(self, job_id: str) -> Job | None:
        job = self.world.jobs.get(int(job_id))
        return job if job and job.platform is Platform.SLURM else None

    def _named(self, address: str) -> list[Job]:
        """By `7`, `7_3` or `7_[3-9]`. An array's own id means all its tasks."""
        job_id, _, indexes = address.partition("_")
        wanted = {number for span in index_ranges(indexes.strip("[]")) for number in span} if indexes else None
        tasks = [job for job in self.world.jobs_of(Platform.SLURM) if job.sweep and job.sweep.id == int(job_id)]
        if tasks or indexes:
            return [job for job in tasks if wanted is None or job.task in wanted]
        return [job] if (job := self._job(job_id)) else []

    def _live(self, jobs: list[Job]) -> Reply:
        estimates, listed = self.world.estimates(), filter(_has_record, jobs)
        return _reply(jobs=[live_job(job, estimates.get(job.id, 0), bulky=self.bulky) for job in listed])

    def _output(self, path: str) -> Reply:
        job_id = path.rpartition("-")[2].removesuffix(".out")
        accounted = (run for run in reversed(self.world.accounting) if run.id == int(job_id))
        job = self._job(job_id) or next(accounted, None) or self.world.past.find(int(job_id))
        if not (job and job.started and job.output_path == path):
            return Reply("No such file or directory", 404)
        return Reply(logs.log(job, self.world.now))

    def _controller(self, what: str) -> Reply:
        world = self.world
        match what:
            case "ping":
                return _reply(pings=[{"hostname": "head", "pinged": "UP", "responding": True}])
            case "jobs":
                return self._live(world.jobs_of(Platform.SLURM))
            case "nodes":
                under_way = [item for item in world.reservations.values() if item.overlaps(world.now, world.now + 1)]
                return _reply(nodes=[node_record(node, under_way) for node in world.nodes_of(Platform.SLURM)])
            case "partitions":
                rules = {"maximums": {"time": boxed(WALL_MINUTES)}, "partition": {"state": ["UP"]}}
                return _reply(partitions=[{"name": pool.partition, **rules} for pool in world.pools if pool.partition])
            case "reservations":
                return _reply(reservations=[reservation_record(item) for item in world.reservations.values()])
            case "shares":
                return _reply(shares={"shares": accounts.shares(world)})
        return NO_ROUTE

    def _accounting(self, request: Request) -> Reply:
        world = self.world
        match request.path[2:]:
            case ("jobs",):
                start, end = (int(request.query[name].removeprefix("uts")) for name in ("start_time", "end_time"))
                recent = [job for job in world.accounting if start <= job.ended <= end]
                return self._runs([*world.past.ended(start, end + 1, Platform.SLURM), *recent])
            case "job", job_id:
                earlier = world.past.find(int(job_id))
                return self._runs([job for job in (earlier, *world.accounting) if job and job.id == int(job_id)])
            case ("qos",):
                limits: Record = {"max": {"tres": {"minutes": {"total": []}}}}
                return _reply(qos=[{"name": "normal", "flags": [], "limits": limits}])
            case ("associations",):
                return _reply(associations=accounts.associations(world))
            case ("accounts",):
                return _reply(accounts=accounts.accounts())
            case "user", name:
                return _reply(users=[{"name": name, "administrator_level": ["Administrator"]}])
        return NO_ROUTE

    def _runs(self, jobs: list[Job]) -> Reply:
        return _reply(
            jobs=[past_job(job, bulky=self.bulky) for job in jobs if job.end and job.platform is Platform.SLURM]
        )

    def _requeue(self, jobs: list[Job], *, held: bool) -> Reply:
        if not jobs:
            return NO_SUCH_JOB
        if not all(job.started or job.ended for job in jobs):
            return _error(422, 2020, "Job is pending execution")
        for job in jobs:
            self.world.requeue(job, held=held)
        return _reply()

    def _change(self, jobs: list[Job], changes: Record | None) -> Reply:
        """With no changes, it cancels them."""
        if not jobs:
            return NO_SUCH_JOB
        if not (live := [job for job in jobs if not job.ended]):
            return _error(422, 2021, "Job/step already completing or completed")
        if changes and int(changes.get("time_limit", 1)) < 1:
            return _error(422, 2051, "Requested time limit is invalid")
        for job in live:
            if changes is None:
                self.world.finish(job, End.CANCELLED)
            else:
                self._update_job(job, changes)
        return _reply()

    def _update_job(self, job: Job, changes: Record) -> None:
        if "excluded_nodes" in changes:
            job.excluded = frozenset(changes["excluded_nodes"])
        elif "hold" not in changes:
            self.world.set_limit(job, int(changes["time_limit"]))
        elif not changes["hold"]:
            self.world.release(job)
        elif not job.started:
            as_owner = changes.get("user_id") == job.person.name
            self.world.hold(job, (job.held or "JobHeldUser") if as_owner else "JobHeldAdmin")

    def _update_node(self, name: str, changes: Record) -> Reply:
        node = self.world.nodes.get(name)
        if node is None or node.pool.platform is not Platform.SLURM:
            return _error(404, 2018, "Invalid node name specified")
        if changes["state"] == ["DRAIN"] and changes.get("reason"):
            node.drain(self.world.now, changes["reason"], USER)
        elif changes["state"] == ["RESUME"] and node.drained_at:
            node.resume()
        else:
            return _error(422, 2019, "Invalid node state specified")
        return _reply()

    def _reserve(self, asked: Record) -> Reply:
        """Changes the reservation of that name, or else creates it."""
        world, name = self.world, asked["name"]
        wanted = replace(world.reservations.get(name) or Reservation(name, frozenset(), 0, 0))
        if "node_list" in asked:
            names, known = asked["node_list"], {it.name: it for it in world.nodes_of(Platform.SLURM)}
            if not known.keys() >= set(names):
                return _error(422, 2018, "Invalid node name specified")
            wanted.nodes = frozenset(known[name] for name in names)
        wanted.start, wanted.end = int(asked.get("start_time", wanted.start)), int(asked.get("end_time", wanted.end))
        wanted.users = ",".join(asked.get("users", ())) or wanted.users
        wanted.accounts = ",".join(asked.get("accounts", ())) or wanted.accounts
        wanted.maintenance |= "MAINT" in asked.get("flags", ())
        if refusal := self._why_not_reserved(wanted):
            return refusal
        world.reservations[name] = wanted
        return _reply()

    def _why_not_reserved(self, wanted: Reservation) -> Reply | None:
        world = self.world
        if not wanted.nodes or wanted.end <= max(wanted.start, world.now):
            return _error(500, 2054, "Invalid time specified")
        if set(wanted.users.split(",")) - {"", "root", USER, *(person.name for person in world.past.people)}:
            return _error(500, 2010, "Invalid user id")
        if set(wanted.accounts.split(",")) - {"", *PROJECTS, *DEPARTMENTS}:
            return _error(500, 2045, "Invalid account or account/partition combination specified")
        if wanted.maintenance:  # it may overlap anything
            return None
        others = (item for item in world.reservations.values() if item.name != wanted.name)
        if any(item.overlaps(wanted.start, wanted.end) and item.nodes & wanted.nodes for item in others):
            return _error(500, 2058, "Requested reservation overlaps with another reservation")
        holders = (world.running[job_id] for node in wanted.nodes for job_id in node.holders.values())
        if any(job.deadline > wanted.start and job.reservation != wanted.name for job in holders):
            return _error(500, 2016, "Requested nodes are busy")
        return None

    def _cancel_reservation(self, name: str) -> Reply:
        if name not in self.world.reservations:
            return _error(404, 2053, "Requested reservation is invalid")
        if any(job.reservation == name and not job.ended for job in self.world.jobs.values()):
            return _error(500, 2055, "Requested reservation is in use")
        del self.world.reservations[name]
        return _reply()
