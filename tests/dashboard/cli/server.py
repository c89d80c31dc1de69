"""The real API, through a server that can lose its answers."""

import threading
from contextlib import closing

import pytest
from django.db import connection
from typer.testing import CliRunner

from dashboard.cli import client
from dashboard.cli.main import app
from fleet.actions import engine
from tests.support.loopback import LoopbackServer, send


class Gpudeck(LoopbackServer):
    def __init__(self, api):
        super().__init__(self.respond)
        self.api, self.connection = api, connection._connections["default"]
        self.one_at_a_time = threading.Lock()
        self.before_post = lambda: None
        self.answers_to_lose, self.has_worker = 0, True
        self.proxy_statuses = []  # for the next lost answers; 502 otherwise

    def respond(self, handler):
        with self.one_at_a_time:
            self._respond(handler)

    def _respond(self, handler):
        connection._connections["default"] = self.connection  # the test's own transaction
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        posting = handler.command == "POST"
        if posting:
            self.before_post()
        reply = self.api.client.generic(
            handler.command, handler.path, body, "application/json", headers=handler.headers
        )
        if reply.status_code == 202 and self.has_worker:
            engine.advance(reply.json()["id"])
        if posting and self.answers_to_lose:
            self.answers_to_lose -= 1
            return send(handler, self.proxy_statuses.pop(0) if self.proxy_statuses else 502, b"No gpudeck")
        return send(handler, reply.status_code, reply.content, reply.headers)

    @property
    def env(self):
        token = self.api.client.defaults["HTTP_AUTHORIZATION"].removeprefix("Bearer ")
        return {"GPUDECK_URL": self.url + "/", "GPUDECK_TOKEN": token}

    def run(self, line, stdin="", **env):
        done = CliRunner().invoke(app, line.split(), stdin, self.env | env, catch_exceptions=False)
        return done.exit_code, done.stdout, done.stderr


@pytest.fixture
def gpudeck(provider, api_of, monkeypatch):
    monkeypatch.setattr(client, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(engine, "FIRST_CHECK_DELAYS", [0])
    connection.inc_thread_sharing()
    with closing(Gpudeck(api_of("researcher", "alice"))) as server:
        yield server
    connection.dec_thread_sharing()
