"""How each cluster's GPUs spent each day. Past days are stored, and are checked against their sources when read.

Hours are compared only for the time in which gpudeck saw both a node and its cluster's jobs. A cluster is the unit
since the ledger counts each node and each run under just one of its providers.
"""

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from django.db.models import Exists, Min, OuterRef, Subquery
from django.utils import timezone

from fleet.batches import give_way
from fleet.db import fingerprint
from fleet.models import Feed, NodeInterval, Provider
from jobs.capacity import corrections
from jobs.capacity.allocated import Held, HeldByDay, Stay, What, first_day_with_jobs, held_by_day, stays, stays_on
from jobs.capacity.models import ClusterDay
from jobs.capacity.supply import Span, State, spans
from jobs.capacity.times import Times
from jobs.usage.live import Horizons
from jobs.usage.periods import day_of, midnight, milliseconds
from jobs.usage.reports import NotReady, caught_up

DAYS_AT_ONCE = 16
# When a run ends, its record moves its start by a second or so. A day's shares outlast changes up to this part.
TOLERANCE = 0.001
_OUT = (State.DOWN, State.PLANNED)


class Nodes(msgspec.Struct, array_like=True, gc=False):
    """GPU-milliseconds of the nodes that are alike. The first five times are in the order of `State`."""

    partitions: tuple[str, ...]
    model: str
    in_service: float = 0
    reserved: float = 0
    down: float = 0
    planned: float = 0
    unknown: float = 0
    compared: float = 0  # the part of the first four in which the cluster's jobs are known too


class Shares(NamedTuple):
    """Where the GPU-milliseconds that jobs `held` were spent. The last two are parts of `compared`."""

    held: int
    compared: float = 0
    draining: float = 0  # on nodes that were out of service, and still running them
    reserved: float = 0


class Sums(msgspec.Struct, array_like=True, gc=False):
    nodes: list[Nodes] = []
    jobs: dict[What, Shares] = {}

    def fits(self, held: dict[What, Held]) -> bool:
        now = {what: it.held for what, it in held.items() if it.held}
        return now.keys() == self.jobs.keys() and all(
            abs(self.jobs[what].held - amount) <= TOLERANCE * amount for what, amount in now.items()
        )


_decode = msgspec.msgpack.Decoder(Sums).decode


@dataclass(frozen=True)
class Days:
    """Both are by day and cluster. A day before gpudeck knew the cluster's nodes has no sums."""

    held: HeldByDay
    sums: dict[tuple[int, str], Sums]
    clusters: dict[int, str]  # by provider
    known_since: dict[str, int]  # by cluster: when its nodes were first seen
    now: int
    listing: set[str]  # the clusters whose jobs are known at present


def read(days: range, providers: Iterable[Provider], seconds: float) -> Days:
    """Adds up what is missing or outdated for some `seconds` at most, and keeps that even if it raises `NotReady`."""
    stop_at, new = time.monotonic() + seconds, list[ClusterDay]()
    try:
        with caught_up():
            horizons = Horizons(timezone.now())
            clusters = _clusters(list(providers), horizons)
            members = {it.pk: cluster.name for cluster in clusters for it in cluster.providers}
            held = held_by_day(days, members, horizons) if days and members else {}
            known_since = {it.name: it.first for it in clusters if it.first}
            listing = {members[pk] for (pk, _), (_, stale) in horizons.by_kind.items() if pk in members and not stale}
            found = Days(held, {}, members, known_since, horizons.now, listing)
            rows = ClusterDay.objects.filter(day__gte=days.start, day__lt=days.stop)
            stored = {row[:2]: row[2:] for row in rows.values_list("day", "cluster", "stamp", "sums")}
            for cluster in (it for it in clusters if it.first):
                for some in _stretches(cluster.take(days, stored, found)):
                    if new and some.start < cluster.today and time.monotonic() > stop_at:
                        raise NotReady("The fleet's past days are being added up. Try again in a minute.")
                    new += cluster.add_up(some, found)
            return found
    finally:
        if new:
            give_way()
            changed: dict[str, Any] = {"update_fields": ("stamp", "sums"), "unique_fields": ("day", "cluster")}
            new.sort(key=lambda row: (row.day, row.cluster))  # or two readers could deadlock
            ClusterDay.objects.bulk_create(new, batch_size=200, update_conflicts=True, **changed)


