"""Series at three resolutions. Rollups are made as raw chunks are written, so nothing has to catch up later."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from django.conf import settings

from fleet.metrics.frames import HALF, SINGLE, Frames, pack, roll_up, unpack
from fleet.models import Chunk, Series
from fleet.rows import chunks, save_all


@dataclass(frozen=True)
class Tier:
    step: int  # seconds between frames; 0 for raw
    span: int  # seconds in a chunk, which covers whole frames of the next tier
    setting: str
    unit: int

    @property
    def kept(self) -> int:
        return int(getattr(settings, self.setting)) * self.unit


RAW = Tier(0, 600, "METRICS_RAW_HOURS", 3600)
FIVE_MINUTES = Tier(300, 3600, "METRICS_5MIN_DAYS", 86_400)
HOURLY = Tier(3600, 86_400, "METRICS_HOURLY_DAYS", 86_400)
TIERS = (RAW, FIVE_MINUTES, HOURLY)


def record(new: Mapping[Series, Frames]) -> None:
    """Adds raw frames, of any age. A frame that is already there stays as it is."""
    for batch in chunks(list(new)):
        closed: dict[Series, Frames] = {}
        for series in batch:
            frames = {**new[series], **unpack(series.pending)}
            newest = max(frames)
            opens = newest - newest % RAW.span
            series.pending = pack({at: row for at, row in frames.items() if at >= opens}, _number(series))
            if older := {at: row for at, row in frames.items() if at < opens}:
                closed[series] = older
        save_all(Series, batch)
        for tier, coarser in zip(TIERS, (*TIERS[1:], None), strict=True):
            whole = _merge(tier, closed)
            if coarser:
                closed = {series: roll_up(frames, coarser.step, raw=tier is RAW) for series, frames in whole.items()}


def _number(series: Series) -> str:
    return HALF if series.machine_id else SINGLE


def _merge(tier: Tier, new: dict[Series, Frames]) -> dict[Series, Frames]:
    """Writes the frames into their chunks, and returns all the frames of those chunks."""
    if not new:
        return {}
    starts = {at - at % tier.span for frames in new.values() for at in frames}
    found = Chunk.objects.filter(series__in=list(new), step=tier.step, start__in=starts)
    stored = {(chunk.series_id, chunk.start): chunk for chunk in found}
    whole: dict[Series, Frames] = defaultdict(dict)
    rows = []
    for series, frames in new.items():
        parts: dict[int, Frames] = defaultdict(dict)
        for at, values in frames.items():
            parts[at - at % tier.span][at] = values
        for start, part in parts.items():
            chunk = stored.get((series.pk, start)) or Chunk(series=series, step=tier.step, start=start, data=b"")
            merged = {**part, **unpack(chunk.data)} if tier is RAW else {**unpack(chunk.data), **part}
            chunk.data = pack(merged, _number(series))
            whole[series].update(merged)
            rows.append(chunk)
    save_all(Chunk, rows)
    return whole


def tier_for(start: int, step: int) -> Tier:
    """The coarsest tier that is fine enough for `step`, among those that still reach back to `start`."""
    reaching = [tier for tier in TIERS if time.time() - tier.kept <= start] or [HOURLY]
    return next((tier for tier in reversed(reaching) if tier.step <= step), reaching[0])


def read(series: Sequence[Series], tier: Tier, start: int, end: int) -> dict[int, Frames]:
    """By series id: the frames that lie wholly between the two times."""
    found: dict[int, Frames] = {}
    for item in series:
        pending = unpack(item.pending)
        found[item.pk] = roll_up(pending, tier.step, raw=True) if tier.step else pending
    stored = Chunk.objects.filter(series__in=series, step=tier.step, start__gt=start - tier.span, start__lte=end)
    for series_id, data in stored.values_list("series_id", "data"):
        found[series_id].update(unpack(data))
    last = end if end >= time.time() - 1 else end - tier.step
    return {pk: {at: row for at, row in frames.items() if start <= at <= last} for pk, frames in found.items()}


def prune() -> None:
    """A few series at a time, along their index, so that no statement runs long or holds up a poll."""
    now = int(time.time())
    ids = list(Series.objects.values_list("pk", flat=True))
    for first in range(0, len(ids), 50):
        for tier in TIERS:
            expired = Chunk.objects.filter(step=tier.step, start__lt=now - tier.kept - tier.span)
            expired.filter(series__in=ids[first : first + 50]).delete()
