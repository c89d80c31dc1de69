"""All the simulated providers on one loopback port, each below a path of its own."""

import hmac
import socket
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from dashboard.demo.protocols.exchange import Reply, Request
from dashboard.demo.protocols.exporters import Exporters
from dashboard.demo.protocols.jupyterhub import Hub
from dashboard.demo.protocols.kubernetes import Kubernetes
from dashboard.demo.protocols.slurm import Slurm
from dashboard.demo.simulation.life import Life
from dashboard.demo.simulation.scenario import Scenario

MAX_BODY = 1_000_000


def listen(port: int = 0) -> socket.socket:
    return socket.create_server(("127.0.0.1", port), backlog=1024)


class Simulator(ThreadingHTTPServer):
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
        self.life, self.lock = Life(scenario), threading.Lock()
        self.world = world = self.life.world
        self.providers: dict[str, Slurm | Kubernetes | Hub | Exporters] = {
            "slurm": Slurm(world, bulky=bulky),
            "kubernetes": Kubernetes(world),
            "hub": Hub(world),
            "exporters": Exporters(world, bulky=bulky),
        }

    def service_actions(self) -> None:
        with self.lock:
            self.life.advance(self.clock())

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
                self.life.advance(self.clock())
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
        """Quiet."""
