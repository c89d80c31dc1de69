"""Series at three resolutions. Rollups are made as raw chunks are written, so nothing has to catch up later."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from django.conf import settings

from fleet.metrics.frames import DOUBLE, HALF, SINGLE, Frames, Table, appended, joined, loose, pack, roll_up, unpack
from fleet.metrics.rewriting import rewrite
from fleet.models import Chunk, Series
from fleet.rows import CHUNK, chunks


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
PENDING_SPAN = 600  # short, since every poll rewrites these frames; whole frames of FIVE_MINUTES


def record(new: Mapping[Series, Frames]) -> None:
    """Adds raw frames, of any age. A value that is already there stays as it is."""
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
    if len(new) == 1 and (longer := appended(series.pending, *next(iter(new.items())), PENDING_SPAN)):
        series.pending = longer
        return {}
    frames = joined(unpack(series.pending), new, raw=True)
    newest = max(frames)
    opens = newest - newest % PENDING_SPAN
    series.pending = loose({at: row for at, row in frames.items() if at >= opens}, _number(series))
    return {at: row for at, row in frames.items() if at < opens}


def _roll_up(tier: Tier, coarser: Tier, frames: Frames, added: Frames) -> Frames:
    """Only the coarser frames that the added ones change."""
    changed = {at // coarser.step for at in added}
    under = {at: row for at, row in frames.items() if at // coarser.step in changed}
    return roll_up(under, coarser.step, raw=tier is RAW)


def _number(series: Series) -> str:
    return HALF if series.machine_id else SINGLE


def _merge(tier: Tier, new: dict[Series, Frames], finer: Tier | None) -> dict[Series, Frames]:
    """Writes the frames into their chunks, and returns all the frames of those chunks.

    A new rollup replaces the stored one only while the finer tier still has everything that that was made from.
    """
    if not new:
        return {}
    starts = {at - at % tier.span for frames in new.values() for at in frames}
    found = Chunk.objects.filter(series__in=list(new), step=tier.step, start__in=starts)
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
            merged = joined(kept, part, raw=tier is RAW)
            chunk.data = pack(merged, _number(series))
            whole[series].update(merged)
            rows.append(chunk)
    rewrite(Chunk, ["data"], [(chunk.pk, chunk.data) for chunk in rows if chunk.pk])
    Chunk.objects.bulk_create([chunk for chunk in rows if not chunk.pk], CHUNK)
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
            frames = joined(unpack(packed.get(opens, b"")), pending, raw=tier is RAW)
            within = range(max(start, opens), min(last + 1, opens + tier.span))
            packed[opens] = pack({at: row for at, row in frames.items() if at in within}, DOUBLE)
    return {pk: [packed[opens] for opens in sorted(packed)] for pk, packed in found.items()}


def prune() -> None:
    """A few series at a time, along their index, so that no statement runs long or holds up a poll."""
    now = int(time.time())
    ids = list(Series.objects.values_list("pk", flat=True))
    for first in range(0, len(ids), 50):
        for tier in TIERS:
            expired = Chunk.objects.filter(step=tier.step, start__lt=now - tier.kept - tier.span)
            expired.filter(series__in=ids[first : first + 50]).delete()
