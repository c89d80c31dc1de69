"""Each pool's demand and supply, for the page of the queue."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from math import ceil

from msgspec import Struct, field

from jobs.queue.blockers import Blocker
from jobs.queue.snapshot import Host, Pool, Queued, Running, Snapshot

NEXT_JOBS = 10
FIRST_STEPS, LATER_STEPS = 12, 36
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
    releases: list[tuple[datetime, int]] = []  # by then, so many GPUs have reached their jobs' time limits
    bookings: list[Booking] = []


def summarize_pools(snapshot: Snapshot, blockers: Mapping[int, Blocker]) -> list[PoolOutlook]:
    if snapshot.provider.adapter_class.fronts_jobs:  # its jobs wait in another provider's queue
        return []
    pools = {pool: PoolOutlook(*pool) for pool in snapshot.pools}
    _add_gpus(pools, snapshot)
    _add_jobs(pools, snapshot, blockers)
    _add_releases(pools, snapshot)
    _add_bookings(pools, snapshot)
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


def _add_releases(pools: Mapping[Pool, PoolOutlook], snapshot: Snapshot) -> None:
    alike: dict[tuple[tuple[str, ...], str], Counter[int]] = defaultdict(Counter)
    for job in snapshot.running:
        if job.deadline:
            minute = ceil(job.deadline.timestamp() / 60)
            for host, model, gpus in _shares(job, snapshot.hosts):
                alike[host.partitions, model][minute] += gpus
    by_pool: dict[Pool, Counter[int]] = defaultdict(Counter)
    for key, by_minute in alike.items():
        for pool in _pools_of(*key):
            by_pool[pool].update(by_minute)
    for pool, by_minute in by_pool.items():
        minutes, most = sorted(by_minute), pools[pool].load.in_use  # jobs that share a card each count it
        steps = list(zip(minutes, accumulate(map(by_minute.__getitem__, minutes)), strict=True))
        later = steps[FIRST_STEPS:]
        kept = steps[:FIRST_STEPS] + later[::-1][:: ceil(len(later) / LATER_STEPS) or 1][::-1]
        pools[pool].releases = [(datetime.fromtimestamp(60 * at, UTC), min(gpus, most)) for at, gpus in kept if most]


def _shares(job: Running, hosts: Mapping[str, Host]) -> Iterator[tuple[Host, str, int]]:
    """Those whose node, model and size are known, and that others can have afterwards."""
    for name, gpus in job.shares.items():
        host, gpus = hosts.get(name), job.gpus if gpus is None and len(job.shares) == 1 else gpus
        if host and host.in_service and gpus:
            if len(host.gpus) == 1:
                yield host, next(iter(host.gpus)), gpus
            elif job.model in host.gpus:
                yield host, job.model, gpus


def _add_bookings(pools: Mapping[Pool, PoolOutlook], snapshot: Snapshot) -> None:
    for item in snapshot.reservations:
        span = None if item.floating else next(item.occurrences(snapshot.now), None)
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
