"""`gpudeck up` with its real processes."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest
from kombu import Connection

from dashboard.runtime.processes import runs
from tests.support.fake_slurm import FakeSlurm, job
from tests.support.ports import free_port
from tests.support.tools import alive, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def states(api):
    return {item["native_id"]: item["state"] for item in api.get("jobs").json()["items"]}


def stop_job(api, native_id):
    [found] = api.get(f"jobs?q=train-{native_id}").json()["items"]
    action = api.post(f"jobs/{found['id']}/stop").json()
    wait_for(lambda: api.get(f"actions/{action['id']}").json()["state"] == "confirmed", "the stop")


@pytest.mark.both_databases
def test_children_are_restarted_and_ctrl_c_leaves_nothing(deck, slurm):
    deck.add_user("op", "operator")
    api = deck.up().api("op")
    assert "already in use" in deck.run("up", "--port", str(deck.port), check=False).stderr
    assert "another 'gpudeck up'" in deck.run("up", "--port", str(free_port()), check=False).stderr
    assert "DEBUG" not in httpx.get(f"{deck.url}/no-such-page").text

    first = deck.family()
    for pid in Path(f"/proc/{deck.process.pid}/task/{deck.process.pid}/children").read_text().split():
        os.kill(int(pid), signal.SIGKILL)
    wait_for(lambda: not any(map(alive, first)) and deck.answers(), "new children")
    deck.apply(hpc=slurm.settings(interval=1), stuck={"command_prefix": ["sh", "-c", "sleep 300", "sh"]})
    wait_for(lambda: states(api) == {"1": "running"}, "a provider added while running")
    stop_job(api, 1)

    wait_for(lambda: "sleep 300 " in deck.family().values(), "the hanging command")
    everyone = deck.family()
    assert deck.stop() == 0
    assert [command for pid, command in everyone.items() if alive(pid)] == []
    assert "Traceback" not in deck.output


@pytest.mark.both_databases
def test_with_postgresql_only_the_poll_worker_gives_way_on_busy_cores(deck):
    family, usual = deck.up().family(), os.getpriority(os.PRIO_PROCESS, 0)
    lowered = [command for pid, command in family.items() if os.getpriority(os.PRIO_PROCESS, pid) > usual]
    assert ["--queue polls" in command for command in lowered] == [True] * bool(deck.server)
    assert set(map(os.getsid, family)) == {os.getsid(deck.process.pid)}  # priorities count only within a session


def test_children_end_when_the_supervisor_is_killed(deck):
    everyone = deck.up().family()
    deck.process.kill()
    deck.process.wait()
    wait_for(lambda: not any(map(alive, everyone)), "the children to end")


@pytest.mark.both_databases
def test_hanging_providers_delay_neither_another_provider_nor_a_stop(deck, slurm):
    with closing(FakeSlurm()) as hanging:
        hanging.overrides[".*"] = hanging.hang
        deck.apply(**{f"stuck{n}": hanging.settings() for n in range(12)}, hpc=slurm.settings(interval=1))
        deck.add_user("op", "operator")
        api = deck.up().api("op")
        wait_for(lambda: len(hanging.requests) == 36, "their feeds to hang")  # quotas wait for the jobs
        slurm.jobs.append(job(2))
        wait_for(lambda: "2" in states(api), "the sound provider's new job")
        stop_job(api, 2)
        assert [item["error"] for item in api.get("providers").json()["items"]] == [None] * 13  # all still hanging


@pytest.mark.embedded
def test_the_file_broker_delivers_each_message_once(tmp_path):
    from dashboard.runtime.broker import Transport

    options = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(tmp_path))
    received = []

    def exchange(role):
        with Connection(transport=Transport, transport_options=options) as broker, broker.SimpleQueue("q") as queue:
            for number in range(600) if role == "writer" else ():
                queue.put(number)
            while role == "reader" and not (writer.done() and queue.qsize() == 0):
                if message := queue.queue.get(no_ack=True):
                    received.append(message.payload)

    with ThreadPoolExecutor(3) as pool:
        writer = pool.submit(exchange, "writer")
        list(pool.map(exchange, ["reader", "reader"]))
    assert sorted(received) == list(range(600))


def test_a_start_with_other_settings_is_in_the_audit_log(deck):
    deck.add_user("ada", "admin")
    api = deck.up().api("ada")
    assert deck.stop() == 0
    deck.env["GPUDECK_PRIVATE_JOBS"] = "true"
    deck.up()
    latest, _ = api.get("audit?target_type=installation").json()["items"]
    assert (latest["source"], latest["changes"]) == ("cli", [{"field": "privacy", "before": "off", "after": "on"}])


@contextmanager
def stuck_in_migration(deck):
    def waiting():
        """Those in a system call on descriptor 0, for one byte. Unlike `wchan`, this names no kernel function."""
        calls = (Path(f"/proc/{pid}/syscall").read_text().split() for pid in deck.family())
        return [call for call in calls if call[1:4:2] == ["0x0", "0x1"]]

    with (deck.folder / "home/migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        deck.start()
        wait_for(lambda: len(waiting()) == 4, "the web server, beat and both workers to load")
        yield
        assert not (deck.folder / "home/gpudeck.sqlite3").exists()


@pytest.mark.embedded
def test_the_children_load_meanwhile_but_wait_for_the_migration(empty_deck):
    with stuck_in_migration(empty_deck):
        assert empty_deck.output == ""
    wait_for(lambda: "is running at" in empty_deck.output, "gpudeck up")
    assert empty_deck.stop() == 0 and "Traceback" not in empty_deck.output


@pytest.mark.embedded
def test_being_stopped_during_the_migration_is_no_death(empty_deck):
    with stuck_in_migration(empty_deck):
        everyone = empty_deck.family()
        empty_deck.process.terminate()
        assert empty_deck.process.wait(30) == 0
        wait_for(lambda: not any(map(alive, everyone)), "the children to end")
    assert (empty_deck.output, runs(empty_deck.folder / "home")) == ("", [])


@pytest.mark.embedded
@pytest.mark.parametrize("child", ["beat", "worker"])
def test_a_child_leaves_the_database_alone_if_up_dies_during_the_migration(empty_deck, child):
    gate, release = socket.socketpair()
    release.close()
    with gate:
        command = [empty_deck.executable, child, "--supervised"]
        subprocess.run(command, stdin=gate.fileno(), env=empty_deck.env, timeout=45, check=True)
    assert not (empty_deck.folder / "home/gpudeck.sqlite3").exists()
