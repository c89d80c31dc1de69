"""Adds up, look by look, the GPUs that stand free while jobs wait. Time that no two looks enclose is not known."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import F, QuerySet

from fleet.batches import give_way
from fleet.db import save_all
from fleet.models import Provider
from fleet.polling.freshness import current_providers
from jobs.capacity.demand.free_gpus import Finding, find_free_gpus
from jobs.capacity.demand.models import DAY, QUARTER, FreeDay, LastLook
from jobs.queue.blockers import Blocker
from jobs.queue.snapshot import Snapshot
from jobs.usage.ledger import first_kept_day
from jobs.usage.periods import EPOCH, milliseconds

WATCHED = "watched"
# For how long a look holds. The next is due after a minute while jobs wait, and otherwise after five.
WITH_WAITING_JOBS, WITHOUT = 3 * 60_000, 7 * 60_000

decode_quarters = msgspec.json.Decoder(dict[str, dict[int, int]]).decode
_decode_findings = msgspec.json.Decoder(list[Finding]).decode


def record_look(snapshot: Snapshot, blockers: Mapping[int, Blocker], *, current: bool, **signal: Any) -> None:
    provider, now = snapshot.provider, milliseconds(snapshot.now)
    if not (snapshot.hosts and provider.nodes.filter(scheduled=True).exists()):
        return
    if not (current and _speaks_for_cluster(provider)):
        LastLook.objects.filter(provider=provider).delete()
        return
    findings = msgspec.json.encode(find_free_gpus(snapshot, blockers)).decode()
    look = {"at": now, "good_until": now + (WITH_WAITING_JOBS if snapshot.queued else WITHOUT), "findings": findings}
    give_way(to_actions=False)
    with transaction.atomic():
        provider.lock()
        of_cluster = LastLook.objects.filter(provider__cluster=provider.cluster)
        if last := of_cluster.filter(provider=provider).first():
            if last.at < now <= last.good_until:
                add_findings(provider.pk, [(last.at, now, _decode_findings(last.findings))])
            LastLook.objects.filter(pk=last.pk).update(**look)
        else:
            of_cluster.delete()
            LastLook.objects.create(provider=provider, **look)


def _speaks_for_cluster(provider: Provider) -> bool:
    """Of several providers of one cluster, the first that is current does."""
    earlier = set(Provider.objects.filter(cluster=provider.cluster, pk__lt=provider.pk).values_list("pk", flat=True))
    return not earlier or earlier.isdisjoint(current_providers())


def add_findings(provider_id: int, spans: Sequence[tuple[int, int, Sequence[Finding]]]) -> None:
    """Each is a start, an end, and what held all that time. The caller holds the provider's lock."""
    added: dict[tuple[int, str, str], Counter[tuple[str, int]]] = defaultdict(Counter)
    for since, until, findings in spans:
        for start in range(since - since % QUARTER, until, QUARTER):
            length = min(until, start + QUARTER) - max(since, start)
            day, quarter = start // DAY, start % DAY // QUARTER
            added[day, "", ""][WATCHED, quarter] += length
            for model, partitions, why, gpus in findings:
                added[day, model, partitions][why.value, quarter] += round(length * gpus)
    stored = FreeDay.objects.filter(provider=provider_id, day__in={day for day, *_ in added})
    rows = {(row.day, row.model, row.partitions): row for row in stored}
    for key, times in added.items():
        row = rows.setdefault(key, FreeDay(provider_id=provider_id, day=key[0], model=key[1], partitions=key[2]))
        quarters = decode_quarters(row.quarters)
        for (column, quarter), time in times.items():
            parts = quarters.setdefault(column, {})
            parts[quarter] = parts.get(quarter, 0) + time
            setattr(row, column, getattr(row, column) + time)
        row.quarters = msgspec.json.encode(quarters).decode()
    save_all(FreeDay, [rows[key] for key in added])


def hand_over(provider: Provider, rows: QuerySet[Any], **signal: Any) -> None:
    """As with usage, what a deleted provider saw stays with its cluster if that has another."""
    twins = Provider.objects.filter(cluster=provider.cluster, deleting=False).exclude(pk=provider.pk)
    if rows.model is FreeDay and (heir := twins.order_by(F("archived_at").desc(nulls_first=True), "pk").first()):
        rows.update(provider=heir)


def expired_days() -> QuerySet[FreeDay]:
    """They are kept as long as usage is."""
    return FreeDay.objects.filter(day__lt=(date.fromordinal(first_kept_day()) - EPOCH.date()).days - 1)
