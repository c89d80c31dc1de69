"""What is billed when Slurm or Kubernetes moves a job about, seen or not. The adapters are the real ones."""

import pytest

from dashboard.wall import panels
from dashboard.wall.models import Display
from fleet.models import Provider
from jobs.models import Attempt, Job
from tests.jobs.usage.helpers import HOUR, about, billed_and_uncertain, epoch, hours, on_the_wall, total, usage
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make


def requeued_in_an_outage(slurm, add_provider, hours_ago, look):
    """2 GPUs from 50 h ago, last seen 48 h ago, preempted 10 h ago, and running again from 9 h ago."""
    hours_ago(48)
    slurm.jobs = [fake.job(1, limit=9000, submit_time=fake.boxed(epoch(50)), start_time=fake.boxed(epoch(50)))]
    add_provider(slurm.settings(same_usernames=True))
    look(48, "nodes", "jobs", "history")
    slurm.history = [fake.past_job(1, "REQUEUED", submitted=epoch(50), start=epoch(50), end=epoch(10), restart_cnt=0)]
    slurm.jobs = [
        fake.job(1, limit=9000, submit_time=fake.boxed(epoch(10)), start_time=fake.boxed(epoch(9)), restart_cnt=1)
    ]


ORDERS = [("jobs", "history"), ("history", "jobs")]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_a_requeue_in_an_outage_counts_whichever_feed_is_first(slurm, add_provider, hours_ago, look, order):
    requeued_in_an_outage(slurm, add_provider, hours_ago, look)
    look(2, *order)
    look(1.5, *order)
    slurm.jobs[0].update(job_state=["COMPLETED"], end_time=fake.boxed(epoch(1)), gres_detail=[])
    slurm.history += [fake.past_job(1, submitted=epoch(10), start=epoch(9), end=epoch(1), restart_cnt=1)]
    look(1, *order)
    slurm.jobs = []
    look(0, *order)
    assert hours() == {"alice": 2 * (40 + 8)}


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_a_requeued_job_that_finished_in_the_outage_counts_both_runs(slurm, add_provider, hours_ago, look, order):
    requeued_in_an_outage(slurm, add_provider, hours_ago, look)
    slurm.jobs = []
    slurm.history += [fake.past_job(1, submitted=epoch(10), start=epoch(9), end=epoch(5), restart_cnt=1)]
    look(1, *order)
    look(0, *order)
    assert hours() == {"alice": 2 * (40 + 4)}


@pytest.fixture
def training(kube, add_provider, hours_ago):
    """A Job that has held 4 GPUs since 50 h ago."""
    kube.jobs, kube.pods, kube.events = [], [], []
    job, _ = kube.run("train", age=50 * HOUR, gpus=4)
    hours_ago(48)
    add_provider(kube.settings(same_usernames=True), "k8s", "kubernetes")
    return job


def suspend(kube, job):
    kube.drop_pods_of(job)
    job["spec"]["suspend"] = True


def test_a_preempted_job_keeps_its_hours_while_it_waits(kube, training, look):
    look(0.01)
    assert hours() == {"alice": about(200)}
    suspend(kube, training)
    look(0)
    look(-5)
    line, job = usage()["alice"], Job.objects.get()
    assert (line.gpu_hours, line.waiting, job.state, job.started_at) == (about(200), 1, "queued", None)


def test_a_preempted_job_keeps_its_hours_when_deleted(kube, training, look):
    look(0.01)
    suspend(kube, training)
    look(0)
    kube.jobs = []
    look(-0.01)
    line = usage()["alice"]
    assert (line.gpu_hours, line.never_started) == (about(200), 0)


def test_a_job_whose_pod_failed_keeps_its_hours_when_deleted_in_the_pause(kube, training, look):
    look(0.02)
    make.finish(kube.pods[0], 1, age=40)
    look(0.01)
    kube.jobs, kube.pods = [], []
    look(0)
    assert hours() == {"alice": about(200)}


def test_a_pod_that_was_replaced_in_an_outage_counts_as_seen(kube, training, look):
    look(48)
    suspend(kube, training)  # 47 h ago
    training["spec"]["suspend"] = False
    kube.pods.append(make.pod_of(training, "b", age=1 * HOUR))
    look(0)
    look(-0.001)
    assert hours() == {"alice": about(4 * (2 + 1))}


@pytest.mark.parametrize("found_by", ["a poll", "an action"])
def test_a_job_that_was_stopped_in_an_outage_counts_as_seen(kube, training, look, hours_ago, api, work, found_by):
    look(48)
    suspend(kube, training)
    training["metadata"]["annotations"]["gpudeck/stopped"] = "yes"
    training["status"]["conditions"] = [make.condition("Suspended", age=47 * HOUR)]
    if found_by == "an action":
        hours_ago(0)
        assert "has ended" in work(api.ask(Job.objects.get().native_id, "stop")).message
    look(0)
    look(-0.001)
    assert hours() == {"alice": about(4 * 2)}


