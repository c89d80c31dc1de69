from datetime import datetime, timedelta

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.lightning import jobs, schemas
from jobs.models import Job
from tests.fleet.providers.lightning.helpers import pick, refuse
from tests.jobs.usage.helpers import hours
from tests.standins.lightning import ago, error
from tests.support.web import words


def test_the_jobs_of_every_project_count_once(cloud, poll, api):
    cloud.add("job_old", "completed", age=366 * 24)
    cloud.add("job_cpu", "creating", machine="cpu-4")
    cloud.add("job_byo", "running", machine="p5.48xlarge")
    poll()
    assert {job["native_id"]: pick(job, "project", "state", "gpus", "cost") for job in api.items("jobs")} == {
        "job_train": ("vision", "running", 1, 1.84),
        "job_wait": ("speech", "queued", 8, None),
        "job_done": ("vision", "succeeded", 1, 3.0),
        "mmt_big": ("vision", "running", 16, 10.0),
        "job_cpu": ("vision", "queued", 0, None),
        "job_byo": ("vision", "running", None, None),
    }
    assert pick(api.job("job_train"), "reason", "gpu_model", "currency", "ended_at") == (
        "Training",
        "L4",
        "USD",
        None,
    )
    assert cloud.writes == []


def test_states_that_are_not_final_end_nothing(cloud, poll, api):
    for word in ("stop", "stopping", "delete", "complete", "fail"):
        cloud.add(word, word, stoppedAt=ago())
    poll("jobs")
    assert Job.objects.filter(state="stopping", ended_at=None).count() == 5
    cloud.settle()
    poll("jobs")
    ended = [api.job(word)["state"] for word in ("stop", "delete", "complete", "fail")]
    assert ended == ["stopped", "stopped", "succeeded", "failed"]


def test_a_reservation_is_no_deadline_and_a_restart_adds_no_cost(cloud, poll, api):
    job = cloud.jobs["job_train"]
    job["spec"]["requestedRunDurationSeconds"] = "7200"
    poll("jobs")
    job.update(restartCount=1, startedAt=ago(minutes=1), totalCost=2.0)
    poll("jobs")
    shown = api.job("job_train")
    assert pick(shown, "deadline", "time_limit_minutes", "cost") == (None, None, 2.0)
    assert pick(shown["details"], "Restarts", "Machine reserved for") == ("1", "2 h (not a time limit)")


@pytest.mark.parametrize(
    ("spec", "minutes", "meaning"),
    [
        ({"clusterId": "cl-gcp"}, 240, "the job is stopped when that ends"),
        ({"clusterId": "gcp-lightning-public-prod"}, 240, "the job is stopped when that ends"),
        ({"clusterId": "cl-gcp", "spot": True}, None, "not a time limit"),
        ({"clusterId": "cl-gcp", "instanceName": "lit-l4-1"}, None, "not a time limit"),
        ({"clusterId": "cl-1"}, None, "not a time limit"),
        ({"clusterId": "unheard-of"}, None, "on GCP, the job is stopped when that ends"),
    ],
)
def test_on_gcp_a_job_ends_with_its_reservation(cloud, poll, api, spec, minutes, meaning):
    for name in ("job_train", "mmt_big_0", "mmt_big_1"):
        reserved = {"requestedRunDurationSeconds": "14400", "spot": False, "instanceName": "lit-h100-8"}
        cloud.jobs[name]["spec"] |= reserved | spec
    poll("jobs")
    cloud.fault = lambda request: request.path.endswith(("/clusters", "/accelerators")) and error(500, "boom")
    poll("jobs")
    for job in (api.job("job_train"), api.job("mmt_big")):
        assert (job["time_limit_minutes"], job["details"]["Machine reserved for"]) == (minutes, f"4 h ({meaning})")
        left = job["deadline"] and datetime.fromisoformat(job["deadline"]) - datetime.fromisoformat(job["started_at"])
        assert left == (minutes and timedelta(minutes=minutes))


def test_a_record_with_nothing_but_an_id(cloud, poll, api):
    bare = {"jobs": [{"id": "job_bare", "spec": None, "timings": None, "state": None}], "nextPageToken": None}
    cloud.fault = lambda request: (200, bare) if request.path == "/v1/projects/prj_02/jobs" else None
    poll("jobs")
    assert pick(api.job("job_bare"), "state", "gpus", "cost", "actions") == ("queued", None, None, ["rerun"])


