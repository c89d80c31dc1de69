"""One cluster behind two providers counts once. Times are in hours ago."""

from contextlib import closing

import pytest
from django.core.management import call_command

from fleet import clusters, config, deletion
from fleet.models import Provider
from jobs.models import Job
from jobs.usage.models import Price
from tests.jobs.usage.helpers import (
    HOUR,
    billed_and_uncertain,
    epoch,
    hours,
    past,
    slurm_job,
    slurm_record,
    start_server,
    stop_server,
    usage,
)
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make

ORDERS = ["a b", "b a"]
FEEDS = ("nodes", "jobs", "history")


def provider(name):
    return Provider.objects.get(name=name)


def fill(slurm):
    """Job 1 held 2 GPUs for 2 h, job 2 has held 2 since 10 h ago, and job 3 has waited since 9 h ago."""
    slurm.history = [slurm_record(1, 14, 12, queued=15)]
    slurm.jobs = [slurm_job(2, 10, queued=12), fake.job(3, "PENDING", submit_time=fake.boxed(epoch(9)))]


def end_job_2(slurm, when):
    del slurm.jobs[0]
    slurm.history.append(slurm_record(2, 10, when, queued=12))


def assert_counted(gpu_hours, *, running, times=1):
    [line] = usage("project").values()
    assert len(usage("owner")) == times  # namesakes on two clusters are two people
    outcomes = {"succeeded": 1, "running": 1, "waiting": 1} if running else {"succeeded": 2, "waiting": 1}
    assert (line.gpu_hours, line.uncertain_gpu_hours, line.cost) == (gpu_hours, 0, {"EUR": 2 * gpu_hours})
    assert (line.outcomes, len(line.waits)) == ({name: times * count for name, count in outcomes.items()}, 3 * times)


@pytest.fixture
def add(slurm, add_provider):
    fill(slurm)
    Price.objects.create(model="A100", per_hour=2, currency="EUR")
    return lambda names: [add_provider(slurm.settings(), name) for name in names.split()]


@pytest.fixture
def second(add, add_provider):
    """The same records at another address, as the provider b. Nothing shows yet that it is a's cluster."""
    with closing(fake.FakeSlurm()) as server:
        fill(server)
        add("a")
        add_provider(server.settings(), "b")
        yield server


@pytest.mark.parametrize("first", ORDERS)
@pytest.mark.parametrize("then", ORDERS)
def test_a_cluster_that_is_added_twice(slurm, add, look_at, first, then):
    add("a b")
    look_at(8, first, *FEEDS)
    assert_counted(4 + 4, running=True)
    look_at(6, then, *FEEDS)
    assert_counted(4 + 8, running=True)
    end_job_2(slurm, 5)
    for name in then.split():
        look_at(4, name, *FEEDS)
        assert_counted(4 + 10, running=False)
    look_at(3, first, *FEEDS)
    call_command("recount_usage")
    assert_counted(4 + 10, running=False)


@pytest.mark.parametrize("back_when", ["it runs", "it has ended", "its jobs are pruned"])
@pytest.mark.both_databases
def test_a_cluster_that_is_archived_and_added_under_another_name(slurm, add, look_at, hours_ago, back_when):
    add("a")
    look_at(8, "a", *FEEDS)
    hours_ago(7)
    config.set_archived(provider("a"), True)
    add("b")
    if back_when == "its jobs are pruned":
        Job.objects.all().delete()
    if back_when != "it has ended":
        look_at(6, "b", *FEEDS)
        assert_counted(4 + 8, running=True)
    end_job_2(slurm, 5)
    look_at(4, "b", *FEEDS)
    assert_counted(4 + 10, running=False)


@pytest.mark.parametrize("left", "ab")
@pytest.mark.both_databases
def test_when_one_fails_for_good_the_other_counts_on(slurm, add, look_at, left):
    add("a b")
    look_at(8, "a b", *FEEDS)
    for when in (7, 6):  # nothing in its list changes
        look_at(when, left, *FEEDS)
        assert_counted(4 + 2 * (10 - when), running=True)
    end_job_2(slurm, 5)
    look_at(4, left, *FEEDS)
    assert_counted(4 + 10, running=False)


@pytest.mark.parametrize("left", "ab")
@pytest.mark.parametrize("how", ["archived", "deleted"])
def test_when_one_is_removed_the_other_counts_on(slurm, add, look_at, left, how):
    add("a b")
    look_at(8, "a b", *FEEDS)
    gone = Provider.objects.exclude(name=left).get()
    deletion.delete_provider(gone) if how == "deleted" else config.set_archived(gone, True)
    assert hours() == {"alice": 4 + 4}
    look_at(6, left, *FEEDS)
    assert_counted(4 + 8, running=True)
    end_job_2(slurm, 5)
    look_at(4, left, *FEEDS)
    call_command("recount_usage")
    assert_counted(4 + 10, running=False)


@pytest.mark.parametrize("order", ORDERS)
def test_one_that_sees_less_neither_ends_nor_extends_the_other_s_runs(kube, add_provider, look_at, order):
    for name in "ab":
        add_provider(kube.settings(), name, "kubernetes")
    kube.add_pod("shell", age=10 * HOUR)
    look_at(8, order)
    add_provider(kube.settings(namespaces="other"), "b", "kubernetes")
    look_at(7, "b a")
    look_at(6, "a b")
    assert (billed_and_uncertain("project"), usage("project")["vision"].outcomes) == (
        {"vision": (4, 0)},
        {"running": 1},
    )
    look_at(1, "b")
    assert billed_and_uncertain("project") == {"vision": (4, 5)}


