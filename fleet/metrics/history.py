"""Readings over time: stored at three resolutions, and read back for charts and sparklines.

Rollups are made as raw chunks are written, so nothing has to catch up later.
"""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from django.conf import settings
from django.dispatch import Signal

from fleet.batches import give_way
from fleet.db import chunks, rewrite, save_all
from fleet.metrics.frames import (
    DOUBLE,
    HALF,
    SINGLE,
    Frames,
    Table,
    append_frame,
    known,
    mean,
    merge_frames,
    pack,
    pack_appendable,
    roll_up,
    unpack,
)
from fleet.models import Chunk, Series

PENDING_SPAN = 600  # short, since every poll rewrites these frames; whole frames of FIVE_MINUTES
LATE = 600  # seconds after which a frame is no longer a poll's, but history that is filled in

# Sent inside the transaction that records late frames of machines, with the epoch second `since` which they date.
past_recorded = Signal()

POINTS = 150  # on a chart
# A sparkline is the last hour of GPU use, small enough to keep on the row that a list shows.
SPARKLINE_POINTS = 30
SPARKLINE_STEP = 120

Points = list[float | None]


@dataclass(frozen=True)
class Tier:
    step: int  # seconds between frames; 0 for raw
    span: int  # seconds in a chunk, which covers whole frames of the next tier
    setting: str
    unit: int

    @property
    def kept(self) -> int:
        return int(getattr(settings, self.setting)) * self.unit


RAW = Tier(0, 1800, "METRICS_RAW_HOURS", 3600)
FIVE_MINUTES = Tier(300, 3600, "METRICS_5MIN_DAYS", 86_400)
HOURLY = Tier(3600, 86_400, "METRICS_HOURLY_DAYS", 86_400)
TIERS = (RAW, FIVE_MINUTES, HOURLY)


def record(new: Mapping[Series, Frames]) -> None:
    """Adds raw frames, of any age. A value that is already there stays as it is."""
    oldest = min((min(frames) for series, frames in new.items() if series.machine_id), default=math.inf)
    if oldest < time.time() - LATE:
        past_recorded.send(Series, since=oldest)
    for batch in chunks(list(new)):
        closed: dict[Series, Frames] = {}
        for series in batch:
            if older := _add_pending(series, new[series]):
                closed[series] = older
        rewrite(Series, ["pending"], [(series.pk, series.pending) for series in batch])
        for finer, tier, coarser in zip((None, *TIERS[:-1]), TIERS, (*TIERS[1:], None), strict=True):
            whole = _merge(tier, closed, finer)
            if coarser:
                closed = {series: _roll_up(tier, coarser, whole[series], added) for series, added in closed.items()}


def _add_pending(series: Series, new: Frames) -> Frames:
    """Returns the frames that are no longer pending."""
    if len(new) == 1 and (longer := append_frame(series.pending, *next(iter(new.items())), PENDING_SPAN)):
        series.pending = longer
        return {}
    frames = merge_frames(unpack(series.pending), new, raw=True)
    newest = max(frames)
    opens = newest - newest % PENDING_SPAN
    series.pending = pack_appendable({at: row for at, row in frames.items() if at >= opens}, _number_type(series))
    return {at: row for at, row in frames.items() if at < opens}


