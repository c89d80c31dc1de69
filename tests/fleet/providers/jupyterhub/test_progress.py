"""Following the start of a server."""

import pytest

from fleet.providers.jupyterhub import jobs
from jobs.models import Attempt, Job
from tests.support.web import words


@pytest.fixture
def start(hub, poll):
    server = hub.add("carol", "my lab", {"profile": "large"}).begin()
    poll("jobs")
    return server


@pytest.fixture
def look(poll, api):
    def after(*feeds):
        for feed in feeds:
            poll(feed)
        return api.job("carol/my lab")

    return after


def messages(job):
    return [event["message"] for event in job["events"]]


def attempts():
    return list(Attempt.objects.filter(job__owner="carol").order_by("queued_at").values_list("outcome", "reason"))


def test_a_start_advances_to_ready_and_keeps_its_steps(hub, start, look):
    start.add_event("[Warning] 0/3 nodes are available", progress=20).add_event("[Warning] 0/3 nodes are available")
    job = look("progress", "progress", "jobs")
    assert (job["state"], job["progress"], job["reason"]) == ("queued", 20, "[Warning] 0/3 nodes are available")
    assert [(event["stage"], event["warning"]) for event in job["events"]] == [("requested", False), ("waiting", True)]

    start.add_event("Pulling image", progress=60)
    job = look("progress")
    assert (job["state"], job["progress"]) == ("starting", 60)

    start.finish()
    job = look("progress", "jobs")
    assert (job["state"], job["reason"]) == ("running", None)
    assert [event["stage"] for event in job["events"]] == ["requested", "waiting", "pulling", "ready"]
    assert Attempt.objects.get(job__owner="carol").ready_at
    asked = len(hub.progress_requests())
    look("progress", "jobs")
    assert len(hub.progress_requests()) == asked


def test_a_spawner_that_replays_nothing_and_gives_no_figure(start, look):
    start.events = [{"message": "Pending in queue..."}]
    look("progress")
    start.events = [{"message": "Cluster job running... waiting to connect"}]
    job = look("progress")
    assert messages(job) == ["Pending in queue...", "Cluster job running... waiting to connect"]
    assert job["progress"] is None


def test_a_long_replay_keeps_the_newest_messages(start, look):
    for number in range(100):
        start.add_event(f"layer {number}")
    assert messages(look("progress", "progress")) == [f"layer {n}" for n in range(100 - jobs.MAX_MESSAGES, 100)]


def test_silence_from_a_buffering_proxy_means_progress_unknown(hub, start, look):
    hub.fault = lambda request: hub.hang if request.path.endswith("/progress") else None
    job = look("progress")
    assert (job["state"], job["progress"], job["events"]) == ("starting", None, [])
    assert hub.provider.feeds.get(name="progress").failures == 0


@pytest.mark.parametrize("feed", ["progress", "jobs"])
def test_a_failure_outlives_the_hubs_memory(start, look, browse, feed):
    start.add_event("Waiting for a GPU node")
    look("progress")
    start.end("<b>no</b> room")
    look(feed)
    start.failure = ""
    job = look("jobs", "jobs")
    assert (job["state"], job["reason"], job["progress"]) == ("failed", "<b>no</b> room", None)
    assert messages(job) == ["Server requested", "Waiting for a GPU node", "Spawn failed: <b>no</b> room"]
    assert "<b>no</b> room" in words(browse("viewer").get("/servers/"))
    assert attempts() == [("failed", "<b>no</b> room")]


def test_starts_that_fail_between_two_polls(start, look):
    start.finish()
    look("jobs")
    start.end().begin().end("first")
    look("jobs")
    start.begin().end("second")
    assert look("jobs")["reason"] == "second"
    assert attempts() == [("stopped", "Restarted"), ("failed", "first"), ("failed", "second")]


def test_a_stop_shows_although_asking_why_fails(hub, start, look):
    start.end("no room")
    hub.fault = lambda request: (502, b"") if request.path.endswith("/progress") else None
    assert look("jobs")["state"] == "stopped"
    assert "did not say" in hub.provider.feeds.get(name="jobs").notices[0]
    hub.fault = None
    assert look("jobs")["state"] == "failed"
    assert attempts() == [("failed", "no room")]


def test_a_start_that_is_being_cancelled_is_not_taken_for_ready(start, look, monkeypatch):
    start.finish()
    monkeypatch.setattr(jobs, "sleep", lambda seconds: start.end())
    assert look("progress")["state"] == "stopped"
    assert Attempt.objects.get(job__owner="carol").ready_at is None


def test_a_start_that_the_hub_has_not_yet_dated_makes_no_attempt_of_its_own(start, look):
    start.end()
    look("jobs")
    start.pending = "spawn"
    assert look("jobs")["state"] == "stopped"
    start.begin()
    assert look("jobs")["state"] == "starting"
    assert len(attempts()) == 2


def test_a_start_that_release_0_1_0_stored_keeps_its_steps(start, look):
    stored = Job.objects.filter(owner="carol")
    stored.update(ref={"user": "carol", "server": "my lab", "story": {"messages": ["In the queue"], "percent": 10}})
    job = look("progress")
    assert (messages(job), job["progress"]) == (["In the queue", "Server requested"], 10)
