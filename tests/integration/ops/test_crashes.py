"""A process that keeps dying is reported with its last error: by `up`, and by `doctor` with or without `up`."""

import json
import os
import signal
import subprocess
from contextlib import closing

import pytest

from dashboard.runtime import processes
from tests.support.services import Redis
from tests.support.tools import wait_for

pytestmark = pytest.mark.embedded  # the database plays no part


def without(module, deck):
    """The deck's variables, as if the module were not installed."""
    (folder := deck.folder / f"without-{module}").mkdir()
    (folder / f"{module}.py").write_text(f'raise ModuleNotFoundError("No module named {module!r}")')
    return deck.env | {"PYTHONPATH": str(folder)}


def doctor(deck):
    checks = json.loads(deck.run("doctor", "--json", check=False).stdout)
    return {check["subject"]: f"{check['level']}: {check['text']}" for check in checks}


def test_under_up(deck):
    with closing(Redis()) as redis:
        deck.env = without("packaging", deck) | {"REDIS_URL": redis.url}
        deck.start()
        wait_for(lambda: "The poll worker keeps dying" in deck.output, "the report")
        wait_for(lambda: "The action worker keeps dying" in deck.output and deck.answers(), "the web server")
        found = doctor(deck)
        assert deck.stop() == 0
    error = "Its last error: ModuleNotFoundError: No module named 'packaging'"
    assert all(line.endswith(error) for line in deck.output.splitlines() if "worker keeps dying" in line)
    assert "is running" not in deck.output
    for subject in ("worker for polls", "worker for actions"):
        assert found[subject].startswith("error: It keeps dying") and found[subject].endswith(error)
    assert found["broker"] == "error: Redis cannot be used: No module named 'packaging'."


def test_under_a_service_manager(deck):
    """Each unit has a fault of its own, and doctor's environment has none."""
    units = {
        "beat": deck.env | {"GPUDECK_TIME_ZONE": "Berlin"},
        "worker --queue polls": deck.env,  # its broker's folder is a file
        f"web --port {deck.port}": without("ninja", deck),
    }
    (deck.folder / "home/broker").touch()
    for command, env in units.items():
        line = [deck.executable, *command.split()]
        for _ in range(processes.DEATHS if command == "beat" else 1):
            assert subprocess.run(line, env=env, cwd=deck.folder, capture_output=True, timeout=120).returncode == 1
    found = doctor(deck)
    assert found["beat"].startswith("error: It keeps dying: 3 times in the last 10 min. Its last error: GPUDECK_TIME")
    errors = {run.process: run.error for run in processes.runs(deck.folder / "home")}
    assert errors["polls"].startswith("NotADirectoryError")
    assert errors["web"] == "ModuleNotFoundError: No module named 'ninja'"


def test_being_stopped_is_no_death_and_being_killed_is(deck):
    home = deck.up().folder / "home"
    [beat] = (run for run in processes.runs(home) if run.process == "beat")
    os.kill(int(beat.pid), signal.SIGKILL)
    wait_for(lambda: "Beat ended (killed by signal 9" in deck.output, "the report")
    assert deck.stop() == 0
    assert [(run.process, run.error[:18]) for run in processes.runs(home)] == [("beat", "killed by signal 9")]


def test_up_records_why_it_could_not_prepare_the_database(deck):
    (deck.folder / "home/gpudeck.sqlite3").write_bytes(b"noise" * 1000)
    failed = deck.run("up", "--port", str(deck.port), check=False)
    [run] = processes.runs(deck.folder / "home")
    assert (failed.returncode, failed.stdout, run.process, run.running) == (1, "", "up", False)
    assert failed.stderr == f"gpudeck: {run.error}\n" and "cannot use the database in GPUDECK_HOME" in run.error
