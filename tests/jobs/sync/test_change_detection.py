"""A poll writes, and even reads in full, only the jobs that changed. Skipping the rest never hides a change."""

from collections import Counter

import pytest
from django.db import connection

from benchmarks.simulated_slurm import SimulatedSlurm
from fleet.models import Feed, Provider
from fleet.polling.engine import online_adapter
from fleet.providers.reports import Event
from fleet.providers.slurm import schemas
from fleet.providers.slurm.jobs import live_report, request_signature
from jobs.models import Job
from jobs.sync import change_detection, ingest
from tests.support.fake_slurm import boxed, job
from tests.support.scripted import server

TABLES = ("jobs_job", "jobs_attempt", "jobs_allocation", "jobs_jobevent", "fleet_node", "fleet_changecounter")


@pytest.fixture
def written(db):
    """Gives the rows written to each table since it was last called, as the database counts them."""
    cursor, last = connection.cursor(), [Counter()]
    query = "SELECT relname, n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_xact_user_tables"
    if connection.vendor == "sqlite":
        query = "SELECT name, count(*) FROM writes GROUP BY name"
        cursor.execute("CREATE TEMP TABLE writes (name)")
        for table in TABLES:
            for verb in ("INSERT", "UPDATE", "DELETE"):
                note = f"INSERT INTO writes VALUES ('{table}')"
                cursor.execute(f"CREATE TEMP TRIGGER {table}_{verb} AFTER {verb} ON {table} BEGIN {note}; END")

    def since():
        cursor.execute(query)
        before, last[0] = last[0], Counter({name: rows for name, rows in cursor.fetchall() if name in TABLES})
        return last[0] - before

    since()  # PostgreSQL's counts include earlier transactions that it has not yet handed in
    return since


@pytest.fixture
def read(monkeypatch):
    """The ids of the records that listings have made reports of."""
    ids = []
    monkeypatch.setattr(
        "fleet.providers.slurm.jobs.live_report", lambda it, waits: ids.append(str(it.job_id)) or live_report(it, waits)
    )
    return ids


def test_a_poll_writes_only_the_jobs_that_changed(add_provider, poll, written, read):
    with SimulatedSlurm(jobs=500, nodes=50) as slurm:
        add_provider(slurm.settings)
        poll("jobs", "nodes")
        assert written()["jobs_job"] == 502
        before, read[:] = {row["native_id"]: row for row in Job.objects.values()}, []

        poll("jobs")
        changed = set(slurm.changed())
        assert written()["jobs_job"] == len(changed) == 10
        assert {row["native_id"] for row in Job.objects.values() if row != before.get(row["native_id"])} == changed
        assert set(read) == changed - set(Job.objects.filter(listed=False).values_list("native_id", flat=True))

        slurm.set_churn(0)
        poll("nodes")
        assert 0 < written()["fleet_node"] <= 8
        for restarted in (False, True):
            read.clear()
            poll("jobs", "nodes")
            assert (written(), len(read)) == ({}, 502 if restarted else 0)
            change_detection._seen_of.cache_clear()
    assert Job.objects.filter(listed=True, missing_since=None).count() == 502
    assert not Feed.objects.exclude(error="", notices=[]).exists()


def test_a_change_that_no_report_shows_writes_nothing(slurm, provider, poll, written):
    written()
    slurm.jobs = [job(1, cluster="renamed")]
    poll("jobs")
    assert written() == {}


def test_a_change_is_stored_after_a_store_that_failed(slurm, provider, poll, monkeypatch):
    slurm.jobs = [job(1, limit=300)]
    with monkeypatch.context() as broken:
        broken.setattr(ingest, "join_workloads", lambda site: 1 / 0)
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
    record = online_adapter(provider, 30).cluster.rest.jobs().items[0]
    Provider.objects.update(facts=provider.facts | {"waits": {request_signature(record): "the-limit"}})
    poll("jobs")
    assert Job.objects.get(native_id="2").waits_on == "the-limit"


def test_a_record_with_an_impossible_value_keeps_its_notice(slurm, provider, poll):
    slurm.jobs = [job(1, start_time=boxed(schemas.NO_VALUE - 1))]
    for _ in range(2):
        poll("jobs")
        assert "started_at of 1" in provider.feeds.get(name="jobs").notices[0]


def test_a_start_with_no_news_writes_nothing(script, poll, written):
    script.jobs = [server(events=(Event("Server requested"),))]
    poll("jobs", "progress")
    written()
    poll("progress")
    assert written() == {}
    script.jobs[0].events += (Event("Pulling"),)
    poll("progress")
    assert (written()["jobs_job"], len(Job.objects.get().messages)) == (1, 2)
