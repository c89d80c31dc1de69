"""A throw-away PostgreSQL and Redis on loopback, and what a process has used. Linux only."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psycopg
import redis

START_WITHIN = 120


class Service(NamedTuple):
    url: str
    pid: int


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_seconds(pid):
    """Its own, and those of the children that it has waited for."""
    return sum(map(int, _stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def family_cpu_seconds(pid):
    """With those of its living children, such as PostgreSQL's backends."""
    while True:
        total = own = cpu_seconds(pid)
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(_stat(process.name)[1]) == pid:
                    total += cpu_seconds(process.name)
        if cpu_seconds(pid) - own < 0.02:  # or a child ended meanwhile, and may be in neither figure
            return total


def peak_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running(command, stop_signal=signal.SIGTERM, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop_signal)


def _await(process, ask, not_yet):
    deadline = time.monotonic() + START_WITHIN
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(not_yet):
            return ask()
        time.sleep(0.1)
    raise SystemExit(f"{process.args[0]} did not start.")


@contextlib.contextmanager
def postgres(**settings):
    """`settings` replace PostgreSQL's defaults, as in `shared_buffers="1GB"`."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))
    if not found:
        raise SystemExit("This benchmark needs Debian's postgresql package.")
    with tempfile.TemporaryDirectory(prefix="gpudeck-bench-") as folder:
        options, port = {"cwd": folder}, free_port()
        if os.geteuid() == 0:  # which PostgreSQL refuses
            shutil.chown(folder, "postgres")
            options |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        create = ["-D", "data", "-U", "postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run([found[-1] / "initdb", *create], check=True, stdout=subprocess.DEVNULL, **options)
        command = [found[-1] / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", folder]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with running(command, signal.SIGQUIT, **options) as process:
            url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
            _await(process, lambda: psycopg.connect(url).close(), psycopg.OperationalError)
            yield Service(url, process.pid)


@contextlib.contextmanager
def redis_server():
    if not shutil.which("redis-server"):
        raise SystemExit("This benchmark needs Debian's redis-server package.")
    with tempfile.TemporaryDirectory(prefix="gpudeck-bench-") as folder:
        port = free_port()
        with running(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""], cwd=folder) as process:
            url = f"redis://127.0.0.1:{port}/0"
            with redis.Redis.from_url(url) as client:
                _await(process, client.ping, redis.ConnectionError)
            yield Service(url, process.pid)


def environment(home, database=None, broker=None):
    """For gpudeck's processes: ours, less any setting that names a real installation. Embedded without services."""
    ours = ("GPUDECK_", "DATABASE_URL", "REDIS_URL")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    urls = {name: url for name, url in (("DATABASE_URL", database), ("REDIS_URL", broker)) if url}
    return {**kept, **urls, "DJANGO_SETTINGS_MODULE": "dashboard.settings", "GPUDECK_HOME": str(home)}