@pytest.mark.parametrize(("newest_first", "later_pages"), [(True, 0), (False, 6)])
def test_history_is_not_paged_again_where_the_order_shows(cloud, poll, api, monkeypatch, newest_first, later_pages):
    cloud.newest_first = newest_first
    for number in range(150):
        cloud.add(f"job_past{number}", "completed", age=24 + number)
    cloud.add("job_long", "running", age=1000)
    poll("jobs")
    cloud.add("job_fresh", "pending", createdAt=ago())
    cloud.jobs["job_long"]["totalCost"] = 900.0
    cloud.requests.clear()
    poll("jobs")
    assert sum(map(cloud.is_later_page, cloud.requests)) == later_pages
    assert (api.job("job_fresh")["state"], api.job("job_long")["cost"]) == ("queued", 900.0)
    assert Job.objects.filter(state="succeeded").count() == 151
    assert not [request for request in cloud.requests if "job_past" in request.path]

    cloud.jobs["job_past149"].update(state="running", stoppedAt=None)
    monkeypatch.setattr(jobs, "FULL_READ_INTERVAL", timedelta())
    poll("jobs")
    assert api.job("job_past149")["state"] == "running"


def test_the_parts_of_an_ended_multi_machine_job_are_read_once(cloud, poll, api):
    cloud.clear()
    cloud.add_multi("mmt_past", machines=2, state="completed", age=5)
    poll("jobs")
    cloud.requests.clear()
    poll("jobs")
    assert pick(api.job("mmt_past"), "state", "gpus", "cost") == ("succeeded", 16, 10.0)
    assert all(request.param("standalone") for request in cloud.requests if request.path.endswith("/jobs"))


def test_a_multi_machine_job_in_other_words(cloud, poll, api):
    job = cloud.multi["mmt_big"]
    for word in ("MultiMachineJob_STATE_RUNNING", "Active"):
        job["state"] = word
        poll("jobs")
        assert pick(api.job("mmt_big"), "state", "native_state") == ("running", word)
    cloud.jobs["mmt_big_0"]["state"], cloud.jobs["mmt_big_1"]["state"] = "failed", "stopped"
    poll("jobs")
    assert api.job("mmt_big")["ended_at"] is None  # it may be retried
    job.update(state="Over", stoppedAt=ago())
    poll("jobs")
    assert api.job("mmt_big")["state"] == "failed"


@pytest.mark.parametrize(("state", "shown"), [("running", "running"), ("failed", "failed")])
def test_a_job_that_the_list_missed_is_asked_for(cloud, poll, api, monkeypatch, state, shown):
    poll("jobs")
    monkeypatch.setattr(jobs, "FULL_READ_INTERVAL", timedelta())
    cloud.jobs["job_wait"]["state"] = state
    cloud.fault = lambda request: (200, {}) if request.path == "/v1/projects/prj_02/jobs" else None
    poll("jobs")
    assert Job.objects.get(native_id="job_wait", missing_since=None).state == shown


@pytest.mark.parametrize(("path", "hidden"), [("/v1/projects/prj_02", "job_wait"), ("/v1/jobs/all", "mmt_big")])
def test_a_list_that_is_refused_stops_no_other(cloud, poll, api, browse, path, hidden):
    poll("jobs")
    refuse(cloud, path, 403)
    cloud.jobs["job_train"]["totalCost"] = 2.5
    poll("jobs")
    assert api.job("job_train")["cost"] == 2.5
    assert "are not shown" in cloud.feed("jobs").notices[0]
    assert Job.objects.get(native_id=hidden, ended_at=None, missing_since=None).last_seen_at
    poll()
    assert (api.job(hidden)["stale"], api.job("job_train")["stale"]) == (True, False)
    assert "could not be read in the latest poll" in words(browse("viewer").get(f"/jobs/{api.job(hidden)['id']}/"))
    assert words(browse("viewer").get("/jobs/")).count("not current") == 1


