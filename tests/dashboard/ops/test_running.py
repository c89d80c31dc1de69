"""Everything here, against a real `gpudeck up`."""

import json

import httpx

from tests.support.tools import wait_for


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
