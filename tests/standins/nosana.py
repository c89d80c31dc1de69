"""Nosana's API. `close` fails the test if a route that only looks like a read was touched."""

import re
import time
import uuid
from datetime import UTC, datetime

from tests.standins.base import StandIn

TOKEN = "nos_standin_key"
OWNER, MARKET, NODE, NO_NODE = "5Yk2Owner", "7AtiMarket", "9NodHost", "1" * 32
STATES = ["QUEUED", "RUNNING", "COMPLETED", "STOPPED"]
SCOPES = ("deployments:read", "deployments:write", "jobs:read", "jobs:write", "credits:read")
LIST_LIMITS = {30: 20, 3600: 500, 86400: 3000}  # calls of GET /jobs/ in so many seconds
RATE = 0.3
WRONG_STATE = (500, {"error": "Deployment is in the incorrect state."})
CONTAINER = {
    "image": "example/whisper",
    "env": {"HF_TOKEN": "PLANTED-env-value", "DEBUG": "1"},
    "authentication": {"docker": {"username": "bot", "password": "PLANTED-registry-password"}},
    "resources": [{"type": "S3", "target": "/data", "IAM": {"SECRET_ACCESS_KEY": "PLANTED-storage-key"}}],
}
DEFINITION = {"version": "0.1", "type": "container", "ops": [{"type": "container/run", "id": "run", "args": CONTAINER}]}


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def operation(exit_code=0, name="run", oom=False, error=None, lines=(), **reasons):
    lines = lines or ["step 1\n", "token is PLANTED-env-value", "serving at https://PLANTED-private.example\n"]
    reason = {"hostShutDown": False, "jobStopped": False, "jobExpired": False, **reasons}
    return {
        "operationId": name,
        "status": "failed" if exit_code or error else "success",
        "exitCode": exit_code,
        "logs": [{"type": "stdout", "log": line} for line in lines],
        "diagnostics": {"reason": reason, "state": {"OOMKilled": oom, "ExitCode": exit_code}},
        **({"error": {"event": "image-pull-error", "message": error}} if error else {}),
    }


