import pytest
from django.db.models import Count

from dashboard.demo.seeding.backfill import Backfill, history_days
from dashboard.demo.simulation.scenario import DAY, HOUR
from fleet.metrics.columns import FleetColumn
from fleet.metrics.lines import Window
from fleet.models import Chunk, Series
from jobs.models import Attempt, GpuUse, Job


@pytest.fixture
def backfill(connect, settings):
    settings.METRICS_RAW_HOURS, settings.METRICS_5MIN_DAYS = 2, 2
    return Backfill(connect(12).world.scenario)


def test_the_month_has_each_job_once_and_charts_without_gaps(backfill, poll):
    backfill.last_day()
    counts = [model.objects.count() for model in (Job, Attempt, GpuUse, Chunk)]
    backfill.last_day()  # as after a crash
    assert [model.objects.count() for model in (Job, Attempt, GpuUse, Chunk)] == counts
    backfill.earlier_days()
    poll()
    now = backfill.now
    ended = Job.objects.exclude(ended_at=None)
    assert ended.count() == len(list(backfill.past.ended(now - 30 * DAY, now))) + 1  # the server that failed
    assert not Job.objects.annotate(runs=Count("attempts")).exclude(runs=1).exists()
    assert 0.8 < ended.filter(attempts__gpu_use__isnull=False).count() / ended.count() < 1
    fleet = Series.objects.get(provider__name="campus-metrics")
    for span in (HOUR, DAY, 7 * DAY, 29 * DAY):
        line = Window([fleet], now - span, now - 60, 15).line(fleet, FleetColumn.UTIL_PCT)
        assert None not in line.means[1:-1]
        assert 0 < max(line.means[1:-1]) <= 100


def test_the_pages_tell_the_stories(backfill, poll, browse):
    backfill.last_day()
    poll()
    client = browse("admin")
    overview = client.get("/").text
    for words in ("interactive-debug", "6 h 2", "XID 74", "driver-upgrade"):
        assert words in overview
    assert "usually takes" in client.get("/servers/").text
    for provider in ("campus", "cloud", "notebooks"):
        job = Job.objects.filter(provider__name=provider, listed=False).earliest("submitted_at")
        assert job.name in client.get(f"/jobs/{job.pk}/").text


def test_only_a_large_fleet_gets_a_shorter_history():
    assert [history_days(gpus) for gpus in (4, 1000, 2000, 16_000)] == [30, 30, 15, 2]
