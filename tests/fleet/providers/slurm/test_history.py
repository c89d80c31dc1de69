"""Importing accounting's records."""

import json
from collections import Counter
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.utils import timezone

from fleet.models import Feed
from jobs.models import Job
from jobs.usage.reports import itemised
from jobs.usage.selections import Selection
from tests.support.fake_slurm import NOW, boxed, job, on_nodes, past_job

DAY = 86_400


@pytest.fixture(autouse=True)
def accounting_at_now(monkeypatch):
    monkeypatch.setattr("fleet.providers.slurm.jobs.history.time", SimpleNamespace(time=lambda: NOW))


def real_records(release):
    """Moved in time so that they ended an hour ago."""
    records = json.loads(Path(__file__).with_name(f"slurm-{release}-requeued-resized.json").read_text())
    shift = NOW - 3600 - max(record["time"]["end"] for record in records)
    for record in records:
        record["time"] |= {name: record["time"][name] + shift for name in ("submission", "start", "end")}
    return records


HELD = {"2411": {"23": 287, "24": 506, "32": 113}, "2605": {"23": 289, "24": 504, "32": 118}}  # GPU-seconds
RELEASES = pytest.mark.parametrize("release", HELD)


def held():
    today, seconds = timezone.localdate(), Counter()
    for run, *_, line in itemised(Selection(today - timedelta(days=30), today)):
        seconds[run.native_id] += round(3600 * line.gpu_hours)
    return seconds


def stored():
    return sorted((row.native_id, row.state, row.attempts.count()) for row in Job.objects.all())


def upgrade():
    import_module("jobs.migrations.0003_read_slurm_history_again").rewind(apps, None)


@RELEASES
def test_requeued_and_resized_runs_are_imported(release, slurm, add_provider, poll):
    slurm.history = real_records(release)
    add_provider(slurm.settings())
    poll("history")
    assert held() == HELD[release]
    assert stored() == [("23", "stopped", 2), ("24", "stopped", 1), ("32", "stopped", 2)]


@RELEASES
@pytest.mark.both_databases
def test_the_upgrade_adds_the_runs_that_were_left_out(release, slurm, add_provider, poll):
    older = past_job(9, submitted=NOW - 9000, start=NOW - 9000, end=NOW - 8000)
    slurm.history = [older, *(record for record in real_records(release) if len(record["state"]["current"]) == 1)]
    add_provider(slurm.settings())
    poll("history")
    slurm.history = [older, *real_records(release)]
    poll("history")
    assert held()["23"] < HELD[release]["23"]
    for _ in range(2):
        upgrade()
        poll("history")
        assert held() == HELD[release] | {"9": 2000}
        assert [row[:2] for row in stored()] == [
            ("23", "stopped"),
            ("24", "stopped"),
            ("32", "stopped"),
            ("9", "succeeded"),
        ]


def test_the_upgrade_does_not_count_a_watched_resize_twice(slurm, add_provider, poll):
    submitted, start, resized, end = NOW - 5000, NOW - 4000, NOW - 3000, NOW - 2000
    times = {"submit_time": boxed(submitted), "start_time": boxed(start)}
    last = past_job(1, submitted=resized, start=resized, end=end)
    first = past_job(1, "PENDING+RESIZING", submitted=submitted, start=start, end=resized, nodes="gpu[01-02]")
    first["tres"]["allocated"][0]["count"] = 4
    add_provider(slurm.settings())
    for jobs in ([job(1, **times, **on_nodes(2))], [job(1, "COMPLETED", **times, end_time=boxed(end))], []):
        slurm.jobs = jobs
        poll("jobs")
    slurm.history = [last]
    poll("history")
    slurm.history = [first, last]
    upgrade()
    poll("history")
    assert (held(), stored()) == ({"1": 4 * 1000 + 2 * 1000}, [("1", "succeeded", 1)])


def test_a_revoked_sibling_in_a_federation_has_ended(slurm, add_provider, poll, api):
    slurm.history = [past_job(5, "PENDING+REVOKED", nodes="None assigned")]
    add_provider(slurm.settings())
    poll("history")
    assert (api.job(5)["state"], api.job(5)["native_state"]) == ("stopped", "REVOKED")


@pytest.mark.parametrize("widest", [7 * DAY, 3600])
def test_the_window_narrows_to_what_accounting_allows(widest, slurm, add_provider, poll):
    ends = [NOW - int(days * widest / 7) for days in (28, 15, 1)]
    slurm.history = [past_job(n, submitted=end - 99, start=end - 90, end=end) for n, end in enumerate(ends, 1)]
    slurm.widest_query = widest
    provider = add_provider(slurm.settings(history_days=max(1, 30 * widest // (7 * DAY))))
    poll("history")
    assert (Job.objects.count(), Feed.objects.get(name="history").error) == (3, "")
    provider.refresh_from_db()
    provider.facts["history_until"] = NOW - 4 * widest  # as after an outage
    provider.save()
    refused = slurm.refused_queries
    poll("history")
    assert slurm.refused_queries == refused > 0


@pytest.mark.parametrize("every", [60, 3600], ids=["each minute", "each hour"])
def test_records_that_reach_accounting_after_its_outage_are_found(every, slurm, add_provider, poll, monkeypatch):
    def read(at):
        monkeypatch.setattr("fleet.providers.slurm.jobs.history.time", SimpleNamespace(time=lambda: at))
        poll("history")

    slurm.history, back = [], NOW - 4 * 3600
    add_provider(slurm.settings())
    read(NOW - DAY)
    read(back)  # it answers, but the controller has not sent its backlog yet
    slurm.history = [past_job(1, submitted=NOW - 80_000, start=NOW - 80_000, end=NOW - 79_000)]
    for at in range(back + every, back + 900 + 2 * every, every):
        read(at)
    assert held() == {"1": 2000}
    slurm.history += [past_job(2, submitted=NOW - 70_000, start=NOW - 70_000, end=NOW - 69_000)]
    read(at + every)
    assert Job.objects.count() == 1  # that day is not read over and over


def test_a_limit_that_no_window_meets_is_named(slurm, add_provider, poll):
    slurm.widest_query = 600
    add_provider(slurm.settings())
    poll("history")
    assert "MaxQueryTimeRange" in Feed.objects.get(name="history").error


def test_a_job_that_ends_while_suspended_is_found_before_the_window(slurm, add_provider, poll):
    times = {"submitted": NOW - 9000, "start": NOW - 8000}
    slurm.history = [past_job(number, "SUSPENDED", end=0, **times) for number in (1, 2, 3)]
    add_provider(slurm.settings())
    poll("history")
    slurm.history = [past_job(1, "CANCELLED", end=NOW - 7000, **times), slurm.history[1]]
    poll("history")
    poll("history")
    assert (held(), Feed.objects.get(name="history").error) == ({"1": 2000}, "")
    asked = [route for route, _ in slurm.requests if "slurmdb/job/" in route]
    assert asked == ["GET slurmdb/job/1", "GET slurmdb/job/3"]
