"""The finder's sbatch line on real clusters. Two GPUs of gpu03 are free, and bob's account has used up its quota."""

import shlex
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.lab import become
from tests.support.tools import wait_for


@pytest.fixture
def ask(each_lab, add_provider, poll, api_of):
    add_provider(each_lab.both | {"same_usernames": True})
    people = {name: api_of("researcher", name) for name in ("alice", "bob")}

    def run(query, name="alice"):
        poll("nodes", "jobs", "quotas")
        return max(people[name].items(f"free?{query}"), key=lambda place: place["free"])

    return run


def options_of(place):
    command, *options, script = shlex.split(place["snippet"]["text"])
    assert (command, script) == ("sbatch", "job.sh")
    return options


def assert_waits(lab, place, user="alice"):
    job = lab.submit(*options_of(place), user=user, until=None)
    wait_for(lambda: lab.show(job)["Reason"] != "None", "the scheduler to look at it")
    assert lab.show(job)["JobState"] == "PENDING"
    return job


@contextmanager
def reserved(lab, *options):
    lab.run("scontrol", "create", "reservation", "ReservationName=window", "Nodes=gpu03", *options)
    try:
        yield
    finally:
        lab.cancel_submitted()
        lab.run("scontrol", "delete", "ReservationName=window")
        wait_for(lambda: "RESERVED" not in lab.run("scontrol", "show", "node", "gpu03"), "the node to return")


def test_before_maintenance_the_line_waits_or_starts_as_the_finder_says(each_lab, ask):
    with reserved(each_lab, "StartTime=now+6hours", "Duration=120", "Users=root", "Flags=maint,ignore_jobs"):
        long = ask("gpus=2&minutes=720")
        assert (long["answer"], long["for_minutes"], long["waiting_jobs"]) == ("waits", 350, 1)
        assert_waits(each_lab, long)
        over_quota = ask("gpus=1&minutes=60", "bob")
        assert over_quota["reason"] == "GPUs at once, for account nlp: 0 of 2 left."
        assert_waits(each_lab, over_quota, "bob")
        unstated = ask("gpus=2")
        assert (unstated["answer"], unstated["for_minutes"]) == ("free", 350)
        each_lab.submit(*options_of(unstated))


def test_the_line_for_my_reservation_starts(each_lab, ask):
    with reserved(each_lab, "StartTime=now", "Duration=60", "Accounts=vision", "Flags=ignore_jobs"):
        place = ask("gpus=2&one_node=true")
        assert (place["answer"], place["reservation"], place["for_minutes"]) == ("free", "window", 50)
        each_lab.submit(*options_of(place))


@pytest.mark.parametrize("allowed", ["nlp", "root"])
def test_a_partition_admits_whom_the_finder_says(each_lab, ask, allowed):
    """Only newer releases count the accounts below one that is named."""
    options = options_of(ask("gpus=1"))
    each_lab.run("scontrol", "update", "PartitionName=gpu", f"AllowAccounts={allowed}")
    try:
        trial = [*each_lab.prefix, *become("alice"), "sbatch", "--test-only", "-D", "/", *options, "--wrap=true"]
        assert ask("gpus=1")["fits_now"] == (subprocess.run(trial, capture_output=True).returncode == 0)
    finally:
        each_lab.run("scontrol", "update", "PartitionName=gpu", "AllowAccounts=ALL")
