"""A poll writes, and even reads in full, only the jobs that changed. Skipping the rest never hides a change."""

import pytest

from fleet.models import Provider
from fleet.polling.engine import online_adapter
from fleet.providers.reports import Event
from fleet.providers.slurm import schemas
from fleet.providers.slurm.jobs.reasons import request_signature
from jobs.models import Job
from jobs.sync import change_detection, ingest
from tests.support.fake_slurm import boxed, job
from tests.support.scripted import server


def test_a_change_that_no_report_shows_writes_nothing(slurm, provider, poll, written):
    written()
    slurm.jobs = [job(1, cluster="renamed")]
    poll("jobs")
    assert written() == {}


def test_a_change_is_stored_after_a_store_that_failed(slurm, provider, poll, monkeypatch):
    slurm.jobs = [job(1, limit=300)]
    with monkeypatch.context() as broken:
        broken.setattr(ingest, "link_live_jobs", lambda: 1 / 0)
        poll("jobs")
    assert Job.objects.get().time_limit == 120
    poll("jobs")
    assert Job.objects.get().time_limit == 300


@pytest.mark.parametrize("meanwhile", [[job(1, "SUSPENDED")], []], ids=["changed", "missing"])
def test_a_record_seen_before_is_stored_again_after_another_worker_stored_something_else(
    slurm, provider, poll, monkeypatch, meanwhile
):
    with monkeypatch.context() as other_worker:
        other_worker.setattr(change_detection, "_seen_of", lambda provider_id: change_detection._Seen())
        slurm.jobs = meanwhile
        poll("jobs")
    assert Job.objects.get().state != "running"
    slurm.jobs = [job(1)]
    poll("jobs")
    assert Job.objects.values_list("state", "listed").get() == ("running", True)


def test_an_unchanged_job_learns_which_quota_holds_it_back(slurm, provider, poll):
    slurm.jobs = [job(2, "PENDING", state_reason="AssocGrpGRES")]
    poll("jobs")
    provider.refresh_from_db()
    record = online_adapter(provider, 30).cluster.rest.jobs(list).items[0]
    Provider.objects.update(facts=provider.facts | {"waits": {request_signature(record): "the-limit"}})
    poll("jobs")
    assert Job.objects.get(native_id="2").waits_on == "the-limit"


def test_a_record_with_an_impossible_value_keeps_its_notice(slurm, provider, poll):
    slurm.jobs = [job(1, start_time=boxed(schemas.NO_VALUE - 1))]
    for _ in range(2):
        poll("jobs")
        assert "started_at of 1" in provider.feeds.get(name="jobs").notices[0]


@pytest.mark.both_databases
def test_a_start_with_no_news_writes_nothing(script, poll, written):
    script.jobs = [server(events=(Event("Server requested"),))]
    poll("jobs", "progress")
    written()
    poll("progress")
    assert written() == {}
    script.jobs[0].events += (Event("Pulling"),)
    poll("progress")
    assert (written()["jobs_job"], len(Job.objects.get().messages)) == (1, 2)
