"""The queues as one person may see them, from what the worker has stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from fleet import catalog
from fleet.db import chunks
from fleet.models import Provider
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.reports import JobState
from jobs.models import Job
from jobs.permissions import own_jobs
from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.outlook import Forecast, JobOutlook, Outlook, TrackRecord, outlook_of, outlooks
from jobs.queue.pools import Booking, Load, PoolOutlook

MAX_OWN_JOBS = 2000

_COLUMNS = (
    "provider",
    "state",
    "attempt",
    "label",
    "native_id",
    "name",
    "owner",
    "project",
    "partition",
    "gpu_model",
    "gpus",
    "tasks",
)


@dataclass(frozen=True)
class Waiter:
    job: Job | None  # None for someone else's, where jobs are private
    gpus: int | None
    tasks: int | None
    blocker: Blocker
    forecast: Forecast | None


@dataclass
class PoolRow:
    provider: Provider
    outlook: PoolOutlook
    current: bool
    named: bool  # other people's reservations may be named

    @property
    def label(self) -> str:
        return catalog.current().label(self.outlook.model) if self.outlook.model else ""

    @property
    def has_nodes(self) -> bool:
        return self.outlook.load.gpus > 0

    @property
    def free(self) -> int | None:
        return (self.outlook.load.free or (0 if self.outlook.free_known else None)) if self.current else None

    @property
    def bookings(self) -> list[Booking]:
        return [item if self.named or item.maintenance else replace(item, name="") for item in self.outlook.bookings]

    def could_run(self, job: Job) -> bool:
        pool = self.outlook
        in_partition = (
            not pool.partition or job.partition in ("", pool.partition) or pool.partition in job.partition.split(",")
        )
        return job.provider_id == self.provider.pk and in_partition and job.gpu_model.lower() in ("", pool.model)


@dataclass
class ProviderQueue:
    provider: Provider
    made_at: datetime
    total: Load  # with each job and GPU once
    free: int | None
    pools: list[PoolRow]  # the most asked for first
    record: TrackRecord | None


def queues(
    actor: Actor, sources: Iterable[Freshness], provider: str = "", partition: str = "", model: str = ""
) -> list[ProviderQueue]:
    """Of the providers that run jobs, the longest first. `total` is of all their pools, whatever the filters."""
    stored, found = outlooks(), []
    for source in sources:
        outlook = stored.get(source.provider.pk)
        if outlook and provider in ("", source.provider.name) and any(feed.name == "jobs" for feed in source.feeds):
            queue = _queue(source, outlook, actor.sees_everyone)
            queue.pools = [
                row
                for row in queue.pools
                if partition in ("", row.outlook.partition) and model.lower() in ("", row.outlook.model)
            ]
            found += [queue] if queue.pools else []
    return sorted(found, key=lambda queue: (-queue.total.jobs, queue.provider.name))


def _queue(source: Freshness, outlook: Outlook, named: bool) -> ProviderQueue:
    rows, total = [PoolRow(source.provider, pool, not source.stale, named) for pool in outlook.pools], Load()
    for pool in outlook.pools:
        total.add(pool.once)
    with_nodes = [row.free for row in rows if row.has_nodes]
    free = total.free if any(with_nodes) or (with_nodes and None not in with_nodes) else None
    rows.sort(key=lambda row: (-row.outlook.load.asked, -row.outlook.load.jobs, -row.outlook.load.held_jobs))
    return ProviderQueue(source.provider, outlook.made_at, total, free, rows, outlook.record)


def next_in_line(actor: Actor, rows: list[PoolRow], most: int) -> list[list[Waiter]]:
    """For each pool. Jobs that have started since the worker looked are left out."""
    jobs: dict[int, Job] = {}
    for ids in chunks(list({pk for row in rows for pk in row.outlook.next_jobs})):
        jobs |= Job.objects.only(*_COLUMNS).in_bulk(ids)
    providers = {row.provider.pk: row.provider for row in rows}
    for job in jobs.values():
        job.provider = providers.get(job.provider_id) or job.provider
    waiters = {
        pk: _waiter(job, found, actor, shown=actor.may_see(job))
        for pk, job in jobs.items()
        if (found := outlook_of(job))
    }
    return [[waiters[pk] for pk in row.outlook.next_jobs if pk in waiters][:most] for row in rows]


def own_waiters(actor: Actor) -> list[Waiter]:
    """Their jobs that wait for GPUs, the nearest to the front first."""
    jobs = own_jobs(actor).filter(state=JobState.QUEUED, ended_at=None).only(*_COLUMNS).order_by("pk")[:MAX_OWN_JOBS]
    found = [_waiter(job, seen, actor, shown=True) for job in jobs if job.gpus != 0 and (seen := outlook_of(job))]
    return sorted(found, key=lambda item: (not item.blocker.in_line, not item.blocker.place, item.blocker.place))


def _waiter(job: Job, outlook: JobOutlook, actor: Actor, *, shown: bool) -> Waiter:
    blocker = outlook.blocker
    names_others = not shown or blocker.kind in (BlockerKind.RESERVATION, BlockerKind.DEPENDENCY)
    if names_others and not (actor.sees_everyone or blocker.maintenance):
        blocker = replace(blocker, name="")
    return Waiter(job if shown else None, job.gpus, job.tasks, blocker, outlook.forecast)
