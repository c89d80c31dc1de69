"""Against real Slurm releases, through slurmrestd, its commands, and ssh."""

import pytest

from fleet import config
from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.slurm.client import rest
from jobs.models import Job
from tests.support.tools import wait_for

ROUTES = pytest.mark.parametrize("route", ["rest", "commands"])
OLDEST_API = {"22.05": 37, "24.11": 40, "26.05": 42}
QUOTES = """it's "hot" `id`; $(touch x) \\ & 50% | *'\""""


@pytest.fixture
def lab(each_lab):
    return each_lab


@pytest.mark.parametrize("route", ["rest", "oldest", "commands", "ssh"])
def test_every_route_reads_the_same_cluster(route, lab, request, monkeypatch, add_provider, poll, api):
    if route == "oldest":
        monkeypatch.setattr(rest, "VERSIONS", [OLDEST_API[lab.release]])
        route = "rest"
    provider = add_provider(request.getfixturevalue("ssh") if route == "ssh" else getattr(lab, route))
    poll()
    feeds = 5 if route == "rest" else 7
    assert list(provider.feeds.values_list("error", "notices", "offered")) == [("", [], True)] * feeds
    seeded = [api.job(number) for number in range(1, 8)]
    assert [(job["owner"], job["state"], job["gpus"], job["tasks"], job["nodes"]) for job in seeded] == [
        ("alice", "succeeded", 1, 1, ["gpu01"]),
        ("bob", "failed", 1, 1, ["gpu03"]),
        ("alice", "running", 2, 1, ["gpu01"]),
        ("carol", "running", 4, 1, ["gpu01", "gpu02"]),
        ("bob", "running", 2, 1, ["gpu03"]),
        ("bob", "queued", 1, 1, []),
        ("alice", "queued", 1, 4, []),
    ]
    assert [(node["state"], node["gpus_allocated"], node["gpus_free"]) for node in api.items("nodes")] == [
        ("mixed", 4, 0),
        ("draining", 2, 0),
        ("mixed", 2, 2),
    ]
    assert list(provider.partitions.values_list("name", "max_minutes", "accepts_jobs")) == [("gpu", 2880, True)]


@ROUTES
def test_accounting_alone_gives_true_outcomes(route, lab, add_provider, poll, api):
    add_provider(getattr(lab, route))
    poll("history")
    assert (api.job(1)["state"], api.job(2)["state"]) == ("succeeded", "failed")
    assert not api.items("jobs?state=active")


@ROUTES
def test_a_reservation(route, lab, add_provider, poll, api):
    options = ["ReservationName=fix", "StartTime=now", "Duration=60", "Nodes=gpu03", "Users=root"]
    lab.run("scontrol", "create", "reservation", *options, "Flags=maint,ignore_jobs")
    try:
        provider = add_provider(getattr(lab, route))
        poll("nodes")
    finally:
        lab.run("scontrol", "delete", "ReservationName=fix")
        wait_for(lambda: "maint" not in lab.run("sinfo", "-h", "-n", "gpu03", "-o", "%T"), "the node to return")
    booked = provider.reservations.get()
    assert (booked.nodes, (booked.ends_at - booked.starts_at).seconds) == (["gpu03"], 3600)
    assert (api.node("gpu03")["state"], api.node("gpu03")["gpus_free"]) == ("maintenance", 0)


@ROUTES
def test_extend_and_stop(route, lab, add_provider, poll, api, finish):
    job_id = lab.submit("-t", "60", "-J", "keep-my-name")
    add_provider(getattr(lab, route))
    poll("jobs")  # and not the limits, so that only the worker's own check stands in the way
    assert finish(api.ask(job_id, "extend", {"minutes": 30})).state == "confirmed"
    refused = finish(api.ask(job_id, "extend", {"minutes": 2880}))
    assert refused.state == "failed" and "partition gpu" in refused.message
    assert (lab.show(job_id)["TimeLimit"], lab.show(job_id)["JobName"]) == ("01:30:00", "keep-my-name")
    assert finish(api.ask(job_id, "extend", {"minutes": 2880, "override": True})).state == "confirmed"
    assert lab.show(job_id)["TimeLimit"] == "2-01:30:00"
    assert finish(api.ask(job_id, "stop")).state == "confirmed"
    lab.wait(job_id, "CANCELLED")
    if lab.release != "22.05":  # later ones say that it is cancelled while it still winds down
        poll("jobs")
    assert api.job(job_id)["state"] == "stopped"