def add_up_past(seconds: float = math.inf) -> bool:
    """So that a report finds the past days ready. False if it is not done in time."""
    if first := NodeInterval.objects.aggregate(at=Min("started_at"))["at"]:
        past = range(timezone.localdate(first).toordinal(), timezone.localdate().toordinal())
        try:
            read(past, Provider.objects.defer("facts"), seconds)
        except NotReady:
            return False
    return True


def _stretches(days: Iterable[int]) -> list[range]:
    found: list[range] = []
    for day in days:
        if found and found[-1].stop == day and len(found[-1]) < DAYS_AT_ONCE:
            found[-1] = range(found[-1].start, day + 1)
        else:
            found.append(range(day, day + 1))
    return found


def _clusters(providers: Sequence[Provider], horizons: Horizons) -> list["_Cluster"]:
    intervals = NodeInterval.objects.filter(provider=OuterRef("pk"))
    began, still = intervals.order_by("started_at").values("started_at")[:1], intervals.filter(ended_at=None)
    rows = Provider.objects.values_list("pk", Subquery(began), Exists(still), Exists(still.filter(duplicate=False)))
    facts = {pk: rest for pk, *rest in rows}
    feeds, members = list(Feed.objects.exclude(succeeded_at=None)), defaultdict(list)
    for provider in sorted(providers, key=lambda it: it.pk):
        members[provider.cluster].append(provider)
    by_site = defaultdict(list)
    for name, own in members.items():
        starts, listed, counted = zip(*(facts.get(it.pk, (None, False, False)) for it in own), strict=True)
        first = min(map(milliseconds, filter(None, starts)), default=0)
        guest = not first or (any(listed) and not any(counted))
        by_site[own[0].site].append(_Cluster(name, own, feeds, first, horizons, guest))
    return [cluster for clusters in by_site.values() for cluster in _with_guests(clusters)]


def _with_guests(clusters: list["_Cluster"]) -> list["_Cluster"]:
    """Of one site. The jobs of a hub, or of a second scheduler, ran on nodes that count under another provider.

    If that can be any of several, they become one, which is compared from when the nodes of all were known.
    """
    guests = [it for it in clusters if it.guest and it.jobs_until]
    owners = [it for it in clusters if not it.guest]
    if not (guests and owners):
        return clusters
    host, *others = [it for it in owners if it.jobs_until] or owners
    host.compared_since = max(it.first for it in (host, *others))
    if not host.jobs_until:
        host.compared_since = max(host.compared_since, min(it.jobs_since() for it in guests))
    for joined in (*others, *guests):
        host.providers += joined.providers
        host.first = min(host.first, joined.first or host.first)
    return [it for it in clusters if it is host or it.ids[0] not in host.ids]


