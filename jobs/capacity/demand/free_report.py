"""The GPU-hours that stood free while jobs waited, over a period."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import Sum
from django.utils import timezone

from fleet.models import Node
from jobs.capacity.demand.free_gpus import Why
from jobs.capacity.demand.models import DAY, QUARTER, FreeDay
from jobs.capacity.demand.recording import WATCHED, decode_quarters
from jobs.capacity.scope import Keys
from jobs.usage.figures import HOUR
from jobs.usage.periods import milliseconds

_COLUMNS = (WATCHED, *(why.value for why in Why))


class FreeLine(NamedTuple):
    key: str
    hours: dict[Why, float]

    @property
    def gpu_hours(self) -> float:
        return sum(hours for why, hours in self.hours.items() if why is not Why.OTHER_MODEL)


class FreeReport(NamedTuple):
    total: FreeLine | None  # None if no part of the period was watched
    lines: list[FreeLine]  # the most hours first. A node in several partitions is in the line of each
    watched_pct: float  # of the period so far, as a mean over the clusters


def free_report(keys: Keys, by: str) -> FreeReport:
    since, until = keys.scope.edges
    total, watched = Counter[str](), Counter[str]()
    by_key: dict[str, Counter[str]] = defaultdict(Counter)
    for provider, model, listed, times in _sums(since, until):
        if provider in keys.providers:
            watched[keys.providers[provider].cluster] += times.pop(WATCHED, 0)
        partitions = [name for name in listed.split(",") if keys.covers(provider, name, model)]
        if partitions and any(times.values()):
            total.update(times)
            for key in {keys.key(by, provider, name, model) for name in partitions}:
                by_key[key].update(times)
    if not watched.total():
        return FreeReport(None, [], 0)
    nodes = Node.objects.filter(provider__in=keys.providers, scheduled=True, retired_at=None, gpus_total__gt=0)
    clusters = {*watched, *(keys.providers[pk].cluster for pk in nodes.values_list("provider", flat=True).distinct())}
    length = max(1, min(until, milliseconds(timezone.now())) - since)
    lines = sorted((_line(*item) for item in by_key.items()), key=lambda line: (-line.gpu_hours, line.key))
    return FreeReport(_line("", total), lines, min(100, 100 * watched.total() / length / len(clusters)))


def _line(key: str, times: Counter[str]) -> FreeLine:
    return FreeLine(key, {why: times[why] / HOUR for why in Why})


def _sums(since: int, until: int) -> Iterator[tuple[int, str, str, dict[str, int]]]:
    """The whole days of UTC from their columns, and the two at the edges from their quarter hours."""
    first, after = -(-since // DAY), until // DAY
    whole = FreeDay.objects.filter(day__gte=first, day__lt=after).values_list("provider", "model", "partitions")
    for provider, model, partitions, *times in whole.annotate(*(Sum(name) for name in _COLUMNS)).order_by():
        yield provider, model, partitions, dict(zip(_COLUMNS, map(int, times), strict=True))
    edges = FreeDay.objects.filter(day__in={at // DAY for at in (since, until) if at % DAY})
    for provider, model, partitions, day, text in edges.values_list(
        "provider", "model", "partitions", "day", "quarters"
    ):
        wanted = range((since - day * DAY) // QUARTER, (until - day * DAY) // QUARTER)
        parts = decode_quarters(text).items()
        yield provider, model, partitions, {name: sum(its.get(at, 0) for at in wanted) for name, its in parts}