@ROUTES
@pytest.mark.parametrize(
    ("entity", "limit"), [(["qos", "normal"], "QOS normal"), (["account", "vision"], "account vision")]
)
def test_a_researcher_stays_within_wall_limits(route, entity, limit, lab, add_provider, poll, api_of, finish):
    job_id = lab.submit("-t", "600")
    add_provider(getattr(lab, route) | {"same_usernames": True})
    poll("jobs", "quotas")
    lab.run("sacctmgr", "-i", "modify", *entity, "set", "MaxWall=620")
    try:
        action = finish(api_of("researcher", "alice").ask(job_id, "extend", {"minutes": 30}))
    finally:
        lab.run("sacctmgr", "-i", "modify", *entity, "set", "MaxWall=-1")
    assert action.state == "failed" and limit in action.message
    assert lab.show(job_id)["TimeLimit"] == "10:00:00"


@ROUTES
def test_array_rows_and_their_siblings(route, lab, add_provider, poll, api, finish):
    array = lab.submit("--array=0-7%3", "-t", "60", until=None)
    running = dict.fromkeys("012", "RUNNING")
    wait_for(lambda: lab.tasks(array).items() >= running.items(), "three tasks to run")
    add_provider(getattr(lab, route))
    poll("jobs")
    if route == "rest" and lab.release != "22.05":
        assert "cannot act on only this row" in api.job(array)["blocked_actions"]["extend"]
    else:
        assert finish(api.ask(array, "extend", {"minutes": 10})).state == "confirmed"
        assert (lab.show(f"{array}_0")["TimeLimit"], api.job(array)["time_limit_minutes"]) == ("01:00:00", 70)

    assert finish(api.ask(array, "stop")).state == "confirmed"
    assert lab.tasks(array) == running

    [task] = api.items(f"jobs?q={array}_1")
    assert finish(api.ask(task["native_id"], "stop")).state == "confirmed"
    wait_for(lambda: lab.tasks(array) == {"0": "RUNNING", "2": "RUNNING"}, "the stopped tasks to finish completing")

    [task] = api.items(f"jobs?q={array}_0")
    assert finish(api.ask(task["native_id"], "stop_array")).state == "confirmed"
    wait_for(lambda: lab.tasks(array) == {}, "the stopped tasks to finish completing")


@ROUTES
def test_stopping_the_task_that_carries_the_arrays_id(route, lab, add_provider, poll, api, finish):
    array = lab.submit("--array=0-1", until=None)
    wait_for(lambda: lab.tasks(array) == dict.fromkeys("01", "RUNNING"), "both tasks to run")
    add_provider(getattr(lab, route))
    poll("jobs")
    assert api.job(array)["label"] == f"{array}_1"
    assert finish(api.ask(array, "stop")).state == "confirmed"
    wait_for(lambda: lab.tasks(array) == {"0": "RUNNING"}, "the stopped tasks to finish completing")


def test_a_requeue_keeps_the_job_and_adds_an_attempt(lab, add_provider, poll, api, finish):
    job_id = lab.submit("--gres=gpu:t4:1")
    add_provider(lab.both)
    poll("jobs")
    assert finish(api.ask(job_id, "rerun")).state == "confirmed"
    lab.start_now(job_id)
    poll("jobs", "history")
    first, second = Job.objects.get(native_id=job_id).attempts.order_by("queued_at")
    assert (first.outcome, first.reason, second.outcome) == ("stopped", "Requeued", "")
    assert first.allocations.get().ended_at <= second.allocations.get(node="gpu03", ended_at=None).started_at


def test_a_failed_job_is_rerun_while_slurm_still_has_it(lab, add_provider, poll, api, finish):
    job_id = lab.submit(script="#!/bin/sh\nexit 3\n", until="FAILED")
    add_provider(lab.both)
    poll("jobs")
    assert api.job(job_id)["reason"] == "Exit code 3"
    assert finish(api.ask(job_id, "rerun")).state == "confirmed"
    assert (lab.show(job_id)["Restarts"], api.job(job_id)["state"]) == ("1", "queued")


