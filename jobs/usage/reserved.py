"""How much of what a reservation kept for people went unused."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from django.conf import settings
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from fleet import catalog
from fleet.cache import shared
from fleet.db import chunks
from fleet.models import Condition, Feed, NodeInterval, Reservation
from jobs.models import Allocation
from jobs.usage.models import UsageInterval


class ReservedUse(NamedTuple):
    """So far, and only for the time in which gpudeck saw a node in service."""

    gpu_hours: float
    unused_gpu_hours: float

    @property
    def unused_pct(self) -> float:
        return 100 * self.unused_gpu_hours / self.gpu_hours


def reserved_use(rows: Iterable[Reservation]) -> dict[int, ReservedUse]:
    """By id, for those that have begun. Which GPUs one holds on a part of a node is not known, nor is its use."""
    begun = (row for row in rows if row.confirmed and row.has_begun and row.whole_nodes and not row.maintenance)
    return _uses(tuple((row.pk, row.ended_at) for row in begun))


@shared()
def _uses(keys: tuple[tuple[int, datetime | None], ...]) -> dict[int, ReservedUse]:
    rows = (row for some in chunks([pk for pk, _ in keys]) for row in Reservation.records.filter(pk__in=some))
    return {row.pk: use for row in rows if (use := _use(row))}


def _use(row: Reservation) -> ReservedUse | None:
    # Only for the time whose jobs are known: older ones have been pruned, and later ones are not polled yet.
    polled = Feed.objects.filter(provider=row.provider_id, name="jobs").values_list("succeeded_at", flat=True).first()
    if polled is None:
        return None
    start = max(row.starts_at, timezone.now() - timedelta(days=settings.RETENTION_DAYS))
    end = min(filter(None, (row.ends_at, row.ended_at, polled)))
    during = Q(started_at__lt=end) & (Q(ended_at=None) | Q(ended_at__gt=start))
    kept = used = 0.0
    for names in chunks(row.nodes):
        usable = NodeInterval.objects.filter(during, provider=row.provider_id, node__in=names, observed=True)
        usable = usable.filter(condition__in=(Condition.IN_SERVICE, Condition.RESERVED), slots__gt=0)
        spans = defaultdict(set)  # a node has the same ones for each of its models
        for node, slots, since, until in usable.with_known_until().values_list(
            "node", "slots", "started_at", "known_until"
        ):
            spans[node].add(span := (max(start, since), min(end, until)))
            kept += slots * _hours(*span)
        held = Allocation.objects.filter(during, node__in=names, attempt__job__provider=row.provider_id)
        columns = ("attempt", "node", "gpus", "started_at", "ended_at", "attempt__gpus", "attempt__job__nodes")
        parts = _parts_of_slots(held)
        for attempt, node, gpus, since, until, in_all, its_nodes in held.values_list(*columns):
            if gpus is None and in_all is None:
                return None
            # A job in a reservation has all its nodes there, so an even split gives the right sum.
            share = gpus if gpus is not None else (in_all or 0) / max(1, len(its_nodes))
            share *= parts.get(attempt, 1)
            used += share * sum(_hours(max(since, first), min(until or last, last)) for first, last in spans[node])
    return ReservedUse(kept, max(0.0, kept - used)) if kept else None


def _parts_of_slots(held: QuerySet[Allocation]) -> dict[int, float]:
    """By attempt, which is its run's id, for those that hold shards or the like. A MIG slice is a whole slot."""
    known = catalog.current()
    less = UsageInterval.objects.filter(run__in=held.values("attempt"), gpus__lt=F("devices"))
    return {
        attempt: min(1, (gpus or 0) / (devices or 1) / (known.model(model).share or 1))
        for attempt, model, gpus, devices in less.values_list("run", "model", "gpus", "devices")
    }


def _hours(start: datetime, end: datetime) -> float:
    return max(0.0, (end - start).total_seconds() / 3600)
