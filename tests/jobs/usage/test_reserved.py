"""Two nodes of four GPUs have been in service for 20 hours, and reserved from 10 hours ago to 2 hours ago."""

from datetime import timedelta

import pytest
from django.utils import timezone

from dashboard.reservation_requests.models import ReservationRequest
from dashboard.reservation_requests.use import earlier_use, use_by_request
from fleet.models import Condition, NodeInterval, Reservation
from jobs.models import Allocation, Attempt, Job
from jobs.usage.models import UsageInterval
from jobs.usage.reserved import reserved_use


@pytest.fixture
def ago():
    now = timezone.now()
    return lambda hours: now - timedelta(hours=hours)


@pytest.fixture
def row(provider, ago):
    Allocation.objects.all().delete()
    NodeInterval.objects.update(started_at=ago(20))
    times = {"starts_at": ago(10), "ends_at": ago(2)}
    return Reservation.records.create(provider=provider, name="r", nodes=["gpu01", "gpu02"], maintenance=False, **times)


@pytest.fixture
def hold(row, ago):
    def run(node, gpus, since, until=None):
        times = {"started_at": ago(since), "ended_at": until and ago(until)}
        Allocation.objects.create(attempt=Attempt.objects.get(), node=node, gpus=gpus, **times)

    return run


def use(row):
    return (found := reserved_use([row]).get(row.pk)) and pytest.approx(tuple(found), abs=0.05)


def test_only_what_is_held_on_its_nodes_in_its_time_counts(row, hold):
    hold("gpu01", 2, since=12, until=9)
    hold("gpu02", 1, since=5)
    hold("gpu02", 4, since=1)
    hold("gpu03", 4, since=9)
    assert use(row) == (64, 64 - 2 - 3)


def test_one_that_was_cancelled_ends_there(row, ago):
    row.ended_at = ago(9)
    row.save()
    assert use(row) == (8, 8)


def test_a_node_that_is_down_is_not_wasted(row):
    NodeInterval.objects.filter(node="gpu02").update(condition=Condition.DOWN)
    assert use(row) == (32, 32)


def test_a_job_with_no_size_by_node_is_split_evenly(row, hold):
    Job.objects.update(nodes=["gpu01", "gpu02"])
    Attempt.objects.update(gpus=6)
    hold("gpu01", None, since=4, until=3)
    hold("gpu02", None, since=4, until=3)
    assert use(row) == (64, 58)


@pytest.mark.parametrize("model, cards, used", [("a100", 0.25, 0.5), ("a100_1g.10gb", 1 / 7, 2)])
def test_shards_count_as_a_part_of_a_gpu_and_a_slice_as_its_whole_slot(row, hold, model, cards, used):
    assert UsageInterval.objects.update(model=model, devices=1, gpus=cards)
    hold("gpu01", 1, since=6, until=4)
    assert use(row) == (64, 64 - used)


def test_a_job_of_unknown_size_makes_it_unknown(row, hold):
    Attempt.objects.update(gpus=None)
    hold("gpu01", None, since=4)
    assert use(row) is None


def test_time_whose_jobs_are_not_polled_yet_is_left_out(row, provider, ago):
    provider.feeds.filter(name="jobs").update(succeeded_at=ago(9))
    assert use(row) == (8, 8)


def test_time_whose_jobs_are_pruned_is_left_out(row, ago, settings):
    settings.RETENTION_DAYS = 1
    NodeInterval.objects.update(started_at=ago(100))
    Reservation.records.update(starts_at=ago(90))
    assert use(row) == (22 * 8, 22 * 8)


@pytest.mark.parametrize("changes", [{"maintenance": True}, {"whole_nodes": False}, {"confirmed": False}])
def test_some_have_no_figure(row, changes):
    vars(row).update(changes)
    assert use(row) is None


def test_a_request_counts_every_stretch_of_its_reservation(row, provider, person, ago):
    asked = {"provider": provider, "gpus": 8, "starts_at": ago(10), "ends_at": ago(2), "reservation": row}
    request = ReservationRequest.objects.create(user=person("researcher"), **asked)
    Reservation.records.update(name=request.reservation_name)
    times = {"starts_at": ago(11), "ends_at": ago(10), "ended_at": ago(10)}
    Reservation.records.create(
        provider=provider, name=request.reservation_name, nodes=["gpu01"], maintenance=False, **times
    )
    assert use_by_request([request])[request.pk] == earlier_use(request) == pytest.approx((68, 68))
