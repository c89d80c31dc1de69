"""Each pool's demand and supply, for the page of the queue."""

import dataclasses
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import accumulate, pairwise
from math import ceil

from msgspec import Struct, field

from fleet.providers.reports import ReservationReport
from jobs.queue.blockers import Blocker
from jobs.queue.snapshot import Host, Pool, Queued, Running, Snapshot
from jobs.queue.windows import Window, windows_by_node

NEXT_JOBS = 10
FIRST_STEPS, LATER_STEPS = 12, 36
HOURS_AHEAD, STEP_MINUTES = 24, 10
SOON = timedelta(days=7)
MAX_BOOKINGS = 10


class Load(Struct, omit_defaults=True):
    gpus: int = 0
    free: int = 0
    in_use: int = 0
    jobs: int = 0  # in line. An array is one, as in the list of jobs
    asked: int = 0  # GPUs, by those of them whose size is known
    unsized: int = 0
    held_jobs: int = 0  # out of line: held, waiting for another job or a set time, or unable ever to start
    held_gpus: int = 0

    def add(self, other: "Load") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Booking(Struct, frozen=True):
    """A reservation's next occurrence on a pool's nodes."""

    name: str
    maintenance: bool
    starts_at: datetime
    ends_at: datetime | None
    gpus: int


class PoolOutlook(Struct, omit_defaults=True):
    partition: str
    model: str
    load: Load = field(default_factory=Load)
    # Nodes and jobs can be in several pools. Here each counts in only one, so that these can be added up.
    once: Load = field(default_factory=Load)
    shared: int = 0  # the part of `load.asked` that other pools could serve too
    free_known: bool = True
    next_jobs: list[int] = []
    releases: list[tuple[datetime, int]] = []  # by then, time limits have left so many GPUs to others
    free_later: list[tuple[datetime, int]] = []  # from then on so many are free, if nothing starts or ends early
    bookings: list[Booking] = []


def summarize_pools(snapshot: Snapshot, blockers: Mapping[int, Blocker]) -> list[PoolOutlook]:
    if snapshot.provider.adapter_class.fronts_jobs:  # its jobs wait in another provider's queue
        return []
    pools = {pool: PoolOutlook(*pool) for pool in snapshot.pools}
    _add_gpus(pools, snapshot)
    _add_jobs(pools, snapshot, blockers)
    unheeded = (row.as_report() for row in snapshot.provider.reservations.filter(listed=False))
    reservations = [item for item in (*snapshot.reservations, *unheeded) if not item.floating]
    groups = _alike_gpus(snapshot, reservations)
    _add_releases(pools, groups)
    _add_free_later(pools, groups, snapshot.now)
    _add_bookings(pools, snapshot, reservations)
    return [pools[pool] for pool in sorted(pools)]


def _pools_of(partitions: tuple[str, ...], model: str) -> list[Pool]:
    return [Pool(partition, model) for partition in partitions or ("",)]


def _add_gpus(pools: Mapping[Pool, PoolOutlook], snapshot: Snapshot) -> None:
    loads: dict[tuple[tuple[str, ...], str], Load] = defaultdict(Load)
    for host in snapshot.hosts.values():
        for model, gpus in host.gpus.items():
            load = loads[host.partitions, model]
            load.gpus += gpus
            load.free += host.free[model]
            load.in_use += host.taken[model]
    for key, load in loads.items():
        its_pools = [pools[pool] for pool in _pools_of(*key)]
        its_pools[0].once.add(load)
        for pool in its_pools:
            pool.load.add(load)
    unsure = snapshot.provider.nodes.filter(gpus_free=None).values_list("name", flat=True)
    for host in filter(None, map(snapshot.hosts.get, unsure)):
        for name in (name for model in host.gpus for name in _pools_of(host.partitions, model)):
            pools[name].free_known = False


def _add_jobs(pools: dict[Pool, PoolOutlook], snapshot: Snapshot, blockers: Mapping[int, Blocker]) -> None:
    """Alike requests are counted together, so that a job costs the same however many pools could run it."""
    alike: dict[tuple[tuple[str, ...], str], list[tuple[int, Queued]]] = defaultdict(list)
    for position, job in enumerate(snapshot.queued):
        if job.gpus != 0:
            alike[job.partitions, job.model].append((position, job))
    next_jobs: defaultdict[Pool, list[tuple[bool, int, int]]] = defaultdict(list)
    for (partitions, model), jobs in alike.items():
        load, firsts = _demand(jobs, blockers)
        its_pools = snapshot.pools_of(partitions, model) or (Pool(",".join(partitions), model),)
        for pool in its_pools:
            outlook = pools.setdefault(pool, PoolOutlook(*pool, free_known=False))
            outlook.load.add(load)
            outlook.shared += load.asked if its_pools[1:] else 0
            next_jobs[pool] += firsts
        pools[its_pools[0]].once.add(load)
    for pool, firsts in next_jobs.items():
        pools[pool].next_jobs = [pk for *_, pk in sorted(firsts)[:NEXT_JOBS]]


def _demand(
    jobs: Iterable[tuple[int, Queued]], blockers: Mapping[int, Blocker]
) -> tuple[Load, list[tuple[bool, int, int]]]:
    """Also the first in line, as keys to sort by. Those that lack more than GPUs come after the rest."""
    load, order = Load(), []
    for position, job in jobs:
        tasks, blocker = job.tasks or 1, blockers[job.pk]
        if blocker.in_line:
            load.jobs += 1
            load.asked += (job.gpus or 0) * tasks
            load.unsized += job.gpus is None
            order.append((not blocker.competes, position, job.pk))
        else:
            load.held_jobs += 1
            load.held_gpus += (job.gpus or 0) * tasks
    return load, sorted(order)[:NEXT_JOBS]


