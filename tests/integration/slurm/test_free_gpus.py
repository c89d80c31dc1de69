"""Free GPUs on real clusters. Bob has two of the four GPUs of gpu03 there, and alice is in the account vision."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.utils import timezone

from tests.support.tools import wait_for


@pytest.fixture
def free_to(each_lab, add_provider, poll, api_of):
    """The free GPUs of gpu03 for alice and for bob, which slurmrestd and the commands must agree on."""
    for route in ("rest", "commands"):
        add_provider(getattr(each_lab, route) | {"same_usernames": True}, route)
    poll("quotas")
    people = [api_of("researcher", name) for name in ("alice", "bob")]

    def ask():
        poll("nodes")
        by_rest, by_commands = (
            [api.items(f"nodes?provider={route}&q=gpu03")[0]["gpus_free"] for api in people]
            for route in ("rest", "commands")
        )
        assert by_rest == by_commands
        return by_rest

    return ask


@contextmanager
def reserved(lab, *options):
    def flagged():
        return "RESERVED" in lab.run("scontrol", "show", "node", "gpu03")

    usual = ["ReservationName=course", "StartTime=now", "Duration=60", "Nodes=gpu03", "Flags=ignore_jobs"]
    lab.run("scontrol", "create", "reservation", *usual, *options)
    try:
        wait_for(flagged, "the reservation to begin")
        yield
    finally:
        lab.run("scontrol", "delete", "ReservationName=course")
        wait_for(lambda: not flagged(), "the node to return")


def test_a_node_taken_by_one_user(each_lab, free_to):
    assert free_to() == [2, 2]
    each_lab.submit("--exclusive=user", "-w", "gpu03", user="bob")
    assert free_to() == [0, 2]


def test_a_reservation_of_the_node_for_an_account(each_lab, free_to):
    with reserved(each_lab, "Accounts=vision"):
        assert free_to() == [2, 0]


def test_a_reservation_of_two_cores(each_lab, free_to):
    with reserved(each_lab, "Users=carol", "CoreCnt=2"):
        assert free_to() == [2, 2]


def test_reservation_times_over_ssh_and_a_prefix_that_drops_the_time_format(lab, ssh, settings, add_provider, poll):
    settings.TIME_ZONE = "Etc/GMT-13"  # not the login host's
    provider = add_provider(ssh | {"command_prefix": ["env", "-u", "SLURM_TIME_FORMAT", *lab.prefix]})
    with reserved(lab, "Users=carol"):
        poll("nodes")
    assert abs(provider.reservations.get().starts_at - timezone.now()) < timedelta(minutes=30)
