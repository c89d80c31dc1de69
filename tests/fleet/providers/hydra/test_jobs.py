import math

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.hydra.schemas import seconds
from fleet.providers.reports import TrainingPoint
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.text import parse_time
from tests.fleet.providers.hydra.helpers import FAILED_PULL, RUNNING_PULL, attempts, feeds, pick
from tests.standins.hydra import SERVING, STOPPED_SERVING, ago


def training(provider, native_id):
    return next(job for job in online_adapter(provider, 10).fetch("jobs").jobs if job.native_id == native_id).training


def asked(hydra, ending):
    return sum(request.path.endswith(ending) for request in hydra.requests)


def test_the_three_kinds_of_job(hydra, connect, api):
    provider = connect()
    assert set(feeds(provider).values()) == {"current"}
    shown = {job["native_id"]: pick(job, "kind", "state", "gpus", "progress", "project") for job in api.items("jobs")}
    assert shown == {
        "ft-3c1e": ("batch", "running", 2, 25, "nlp"),
        "ft-wait": ("batch", "queued", 2, None, "vision"),
        "ft-done": ("batch", "succeeded", 2, 100, "nlp"),
        SERVING: ("service", "running", 4, None, "nlp"),
        STOPPED_SERVING: ("service", "stopped", 4, None, "nlp"),
        FAILED_PULL: ("transfer", "failed", 0, None, None),
        RUNNING_PULL: ("transfer", "running", 0, 42.5, "nlp"),
    }
    assert pick(api.job("ft-3c1e"), "owner", "started_at", "deadline", "partition") == (None, None, None, "gpu-a")
    failed = api.job(FAILED_PULL)
    assert failed["reason"] == "SyncFailed: GET https://…@files.example.org/qwen.tar?… gave 403 (3 times)"
    assert [event["warning"] for event in failed["events"]] == [False, True]
    assert failed["ended_at"] == failed["events"][-1]["at"]
    assert hydra.writes == []


def test_an_absent_figure_is_not_zero(hydra, connect):
    hydra.jobs[0]["metrics"].insert(0, {"currentSteps": 130, "loss": "NaN"})
    *points, diverged = training(connect("jobs"), "ft-3c1e")
    assert points == [
        TrainingPoint(step=60, total_steps=480, loss=1.4, learning_rate=0.0001),
        TrainingPoint(step=100, total_steps=480, eval_loss=1.1, accuracy=0),
        TrainingPoint(step=120, total_steps=480, loss=0.91, epoch=0.75, elapsed_seconds=2400, remaining_seconds=7200),
    ]
    assert math.isnan(diverged.loss)
    assert diverged.total_steps is None


def test_an_ended_job_is_fetched_once_and_keeps_what_was_read(hydra, connect, poll, api):
    hydra.add_job("ft-old", "COMPLETED", completionTimestamp=ago(days=366))
    connect()
    before = [api.job("ft-done"), api.job(FAILED_PULL)]
    hydra.jobs[0] |= {"status": "FAILED", "completionTimestamp": ago(seconds=0)}
    poll("jobs", "prepulls")
    poll("jobs", "prepulls")
    assert [asked(hydra, end) for end in ("/ft-done", "/ft-3c1e", "/ft-old", "weights/events")] == [1, 2, 0, 1]
    assert [api.job("ft-done"), api.job(FAILED_PULL)] == before
    assert pick(api.job("ft-3c1e"), "state", "progress") == ("failed", 25)
    assert "ft-old" not in {job["native_id"] for job in api.items("jobs")}


def test_final_metrics_that_could_not_be_read_are_asked_for_again(hydra, connect, poll, api, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Deadline, "half_spent", lambda self: True)
        provider = connect("jobs")
    assert asked(hydra, "/ft-done") == 0
    hydra.fault = lambda request: (500, {}) if "/finetune/jobs/" in request.path else None
    poll("jobs")
    assert "could not be read" in provider.feeds.get(name="jobs").notices[0]
    assert (api.job("ft-done")["progress"], api.job("ft-3c1e")["progress"]) == (None, 25)
    hydra.fault = None
    poll("jobs")
    assert api.job("ft-done")["progress"] == 100


def test_each_feed_ends_only_its_own_kind(hydra, connect, poll, api):
    connect()
    hydra.clear()
    poll("servings")
    assert [api.job(name)["state"] for name in (SERVING, "ft-3c1e", RUNNING_PULL)] == ["lost", "running", "running"]
    assert api.job(STOPPED_SERVING)["blocked_actions"]["rerun"] == "Hydra no longer lists it."


def test_deletion_elsewhere(hydra, connect, poll, api):
    connect("jobs")
    hydra.jobs[0]["status"] = hydra.jobs[2]["status"] = "DELETING"
    poll("jobs")
    assert [api.job(name)["state"] for name in ("ft-3c1e", "ft-done")] == ["stopping", "succeeded"]
    hydra.clear()
    poll("jobs")
    assert [api.job(name)["state"] for name in ("ft-3c1e", "ft-done", "ft-wait")] == ["stopped", "succeeded", "lost"]


