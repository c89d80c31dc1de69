"""Nodes that Slurm switches off and on, and their exporters."""

import pytest

from dashboard.alerts.models import Alert
from tests.fleet.providers.slurm.records import reservation
from tests.support.fake_slurm import node
from tests.support.readings import card

FEEDS = ("nodes", "jobs", "metrics", "quotas")


def open_alerts():
    return sorted(Alert.objects.open().values_list("kind", flat=True))


@pytest.fixture
def silent_exporters(slurm, provider, measure):
    """They were read once. Their address refuses every poll."""
    slurm.jobs = []
    measure({"gpu01": [card(0)], "gpu02": [card(0)]})


def test_a_cluster_that_sleeps_raises_nothing(slurm, silent_exporters, wait, browse):
    slurm.nodes = [node("gpu01", "IDLE+NOT_RESPONDING+POWERING_UP"), node("gpu02", "DOWN+REBOOT_ISSUED")]
    wait(7, feeds=FEEDS)
    overview = browse("operator").get("/")
    assert (open_alerts(), overview.context["concerns"], overview.context["all_current"]) == ([], [], True)

    slurm.nodes = [node("gpu01"), node("gpu02", "DOWN")]
    wait(7, feeds=FEEDS)
    assert open_alerts() == ["node_down", "provider_stale"]


def test_rebooting_a_node_that_is_down_does_not_resolve_its_alert(slurm, provider, wait):
    slurm.nodes[1] = node("gpu02", "DOWN")
    wait(3)
    slurm.nodes[1] = node("gpu02", "DOWN+REBOOT_ISSUED")
    wait(7)
    assert "node_down" in open_alerts()


def test_a_watch_counts_the_reservation_of_its_owner(slurm, provider, wait, mail, api_of):
    slurm.reservations = [reservation(users="bob")]
    wait()
    for name in ("alice", "bob"):
        api_of("researcher", name).post("watches", {"model": "a100", "gpus": 4, "one_node": True})
    wait()
    assert (mail.subjects("alice"), mail.subjects("bob")) == ([], ["4 a100 GPUs are free on one node"])
