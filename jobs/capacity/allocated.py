"""What jobs held: by day from the usage report's own totals, and from the ledger where the moment matters."""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from operator import itemgetter
from typing import Any, NamedTuple

from django.db.models import BigIntegerField, Count, Min, Q, QuerySet, Sum, Value
from django.db.models.expressions import RawSQL
from django.db.models.functions import Coalesce, Greatest, Least

from fleet.catalog import NO_GPU
from fleet.db import chunks, dialect
from jobs.capacity.times import Times
from jobs.models import Allocation
from jobs.usage import live
from jobs.usage.figures import PLAIN
from jobs.usage.models import Total, UsageInterval
from jobs.usage.periods import milliseconds, moment_of
from jobs.usage.runs import HELD, SUSPENDED


class Held(NamedTuple):
    """In the units of `jobs.usage.figures`."""

    held: int
    uncertain: int
    unsized: int
    measured: int
    used: int
    metered: int
    energy: int


What = tuple[str, str]  # a partition, and a model as its provider spells it
HeldByDay = dict[tuple[int, str], dict[What, Held]]  # by day and cluster

_TIMES = ("started_at", "ended_at")
_plain = struct.Struct(f"<{1 + max(map(PLAIN.index, Held._fields))}q").unpack_from
_wanted = itemgetter(*map(PLAIN.index, Held._fields))


def held_by_day(days: range, clusters: Mapping[int, str], horizons: live.Horizons) -> HeldByDay:
    """Of these providers, each with its cluster."""
    parts: dict[tuple[Any, ...], list[Sequence[int]]] = defaultdict(list)
    only, names, edges = Q(provider__in=list(clusters)), ("provider_id", "partition", "model"), [*days, days.stop]
    totals = Total.objects.filter(only, cut="model", monthly=0, start__gte=days.start, start__lt=days.stop)
    ended = totals.values_list("start", *names, "figures").query.sql_with_params()
    [times] = live.queries(only, names, edges, horizons, jobs=False)
    with closing(dialect().fetch_each([ended, times])) as results:
        for row in next(results):
            parts[row[:4]].append(_wanted(_plain(row[4])))
        for (day, values), part in live.sums(results, edges, horizons.now).items():
            parts[day, *values].append([part.figures[name] for name in Held._fields])
    found: HeldByDay = defaultdict(dict)
    for (day, provider_id, partition, model), some in parts.items():
        own = found[day, clusters[provider_id]]
        if (partition, model) in own:  # under a second provider of the cluster
            some.append(own[partition, model])
        if model != NO_GPU and any(
            held := Held._make(some[0] if len(some) == 1 else map(sum, zip(*some, strict=True)))
        ):
            own[partition, model] = held
    return found


def first_day_with_jobs(providers: Collection[int]) -> int | None:
    ended = Total.objects.filter(provider__in=providers, cut="model", monthly=0).order_by("start")
    running = UsageInterval.objects.filter(provider__in=providers, live=True).aggregate(day=Min("day"))["day"]
    return min(filter(None, (ended.values_list("start", flat=True).first(), running)), default=None)


class Stay(NamedTuple):
    """So many cards that jobs held from one time to another."""

    what: What
    since: int
    until: int
    gpus: float


def stays(since: int, until: int, providers: Collection[int], horizons: live.Horizons) -> Iterator[Stay]:
    """All that were held in this time, cut to it."""
    rows = _intervals(horizons).filter(Q(until=None) | Q(until__gt=since), provider__in=providers, since__lt=until)
    first, last = (Value(at, BigIntegerField()) for at in (since, until))
    cut = rows.values_list("partition", "model").annotate(first=Greatest("since", first), last=Least("stop", last))
    for partition, model, start, end, gpus in cut.annotate(Sum("gpus")):
        yield Stay((partition, model), start, end, gpus)


class _Hold(NamedTuple):
    attempt: int
    node: str
    model: str
    devices: int | None
    since: int
    until: int


def stays_on(
    nodes: Mapping[str, Times], providers: Collection[int], horizons: live.Horizons
) -> Iterator[tuple[str, Stay]]:
    """What jobs held on each of these nodes, if that was in its times. Only stored jobs say where they ran."""
    since, until = min(it.start for it in nodes.values()), max(it.end for it in nodes.values())
    during = Q(started_at__lt=moment_of(until)) & (Q(ended_at=None) | Q(ended_at__gt=moment_of(since)))
    rows = Allocation.objects.filter(during, attempt__job__provider__in=providers)
    rows = rows.annotate(run=Coalesce("attempt__counted_as", "attempt_id", output_field=BigIntegerField()))
    by_run: dict[int, list[_Hold]] = defaultdict(list)
    for names in chunks(list(nodes)):
        on_them = rows.filter(node__in=names)
        for run, *what, start, end in on_them.values_list("run", "attempt", "node", "gpu_model", "gpus", *_TIMES):
            hold = _Hold._make((*what, milliseconds(start), milliseconds(end) if end else until))
            if nodes[hold.node].within(hold.since, hold.until):
                by_run[run].append(hold)
    for ids in chunks(list(by_run)):
        shapes: dict[tuple[int, int, int], list[Any]] = defaultdict(list)
        intervals = _intervals(horizons).filter(run__in=ids)
        for row in intervals.values_list("run", "since", "stop", "partition", "model", "devices", "gpus"):
            shapes[row[:3]].append(row[3:])
        undivided = Allocation.objects.filter(
            attempt__id__among={hold.attempt for pk in ids for hold in by_run[pk] if hold.devices is None}
        )
        node_counts = dict(undivided.values_list("attempt").annotate(Count("node", distinct=True)))
        for (run, start, end), shape in shapes.items():
            attempt = min(hold.attempt for hold in by_run[run])  # each provider of a cluster has one for the run
            for hold in (it for it in by_run[run] if it.attempt == attempt):
                yield from _placed(hold, max(start, hold.since), min(end, hold.until), shape, node_counts)


def _placed(
    hold: _Hold, since: int, until: int, shape: Sequence[Any], node_counts: Mapping[int, int]
) -> Iterator[tuple[str, Stay]]:
    """`shape` has what the run held of each model. Where a provider does not divide it among nodes, they are equal."""
    own = [item for item in shape if item[1] == hold.model] or shape
    devices = sum(item[2] or 0 for item in own)
    part = min(1, hold.devices / (devices or 1)) if hold.devices is not None else 1 / node_counts[hold.attempt]
    for partition, model, _, gpus in own:
        yield hold.node, Stay((partition, model), since, until, gpus * part)


def _intervals(horizons: live.Horizons) -> QuerySet[Any]:
    stop = f'coalesce("until", {dialect().greatest}(since, seen, {horizons.sql(0)}))'
    rows = UsageInterval.objects.filter(condition__in=(HELD, SUSPENDED), gpus__gt=0)
    return rows.annotate(stop=RawSQL(stop, (), BigIntegerField()))
