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
from django.db.models import BigIntegerField, Q, QuerySet
from django.db.models.expressions import RawSQL

from fleet.db import dialect
from fleet.polling.freshness import freshness
from fleet.providers.reports import JobKind
from jobs.usage.models import UsageInterval, UsageRun
from jobs.usage.periods import day_of, midnight, milliseconds
from jobs.usage.runs import HELD, Run
from jobs.usage.totals import AMOUNTS, SEPARATOR, Figures

Sums = dict[tuple[int, Sequence[Any]], tuple[Figures, list[int]]]  # with waits, by day and the values of the keys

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
        kinds: dict[tuple[int, int], list[str]] = defaultdict(list)
        for (provider, kind), values in self.by_kind.items():
            kinds[provider, int(values[position])] += [f"'{kind}'"] if values[position] else []
        cases = [
            f"WHEN provider_id = {provider} AND kind IN ({', '.join(names)}) THEN {value}"
            for (provider, value), names in kinds.items()
            if names
        ]
        return f"CASE {' '.join(cases)} ELSE 0 END" if cases else "0"


def sums(wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> Sums:
    """`days` are the first of each period to tell apart, and then the day after the last."""
    found: Sums = defaultdict(lambda: (Figures(), []))
    _add_times(found, wanted, keys, days, horizons)
    _add_runs(found, wanted, keys, days, horizons)
    return found


def _add_times(found: Sums, wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> None:
    """Each amount grows evenly over its interval, so intervals that begin in one period and end together add up."""
    edges = [midnight(day, settings.TIME_ZONE) for day in days]
    alike = {
        "stop": f'coalesce("until", {dialect().greatest}(since, seen, {horizons.sql(0)}))',
        "doubted": f'CASE WHEN "until" IS NULL THEN {horizons.sql(1)} ELSE 0 END',
        "period": _period("day", days),
        "unsized": "CASE WHEN gpus IS NULL THEN 1 ELSE 0 END",
        "paid_in": "CASE WHEN cost IS NOT NULL THEN currency END",
    }
    amounts = ["coalesce(gpus, 1) * (stop - since)", *(f"CAST(coalesce({name}, 0) AS float)" for name in AMOUNTS)]
    rates = ["coalesce(gpus, 1)", *(f"coalesce({amount} / nullif(stop - since, 0), 0)" for amount in amounts[1:])]
    rows = UsageInterval.objects.filter(wanted, live=True, day__lt=days[-1])
    by, totals = ["model", "partition", "qos", "condition", *alike], [f"sum({it})" for it in (*amounts, *rates)]
    for names, row in _grouped(rows, keys, by, alike, ("gpus", "since", *AMOUNTS), totals):
        condition, stop, doubted, period, unsized, currency = row[3:9]
        whole, rate = row[9 : 9 + len(amounts)], row[9 + len(amounts) :]
        for place in range(max(period, 0), min(len(days) - 1, bisect_right(edges, horizons.now if doubted else stop))):
            start, end, figures, shares = edges[place], edges[place + 1], found[days[place], names][0], whole
            if place != period:
                shares = [each * max(0, min(stop, end) - start) for each in rate]
            elif stop > end:
                shares = [amount - each * (stop - end) for amount, each in zip(whole, rate, strict=True)]
            time, *others = map(round, shares)
            figures.add_time(condition, SEPARATOR.join(row[:3]), currency, 0 if unsized else time, others)
            if unsized:
                figures.unsized += time * (condition == HELD)
            elif doubted:
                figures.uncertain += round(rate[0] * max(0, min(horizons.now, end) - max(stop, start)))


def _add_runs(found: Sums, wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> None:
    greatest = dialect().greatest
    rows = UsageRun.objects.filter(wanted, until=None, first_day__lt=days[-1]).exclude(outcome="")
    alike = {"stop": f"{greatest}(seen, {horizons.sql(0)})", "period": _period("first_day", days)}
    waited = f"{greatest}(0, coalesce(started, stop) - eligible) / 1000"
    totals = ["count(*)", f"CAST({dialect().json_list}({waited}) FILTER (WHERE eligible IS NOT NULL) AS text)"]
    by = ["outcome", "tasks", "untimed", *alike]
    for names, row in _grouped(rows, keys, by, alike, ("started", "eligible"), totals):
        outcome, tasks, untimed, stop, period, count, text = row
        if 0 < (place := bisect_right(days, day_of(stop, settings.TIME_ZONE))) < len(days):
            figures = found[days[place - 1], names][0]
            setattr(figures, outcome, getattr(figures, outcome) + count * tasks)
            figures.untimed += count * untimed
        if text and period >= 0:
            figures, waits = found[days[period], names]
            waits += _decode_waits(text) if tasks == 1 else ()
            for wait in _decode_waits(text) if tasks != 1 else ():
                figures.array_waits[wait] = figures.array_waits.get(wait, 0) + tasks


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
    """The values of `keys`, then of `by` and `totals`. Only numbers and our own words are written into the SQL."""
    rows = rows.annotate(**{name: RawSQL(sql, (), BigIntegerField()) for name, sql in made.items()})
    # The limit keeps PostgreSQL from working out each of `made` again wherever it is used.
    inner, values = rows.values(*dict.fromkeys([*keys, *by, *read]))[: 2**62].query.sql_with_params()
    columns = ", ".join(f'"{name}"' for name in (*keys, *by))
    sql = f"SELECT {columns}, {', '.join(totals)} FROM ({inner}) AS live GROUP BY {columns}"
    found = dialect().fetch_binary(sql, values)
    yield from ((row[: len(keys)], row[len(keys) :]) for row in found)
