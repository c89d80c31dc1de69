import pytest
from django.utils import timezone

from dashboard.tasks import prune
from fleet.models import Provider
from fleet.providers.reports import WaitCause
from jobs.models import Attempt
from jobs.queue.blockers import find_blockers
from jobs.queue.models import StoredForecast
from jobs.queue.outlook import Comparison, Forecast, JobOutlook, TrackRecord, track_record
from jobs.queue.scoring import store_forecasts
from jobs.queue.snapshot import take_snapshot
from jobs.queue.worker import update_outlook
from tests.jobs.queue.cluster import DAY, HOUR, MINUTE, Cluster


@pytest.fixture
def cluster(script):
    return Cluster(Provider.objects.get())


def forecast_all(cluster, hours):
    snapshot = take_snapshot(cluster.provider)
    forecast = Forecast(cluster.now + hours * HOUR, cluster.now + 2 * hours * HOUR, "history")
    outlooks = {pk: JobOutlook("", it, forecast if it.in_line else None) for pk, it in find_blockers(snapshot).items()}
    store_forecasts(snapshot, outlooks, lambda: None)


def add(cluster, jobs, *, start=None, end=None, withdrawn=None, estimate=None, p90=3, limit=120, age=10 * HOUR):
    """Jobs that were forecast to start within an hour. Times are in hours from that forecast."""
    made = cluster.now - age
    start, end, withdrawn, estimate = (hours and made + hours * HOUR for hours in (start, end, withdrawn, estimate))
    state = "stopped" if end else "running" if start else "queued"
    times = {"submitted_at": made, "started_at": start, "ended_at": end}
    cluster.store(*(cluster.report(state=state, time_limit=limit, **times) for _ in range(jobs)))
    forecast = {"made_at": made, "start_p50": made + HOUR, "start_p90": made + p90 * HOUR, "time_limit": 120}
    StoredForecast.objects.bulk_create(
        StoredForecast(provider=cluster.provider, attempt=it, estimate=estimate, withdrawn_at=withdrawn, **forecast)
        for it in Attempt.objects.filter(forecast=None)
    )


def record(cluster):
    update_outlook(cluster.provider)
    return track_record().get(cluster.provider.pk)


@pytest.mark.both_databases
def test_an_attempt_keeps_its_first_forecast_and_the_schedulers_first_estimate(cluster):
    cluster.submit("1")
    forecast_all(cluster, 1)
    for hours in (5, 6):
        cluster.submit("1", estimated_start=cluster.now + hours * HOUR)
        forecast_all(cluster, hours)
    stored = StoredForecast.objects.get()
    assert (stored.start_p50, stored.estimate) == (cluster.now + HOUR, cluster.now + 5 * HOUR)
    cluster.run("n1", native_id="1")
    cluster.submit("1", submitted_at=cluster.now, restarts=1, attempt="1")
    forecast_all(cluster, 9)
    assert [it.start_p50 - cluster.now for it in StoredForecast.objects.order_by("pk")] == [HOUR, 9 * HOUR]


def test_an_estimate_that_comes_much_later_is_not_compared(cluster):
    cluster.submit("1")
    forecast_all(cluster, 1)
    StoredForecast.objects.update(made_at=cluster.now - 11 * MINUTE)
    cluster.submit("1", estimated_start=cluster.now + HOUR)
    forecast_all(cluster, 1)
    assert StoredForecast.objects.get().estimate is None


@pytest.mark.parametrize("change", [{"wait": {"cause": WaitCause.HELD, "held_by": "owner"}}, {"time_limit": 60}])
def test_a_hold_or_another_limit_withdraws_the_forecast_for_good(cluster, change):
    for fields in ({}, change):
        cluster.submit("1", **fields)
        forecast_all(cluster, 1)
    released = timezone.now()
    cluster.submit("1")
    forecast_all(cluster, 2)
    assert cluster.now <= StoredForecast.objects.get().withdrawn_at < released


def test_few_forecasts_are_not_enough_history(cluster):
    assert record(cluster) is None
    add(cluster, 29, start=0.5)
    assert record(cluster) == TrackRecord(28, 29)


@pytest.mark.both_databases
def test_jobs_that_waited_past_their_bound_are_misses_whatever_became_of_them(cluster):
    add(cluster, 20, start=0.5)
    add(cluster, 12, start=2)
    add(cluster, 2, start=4)
    add(cluster, 2)
    add(cluster, 2, end=4)
    add(cluster, 2, withdrawn=4, start=5)
    assert record(cluster) == TrackRecord(28, 40, 0.5, 0.8, 45 * 60)


def test_what_cannot_be_judged_does_not_count(cluster):
    add(cluster, 15, start=0.5)
    add(cluster, 15, start=4)
    expected = record(cluster)
    assert (expected.forecasts, expected.p90_held) == (30, 0.5)
    add(cluster, 5, start=0.5, p90=11)  # its fellows that are late would not count yet either
    add(cluster, 5, start=0.5, age=29 * DAY)
    add(cluster, 5, end=0.5)
    add(cluster, 5, withdrawn=0.5, start=9)
    add(cluster, 5, start=0.5, limit=60)  # shortened, and started at once
    assert record(cluster) == expected


def test_the_scheduler_is_compared_on_the_jobs_that_it_gave_an_estimate_for(cluster):
    add(cluster, 40, start=0.5)
    add(cluster, 24, start=2, estimate=6)
    assert record(cluster).scheduler is None
    add(cluster, 6, start=4, estimate=2)
    assert record(cluster).scheduler == Comparison(30, 3600, 4 * 3600, 0.8, 0.8)


def test_old_forecasts_are_pruned_unless_their_jobs_still_wait(cluster):
    add(cluster, 1, start=1, age=91 * DAY)
    add(cluster, 2, age=91 * DAY)
    add(cluster, 4, start=1, age=89 * DAY)
    prune()
    assert StoredForecast.objects.count() == 6