def test_gpus_given_back_in_an_outage_count_up_to_their_pod_s_own_end(kube, training, look):
    training["spec"] |= {"parallelism": 2, "completions": 2}
    kube.pods.append(make.pod_of(training, "b", age=50 * HOUR, node="gpu02"))
    look(48)
    make.finish(kube.pods[1], 0, age=47 * HOUR)
    training["status"]["succeeded"] = 1
    look(0)
    assert billed_and_uncertain() == {"k8s": (4 * (50 + 3), 0)}


@pytest.mark.parametrize(
    "condition",
    [make.condition("Failed", age=10 * HOUR, reason="DeadlineExceeded"), make.condition("Complete", age=10 * HOUR)],
    ids=["deadline", "node scaled down"],
)
def test_a_kubernetes_job_that_ends_in_an_outage_does_not_date_the_end_of_its_lost_pod(kube, training, look, condition):
    look(48)
    kube.drop_pods_of(training)
    training["status"]["conditions"] = [condition]
    look(0)
    assert billed_and_uncertain() == {"k8s": (4 * 2, 4 * 38)}


def test_the_wall_draws_a_job_that_gave_gpus_back_at_each_size(kube, training, look):
    training["spec"] |= {"parallelism": 2, "completions": 2}
    kube.pods.append(make.pod_of(training, "b", age=50 * HOUR, node="gpu02"))
    look(10.51)
    make.finish(kube.pods[1], 0, age=10.5 * HOUR)
    training["status"]["succeeded"] = 1
    look(10.5)
    look(0, "jobs", "nodes")
    assert on_the_wall(20, 11, 10, 0) == [8, 8, 4, 4]


def test_the_wall_shows_no_gpus_held_by_a_job_that_waits_again(kube, training, look, client, monkeypatch):
    look(10.01)
    suspend(kube, training)
    look(10)
    look(0, "jobs", "nodes")
    drawn, held = [], panels._gpus_held
    monkeypatch.setattr(panels, "_gpus_held", lambda *given: drawn.append(held(*given)) or drawn[-1])
    client.get(Display.add("Wall", list(Provider.objects.all())))
    assert (drawn[0][0], drawn[0][-1]) == (4, 0)


# From and until how many hours ago, on how many nodes, and how many were left.
SHRINKINGS = [[(20, 18, 3, 1), (18, 8, 1)], [(20, 18, 3, 2), (18, 16, 2, 1), (16, 10, 1)]]


def segment(state, since, end, nodes, start=None, **more):
    """Accounting ends a record at each resize, and dates the next one's submission then."""
    tres = {"allocated": [{"type": "gres", "name": "gpu", "count": 2 * nodes}]}
    times = {"submitted": epoch(since), "start": epoch(start or since), "end": epoch(end)}
    return fake.past_job(1, state, nodes=f"gpu[01-{nodes:02}]", tres=tres, **times, **more)


@pytest.fixture(params=[{"start": 20}, {"restart_cnt": 0}], ids=["the first start on each", "with restart counts"])
def resized(request, slurm, add_provider, hours_ago):
    """A job that has had 3 nodes of 2 GPUs since 20 h ago. Each call ends its accounting record."""
    hours_ago(20)
    since = dict.fromkeys(("submit_time", "start_time"), fake.boxed(epoch(20)))
    slurm.jobs = [fake.job(1, limit=9000, **since, **fake.on_nodes(3))]
    add_provider(slurm.settings())

    def until(start, end, nodes, left=0):
        slurm.history.append(segment("RESIZING" if left else "COMPLETED", start, end, nodes, **request.param))
        done = {"job_state": ["COMPLETED"], "end_time": fake.boxed(epoch(end)), "gres_detail": []}
        slurm.jobs[0].update(fake.on_nodes(left) if left else done)

    return until


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("steps", SHRINKINGS, ids=["once", "twice"])
def test_a_slurm_job_that_shrinks_counts_once(slurm, resized, look, order, steps):
    look(20, "nodes", *order)
    for step in steps:
        look(step[1] + 0.01, *order)
        assert [job.state for job in Job.objects.all()] == ["running"]
        resized(*step)
        look(step[1], *order)
        look(step[1] - 0.01, *order)
    slurm.jobs = []
    look(0, *order)
    assert (total().gpu_hours, total().outcomes) == (about(32), {"succeeded": 1})


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("seen_before", [True, False], ids=["an outage", "a new provider"])
@pytest.mark.parametrize("back_when", ["it runs", "it has just ended", "it is gone"])
def test_history_shows_how_a_slurm_job_shrank_unseen(slurm, resized, look, order, seen_before, back_when):
    steps = SHRINKINGS[-1]
    look(20, "nodes", *(order if seen_before else ()))
    for step in steps[:-1]:
        resized(*step)
    if back_when == "it runs":
        look(12, *order)
        assert (total().gpu_hours, total().outcomes) == (about(32 - 2 * (12 - steps[-1][1])), {"running": 1})
    resized(*steps[-1])
    if back_when == "it has just ended":
        look(steps[-1][1], *order)
    slurm.jobs = []
    for when in (1, 0):
        look(when, *order)
    assert (total().gpu_hours, total().outcomes) == (about(32), {"succeeded": 1})
    Provider.objects.update(facts={})  # so all of history is read again
    look(0, *order)
    assert (total().gpu_hours, total().outcomes) == (about(32), {"succeeded": 1})


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("first_end", ["REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING"])
def test_a_new_provider_counts_a_job_with_long_earlier_runs_as_one(slurm, add_provider, look, order, first_end):
    restarts = 1 if first_end == "RESIZING" else 2
    slurm.history = [segment(first_end, 20, 18, 3), segment("REQUEUED", 18, 10, 1)]
    since = dict.fromkeys(("submit_time", "start_time"), fake.boxed(epoch(10)))
    slurm.jobs = [fake.job(1, limit=9000, restart_cnt=restarts, **since, **fake.on_nodes(3))]
    add_provider(slurm.settings())
    look(0, *order)
    look(0, *order)
    assert (total().gpu_hours, total().outcomes) == (about(12 + 16 + 60), {"running": 1})


