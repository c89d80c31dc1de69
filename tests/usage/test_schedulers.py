"""What is billed when Slurm or Kubernetes moves a job about, seen or not. The adapters are the real ones."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from fleet.models import Provider
from jobs.models import Job
from tests.standins.kubernetes import Kubernetes
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make
from tests.usage.conftest import hours, usage

HOUR = 3600


def epoch(hours_ago):
    return int(make.ago(hours_ago * HOUR).timestamp())


def about(value):
    return pytest.approx(value, abs=0.3)


@pytest.fixture
def hours_ago(monkeypatch):
    def set_to(number):
        now = make.ago(number * HOUR)
        monkeypatch.setattr("django.utils.timezone.now", lambda: now)
        monkeypatch.setattr("fleet.providers.slurm.history.time", SimpleNamespace(time=now.timestamp))

    return set_to


@pytest.fixture
def look(poll, hours_ago):
    def run(when, *feeds):
        hours_ago(when)
        for feed in feeds or ("jobs",):
            poll(feed)
        assert [feed.error for p in Provider.objects.all() for feed in p.feeds.all() if feed.failures] == []

    return run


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
def kube():
    with closing(Kubernetes()) as server:
        yield server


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


def test_gpus_given_back_in_an_outage_count_as_seen(kube, training, look):
    training["spec"] |= {"parallelism": 2, "completions": 2}
    kube.pods.append(make.pod_of(training, "b", age=50 * HOUR, node="gpu02"))
    look(48)
    make.finish(kube.pods[1], 0, age=47 * HOUR)
    training["status"]["succeeded"] = 1
    look(0)
    assert hours() == {"alice": about(4 * (50 + 2))}