@dataclass
class _Cluster:
    name: str
    providers: list[Provider]
    feeds: list[Feed]  # of all providers
    first: int  # 0 if it has never had a node
    horizons: Horizons
    guest: bool  # it has no nodes, or only those that count under another provider
    compared_since: int = 0

    def __post_init__(self) -> None:
        self.zone = settings.TIME_ZONE
        self.today = day_of(self.horizons.now, self.zone)

    @property
    def ids(self) -> list[int]:
        return [it.pk for it in self.providers]

    def take(self, days: range, stored: dict[tuple[int, str], tuple[int, Any]], found: Days) -> Iterator[int]:
        """Takes the stored days that still hold, and yields the others."""
        for day in range(max(days.start, day_of(self.first, self.zone)), days.stop):
            stamp, packed = stored.get(key := (day, self.name), (None, b""))
            if stamp == self._stamp(day) and (sums := _decode(packed)).fits(found.held.get(key, {})):
                found.sums[key] = sums
            else:
                yield day

    def _stamp(self, day: int) -> int:
        """A feed that has not been polled past the day may yet confirm more of it."""
        end = midnight(day + 1, self.zone)
        behind = [poll for poll in self._polls if poll[0] < end]
        return fingerprint((self._facts, self._corrected(day), behind))

    @cached_property
    def _facts(self) -> tuple[object, ...]:
        return self.zone, [(it.pk, it.deleting) for it in self.providers], bool(self.jobs_until), self.compared_since

    @cached_property
    def _polls(self) -> list[tuple[int, int, bool]]:
        own = (it for it in self.feeds if it.provider_id in self.ids)
        return [(milliseconds(it.succeeded_at), it.pk, it.stale) for it in own if it.succeeded_at]

    @cached_property
    def _corrected(self) -> Callable[[int], int]:
        return corrections.latest(self.ids)

    @property
    def jobs_until(self) -> int:
        """0 if it lists no jobs, as an exporter does not."""
        return max((at for (pk, _), (at, _) in self.horizons.by_kind.items() if pk in self.ids), default=0)

    def jobs_since(self) -> int:
        """Of a guest. Only nodes date a first poll, so without any it is the day of its first job."""
        return self.first or midnight(first_day_with_jobs(self.ids) or self.today, self.zone)

    def add_up(self, days: range, found: Days) -> list[ClusterDay]:
        """Returns the rows to store."""
        edges = [min(midnight(day, self.zone), self.horizons.now) for day in (*days, days.stop)]
        nodes = spans(edges[0], edges[-1], self.ids)
        compared = self._compared(nodes)
        places = self._places(nodes, compared, edges)
        for day, alike, placed in zip(days, _by_day(nodes, compared, edges), places, strict=True):
            start, end = edges[day - days.start : day - days.start + 2]
            jobs = {}
            for what, held in ((what, it.held) for what, it in found.held.get((day, self.name), {}).items() if it.held):
                unseen, draining, reserved = (
                    placed[what, state] for state in (State.UNKNOWN, State.DOWN, State.RESERVED)
                )
                parts = (max(0, held - unseen), draining, reserved) if compared.within(start, end) else ()
                jobs[what] = Shares(held, *(min(1.0, part / held) for part in parts))
            found.sums[day, self.name] = Sums(alike, jobs)
        past = {day: msgspec.msgpack.encode(found.sums[day, self.name]) for day in days if day < self.today}
        return [ClusterDay(cluster=self.name, day=day, stamp=self._stamp(day), sums=it) for day, it in past.items()]

    def _compared(self, nodes: Sequence[Span]) -> Times:
        """Once jobs are pruned, the hours on a node that was not seen cannot be told from those on the others."""
        seen = Times((it.since, it.until) for it in nodes if it.state != State.UNKNOWN)
        unseen = Times((it.since, it.until) for it in nodes if it.state == State.UNKNOWN)
        pruned = Times([(0, milliseconds(timezone.now() - timedelta(days=settings.RETENTION_DAYS)))])
        return (seen & Times([(self.compared_since, self.jobs_until)])) - (unseen & pruned)

    def _places(
        self, nodes: Sequence[Span], compared: Times, edges: list[int]
    ) -> list[dict[tuple[What, State], float]]:
        """For each day, what jobs held anywhere but on a node in service. All that is out of service counts as down."""
        found: list[dict[tuple[What, State], float]] = [defaultdict(float) for _ in edges[1:]]

        def add(stay: Stay, state: State, times: Times) -> None:
            for place, start, end in _split(stay.since, stay.until, edges):
                found[place][stay.what, state] += stay.gpus * times.within(start, end)

        partly = Times(day for day in pairwise(edges) if compared.within(*day))
        if blind := partly - compared:
            for stay in stays(blind.start, blind.end, self.ids, self.horizons):
                add(stay, State.UNKNOWN, blind)
        stretches: dict[str, dict[State, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        for span in nodes:
            if span.state != State.IN_SERVICE and compared.within(span.since, span.until):
                stretches[span.node][State.DOWN if span.state in _OUT else span.state].append((span.since, span.until))
        states = {node: {state: Times(it) & compared for state, it in own.items()} for node, own in stretches.items()}
        if whole := {node: Times(it for times in own.values() for it in times) for node, own in states.items()}:
            for node, stay in stays_on(whole, self.ids, self.horizons):
                for state, times in states[node].items():
                    add(stay, state, times)
        return found


def _by_day(nodes: Iterable[Span], compared: Times, edges: list[int]) -> Iterator[list[Nodes]]:
    gpus: dict[tuple[tuple[str, ...], str, State, int, int], float] = defaultdict(float)
    for span in nodes:
        gpus[span.partitions, span.model, span.state, span.since, span.until] += span.gpus
    days: list[dict[tuple[tuple[str, ...], str], Nodes]] = [{} for _ in edges[1:]]
    for (partitions, model, state, since, until), count in gpus.items():
        for place, start, end in _split(since, until, edges):
            own = days[place].setdefault((partitions, model), Nodes(partitions, model))
            setattr(own, state, getattr(own, state) + count * (end - start))
            own.compared += 0 if state == State.UNKNOWN else count * compared.within(start, end)
    return (list(day.values()) for day in days)


def _split(since: int, until: int, edges: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The place of each day that the time touches, and its part of that day."""
    for place in range(max(0, bisect_right(edges, since) - 1), min(len(edges) - 1, bisect_right(edges, until))):
        if (start := max(since, edges[place])) < (end := min(until, edges[place + 1])):
            yield place, start, end
