"""Which GPUs a person can ask for, and the nodes to propose for a request."""

from datetime import datetime
from typing import NamedTuple

from fleet import catalog, reservations
from fleet.models import Provider
from fleet.permissions import Actor
from jobs.queue.snapshot import Pool, hosts_of, running_on
from jobs.queue.standing import standing_of
from jobs.queue.windows import windows_by_node


class Choice(NamedTuple):
    provider: Provider
    pool: Pool
    gpus: int
    projects: tuple[str, ...]  # the person's, on that provider

    @property
    def label(self) -> str:
        where = ", ".join(
            filter(None, (self.provider.name, self.pool.partition and f"partition {self.pool.partition}"))
        )
        return f"{catalog.current().label(self.pool.model) or 'GPU'} on {where} ({self.gpus:,} in all)"


def choices_for(actor: Actor) -> list[Choice]:
    """On the providers that have reservations and know the person, in the partitions that take their jobs."""
    found = []
    for provider in Provider.objects.filter(archived_at=None).order_by("name") if actor.can_act else ():
        if not ((names := actor.names_at(provider)) and reservations.has_reservations(provider)):
            continue
        ways, accounts = standing_of({provider.pk: names}).ways, provider.offline_adapter().accounts()
        projects = tuple(sorted({lineage[0] for name in names for lineage in accounts.get(name, ())}))
        sizes: dict[Pool, int] = {}
        for host in hosts_of(provider).values():
            for pool in (Pool(partition, model) for partition in host.partitions or ("",) for model in host.gpus):
                sizes[pool] = sizes.get(pool, 0) + host.gpus[pool.model]
        found += [
            Choice(provider, pool, gpus, projects)
            for pool, gpus in sorted(sizes.items())
            if not (theirs := ways.get((provider.pk, pool.partition))) or not all(way.access.refusal for way in theirs)
        ]
    return found


def gpus_by_node(provider: Provider, pool: Pool) -> dict[str, int]:
    hosts = hosts_of(provider).values()
    return {host.name: host.gpus.get(pool.model, 0) for host in hosts if pool.partition in (host.partitions or ("",))}


def propose_nodes(provider: Provider, pool: Pool, gpus: int, start: datetime, end: datetime) -> list[str]:
    """Whole nodes that nothing else has claimed, and on which no job can last until then. Fewer, if that is all."""
    windows = windows_by_node((row.as_report() for row in provider.reservations.all()), start)
    lasting = (job for job in running_on(provider) if job.deadline is None or job.deadline > start)
    busy, hosts = {node for job in lasting for node in job.shares}, hosts_of(provider)
    usable = {
        name: size
        for name, size in sorted(gpus_by_node(provider, pool).items())
        if size
        and hosts[name].in_service
        and name not in busy
        and not any(window.overlaps(start, end) for window in windows.get(name, ()))
    }
    chosen = []
    while gpus > 0 and usable:
        # The smallest that completes it, or else the largest.
        enough = [name for name, size in usable.items() if size >= gpus]
        chosen.append(name := min(enough, key=usable.__getitem__) if enough else max(usable, key=usable.__getitem__))
        gpus -= usable.pop(name)
    return chosen
