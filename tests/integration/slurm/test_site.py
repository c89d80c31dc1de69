"""As a site runs it: installed from a wheel, on PostgreSQL and Redis, against a real Slurm 24.11 and 26.05."""

from contextlib import closing

import pytest

from tests.support.deck import Deck
from tests.support.lab import MOVING_SUITE
from tests.support.tools import wait_for

pytestmark = pytest.mark.scaled


class Site:
    """What a person does through the API, at one provider."""

    def __init__(self, api, provider):
        self.api, self.provider = api, provider

    def find(self, route, **wanted):
        def found():
            items = self.api.get(route, params={"provider": self.provider, "limit": 1000}).json()["items"]
            return next((item for item in items if wanted.items() <= item.items()), None)

        return wait_for(found, f"{route} to show {wanted}")

    def act(self, route, target, verb, **body):
        reply = self.api.post(f"{route}/{target['id']}/{verb}", json=body)
        assert reply.status_code == 202, reply.text
        address = f"actions/{reply.json()['id']}"
        wait_for(lambda: self.api.get(address).json()["state"] not in ("requested", "sent"), f"the {verb}")
        action = self.api.get(address).json()
        assert action["state"] == "confirmed", action["message"]


def stop_extend_rerun_and_drain(lab, owner, operator):
    job_id = lab.submit("--gres=gpu:1", "-t", "30")
    owner.act("jobs", owner.find("jobs", native_id=job_id, state="running"), "extend", minutes=15)
    assert lab.show(job_id)["TimeLimit"] == "00:45:00"

    owner.act("jobs", owner.find("jobs", native_id=job_id, state="running"), "rerun")
    lab.wait(job_id, "PENDING")
    assert lab.show(job_id)["Restarts"] == "1"
    lab.start_now(job_id)

    owner.act("jobs", owner.find("jobs", native_id=job_id, state="running", restarts=1), "stop")
    lab.wait(job_id, "CANCELLED")
    owner.find("jobs", native_id=job_id, state="stopped")

    operator.act("nodes", operator.find("nodes", name="gpu03", state="mixed"), "drain", reason="A fan")
    assert lab.run("sinfo", "-h", "-n", "gpu03", "-o", "%T|%E") == "draining|A fan\n"
    operator.act("nodes", operator.find("nodes", name="gpu03", state="draining", gpus_free=0), "resume")
    wait_for(lambda: lab.run("sinfo", "-h", "-n", "gpu03", "-o", "%T").startswith("mixed\n"), "the node to answer")


@pytest.mark.parametrize("each_lab", ["trixie", MOVING_SUITE], indirect=True)
def test_by_slurmrestd_and_by_the_commands(each_lab, installed_gpudeck, migrated, tmp_path):
    # Before 26.05 slurmrestd has no route for a requeue, so there the commands stand beside it.
    routes = {"rest": each_lab.rest if each_lab.release == "26.05" else each_lab.both, "commands": each_lab.commands}
    with closing(Deck(tmp_path, installed_gpudeck, like=migrated)) as deck:
        deck.apply(**{name: route | {"interval": 1, "same_usernames": True} for name, route in routes.items()})
        deck.add_user("alice", "researcher")
        deck.add_user("op", "operator")
        with deck.up().api("alice") as alice, deck.api("op") as op:
            for name in routes:
                stop_extend_rerun_and_drain(each_lab, Site(alice, name), Site(op, name))
            assert [item["error"] for item in op.get("providers").json()["items"]] == [None, None]
        deck.run("doctor")
        assert deck.stop() == 0 and "Traceback" not in deck.output
