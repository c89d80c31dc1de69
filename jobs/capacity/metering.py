"""Adds up the fleet's power readings hour by hour, in a worker, before they are pruned."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from operator import add
from typing import Any, NamedTuple

import msgspec
from django.db import transaction
from django.db.models import F, Min, QuerySet, TextField
from django.db.models.functions import Cast, Least
from django.utils import timezone

from fleet.batches import give_way
from fleet.metrics import history
from fleet.metrics.power import HOUR, drawn
from fleet.models import Chunk, Machine, Node, Provider, Series
from jobs.capacity.models import EnergyDay, Meter

DAY = 24 * HOUR
MACHINES_AT_ONCE = 100

_Alike = tuple[tuple[str, ...], str]  # partitions and a model


class Cards(msgspec.Struct, array_like=True, gc=False):
    """Those that are alike, with figures for each of a day's 24 hours."""

    partitions: tuple[str, ...]
    model: str
    watt_hours: list[float]
    hours: list[float]  # card-hours with a reading


class _Slot(msgspec.Struct):
    index: int | None = None
    model: str | None = None


class _Place(NamedTuple):
    provider_id: int
    partitions: tuple[str, ...]
    models: dict[int | None, str]  # by a card's index, and under None that of all the others


decode = msgspec.msgpack.Decoder(list[Cards]).decode
_slots = msgspec.json.Decoder(list[_Slot]).decode


def metered_until() -> int:
    return Meter.objects.values_list("until", flat=True).first() or 0


def rewind(since: float, **signal: Any) -> None:
    hour = int(since) - int(since) % HOUR
    Meter.objects.update(until=Least("until", hour), rewinds=F("rewinds") + 1)


def hand_over(provider: Provider, rows: QuerySet[Any], **signal: Any) -> None:
    """A deleted provider's sums go with it. Those of machines that the site keeps are made again, for their heir."""
    if rows.model is EnergyDay and Provider.objects.filter(site=provider.site, deleting=False).exists():
        rewind(0)


def catch_up(seconds: float = math.inf) -> bool:
    """False if it is not done in time."""
    stop_at, now = time.monotonic() + seconds, int(timezone.now().timestamp())
    target = now - history.LATE - (now - history.LATE) % HOUR
    if metered_until() >= target or not (places := _places()):
        return True
    Meter.objects.get_or_create(pk=1)
    while (meter := Meter.objects.get()).until < target:
        start = _first_hour(meter.until, now, target)
        end = min(target, start - start % DAY + DAY)
        found = _add_up(places, start, end)
        give_way()
        with transaction.atomic():
            if Meter.objects.filter(until=meter.until, rewinds=meter.rewinds).update(until=end):
                _store(found, start, end)
        if end < target and time.monotonic() > stop_at:
            return False
    return True


def _first_hour(until: int, now: int, target: int) -> int:
    """Hours whose readings are pruned keep the sums that they have."""
    if not until:
        hourly = Chunk.objects.filter(step=history.HOURLY.step, series__machine__isnull=False)
        until = hourly.aggregate(first=Min("start"))["first"] or target - HOUR
    kept_since = now - history.HOURLY.kept
    return min(target - HOUR, max(until, kept_since + -kept_since % HOUR))


def _places() -> dict[int, _Place]:
    """By machine: under the provider and the names that its hours have. One that no node stands for is its reader's."""
    providers = dict(Provider.objects.filter(deleting=False).values_list("pk", "site"))
    nodes = Node.objects.filter(provider__in=providers, machine__isnull=False)
    nodes = nodes.order_by(F("retired_at").asc(nulls_last=True), "-duplicate")  # the one that counts comes last
    listed = {row[0]: row[1:] for row in nodes.values_list("machine", "provider", "partitions", _as_text("gpus"))}
    found = {}
    for pk, site, reader, cards in Machine.objects.values_list("pk", "site", "gpus_provider", _as_text("gpus")):
        provider_id, partitions, slots = listed.get(pk, (reader, (), "[]"))
        spellings = {slot.model for slot in _slots(slots)}
        named = {None: spellings.pop()} if len(spellings) == 1 else {it.index: it.model for it in _slots(cards)}
        if providers.get(provider_id) == site:  # a site that was joined to another leaves its copy of a machine behind
            found[pk] = _Place(provider_id, tuple(sorted(partitions)), {at: it or "" for at, it in named.items()})
    return found


def _as_text(column: str) -> Cast:
    return Cast(column, TextField())


def _add_up(places: dict[int, _Place], start: int, end: int) -> dict[int, dict[_Alike, Cards]]:
    """By provider, and then by partitions and model, with figures only for the hours between the two times."""
    found: dict[int, dict[_Alike, Cards]] = defaultdict(dict)
    for series in _series(list(places)):
        for card in drawn(series, start, end):
            provider_id, partitions, models = places[card.machine_id]
            key = partitions, models.get(card.card, models.get(None, ""))
            if alike := found[provider_id].get(key):
                alike.watt_hours[:] = map(add, alike.watt_hours, card.watt_hours)
                alike.hours[:] = map(add, alike.hours, card.hours)
            else:
                found[provider_id][key] = Cards(*key, card.watt_hours, card.hours)
    return found


def _series(machine_ids: list[int]) -> Iterator[list[Series]]:
    for first in range(0, len(machine_ids), MACHINES_AT_ONCE):
        yield list(Series.objects.filter(machine__in=machine_ids[first : first + MACHINES_AT_ONCE]))


def _store(found: dict[int, dict[_Alike, Cards]], start: int, end: int) -> None:
    """Replaces these hours of their day."""
    day = start - start % DAY
    hours, none = slice((start - day) // HOUR, (end - day) // HOUR), [0.0] * ((end - start) // HOUR)
    rows = {row.provider_id: row for row in EnergyDay.objects.filter(start=day)}
    for provider_id in Provider.objects.filter(pk__in={*found, *rows}, deleting=False).values_list("pk", flat=True):
        row = rows.get(provider_id) or EnergyDay(provider_id=provider_id, start=day)
        kept = {(it.partitions, it.model): it for it in (decode(row.cards) if row.pk else ())}
        for key in {*kept, *found[provider_id]}:
            cards, new = kept.setdefault(key, Cards(*key, [0.0] * 24, [0.0] * 24)), found[provider_id].get(key)
            cards.watt_hours[hours], cards.hours[hours] = (new.watt_hours, new.hours) if new else (none, none)
        row.cards = msgspec.msgpack.encode([it for it in kept.values() if any(it.hours)])
        row.save()
