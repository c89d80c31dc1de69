"""The commands that call the API, as programs."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from dashboard.accounts.models import ApiToken, User
from jobs.models import Job
from tests.support.tools import wait_for

pytestmark = pytest.mark.embedded  # the database plays no part


def test_they_load_no_django_and_need_no_home(gpudeck, tmp_path):
    env = {**os.environ, **gpudeck.env, "GPUDECK_HOME": str(tmp_path / "unused")}
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from dashboard.cli.main import app; app()"
    )
    for words in ("free", "jobs", "extend 1 --by 5 -y"):
        done = subprocess.run([sys.executable, "-c", script, *words.split()], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert not {"django", "celery", "rich", "pydantic"} & set(done.stdout.split())
    assert not (tmp_path / "unused").exists()


def line(step):
    return json.dumps({"current_steps": step, "total_steps": 30, "loss": 1 / step})


def test_following_from_inside_a_job(gpudeck, tmp_path):
    token = ApiToken.issue(User.objects.get(username="alice"), report_only=True)
    job_id = Job.objects.get().pk
    (output := tmp_path / "output").mkdir()
    env = {"GPUDECK_URL": gpudeck.url + "/", "GPUDECK_TOKEN": f"{token}\n", "SLURM_JOB_ID": "1"}
    env |= {"GPUDECK_HOME": str(tmp_path / "unused"), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    command = [Path(sys.executable).with_name("gpudeck"), "report", output, "--follow", "--interval", "0.2"]

    def progress():  # by way of the server, which takes one request at a time on the test's connection
        headers = {"Authorization": f"Bearer {gpudeck.env['GPUDECK_TOKEN']}"}
        return httpx.get(f"{gpudeck.url}/api/v1/jobs/{job_id}/metrics", headers=headers, trust_env=False).json()

    with subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert "No such file" in process.stderr.readline()
            for steps in ([10], [10, 20]):
                (output / "trainer_log.jsonl").write_text("".join(f"{line(step)}\n" for step in steps))
                wait_for(lambda steps=steps: progress().get("step") == steps[-1], "a step")
            (output / "trainer_log.jsonl").write_text("".join(f"{line(step)}\n" for step in (10, 20, 30)))
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("Reported up to step 30.\n", 0)
    assert progress()["loss_points"] == 3
    assert not (tmp_path / "unused").exists()
    refused = subprocess.run(command, env=env | {"GPUDECK_TOKEN": "wrong"}, text=True, capture_output=True, timeout=60)
    assert (refused.returncode, "token" in refused.stderr) == (1, True)
