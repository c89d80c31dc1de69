"""The energy that each card drew in each hour, from its power readings."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fleet.metrics.frames import DOUBLE, GpuColumn, Table, known, pack, roll_up, unpack
from fleet.metrics.history import FIVE_MINUTES, HOURLY, tier_for
from fleet.models import Chunk, Series

HOUR = HOURLY.step


class Drawn(NamedTuple):
    """One card's figures for each hour."""

    machine_id: int
    card: int  # its index
    watt_hours: list[float]
    hours: list[float]  # for which it has a reading: from 0 to 1


def drawn(series: Sequence[Series], start: int, end: int) -> Iterator[Drawn]:
    """Between two whole hours. A mean stands for its five minutes, or for its hour once the finer ones are pruned."""
    tier, packed = tier_for(start, FIVE_MINUTES.step), defaultdict(list)
    tier = tier if tier.step else FIVE_MINUTES
    rows = Chunk.objects.filter(series__in=series, step=tier.step, start__gt=start - tier.span, start__lt=end)
    for series_id, data in rows.order_by("start").values_list("series", "data"):
        packed[series_id].append(data)
    part = tier.step / HOUR
    for item in series:
        table = Table(packed[item.pk])
        # A machine that has fallen silent keeps its last frames pending.
        newer = range(max(start, table.times[-1] + tier.step if table.times else 0), end)
        if last := {at: row for at, row in unpack(item.pending).items() if at in newer}:
            table = Table([*packed[item.pk], pack(roll_up(last, tier.step, raw=True), DOUBLE)])
        hours = [slice(*ends) for ends in pairwise(bisect_left(table.times, at) for at in range(start, end + 1, HOUR))]
        card = 0
        while (column := 2 * GpuColumn.POWER_W.of(card)) < table.width:
            watts = table.column(column)
            read = [known(watts[rows_of_hour]) for rows_of_hour in hours]
            if any(read):
                yield Drawn(
                    item.machine_id or 0, card, [sum(it) * part for it in read], [len(it) * part for it in read]
                )
            card += 1