class Nosana(StandIn):
    kind = "nosana"

    def __init__(self, prefix=""):
        super().__init__()
        self.prefix, self.token, self.scopes = prefix, TOKEN, set(SCOPES)
        self.deployments, self.jobs, self.rows, self.events, self.stats = {}, {}, {}, {}, {}
        self.unindexed = set()  # jobs that /jobs/{address} does not have
        self.balance = {"assignedCredits": 100, "reservedCredits": 1.5, "settledCredits": 20}
        self.paid_posts_allowed = 0
        self.trespasses, self.receipts, self.list_calls = [], {}, []
        self.endless = False
        self.retries = []  # a deployment for each task that waits to post its jobs
        endpoints = [{"opId": "run", "port": 8000, "url": "https://whisper.example"}]
        self.deploy("whisper", strategy="SIMPLE-EXTEND", endpoints=endpoints)
        self.post("running", "whisper", started=1800)
        self.post("queued", "whisper")
        self.post("done", "whisper", started=7200)
        self.end("done", operation(), ago=3600)

    def close(self):
        super().close()
        assert not self.trespasses, f"Touched a route that has side effects: {self.trespasses}"

    def deploy(self, name, status="RUNNING", ago=10_000, **more):
        at = iso(time.time() - ago)
        self.deployments[name] = {
            "id": name,
            "name": f"{name}-batch",
            "owner": OWNER,
            "vault": "3Fva",
            "market": MARKET,
            "status": status,
            "strategy": "SIMPLE",
            "replicas": 2,
            "timeout": 120,
            "active_revision": 1,
            "confidential": False,
            "endpoints": [],
            "created_at": at,
            "updated_at": at,
            **more,
        }
        self.events[name] = []
        self.retries += [name] * (status == "INSUFFICIENT_FUNDS")

    def post(self, address, deployment=None, started=None, timeout=7200):
        listed = int(time.time()) - (started or 0) - 20
        self.jobs[address] = {
            "address": address,
            "state": 0,
            "market": MARKET,
            "node": NO_NODE,
            "project": OWNER,
            "payer": OWNER,
            "ipfsJob": "QmDefinition",
            "ipfsResult": None,
            "listedAt": listed,
            "timeStart": 0,
            "timeEnd": 0,
            "timeout": timeout,
            "usdRewardPerHour": RATE,
            "jobStatus": None,
            "jobDefinition": DEFINITION,
            "jobResult": None,
        }
        if started is not None:
            self.jobs[address].update(state=1, node=NODE, timeStart=listed + 20)
        if deployment:
            self.rows[address] = {"job": address, "deployment": deployment, "created_at": iso(listed + 1)}
            self.add_event(deployment, "JOB_LIST_CONFIRMED", f"Job {address} listed", listed)

    def end(self, address, *operations, state=2, ago=0):
        secrets = {address: {"run": {"url": "https://PLANTED-private.example"}}}
        result = {"status": "success", "opStates": list(operations), "secrets": secrets} if operations else None
        self.jobs[address].update(state=state, timeEnd=int(time.time()) - ago, jobResult=result)

    def add_event(self, deployment, kind, message, at=None):
        event = {"category": "Deployment", "deploymentId": deployment, "type": kind, "message": message}
        self.events[deployment].append({**event, "created_at": iso(at or time.time())})

    def settle(self):
        """What Nosana's workers do a moment after a start or a stop, given credits. They leave `updated_at` alone."""
        for name, deployment in self.deployments.items():
            if name in self.retries and deployment["status"] != "STOPPING":  # a start does not cancel it
                self.post(f"job{len(self.jobs)}", name)
                if deployment["status"] == "INSUFFICIENT_FUNDS":
                    deployment["status"] = "RUNNING"
            if deployment["status"] == "STARTING":
                deployment["status"] = "RUNNING"
                self.post(f"job{len(self.jobs)}", name)
            elif deployment["status"] == "STOPPING":
                deployment["status"] = "STOPPED"
                for row in self._rows(name):
                    self._halt(row["job"])
        self.retries = []

    def settings(self, **more):
        return {"url": self.url + self.prefix, "token": TOKEN, **more}

    def revoke(self):
        self.token = "nos_another"

    def clear(self):
        for table in (self.deployments, self.jobs, self.rows):
            table.clear()

    def crowd(self):
        names = [f"draft{number}" for number in range(101)]
        for name in names:
            self.deploy(name, "DRAFT")
        return names

    def is_later_page(self, request):
        return "cursor" in request.query

    def page_forever(self):
        self.endless = True

    def add_novelties(self):
        for record in (*self.deployments.values(), *self.jobs.values(), *self.rows.values()):
            record["novelty"] = {"a": [1]}
        self.jobs["running"]["state"] = "hibernating"
        return "running"

    def corrupt(self):
        self.jobs["running"]["timeout"] = ["soon"]
        return "running"

    def answer(self, request):
        path = request.path.removeprefix(self.prefix) if request.path.startswith(self.prefix) else ""
        if path.endswith("/node/results") or (path == "/jobs/list" and not self.paid_posts_allowed):
            self.trespasses.append(f"{request.method} {path}")
            return 400, {"message": "The stand-in forbids this route."}
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401, b"Unauthorized"
        for method, pattern, handler in ROUTES:
            if request.method == method and (match := re.fullmatch(pattern, path)):
                area = path.split("/")[1]
                scope = f"{area}:{'read' if method == 'GET' else 'write'}"
                if scope in SCOPES and scope not in self.scopes:
                    return 403, {"message": f"Needs {scope}", "code": "INSUFFICIENT_SCOPE"}
                names = match.groups()
                if names and area == "deployments" and names[0] not in self.deployments:
                    return 404, {"error": "Deployment not found."}
                if names and area == "jobs" and (names[0] not in self.jobs or names[0] in self.unindexed):
                    return 404, {"message": "Job not found"}
                if request.body and request.headers.get("Content-Type") != "application/json":
                    return 415, {"message": "Unsupported Media Type"}
                keyed = area == "jobs" and method == "POST"
                return self._once(request, handler, names) if keyed else handler(self, request, *names)
        return 404, {"message": "Route not found"}

    def _once(self, request, handler, names):
        key = request.headers.get("Idempotency-Key") or str(uuid.uuid4())
        if not re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", key):
            return 400, {"message": "Idempotency-Key must be a UUID"}
        if key not in self.receipts:
            self.receipts[key] = ((request.path, request.body), handler(self, request, *names))
        asked, reply = self.receipts[key]
        return reply if asked == (request.path, request.body) else (409, {"message": "Key reused with another body"})

    def _page(self, request, name, items):
        if request.param("limit", "10") not in ("10", "20", "50", "100"):
            return 400, {"error": "querystring/limit must be one of 10, 20, 50, 100"}
        if request.query.keys() - {"limit", "cursor", "sort_order", "created_after"}:
            return 400, {"error": "The stand-in does not know this filter."}
        after = request.param("created_after", iso(0))
        if not re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", after):
            return 400, {"error": "querystring/created_after must match format date-time"}
        items = [item for item in items if item["created_at"] >= after]
        items.sort(key=lambda item: item["created_at"], reverse=request.param("sort_order") != "asc")
        start = int(request.param("cursor", "at0").removeprefix("at"))
        end = start + int(request.param("limit", "10"))
        following = f"at{end}" if end < len(items) or self.endless else None
        pagination = {"cursor_next": following, "cursor_prev": None, "total_items": len(items)}
        return 200, {name: items[start:end], "pagination": pagination}

    def _rows(self, deployment):
        def full(row):
            job = self.jobs[row["job"]]
            state = STATES[job["state"]] if isinstance(job["state"], int) else job["state"]
            node = None if job["node"] == NO_NODE else job["node"]
            changed = iso(job["timeEnd"] or job["timeStart"] or job["listedAt"])
            times = {"time_start": job["timeStart"], "updated_at": changed}
            return {"market": job["market"], "node": node, "tx": "2sTx", "revision": 1, "state": state, **times, **row}

        return [full(row) for row in self.rows.values() if row["deployment"] == deployment]

    def _deployment(self, name):
        return {**self.deployments[name], "active_jobs": sum(row["state"] == "RUNNING" for row in self._rows(name))}

    def list_deployments(self, request):
        return self._page(request, "deployments", [self._deployment(name) for name in self.deployments])

    def get_deployment(self, request, name):
        return 200, self._deployment(name)

    def list_rows(self, request, name):
        return self._page(request, "jobs", self._rows(name))

    def list_events(self, request, name):
        return self._page(request, "events", self.events[name])

    def get_deployment_job(self, request, name, address):
        if self.rows.get(address, {}).get("deployment") != name:
            return 404, {"error": "Job not found"}
        fields = ("state", "node", "market", "jobStatus", "jobDefinition", "jobResult", "timeStart", "timeEnd")
        shown = {field: self.jobs[address][field] for field in (*fields, "listedAt")}
        return 200, {**shown, "revision": 1, "confidential": self.deployments[name]["confidential"]}

    def get_job(self, request, address):
        deployment = self.deployments.get(self.rows.get(address, {}).get("deployment"), {})
        hidden = {"ipfsJob": "QmPlaceholder", "jobDefinition": None, "jobResult": None}
        return 200, {**self.jobs[address], **(hidden if deployment.get("confidential") else {})}

    def list_network(self, request):
        self.list_calls.append(now := time.time())
        if any(sum(now - at < span for at in self.list_calls) > most for span, most in LIST_LIMITS.items()):
            return 429, {"error": "Rate limit exceeded", "message": "Too many requests"}
        return 200, {"jobs": list(self.jobs.values())[:10], "totalJobs": len(self.jobs)}

    def get_stats(self, request, address):
        start, end, interval = (int(request.param(name, 0)) for name in ("start", "end", "interval"))
        if not (1e12 < start < end < 1e13 and 0 < interval < 3600):
            return 400, {"message": "start and end are epoch milliseconds, and interval is seconds"}
        if self.jobs[address]["node"] == NO_NODE:
            return 409, {"message": "The job has no node yet"}
        memory = {"memory_usage": 2048, "memory_limit": 16, "memory_percent": 12.5}
        usual = [{"opId": "run", "timestamp": end - 1000, "cpu": {"cpu_percent": 40}, "memory": memory}]
        return self.stats.get(address, (200, usual))

    def get_balance(self, request):
        return 200, self.balance

    def list_markets(self, request):
        market = {"address": MARKET, "slug": "nvidia-4090", "name": "NVIDIA 4090", "type": "PREMIUM"}
        mixed = {"address": "Mixed", "slug": "nvidia-30", "name": "NVIDIA 30 series", "type": "COMMUNITY"}
        return 200, [{**market, "gpu_types": ["RTX 4090"]}, {**mixed, "gpu_types": ["RTX 3060", "RTX 3070"]}]

    def _change(self, name, allowed, **values):
        deployment = self.deployments[name]
        if deployment["status"] == "ARCHIVED":
            return 500, {"error": "Cannot modify an archived deployment."}
        if allowed and deployment["status"] not in allowed:
            return WRONG_STATE
        deployment.update(values, updated_at=iso(time.time()))
        return 200, {**values, "updated_at": deployment["updated_at"]}

    def stop_deployment(self, request, name):
        return self._change(name, ("RUNNING", "ERROR", "INSUFFICIENT_FUNDS"), status="STOPPING")

    def start_deployment(self, request, name):
        return self._change(name, ("DRAFT", "STOPPED", "ERROR", "INSUFFICIENT_FUNDS"), status="STARTING")

    def update_timeout(self, request, name):
        minutes = (request.json or {}).get("timeout")
        if type(minutes) is not int or minutes < 60:
            return 400, {"error": "body/timeout must be >= 60"}
        reply = self._change(name, (), timeout=minutes)
        deployment = self.deployments[name]
        if deployment["status"] == "RUNNING" and deployment["strategy"] in ("SIMPLE-EXTEND", "INFINITE"):
            for job in (self.jobs[row["job"]] for row in self._rows(name) if row["state"] == "RUNNING"):
                job["timeout"] = max(job["timeout"], minutes * 60)
        return reply

    def _charge(self, seconds):
        cost, balance = RATE * seconds / 3600, self.balance
        if cost > balance["assignedCredits"] - balance["reservedCredits"] - balance["settledCredits"]:
            return None
        balance["reservedCredits"] += cost
        return {"costUSD": cost, "creditsUsed": cost, "reservationId": "reservation"}

    def _halt(self, address):
        if self.jobs[address]["state"] == 0:  # a delisted job leaves no record on the network
            self.end(address, state=3)
            self.unindexed.add(address)
        elif self.jobs[address]["state"] == 1:
            self.end(address, operation(137, jobStopped=True))

    def stop_job(self, request, address):
        state = self.jobs[address]["state"]
        self._halt(address)
        return 200, {"tx": "3sTx" if state in (0, 1) else None, "job": address, "delisted": state == 0}

    def extend_job(self, request, address):
        body = request.json or {}
        if body.keys() != {"seconds"} or type(body["seconds"]) is not int or body["seconds"] < 1:
            return 400, {"name": "ValidationError", "message": "Expected seconds"}
        if self.jobs[address]["state"] in (2, 3):
            return 200, {"tx": None, "job": address}
        if not (charge := self._charge(body["seconds"])):
            return 402, {"message": "Insufficient credits", "jobDefinition": DEFINITION}
        self.jobs[address]["timeout"] += body["seconds"]
        return 200, {"tx": "4sTx", "job": address, "credits": charge}

    def post_paid_job(self, request):
        body = request.json or {}
        if body.keys() - {"timeout", "node"} != {"ipfsHash", "market"} or body["ipfsHash"] != "QmDefinition":
            return 400, {"name": "ValidationError", "message": "Expected ipfsHash and market"}
        if not (charge := self._charge(body.get("timeout", 3600))):
            return 402, {"message": "Insufficient credits", "jobDefinition": DEFINITION}
        self.paid_posts_allowed -= 1
        address = f"job{len(self.jobs)}"
        self.post(address, timeout=body.get("timeout", 3600))
        self.jobs[address]["market"] = body["market"]
        return 200, {"tx": "5sTx", "job": address, "run": "6Run", "credits": charge}