def test_a_resubmission_keeps_owner_script_and_gpus(lab, add_provider, poll, api, finish, monkeypatch):
    monkeypatch.setenv("PLANTED_SECRET", "hunter2")
    script = '#!/bin/sh\n#SBATCH --gres=gpu:t4:2\necho "ran with [$PLANTED_SECRET]"\n'
    with monkeypatch.context() as shell:
        shell.setenv("SBATCH_TIMELIMIT", "7")
        job_id = lab.submit("--no-requeue", user="carol", script=script, until="COMPLETED")
    add_provider(lab.both)
    poll("jobs")
    assert "Submit it again with sbatch" in api.job(job_id)["blocked_actions"]["rerun"]
    add_provider(lab.both | {"submit_as": ["setpriv", "--reuid", "{owner}", "--regid", "lab", "--clear-groups"]})
    wait_for(lambda: "#!" in lab.run("sacct", "-B", "-j", job_id), "accounting")
    action = finish(api.ask(job_id, "rerun"))
    assert action.state == "confirmed", action.message
    lab.wait(copy_id := action.expect["copy"], "COMPLETED")
    assert action.new_job_id == api.job(copy_id)["id"]
    copy = lab.show(copy_id)
    gpus = copy["TresPerNode"].replace("gres:", "gres/")
    assert (copy["UserId"], gpus, copy["TimeLimit"]) == ("carol(61003)", "gres/gpu:t4:2", "00:07:00")
    assert (lab.folder / f"state/jobs/slurm-{copy_id}.out").read_text() == "ran with []\n"


def test_a_copy_with_another_owner_never_starts(lab, add_provider, poll, api, finish):
    job_id = lab.submit("--no-requeue", script="#!/bin/sh\ntrue\n", until="COMPLETED")
    wrong = ["env", "MEANT={owner}", "setpriv", "--reuid", "carol", "--regid", "lab", "--clear-groups"]
    add_provider(lab.both | {"submit_as": wrong})
    poll("jobs")
    wait_for(lambda: "#!" in lab.run("sacct", "-B", "-j", job_id), "accounting")
    action = finish(api.ask(job_id, "rerun"))
    assert action.state == "failed" and "another owner" in action.message
    assert lab.show(int(job_id) + 1)["JobState"] == "CANCELLED"


def test_drain_over_ssh_with_a_reason_full_of_quotes(ssh, lab, add_provider, poll, api, finish):
    add_provider(lab.rest | ssh)
    poll("nodes")
    assert finish(api.ask_node("gpu03", "drain", {"reason": QUOTES})).state == "confirmed"
    assert lab.run("sinfo", "-h", "-n", "gpu03", "-o", "%T|%E") == f"draining|{QUOTES}\n"
    poll("nodes")
    assert (api.node("gpu03")["reason"], api.node("gpu03")["reason_by"]) == (QUOTES, "operator")
    assert finish(api.ask_node("gpu03", "resume")).state == "confirmed"
    assert "drain" not in lab.run("sinfo", "-h", "-n", "gpu03", "-o", "%T")
    wait_for(lambda: "*" not in lab.run("sinfo", "-h", "-n", "gpu03", "-o", "%T"), "the node to answer")


@ROUTES
def test_a_user_without_the_right_is_refused_in_plain_words(route, lab, add_provider, poll, api, finish):
    as_viewer = [*lab.prefix, "setpriv", "--reuid", "viewer", "--regid", "lab", "--clear-groups"]
    weak = lab.rest | {"user": "viewer", "token": lab.env["READ_TOKEN"]}
    add_provider(weak if route == "rest" else {"command_prefix": as_viewer})
    poll("jobs")
    action = finish(api.ask(3, "stop"))
    assert action.state == "failed" and "lacks the right" in action.message
    assert lab.show(3)["JobState"] == "RUNNING"


def test_testing_the_connection_names_the_cause(lab, ssh):
    def findings(settings):
        return [(item.level, item.text) for item in config.test_connection(SlurmAdapter, settings)]

    assert {level for level, _ in findings(lab.both)} == {"ok"}
    [(level, text)] = findings(lab.rest | {"token": lab.env["TOKEN"][:-6] + "AAAAAA"})
    assert level == "error" and text.startswith("Slurm refused the token")
    assert "Missing right" in findings(lab.rest | {"user": "viewer", "token": lab.env["READ_TOKEN"]})[1][1]
    assert "Permission denied" in findings(ssh | {"ssh": "nobody-here@127.0.0.1"})[0][1]


def test_commands_give_the_task_list_that_slurmrestd_cuts_short(lab, add_provider, poll, api, finish):
    array = lab.submit("--hold", f"--array={','.join(str(n * n) for n in range(31))}", until="PENDING")
    add_provider(lab.both)
    poll("jobs")
    assert api.job(array)["tasks"] == 31
    assert finish(api.ask(array, "stop")).state == "confirmed"
    wait_for(lambda: lab.tasks(array) == {}, "the stopped tasks to finish completing")
