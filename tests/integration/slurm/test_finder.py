"""The finder's sbatch line on real clusters. Two GPUs of gpu03 are free, and bob's account has used up its quota."""

import shlex
from contextlib import contextmanager

import pytest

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


def starts(lab, options, user="alice"):
    """`sbatch --test-only` will not do: it passes jobs that then wait for ever."""
    try:
        job = lab.submit(*options, user=user, until=None)
    except AssertionError as refusal:
        assert "Batch job submission failed" in str(refusal)
        return False

    def is_decided():
        now = lab.show(job)
        return now["JobState"] != "PENDING" or now["Reason"] != "None"

    wait_for(is_decided, "the scheduler to look at it")
    return lab.show(job)["JobState"] == "RUNNING"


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
        assert not starts(each_lab, options_of(long))
        over_quota = ask("gpus=1&minutes=60", "bob")
        assert over_quota["reason"] == "GPUs at once, for account nlp: 0 of 2 left."
        assert not starts(each_lab, options_of(over_quota), "bob")
        for place in (ask("gpus=2&minutes=300"), ask("gpus=2")):  # while the long job still waits
            assert (place["answer"], place["for_minutes"], place["doubts"]) == ("free", 350, [])
            job = each_lab.submit(*options_of(place))
            each_lab.run("scancel", job)
            each_lab.wait(job, "CANCELLED")


def test_the_line_for_my_reservation_starts(each_lab, ask):
    with reserved(each_lab, "StartTime=now", "Duration=60", "Accounts=vision", "Flags=ignore_jobs"):
        place = ask("gpus=2&one_node=true")
        assert (place["answer"], place["reservation"], place["for_minutes"]) == ("free", "window", 50)
        each_lab.submit(*options_of(place))


@pytest.mark.parametrize("allowed", ["nlp", "root"])
def test_a_partition_admits_whom_the_finder_says(each_lab, ask, allowed):
    """Only newer releases count the accounts below one that is named."""
    usual = ask("gpus=1")
    each_lab.run("scontrol", "update", "PartitionName=gpu", f"AllowAccounts={allowed}")
    try:
        place = ask("gpus=1")
        assert place["answer"] in ("free", "refused") and starts(each_lab, options_of(usual)) == place["fits_now"]
    finally:
        each_lab.cancel_submitted()
        each_lab.run("scontrol", "update", "PartitionName=gpu", "AllowAccounts=ALL")


def test_the_longest_limit_starts_and_a_minute_more_does_not(each_lab, ask):
    line = options_of(ask("gpus=1"))
    each_lab.run("sacctmgr", "-i", "modify", "user", "alice", "set", "MaxWall=90")
    try:
        wait_for(lambda: "MaxWallPJ=90" in each_lab.run("scontrol", "show", "assoc_mgr", "users=alice"), "the limit")
        place = ask("gpus=1&minutes=91")
        assert (place["answer"], place["for_minutes"]) == ("refused", 90)
        assert not starts(each_lab, [*line, "--time=91"])
        assert starts(each_lab, options_of(ask("gpus=1&minutes=90")))
    finally:
        each_lab.cancel_submitted()
        each_lab.run("sacctmgr", "-i", "modify", "user", "alice", "set", "MaxWall=-1")


def test_only_a_job_that_ends_in_time_goes_before_one_in_line(each_lab, ask):
    def is_planned(job):
        return each_lab.show(job)["StartTime"] != "Unknown"

    rival = each_lab.submit("--gres=gpu:4", "--nodelist=gpu03", "--time=60", user="dashboard", until=None)
    wait_for(lambda: is_planned(rival), "backfill to plan the job in line")
    long = ask("gpus=2&minutes=600")
    assert long["answer"] == "may_wait"
    behind = each_lab.submit(*options_of(long), until=None)
    wait_for(lambda: is_planned(behind), "backfill to plan the long job")
    assert each_lab.show(behind)["JobState"] == "PENDING"
    short = ask(f"gpus=2&minutes={long['for_minutes']}")
    assert short["answer"] == "free"
    each_lab.submit(*options_of(short))
