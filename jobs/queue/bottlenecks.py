"""The GPUs that a job really waits for, where a quota or a reservation keeps it from the rest of its pool.

History does not record either, so a pool's model would take such a job for one that can have the pool's free GPUs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from fleet.providers.reports import ReservationReport
from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.charges import Charge
from jobs.queue.shared_pools import SharedPool, SharedPools
from jobs.queue.snapshot import Queued, Running, Snapshot

# Those that hold the most jobs. Each costs a plan of its own, and the jobs behind the others get no forecast.
MAX_RESERVATIONS, MAX_QUOTAS = 3, 200


class Bottleneck(NamedTuple):
    pool: SharedPool
    holds: set[int]  # the ids of the jobs that it keeps waiting


def has_whole_pool(blocker: Blocker) -> bool:
    """Whether the job waits for nothing that its pool's model does not see."""
    return blocker.competes or (blocker.kind is BlockerKind.RESERVATION and blocker.not_before is not None)


def find_bottlenecks(snapshot: Snapshot, blockers: Mapping[int, Blocker]) -> Iterator[Bottleneck]:
    held: dict[BlockerKind, dict[str, list[Queued]]] = defaultdict(lambda: defaultdict(list))
    for job in snapshot.queued:
        if job.gpus and (blocker := blockers[job.pk]).in_line and not has_whole_pool(blocker):
            held[blocker.kind][blocker.name].append(job)
    yield from _beside_reservations(snapshot, blockers, held[BlockerKind.RESERVATION])
    yield from _within_quotas(snapshot, held[BlockerKind.QUOTA])


def _fullest(held: Mapping[str, list[Queued]], most: int) -> list[str]:
    return [name for name, _ in Counter({name: len(jobs) for name, jobs in held.items() if name}).most_common(most)]


def _beside_reservations(
    snapshot: Snapshot, blockers: Mapping[int, Blocker], held: Mapping[str, list[Queued]]
) -> Iterator[Bottleneck]:
    """To a job that is too long to end before a reservation, its nodes are closed already."""
    now, by_name = snapshot.now, {item.name: item for item in snapshot.reservations}
    for name in _fullest(held, MAX_RESERVATIONS):
        if not (item := by_name.get(name)) or not (first := next(item.occurrences(now), None)):
            continue
        closed = ReservationReport(f"before {name}", now, None if item.floating else first[1], item.nodes, True)
        ids, room = {job.pk for job in held[name]}, (first[0] - now) / timedelta(minutes=1)
        too_long = [
            job
            for job in snapshot.queued
            if job.pk in ids or (blockers[job.pk].competes and (job.time_limit or room + 1) > room)
        ]
        pools = SharedPools(replace(snapshot, queued=too_long, reservations=[*snapshot.reservations, closed]))
        pools.fill(blockers, ())
        for pool in pools.all:
            if here := ids.intersection(job.pk for job in pool.waiting):
                yield Bottleneck(pool, here)


def _within_quotas(snapshot: Snapshot, held: Mapping[str, list[Queued]]) -> Iterator[Bottleneck]:
    """A limit on GPUs at once is a pool of that size. When any other kind of quota has room again is not known."""
    if not held:
        return
    by_owner: dict[str, dict[Charge, list[Running]]] = defaultdict(lambda: defaultdict(list))
    for job in snapshot.running:
        by_owner[job.owner][Charge(job.owner, job.project, job.partition, job.qos, job.model)].append(job)
    adapter = snapshot.provider.offline_adapter()
    quotas = snapshot.provider.quotas.filter(key__in=_fullest(held, MAX_QUOTAS), unit="GPUs", used__isnull=False)
    for quota in quotas.filter(limit__gt=0).defer("trail", "details"):
        report, limit = quota.as_report(), int(quota.limit or 0)
        running = [
            (job, float(job.gpus))
            for owner in report.members or list(by_owner)
            for charge, jobs in by_owner[owner].items()
            if charge.counts_against(report, adapter)
            for job in jobs
        ]
        room = limit - sum(gpus for _, gpus in running)  # a job that fits in it is held by something that we do not see
        if waiting := [job for job in held[quota.key] if room < (job.gpus or 0) <= limit]:
            yield Bottleneck(SharedPool([], frozenset(), limit, limit, running, waiting), {job.pk for job in waiting})
