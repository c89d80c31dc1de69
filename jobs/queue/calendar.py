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
from fleet.db import SecondsBetween, chunks
from fleet.filters import OUT_OF_SERVICE
from fleet.models import Node, Provider
from fleet.permissions import Actor
from fleet.providers.reports import HOLDING_STATES, NodeState
from fleet.upcoming import Upcoming
from jobs.models import LIVE, Allocation, Job
from jobs.permissions import visible_jobs

LONGEST_SPAN = timedelta(days=31)
FURTHEST = timedelta(days=366)
_EPOCH = datetime.fromtimestamp(0, UTC)

Place = tuple[int, str]  # a provider's id and a node's name


class CalendarNode(NamedTuple):
    pk: int
    name: str
    provider: Provider
    state: str
    reason: str
    gpus: int | None
    rack: str
    models: str  # the names of its GPU models, joined

    @property
    def place(self) -> Place:
        return self.provider.pk, self.name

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

    columns = ("pk", "name", "provider", "state", "drain_reason", "reason", "gpus_total", "reported_rack")
    found = []
    for pk, name, owner, state, ours, reason, gpus, rack, slots in nodes.values_list(
        *columns, Cast("gpus", TextField())
    ):
        if provider := providers.get(owner):  # one can be added between the two queries
            rack = provider.rack_of(name, rack)
            found.append(CalendarNode(pk, name, provider, state, ours or reason, gpus, rack, models(slots)))
    return found


def _held() -> QuerySet[Allocation]:
    return Allocation.objects.filter(ended_at=None, attempt__ended_at=None, attempt__job__state__in=HOLDING_STATES)


@shared("jobs")
def fleet_load() -> dict[Place, list[tuple[int | None, float | None]]]:
    """On each node: so many GPUs are held until this epoch. Either is None where it is not known."""
    jobs = Job.objects.filter(
        LIVE, state__in=HOLDING_STATES, attempts__ended_at=None, attempts__allocations__ended_at=None
    ).annotate(node=F("attempts__allocations__node"), until=SecondsBetween(Value(_EPOCH), "deadline"))
    found = defaultdict(list)
    # As numbers: reading ten thousand times would take longer than the query.
    rows: Iterable[Any] = jobs.values_list("provider", "node", "attempts__allocations__gpus", "until")
    for provider, node, gpus, until in rows:
        found[provider, node].append((gpus, until))
    return dict(found)


def holds_on(actor: Actor, nodes: Sequence[CalendarNode]) -> dict[Place, list[Hold]]:
    """Those that last longest come first."""
    if not nodes:
        return {}
    seen: Collection[int] | None = None
    if not actor.sees_everyone:
        seen = set(visible_jobs(actor).filter(LIVE).values_list("pk", flat=True))
    columns = ("provider", "deadline", "id", "label", "name", "owner", "started_at")
    of_job = [f"attempt__job__{name}" for name in columns]
    found: dict[Place, list[Hold]] = {node.place: [] for node in nodes}
    others: Counter[tuple[Place, datetime | None, bool]] = Counter()
    for names in chunks(sorted({node.name for node in nodes})):
        rows = _held().filter(node__in=names).values_list("node", *of_job).annotate(Sum("gpus"))
        for node, provider, deadline, pk, label, name, owner, started_at, gpus in rows:
            if (place := (provider, node)) not in found:
                continue
            if seen is None or pk in seen:
                found[place].append(Hold(gpus, deadline, pk, label, name, owner, started_at))
            else:
                others[place, deadline, gpus is not None] += gpus or 0
    for (place, deadline, sized), gpus in others.items():
        found[place].append(Hold(gpus if sized else None, deadline))
    for holds in found.values():
        holds.sort(key=lambda it: (it.deadline is None, it.deadline or _EPOCH, it.job or 0, it.gpus or 0), reverse=True)
    return found
