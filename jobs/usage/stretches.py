"""Covering a period with few daily and monthly totals."""

from typing import NamedTuple

from jobs.usage.days import month_of, next_month


class Stretch(NamedTuple):
    first: int
    after: int
    monthly: bool = False
    take_back: bool = False


def stretches(first: int, after: int, today: int) -> list[Stretch]:
    """Each edge moves to the nearer first of a month. The days in between are then added, or taken back."""
    begin, end = _nearest_first(first, today), _nearest_first(after, today)
    if begin >= end:
        return [Stretch(first, after)]
    found = [
        Stretch(begin, end, monthly=True),
        Stretch(min(first, begin), max(first, begin), take_back=begin < first),
        Stretch(min(after, end), max(after, end), take_back=after < end),
    ]
    return [stretch for stretch in found if stretch.first < stretch.after]


def _nearest_first(day: int, today: int) -> int:
    ahead = min(next_month(day), today + 1) - day  # days to come have next to no totals
    return month_of(day) if day - month_of(day) <= max(0, ahead) else next_month(day)
