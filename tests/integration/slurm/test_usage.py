"""Billed hours against a real Slurm's own accounting."""

import re
import time
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from django.core.cache import cache
from django.db import transaction

from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.utils.deadline import Deadline
from tests.support.tools import wait_for

USER = "viewer"  # has no other jobs, and no quota on its account


@pytest.fixture
def lab(each_lab):
    each_lab.run("scontrol", "update", "nodename=gpu02", "state=resume")  # the only other node with a free GPU
    yield each_lab
    each_lab.run("scontrol", "update", "nodename=gpu02", "state=drain", "reason=ECC errors on GPU 3")


def next_second():
    """Slurm dates everything in whole seconds, by a clock that a test cannot set."""
    now = int(time.time())
    wait_for(lambda: int(time.time()) > now, "the next second")


def sacct(lab, columns):
    command = ["sacct", "--allocations", "--duplicates", "-n", "-P", f"--user={USER}", "--starttime=now-3600"]
    return [line.split("|") for line in lab.run("env", "SLURM_TIME_FORMAT=%s", *command, "-o", columns).splitlines()]


def recorded(lab, **wanted):
    def found():
        states = Counter(state.split()[0] for (state,) in sacct(lab, "State"))
        return all(states[state] == number for state, number in wanted.items())

    wait_for(found, f"accounting to have {wanted}")


def gpu_seconds(lab):
    """By job. Before 26.05, sacct can count the part after a resize from the start of the whole run."""
    found = Counter()
    for job_id, submit, start, elapsed, tres in sacct(lab, "JobIDRaw,Submit,Start,ElapsedRaw,AllocTRES"):
        if gpus := re.search(r"gres/gpu=(\d+)", tres):
            found[job_id] += int(gpus[1]) * (int(elapsed) - max(0, int(submit) - int(start)))
    return found


def scenario(lab):
    """A requeue, a resize, suspensions, an array and a heterogeneous job on four GPUs. Yields after each change."""

    def submit(*options, **more):
        return lab.submit("-t", "10", *options, user=USER, until=None, **more)

    def control(*words):
        lab.run("scontrol", *words)

    resized = submit("-N", "2", "--gpus-per-node=1")
    lab.wait(resized, "RUNNING")  # or the others may fill one node while the second is not back yet
    requeued, paused = submit("--gres=gpu:1", "--requeue"), submit("--gres=gpu:1")
    recorded(lab, RUNNING=3)  # requeued sooner, accounting loses the start
    next_second()
    control("suspend", f"{resized},{paused}")
    yield
    next_second()
    control("resume", f"{resized},{paused}")
    control("requeue", requeued)
    yield
    next_second()
    control("update", f"JobId={resized}", "NumNodes=1")
    submit("--gres=gpu:1", "--array=0-1", script="#!/bin/sh\nsleep 1\n")
    lab.wait(requeued, "PENDING")
    control("update", f"JobId={requeued}", "StartTime=now+3")  # sooner, slurmd rejects the launch
    yield
    next_second()
    control("suspend", f"{resized},{paused}")
    yield
    next_second()
    control("resume", resized)
    lab.run("scancel", paused)  # while it is suspended
    yield
    next_second()
    lab.run("scancel", resized)
    mixed = submit("--gres=gpu:1", ":", "-t", "10", "--gres=gpu:1")
    lab.wait(mixed, "RUNNING")
    lab.wait(requeued, "RUNNING")
    yield
    recorded(lab, RUNNING=3, COMPLETED=2)
    next_second()
    lab.cancel_submitted()
    recorded(lab, RUNNING=0, CANCELLED=5, REQUEUED=1, RESIZING=1)
    yield


@contextmanager
def undone():
    """Puts the database back afterwards, so that one scenario can be seen in several ways."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)
    cache.clear()


def usage_path():
    today = datetime.now(UTC).date()
    return f"usage?from={today - timedelta(days=1)}&to={today + timedelta(days=1)}&by=owner"


def billed_in(lines):
    return sum(3600 * (line["gpu_hours"] - line["suspended_gpu_hours"]) for line in lines if line["key"] == USER)


def test_billed_hours_equal_sacct_to_the_second(lab, add_provider, poll, api, deck):
    def billed_seconds():
        poll("jobs")
        poll("history")
        return billed_in(api.items(usage_path()))

    def billed_by_deck():
        return billed_in(client.get(usage_path()).json()["items"])

    deck.apply(hpc=lab.rest | {"interval": 1})
    deck.add_user("root", "admin")
    client = deck.api("root")
    deck.up()
    steps, billed = scenario(lab), {}
    with undone():
        add_provider(lab.rest)
        for number, _ in enumerate(steps):
            if number == 0:
                poll("nodes")
                wait_for(billed_by_deck, "the installation to bill the running jobs")
            elif number == 2:
                deck.kill()
            billed["watched live"] = billed_seconds()
    add_provider(lab.rest)
    billed["imported afterwards"] = billed_seconds()
    deck.run("poll")
    deck.up()
    billed["killed in between"] = billed_by_deck()
    client.close()

    wanted = gpu_seconds(lab)
    assert len(wanted) == 7 and all(wanted.values())
    for settings in (lab.rest, lab.commands):
        reported = Counter()
        for run in SlurmAdapter(settings, {}, Deadline(60)).fetch("history").jobs:
            if run.owner == USER and run.accounted:
                seconds = (run.ended_at - run.started_at).total_seconds() - run.suspended_seconds
                reported[run.native_id] += run.gpus * seconds
        assert reported == wanted
    assert billed == pytest.approx(dict.fromkeys(billed, wanted.total()), abs=0.01)
