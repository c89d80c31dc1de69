"""Costs that settle late or are read in part, and hours across a restart."""

from datetime import timedelta

import pytest

from fleet.providers.lightning import jobs
from tests.jobs.usage.conftest import hours
from tests.standins.lightning import ago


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
