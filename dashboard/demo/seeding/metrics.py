"""Past readings. Each stretch is written only at the resolutions that the demo still keeps of it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import add

from django.db import transaction

from dashboard.demo.providers import exporters_of
from dashboard.demo.seeding.bulk import insert
from dashboard.demo.seeding.curves import Curves, Held, hourly, sampled
from dashboard.demo.seeding.jobs import moment
from dashboard.demo.simulation.hardware import Node
from dashboard.demo.simulation.sensors import host_at
from dashboard.demo.simulation.work import Job
from fleet.db import save_all
from fleet.metrics import history
from fleet.metrics.frames import (
    HALF,
    SINGLE,
    UNKNOWN,
    Frames,
    GpuColumn,
    HostColumn,
    merge_frames,
    pack,
    roll_up,
    unpack,
)
from fleet.metrics.history import FIVE_MINUTES, HOURLY, RAW, Tier
from fleet.models import ChangeCounter, Chunk, Machine, Provider, Series

NODES_AT_A_TIME = 12
RAW_EVERY = 60

Packed = dict[tuple[Series, int], bytes]  # chunks, by series and start


def store_readings(nodes: Sequence[Node], jobs: Sequence[Job], start: int, end: int, finest: Tier) -> None:
    """Unless `finest` is raw, the two times are whole hours."""
    times = range(start, end, finest.step or RAW_EVERY)
    held: dict[tuple[Node, int], Held] = defaultdict(list)
    for job in jobs:
        if job.ready < end and (job.ended or end) > start:
            for rank, slot in enumerate(job.slots):
                held[slot].append((job, rank))
    read = hourly if finest is HOURLY else sampled
    for site in dict.fromkeys(node.pool.platform.site for node in nodes):
        provider = Provider.objects.get(name=exporters_of(site))
        found = Series.objects.filter(machine__site=site).select_related("machine")
        by_node = {series.machine.name: series for series in found if series.machine}
        here = [node for node in nodes if node.pool.platform.site == site and node.name in by_node]
        use, watts, gpus = [0.0] * len(times), [0.0] * len(times), sum(node.size for node in here)
        for first in range(0, len(here), NODES_AT_A_TIME):
            frames: dict[Series, Frames] = {}
            for node in here[first : first + NODES_AT_A_TIME]:
                cards = [read(node.pool, held[node, index], times) for index in range(node.size)]
                means, peaks = zip(*cards, strict=True)
                columns = _columns(node, means)
                highest = _columns(node, peaks) if finest is HOURLY else columns
                frames[by_node[node.name]] = _frames(times, columns, highest, finest)
                for card in means:
                    use = list(map(add, use, card[GpuColumn.UTIL_PCT]))
                    watts = list(map(add, watts, card[GpuColumn.POWER_W]))
            _write(provider, frames, finest)
        if gpus:
            fleet: Curves = [[gpus] * len(times), [total / gpus for total in use], [total / 1000 for total in watts]]
            series, _ = Series.objects.get_or_create(provider=provider)
            _write(provider, {series: _frames(times, fleet, fleet, finest)}, finest)
    ChangeCounter.bump("metrics")


def _columns(node: Node, cards: Sequence[Curves]) -> Curves:
    loads = [round(sum(uses) / node.size) for uses in zip(*(card[GpuColumn.UTIL_PCT] for card in cards), strict=True)]
    hosts = {load: [*map(round, host_at(node.name, load)), UNKNOWN, UNKNOWN] for load in set(loads)}
    of_host = map(list, zip(*(hosts[load] for load in loads), strict=True))
    return [*of_host, *(curve for card in cards for curve in card)]


def _frames(times: range, means: Curves, peaks: Curves, tier: Tier) -> Frames:
    columns = means if tier is RAW else [curve for pair in zip(means, peaks, strict=True) for curve in pair]
    return dict(zip(times, zip(*columns, strict=True), strict=True))


def _write(provider: Provider, frames: dict[Series, Frames], finest: Tier) -> None:
    packed = {} if finest is RAW else {finest: _packed(frames, finest)}
    if finest is FIVE_MINUTES:
        hours = {series: roll_up(each, HOURLY.step, raw=False) for series, each in frames.items()}
        packed[HOURLY] = _packed(hours, HOURLY)
    with transaction.atomic():
        provider.lock()
        if finest is RAW:
            current = Series.objects.filter(pk__in=[series.pk for series in frames])  # a poll may have added to them
            history.record({series: frames[series] for series in current})
            for series in (series for series in frames if series.machine_id):
                Machine.objects.filter(series=series).update(spark=_spark(frames[series]))
        for tier, chunks in packed.items():
            _add_chunks(tier, chunks)


def _packed(new: dict[Series, Frames], tier: Tier) -> Packed:
    parts: dict[tuple[Series, int], Frames] = {}
    for series, frames in new.items():
        for start, times in groupby(frames, lambda at: at - at % tier.span):
            parts[series, start] = {at: frames[at] for at in times}
    return {(series, start): pack(frames, _number(series)) for (series, start), frames in parts.items()}


def _number(series: Series) -> str:
    return HALF if series.machine_id else SINGLE


def _add_chunks(tier: Tier, packed: Packed) -> None:
    """What a stored chunk already has stays."""
    by_pk, starts = {series.pk: series for series, _ in packed}, {start for _, start in packed}
    stored = list(Chunk.objects.filter(series__in=list(by_pk), step=tier.step, start__in=starts))
    for chunk in stored:
        series = by_pk[chunk.series_id]
        added = unpack(packed.pop((series, chunk.start)))
        chunk.data = pack(merge_frames(unpack(chunk.data), added, raw=False), _number(series))
    save_all(Chunk, stored)
    keys, starts_in_order = [series.pk for series, _ in packed], [start for _, start in packed]
    insert(Chunk, series=keys, step=[tier.step] * len(packed), start=starts_in_order, data=list(packed.values()))


def _spark(frames: Frames) -> dict[str, object]:
    line: dict[str, object] = {}
    for at in sorted(frames)[-history.SPARKLINE_POINTS * history.SPARKLINE_STEP // RAW_EVERY :]:
        uses = frames[at][len(HostColumn) :: len(GpuColumn)]
        line = history.advance_sparkline(line, moment(at), sum(uses) / len(uses))
    return line
