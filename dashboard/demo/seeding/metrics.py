"""Past readings. Each stretch is written only at the resolutions that the demo still keeps of it."""

from collections import defaultdict
from collections.abc import Sequence
from operator import add

from django.db import transaction

from dashboard.demo.providers import exporters_of
from dashboard.demo.seeding.curves import Curves, Held, hourly, sampled
from dashboard.demo.seeding.jobs import moment
from dashboard.demo.simulation.hardware import Node
from dashboard.demo.simulation.sensors import host_at
from dashboard.demo.simulation.work import Job
from fleet.metrics import history, spark
from fleet.metrics.columns import GpuColumn, HostColumn
from fleet.metrics.frames import HALF, SINGLE, UNKNOWN, Frames, joined, pack, roll_up, unpack
from fleet.metrics.history import FIVE_MINUTES, HOURLY, RAW, Tier
from fleet.models import ChangeCounter, Chunk, Machine, Provider, Series
from fleet.rows import save_all

NODES_AT_A_TIME = 12
RAW_EVERY = 60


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
        ids = dict(Series.objects.filter(machine__site=site).values_list("machine__name", "pk"))
        here = [node for node in nodes if node.pool.platform.site == site and node.name in ids]
        use, watts, gpus = [0.0] * len(times), [0.0] * len(times), sum(node.size for node in here)
        for first in range(0, len(here), NODES_AT_A_TIME):
            frames: dict[int, Frames] = {}
            for node in here[first : first + NODES_AT_A_TIME]:
                cards = [read(node.pool, held[node, index], times) for index in range(node.size)]
                means, peaks = zip(*cards, strict=True)
                columns = _columns(node, means)
                highest = _columns(node, peaks) if finest is HOURLY else columns
                frames[ids[node.name]] = _frames(times, columns, highest, finest)
                for card in means:
                    use = list(map(add, use, card[GpuColumn.UTIL_PCT]))
                    watts = list(map(add, watts, card[GpuColumn.POWER_W]))
            _write(provider, frames, finest)
        if gpus:
            fleet: Curves = [[gpus] * len(times), [total / gpus for total in use], [total / 1000 for total in watts]]
            series, _ = Series.objects.get_or_create(provider=provider)
            _write(provider, {series.pk: _frames(times, fleet, fleet, finest)}, finest)
    ChangeCounter.bump("metrics")


def _columns(node: Node, cards: Sequence[Curves]) -> Curves:
    loads = [round(sum(uses) / node.size) for uses in zip(*(card[GpuColumn.UTIL_PCT] for card in cards), strict=True)]
    hosts = {load: [*map(round, host_at(node.name, load)), UNKNOWN, UNKNOWN] for load in set(loads)}
    of_host = map(list, zip(*(hosts[load] for load in loads), strict=True))
    return [*of_host, *(curve for card in cards for curve in card)]


def _frames(times: range, means: Curves, peaks: Curves, tier: Tier) -> Frames:
    columns = means if tier is RAW else [curve for pair in zip(means, peaks, strict=True) for curve in pair]
    return dict(zip(times, zip(*columns, strict=True), strict=True))


def _write(provider: Provider, frames: dict[int, Frames], finest: Tier) -> None:
    rolled = {} if finest is RAW else {finest: frames}
    if finest is FIVE_MINUTES:
        rolled[HOURLY] = {pk: roll_up(each, HOURLY.step, raw=False) for pk, each in frames.items()}
    with transaction.atomic():
        provider.lock()
        series = list(Series.objects.filter(pk__in=list(frames)).select_related("machine"))
        if finest is RAW:
            history.record({item: frames[item.pk] for item in series})
            for item in series:
                if item.machine:
                    _fill_spark(item.machine, frames[item.pk])
        for tier, by_series in rolled.items():
            _add_chunks(tier, {item: by_series[item.pk] for item in series})


def _add_chunks(tier: Tier, new: dict[Series, Frames]) -> None:
    parts: dict[tuple[Series, int], Frames] = defaultdict(dict)
    for series, frames in new.items():
        for at, values in frames.items():
            parts[series, at - at % tier.span][at] = values
    found = Chunk.objects.filter(series__in=list(new), step=tier.step, start__in={start for _, start in parts})
    stored = {(chunk.series_id, chunk.start): chunk for chunk in found}
    chunks = []
    for (series, start), frames in parts.items():
        chunk = stored.get((series.pk, start)) or Chunk(series=series, step=tier.step, start=start, data=b"")
        chunk.data = pack(joined(unpack(chunk.data), frames, raw=False), HALF if series.machine_id else SINGLE)
        chunks.append(chunk)
    save_all(Chunk, chunks)


def _fill_spark(machine: Machine, frames: Frames) -> None:
    line: dict[str, object] = {}
    for at in sorted(frames)[-spark.POINTS * spark.STEP // RAW_EVERY :]:
        uses = frames[at][len(HostColumn) :: len(GpuColumn)]
        line = spark.advance(line, moment(at), sum(uses) / len(uses))
    Machine.objects.filter(pk=machine.pk).update(spark=line)
