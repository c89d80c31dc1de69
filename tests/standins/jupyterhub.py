"""A JupyterHub whose starts advance only when the test says so. The real one is in tests/lab."""

import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from tests.standins.base import StandIn
from tests.support.ports import free_port

TOKEN = "hub-token-0123456789"
READ = ["list:users", "read:users", "read:servers"]
PAGE_LIMIT = 200


def now(**ago):
    return (datetime.now(UTC) - timedelta(**ago)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def refusal(status, message=None):
    return status, {"status": status, "message": message}


@dataclass
class Server:
    options: object = None
    state: dict = field(default_factory=dict)
    started: str | None = None
    last_activity: str | None = None
    pending: str | None = None
    ready: bool = False
    events: list = field(default_factory=list)
    failure: str = ""
    overrides: dict = field(default_factory=dict)

    @property
    def stopped(self):
        return not (self.ready or self.pending)

    def begin(self, **ago):
        self.started = self.last_activity = now(**ago)
        self.pending, self.ready, self.failure = "spawn", False, ""
        self.events = [{"progress": 0, "message": "Server requested"}]
        return self

    def add_event(self, message, **more):
        self.events.append({"message": message, **more})
        return self

    def finish(self):
        self.pending, self.ready = None, True
        return self

    def end(self, failure="", **ago):
        self.pending, self.ready, self.started, self.failure = None, False, None, failure
        self.last_activity = now(**ago)
        return self


class JupyterHub(StandIn):
    kind = "jupyterhub"

    def __init__(self):
        self.version = "6.1.1"
        self.token = TOKEN
        self.scopes = [*READ, "servers", "delete:servers", "start:servers", "admin:server_state"]
        self.users = {}
        self.internal_url = f"http://127.0.0.1:{free_port()}/hub/api/users"  # in links to pages; nothing answers there
        self.groups = {"alice": ["vision"], "bob": ["nlp", "staff"]}
        self.slow_stop = self.endless = self.bare_lists = False
        secret = {"env": {"HF_TOKEN": "PLANTED-option"}}
        pod = {"pod_name": "jupyter-alice", "namespace": "hub", "api_key": "PLANTED-state"}
        self.alice = self.add("alice", "", {"profile": "small", **secret}, pod).begin(hours=2).finish()
        self.bob = self.add("bob", "train", {"gpus": 2, **secret}, {"job_id": "77"}).begin(hours=1).finish()
        super().__init__()

    def add(self, user, name="", options=None, state=None):
        server = self.users.setdefault(user, {"": Server()})[name] = Server(options, state or {})
        return server

    def settings(self, **more):
        return {"url": self.url, "token": TOKEN, "profiles": "small=1, large=4:a100", **more}

    def progress_requests(self):
        return [request.path for request in self.requests if request.path.endswith("/progress")]

    def answer(self, request):
        if not request.path.startswith("/hub/api/"):
            return refusal(404)
        route = request.path.removeprefix("/hub/api")
        if route == "/":
            return 200, {"version": self.version}
        if request.headers["Authorization"] not in (f"token {self.token}", f"Bearer {self.token}"):
            bare = "Forbidden" if self.version < "6" else None
            return refusal(403, bare if route == "/user" else "Missing or invalid credentials.")
        if route == "/user":
            return 200, {"kind": "service", "name": "gpudeck", "scopes": self.scopes}
        if route == "/users":
            return self._list(request)
        match = re.fullmatch(r"/users/([^/]+)(/server|/servers/([^/]+))?(/progress)?", route)
        if not match or (user := unquote(match[1])) not in self.users:
            return refusal(404)
        if not match[2]:
            return 200, self._user(user, request)
        name = unquote(match[3] or "")
        if match[4]:
            return self._progress(self.users[user].get(name))
        needed = {"POST": "servers", "DELETE": "delete:servers"}.get(request.method)
        if needed is None:
            return refusal(405)
        filters = ["", f"!user={user}", f"!server={user}/{name}", *(f"!group={g}" for g in self.groups.get(user, []))]
        if not any(needed + text in self.scopes for text in filters):
            return refusal(403, f"Action is not authorized with current scopes; requires any of [{needed}]")
        return (self._start if request.method == "POST" else self._stop)(self.users[user], name, request)

    def _activity(self, user):
        return max((server.last_activity or "" for server in self.users[user].values()), default="")

    def _list(self, request):
        active = {"active": [True], "inactive": [False], None: [True, False]}[request.param("state")]
        names = [name for name, own in self.users.items() if any(not it.stopped for it in own.values()) in active]
        if request.param("sort") == "-last_activity":
            names.sort(key=self._activity, reverse=True)
        offset, limit = int(request.param("offset", 0)), min(int(request.param("limit", 50)), PAGE_LIMIT)
        items = [self._user(name, request) for name in names[offset : offset + limit]]
        if self.bare_lists or request.headers["Accept"] != "application/jupyterhub-pagination+json":
            return 200, items
        following = {"offset": offset + limit, "limit": limit, "url": self.internal_url}
        more = self.endless or offset + limit < len(names)
        return 200, {"items": items, "_pagination": {"total": len(names), "next": following if more else None}}

    def _user(self, user, request):
        shown = {
            name: self._server(user, name, server)
            for name, server in self.users[user].items()
            if request.param("include_stopped_servers") or not server.stopped
        }
        model = {"name": user, "last_activity": self._activity(user) or None}
        model |= {"groups": self.groups.get(user, [])} if "read:users" in self.scopes else {}
        return model | ({"servers": shown} if "read:servers" in self.scopes else {})

    def _server(self, user, name, server):
        model = {key: getattr(server, key) for key in ("started", "last_activity", "pending", "ready", "stopped")}
        model |= {"name": name, "url": f"/user/{user}/{name and name + '/'}", "user_options": server.options}
        return model | ({"state": server.state} if "admin:server_state" in self.scopes else {}) | server.overrides

    def _progress(self, server):
        if server is None or not (server.ready or server.failure or server.pending == "spawn"):
            return refusal(404) if server is None or server.stopped else refusal(400, "It is not starting...")
        events, still_open = list(server.events), server.pending == "spawn"
        if server.ready:
            events = [{"progress": 100, "ready": True, "message": "Server ready at /user/x/"}]
        elif server.failure:
            events = [{"progress": 100, "failed": True, "message": f"Spawn failed: {server.failure}"}]

        def stream(handler):
            handler.send_response(200)
            handler.send_header("Content-Type", "text/event-stream")
            handler.end_headers()
            handler.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())
            if still_open:
                handler.wfile.write(b'\n\ndata: {"progress": 99, "mess')
                self.hang(handler)

        return stream

    def _start(self, servers, name, request):
        server = servers.setdefault(name, Server())
        if server.pending == "spawn":
            return 202, b""
        if not server.stopped:
            return refusal(400, f"It is pending {server.pending}" if server.pending else "It is already running")
        if request.json or (request.body and self.version < "6"):
            server.options = request.json
        server.begin()
        return 202, b""

    def _stop(self, servers, name, request):
        if name not in servers:
            return refusal(404, f"There is no server named '{name}'")
        if (request.json or {}).get("remove"):
            del servers[name]
        elif self.slow_stop:
            servers[name].pending, servers[name].ready = "stop", False
            return 202, b""
        elif not servers[name].stopped:
            servers[name].end()
        return 204, b""

    def revoke(self):
        self.token = "another"

    def clear(self):
        self.users.clear()

    def crowd(self):
        for number in range(PAGE_LIMIT):
            self.add(f"user{number}", "", {"gpus": 1}).begin().finish()
        return [f"user{number}/" for number in range(PAGE_LIMIT)]

    def is_later_page(self, request):
        return int(request.param("offset", 0)) > 0

    def page_forever(self):
        self.endless = True

    def add_novelties(self):
        self.alice.overrides["carbon"] = {"grams": 3}
        self.bob.pending, self.bob.ready = "hibernating", False
        return "bob/train"

    def corrupt(self):
        self.bob.overrides["started"] = {"soon": True}
        return "bob/train"
