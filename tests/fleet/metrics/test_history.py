"""Readings over time: rollups, pruning, charts and sparklines."""

import math
import random
import time
from datetime import UTC, datetime

import pytest

from dashboard.charts import svg_path
from dashboard.tasks import prune
from fleet.metrics import history
from fleet.metrics.frames import machine_frame
from fleet.metrics.history import Window
from fleet.models import Chunk, Machine, Series
from fleet.providers.reports import HostReading
from tests.support.readings import card

YESTERDAY = int(time.time()) // 86_400 * 86_400 - 86_400


@pytest.fixture
def series(db):
    return Series.objects.create(machine=Machine.objects.create(site="hpc", key="n", name="n"))


def stored(series, tier):
    return history.read([series], tier, 0, int(time.time()))[series.pk]


@pytest.mark.parametrize("order", ["one by one", "backwards in windows", "twice"])
@pytest.mark.both_databases
def test_rollups_keep_mean_and_peak_however_the_readings_arrive(series, order):
    raw = {YESTERDAY + 30 * n: [100.0 if n == 7 else 20.0, math.nan if n % 2 else 8.0] for n in range(241)}
    times = sorted(raw)
    windows = {"one by one": [[at] for at in times], "backwards in windows": [times[133:], times[:133]]}
    for window in windows.get(order, [times, times]):
        history.record({series: {at: raw[at] for at in window}})
    assert len(stored(series, history.RAW)) == 241
    five, hourly = stored(series, history.FIVE_MINUTES), stored(series, history.HOURLY)
    assert (list(five[YESTERDAY]), list(five[YESTERDAY + 300])) == ([28, 100, 8, 8], [20, 20, 8, 8])
    assert list(hourly[YESTERDAY]) == pytest.approx([20 + 80 / 120, 100, 8, 8], rel=1e-3)
    assert sorted(hourly) == [YESTERDAY + hour * 3600 for hour in range(3)]


def test_each_tier_is_pruned_at_its_own_age(series):
    now = int(time.time())
    history.record({series: {now - days * 86_400: [float(days)] for days in (500, 100, 10, 1, 0)}})
    prune()
    ages = [sorted(row[0] for row in stored(series, tier).values()) for tier in history.TIERS]
    assert ages == [[0, 1], [0, 1, 10], [0, 1, 10, 100]]


@pytest.mark.parametrize(
    ("age", "length", "step"), [(0, 3600, 0), (0, 86_400, 300), (0, 365 * 86_400, 3600), (5 * 86_400, 3600, 300)]
)
def test_a_chart_reads_the_tier_that_suits_it_and_still_exists(series, age, length, step):
    end = int(time.time()) - age
    window = Window([series], end - length, end, 30)
    assert window.tier.step == step and window.count <= 152


def test_a_gap_is_drawn_as_a_gap(series):
    start = int(time.time()) // 60 * 60 - 600
    history.record({series: {start + offset: [50.0] for offset in (0, 30, 60, 240)}})
    points = Window([series], start, start + 299, 30).line(series, 0).means
    assert points == [50, 50, None, None, 50]
    assert svg_path(points, 100) == "M0 50h0L1 50M4 50h0"


def test_a_chart_follows_a_column_through_chunks_that_lack_it_and_into_pending_readings(series):
    first, step = YESTERDAY - 3 * 86_400, 86_400
    history.record({series: {first + day * step: [1.0, 10.0 + day][: 1 + day % 2] for day in range(4)}})
    history.record({series: {YESTERDAY + 30: [1.0, 17.0]}})
    line = Window([series], first, first + 150 * step, 30).line(series, 1)
    assert (line.means[:4], line.peaks[:4]) == ([None, 11, None, 15], [None, 11, None, 17])


def test_a_sparkline_has_gaps_too():
    def at(seconds):
        return datetime.fromtimestamp(YESTERDAY + seconds, UTC)

    line = {}
    for seconds, value in [(0, 10), (30, 30), (240, 80)]:
        line = history.advance_sparkline(line, at(seconds), value)
    assert history.sparkline_values(line, at(360))[-5:] == [None, 20, None, 80, None]


def test_a_backfill_only_adds_to_rollups_whose_raw_readings_have_expired(series):
    at = YESTERDAY - 9 * 86_400
    history.record({series: {at: [math.nan, 20.0], at + 30: [math.nan, 100.0], int(time.time()): [1.0]}})
    prune()
    history.record({series: {at: [5.0], at + 60: [5.0, 10.0]}})
    assert [list(stored(series, tier)[at]) for tier in history.TIERS[1:]] == [[5, 5, 60, 100]] * 2


def test_the_last_minutes_of_a_machine_reach_the_hourly_peak(series):
    history.record({series: {YESTERDAY: [60.0], YESTERDAY + 600: [95.0]}})
    assert stored(series, history.HOURLY)[YESTERDAY][1] == 95


def test_a_node_with_one_gpu_stays_well_within_24_bytes_a_reading(series):
    chance = random.Random(1)
    for at in range(YESTERDAY, YESTERDAY + 7201, 30):
        gpu = card(0, chance.randint(0, 100), mem_used_mib=chance.uniform(0, 81_000), power_w=chance.uniform(60, 700))
        host = HostReading(cpu_pct=chance.uniform(0, 100), mem_total_mib=1e6, mem_available_mib=chance.uniform(0, 1e6))
        history.record({series: {at: machine_frame([gpu], host)}})
    postgres_row = 200  # bytes, with both indexes
    assert sum(len(chunk.data) + postgres_row for chunk in Chunk.objects.all()) / 240 < 20
