"""The provider kind in CONTRIBUTING.md, as it is written there: installed, polled and told to stop a job."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.loopback import LoopbackServer, send
from tests.support.tools import ROOT, wait_for

pytestmark = pytest.mark.embedded  # the database is not its subject


def test_the_worked_example_works(deck, tmp_path):
    (package := tmp_path / "package").mkdir()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL):
        (package / name).write_text(text)
    offline = ["--quiet", "--no-index", "--no-build-isolation", "--target", tmp_path / "installed"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, package], check=True)
    deck.env["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "installed"), str(ROOT)])
    jobs = [{"id": "j1", "user": "ann", "status": "run", "gpus": 2}, {"id": "j2", "status": "unheard of"}]

    def respond(request):
        if (request.command, request.path) == ("DELETE", "/jobs/j1"):
            jobs[0]["status"] = "cancel"
        send(request, 200 if request.headers["Authorization"] == "Bearer tiny-token" else 401, jobs)

    with closing(LoopbackServer(respond)) as tiny:
        deck.apply(lab={"kind": "tiny", "url": tiny.url, "token": "tiny-token"})
        assert "Tiny lists 1 jobs" in deck.run("apply", "--test", "providers.toml").stdout
        deck.add_user("op", "operator")
        api = deck.up().api("op")
        [job] = wait_for(lambda: api.get("jobs").json()["items"], "the first poll")
        assert (job["owner"], job["state"], job["gpus"], job["actions"]) == ("ann", "running", 2, ["stop"])
        deck.env |= {"GPUDECK_URL": deck.url, "GPUDECK_TOKEN": api.headers["Authorization"].split()[1]}
        assert json.loads(deck.run("stop", "j1", "--yes", "--json").stdout)["message"] == "It ended as 'cancel'."