def test_projects_of_one_name_stay_apart(cloud, poll, api):
    cloud.projects["prj_02"]["name"] = "vision"
    poll("jobs", "quotas")
    assert api.job("job_wait")["project"] == api.quota("balance:prj_02")["subject"] == "vision (prj_02)"


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("lit-t4-1-small", (1, "T4")),
        ("lit-l40s-4", (4, "L40S")),
        ("lit-a100-80gb-2", (2, "A100 80GB")),
        ("lit-h200x-8", (8, "H200")),
        ("lit-rtx-6000-pro-1", (1, "RTX 6000 PRO")),
        ("data-prep-mid", (0, "")),
        ("lit-cpu-4", (None, "")),
    ],
)
def test_machine_names(name, gpus):
    assert schemas.machine_gpus(name) == gpus


def test_the_final_cost_of_a_job_beyond_the_first_page_is_taken(cloud, poll, api, monkeypatch):
    cloud.clear()
    cloud.newest_first = True
    for number in range(150):
        cloud.add(f"job_past{number}", "completed", age=2 + number / 10)
    cloud.add("job_long", "running", age=48, totalCost=90.0)
    poll("jobs")
    cloud.jobs["job_long"].update(state="completed", stoppedAt=ago())
    poll("jobs")
    assert api.job("job_long")["state"] == "succeeded"
    cloud.jobs["job_long"]["totalCost"] = 100.0
    monkeypatch.setattr(jobs, "COST_SETTLES", timedelta())
    monkeypatch.setattr(jobs, "FULL_READ_INTERVAL", timedelta())
    poll("jobs")
    assert api.job("job_long")["cost"] == 100.0


def test_a_cost_that_settles_late_is_taken_at_the_hourly_read(cloud, poll, api, monkeypatch):
    cloud.clear()
    cloud.add("job_long", "running", age=48, totalCost=90.0)
    poll("jobs")
    cloud.jobs["job_long"].update(state="completed", stoppedAt=ago(minutes=11))
    poll("jobs")
    cloud.jobs["job_long"]["totalCost"] = 100.0
    monkeypatch.setattr(jobs, "FULL_READ_INTERVAL", timedelta())
    poll("jobs")
    assert api.job("job_long")["cost"] == 100.0


def test_a_part_that_cannot_be_read_lowers_no_cost(cloud, poll, api):
    cloud.clear()
    cloud.add_multi("mmt_a", 2)
    parts = [job for job in cloud.jobs.values() if job.get("multiMachineJobId") == "mmt_a"]
    for part in parts:
        part["totalCost"] = 50.0
    poll("jobs")
    assert api.job("mmt_a")["cost"] == 100
    parts[0]["spec"] = "broken"
    poll("jobs")
    assert api.job("mmt_a")["cost"] == 100


def test_a_restart_keeps_its_hours(cloud, poll, api):
    cloud.clear()
    cloud.add("job_long", "running", age=48)
    poll("jobs")
    before = sum(hours().values())
    cloud.jobs["job_long"].update(restartCount=1, startedAt=ago(minutes=1))
    poll("jobs")
    assert sum(hours().values()) == pytest.approx(before, abs=0.1)


def test_an_absurd_cost_replaces_no_real_one(cloud, poll, api):
    cloud.clear()
    cloud.add("job_done", "completed", age=48, totalCost=90.0)
    poll("jobs")
    cloud.jobs["job_done"]["totalCost"] = 1e308
    poll("jobs")
    assert api.job("job_done")["cost"] == 90


def reported(cloud, native_id):
    return next(job for job in online_adapter(cloud.provider, 10).fetch("jobs").jobs if job.native_id == native_id)


def test_a_restart_vouches_only_for_the_time_since(cloud, poll):
    poll("jobs")
    assert reported(cloud, "job_train").stints is None
    cloud.jobs["job_train"].update(restartCount=1, startedAt=(again := ago(minutes=1)))
    assert [(it.start, it.end) for it in reported(cloud, "job_train").stints] == [(datetime.fromisoformat(again), None)]


def test_each_machine_counts_for_its_own_time(cloud):
    cloud.jobs["mmt_big_1"].update(state="failed", stoppedAt=(failed := ago(minutes=1)))
    stints = reported(cloud, "mmt_big").stints
    assert [(it.holding.gpus, it.end) for it in stints] == [(8, None), (8, datetime.fromisoformat(failed))]


def test_the_last_update_is_only_a_guess_at_the_end(cloud):
    cloud.jobs["job_done"].update(stoppedAt=None, updatedAt=ago(minutes=1))
    assert reported(cloud, "job_done").end_is_guessed
