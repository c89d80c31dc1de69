"""What the calendar shows: nodes, and until when jobs hold their GPUs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

import msgspec
from django.db.models import F, QuerySet, Sum, TextField, Value
from django.db.models.functions import Cast
from django.utils import timezone

from fleet import catalog
from fleet.actions.targets import Invalid
from fleet.cache import shared
from fleet.clusters import once
from fleet.db import SecondsBetween, chunks
from fleet.filters import OUT_OF_SERVICE
from fleet.models import Node, Provider
from fleet.permissions import Actor
from fleet.providers.reports import HOLDING_STATES, NodeState
from fleet.upcoming import Upcoming
from jobs.filters import copies
from jobs.models import LIVE, Allocation, Job
from jobs.permissions import visible_jobs

LONGEST_SPAN = timedelta(days=31)
FURTHEST = timedelta(days=366)
_EPOCH = datetime.fromtimestamp(0, UTC)

Place = tuple[str, str]  # a cluster and a node's name. Each provider of a cluster may list only some of its jobs


class CalendarNode(NamedTuple):
    pk: int
    name: str
    provider: Provider
    state: str
    reason: str
    gpus: int | None
    allocated: int | None  # by the node's own word, which includes jobs that no provider lists
    rack: str
    models: str  # the names of its GPU models, joined

    @property
    def place(self) -> Place:
        return self.provider.cluster, self.name

    def unlisted(self, held: Sequence[int | None]) -> int:
        """Its GPUs that are allocated beyond what the listed jobs hold. A job of unknown size may hold any."""
        return 0 if None in held else max(0, (self.allocated or 0) - sum(filter(None, held)))

    def is_out(self, upcoming: Upcoming) -> bool:
        """Whether it is out of service with no known end. Maintenance that a reservation explains has one."""
        if self.state == NodeState.MAINTENANCE:
            return not upcoming.in_maintenance(self.provider, self.name)
        return self.state in OUT_OF_SERVICE


class Hold(NamedTuple):
    """A job's GPUs on one node. With no `job`, it is all that others hold there until that time."""

    gpus: int | None
    deadline: datetime | None
    job: int | None = None
    label: str = ""
    name: str = ""
    owner: str = ""
    started_at: datetime | None = None


def check_start(since: datetime) -> None:
    if since > timezone.now() + FURTHEST:
        raise Invalid(f"The calendar reaches {FURTHEST.days} days ahead. Give an earlier “since”.")


def calendar_nodes(nodes: QuerySet[Node]) -> list[CalendarNode]:
    """In the order given. Loading whole nodes would take ten times as long."""
    known, providers = catalog.current(), Provider.objects.defer("facts").in_bulk()

    @cache
    def models(slots: str) -> str:
        spellings = {gpu["model"] for gpu in msgspec.json.decode(slots)}
        return " + ".join(sorted({known.model(text).pool for text in spellings if text}))

    columns = ("pk", "name", "provider", "state", "drain_reason", "reason", "gpus_total", "gpus_allocated")
    rows = nodes.values_list(*columns, "reported_rack", Cast("gpus", TextField()))
    found = []
    for pk, name, owner, state, ours, reason, gpus, allocated, rack, slots in rows:
        if provider := providers.get(owner):  # one can be added between the two queries
            rack = provider.rack_of(name, rack)
            found.append(CalendarNode(pk, name, provider, state, ours or reason, gpus, allocated, rack, models(slots)))
    return found


def _holding() -> QuerySet[Job]:
    return Job.objects.filter(LIVE, state__in=HOLDING_STATES)


def _clusters() -> dict[int, str]:
    return dict(Provider.objects.filter(archived_at=None).values_list("pk", "cluster"))


@shared("jobs")
def fleet_load() -> dict[Place, list[tuple[int | None, float | None]]]:
    """On each node: so many GPUs are held until this epoch. Either is None where it is not known."""
    jobs = once(_holding(), "native_id", "kind").filter(attempts__ended_at=None, attempts__allocations__ended_at=None)
    jobs = jobs.annotate(node=F("attempts__allocations__node"), until=SecondsBetween(Value(_EPOCH), "deadline"))
    clusters, found = _clusters(), defaultdict(list)
    # As numbers: reading ten thousand times would take longer than the query.
    rows: Iterable[Any] = jobs.values_list("provider", "node", "attempts__allocations__gpus", "until")
    for provider, node, gpus, until in rows:
        found[clusters.get(provider, ""), node].append((gpus, until))
    return dict(found)


def holds_on(actor: Actor, nodes: Sequence[CalendarNode]) -> dict[Place, list[Hold]]:
    """Those that last longest come first."""
    if not nodes:
        return {}
    seen: Collection[int] | None = None
    if not actor.sees_everyone:
        seen = set(visible_jobs(actor).filter(LIVE).values_list("pk", flat=True))
    columns = ("provider", "native_id", "kind", "deadline", "id", "label", "name", "owner", "started_at")
    of_job = [f"attempt__job__{name}" for name in columns]
    found: dict[Place, list[Hold]] = {node.place: [] for node in nodes}
    others: Counter[tuple[Place, datetime | None, bool]] = Counter()
    held = Allocation.objects.filter(ended_at=None, attempt__ended_at=None, attempt__job__state__in=HOLDING_STATES)
    clusters, repeated = _clusters(), set(copies(_holding()).values_list("pk", flat=True))
    listings: defaultdict[tuple[Place, str, str], list[Hold]] = defaultdict(list)  # of one job, by each provider
    for names in chunks(sorted({node.name for node in nodes})):
        rows = held.filter(node__in=names).values_list("node", *of_job).annotate(Sum("gpus"))
        for node, provider, native_id, kind, *rest, gpus in rows:
            if (place := (clusters.get(provider, ""), node)) in found:
                listings[place, native_id, kind].append(Hold(gpus, *rest))
    for (place, *_), same in listings.items():
        hold = max(same, key=lambda it: (seen is None or it.job in seen, it.job not in repeated))
        if seen is None or hold.job in seen:
            found[place].append(hold)
        else:
            others[place, hold.deadline, hold.gpus is not None] += hold.gpus or 0
    for (place, deadline, sized), gpus in others.items():
        found[place].append(Hold(gpus if sized else None, deadline))
    for holds in found.values():
        holds.sort(key=lambda it: (it.deadline is None, it.deadline or _EPOCH, it.job or 0, it.gpus or 0), reverse=True)
    return found
