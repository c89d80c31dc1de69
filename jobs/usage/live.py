"""Adding up the live runs, which are not in the totals since they grow. The database does it, as `split` would.

An open interval is not rewritten while polls confirm it, so its feed's last good poll is its last sighting.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from django.conf import settings
from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import BigIntegerField, Q, QuerySet
from django.db.models.expressions import RawSQL

from fleet.db import dialect
from fleet.polling.freshness import freshness
from fleet.providers.reports import JobKind
from jobs.usage.models import UsageInterval, UsageRun
from jobs.usage.periods import day_of, midnight, milliseconds
from jobs.usage.runs import HELD, Run
from jobs.usage.totals import AMOUNTS, SEPARATOR, Figures
from jobs.usage.waits import LONGEST_WAIT

Sum = tuple[Sequence[Any], int, Figures, Sequence[int]]  # the values of its keys, its day, its figures and its waits

_decode_waits = msgspec.json.Decoder(list[int]).decode


class Horizons:
    """Up to when each provider's live runs are known to have lasted. If that is stale, the time since is uncertain."""

    def __init__(self, now: datetime) -> None:
        self.now = milliseconds(now)
        feeds = [feed for source in freshness(archived=True) for feed in source.feeds if feed.succeeded_at]
        self.by_kind = {
            (feed.provider_id, str(JobKind(kind))): (milliseconds(feed.succeeded_at or now), feed.stale)
            for feed in sorted(feeds, key=lambda feed: feed.succeeded_at or now)
            for kind in feed.job_kinds
        }

    def of(self, run: Run) -> tuple[int, int]:
        """The last two arguments of `split`."""
        at, stale = self.by_kind.get((run.provider, run.kind), (0, False))
        return at, self.now * stale

    def sql(self, position: int) -> str:
        """A row's horizon, or for position 1 whether that is stale."""
        kinds = defaultdict(list)
        for (provider, kind), values in self.by_kind.items():
            kinds[provider, int(values[position])] += [f"'{kind}'"] if values[position] else []
        cases = [
            f"WHEN provider_id = {provider} AND kind IN ({', '.join(names)}) THEN {value}"
            for (provider, value), names in kinds.items()
            if names
        ]
        return f"CASE {' '.join(cases)} ELSE 0 END" if cases else "0"


def sums(wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> Iterator[Sum]:
    """`days` are the first of each period to tell apart, and then the day after the last."""
    yield from _times(wanted, keys, days, horizons)
    yield from _runs(wanted, keys, days, horizons)


def _times(wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> Iterator[Sum]:
    """Each amount grows evenly over its interval, so intervals that begin in one period and end together add up."""
    greatest, edges = dialect().greatest, [midnight(day, settings.TIME_ZONE) for day in days]
    rows = UsageInterval.objects.filter(wanted, live=True, day__lt=days[-1])
    alike = {
        "stop": f'coalesce("until", {greatest}(since, seen, {horizons.sql(0)}))',
        "doubted": f'CASE WHEN "until" IS NULL THEN {horizons.sql(1)} ELSE 0 END',
        "period": _period("day", days),
        "unsized": "CASE WHEN gpus IS NULL THEN 1 ELSE 0 END",
        "costed": "CASE WHEN cost IS NULL THEN 0 ELSE 1 END",
    }
    by = ["model", "partition", "qos", "condition", "currency", *alike]
    whole = ["coalesce(gpus, 1) * (stop - since)", *(f"CAST({name} AS float)" for name in AMOUNTS)]
    rates = ["coalesce(gpus, 1)", *(f"CAST({name} AS float) / nullif(stop - since, 0)" for name in AMOUNTS)]
    totals = [f"coalesce(sum({value}), 0)" for value in (*whole, *rates)]
    for names, row in _grouped(rows, keys, by, alike, ("gpus", "since", *AMOUNTS), totals):
        model, partition, qos, condition, currency, stop, doubted, period, unsized, costed, *amounts = row
        what, amounts, rate = SEPARATOR.join((model, partition, qos)), amounts[: len(whole)], amounts[len(whole) :]
        for place in range(max(period, 0), min(len(days) - 1, bisect_right(edges, horizons.now if doubted else stop))):
            start, end, figures = edges[place], edges[place + 1], Figures()
            if place != period:
                shares = [each * max(0, min(stop, end) - start) for each in rate]
            else:
                shares = (
                    [all - each * (stop - end) for all, each in zip(amounts, rate, strict=True)]
                    if stop > end
                    else amounts
                )
            time, *others = map(round, shares)
            figures.add_time(condition, what, currency if costed else None, 0 if unsized else time, others)
            figures.unsized = time if unsized and condition == HELD else 0
            if doubted and not unsized:
                figures.uncertain += round(rate[0] * max(0, min(horizons.now, end) - max(stop, start)))
            yield names, days[place], figures, ()


def _runs(wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> Iterator[Sum]:
    greatest = dialect().greatest
    rows = UsageRun.objects.filter(wanted, until=None, first_day__lt=days[-1]).exclude(outcome="")
    alike = {"stop": f"{greatest}(seen, {horizons.sql(0)})", "period": _period("first_day", days)}
    waited = f"{greatest}(0, coalesce(started, stop) - eligible) / 1000"
    totals = ["count(*)", f"CAST({dialect().json_list}({waited}) FILTER (WHERE eligible IS NOT NULL) AS text)"]
    by = ["outcome", "tasks", "untimed", *alike]
    for names, row in _grouped(rows, keys, by, alike, ("started", "eligible"), totals):
        outcome, tasks, untimed, stop, period, count, text = row
        if days[0] <= (day := day_of(stop, settings.TIME_ZONE)) < days[-1]:
            figures = Figures(untimed=count * untimed)
            setattr(figures, outcome, count * tasks)
            yield names, day, figures, ()
        if text and period >= 0:
            waits, figures = _decode_waits(text), Figures()
            for wait in waits if tasks != 1 else ():
                figures.array_waits[min(wait, LONGEST_WAIT)] = figures.array_waits.get(wait, 0) + tasks
            yield names, days[period], figures, waits if tasks == 1 else ()


def _period(column: str, days: Sequence[int]) -> str:
    """The place in `days` of the period that holds the day, or -1 before the first."""
    if days[-1] - days[0] == len(days) - 1:
        return f"{dialect().greatest}(-1, {column} - {days[0]})"
    cases = (f"WHEN {column} >= {day} THEN {place}" for place, day in reversed(list(enumerate(days[:-1]))))
    return f"CASE {' '.join(cases)} ELSE -1 END"


def _grouped(
    rows: QuerySet[Any],
    keys: Sequence[str],
    by: list[str],
    made: dict[str, str],
    read: Sequence[str],
    totals: list[str],
) -> Iterator[tuple[Sequence[Any], Sequence[Any]]]:
    """The values of `keys`, then those of `by` and `totals`. Only numbers and our own words are written into the SQL."""
    rows = rows.annotate(**{name: RawSQL(sql, (), BigIntegerField()) for name, sql in made.items()})
    try:
        # The limit keeps PostgreSQL from working out each of `made` again wherever it is used.
        inner, values = rows.values(*dict.fromkeys([*keys, *by, *read]))[: 2**62].query.sql_with_params()
    except EmptyResultSet:
        return
    columns = ", ".join(f'"{name}"' for name in (*keys, *by))
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {columns}, {', '.join(totals)} FROM ({inner}) AS live GROUP BY {columns}", values)
        found = cursor.fetchall()
    yield from ((row[: len(keys)], row[len(keys) :]) for row in found)