@pytest.mark.parametrize(("first_end", "restarts"), [("COMPLETED", 1), ("CANCELLED", 1), ("FAILED", 0)])
def test_an_old_job_under_the_same_id_and_name_is_no_earlier_run(slurm, add_provider, look, first_end, restarts):
    slurm.history = [segment(first_end, 20, 18, 3)]
    since = dict.fromkeys(("submit_time", "start_time"), fake.boxed(epoch(10)))
    slurm.jobs = [fake.job(1, limit=9000, restart_cnt=restarts, **since, **fake.on_nodes(3))]
    add_provider(slurm.settings())
    look(0, "jobs", "history")
    assert (total().gpu_hours, Job.objects.count()) == (about(12 + 60), 2)


def start_on_three_nodes(slurm, add_provider, hours_ago, look, submitted):
    hours_ago(20)
    began = epoch(20)
    times = {"submit_time": fake.boxed(submitted), "start_time": fake.boxed(began)}
    slurm.jobs = [fake.job(1, limit=9000, **times, **fake.on_nodes(3))]
    add_provider(slurm.settings())
    return began


def part(state, nodes, submitted, began, end, **more):
    return segment(state, 0, 0, nodes, **more) | {
        "time": {"submission": submitted, "start": began, "end": end, "limit": fake.boxed(9000)}
    }


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("more", [{}, {"restart_cnt": 0}], ids=["no restart counts", "restart counts"])
@pytest.mark.parametrize("after", [0, 1], ids=["in its first second", "a second later"])
def test_a_job_that_shrinks_as_it_starts_counts_once(slurm, add_provider, hours_ago, look, order, more, after):
    submitted, end = epoch(21), epoch(10)
    began = start_on_three_nodes(slurm, add_provider, hours_ago, look, submitted)
    slurm.jobs[0].update(fake.on_nodes(1))
    slurm.history = [part("RESIZING", 3, submitted, began, began + after, **more)]
    look(19.99, "nodes", *order)
    look(10.01, *order)
    slurm.jobs[0].update(job_state=["COMPLETED"], end_time=fake.boxed(end), gres_detail=[])
    slurm.history += [part("COMPLETED", 1, began + after, began + after, end, **more)]
    look(9.99, *order)
    slurm.jobs = []
    look(9, *order)
    look(0, *order)
    assert (total().gpu_hours, total().outcomes) == (about(20), {"succeeded": 1})


def test_a_resize_is_no_wait(slurm, add_provider, hours_ago, look):
    submitted = epoch(25)
    began = start_on_three_nodes(slurm, add_provider, hours_ago, look, submitted)
    look(18.01, "nodes", "jobs", "history")
    before = total().wait_p50_seconds
    resized, end = epoch(18), epoch(10)
    slurm.jobs = []
    slurm.history = [part("RESIZING", 3, submitted, began, resized), part("COMPLETED", 1, resized, resized, end)]
    look(0, "jobs", "history")
    assert total().wait_p50_seconds == before == pytest.approx(5 * 3600, abs=5)


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("end_is_listed", [True, False])
def test_a_shrunk_job_keeps_its_listed_size_where_accounting_counts_no_gpus(
    slurm, add_provider, hours_ago, look, order, end_is_listed
):
    submitted, resized, end = epoch(21), epoch(18), epoch(8)
    began = start_on_three_nodes(slurm, add_provider, hours_ago, look, submitted)
    untracked = {"tres": {"allocated": [{"type": "cpu", "count": 8}]}}
    look(18.01, "nodes", *order)
    slurm.jobs[0].update(fake.on_nodes(1))
    slurm.history = [part("RESIZING", 3, submitted, began, resized) | untracked]
    look(17.99, *order)
    slurm.jobs[0].update(job_state=["COMPLETED"], end_time=fake.boxed(end), gres_detail=[])
    slurm.history += [part("COMPLETED", 1, resized, resized, end) | untracked]
    if end_is_listed:
        look(7.99, *order)
    slurm.jobs = []
    look(1, *order)
    look(0, *order)
    line = total()
    assert (line.gpu_hours, line.unknown_size_hours, line.outcomes) == (about(32), 0, {"succeeded": 1})
    assert Attempt.objects.count() == 1
