"""A process that keeps dying is reported with its last error: by `up`, and by `doctor` with or without `up`."""

import json
import os
import signal
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from dashboard.ops.doctor import run_checks
from dashboard.runtime import processes, supervisor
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
        wait_for(lambda: "The poll worker keeps dying" in deck.output, "it to be said")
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
    wait_for(lambda: "Beat ended (killed by signal 9" in deck.output, "it to be said")
    assert deck.stop() == 0
    assert [(run.process, run.error[:18]) for run in processes.runs(home)] == [("beat", "killed by signal 9")]


@pytest.fixture
def die(db, home):
    def run(error=None, seconds_ago=0):
        with processes.locked_record(home, "beat") as record:
            if error:
                record.failed(error)
        os.utime(record.path, (time.time() - seconds_ago,) * 2)

    return run


def beat_checks():
    return [f"{check.level}: {check.text}" for check in run_checks() if check.subject == "beat"]


def test_what_doctor_makes_of_deaths(die, home):
    die("long ago", seconds_ago=700)
    assert beat_checks() == [
        "error: Never heard from. Nothing is polled. It died on this host. Its last error: long ago"
    ]
    die("cannot use\nredis://:planted@host/0", seconds_ago=30)
    die("cannot use\nredis://:planted@host/0", seconds_ago=20)
    assert len(processes.runs(home)) == 2
    assert beat_checks()[0].endswith("It died on this host. Its last error: cannot use redis://:[hidden]@host/0")
    die(seconds_ago=10)
    killed = "3 times in the last 10 min. It left no error, as when it is killed for lack of memory."
    assert beat_checks() == [f"error: It keeps dying: {killed}"]
    with processes.locked_record(home, "beat") as record:
        assert beat_checks() == [f"error: It keeps dying: {killed}"]
        record.ready()
        assert beat_checks()[0] == f"warning: It runs now, but has died {killed}"


def test_a_process_runs_even_if_its_record_cannot_be_written(tmp_path, caplog):
    (tmp_path / processes.FOLDER).touch()
    with processes.locked_record(tmp_path, "beat") as record:
        record.ready()
    assert "Cannot write" in caplog.text


def test_a_child_that_kept_dying_is_ready_only_once_it_has_stayed_up(tmp_path, monkeypatch, caplog):
    now, statuses = [100], iter([1, 1, 1, None])
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: now[0]))
    child = supervisor.Child("The simulator", [], tmp_path)
    child._start = lambda: SimpleNamespace(pid=None, poll=lambda status=next(statuses): status)  # noqa: B008
    child.signal_group = lambda number: None
    for _ in range(8):
        now[0] += 5
        child.keep_running()
    assert not child.ready and caplog.messages[-1].endswith("Its last error: exit status 1")
    now[0] += supervisor.MAX_RESTART_DELAY
    child.keep_running()
    assert child.ready and caplog.messages[-1] == "The simulator is running again"
