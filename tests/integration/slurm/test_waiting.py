"""What holds a waiting job, and holding and shortening it, on each real Slurm."""

import time

import pytest

from fleet.providers.reports import Dependency
from jobs.models import Job
from jobs.queue.snapshot import take_snapshot
from tests.support.lab import become
from tests.support.tools import wait_for

ROUTES = pytest.mark.parametrize("route", ["rest", "commands"])
LATER = "--begin=now+1hour"


@pytest.fixture
def lab(each_lab):
    return each_lab


@pytest.fixture
def connect(route, lab, add_provider, poll):
    def run(**settings):
        provider = add_provider(getattr(lab, route) | {"same_usernames": True, **settings})
        poll("jobs")
        return provider

    return run


@pytest.fixture
def alice(api_of):
    return api_of("researcher", "alice")


def waiting(lab, *options, reason=""):
    job_id = lab.submit("--mem=10", *options, until="PENDING")
    wait_for(lambda: lab.show(job_id)["Reason"].startswith(reason), f"the reason {reason}")
    return job_id


def listed(lab, job_id, field):
    return dict(line.split() for line in lab.run("squeue", "-hr", "-j", job_id, f"-o%i {field}").splitlines())


@ROUTES
def test_what_jobs_ask_for_and_wait_on(lab, connect):
    cancelled = waiting(lab, "-H")
    lab.run("scancel", cancelled)
    ids = [
        waiting(lab, "-H", "-N1-2", "--exclusive", "--gpus-per-node=a100:2", "-c2", "-xgpu03"),
        waiting(lab, f"-dafterok:{cancelled},after:7+5", "-wgpu[01-02]", "--contiguous", reason="DependencyNever"),
        waiting(lab, f"-dafterok:{cancelled}?afterany:3", LATER),
        waiting(lab, "-t3-0", reason="PartitionTimeLimit"),
        waiting(lab, "-wgpu02", "--gres=gpu:1", reason="ReqNodeNotAvail"),
    ]
    provider = connect()
    waits = {job.label: job.wait for job in take_snapshot(provider).queued}
    held, failed, either, too_long, _ = (waits[job_id] for job_id in ids)
    assert [(waits[job_id].cause, waits[job_id].never) for job_id in (*ids, "6")] == [
        *(("held", False), ("dependency", True), ("dependency", False)),
        *(("request", True), ("nodes", False), ("quota", False)),
    ]
    assert (held.held_by, held.min_nodes, held.max_nodes, held.gpus_per_node) == ("owner", 1, 2, 2)
    assert (held.cpus, held.mem_mib, held.excluded_nodes, held.constrained) == (2, 10, ("gpu03",), False)
    assert held.whole_nodes == (lab.release != "26.05")  # which does not say
    assert failed.dependencies == (Dependency(cancelled, "succeeds", failed=True), Dependency("7", "starts"))
    assert (failed.required_nodes, failed.constrained) == (("gpu01", "gpu02"), True)
    assert either.any_dependency and 3500 < either.not_before.timestamp() - time.time() <= 3600
    assert held.priority is None and waits["6"].priority > too_long.priority


