"""JupyterHub 5 with KubeSpawner."""

import json
from typing import Any

from dashboard.demo.protocols import Reply, Request, iso
from dashboard.demo.simulation.scheduler import World
from dashboard.demo.simulation.telemetry import steps
from dashboard.demo.simulation.workloads import PROFILES, End, Job, Person

SCOPES = ["list:users", "read:users", "read:servers", "servers", "delete:servers", "admin:server_state"]
PAGE_SIZE = 200


def _error(status: int, message: str) -> Reply:
    return Reply({"status": status, "message": message}, status)


class Hub:
    refusal = _error(403, "Missing or invalid credentials.")

    def __init__(self, world: World) -> None:
        self.world = world
        self.people = {person.name: person for person in world.past.people}

    def answer(self, request: Request) -> Reply:
        match request.method, *request.path:
            case "GET", "hub", "api":
                return Reply({"version": "5.5.0"})
            case "GET", "hub", "api", "user":
                return Reply({"kind": "service", "name": "gpudeck", "scopes": SCOPES})
            case "GET", "hub", "api", "users":
                return self._users(request.query)
            case "GET", "hub", "api", "users", user if user in self.people:
                return Reply(self._user(self.people[user], self._servers().get(user, [])))
            case method, "hub", "api", "users", user, "server", *rest:
                return self._on_server(method, self.world.servers.get((user, "")), rest)
            case method, "hub", "api", "users", user, "servers", name, *rest:
                return self._on_server(method, self.world.servers.get((user, name)), rest)
            case "GET", "user", *_:
                return Reply("This server is simulated, so there is no notebook to open.")
        return _error(404, "Not Found")

    def _servers(self) -> dict[str, list[Job]]:
        by_user: dict[str, list[Job]] = {}
        for (user, _), job in self.world.servers.items():
            by_user.setdefault(user, []).append(job)
        return by_user

    def _users(self, query: dict[str, str]) -> Reply:
        servers, state = self._servers(), query.get("state")
        users = [self._user(person, servers.get(name, [])) for name, person in self.people.items()]
        if state:
            active = state != "inactive"
            users = [user for user in users if any(not it["stopped"] for it in user["servers"].values()) == active]
        if query.get("sort") == "-last_activity":
            users.sort(key=lambda user: user["last_activity"] or "", reverse=True)
        offset, limit = int(query.get("offset", 0)), min(PAGE_SIZE, int(query.get("limit", PAGE_SIZE)))
        following = {"offset": offset + limit, "limit": limit} if offset + limit < len(users) else None
        pagination = {"offset": offset, "limit": limit, "total": len(users), "next": following}
        return Reply({"items": users[offset : offset + limit], "_pagination": pagination})

    def _user(self, person: Person, jobs: list[Job]) -> dict[str, Any]:
        unused = {"name": "", "ready": False, "stopped": True, "last_activity": None}
        servers: dict[str, dict[str, Any]] = {"": unused} | {job.name: self._server(job) for job in jobs}
        activity = max(filter(None, (server["last_activity"] for server in servers.values())), default=None)
        return {"name": person.name, "groups": [person.project], "last_activity": activity, "servers": servers}

    def _server(self, job: Job) -> dict[str, Any]:
        now = self.world.now
        ready = job.is_working(now)
        return {
            "name": job.name,
            "ready": ready,
            "stopped": bool(job.ended),
            "pending": None if ready or job.ended else "spawn",
            "started": None if job.ended else iso(job.submitted),
            "last_activity": iso(job.ended or max(job.submitted, now - (now + 37 * job.id) % 600 if ready else 0)),
            "url": f"/user/{job.person.name}/{job.name}".rstrip("/") + "/",
            "user_options": {"profile": PROFILES[job.gpus]},
            "state": {} if job.ended else {"namespace": job.namespace, "pod_name": job.pod_name},
        }

    def _on_server(self, method: str, job: Job | None, rest: list[str]) -> Reply:
        if job is None:
            return _error(404, "No such server")
        match method, *rest:
            case "GET", "progress":
                return self._progress(job)
            case ("DELETE",):
                if not job.ended:
                    self.world.finish(job, End.CANCELLED)
                return Reply(status=204)
            case ("POST",) if job.ended:
                again = job.again(max(self.world.now, job.ended + 1))
                again.startup, again.outcome = min(job.startup, 60), End.CANCELLED  # a bad image has been put right
                again.runtime = max(job.runtime, 3600)
                self.world.submit(again, first=True)
                return Reply(status=202)
            case ("POST",):
                return _error(400, f"{job.person.name} is already running")
        return _error(404, "Not Found")

    def _progress(self, job: Job) -> Reply:
        pod_events = steps(job, self.world.now)
        events: list[dict[str, Any]] = [{"progress": 0, "message": "Server requested"}]
        for step in pod_events:
            text = f"{iso(step.at)} [{'Warning' if step.warning else 'Normal'}] {step.message}"
            events.append({"progress": step.percent, "message": text})
        if job.end is End.FAILED:
            why = f"pod {job.namespace}/{job.pod_name} did not start in {job.ended - job.submitted} seconds"
            events = [{"progress": 100, "failed": True, "message": f"Spawn failed: {why}. {pod_events[-1].message}"}]
        elif job.ended:
            return _error(400, f"{job.person.name} is not starting...")
        elif job.is_working(self.world.now):
            events = [{"progress": 100, "ready": True, "message": "Server ready"}]
        return Reply("".join(f"data: {json.dumps(event)}\n\n" for event in events), content_type="text/event-stream")
