import pytest
from django.db.models import Count
from django.utils import timezone

from dashboard.alerts.models import Alert
from dashboard.demo.backfill import Backfill, history_days, hourly, moment, report_of, sampled, store_ended
from dashboard.demo.simulation.hardware import DAY, HOUR, Scenario
from dashboard.demo.simulation.scheduler import World
from dashboard.demo.simulation.telemetry import read_card
from fleet.metrics import history
from fleet.metrics.frames import FleetColumn, GpuColumn
from fleet.metrics.history import Window
from fleet.models import Chunk, NodeInterval, Provider, Series
from jobs.models import Allocation, Attempt, GpuUse, Job
from jobs.sync.ingest import store_jobs
from jobs.usage.figures import unpacked
from jobs.usage.models import Total, UsageInterval, UsageRun

pytestmark = pytest.mark.embedded  # as the demo always is


@pytest.fixture
def backfill(connect, settings):
    settings.METRICS_RAW_HOURS, settings.METRICS_5MIN_DAYS = 2, 2
    return Backfill(connect(12).world.scenario)


def test_the_month_has_each_job_once_and_charts_without_gaps(backfill, poll):
    backfill.last_day()
    backfill.earlier_days()
    counts = [model.objects.count() for model in (Job, Attempt, GpuUse, Chunk, NodeInterval)]
    backfill.last_day()  # as after a crash
    backfill.earlier_days()
    assert [model.objects.count() for model in (Job, Attempt, GpuUse, Chunk, NodeInterval)] == counts
    week_ago = moment(backfill.now - 7 * DAY)
    then = NodeInterval.objects.filter(duplicate=False, started_at__lte=week_ago).exclude(ended_at__lte=week_ago)
    assert sum(then.values_list("gpus", flat=True)) == 12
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

    totals = [unpacked(total.keys, total.figures) for total in Total.objects.filter(cut="provider", monthly=1)]
    used, measured, held = (sum(item[name] for item in totals) for name in ("used", "measured", "held"))
    nodes = list(Series.objects.filter(machine__isnull=False))
    hours = [row for each in history.read(nodes, history.HOURLY, now - 30 * DAY, now).values() for row in each.values()]
    charted = sum(sum(row[2 * GpuColumn.UTIL_PCT.of(0) :: 2 * len(GpuColumn)]) for row in hours) / 100 * HOUR * 1000
    assert charted == pytest.approx(used * held / measured, rel=0.1)  # usage lacks the unmeasured and the running


def test_jobs_and_usage_are_stored_as_the_ordinary_store_would(backfill):
    def rows(model, *left_out):
        names = [field.name for field in model._meta.fields if field.name not in ("id", *left_out)]
        return list(model.objects.order_by("pk").values(*names))

    def stored():
        usage = rows(UsageInterval, "run", "seen", "measured", "used", "idle", "metered", "energy")
        return rows(Job, "observed_at"), rows(Attempt, "job"), rows(Allocation, "attempt"), usage

    def forget():
        Job.objects.all().delete()
        UsageRun.objects.all().delete()

    jobs = sorted(backfill.past.ended(backfill.now - 6 * DAY, backfill.now - 3 * DAY), key=lambda job: job.submitted)
    forget()
    store_ended(jobs)
    in_bulk = stored()
    assert len(in_bulk[-1]) >= len(jobs) > 20
    forget()
    for provider in Provider.objects.all():
        store_jobs(provider, [report_of(job) for job in jobs if job.platform == provider.name], timezone.now())
    assert [sorted(map(repr, table)) for table in stored()] == [sorted(map(repr, table)) for table in in_bulk]


def test_curves_are_what_the_sensors_would_have_read():
    world = World(Scenario(1_790_553_600, 12))
    start, end = world.now - 2 * DAY, world.now
    for lane in world.past.lanes:  # the idle holder's among them
        held, minutes = [(job, 0) for job in world.past.on(lane, start, end)], range(start, end, 60)
        cards = [
            read_card(lane.pool, next((job for job, _ in held if job.is_working(at)), None), 0, at) for at in minutes
        ]
        read = [(card.util_pct, card.memory_mib / 1024, card.temp_c, card.power_w) for card in cards]
        fine, _ = sampled(lane.pool, held, minutes)
        assert list(zip(*fine, strict=True)) == read
        for curve, means, peaks in zip(fine, *hourly(lane.pool, held, range(start, end, HOUR)), strict=True):
            by_hour, slack = [curve[first : first + 60] for first in range(0, len(curve), 60)], 0.07 * max(curve)
            assert means == pytest.approx([sum(hour) / 60 for hour in by_hour], abs=slack)
            assert all(peak >= max(hour) - 1 for peak, hour in zip(peaks, by_hour, strict=True))


def test_the_pages_show_the_examples(backfill, poll, browse):
    backfill.last_day()
    assert Alert.objects.get(kind="idle", job__name="interactive-debug").raised_at  # with no wait for another poll
    backfill.earlier_days()  # a weekend's last day has too few starts to say what is usual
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
