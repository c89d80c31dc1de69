"""Queued demand: the GPUs that jobs asked for, times the time for which they were eligible and had not started.

The ledger's sums hold a wait up to its last change of cause. The rest of a live one is added here, up to the last good
poll of its provider.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from django.db.models import Aggregate, BigIntegerField, Func, Q, QuerySet, TextField
from django.db.models.expressions import Combinable, RawSQL
from django.db.models.functions import Cast
from django.utils import timezone

from fleet import catalog
from fleet.db import dialect, snapshot
from fleet.models import NodeInterval, Provider
from jobs.capacity.scope import Scope
from jobs.usage import ledger
from jobs.usage.causes import BLOCKED
from jobs.usage.live import Horizons
from jobs.usage.models import DemandTotal, UsageRun
from jobs.usage.periods import by_day
from jobs.usage.reports import CATCH_UP_SECONDS, NotReady
from jobs.usage.requests import tally_older_runs

TALLY_SECONDS = 0.5  # that a report may spend on the runs from before an upgrade. A worker does the rest

decode_times = msgspec.json.Decoder(list[int]).decode


class Queued(NamedTuple):
    """A part of one day's demand. Several can have the same names."""

    day: int
    provider: int
    partition: str  # as `Homes` gives it, and so is the model
    model: str
    time: float  # GPU-milliseconds
    unsized: float  # milliseconds that jobs waited whose size is not known, which are not in `time`
    undated: int  # jobs that ran, and whose wait is not known


class Homes:
    """Where a wait belongs: where its job ran, or else with what it asked for.

    A request for any model belongs to a model if its partitions have no other. Otherwise its model is empty, and a
    request for several partitions has their names, joined by commas. So each wait is in one row.
    """

    def __init__(self) -> None:
        self.model = cache(self._model)

    def _model(self, provider_id: int, partition: str, model: str) -> str:
        if model:
            return model
        asked, name_of = set(filter(None, partition.split(","))), catalog.current().model
        offered = self._offered[self._clusters.get(provider_id, "")]
        models = {its for partitions, its in offered if not (asked and partitions) or not asked.isdisjoint(partitions)}
        names = {name_of(spelling).name for spelling in models}
        return models.pop() if len(models) == 1 else names.pop() if len(names) == 1 else ""

    @cached_property
    def _clusters(self) -> dict[int, str]:
        return dict(Provider.objects.values_list("pk", "cluster"))

    @cached_property
    def _offered(self) -> dict[str, list[tuple[list[str], str]]]:
        found = defaultdict(list)
        rows = NodeInterval.objects.filter(ended_at=None, gpus__gt=0)
        for provider, model, text in rows.values_list("provider", "model", Cast("partitions", TextField())).distinct():
            found[self._clusters[provider]].append((msgspec.json.decode(text), model))
        return found


@contextmanager
def whole_sums() -> Iterator[None]:
    """A snapshot in which the sums of demand are whole. It raises `NotReady` while they are being made."""
    for _ in range(2):
        with snapshot():
            if ledger.catch_up(-1) and tally_older_runs(-1):  # with no time, they only tell
                yield
                return
        if not (ledger.catch_up(CATCH_UP_SECONDS) and tally_older_runs(TALLY_SECONDS)):
            break
    raise NotReady("The waits of earlier jobs are still being added up. Try again in a few minutes.")


def queued_by_day(scope: Scope) -> list[Queued] | None:
    """Of the whole fleet, for `Keys` to filter. None while an upgrade or a new time zone has left the sums unmade."""
    days = scope.days
    stored = DemandTotal.objects.filter(monthly=0, start__gte=days.start, start__lt=days.stop)
    stored = stored.filter(Q(queued__gt=0) | Q(unsized__gt=0) | Q(undated__gt=0))
    try:
        with whole_sums():
            sums = stored.values_list("start", "provider", "partition", "model", "queued", "unsized", "undated")
            rows: list[tuple[Any, ...]] = [*sums, *((*row, 0) for row in _live(scope))]
            home = Homes().model
            return [Queued._make((*row[:3], row[3] or home(*row[1:4]), *row[4:])) for row in rows]
    except NotReady:
        return None


def waiting_runs() -> QuerySet[Any]:
    """Each has `since`, from when the sums lack its wait, and `stop`, up to when it is known to have waited."""
    greatest, horizon = dialect().greatest, Horizons(timezone.now()).sql(0)
    runs = UsageRun.objects.filter(until=None, started=None, outcome="waiting", eligible__isnull=False)
    return runs.filter(Q(asked=None) | Q(asked__gt=0)).annotate(
        since=RawSQL(f"{greatest}(eligible, coalesce(cause_since, 0))", (), BigIntegerField()),
        stop=RawSQL(f"{greatest}(seen, {horizon})", (), BigIntegerField()),
    )


def json_list(column: str | Combinable, **options: Any) -> Func:
    """Thousands of numbers come far quicker as one text than as rows."""
    return Cast(_List(column, function=dialect().json_list, **options), TextField())


class _List(Aggregate):
    output_field = TextField()


def _live(scope: Scope) -> Iterator[tuple[int, int, str, str, float, float]]:
    first, after = scope.edges
    runs = waiting_runs().exclude(cause=BLOCKED)
    alike = runs.values_list("provider", "partition", "model", "asked", "tasks", "stop")
    sums: dict[tuple[int, int, str, str], list[float]] = defaultdict(lambda: [0, 0])
    for provider, partition, model, asked, tasks, stop, text in alike.annotate(starts=json_list("since")).order_by():
        for day, time in _by_day(sorted(decode_times(text)), first, min(stop, after)):
            sums[day, provider, partition, model][asked is None] += time * tasks * (asked or 1)
    return ((*key, time, unsized) for key, (time, unsized) in sums.items())


def _by_day(starts: Sequence[int], since: int, until: int) -> Iterator[tuple[int, int]]:
    """The time on each day of waits that began at `starts` and all go on."""
    at = max(since, starts[0])
    begun = bisect_left(starts, at)
    for day, length in by_day(at, until, settings.TIME_ZONE):
        at += length
        new = starts[begun : bisect_left(starts, at)]
        yield day, begun * length + len(new) * at - sum(new)
        begun += len(new)
