"""A stateful stand-in for slurmrestd in the shapes of v0.0.40 and later."""

import json
import math
import re
import time
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.loopback import LoopbackServer, send

TOKEN = "planted-slurm-token"
NOW = int(time.time())
REQUEUED_HELD = "job requeued in held state"


def boxed(number):
    return {"set": number is not None, "infinite": False, "number": number or 0}


def job(job_id, state="RUNNING", *, gpus=2, node="gpu01", first=0, model="a100", limit=120, **fields):
    record = {
        "job_id": job_id,
        "name": f"train-{job_id}",
        "user_name": "alice",
        "account": "vision",
        "partition": "gpu",
        "qos": "normal",
        "job_state": state.split("+"),
        "state_reason": "Resources" if state == "PENDING" else "None",
        "submit_time": boxed(NOW - 700),
        "eligible_time": boxed(NOW - 700),
        "suspend_time": boxed(0),
        "pre_sus_time": boxed(0),
        "resize_time": boxed(0),
        "start_time": boxed(0),
        "end_time": boxed(0),
        "time_limit": boxed(limit),
        "restart_cnt": 0,
        "tres_req_str": f"cpu=8,mem=64G,gres/gpu={gpus}",
        "batch_flag": True,
        "requeue": True,
    }
    if state != "PENDING":
        live = state.startswith(("RUNNING", "SUSPENDED"))
        record.update(nodes=node, start_time=boxed(NOW - 600), end_time=boxed(NOW - 600 + limit * 60 if live else NOW))
        record["gres_detail"] = [f"gpu:{model}:{gpus}(IDX:{first}-{first + gpus - 1})"] if live else []
    if state == "SUSPENDED":
        record.update(suspend_time=boxed(NOW), pre_sus_time=boxed(600))
    if fields.get("state_reason", "").startswith(("JobHeld", "Dependency")):
        record["eligible_time"] = boxed(0)
    elif "submit_time" in fields:
        record["eligible_time"] = fields["submit_time"]
    return record | fields


def past_job(job_id, state="COMPLETED", *, submitted=NOW - 700, start=NOW - 600, end=NOW - 60, code=0, **fields):
    times = {name: fields.pop(name, usual) for name, usual in (("eligible", submitted), ("suspended", 0))}
    return {
        "job_id": job_id,
        "name": f"train-{job_id}",
        "user": "alice",
        "account": "vision",
        "partition": "gpu",
        "qos": "normal",
        "nodes": "gpu01",
        "state": {"current": state.split("+")},
        "time": {"submission": submitted, "start": start, "end": end, "limit": boxed(120), **times},
        "exit_code": {"status": ["ERROR" if code else "SUCCESS"], "return_code": boxed(code)},
        "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 2}]},
    } | fields


def node(name, state="IDLE", *, gres="gpu:a100:4", used="gpu:a100:0(IDX:N/A)", **fields):
    return {
        "name": name,
        "state": state.split("+"),
        "gres": gres,
        "gres_used": used,
        "partitions": ["gpu"],
        "cpus": 64,
        "alloc_cpus": 0,
        "real_memory": 512_000,
        "alloc_memory": 0,
    } | fields


def partition(name, minutes=2880, state="UP", **fields):
    return {"name": name, "maximums": {"time": boxed(minutes)}, "partition": {"state": [state]}} | fields


