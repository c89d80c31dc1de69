"""What is billed through the ordinary lives of the other providers' jobs. The adapters are the real ones."""

import os
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from fleet.models import Provider
from jobs.models import Job
from tests.jobs.usage.helpers import HOUR, about, billed_and_uncertain, on_the_wall, total
from tests.standins.dhbw import Dhbw
from tests.standins.hydra import Hydra
from tests.standins.lightning import Lightning
from tests.standins.mswarm import MswarmNode
from tests.standins.nosana import Nosana, operation
from tests.support import fake_nvidia_smi as smi
from tests.support import kube_objects as make


def stamp(hours):
    return make.stamp(hours * HOUR)


@pytest.fixture
def serving(add_provider, look):
    """A Hydra serving that was seen to start 50 h ago, with 2 replicas of 2 GPUs. Up to 24 h is no gap."""
    with closing(Hydra()) as hydra:
        hydra.clear()
        record = hydra.add_serving("s", "chat", "DEPLOYING", creationTimestamp=stamp(51))
        add_provider(hydra.settings(interval=12 * HOUR), "dce", "hydra")

        def change(when, **fields):
            """Polls just before the change, and just after."""
            look(when + 0.01, "servings")
            record.update(fields)
            look(when, "servings")

        change(50, status="RUNNING")
        change.hydra, change.record = hydra, record
        yield change


@pytest.mark.parametrize("status", ["STOPPED", "FAILED"])
@pytest.mark.parametrize("replicas", [1, 8])
def test_editing_an_ended_serving_leaves_its_hours(serving, status, replicas):
    serving(40, status=status)
    assert total().gpu_hours == about(40)
    serving(1, replicas=replicas)
    assert total().gpu_hours == about(40)


def test_a_serving_that_is_scaled_to_nothing_keeps_its_hours(serving, look):
    serving(40, replicas=0)
    look(30, "servings")
    assert total().gpu_hours == about(40)


def test_a_serving_whose_replicas_go_before_it_stops_keeps_its_hours(serving):
    serving(40, replicas=0, status="SCALING")
    serving(39.9, status="STOPPED")
    line = total()
    assert (line.gpu_hours, line.stopped) == (about(40), 1)


def test_a_serving_that_is_resized_redeployed_and_deleted(serving, look):
    serving(40, replicas=4)
    serving(30, status="DEPLOYING")
    serving(20, status="RUNNING", replicas=1)
    serving(10, status="DELETING")
    serving.hydra.clear()
    look(9.99, "servings")
    assert (total().gpu_hours, total().jobs) == (about(40 + 80 + 20), 1)


@pytest.mark.parametrize("last", [0, 1])
def test_the_wall_draws_a_serving_at_each_size(serving, look, last):
    for when, replicas in ((40.5, 4), (30.5, 0), (20.5, 2), (10.5, last)):
        serving(when, replicas=replicas)
    look(0, *Provider.objects.get().feeds.values_list("name", flat=True))
    assert on_the_wall(45, 35, 25, 15, 5, 0) == [4, 8, 0, 4, 2 * last, 2 * last]


def test_a_serving_that_is_stopped_and_started_at_another_size(serving, look):
    serving(40, status="STOPPED")
    serving(0.02, status="DEPLOYING", replicas=4)
    serving(-1, status="RUNNING")
    look(-2, "servings")
    assert (total().gpu_hours, total().jobs) == (about(48), 2)


@pytest.fixture
def lightning(add_provider):
    with closing(Lightning()) as cloud:
        cloud.jobs.clear()
        cloud.multi.clear()
        add_provider(cloud.settings(), "lit", "lightning")
        yield cloud


@pytest.mark.parametrize("then", ["deleted", "gone"])
def test_deleting_a_finished_lightning_job_leaves_its_hours(lightning, look, then):
    times = {"createdAt": stamp(51), "startedAt": stamp(50), "stoppedAt": stamp(48)}
    job = lightning.add("j", "completed", machine="lit-h100-8", totalCost=60.0, **times)
    look(47)
    assert total().gpu_hours == 16
    job["state"] = "delete"
    Provider.objects.update(facts={})  # so the hourly read of the whole list is due
    look(0.01)
    meanwhile = total().gpu_hours
    job["state"] = "deleted"
    if then == "gone":
        lightning.jobs.clear()
    look(0)
    line = total()
    assert (meanwhile, line.gpu_hours, line.succeeded, line.cost) == (16, 16, 1, {"USD": 60})


def test_a_lightning_job_adds_no_hours_while_it_waits_again(lightning, look):
    job = lightning.add("j", "running", machine="lit-h100-8", createdAt=stamp(51), startedAt=stamp(50))
    look(48.01)
    job.update(state="pending", restartCount=1)
    look(48)
    look(10.01)
    waiting = total().gpu_hours
    job.update(state="running", startedAt=stamp(10))
    look(10)
    job.update(state="completed", stoppedAt=stamp(9))
    look(0)
    assert (waiting, total().gpu_hours) == (about(16), about(24))


@pytest.fixture
def dhbw(add_provider, monkeypatch):
    monkeypatch.setattr("fleet.providers.dhbw.jobs.datetime", SimpleNamespace(now=lambda zone: timezone.now()))
    with closing(Dhbw()) as cloud:
        cloud.clear()
        add_provider(cloud.settings(), "uni", "dhbw")
        yield cloud


