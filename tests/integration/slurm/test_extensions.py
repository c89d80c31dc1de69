"""What extending, stopping and rerunning do on each real Slurm, where Slurm's own rules surprise."""

import pytest

from tests.support.tools import wait_for

pytestmark = pytest.mark.parametrize("route", ["rest", "commands"])


@pytest.fixture
def connect(route, each_lab, add_provider):
    return lambda: add_provider(getattr(each_lab, route) | {"same_usernames": True})


@pytest.fixture
def alice(api_of):
    return api_of("researcher", "alice")


@pytest.fixture
def reserve(each_lab):
    names = []

    def create(name, *options, start="now+60minutes", node="gpu01"):
        window = [f"StartTime={start}", "Duration=60", f"Nodes={node}"]
        each_lab.run("scontrol", "create", "reservation", f"ReservationName={name}", *window, *options)
        names.append(name)

    yield create
    each_lab.cancel_submitted()  # Slurm keeps a reservation that is in use
    for name in names:
        each_lab.run("scontrol", "delete", f"ReservationName={name}")


def listed(lab, job_id, field):
    return dict(line.split() for line in lab.run("squeue", "-hr", "-tall", "-j", job_id, f"-o%i {field}").splitlines())


def test_an_extension_stops_short_of_anothers_reservation(each_lab, connect, reserve, poll, alice, api, finish):
    job_id = each_lab.submit("-t30", "-wgpu01", "--mem=10")
    connect()
    poll("jobs")
    reserve("course", "Accounts=nlp", "Flags=ignore_jobs")  # the lab has longer jobs there
    action = finish(alice.ask(job_id, "extend", {"minutes": 180}))
    assert action.state == "failed" and "Reservation course takes gpu01 from 30 min after" in action.message
    assert each_lab.show(job_id)["TimeLimit"] == "00:30:00"

    poll("nodes")
    refused = alice.ask(job_id, "extend", {"minutes": 31})
    assert refused.status_code == 409 and "at most 30 min can be added" in refused.text
    assert finish(alice.ask(job_id, "extend", {"minutes": 30})).state == "confirmed"

    action = finish(api.ask(job_id, "extend", {"minutes": 120, "override": True}))
    assert (action.state, action.message) == (
        "confirmed",
        "The time limit is now 3 h. That overrides reservation course.",
    )


@pytest.mark.parametrize(("flags", "outcome"), [("ignore_jobs", "failed"), ("ignore_jobs,flex", "confirmed")])
def test_an_extension_past_the_jobs_own_reservation(flags, outcome, each_lab, connect, reserve, poll, alice, finish):
    reserve("ours", "Accounts=vision", f"Flags={flags}", start="now")
    job_id = each_lab.submit("-t30", "--reservation=ours", "--mem=10")
    connect()
    poll("jobs")
    action = finish(alice.ask(job_id, "extend", {"minutes": 60}))
    assert (action.state, "stops with its reservation ours" in action.message) == (outcome, outcome == "failed")
    assert finish(alice.ask(job_id, "extend", {"minutes": 20})).state == "confirmed"


def test_a_reservation_of_some_cores_counts_if_they_are_the_jobs(each_lab, connect, reserve, poll, alice, finish):
    job_id = each_lab.submit("-t30", "-wgpu01", "--mem=10")
    connect()
    poll("jobs")
    reserve("few", "Accounts=nlp", "CoreCnt=2", start="now+10minutes")  # while the job runs, so it gets other cores
    action = finish(alice.ask(job_id, "extend", {"minutes": 10}))
    if each_lab.release == "22.05":  # it does not say which cores
        assert action.state == "failed" and "Reservation few takes" in action.message
        return
    assert action.state == "confirmed", action.message
    reserve("most", "Accounts=nlp", "CoreCnt=31", start="now+1day")
    each_lab.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=1400")
    action = finish(alice.ask(job_id, "extend", {"minutes": 60}))
    assert action.state == "failed" and "Reservation most takes part of gpu01" in action.message


def test_each_part_of_a_heterogeneous_job_by_itself(each_lab, connect, reserve, poll, alice, finish):
    first = each_lab.submit("-t30", "-wgpu01", "--mem=10", ":", "-t240", "-wgpu03", "--mem=10")
    second, labels = int(first) + 1, [f"{first}+0", f"{first}+1"]
    connect()
    poll("jobs")
    assert sorted(job["label"] for job in alice.items(f"jobs?q={first}") if job["label"] in labels) == labels
    assert finish(alice.ask(first, "extend", {"minutes": 10})).state == "confirmed"
    assert listed(each_lab, first, "%l") == dict(zip(labels, ["40:00", "4:00:00"], strict=True))
    assert finish(alice.ask(second, "extend", {"minutes": 10})).state == "confirmed"
    assert listed(each_lab, first, "%l") == dict(zip(labels, ["40:00", "4:10:00"], strict=True))

    reserve("fix", "Users=root", "Flags=maint", start="now+260minutes", node="gpu03")
    assert "Maintenance reservation fix takes gpu03" in finish(alice.ask(second, "extend", {"minutes": 20})).message

    assert labels[0] in alice.job(second)["blocked_actions"]["rerun"]
    assert finish(alice.ask(second, "stop")).state == "confirmed"
    assert listed(each_lab, first, "%T")[labels[0]] == "RUNNING"
    assert finish(alice.ask(first, "stop")).state == "confirmed"


