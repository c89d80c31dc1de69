"""The GPUs that the fleet had, and in what state, from the ledger of its nodes."""

from collections.abc import Collection, Iterator
from datetime import timedelta
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import msgspec
from django.db.models import TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet.db import chunks, snapshot
from fleet.models import Condition, Feed, NodeInterval
from jobs.failures.outages import OUT, absences
from jobs.usage.periods import milliseconds, moment_of

RECENT = timedelta(days=2)


class State(StrEnum):
    IN_SERVICE = "in_service"
    RESERVED = "reserved"
    DOWN = "down"  # an outage, as the reliability report counts it. Jobs may still be running on a drained node
    PLANNED = "planned"  # maintenance
    UNKNOWN = "unknown"


_STATES: dict[str, State] = {Condition.IN_SERVICE: State.IN_SERVICE, Condition.RESERVED: State.RESERVED}


class Span(NamedTuple):
    """One node's GPUs of one model in one state. Times are the usage ledger's milliseconds."""

    provider: int
    node: str
    partitions: tuple[str, ...]
    model: str  # as the provider spells it
    gpus: float  # in whole cards
    state: State
    since: int
    until: int


def spans(since: int, until: int, providers: Collection[int]) -> list[Span]:
    """Cut to this time, and to now. Each machine counts once. Of time that no span covers, nothing is known."""
    until = min(until, milliseconds(timezone.now()))
    with snapshot():
        return [span for span in _spans(since, until, list(providers)) if span.since < span.until]


def _spans(since: int, until: int, providers: list[int]) -> Iterator[Span]:
    start, end, at = moment_of(since), moment_of(until), cache(milliseconds)
    feeds = {(it.provider_id, it.name): it for it in Feed.objects.filter(provider__in=providers) if it.succeeded_at}
    now = timezone.now()
    polls = {key: (at(feed.succeeded_at), feed.stale, feed.follows(now)) for key, feed in feeds.items()}
    columns = ("provider", "node", "feed", "model", "gpus", "condition", "started_at", "ended_at")
    every = NodeInterval.objects.filter(duplicate=False, gpus__gt=0).values_list(
        *columns, Cast("partitions", TextField())
    )
    # A recent time is found by the index of ends. Told more, a database may read all of a provider's history.
    if end < now - RECENT:
        every = every.filter(provider__in=providers, started_at__lt=end)
    rows = [*every.filter(ended_at=None, provider__in=providers), *every.filter(ended_at__gt=start)]
    rows = [row for row in rows if row[0] in providers]
    partitions_of = cache(lambda text: tuple(msgspec.json.decode(text)))
    planned = {
        (absence.provider_id, absence.node, at(part.started_at)): at(part.until)
        for names in chunks(list({row[1] for row in rows if row[5] in OUT}))
        for absence in absences(start, end, provider__in=providers, node__in=names)
        for part in absence.parts
        if part.planned
    }
    for provider, node, feed, model, gpus, condition, started, ended, listed in rows:
        first, what = at(started), (provider, node, partitions_of(listed), model, gpus)
        polled, stale, in_time = polls.get((provider, feed), (first, False, False))
        seen = at(ended) if ended else max(first, polled)
        # A node stays as it is until its next poll is overdue. Otherwise a first poll would show no GPUs at all.
        last = until if in_time and not (ended or stale) else seen
        if condition in OUT:  # maintenance can only be the beginning of an interval
            planned_until = planned.get((provider, node, first))
            turn = first if planned_until is None else last if planned_until >= seen else planned_until
            yield Span(*what, State.PLANNED, max(first, since), min(turn, until))
            yield Span(*what, State.DOWN, max(turn, since), min(last, until))
        else:
            yield Span(*what, _STATES.get(condition, State.UNKNOWN), max(first, since), min(last, until))
        if stale and not ended:
            yield Span(*what, State.UNKNOWN, max(last, since), until)