@ROUTES
def test_a_hold_is_the_askers_own(route, lab, connect, poll, api, alice, finish):
    job_id = waiting(lab, LATER, "-t77")
    connect()
    action = finish(alice.ask(job_id, "hold"))
    if (route, lab.release) == ("rest", "22.05"):
        assert action.state == "failed" and "Use scontrol hold" in action.message and action.sent_at is None
        lab.run(*become("alice"), "scontrol", "hold", job_id)
        poll("jobs")
    else:
        assert action.state == "confirmed"
    assert lab.show(job_id)["Reason"] == "JobHeldUser"
    assert finish(alice.ask(job_id, "unhold")).state == "confirmed"
    assert lab.show(job_id)["Priority"] != "0"

    lab.run(*become("alice"), "scontrol", "hold", job_id)
    poll("jobs")
    lab.run("scontrol", "hold", job_id)  # an operator takes it over after the last poll
    assert finish(alice.ask(job_id, "unhold")).state == "failed"
    assert finish(alice.ask(job_id, "shorten", {"minutes": 7})).state == "confirmed"
    assert (lab.show(job_id)["Reason"], lab.show(job_id)["TimeLimit"]) == ("JobHeldAdmin", "01:10:00")

    lab.run("scontrol", "uhold", job_id)
    poll("jobs")
    assert finish(api.ask(job_id, "hold")).state == "confirmed"
    assert lab.show(job_id)["Reason"] == "JobHeldAdmin"
    assert finish(api.ask(job_id, "unhold")).state == "confirmed"
    assert lab.show(job_id)["TimeLimit"] == "01:10:00" and Job.objects.get(native_id=job_id).wait.not_before


@ROUTES
def test_shortening_lets_no_job_past_its_partitions_limit(lab, connect, alice, finish):
    job_id = waiting(lab, "-t3-0", reason="PartitionTimeLimit")
    connect()
    action = finish(alice.ask(job_id, "shorten", {"minutes": 1}))
    assert action.state == "failed" and "partition gpu" in action.message
    assert finish(alice.ask(job_id, "shorten", {"minutes": 1440})).state == "confirmed"
    lab.wait(job_id, "RUNNING")


@ROUTES
def test_a_running_or_suspended_job_keeps_a_minute_and_its_minimum(lab, connect, poll, api, finish):
    job_id, least = lab.submit("-t30", "--mem=10"), waiting(lab, "-t30", "--time-min=20", LATER)
    connect()
    assert "--time-min" in finish(api.ask(least, "shorten", {"minutes": 11})).message
    assert finish(api.ask(job_id, "shorten", {"minutes": 10})).state == "confirmed"
    lab.run("scontrol", "suspend", job_id)
    poll("jobs")
    assert finish(api.ask(job_id, "shorten", {"minutes": 18})).state == "confirmed"
    lab.run("scontrol", "resume", job_id)
    poll("jobs")
    assert 60 < Job.objects.get(native_id=job_id).deadline.timestamp() - time.time() <= 120
    assert (lab.show(job_id)["JobState"], lab.show(job_id)["TimeLimit"]) == ("RUNNING", "00:02:00")


@ROUTES
def test_an_arrays_waiting_tasks_are_changed_without_its_running_ones(route, lab, connect, poll, api, finish):
    array = waiting(lab, "--array=0-3%1", "-t30", "-H")
    connect()
    assert finish(api.ask(array, "shorten", {"minutes": 5})).state == "confirmed"
    assert finish(api.ask(array, "unhold")).state == "confirmed"
    wait_for(lambda: lab.tasks(array)["0"] == "RUNNING", "the first task")
    poll("jobs")
    states = [finish(api.ask(array, "hold")).state, finish(api.ask(array, "shorten", {"minutes": 5})).state]
    limits, reasons = listed(lab, array, "%l"), listed(lab, array, "%r")
    assert (limits[f"{array}_0"], reasons[f"{array}_0"]) == ("25:00", "None")
    if route == "rest" and lab.release != "22.05":
        assert (states, limits[f"{array}_3"]) == (["failed", "failed"], "25:00")
    else:
        assert (states, limits[f"{array}_3"], reasons[f"{array}_3"]) == (["confirmed"] * 2, "20:00", "JobHeldAdmin")


