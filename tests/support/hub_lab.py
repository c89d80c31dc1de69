"""A real JupyterHub on loopback; tests/lab/jupyterhub says what is in it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
from uv import find_uv_bin

from tests.support.ports import free_port
from tests.support.tools import ROOT, program, wait_for

SCRIPT = ROOT / "tests" / "lab" / "jupyterhub"


class HubLab:
    def __init__(self):
        for name in ("python3", "npm", "node", "curl", "flock"):
            program(name)
        self.folder = Path(tempfile.mkdtemp(prefix="gpudeck-hub-", dir="/tmp"))
        self.made = set()

    def up(self):
        port = free_port(4)
        path = f"{Path(find_uv_bin()).parent}:{os.environ['PATH']}"
        subprocess.run([SCRIPT, "up", self.folder], env=os.environ | {"LAB_PORT": str(port), "PATH": path}, check=True)
        self.env = dict(line.split("=", 1) for line in (self.folder / "env").read_text().splitlines())
        self.url = self.env["URL"]

    def close(self):
        subprocess.run([SCRIPT, "down", self.folder], check=True)
        shutil.rmtree(self.folder)

    def settings(self, token="TOKEN", **more):
        return {"url": self.url, "token": self.env[token], **more}

    def call(self, method, route, **options):
        headers = {"Authorization": f"token {self.env['ROOT_TOKEN']}"}
        reply = httpx.request(method, f"{self.url}/hub/api{route}", headers=headers, timeout=30, **options)
        return reply.raise_for_status()

    def spawn(self, user, name="", until="started", **options):
        """For a user of the test's own. The spawner takes `delay` in seconds, and `fail` with a message."""
        if user not in self.made:
            self.call("POST", f"/users/{user}")
            self.made.add(user)
        self.call("POST", f"/users/{user}/" + (f"servers/{name}" if name else "server"), json={"delay": 0, **options})
        return self.wait(user, name, until)

    def show(self, user, name=""):
        return self.call("GET", f"/users/{user}?include_stopped_servers=1").json()["servers"][name]

    def wait(self, user, name, key):
        wait_for(lambda: self.show(user, name)[key], f"{user}/{name} to be {key}")
        return self.show(user, name)

    def remove_made(self):
        while self.made:
            user = self.made.pop()
            for name in self.call("GET", f"/users/{user}").json()["servers"]:
                self.call("DELETE", f"/users/{user}/" + (f"servers/{name}" if name else "server"))
            self.call("DELETE", f"/users/{user}")
