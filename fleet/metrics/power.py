"""The energy that each card drew in each hour, from its power readings."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from fleet.metrics.frames import DOUBLE, GpuColumn, Table, known, pack, roll_up, unpack
from fleet.metrics.history import FIVE_MINUTES, HOURLY, Tier
from fleet.models import Chunk, Series

HOUR = HOURLY.step


class Drawn(NamedTuple):
    """One card's figures for each hour. A card can come twice, with different hours."""

    machine_id: int
    card: int  # its index
    watt_hours: list[float]
    hours: list[float]  # for which it has a reading: from 0 to 1


def drawn(series: Sequence[Series], start: int, end: int) -> Iterator[Drawn]:
    """Between two whole hours. A mean stands for its five minutes, or for its hour once the finer ones are pruned."""
    fine, coarse = (_chunks(series, tier, start, end) for tier in (FIVE_MINUTES, HOURLY))
    edges = range(start, end + 1, HOUR)
    for item in series:
        table = Table(fine[item.pk])
        # A machine that has fallen silent keeps its last frames pending.
        newer = range(max(start, table.times[-1] + FIVE_MINUTES.step if table.times else 0), end)
        if last := {at: row for at, row in unpack(item.pending).items() if at in newer}:
            table = Table([*fine[item.pk], pack(roll_up(last, FIVE_MINUTES.step, raw=True), DOUBLE)])
        hours = _rows_by_hour(table, edges)
        yield from _cards(item, table, hours, FIVE_MINUTES)
        if any(rows.start == rows.stop for rows in hours):
            table = Table(coarse[item.pk])
            pairs = zip(hours, _rows_by_hour(table, edges), strict=True)
            yield from _cards(item, table, [it if had.start == had.stop else slice(0) for had, it in pairs], HOURLY)


def _chunks(series: Sequence[Series], tier: Tier, start: int, end: int) -> dict[int, list[Any]]:
    found = defaultdict(list)
    rows = Chunk.objects.filter(series__in=series, step=tier.step, start__gt=start - tier.span, start__lt=end)
    for series_id, _, data in sorted(rows.values_list("series", "start", "data")):
        found[series_id].append(data)
    return found


def _rows_by_hour(table: Table, edges: range) -> list[slice]:
    return [slice(*ends) for ends in pairwise(bisect_left(table.times, at) for at in edges)]


def _cards(series: Series, table: Table, hours: Sequence[slice], tier: Tier) -> Iterator[Drawn]:
    card, part = 0, tier.step / HOUR
    while (column := 2 * GpuColumn.POWER_W.of(card)) < table.width:  # each mean is followed by its peak
        watts = table.column(column)
        if any(read := [known(watts[rows]) for rows in hours]):
            yield Drawn(series.machine_id or 0, card, [sum(it) * part for it in read], [len(it) * part for it in read])
        card += 1