@ROUTES
def test_one_part_of_a_heterogeneous_job_is_changed_alone(lab, connect, api, finish):
    script = f"#!/bin/sh\n#SBATCH -t30 --mem=10 {LATER}\n#SBATCH hetjob\n#SBATCH -t40 --mem=10\nsleep 900\n"
    leader = lab.submit(script=script, until="PENDING")
    connect()
    for part in (leader, str(int(leader) + 1)):
        assert finish(api.ask(part, "shorten", {"minutes": 5})).state == "confirmed"
        assert finish(api.ask(part, "hold")).state == "confirmed"
        assert list(listed(lab, leader, "%r").values()).count("JobHeldAdmin") == 1
        assert finish(api.ask(part, "unhold")).state == "confirmed"
    assert listed(lab, leader, "%l") == {f"{leader}+0": "25:00", f"{leader}+1": "35:00"}


@ROUTES
@pytest.mark.parametrize("holder", ["account vision", "qos normal"])
def test_an_owner_cannot_free_a_job_from_a_quota_of_run_time(holder, lab, connect, api, alice, finish):
    job_id = waiting(lab, "-H", "-t30")  # so that the reason does not name the quota
    lab.run("sacctmgr", "-i", "modify", *holder.split(), "set", "GrpWall=100000")
    try:
        connect()
        for verb in ("shorten", "extend"):
            assert "quota of run time" in finish(alice.ask(job_id, verb, {"minutes": 1})).message
        assert finish(api.ask(job_id, "shorten", {"minutes": 5})).message == "The time limit is now 25 min."
    finally:
        lab.run("sacctmgr", "-i", "modify", *holder.split(), "set", "GrpWall=-1")


def test_an_operators_hold_outlasts_what_the_owner_can_do(lab, add_provider, poll, alice, finish):
    job_id, array = waiting(lab, LATER, "-t30"), waiting(lab, "-H", "--array=0-2", LATER)
    for address in (job_id, f"{array}_1"):
        lab.run("scontrol", "hold", address)
    add_provider(lab.both | {"same_usernames": True})
    poll("jobs")
    for verb, body in [("shorten", {"minutes": 1}), ("extend", {"minutes": 1}), ("stop", {}), ("rerun", {})]:
        assert finish(alice.ask(job_id, verb, body)).state == "confirmed"
    assert lab.show(job_id)["Reason"] == "JobHeldAdmin"
    assert [alice.ask(job_id, verb).status_code for verb in ("hold", "unhold")] == [403, 403]
    for verb in ("unhold", "hold", "unhold"):
        assert finish(alice.ask(array, verb)).state == "confirmed"
    held = {task: reason for task, reason in listed(lab, array, "%r").items() if reason.startswith("JobHeld")}
    assert held == {f"{array}_1": "JobHeldAdmin"}


@ROUTES
def test_an_owner_releases_no_part_of_a_heterogeneous_job_that_an_operator_holds(lab, connect, alice, finish):
    script = f"#!/bin/sh\n#SBATCH -H --mem=10 {LATER}\n#SBATCH hetjob\n#SBATCH -H --mem=10\nsleep 900\n"
    leader = lab.submit(script=script, until="PENDING")
    connect()
    lab.run("scontrol", "hold", f"{leader}+1")
    assert f"lift the hold on {leader}+1" in finish(alice.ask(leader, "unhold")).message
    lab.run("scontrol", "uhold", f"{leader}+1")
    assert finish(alice.ask(leader, "unhold")).state == "confirmed"


@ROUTES
def test_with_an_operators_rights_an_owners_hold_is_placed_or_refused(route, lab, connect, alice, finish):
    job_id = waiting(lab, LATER)
    as_dashboard = {"command_prefix": [*lab.prefix, *become("dashboard")]} if route == "commands" else {}
    lab.run("sacctmgr", "-i", "modify", "user", "dashboard", "set", "AdminLevel=Operator")
    try:
        connect(**as_dashboard)
        outcome = finish(alice.ask(job_id, "hold")).state, lab.show(job_id)["Priority"] == "0"
    finally:
        lab.run("sacctmgr", "-i", "modify", "user", "dashboard", "set", "AdminLevel=Admin")
    assert outcome == (("confirmed", True) if route == "commands" else ("failed", False))
