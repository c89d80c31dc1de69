"""A metrics cycle is stored in several transactions, between which other things happen."""

import time

import pytest
from django.db import connection

from fleet import batches
from fleet.metrics.frames import unpack
from fleet.models import Machine, Node, Series
from jobs.models import Attempt, GpuUse
from tests.jobs.sync.test_batches import Death, after, die
from tests.support.fake_slurm import job
from tests.support.readings import card

__all__ = ["after"]

CARDS = {name: [card(0), card(1)] for name in ("gpu01", "gpu02", "spare")}


@pytest.fixture
def two_jobs(provider, slurm, poll):
    began = {"submit_time": 1_700_000_000, "start_time": int(time.time()) - 3600}
    slurm.jobs = [job(5) | began, job(6, node="gpu02") | began]
    poll("jobs")


def samples():
    uses = GpuUse.objects.order_by("attempt__job__native_id")
    return [[summary.samples for summary in use.summaries] for use in uses]


@pytest.mark.both_databases
@pytest.mark.parametrize("stored", [0, 2, 5, 8, 9])
def test_the_next_cycle_is_whole_after_one_that_died(two_jobs, measure, after, stored):
    after(stored, die)
    with pytest.raises(Death):
        measure(CARDS, ago=60)
    before = samples()
    measure(CARDS)
    assert samples() == [[2, 2]] * len(before) + [[1, 1]] * (2 - len(before))
    assert sorted(Node.objects.current().values_list("name", "machine__name")) == [(name, name) for name in CARDS]
    assert all(unpack(series.pending) for series in Series.objects.all())


def test_a_job_that_is_deleted_between_two_batches_gets_no_summary(two_jobs, measure, after, monkeypatch):
    def delete_the_other():
        if GpuUse.objects.exists():
            Attempt.objects.filter(gpu_use=None).delete()

    monkeypatch.setattr(batches, "give_way", lambda **given: delete_the_other())
    measure(CARDS)
    connection.check_constraints()
    assert samples() == [[1, 1]]


def test_a_machine_that_another_provider_has_just_made_is_not_made_again(provider, measure, after):
    after(0, lambda: measure({"gpu01.example.org": [card(0)]}, name="other"))
    measure({"gpu01": [card(0)]})
    assert Machine.objects.count() == 1


@pytest.mark.both_databases
def test_readings_can_be_looked_into_although_they_are_text(measure):
    measure({"gpu01": [card(0, model='é "\\ card')]})
    first = Machine.objects.values_list("gpus__0__model", "gpus__0__mem_total_mib", "host").distinct()
    assert list(first) == [('é "\\ card', 81_920, None)]
