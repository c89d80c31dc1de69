import time
from datetime import datetime, timedelta

import pytest

from jobs.models import Job
from tests.fleet.providers.nosana.helpers import paths
from tests.standins.nosana import NODE, iso, operation


@pytest.fixture
def feeds():
    return ("jobs",)


def feed(nosana, name):
    return nosana.provider.feeds.get(name=name)


def test_a_deployment_and_its_jobs(nosana, poll, api):
    deployment, job, queued = api.job("whisper"), api.job("running"), api.job("queued")
    assert (deployment["kind"], deployment["gpus"], deployment["cost"]) == ("service", 0, None)
    assert (deployment["time_limit_minutes"], deployment["deadline"]) == (120, None)
    facts = {"Status": "RUNNING", "Strategy": "SIMPLE-EXTEND", "Replicas": "2", "Revision": "1"}
    assert facts.items() <= deployment["details"].items()
    assert [event["message"].split()[-2] for event in deployment["events"]] == ["done", "running", "queued"]
    assert (job["parent"], job["gpu_model"], job["gpus"], job["nodes"]) == ("whisper", "RTX 4090", None, [NODE])
    assert datetime.fromisoformat(job["deadline"]) - datetime.fromisoformat(job["started_at"]) == timedelta(hours=2)
    assert (job["cost"], job["currency"], api.job("done")["cost"]) == (0.15, "USD", 0.3)
    assert (queued["state"], queued["nodes"]) == ("queued", [])
    assert queued["started_at"] is queued["deadline"] is queued["cost"] is None
    poll("quotas")
    credit = api.quota("credits")
    assert (credit["unit"], credit["limit"], credit["used"], credit["reserved"]) == ("USD", 100, 20, 1.5)


def test_gpus_count_once_set_and_a_mixed_market_names_no_card(nosana, add_provider, poll, api):
    add_provider(nosana.settings(gpus_per_job=2), "market", "nosana")
    nosana.jobs["queued"]["market"] = "Mixed"
    poll("jobs")
    assert api.job("running")["gpu_hours"] == pytest.approx(1, abs=0.02)
    assert api.job("queued")["gpu_model"] == "NVIDIA 30 series"


def test_true_outcomes(nosana, poll, api):
    cases = {
        "fine": ([operation()], 2, "succeeded", None, 0),
        "code": ([operation(), operation(3, "second")], 2, "failed", "It exited with code 3", 3),
        "oom": ([operation(137, oom=True)], 2, "failed", "It ran out of memory", 137),
        "expired": ([operation(0, jobExpired=True)], 2, "failed", "It reached its time limit", 0),
        "host": ([operation(137, hostShutDown=True, jobStopped=True)], 3, "failed", "Its host shut down", 137),
        "halted": ([operation(137, jobStopped=True)], 2, "stopped", "It was stopped", 137),
        "pull": ([operation(None, error="No such image")], 2, "failed", "No such image", None),
        "silent": ([], 2, "lost", "It ended, and Nosana has no readable results that say how", None),
        "garbled": ([operation(2**40)], 2, "lost", "It ended, and Nosana has no readable results that say how", None),
        "vague": ([operation(None)], 2, "lost", "It ended, and its results do not say how", None),
    }
    for name, (operations, state, *_) in cases.items():
        nosana.post(name, "whisper", started=1000)
        nosana.end(name, *operations, state=state, ago=400)
    poll("jobs")
    seen = {job["native_id"]: (job["state"], job["reason"], job["exit_code"]) for job in api.items("jobs")}
    assert {name: seen[name] for name in cases} == {name: case[2:] for name, case in cases.items()}


def test_results_that_come_late_are_waited_for(nosana, poll, api):
    nosana.end("running", ago=30)
    poll("jobs")
    assert (api.job("running")["state"], api.job("running")["actions"]) == ("stopping", ["rerun"])
    nosana.end("running", operation(1), ago=30)
    poll("jobs")
    assert api.job("running")["state"] == "failed"
    assert Job.objects.get(native_id="running").ended_at.timestamp() == nosana.jobs["running"]["timeEnd"]


def test_a_network_record_that_lags_never_takes_a_job_back(nosana, poll, api):
    old = dict(nosana.jobs["running"])
    nosana.fault = lambda request: (200, {**old, "state": 0}) if request.path == "/jobs/running" else None
    poll("jobs")
    assert api.job("running")["state"] == "running"
    nosana.end("running", operation())
    poll("jobs")
    assert api.job("running")["state"] == "succeeded"


