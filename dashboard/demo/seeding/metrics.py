"""Past readings. Each stretch is written only at the resolutions that the demo still keeps of it."""

from collections import defaultdict
from collections.abc import Iterator

from django.db import transaction

from dashboard.demo.providers import exporters_of
from dashboard.demo.seeding.jobs import moment
from dashboard.demo.simulation.hardware import Node
from dashboard.demo.simulation.past import Lane, Past
from dashboard.demo.simulation.sensors import Card, read_card, read_host
from fleet.metrics import history, spark
from fleet.metrics.columns import GpuColumn, HostColumn
from fleet.metrics.frames import HALF, SINGLE, UNKNOWN, Frames, joined, pack, roll_up, unpack
from fleet.metrics.history import FIVE_MINUTES, HOURLY, RAW, Tier
from fleet.models import ChangeCounter, Chunk, Machine, Provider, Series
from fleet.rows import save_all

NODES_AT_A_TIME = 12
_SAMPLED_EVERY = {RAW: 60, FIVE_MINUTES: 300, HOURLY: 1800}


def store_readings(past: Past, start: int, end: int, finest: Tier) -> None:
    """Unless `finest` is raw, the two times are whole hours."""
    times = range(start, end, _SAMPLED_EVERY[finest])
    lanes: dict[Node, list[Lane]] = defaultdict(list)
    for lane in past.lanes:
        for node in dict.fromkeys(node for node, _ in lane.slots):
            lanes[node].append(lane)
    for site in dict.fromkeys(pool.platform.site for pool in past.nodes):
        provider = Provider.objects.get(name=exporters_of(site))
        ids = dict(Series.objects.filter(machine__site=site).values_list("machine__name", "pk"))
        nodes = [node for node in lanes if node.pool.platform.site == site and node.name in ids]
        use, watts, gpus = [0] * len(times), [0] * len(times), sum(node.size for node in nodes)
        for first in range(0, len(nodes), NODES_AT_A_TIME):
            frames: dict[int, Frames] = defaultdict(dict)
            for node in nodes[first : first + NODES_AT_A_TIME]:
                for position, cards in enumerate(_cards(past, node, lanes[node], times)):
                    frames[ids[node.name]][times[position]] = _frame(node, cards)
                    use[position] += sum(card.util_pct for card in cards)
                    watts[position] += sum(card.power_w for card in cards)
            _write(provider, frames, finest)
        if gpus:
            fleet: Frames = {at: [gpus, use[n] / gpus, watts[n] / 1000] for n, at in enumerate(times)}
            _write(provider, {Series.objects.get_or_create(provider=provider)[0].pk: fleet}, finest)
    ChangeCounter.bump("metrics")


def _cards(past: Past, node: Node, lanes: list[Lane], times: range) -> Iterator[tuple[Card, ...]]:
    columns = [[read_card(node.pool, None, 0, 0)] * len(times) for _ in range(node.size)]
    for lane in lanes:
        for job in past.on(lane, times.start, times.stop):
            first, last = (max(0, -(-(at - times.start) // times.step)) for at in (job.ready, job.ended or times.stop))
            for rank, (its_node, index) in enumerate(job.slots):
                if its_node is node:
                    columns[index][first:last] = [read_card(node.pool, job, rank, at) for at in times[first:last]]
    return zip(*columns, strict=True)


def _frame(node: Node, cards: tuple[Card, ...]) -> list[float]:
    values = [*map(round, read_host(node.name, cards)), UNKNOWN, UNKNOWN]
    for card in cards:
        values += (card.util_pct, card.memory_mib / 1024, card.temp_c, card.power_w)
    return values


def _write(provider: Provider, frames: dict[int, Frames], finest: Tier) -> None:
    tiers = [] if finest is RAW else history.TIERS[history.TIERS.index(finest) :]
    rolled = {tier: {pk: _rolled(each, tier) for pk, each in frames.items()} for tier in tiers}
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


def _rolled(frames: Frames, tier: Tier) -> Frames:
    if tier is FIVE_MINUTES:  # one sample a step, which is both its mean and its peak
        return {at: [value for value in values for _ in range(2)] for at, values in frames.items()}
    return roll_up(frames, tier.step, raw=True)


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
    for at in sorted(frames)[-spark.POINTS * spark.STEP // _SAMPLED_EVERY[RAW] :]:
        uses = frames[at][len(HostColumn) :: len(GpuColumn)]
        line = spark.advance(line, moment(at), sum(uses) / len(uses))
    Machine.objects.filter(pk=machine.pk).update(spark=line)
