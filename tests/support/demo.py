"""`gpudeck up --demo` as a process, for tests, screenshots and benchmarks."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.ports import free_port
from tests.support.tools import ROOT, wait_for

GPUDECK = [sys.executable, "-m", "dashboard.cli.main"]


class Demo:
    def __init__(self, folder, **environment):
        self.folder, self.port, self.process = Path(folder), free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        self.home = self.folder / "gpudeck" / f"demo-{self.port}"
        self.env = {**os.environ, "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(self.folder), **environment}

    def up(self, *options):
        with (self.folder / "demo.log").open("w") as log:
            command = [*GPUDECK, "up", "--demo", "--port", str(self.port), *options]
            self.process = subprocess.Popen(command, env=self.env, cwd=self.folder, stdout=log, stderr=log)
        self.password = self.wait_to_say(r"Password: (\w+)")[1]
        self.wall = self.wait_to_say(r"/wall/\S+")[0]
        return self

    @property
    def output(self):
        return (self.folder / "demo.log").read_text()

    def wait_to_say(self, pattern, seconds=90):
        wait_for(lambda: re.search(pattern, self.output) or self.process.poll() is not None, pattern, seconds)
        assert self.process.poll() is None, self.output
        return re.search(pattern, self.output)

    def wait_for_history(self):
        self.wait_to_say("history are complete", 600)

    def run(self, *arguments):
        env = {"PYTHONPATH": str(ROOT), "GPUDECK_HOME": str(self.home)}
        return subprocess.check_output([*GPUDECK, *arguments], env=env, cwd=self.folder, text=True).strip()

    def api(self, name):
        headers = {"Authorization": f"Bearer {self.run('token', 'add', name)}"}
        return httpx.Client(base_url=f"{self.url}/api/v1/", headers=headers, timeout=30, trust_env=False)

    def sign_in(self, page, name):
        page.goto(self.url)
        page.get_by_label("Username").fill(name)
        page.get_by_label("Password").fill(self.password)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(f"{self.url}/")

    def close(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            self.process.wait(30)