def test_stopping_a_heterogeneous_job_and_reading_it_from_accounting(each_lab, connect, poll, alice, finish):
    first = each_lab.submit("--mem=10", ":", "--mem=10")
    provider, labels = connect(), {f"{first}+0", f"{first}+1"}
    poll("jobs")
    assert finish(alice.ask(first, "stop")).state == "confirmed"
    wait_for(lambda: listed(each_lab, first, "%T") == dict.fromkeys(labels, "CANCELLED"), "both parts to end")
    wait_for(lambda: each_lab.run("sacct", "-Xn", "-j", first, "-ostate").count("CANCELLED") == 2, "accounting")
    provider.jobs.all().delete()
    stored = provider.jobs.filter(label__in=labels)
    wait_for(lambda: poll("history") or stored.count() == 2, "the history to have both parts")


def test_extending_a_task_leaves_a_longer_sibling_alone(each_lab, connect, poll, alice, finish):
    array = each_lab.submit("--array=0-2", "-t30", "--mem=10", until=None)
    wait_for(lambda: each_lab.tasks(array) == dict.fromkeys("012", "RUNNING"), "the tasks to run")
    each_lab.run("scontrol", "update", f"JobId={array}_1", "TimeLimit=240")
    connect()
    poll("jobs")
    [task] = alice.items(f"jobs?q={array}_0")
    assert finish(alice.ask(task["native_id"], "extend", {"minutes": 5})).state == "confirmed"
    last = "30:00"
    if "extend" not in alice.job(array)["blocked_actions"]:  # the last task carries the id of the whole array
        last = "40:00"
        assert finish(alice.ask(array, "extend", {"minutes": 10})).state == "confirmed"
    assert listed(each_lab, array, "%l") == {f"{array}_0": "35:00", f"{array}_1": "4:00:00", f"{array}_2": last}


@pytest.mark.parametrize("limit", ["MaxWall", "GrpWall"])
def test_the_limit_after_a_rerun_is_said_before(limit, each_lab, connect, poll, alice, finish):
    job_id = each_lab.submit("-t30", "--mem=10")
    each_lab.run("sacctmgr", "-i", "modify", "account", "vision", "set", f"{limit}=3000")
    try:
        connect()
        poll("jobs", "quotas")
        assert finish(alice.ask(job_id, "extend", {"minutes": 30})).state == "confirmed"
        [preview] = alice.items(f"jobs/preview?verb=rerun&job={job_id}")
        if preview["blocked"]:
            assert "cannot requeue a job here" in preview["blocked"]
            return
        assert "the new run gets 2 d 2 h, the limit of" in preview["consequence"]
        assert finish(alice.ask(job_id, "rerun")).message == "The job was requeued. Its time limit is now 2 d 2 h."
    finally:
        each_lab.run("sacctmgr", "-i", "modify", "account", "vision", "set", f"{limit}=-1")


def test_a_waiting_job_is_not_extended_past_its_deadline(each_lab, connect, poll, alice, finish):
    """Slurm would accept the new limit, and then cancel the job."""
    options = ("-t30", "--hold", "--deadline=now+90minutes")
    job_id, elastic = (each_lab.submit(*options, *more, until="PENDING") for more in ([], ["--time-min=10"]))
    connect()
    poll("jobs")
    refused = alice.ask(job_id, "extend", {"minutes": 61})
    assert refused.status_code == 409 and "cannot end by its --deadline, so at most 5" in refused.text
    assert finish(alice.ask(job_id, "extend", {"minutes": 30})).state == "confirmed"
    assert finish(alice.ask(elastic, "extend", {"minutes": 61})).state == "confirmed"


def test_a_reservation_with_a_space_in_its_name(each_lab, connect, reserve, poll, alice, finish):
    reserve("our course", "Accounts=vision", "Flags=ignore_jobs", start="now")
    job_id = each_lab.submit("-t30", "--reservation=our course", "--mem=10")
    connect()
    poll("jobs")
    assert "stops with its reservation our course" in finish(alice.ask(job_id, "extend", {"minutes": 60})).message