def _roll_up(tier: Tier, coarser: Tier, frames: Frames, added: Frames) -> Frames:
    """Only the coarser frames that the added ones change."""
    changed = {at // coarser.step for at in added}
    under = {at: row for at, row in frames.items() if at // coarser.step in changed}
    return roll_up(under, coarser.step, raw=tier is RAW)


def _number_type(series: Series) -> str:
    return HALF if series.machine_id else SINGLE


def _merge(tier: Tier, new: dict[Series, Frames], finer: Tier | None) -> dict[Series, Frames]:
    """Writes the frames into their chunks, and returns all the frames of those chunks.

    A new rollup replaces the stored one only while the finer tier still has everything that that was made from.
    """
    if not new:
        return {}
    starts = {at - at % tier.span for frames in new.values() for at in frames}
    found = Chunk.objects.filter(series__id__among=[series.pk for series in new], step=tier.step, start__in=starts)
    stored = {(chunk.series_id, chunk.start): chunk for chunk in found}
    whole: dict[Series, Frames] = defaultdict(dict)
    complete_from = time.time() - finer.kept if finer else math.inf
    rows = []
    for series, frames in new.items():
        parts: dict[int, Frames] = defaultdict(dict)
        for at, values in frames.items():
            parts[at - at % tier.span][at] = values
        for start, part in parts.items():
            chunk = stored.get((series.pk, start)) or Chunk(series=series, step=tier.step, start=start, data=b"")
            kept = {at: row for at, row in unpack(chunk.data).items() if at < complete_from or at not in part}
            merged = merge_frames(kept, part, raw=tier is RAW)
            chunk.data = pack(merged, _number_type(series))
            whole[series].update(merged)
            rows.append(chunk)
    rewrite(Chunk, ["data"], [(chunk.pk, chunk.data) for chunk in rows if chunk.pk])
    save_all(Chunk, [chunk for chunk in rows if not chunk.pk])
    return whole


def tier_for(start: int, step: int) -> Tier:
    """The coarsest tier that is fine enough for `step`, among those that still reach back to `start`."""
    reaching = [tier for tier in TIERS if time.time() - tier.kept <= start] or [HOURLY]
    return next((tier for tier in reversed(reaching) if tier.step <= step), reaching[0])


def read(series: Sequence[Series], tier: Tier, start: int, end: int) -> dict[int, Frames]:
    """By series id: the frames that lie wholly between the two times."""
    return {
        pk: {at: row for data in packed for at, row in unpack(data).items()}
        for pk, packed in _read_packed(series, tier, start, end).items()
    }


def read_tables(series: Sequence[Series], tier: Tier, start: int, end: int) -> dict[int, Table]:
    """The same as `read`, by column."""
    return {pk: Table(packed) for pk, packed in _read_packed(series, tier, start, end).items()}


def _read_packed(series: Sequence[Series], tier: Tier, start: int, end: int) -> dict[int, list[bytes]]:
    """Only the chunks at the edges, and those that pending frames belong in, are opened and packed again."""
    last = end if end >= time.time() - 1 else end - tier.step
    found: dict[int, dict[int, bytes]] = {item.pk: {} for item in series}
    stored = Chunk.objects.filter(series__in=series, step=tier.step, start__gt=start - tier.span, start__lte=end)
    for series_id, opens, data in stored.values_list("series_id", "start", "data"):
        found[series_id][opens] = bytes(data)
    for item in series:
        packed = found[item.pk]
        pending = roll_up(unpack(item.pending), tier.step, raw=True) if tier.step else unpack(item.pending)
        edges = {opens for opens in packed if opens < start or opens + tier.span > last}
        for opens in edges | {at - at % tier.span for at in pending}:
            frames = merge_frames(unpack(packed.get(opens, b"")), pending, raw=tier is RAW)
            within = range(max(start, opens), min(last + 1, opens + tier.span))
            packed[opens] = pack({at: row for at, row in frames.items() if at in within}, DOUBLE)
    return {pk: [packed[opens] for opens in sorted(packed)] for pk, packed in found.items()}


def prune() -> None:
    """A few series at a time, along their index, so that no statement runs long or holds up a poll."""
    now = int(time.time())
    ids = list(Series.objects.values_list("pk", flat=True))
    for first in range(0, len(ids), 50):
        give_way()
        for tier in TIERS:
            expired = Chunk.objects.filter(step=tier.step, start__lt=now - tier.kept - tier.span)
            expired.filter(series__in=ids[first : first + 50]).delete()


class Period(NamedTuple):
    start: float = -math.inf  # epoch
    end: float = math.inf
    gaps: tuple[tuple[float, float], ...] = ()  # without their ends

    def touches(self, first: float, last: float) -> bool:
        within_gap = any(left < first and last < back for left, back in self.gaps)
        return self.start <= last and first <= self.end and not within_gap


@dataclass(frozen=True)
class Line:
    label: str
    means: Points
    peaks: Points


class Window:
    """Series between two times, as evenly spaced points. A stretch with no reading is a gap, never a zero."""

    def __init__(self, series: Sequence[Series], start: int, end: int, interval: int) -> None:
        # A step shorter than the time between readings would show gaps where none was missed.
        wanted = max(60, 2 * interval, -(-(end - start) // POINTS))
        self.tier = tier_for(start, wanted)
        unit = self.tier.step or 60
        self.step = -(-wanted // unit) * unit
        self.start = start - start % self.step
        self.count = (min(end, int(time.time())) - self.start) // self.step + 1
        self._tables = read_tables(series, self.tier, start, end)
        self._rows = {pk: self._rows_by_point(table.times) for pk, table in self._tables.items()}
        self._outside: dict[Period, list[int]] = {}

    def _rows_by_point(self, times: list[int]) -> list[slice]:
        edges = (bisect_left(times, self.start + position * self.step) for position in range(self.count + 1))
        return [slice(first, end) for first, end in pairwise(edges)]

    def line(self, series: Series, column: int, label: str = "") -> Line:
        table, rows = self._tables[series.pk], self._rows[series.pk]
        means = _by_point(table.column(2 * column if self.tier.step else column), rows)
        peaks = _by_point(table.column(2 * column + 1), rows) if self.tier.step else means
        return Line(
            label,
            [sum(values) / len(values) if values else None for values in means],
            [(values[0] if len(values) == 1 else max(values)) if values else None for values in peaks],
        )

    def within(self, line: Line, period: Period | None) -> Line:
        """Without the points that lie wholly outside the period."""
        if period is None or period == Period():
            return line
        if period not in self._outside:
            starts = enumerate(range(self.start, self.start + self.count * self.step, self.step))
            self._outside[period] = [
                at for at, first in starts if not period.touches(first, math.nextafter(first + self.step, 0))
            ]
        means, peaks = line.means.copy(), line.peaks.copy()
        for position in self._outside[period]:
            means[position] = peaks[position] = None
        return Line(line.label, means, peaks)


def _by_point(values: list[float], rows: list[slice]) -> list[list[float]]:
    """The known values of each point. Most columns have no unknown value, or nothing else."""
    if not math.isnan(sum(values)):
        return [values[part] for part in rows]
    return [known(values[part]) for part in rows] if known(values) else [[]] * len(rows)


def _points(lines: Iterable[Points]) -> list[Sequence[float]]:
    """The lines' known values at each point."""
    points: Iterable[Any] = zip(*lines, strict=True)
    return [[value for value in point if value is not None] if None in point else point for point in points]


def averaged(label: str, lines: Sequence[Line], weights: Sequence[Line] | None = None) -> Line:
    peaks = [max(point, default=None) for point in _points(line.peaks for line in lines)]
    if not weights:
        return Line(label, [mean(point) if point else None for point in _points(line.means for line in lines)], peaks)
    means: Points = []
    for position in range(len(peaks)):
        pairs = (
            (line.means[position], weight.means[position] or 0) for line, weight in zip(lines, weights, strict=True)
        )
        rows = [(value, weight) for value, weight in pairs if value is not None]
        total = sum(weight for _, weight in rows)
        means.append(sum(value * weight for value, weight in rows) / total if total else None)
    return Line(label, means, peaks)


def summed(label: str, lines: Sequence[Line]) -> Line:
    """Peaks need not coincide, so a sum of several lines has none."""
    if len(lines) == 1:
        return Line(label, lines[0].means, lines[0].peaks)
    means: Points = [sum(point) if point else None for point in _points(line.means for line in lines)]
    return Line(label, means, [None] * len(means))


def sparkline_values(spark: dict[str, Any], moment: datetime) -> list[int | None]:
    behind = min(SPARKLINE_POINTS, max(0, int(moment.timestamp()) // SPARKLINE_STEP - spark.get("slot", 0)))
    return [*([None] * SPARKLINE_POINTS), *spark.get("values", []), *([None] * behind)][-SPARKLINE_POINTS:]


def advance_sparkline(spark: dict[str, Any], at: datetime, value: float) -> dict[str, Any]:
    slot = int(at.timestamp()) // SPARKLINE_STEP
    if spark.get("slot") == slot:
        values, count, total = spark["values"], spark["count"] + 1, spark["total"] + value
    else:
        values, count, total = sparkline_values(spark, at), 1, value
    return {"slot": slot, "count": count, "total": round(total, 1), "values": [*values[:-1], round(total / count)]}
