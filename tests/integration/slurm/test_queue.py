"""From a job that waits behind maintenance to its start, as its owner gets there, on each release of Slurm."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from tests.integration.slurm.test_site import Site
from tests.support.deck import Deck
from tests.support.tools import wait_for

pytestmark = pytest.mark.scaled

NODES = ["gpu01", "gpu02", "gpu03"]
GPUS = 2  # as many as the lab leaves free


def test_a_pressed_suggestion_starts_a_job_that_maintenance_held(each_lab, installed_gpudeck, migrated, tmp_path):
    lab, start = each_lab, datetime.now(UTC) + timedelta(hours=6)
    window = {"starts_at": start.isoformat(), "ends_at": (start + timedelta(hours=4)).isoformat()}
    with closing(Deck(tmp_path, installed_gpudeck, like=migrated)) as deck:
        deck.apply(hpc=lab.both | {"interval": 1, "same_usernames": True})
        deck.add_user("alice", "researcher")
        deck.add_user("op", "operator")
        with deck.up().api("alice") as alice, deck.api("op") as op:
            owner = Site(alice, "hpc")
            owner.find("nodes", name="gpu03")
            planned = op.post("reservations", json={"name": "firmware", "nodes": NODES, "maintenance": True} | window)
            assert planned.status_code == 202, planned.text
            try:
                owner.find("reservations", name="firmware")
                job_id = lab.submit(f"--gres=gpu:{GPUS}", "-t", "12:00:00", until="PENDING")
                job = owner.find("jobs", native_id=job_id, state="queued")

                def explained():
                    detail = alice.get(f"jobs/{job['id']}").json()
                    return detail if detail["blocker"]["kind"] == "reservation" else None

                detail = wait_for(explained, "the blocker")
                assert detail["blocker"]["name"] == "firmware"
                places = alice.get("free", params={"gpus": GPUS, "minutes": 720}).json()["items"]
                assert places and not any(place["fits_now"] for place in places)

                suggestion = detail["suggestions"][0]
                assert suggestion["text"] == "Shorten to 5 h 50 min and it can start now."
                owner.act("jobs", job, suggestion["verb"], **suggestion["body"])
                owner.find("jobs", native_id=job_id, state="running", time_limit_minutes=350)
            finally:
                lab.run("scontrol", "delete", "ReservationName=firmware")
        assert deck.stop() == 0 and "Traceback" not in deck.output
