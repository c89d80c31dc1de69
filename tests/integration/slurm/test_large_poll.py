"""Change detection against the benchmarks' simulated Slurm, which is a process of its own."""

import pytest

from benchmarks.simulated_slurm import SimulatedSlurm
from fleet.models import Feed
from fleet.providers.slurm.jobs.reports import live_report
from jobs.models import Job
from jobs.sync import change_detection
from tests.jobs.sync.conftest import written

__all__ = ["written"]


@pytest.fixture
def read(monkeypatch):
    """The ids of the records that listings have made reports of."""
    ids = []
    monkeypatch.setattr(
        "fleet.providers.slurm.jobs.listing.live_report",
        lambda it, *more: ids.append(str(it.job_id)) or live_report(it, *more),
    )
    return ids


@pytest.mark.both_databases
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
