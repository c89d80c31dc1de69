"""The commands of ops, beside gpudeck's running processes."""

import json
import subprocess

import httpx
import pytest
from celery import Celery

from tests.support.tools import wait_for


@pytest.mark.both_databases
def test_restore_rotate_and_stop_while_it_runs(new_deck, slurm, tmp_path):
    source, deck = new_deck("source", embedded=True), new_deck("target")
    source.apply(hpc=slurm.settings(interval=2))
    source.add_user("ada", "admin")
    api = source.api("ada")
    source.run("backup", "--with-key", tmp_path / "backup")
    api.base_url = f"{deck.up().url}/api/v1/"
    wait_for(lambda: httpx.get(f"{deck.url}/readyz").status_code == 200, "readiness")

    deck.run("restore", tmp_path / "backup")  # what `up` writes in a new home does not count as data
    wait_for(lambda: api.get("jobs").json()["items"], "a poll with the restored credentials")
    assert "new key: 1" in deck.run("key", "rotate").stdout
    deck.env |= {"GPUDECK_URL": deck.url, "GPUDECK_TOKEN": api.headers["Authorization"].split()[1]}
    assert deck.run("stop", "1", "--yes").stdout.startswith("Confirmed")
    assert "jobs: 1" in deck.run("backup", tmp_path / "backup").stdout

    wait_for(lambda: httpx.get(f"{deck.url}/readyz").status_code == 200, "readiness after the restore")
    checks = {check["subject"]: check["level"] for check in json.loads(deck.run("doctor", "--json").stdout)}
    wanted = ("database", "broker", "beat", "worker for polls", "worker for actions", "clock", "key", "provider hpc")
    assert {checks[subject] for subject in wanted} == {"ok"}


@pytest.mark.both_databases
def test_a_worker_drops_a_message_for_a_task_that_has_since_moved(deck):
    folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(deck.folder / "home/broker"))
    with Celery(broker=deck.env["REDIS_URL"] or "filesystem://localhost", set_as_current=False) as release:
        if not deck.env["REDIS_URL"]:
            release.conf.update(broker_transport="dashboard.runtime.broker:Transport", broker_transport_options=folders)
        for task in ("dashboard.retention.prune", "the.next.message"):  # the first is its name in release 0.1.0
            release.send_task(task, queue="polls", expires=60, ignore_result=True)
        command = [deck.executable, "worker", "--queue", "polls"]
        with (
            (log := deck.folder / "log").open("w") as file,
            subprocess.Popen(command, env=deck.env, stderr=file) as worker,
        ):
            try:
                wait_for(lambda: "the.next.message" in log.read_text(), "the worker to go on")
            finally:
                worker.terminate()
        assert (worker.returncode, log.read_text().count("unregistered task of type 'dashboard.retention")) == (0, 1)
        with release.connection_for_read() as broker:
            left = iter(lambda: broker.default_channel.basic_get("polls", no_ack=True), None)
            assert "dashboard.retention.prune" not in [message.headers["task"] for message in left]