ROUTES = [
    ("GET", r"/deployments", Nosana.list_deployments),
    ("GET", r"/deployments/(\w+)", Nosana.get_deployment),
    ("GET", r"/deployments/(\w+)/jobs", Nosana.list_rows),
    ("GET", r"/deployments/(\w+)/jobs/(\w+)", Nosana.get_deployment_job),
    ("GET", r"/deployments/(\w+)/events", Nosana.list_events),
    ("POST", r"/deployments/(\w+)/stop", Nosana.stop_deployment),
    ("POST", r"/deployments/(\w+)/start", Nosana.start_deployment),
    ("PATCH", r"/deployments/(\w+)/update-timeout", Nosana.update_timeout),
    ("GET", r"/jobs/", Nosana.list_network),
    ("GET", r"/jobs/(\w+)", Nosana.get_job),
    ("GET", r"/jobs/(\w+)/node/stats", Nosana.get_stats),
    ("POST", r"/jobs/list", Nosana.post_paid_job),
    ("POST", r"/jobs/(\w+)/stop", Nosana.stop_job),
    ("POST", r"/jobs/(\w+)/extend", Nosana.extend_job),
    ("GET", r"/credits/balance", Nosana.get_balance),
    ("GET", r"/markets/", Nosana.list_markets),
]
