"""The process behind `gpudeck simulate`: the simulated providers' server, their settings, and training reports."""

import contextlib
import hmac
import json
import socket
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx
import msgspec

from dashboard.demo.protocols import Reply, Request
from dashboard.demo.protocols.exporters import Exporters
from dashboard.demo.protocols.jupyterhub import Hub
from dashboard.demo.protocols.kubernetes import Kubernetes
from dashboard.demo.protocols.slurm import Slurm
from dashboard.demo.simulation import telemetry
from dashboard.demo.simulation.hardware import L4, RACK_FEATURE, RACK_LABEL, Platform, Scenario, build_nodes
from dashboard.demo.simulation.scheduler import Simulation
from dashboard.demo.simulation.workloads import PROFILES, Role

MAX_BODY = 1_000_000

Settings = dict[str, dict[str, Any]]  # by provider's name, each with its `kind`

REPORT_EVERY, RETRY_AFTER = 10, 1  # seconds
STEPS_BETWEEN_OLD_POINTS = 50
MAX_POINTS = 1000


def listen(port: int = 0) -> socket.socket:
    return socket.create_server(("127.0.0.1", port), backlog=1024)


class Simulator(ThreadingHTTPServer):
    """Serves all the simulated providers on one loopback port, each below a path of its own."""

    def __init__(
        self,
        scenario: Scenario,
        listener: socket.socket,
        token: str,
        *,
        bulky: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.token, self.clock = listener, token, clock
        self.simulation, self.lock = Simulation(scenario), threading.Lock()
        self.world = world = self.simulation.world
        self.providers: dict[str, Slurm | Kubernetes | Hub | Exporters] = {
            "slurm": Slurm(world, bulky=bulky),
            "kubernetes": Kubernetes(world),
            "hub": Hub(world),
            "exporters": Exporters(world, bulky=bulky),
        }

    def service_actions(self) -> None:
        with self.lock:
            self.simulation.advance(self.clock())

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
            super().handle_error(request, client_address)

    def answer(self, method: str, target: str, token: str, body: bytes) -> tuple[Reply, bytes]:
        address = urlsplit(target)
        name, *path = [unquote(part) for part in address.path.strip("/").split("/")]
        if name == "user":  # where a server's Open link leads
            name, path, token = "hub", ["user"], self.token
        provider = self.providers.get(name)
        with self.lock:
            if provider is None:
                reply = Reply(f"Simulated providers: {', '.join(self.providers)}.", 404)
            elif provider.refusal and not hmac.compare_digest(token.encode(), self.token.encode()):
                reply = provider.refusal
            else:
                self.simulation.advance(self.clock())
                try:
                    given = msgspec.json.decode(body) if body else None
                    reply = provider.answer(Request(method, tuple(path), dict(parse_qsl(address.query)), given))
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    reply = Reply(f"The simulator cannot read this request: {error!r}", 400)
            return reply, reply.body.encode() if isinstance(reply.body, str) else msgspec.json.encode(reply.body)


class _Handler(BaseHTTPRequestHandler):
    server: Simulator
    protocol_version = "HTTP/1.1"
    timeout = 60  # or each connection that is left open would keep a thread
    disable_nagle_algorithm = True

    def _respond(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not (length.isdecimal() and int(length) <= MAX_BODY):
            self.send_error(413)
            return
        token = self.headers.get("X-SLURM-USER-TOKEN") or self.headers.get("Authorization", "").partition(" ")[2]
        reply, content = self.server.answer(self.command, self.path, token, self.rfile.read(int(length)))
        self.send_response(reply.status)
        usual = "text/plain; charset=utf-8" if isinstance(reply.body, str) else "application/json"
        self.send_header("Content-Type", reply.content_type or usual)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_DELETE = _respond

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""


def exporters_of(site: str) -> str:
    return f"{site}-metrics"


def provider_settings(gpus: int, port: int, token: str) -> Settings:
    """The settings by which gpudeck reaches the simulator. A small fleet is polled often, so that it looks alive."""
    address, interval = f"http://127.0.0.1:{port}", 5 if gpus <= 1000 else 15 if gpus <= 4000 else 30
    common = {"token": token, "interval": interval, "same_usernames": True}
    profiles = ", ".join(f"{name}={count}:{L4.product.replace(' ', '-')}" for count, name in PROFILES.items())
    settings: Settings = {
        Platform.SLURM.value: {"kind": "slurm", "url": f"{address}/slurm", "user": "gpudeck", "history_days": 1},
        Platform.KUBERNETES.value: {"kind": "kubernetes", "url": f"{address}/kubernetes"},
        Platform.HUB.value: {"kind": "jupyterhub", "url": f"{address}/hub", "profiles": profiles},
    }
    settings[Platform.SLURM]["rack_feature"], settings[Platform.KUBERNETES]["rack_label"] = RACK_FEATURE, RACK_LABEL
    for platform in Platform:
        settings[platform] |= {**common, "site": platform.site}
    for pool, nodes in build_nodes(gpus).items():
        site = pool.platform.site
        exporters = {"kind": "exporter", "site": site, "interval": max(15, 2 * interval), "targets": []}
        first, last = (node.name.rpartition("-")[2] for node in (nodes[0], nodes[-1]))
        settings.setdefault(exporters_of(site), exporters)["targets"] += [
            f"{address}/exporters/{pool.name}-[{first}-{last}]/{exporter}/metrics" for exporter in ("dcgm", "node")
        ]
    return settings


def as_toml(settings: Settings) -> str:
    return "\n".join(
        f"[providers.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
        for name, values in settings.items()
    )


class TrainingReporter:
    """Reports the simulated training runs' progress to gpudeck's API, as real ones would."""

    def __init__(self, simulator: Simulator, api: httpx.Client) -> None:
        self.simulator, self.api = simulator, api
        self._sent: dict[tuple[str, int], int] = {}  # the last step, by running job and its start

    def run(self) -> None:
        while True:
            time.sleep(REPORT_EVERY if self.report() else RETRY_AFTER)

    def report(self) -> bool:
        """Returns False if gpudeck refused a report, as it does until it has seen the job."""
        reports, taken = self._reports(), 0
        self._sent = {run: self._sent.get(run, 0) for run in reports}
        for run, (name, points) in reports.items():
            with contextlib.suppress(httpx.HTTPError):
                self.api.post("jobs/metrics", params=name, json={"points": points}).raise_for_status()
                self._sent[run], taken = int(points[-1]["step"]), taken + 1
        return taken == len(reports)

    def _reports(self) -> dict[tuple[str, int], tuple[dict[str, Any], list[dict[str, float]]]]:
        world, reports = self.simulator.world, {}
        with self.simulator.lock:
            for job in world.running.values():
                if job.role in (Role.LATE, Role.STEADY) and (step := telemetry.step_at(job, world.now)):
                    name = str(job.id) if job.platform is Platform.SLURM else job.uid("job")
                    sent = self._sent.get((name, job.started), 0)
                    earlier = [old for old in range(0, step, STEPS_BETWEEN_OLD_POINTS) if old > sent]
                    points = [telemetry.point(job, each) for each in [*earlier, step][-MAX_POINTS:]]
                    reports[name, job.started] = {"provider": job.platform.value, "native_id": name}, points
        return reports