def test_deleting_one_keeps_the_runs_whose_jobs_are_pruned(add, look_at):
    add("a b")
    look_at(8, "a b", *FEEDS)
    Job.objects.filter(native_id="1").delete()
    assert deletion.delete_provider(provider("a"))
    assert hours("provider") == {"b": 4 + 4}
    assert deletion.delete_provider(provider("b"))
    assert hours() == {}


def test_two_clusters_with_the_same_ids_and_times_both_count(slurm, second, look_at):
    look_at(8, "a b", *FEEDS)
    assert_counted(2 * (4 + 4), running=True, times=2)
    end_job_2(slurm, 5)
    end_job_2(second, 5)
    look_at(4, "b a", *FEEDS)
    assert_counted(2 * (4 + 10), running=False, times=2)


@pytest.mark.parametrize(("by", "then"), [("a node's start", "a b"), ("an admin", "a"), ("an admin", "b")])
def test_two_that_turn_out_to_be_one_cluster(slurm, second, look_at, by, then):
    look_at(8, "a b", *FEEDS)
    assert hours("provider") == {"a": 8, "b": 8}
    if by == "an admin":
        clusters.join(provider("b"), provider("a"))
    else:
        for server in (slurm, second):
            server.nodes[0]["slurmd_start_time"] = fake.boxed(epoch(100))
            server.overrides["GET slurm/ping"] = (200, {"pings": [{"pinged": "UP", "hostname": "head"}], "errors": []})
        look_at(8, "a b", "nodes")
    assert_counted(4 + 4, running=True)
    look_at(6, then, *FEEDS)
    assert_counted(4 + 8, running=True)
    end_job_2(slurm, 5)
    end_job_2(second, 5)
    look_at(4, then, *FEEDS)
    assert_counted(4 + 10, running=False)


@pytest.mark.parametrize("gone", "ab")
def test_deleting_one_just_after_they_are_joined(second, look_at, gone):
    look_at(8, "a b", *FEEDS)
    clusters.join(provider("b"), provider("a"))
    assert deletion.delete_provider(provider(gone))
    look_at(6, Provider.objects.get().name, *FEEDS)
    assert_counted(4 + 8, running=True)


def test_a_poll_just_after_they_are_joined_adds_no_second_copy(slurm, second, look_at):
    look_at(8, "a b", *FEEDS)
    clusters.join(provider("b"), provider("a"))
    end_job_2(second, 5)
    look_at(4, "b", *FEEDS)
    assert_counted(4 + 10, running=False)


def test_a_poll_just_after_a_join_does_not_cut_one_copy_short_by_the_other(add_script, poll):
    """The second dates the run's queueing later than the first, whose copy is the one that stays."""
    for name, start in (("a", "2024-03-10 10:00"), ("b", "2024-03-10 11:00")):
        script = add_script(name)
        script.jobs = [past(start=start, listed=True)]
    poll("jobs")
    clusters.join(provider("b"), provider("a"))
    script.jobs = [past(start=start, listed=True, reason="Done")]
    poll("jobs")
    assert hours() == {"alice": 2}


@pytest.mark.parametrize("order", ORDERS)
def test_a_requeue_that_both_see(slurm, add, look_at, order):
    add("a b")
    look_at(8, "a b", *FEEDS)
    slurm.history.append(slurm_record(2, 10, 7, queued=12, state="REQUEUED"))
    slurm.jobs[0] = slurm_job(2, 6, queued=7, restart_cnt=1)
    look_at(5, order, *FEEDS)
    line = usage()["alice"]
    assert (billed_and_uncertain("owner"), line.jobs, line.requeued) == ({"alice": (4 + 6 + 2, 0)}, 3, 1)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("on_kubernetes", [False, True], ids=["its own GPUs", "a scheduler's"])
def test_a_hub_that_is_added_twice(jupyterhub, kube, add_provider, look_at, order, on_kubernetes):
    for name in "ab":
        add_provider(jupyterhub.settings(), name, "jupyterhub")
    add_provider(kube.settings(), "k8s", "kubernetes")
    server = start_server(jupyterhub, 5, namespace="hub", pod_name="jupyter-alice")
    if on_kubernetes:
        kube.add_pod("jupyter-alice", {make.GPU: "4"}, age=5 * HOUR, namespace="hub")
    for when, names in ((5, "a k8s"), (4, "a k8s b"), (3, f"{order} k8s")):
        look_at(when, names)
        assert (hours("project"), usage("project")["speech"].jobs) == ({"speech": 4 * (5 - when)}, 1)
    stop_server(server, 3)
    kube.clear()
    look_at(2.999, f"{order} k8s")
    assert (hours("project"), usage("project")["speech"].jobs) == ({"speech": 8}, 1)


def test_a_cluster_that_is_also_added_as_localhost(slurm, add, add_provider, look_at):
    add("a")
    add_provider(slurm.settings(url=slurm.url.replace("127.0.0.1", "localhost")), "b")
    look_at(8, "a b", *FEEDS)
    assert_counted(4 + 4, running=True)


def test_the_overview_lists_a_persons_job_once(slurm, add_provider, look_at, browse):
    fill(slurm)
    for name in "ab":
        add_provider(slurm.settings(same_usernames=True), name)
    look_at(0, "a b", "jobs")
    rows = browse("researcher", "alice").get("/").context["rows"]
    assert sorted(job.label for job, *_ in rows) == ["2", "3"] and Job.objects.filter(ended_at=None).count() == 4
