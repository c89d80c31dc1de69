"""Which GPUs a person can ask for, the nodes to propose for a request, and how a job gets them."""

from datetime import datetime, timedelta
from itertools import accumulate
from typing import NamedTuple

from dashboard.alerts.models import format_time
from dashboard.reservation_requests.models import ReservationRequest
from fleet import catalog, reservations
from fleet.models import Provider, Reservation
from fleet.permissions import Actor
from fleet.providers.reports import HOLDING_STATES
from fleet.providers.submission import Access, GpuRequest, Snippet
from jobs.queue.snapshot import Pool, hosts_of
from jobs.queue.standing import standing_of
from jobs.queue.windows import windows_by_node

SHORTEST = timedelta(minutes=15)


class TooFew(reservations.BadValue):
    def __init__(self, found: int, enough_from: datetime | None) -> None:
        later = f"Enough are free from {format_time(enough_from)}." if enough_from else "A later start would not help."
        super().__init__(
            "nodes",
            f"{f'Only {found:,}' if found else 'None'} of these GPUs can be kept for the whole time. The others are on "
            f"nodes that are reserved, out of service, or run jobs that can last past the start. {later}",
        )
        self.enough_from = enough_from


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


def gpus_by_node(request: ReservationRequest) -> dict[str, int]:
    """Of the nodes that have what it asks for."""
    hosts = (host for host in hosts_of(request.provider).values() if request.partition in (host.partitions or ("",)))
    return {host.name: size for host in hosts if (size := host.gpus.get(request.model))}


def propose_nodes(request: ReservationRequest, start: datetime, end: datetime) -> list[str]:
    """Whole nodes that nothing else has claimed, and on which no job can last until the start."""
    sizes, free_from = gpus_by_node(request), _free_from(request.provider, start, end)
    names = sorted(sizes.keys() & free_from.keys(), key=lambda name: (free_from[name], name))
    usable = {name: sizes[name] for name in names if free_from[name] <= start}
    if (found := sum(usable.values())) < request.gpus:
        totals = zip(names, accumulate(sizes[name] for name in names), strict=True)
        later = next((_next_minute(free_from[name]) for name, total in totals if total >= request.gpus), end)
        raise TooFew(found, later if end - later >= SHORTEST else None)
    chosen, gpus = [], request.gpus
    while gpus > 0:
        # The smallest that completes it, or else the largest.
        enough = [name for name, size in usable.items() if size >= gpus]
        chosen.append(name := min(enough, key=usable.__getitem__) if enough else max(usable, key=usable.__getitem__))
        gpus -= usable.pop(name)
    return sorted(chosen)


def _free_from(provider: Provider, start: datetime, end: datetime) -> dict[str, datetime]:
    """For each node in service, the time from which nothing claims it until the end."""
    found = {host.name: start for host in hosts_of(provider).values() if host.in_service}
    windows = windows_by_node((row.as_report() for row in provider.reservations.all()), start)
    claims = [([name], item.ends_at) for name, its in windows.items() for item in its if item.overlaps(start, end)]
    claims += provider.jobs.filter(listed=True, state__in=HOLDING_STATES).values_list("nodes", "deadline")
    for names, until in claims:
        for name in found.keys() & names:
            found[name] = max(found[name], until or end)
    return found


def _next_minute(moment: datetime) -> datetime:
    return moment + (-timedelta(seconds=moment.second, microseconds=moment.microsecond)) % timedelta(minutes=1)


def snippet_for(request: ReservationRequest, row: Reservation) -> Snippet | None:
    """What to copy in order to run a job on the GPUs that were given."""
    nodes = request.provider.nodes.filter(name__in=row.nodes[: request.gpus]).values_list("gpus", flat=True)
    models = [slot["model"] for slots in nodes for slot in slots if slot["model"].lower() == request.model]
    if not models:
        return None
    gpus = min(request.gpus, len(models))
    wanted = GpuRequest(
        partition=request.partition,
        model=models[0],
        gpus=gpus,
        one_node=len(nodes) == 1,
        gpus_per_node=gpus // len(nodes),
        minutes=None,
        reservation=row.name,
        access=Access(project=request.project),
    )
    return request.provider.offline_adapter().submission_rules([]).snippet(wanted)