def test_a_job_that_slips_between_pages_is_not_lost(hydra, connect, poll, api):
    hydra.largest_page = 1
    hydra.jobs.reverse()
    connect("jobs")

    def delete_the_first(request):
        if hydra.is_later_page(request) and request.path.endswith("/7/finetune/jobs"):
            hydra.jobs = [job for job in hydra.jobs if job["id"] != "ft-done"]

    hydra.fault = delete_the_first
    poll("jobs")
    assert pick(api.job("ft-3c1e"), "state", "actions") == ("running", ["delete"])


def test_a_list_that_lacks_what_it_counts_ends_nothing(hydra, connect, poll, api):
    provider = connect("jobs")
    hydra.fault = lambda request: (200, {"page": {"total": "3"}}) if request.path.endswith("/jobs") else None
    poll("jobs")
    assert provider.feeds.get(name="jobs").error == "Hydra counts 3 records in a list, and gave 0."
    assert api.job("ft-3c1e")["state"] == "running"


def test_runs_that_began_elsewhere_are_new_attempts(hydra, connect, poll, api):
    provider = connect("servings", "prepulls")
    for status in ("DEPLOYING", "RUNNING", "SCALING", "FAILED", "STOPPED", "FAILED", "RUNNING"):
        hydra.servings[1]["status"] = status
        poll("servings")
    assert attempts(provider, STOPPED_SERVING) == ["stopped", "stopped", "failed", ""]
    for synced in [ago(hours=1)] * 2 + [ago(minutes=5)]:  # each run is over before the next poll
        hydra.prepulls[0] |= {"status": {"phase": "READY"}, "lastSync": synced}
        poll("prepulls")
    assert attempts(provider, FAILED_PULL) == ["failed", "succeeded", "succeeded"]
    assert pick(api.job(FAILED_PULL), "reason", "events") == (None, [])


def test_a_name_that_is_used_again_is_another_job(hydra, connect, poll):
    provider = connect("prepulls")
    hydra.prepulls[0] |= {"creationTimestamp": ago(minutes=1), "status": {"phase": "PENDING"}}
    poll("prepulls")
    assert [job.state for job in provider.jobs.filter(native_id=FAILED_PULL).order_by("pk")] == ["failed", "queued"]


@pytest.mark.parametrize("broken", ["prepulls", "storages"])
def test_an_unreadable_record_ends_no_prepull(hydra, connect, poll, api, broken):
    provider = connect("prepulls")
    hydra.off_spec, getattr(hydra, broken)[1]["status"] = True, "fine"
    poll("prepulls")
    assert "Skipped a record" in provider.feeds.get(name="prepulls").notices[0]
    assert api.job(RUNNING_PULL)["state"] == "running"
    assert not provider.jobs.filter(missing_since__isnull=False)


def test_bare_records(hydra, connect, api):
    hydra.off_spec = True
    bare = {"_workspace": 7, "cluster": "gpu-a", "creationTimestamp": None, "resourceConfig": None}
    hydra.jobs = [{**bare, "id": "bare"}]
    hydra.add_job("huge", resourceConfig={"gpuCount": 2**40}, creationTimestamp="0001-01-01T00:00:00Z")
    connect("jobs")
    assert pick(api.job("bare"), "state", "native_state", "gpus", "submitted_at") == ("queued", "UNKNOWN", None, None)
    assert pick(api.job("huge"), "gpus", "submitted_at") == (None, None)


def test_times_and_durations():
    durations = {"0:00:00": 0, "1 day, 2:03:04": 93784, "26h3m4.5s": 93784.5, "": None, "90": None, "-1:00:00": None}
    assert {text: seconds(text) for text in durations} == durations
    assert parse_time("2026-08-03T17:00:00.123456789+08:00").isoformat() == "2026-08-03T09:00:00.123456+00:00"
    assert [parse_time(text) for text in ("1970-01-01T00:00:00Z", "2026-08-03T09:00:00", "soon")] == [None] * 3


def test_a_pre_pull_of_any_age_can_be_rerun(hydra, connect, api):
    hydra.prepulls[0] |= {"status": {"phase": "READY"}, "creationTimestamp": ago(days=900), "lastSync": ago(days=899)}
    connect("prepulls")
    assert pick(api.job(FAILED_PULL), "state", "actions") == ("succeeded", ["rerun"])


def test_closed_detail_routes_cost_nothing_else_and_are_not_asked_for_ever(hydra, connect, poll, api):
    hydra.fault = lambda request: (403, {}) if request.path.endswith(("/events", "/ft-done")) else None
    provider = connect("jobs", "prepulls")
    poll("jobs", "prepulls")
    assert api.job(RUNNING_PULL)["progress"] > 0
    assert [asked(hydra, end) for end in ("/ft-done", "weights/events")] == [1, 1]
    assert not any(feed.notices for feed in provider.feeds.all())


@pytest.mark.parametrize(
    ("asked", "size"), [({}, (2, None)), ({"gpuCores": 25}, (2, 0.5)), ({"perGpuMemory": 8000}, (None, None))]
)
def test_a_virtual_gpu_is_no_whole_card(hydra, connect, asked, size):
    hydra.jobs[0]["resourceConfig"] = {"gpuCount": 2, **asked}
    job = next(job for job in online_adapter(connect("jobs"), 10).fetch("jobs").jobs if job.native_id == "ft-3c1e")
    assert (job.gpus, job.cards) == size
