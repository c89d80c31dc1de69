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

from fleet.db import Query, Rows, dialect
from fleet.polling.freshness import Freshness, freshness
from fleet.providers.reports import JobKind
from jobs.usage.figures import add_time
from jobs.usage.models import UsageInterval, UsageRun
from jobs.usage.periods import EPOCH, day_of, midnight, milliseconds
from jobs.usage.runs import HELD, UNCERTAIN, Run
from jobs.usage.totals import AMOUNTS, Part

Sums = dict[tuple[int, Sequence[Any]], Part]  # by day and the values of the keys

_decode_waits = msgspec.json.Decoder(list[int]).decode


class Horizons:
    """Up to when each provider's live runs are known to have lasted. If that is stale, the time since is uncertain."""

    def __init__(self, now: datetime, sources: Sequence[Freshness] = ()) -> None:
        self.now = milliseconds(now)
        feeds = [feed for source in sources or freshness(archived=True) for feed in source.feeds]
        self.by_kind = {
            (feed.provider_id, str(JobKind(kind))): (milliseconds(feed.succeeded_at or EPOCH), feed.stale)
            for feed in sorted(feeds, key=lambda feed: feed.succeeded_at or EPOCH)  # a first poll may be half stored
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


def queries(wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons, *, jobs: bool) -> list[Query]:
    """`days` are the first of each period to tell apart, and then the day after the last. `jobs` counts those too."""
    return [query(wanted, keys, days, horizons) for query in ((_times, _runs) if jobs else (_times,))]


def sums(results: Iterator[Rows], days: Sequence[int], now: int) -> Sums:
    """Takes the rows of `queries`."""
    found: Sums = defaultdict(Part)
    _add_times(found, next(results), days, now)
    _add_runs(found, next(results, []), days)
    return found


def owners(wanted: Q, first: int, after: int, horizons: Horizons) -> list[Query]:
    """Two queries of providers and owners: with the time that they held in these days, and with their jobs in them."""
    start, end = (midnight(day, settings.TIME_ZONE) for day in (first, after))
    greatest, least, keys = dialect().greatest, dialect().least, ["provider_id", "owner"]
    time = f"gpus * {greatest}(0, {least}({_stop(horizons)}, {end}) - {greatest}(since, {start}))"
    held = {"held": f"CASE WHEN condition = '{UNCERTAIN}' THEN 0 ELSE coalesce({time}, 0) END"}
    counted = {
        "counted": f"CASE WHEN {greatest}(seen, {horizons.sql(0)}) BETWEEN {start} AND {end - 1} THEN tasks ELSE 0 END"
    }
    intervals = UsageInterval.objects.filter(wanted, live=True, day__lt=after)
    runs = UsageRun.objects.filter(wanted, until=None, first_day__lt=after).exclude(outcome="")
    return [
        _grouped(intervals, keys, ["sum(held)"], [], held, ["held"]),
        _grouped(runs, keys, ["sum(counted)"], [], counted, ["counted"]),
    ]


def _stop(horizons: Horizons) -> str:
    return f'coalesce("until", {dialect().greatest}(since, seen, {horizons.sql(0)}))'


def _times(wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> Query:
    """Each amount grows evenly over its interval, so intervals that begin in one period and end together add up."""
    alike = {
        "stop": _stop(horizons),
        "doubted": f'CASE WHEN "until" IS NULL THEN {horizons.sql(1)} ELSE 0 END',
        "period": _period("day", days),
        "unsized": "CASE WHEN gpus IS NULL THEN 1 ELSE 0 END",
        "paid_in": "CASE WHEN cost IS NOT NULL THEN currency END",
    }
    amounts = ["coalesce(gpus, 1) * (stop - since)", *(f"CAST(coalesce({name}, 0) AS float)" for name in AMOUNTS)]
    rates = ["coalesce(gpus, 1)", *(f"coalesce({amount} / nullif(stop - since, 0), 0)" for amount in amounts[1:])]
    rows = UsageInterval.objects.filter(wanted, live=True, day__lt=days[-1])
    by, totals = ["model", "partition", "qos", "condition", *alike], [f"sum({it})" for it in (*amounts, *rates)]
    return _grouped(rows, by, totals, keys, alike, ("gpus", "since", *AMOUNTS))


def _add_times(found: Sums, rows: Rows, days: Sequence[int], now: int) -> None:
    edges, count = [midnight(day, settings.TIME_ZONE) for day in days], 1 + len(AMOUNTS)
    for row in rows:
        condition, stop, doubted, period, unsized, currency = row[3:9]
        whole, rate, names = row[9 : 9 + count], row[9 + count : 9 + 2 * count], row[9 + 2 * count :]
        for place in range(max(period, 0), min(len(days) - 1, bisect_right(edges, now if doubted else stop))):
            start, end, figures, shares = edges[place], edges[place + 1], found[days[place], names].figures, whole
            if place != period:
                shares = tuple([each * max(0, min(stop, end) - start) for each in rate])
            elif stop > end:
                shares = tuple([amount - each * (stop - end) for amount, each in zip(whole, rate, strict=True)])
            time, *others = map(round, shares)
            add_time(figures, condition, row[:3], currency, 0 if unsized else time, others)
            if unsized:
                figures["unsized"] += time * (condition == HELD)
            elif doubted:
                figures["uncertain"] += round(rate[0] * max(0, min(now, end) - max(stop, start)))


def _runs(wanted: Q, keys: Sequence[str], days: Sequence[int], horizons: Horizons) -> Query:
    greatest = dialect().greatest
    rows = UsageRun.objects.filter(wanted, until=None, first_day__lt=days[-1]).exclude(outcome="")
    alike = {"stop": f"{greatest}(seen, {horizons.sql(0)})", "period": _period("first_day", days)}
    waited = f"{greatest}(0, coalesce(started, stop) - eligible) / 1000"
    totals = ["count(*)", f"CAST({dialect().json_list}({waited}) FILTER (WHERE eligible IS NOT NULL) AS text)"]
    return _grouped(rows, ["outcome", "tasks", "untimed", *alike], totals, keys, alike, ("started", "eligible"))


def _add_runs(found: Sums, rows: Rows, days: Sequence[int]) -> None:
    for row in rows:
        (outcome, tasks, untimed, stop, period, count, text), names = row[:7], row[7:]
        if 0 < (place := bisect_right(days, day_of(stop, settings.TIME_ZONE))) < len(days):
            figures = found[days[place - 1], names].figures
            figures[outcome] += count * tasks
            figures["untimed"] += count * untimed
        if text and period >= 0:
            part = found[days[period], names]
            part.waits += _decode_waits(text) if tasks == 1 else ()
            for wait in _decode_waits(text) if tasks != 1 else ():
                part.figures[wait] += tasks


def _period(column: str, days: Sequence[int]) -> str:
    """The place in `days` of the period that holds the day, or -1 before the first."""
    if days[-1] - days[0] == len(days) - 1:
        return f"{dialect().greatest}(-1, {column} - {days[0]})"
    cases = (f"WHEN {column} >= {day} THEN {place}" for place, day in reversed(list(enumerate(days[:-1]))))
    return f"CASE {' '.join(cases)} ELSE -1 END"


def _grouped(
    rows: QuerySet[Any],
    by: list[str],
    totals: list[str],
    keys: Sequence[str],
    made: dict[str, str],
    read: Sequence[str],
) -> Query:
    """It gives `by`, `totals` and `keys`, in that order. Only numbers and our own words are written into the SQL."""
    rows = rows.annotate(**{name: RawSQL(sql, (), BigIntegerField()) for name, sql in made.items()})
    # The limit keeps PostgreSQL from working out each of `made` again wherever it is used.
    inner, values = rows.values(*dict.fromkeys([*keys, *by, *read]))[: 2**62].query.sql_with_params()
    first, last = ([f'"{name}"' for name in names] for names in (by, keys))
    return (
        f"SELECT {', '.join(first + totals + last)} FROM ({inner}) AS live GROUP BY {', '.join(first + last)}",
        values,
    )
