"""A real gpudeck: its command line, and `gpudeck up` with all its processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psycopg

from tests.support.ports import free_port
from tests.support.tools import wait_for

PASSWORD = "correct-horse-battery"


def toml(providers):
    def value(item):
        if isinstance(item, dict):
            return "{ " + ", ".join(f"{key} = {value(inner)}" for key, inner in item.items()) + " }"
        return f"[{', '.join(map(value, item))}]" if isinstance(item, list) else json.dumps(item)

    tables = (
        f"[providers.{name}]\n"
        + "".join(f"{key} = {value(item)}\n" for key, item in ({"kind": "slurm"} | settings).items())
        for name, settings in providers.items()
    )
    return "\n".join(tables)


def own_redis_database():
    """Test processes that run side by side must not take each other's messages."""
    address = os.environ.get("GPUDECK_TEST_REDIS_URL", "")
    worker = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
    return urlsplit(address)._replace(path=f"/{worker}").geturl() if address and worker else address


class Deck:
    def __init__(self, folder, executable=None, *, server=None, redis=None, like=None):
        """`server` and `redis`: other services than the suite's. `like`: a deck whose database it starts with."""
        self.folder = Path(folder)
        self.executable = str(executable or Path(sys.executable).with_name("gpudeck"))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None
        self.env = {**os.environ, "GPUDECK_HOME": str(self.folder / "home")}
        self.env.pop("DJANGO_SETTINGS_MODULE", None)
        if executable:  # it must not find the checkout, and uv leaves compiling to the first run
            self.env.pop("PYTHONPATH", None)
            self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        (self.folder / "home").mkdir(exist_ok=True)
        (self.folder / "home" / "started").touch()  # or a machine with a GPU would add itself
        self.server = server or os.environ.get("GPUDECK_TEST_DATABASE_URL", "")
        self.database = f"deck_{uuid.uuid4().hex}"
        self._sql(f"CREATE DATABASE {self.database}" + (f" TEMPLATE {like.database}" if like else ""))
        if like and not self.server:
            shutil.copy(like.folder / "home" / "gpudeck.sqlite3", self.folder / "home")
        self.env["DATABASE_URL"] = self.server and urlsplit(self.server)._replace(path=f"/{self.database}").geturl()
        self.env["REDIS_URL"] = redis or own_redis_database()

    def _sql(self, statement):
        if self.server:
            with psycopg.connect(self.server, autocommit=True) as connection:
                connection.execute(statement)

    def run(self, *arguments, stdin="", check=True):
        command = [self.executable, *arguments]
        done = subprocess.run(command, input=stdin, env=self.env, cwd=self.folder, text=True, capture_output=True)
        assert not check or done.returncode == 0, done.stderr
        return done

    def apply(self, **providers):
        (self.folder / "providers.toml").write_text(toml(providers))
        return self.run("apply", "providers.toml")

    def add_user(self, name, role, *options):
        self.run("user", "add", name, "--role", role, *options, "--password-stdin", stdin=PASSWORD + "\n")

    def api(self, name):
        headers = {"Authorization": f"Bearer {self.run('token', 'add', name).stdout.strip()}"}
        return httpx.Client(base_url=f"{self.url}/api/v1/", headers=headers, timeout=30)

    @property
    def output(self):
        return (self.folder / "up.log").read_text()

    def start(self):
        with (self.folder / "up.log").open("w") as log:
            command = [self.executable, "up", "--port", str(self.port)]
            self.process = subprocess.Popen(command, env=self.env, cwd=self.folder, stdout=log, stderr=log)

    def up(self):
        self.start()
        outcomes = ("is running at", "keeps dying")
        wait_for(lambda: any(map(self.output.count, outcomes)) or self.process.poll() is not None, "gpudeck up")
        assert self.process.poll() is None and "keeps dying" not in self.output, self.output
        return self

    def answers(self):
        """An open port is no proof: that of a killed server outlasts its process by a moment."""
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz").is_success
        return False

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(30)

    def kill(self):
        """As a power cut would: no process has time to finish anything."""
        for pid in [*self.family(), self.process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait(30)

    def family(self, pid=None):
        """The command line of each process below `gpudeck up`, by id."""
        found = {}
        for listing in Path(f"/proc/{pid or self.process.pid}/task").glob("*/children"):
            with suppress(FileNotFoundError, ProcessLookupError):  # a thread or a child that has just ended
                for child in map(int, listing.read_text().split()):
                    found[child] = Path(f"/proc/{child}/cmdline").read_text().replace("\0", " ")
                    found |= self.family(child)
        return found

    def close(self):
        if self.process and self.process.poll() is None:
            self.stop()
        self._sql(f"DROP DATABASE {self.database} WITH (FORCE)")