class FakeCluster:
    """The state and the answers, with no server."""

    def __init__(self, version=45):
        self.version = version
        self.jobs = [job(1)]
        self.nodes = [node("gpu01", "MIXED", used="gpu:a100:2(IDX:0-1)"), node("gpu02")]
        self.partitions = [partition("gpu")]
        self.reservations, self.history, self.qos, self.associations = [], [], [], []
        self.accounts = []
        self.shares = {"shares": []}
        self.token = TOKEN
        self.accounting = True
        self.widest_query, self.refused_queries = math.inf, 0  # MaxQueryTimeRange, in seconds
        self.obeys = True  # False: accepts actions and does nothing
        self.overrides = {}  # regex on "METHOD plugin/route" -> (status, body[, headers]), or a function
        self.requests = []

    @property
    def writes(self):
        return [request for request in self.requests if not request[0].startswith("GET")]

    def answer(self, method, path, query, headers, body):
        """(status, body[, headers]), or a function that writes to the handler."""
        found = re.fullmatch(rf"/(slurm|slurmdb)/v0\.0\.{self.version}/(.+)", path)
        if not found or (found[1] == "slurmdb" and not self.accounting):
            return 404, b"Unable to find requested URL."
        route = f"{method} {found[1]}/{unquote(found[2])}"
        self.requests.append((route, body or query))
        if headers.get("X-SLURM-USER-TOKEN") != self.token or not headers.get("X-SLURM-USER-NAME"):
            return 511, {"jobs": [], "errors": [{"error_number": 1007, "error": "Protocol error"}]}
        for pattern, reply in list(self.overrides.items()):
            if re.fullmatch(pattern, route):
                return reply
        status, reply = self._read(route, query) if method == "GET" else self.act(route, body)
        return status, {"meta": {"slurm": {"release": "26.05.1"}}, "errors": []} | reply

    def _read(self, route, query):
        plugin, what, *rest = route.removeprefix("GET ").split("/")
        if what == "job":
            ours = [item for item in (self.history if plugin == "slurmdb" else self.jobs) if _named(item, rest[0])]
            return (200, {"jobs": ours}) if ours or plugin == "slurmdb" else _unknown_job()
        if (plugin, what) == ("slurmdb", "jobs"):
            start, end = (int(query[name][0][3:]) for name in ("start_time", "end_time"))
            if end - start > self.widest_query:
                self.refused_queries += 1
                return 500, {"errors": [{"error_number": 7007, "error": "Too wide of a date range in query"}]}
            times = [(item, item["time"]) for item in self.history]
            within = [item for item, at in times if at["submission"] <= end and (at["end"] or start) >= start]
            return 200, {"jobs": within}
        if what == "user":
            return 200, {"users": [{"name": rest[0], "administrator_level": ["Administrator"]}]}
        return 200, {"pings": [{"pinged": "UP"}]} if what == "ping" else {what: getattr(self, what)}

    def act(self, route, body):
        what, name = route.split("/")[1:]
        if not self.obeys:
            return 200, {}
        if what == "node":
            target = next(item for item in self.nodes if item["name"] == name)
            drain = body["state"] == ["DRAIN"]
            target["state"] = target["state"][:1] + ["DRAIN"] * drain
            target.update(reason=body.get("reason", ""), reason_changed_at=boxed(int(time.time()) * drain))
            return 200, {}
        names = body["jobs"] if what == "jobs" else [name]
        targets = [item for item in self.jobs if any(_named(item, name) for name in names)]
        for target in targets:
            if route.startswith("DELETE"):
                target.update(job_state=["CANCELLED"], end_time=boxed(int(time.time())), gres_detail=[])
            elif what == "jobs":
                target.update(job_state=["PENDING"], nodes="", gres_detail=[], start_time=boxed(0), end_time=boxed(0))
                target.update(restart_cnt=target["restart_cnt"] + 1, submit_time=boxed(int(time.time())))
                if "Hold" in body.get("flags", ()):
                    target.update(priority=boxed(0), state_reason="JobHeldUser", state_description=REQUEUED_HELD)
            elif "excluded_nodes" in body:
                if target["job_state"] == ["PENDING"]:
                    target["excluded_nodes"] = ",".join(body["excluded_nodes"])
            elif "hold" in body:
                _set_hold(target, body)
            else:
                target["time_limit"] = boxed(body["time_limit"])
                if start := target["start_time"]["number"]:
                    target["end_time"] = boxed(start + 60 * body["time_limit"])
        found = all(any(_named(item, name) for item in targets) for name in names)
        return (200, {}) if found else _unknown_job()


class FakeSlurm(FakeCluster, LoopbackServer):
    def __init__(self, version=45, tls=None):
        FakeCluster.__init__(self, version)
        LoopbackServer.__init__(self, self._respond, tls)

    def settings(self, **more):
        return settings(self.url) | more

    def hang(self, handler):
        self.closing.wait(120)

    def _respond(self, handler):
        address = urlsplit(handler.path)
        body = json.loads(handler.rfile.read(int(handler.headers.get("Content-Length", 0))) or "null")
        reply = self.answer(handler.command, address.path, parse_qs(address.query), handler.headers, body)
        return reply(handler) if callable(reply) else send(handler, *reply)


def settings(url):
    return {"url": url, "user": "gpudeck", "token": TOKEN, "history_days": 1}


def _named(record, name):
    array, task = record.get("array_job_id"), record.get("array_task_id")
    name = name.partition("+")[0]  # these versions apply an update of `500+1` to the leader
    return name in (str(record["job_id"]), str(array), f"{array}_{task}")


def _set_hold(record, body):
    """A job that runs takes a hold too. One in its owner's name leaves an admin hold as it is."""
    if not body["hold"]:
        record.update(priority=boxed(1), state_reason="None", state_description="")
    elif not ("user_id" in body and record.get("priority") == boxed(0)):
        record.update(priority=boxed(0), state_reason="JobHeldUser" if "user_id" in body else "JobHeldAdmin")


def _unknown_job():
    return 404, {"jobs": [], "errors": [{"error_number": 2017, "error": "Invalid job id specified"}]}


def on_nodes(nodes):
    """The fields of a job that holds two GPUs on each of so many nodes."""
    detail = ["gpu:a100:2(IDX:0-1)"] * nodes
    return {"nodes": f"gpu[01-{nodes:02}]", "gres_detail": detail, "tres_alloc_str": f"gres/gpu={2 * nodes}"}