def test_a_confidential_job_has_its_outcome_from_its_deployment_and_no_rerun(nosana, poll, api):
    nosana.deployments["whisper"]["confidential"] = True
    nosana.end("running", operation(137, oom=True))
    poll("jobs")
    assert api.job("running")["native_reason"] == "OOMKilled"
    assert "confidential" in api.ask("running", "rerun").content.decode()


def test_deployment_states_and_what_each_allows(nosana, poll, api):
    expected = {
        "DRAFT": ("queued", {"rerun", "set_limit"}),
        "STARTING": ("starting", {"set_limit"}),
        "RUNNING": ("running", {"stop", "set_limit"}),
        "STOPPING": ("stopping", {"set_limit"}),
        "STOPPED": ("stopped", {"rerun", "set_limit"}),
        "ERROR": ("failed", {"stop", "rerun", "set_limit"}),
        "INSUFFICIENT_FUNDS": ("suspended", {"stop", "set_limit"}),
        "ARCHIVED": ("stopped", set()),
        "NOVEL": ("queued", {"set_limit"}),
    }
    for status in expected:
        nosana.deploy(status, status)
    nosana.add_event("ERROR", "JOB_LIST_ERROR", "The market is closed")
    poll("jobs")
    poll("jobs")
    shown = {job["native_id"]: (job["state"], set(job["actions"])) for job in api.items("jobs")}
    assert {name: shown[name] for name in expected} == expected
    assert api.job("ERROR")["reason"] == "Job list error: The market is closed"


def test_history_comes_in_steps_and_only_from_the_last_days(nosana, poll, monkeypatch):
    monkeypatch.setattr("fleet.providers.nosana.client.PAGE_SIZE", 10)
    monkeypatch.setattr("fleet.providers.nosana.jobs.IMPORTS_PER_POLL", 8)
    long_ago = 400 * 86400
    nosana.deploy("forgotten", "ARCHIVED", ago=long_ago)
    nosana.deploy("busy", ago=long_ago)
    for number, ago in enumerate([long_ago, *range(4000, 52_000, 4000)]):
        nosana.post(f"h{number}", "busy", started=ago + 100)
        nosana.end(f"h{number}", operation(), ago=ago)
    nosana.deploy("long", ago=long_ago)
    nosana.post("veteran", "long", started=long_ago - 100, timeout=2 * long_ago)
    for stored in (8, 12, 12):
        poll("jobs")
        assert Job.objects.filter(parent="busy").count() == stored
    assert {paths(nosana).count(f"/jobs/h{number}") for number in range(1, 13)} == {1}
    assert not Job.objects.filter(native_id__in=["forgotten", "h0"]).exists()
    assert Job.objects.get(native_id="veteran").state == "running"
    last = [request for request in nosana.requests if request.path == "/deployments/busy/jobs"][-1]
    assert last.param("created_after") > iso(time.time() - 6000)


def test_a_deployment_can_be_started_however_long_ago_it_stopped(nosana, poll, api):
    nosana.deploy("dormant", "STOPPED", ago=900 * 86400)
    nosana.post("spring", "dormant", started=200 * 86400 + 100)
    nosana.end("spring", operation(), ago=200 * 86400)
    poll("jobs")
    poll("jobs")
    assert "rerun" in api.job("dormant")["actions"]
    assert api.job("spring")["state"] == "succeeded"
    assert paths(nosana).count("/deployments/dormant/jobs") == 1


def test_a_job_outlives_its_deployment_and_an_unreadable_row(nosana, poll, api):
    nosana.rows["running"]["time_start"] = "soon"
    nosana.jobs["running"]["timeout"] = 9000
    poll("jobs")
    assert "running" in feed(nosana, "jobs").notices[0]
    assert api.job("running")["time_limit_minutes"] == 150
    del nosana.deployments["whisper"]
    poll("jobs")
    assert (api.job("whisper")["state"], api.job("running")["state"]) == ("lost", "running")


def test_an_outage_of_the_job_records_alone_shows_as_stale(nosana, poll, api):
    nosana.fault = lambda request: (500, {}) if request.path.startswith("/jobs/") else None
    poll("jobs")
    assert api.job("running")["stale"]
