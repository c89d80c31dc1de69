"""The HTTP side. It prints its port, and serves until its standard input closes."""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from benchmarks.simulated_slurm import TOKEN
from benchmarks.simulated_slurm.accounts import accounting_replies
from benchmarks.simulated_slurm.cluster import Cluster
from benchmarks.simulated_slurm.records import MODELS, PEOPLE, boxed, past_job

Answer = tuple[int, int, Iterable[bytes]]  # status, length and body

VERSION = "v0.0.44"
META = {"meta": {"slurm": {"release": "25.11.0", "cluster": "hpc"}}, "errors": [], "warnings": []}
RECORDS_PER_WRITE = 100
_RULES = {"maximums": {"time": boxed(7 * 1440)}, "partition": {"state": ["UP"]}}
_FIXED: dict[str, dict[str, Any]] = {
    "GET slurm/ping": {"pings": [{"hostname": "head", "pinged": "UP"}]},
    "GET slurm/partitions": {"partitions": [{"name": model, **_RULES} for model in MODELS]},
    "GET slurm/reservations": {"reservations": []},
    "GET slurm/shares": {"shares": {"shares": []}},
    "GET slurmdb/qos": {"qos": [{"name": "normal"}]},
    "GET slurmdb/associations": {"associations": []},
    "GET slurmdb/user": {"users": [{"name": "gpudeck", "administrator_level": ["Administrator"]}]},
}


def _whole(content: dict[str, Any], status: int = 200) -> Answer:
    body = msgspec.json.encode(META | content)
    return status, len(body), [body]


def _error(status: int, number: int, text: str) -> Answer:
    return _whole({"jobs": [], "errors": [{"error_number": number, "error": text}]}, status)


def _listing(key: str, templates: list[bytes], clock: int, reply_number: int) -> Answer:
    """Every record differs from the last reply's, as a job's priority and a node's load do."""
    head, tail = b'{"%s":[' % key.encode(), b"]," + msgspec.json.encode(META)[1:]
    numbers = (clock, 1000 + reply_number % 9000)
    growth = len(templates[0] % numbers) - len(templates[0]) if templates else 0

    def body() -> Iterable[bytes]:
        yield head
        for start in range(0, len(templates), RECORDS_PER_WRITE):
            records = (template % numbers for template in templates[start : start + RECORDS_PER_WRITE])
            yield (b"," if start else b"") + b",".join(records)
        yield tail

    commas = max(0, len(templates) - 1)
    return 200, len(head) + sum(map(len, templates)) + growth * len(templates) + commas + len(tail), body()


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cluster, self.lock = cluster, threading.Lock()
        self.requests: Counter[str] = Counter()
        self.stops: dict[str, float] = {}
        self.listed_at = int(time.time())

    def answer(self, method: str, target: str, token: str) -> Answer:
        arrived, address = time.time(), urlsplit(target)
        plugin, second, what, name = [*address.path.strip("/").split("/"), "", "", ""][:4]
        with self.lock:
            if plugin == "control":
                return self._control(second, what)
            route = f"{method} {plugin}/{what}"
            self.requests[route] += 1
            if second != VERSION:
                return 404, 0, []
            if token != TOKEN:
                return _error(401, 1007, "Protocol authentication error")
            if route == "DELETE slurm/job":
                self.stops.setdefault(name, arrived)
            return self._slurm(route, name, dict(parse_qsl(address.query)))

    def _control(self, what: str, value: str) -> Answer:
        if what == "replay":
            return self._jobs(self.cluster.job_templates.values())
        if what == "history":
            self.cluster.add_history(int(value))
        if what in ("array", "ended-array"):
            self.cluster.set_array(int(value), ended=what != "array")
        if what == "churn":
            self.cluster.churn = float(value)
        return _whole({"requests": self.requests, "stops": self.stops, "changed": [*map(str, self.cluster.changed)]})

    def _jobs(self, templates: Iterable[bytes]) -> Answer:
        return _listing("jobs", list(templates), self.listed_at, self.cluster.listings)

    def _slurm(self, route: str, name: str, query: dict[str, str]) -> Answer:
        cluster = self.cluster
        job = cluster.jobs.get(int(name)) if name.isdecimal() else None
        match route:
            case "GET slurm/jobs":
                cluster.advance()
                self.listed_at = int(time.time())
                return self._jobs(cluster.job_templates.values())
            case "GET slurm/nodes":
                return _listing("nodes", list(cluster.node_templates.values()), int(time.time()), self.requests[route])
            case "GET slurm/job" if job:
                return self._jobs([cluster.job_templates[job.id]])
            case "DELETE slurm/job" if job:
                if job.end:
                    return _error(422, 2021, "Job/step already completing or completed")
                cluster.cancel(job)
                return _whole({})
            case "GET slurm/job" | "DELETE slurm/job":
                return _error(404, 2017, "Invalid job id specified")
            case "GET slurmdb/job":
                return _whole({"jobs": [past_job(run) for run in cluster.accounting if str(run.id) == name]})
            case "GET slurmdb/jobs":
                start, end = (int(query[key].removeprefix("uts")) for key in ("start_time", "end_time"))
                earlier = [record for ended, record in cluster.history if start <= ended <= end]
                return _whole(
                    {"jobs": earlier + [past_job(run) for run in cluster.accounting if start <= run.end <= end]}
                )
        return _whole(_FIXED[route]) if route in _FIXED else (404, 0, [])


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def _respond(self) -> None:
        status, length, body = self.server.answer(self.command, self.path, self.headers.get("X-SLURM-USER-TOKEN", ""))
        with contextlib.suppress(ConnectionError):  # a client may hang up
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(length))
            self.end_headers()
            for part in body:
                self.wfile.write(part)

    do_GET = do_POST = do_DELETE = _respond

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet."""


def main() -> None:
    jobs, nodes, churn, running, people = sys.argv[1:]
    server = Server(Cluster(int(jobs), int(nodes), float(churn), float(running), int(people) or PEOPLE))
    _FIXED.update(accounting_replies(int(people)) if int(people) else {})
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