@dataclasses.dataclass
class _Alike:
    """GPUs of one model, on nodes that are in the same partitions and reservations."""

    pools: list[Pool]
    windows: tuple[Window, ...]  # those that take whole nodes
    spare: int = 0  # that no job holds, be they reserved or not
    taken: int = 0
    released: Counter[int] = dataclasses.field(default_factory=Counter)  # by the minute of their jobs' deadlines

    def open_from(self, minute: int) -> int | None:
        for window in self.windows:
            if window.overlaps(_moment(minute), _moment(minute + 1)):
                if window.ends_at is None:
                    return None
                minute = _minute(window.ends_at)
        return minute

    def free_at(self, minutes: range) -> list[int]:
        by_step = [0] * len(minutes)
        for minute, gpus in self.released.items():
            if (step := bisect_left(minutes, minute)) < len(minutes):
                by_step[step] += gpus
        free = [self.spare + min(gpus, self.taken) for gpus in accumulate(by_step)]
        for window in self.windows:
            first = bisect_left(minutes, _minute(window.starts_at))
            last = bisect_left(minutes, _minute(window.ends_at)) if window.ends_at else len(minutes)
            free[first:last] = [0] * (last - first)
        return free


def _minute(moment: datetime) -> int:
    return ceil(moment.timestamp() / 60)


def _moment(minute: int) -> datetime:
    return datetime.fromtimestamp(60 * minute, UTC)


def _alike_gpus(snapshot: Snapshot, reservations: Iterable[ReservationReport]) -> list[_Alike]:
    windows = windows_by_node((item for item in reservations if item.whole_nodes), snapshot.now)
    groups: dict[tuple[tuple[str, ...], str, int], _Alike] = {}
    by_host = {}
    for host in (host for host in snapshot.hosts.values() if host.in_service):
        closing = windows.get(host.name, ())
        closed = bool(closing) and closing[0].starts_at <= snapshot.now
        for model, gpus in host.gpus.items():
            if (key := (host.partitions, model, id(closing))) not in groups:
                groups[key] = _Alike(_pools_of(host.partitions, model), closing)
            group = by_host[host.name, model] = groups[key]
            group.spare += gpus - host.taken[model] if closed else host.free[model]
            group.taken += host.taken[model]
    for job in snapshot.running:
        if job.deadline:
            for host, model, gpus in _shares(job, snapshot.hosts):
                by_host[host.name, model].released[_minute(job.deadline)] += gpus
    return list(groups.values())


def _add_releases(pools: Mapping[Pool, PoolOutlook], groups: Iterable[_Alike]) -> None:
    by_pool: dict[Pool, Counter[int]] = defaultdict(Counter)
    for group in groups:
        for minute, gpus in group.released.items():
            if (opens := group.open_from(minute)) is not None:
                for pool in group.pools:
                    by_pool[pool][opens] += gpus
    for pool, by_minute in by_pool.items():
        minutes, most = sorted(by_minute), pools[pool].load.in_use  # jobs that share a card each count it
        steps = list(zip(minutes, accumulate(map(by_minute.__getitem__, minutes)), strict=True))
        later = steps[FIRST_STEPS:]
        kept = steps[:FIRST_STEPS] + later[::-1][:: ceil(len(later) / LATER_STEPS) or 1][::-1]
        pools[pool].releases = [(_moment(at), min(gpus, most)) for at, gpus in kept if most]


def _add_free_later(pools: Mapping[Pool, PoolOutlook], groups: Iterable[_Alike], now: datetime) -> None:
    """At round times, so that it stays the same from one look to the next."""
    first = ceil(_minute(now) / STEP_MINUTES) * STEP_MINUTES
    minutes = range(first, first + 60 * HOURS_AHEAD, STEP_MINUTES)
    by_pool = defaultdict(list)
    for group in groups:
        free = group.free_at(minutes)
        for pool in group.pools:
            by_pool[pool].append(free)
    for pool, parts in by_pool.items():
        free = [pools[pool].load.free, *map(sum, zip(*parts, strict=True))]
        steps = zip(minutes, pairwise(free), strict=True)
        pools[pool].free_later = [(_moment(at), gpus) for at, (before, gpus) in steps if gpus != before]


def _shares(job: Running, hosts: Mapping[str, Host]) -> Iterator[tuple[Host, str, int]]:
    """Those whose node, model and size are known, and that others can have afterwards."""
    for name, gpus in job.shares.items():
        host, gpus = hosts.get(name), job.gpus if gpus is None and len(job.shares) == 1 else gpus
        if host and host.in_service and gpus:
            if len(host.gpus) == 1:
                yield host, next(iter(host.gpus)), gpus
            elif job.model in host.gpus:
                yield host, job.model, gpus


def _add_bookings(
    pools: Mapping[Pool, PoolOutlook], snapshot: Snapshot, reservations: Iterable[ReservationReport]
) -> None:
    for item in reservations:
        span = next(item.occurrences(snapshot.now), None)
        if not span or span[0] > snapshot.now + SOON:
            continue
        sizes: Counter[Pool] = Counter()
        for host in filter(None, map(snapshot.hosts.get, item.nodes)):
            for model, gpus in host.gpus.items():
                for pool in _pools_of(host.partitions, model):
                    sizes[pool] += gpus
        for pool, gpus in sizes.items():
            part = sum(amount for model, amount in item.gpus.items() if model.lower() in ("", pool.model))
            if taken := gpus if item.whole_nodes else min(gpus, part):
                pools[pool].bookings.append(Booking(item.name, item.maintenance, *span, taken))
    for outlook in pools.values():
        outlook.bookings = sorted(outlook.bookings, key=lambda booking: booking.starts_at)[:MAX_BOOKINGS]
