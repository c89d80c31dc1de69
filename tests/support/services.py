"""A PostgreSQL and a Redis on loopback: the suite's, or a test's own, which it may stop and start."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.ports import free_port, listening
from tests.support.tools import program, wait_for


class Postgres:
    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), key=lambda path: float(path.parts[-3]))
        self.programs = (debian[-1] if debian else Path(program("pg_ctl"))).parent
        self.user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self.folder = tempfile.mkdtemp(prefix="gpudeck-postgres-")
        if self.user:
            shutil.chown(self.folder, self.user)
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._run("initdb", "-U", "postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        self.start()

    def _run(self, name, *arguments):
        command = [self.programs / name, "-D", "data", *arguments]
        done = subprocess.run(command, cwd=self.folder, user=self.user, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c fsync=off -c max_connections=300"
        self._run("pg_ctl", "-l", "log", "-o", options, "start")

    def stop(self):
        """As in a crash: its connections are cut, and the next start has to recover."""
        self._run("pg_ctl", "-m", "immediate", "stop")

    def close(self):
        if Path(self.folder, "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)


class Redis:
    """It saves nothing, so each start is empty. With an authority, it speaks only TLS."""

    def __init__(self, authority=None):
        self.port, self.authority = free_port(), authority
        self.url = f"{'rediss' if authority else 'redis'}://127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--save", ""]
        if self.authority:
            command += ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            command += ["--tls-cert-file", self.authority.certificate, "--tls-key-file", self.authority.key]
        else:
            command += ["--port", str(self.port)]
        self.process = subprocess.Popen(command, cwd="/", stdout=subprocess.DEVNULL)
        wait_for(lambda: listening(self.port), "Redis")

    def stop(self):
        self.process.kill()
        self.process.wait()

    close = stop