@pytest.mark.parametrize("first_seen", ["queued", "running", "evicted", "running again", "ended"])
def test_an_evicted_dhbw_job_counts_its_hours_whenever_it_is_first_seen(dhbw, look, first_seen):
    job = dhbw.add_job("j-1", gpus=2, submitted=stamp(10), max_hours=24)
    life = {
        "queued": (9.5, {}),
        "running": (7, {"state": "running", "started": stamp(9), "gpu_hours": 4}),
        "evicted": (5, {"state": "queued", "evictions": 1, "gpu_hours": 6}),
        "running again": (0, {"state": "running", "gpu_hours": 8}),
        "ended": (-1, {"state": "succeeded", "ended": stamp(-1), "gpu_hours": 10}),
    }
    seen = False
    for step, (when, fields) in life.items():
        job.update(fields)
        if seen := seen or step == first_seen:
            look(when)
    assert (total().gpu_hours, total().jobs) == (about(10), 1)


@pytest.mark.parametrize("seen_failed", [True, False])
def test_a_retried_mswarm_job_counts_both_runs(add_provider, look, seen_failed):
    with closing(MswarmNode()) as node:
        del node.jobs["next"]
        job = node.jobs["render"]["job"]
        job.update(created_at=stamp(10), queued_at=stamp(10), started_at=stamp(10))
        add_provider(node.settings(), "box", "mswarm")
        look(8.01)
        job.update(state="failed", finished_at=stamp(8))
        if seen_failed:
            look(7)
        node._retry(node.jobs["render"])
        job.update(queued_at=stamp(5))
        look(4.5)
        job.update(state="running", started_at=stamp(4))
        look(3)
        job.update(state="succeeded", finished_at=stamp(2))
        look(1)
        node.clear()
        look(0)
        assert (total().gpu_hours, total().jobs, total().requeued) == (about(8), 1, 1)


@pytest.mark.parametrize("watched", [True, False])
def test_a_nosana_deployment_counts_its_jobs_once(add_provider, poll, watched):
    with closing(Nosana()) as cloud:
        cloud.clear()
        cloud.deploy("d", ago=20 * HOUR)
        add_provider(cloud.settings(gpus_per_job=1), "nos", "nosana")
        poll("jobs")
        for name, began in (("a", 10), ("b", 6)):
            cloud.post(name, "d", started=began * HOUR)
            if watched:
                poll("jobs")
            cloud.end(name, operation(), ago=(began - 2) * HOUR)
        poll("jobs")
        cloud.deployments["d"]["status"] = "STOPPED"
        poll("jobs")
        cloud.clear()
        poll("jobs")
        assert (total().gpu_hours, total().jobs, total().cost) == (about(4), 2, {"USD": pytest.approx(1.2, abs=0.01)})


@pytest.fixture
def new_process():
    """A process counts from when it began, and the tests' own can be of any age."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


def test_a_process_counts_the_cards_that_it_had_through_a_failure_of_nvidia_smi(
    add_provider, poll, tmp_path, monkeypatch, new_process
):
    def see(hours_on, *cards, **how):
        now = began + timedelta(hours=hours_on)
        monkeypatch.setattr("django.utils.timezone.now", lambda: now)
        smi.install(tmp_path, smi.report(*(smi.card(bus, held) for bus, held in enumerate(cards, 1))), **how)
        poll("jobs")

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    began, ours = datetime.now(UTC), smi.process(new_process.pid)
    add_provider({}, "box", "nvidia-smi")
    see(0, ours, "")
    see(1, ours, ours)
    see(2, status=9)
    see(3, ours, ours)
    see(3.01, "", "")
    see(9, "", "")
    assert (total().gpu_hours, total().jobs) == (about(1 + 2 * 2), 1)


@pytest.mark.parametrize("status", ["STOPPED", "FAILED"])
@pytest.mark.parametrize("replicas", [1, 8])
def test_a_serving_that_is_edited_and_ends_between_two_polls_keeps_its_hours(serving, status, replicas):
    serving(40, status=status, replicas=replicas)
    assert total().gpu_hours == about(40)


def test_a_serving_that_is_stopped_and_edited_in_an_outage_counts_the_size_last_seen(serving, look):
    look(40, "servings")
    serving.record.update(status="STOPPED", replicas=8)
    look(0, "servings")
    assert billed_and_uncertain() == {"dce": (40, 4 * 40)}


def test_a_serving_may_have_been_stopped_and_started_in_a_gap(serving, look):
    """Hydra does not say since when it runs, so finding it unchanged proves nothing."""
    look(40, "servings")
    look(10, "servings")
    assert billed_and_uncertain() == {"dce": (40, 4 * 30)}
    look(0, "servings")
    assert billed_and_uncertain() == {"dce": (80, 4 * 30)}


def test_a_serving_that_was_not_listed_adds_no_hours_while_it_waits_again(serving, look):
    look(40.01, "servings")
    kept = serving.hydra.servings.copy()
    serving.hydra.servings.clear()
    look(40, "servings")
    assert Job.objects.get().state == "lost"
    serving.hydra.servings += kept
    serving.record.update(status="DEPLOYING")
    look(39.99, "servings")
    look(10, "servings")
    assert total().gpu_hours == about(40)


def test_a_lightning_job_that_failed_adds_no_hours_while_it_waits_again(lightning, look):
    job = lightning.add("j", "running", machine="lit-h100-8", createdAt=stamp(51), startedAt=stamp(50))
    look(48.01)
    job.update(state="failed", stoppedAt=stamp(48))
    look(48)
    job.update(state="pending", restartCount=1, stoppedAt=None)
    look(47.99)
    look(10)
    assert (total().gpu_hours, total().outcomes) == (about(16), {"waiting": 1})
