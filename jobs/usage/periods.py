"""Calendar days in the installation's time zone, as ordinals. A day can last 23 or 25 hours."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EARLIEST, LATEST = date(2000, 1, 1), date(2999, 12, 31)
_DAY = 86_400_000
_LONGEST_RUN = 3660 * _DAY
_MILLISECOND = timedelta(milliseconds=1)
_FIRST_DAY = EPOCH.toordinal()


def milliseconds(moment: datetime) -> int:
    return (moment - EPOCH) // _MILLISECOND


def moment_of(at: int) -> datetime:
    return EPOCH + at * _MILLISECOND


def believable(moment: datetime | None, now: int) -> int | None:
    """A time in 1970 is a provider's way of saying that it does not know, and nobody should be billed for it."""
    return at if moment and -_LONGEST_RUN <= (at := milliseconds(moment)) - now <= 366 * _DAY else None


@lru_cache(maxsize=8192)
def midnight(day: int, zone: str) -> int:
    """When the day begins: at the first midnight where there are two, and at the jump where there is none."""
    return milliseconds(datetime.combine(date.fromordinal(day), time(), ZoneInfo(zone)))


def day_of(at: int, zone: str) -> int:
    day = _FIRST_DAY + at // _DAY + 1
    while midnight(day, zone) > at:
        day -= 1
    return day


def by_day(start: int, end: int, zone: str) -> Iterator[tuple[int, int]]:
    """Each day that the time touches, with its milliseconds there."""
    day = day_of(start, zone)
    while start < end:
        until = min(end, midnight(day + 1, zone))
        if until > start:
            yield day, until - start
        day, start = day + 1, until


@lru_cache(maxsize=8192)
def month_of(day: int) -> int:
    return day - date.fromordinal(day).day + 1


def next_month(day: int) -> int:
    return month_of(month_of(day) + 31)


class Stretch(NamedTuple):
    """Days whose daily or monthly totals are added to a report, or taken back from it."""

    first: int
    after: int
    monthly: bool = False
    take_back: bool = False


def stretches(first: int, after: int, today: int) -> list[Stretch]:
    """Covers a period with few totals.

    Each edge moves to the nearer first of a month. The days in between are then added, or taken back.
    """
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
