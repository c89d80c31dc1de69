from dataclasses import replace

import pytest

from dashboard.demo.backfill import Backfill, store_ended
from dashboard.demo.simulation.hardware import DAY, H100, Scenario
from dashboard.demo.track_record import replay, store_track_record
from fleet.models import Provider
from jobs.queue.models import StoredForecast
from jobs.queue.outlook import track_record
from jobs.queue.worker import update_outlook

pytestmark = pytest.mark.embedded  # as the demo always is


def test_the_record_is_scored_from_the_replayed_forecasts(connect):
    backfill = Backfill(connect(320).world.scenario)
    store_ended(job for job in backfill.jobs if job.pool is H100 and job.ended > backfill.now - 9 * DAY)
    store_track_record(backfill.jobs, backfill.past.nodes[H100], backfill.now)
    campus = Provider.objects.get(name="campus")
    rows = list(StoredForecast.objects.values_list("made_at", "attempt__started_at", "start_p90"))
    assert len(rows) > 100 and all(made < start for made, start, _ in rows)
    update_outlook(campus)
    record = track_record()[campus.pk]
    assert record.p90_held == pytest.approx(sum(start <= bound for _, start, bound in rows) / len(rows), abs=0.05)
    assert record.scheduler.jobs > 30


def test_a_forecast_does_not_depend_on_what_came_after_it():
    backfill = Backfill(Scenario(1_790_553_600, 320))
    nodes = backfill.past.nodes[H100]
    first = next(replay(backfill.jobs, nodes, backfill.now))

    def delayed(job):
        later = {name: at + 600 for name in ("started", "ended") if (at := getattr(job, name)) > first.made_at}
        return replace(job, **later) if job.started - job.submitted > 30 else job

    other = next(replay(list(map(delayed, backfill.jobs)), nodes, backfill.now))
    assert other.job.started == first.job.started + 600 and other[1:] == first[1:]


def test_a_small_fleet_gets_none():
    backfill = Backfill(Scenario(1_790_553_600, 16))
    assert list(replay(backfill.jobs, [], backfill.now)) == []
