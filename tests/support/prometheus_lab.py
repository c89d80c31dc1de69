"""A real Prometheus on loopback; tests/lab/prometheus says what is in it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.ports import free_port
from tests.support.tools import ROOT, program

SCRIPT = ROOT / "tests" / "lab" / "prometheus"


class PrometheusLab:
    def __init__(self):
        for name in ("prometheus", "promtool", "curl"):
            program(name)
        self.folder = Path(tempfile.mkdtemp(prefix="gpudeck-prometheus-", dir="/tmp"))
        self.env = {}

    def up(self):
        port = free_port(2)
        subprocess.run([SCRIPT, "up", self.folder], env={**os.environ, "LAB_PORT": str(port)}, check=True)
        self.env = dict(line.split("=", 1) for line in (self.folder / "env").read_text().splitlines())

    def close(self):
        subprocess.run([SCRIPT, "down", self.folder], check=True)
        shutil.rmtree(self.folder)
