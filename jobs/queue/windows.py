"""When reservations close nodes to a job.

A job runs inside the one reservation that it asks for, or else outside them all. Being admitted to one is not enough.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from fleet.providers.reports import ReservationReport

MAX_OCCURRENCES = 60  # of one that repeats


class Window(NamedTuple):
    starts_at: datetime
    ends_at: datetime | None  # None if it has no end, floats, or is the last that we follow of one that repeats
    name: str
    maintenance: bool
    whole_nodes: bool  # False: it takes only a part, so a job may still fit beside it

    def overlaps(self, start: datetime, end: datetime) -> bool:
        return self.starts_at < end and (self.ends_at is None or start < self.ends_at)


def windows_by_node(
    reservations: Iterable[ReservationReport], now: datetime, *, inside: str = ""
) -> dict[str, tuple[Window, ...]]:
    """Those that are not over, the earliest first, for a job that asks for the reservation `inside` or for none.

    Nodes in the same reservations share one tuple.
    """
    by_name = {item.name: item for item in reservations}
    own = by_name.pop(inside, None)
    windows, names = {}, defaultdict(list)
    for item in by_name.values():
        if not (own and (own.maintenance or (own.overlaps and not item.maintenance))):
            windows[item.name] = _windows(item, now)
            for node in item.nodes:
                names[node].append(item.name)
    merged = {
        key: tuple(sorted((window for name in key for window in windows[name]), key=lambda window: window.starts_at))
        for key in set(map(tuple, names.values()))
    }
    return {node: found for node, key in names.items() if (found := merged[tuple(key)])}


def _windows(item: ReservationReport, now: datetime) -> list[Window]:
    times = list(islice(item.occurrences(now), MAX_OCCURRENCES))
    if item.floating or len(times) == MAX_OCCURRENCES:  # the last stands for all that follow it
        times[-1:] = [(start, None) for start, _ in times[-1:]]
    return [Window(start, end, item.name, item.maintenance, item.whole_nodes) for start, end in times]


def first_in_the_way(windows: Iterable[Window], start: datetime, minutes: int) -> Window | None:
    """The first that surely keeps a run of that length from starting then."""
    end = start + timedelta(minutes=minutes)
    return next((window for window in windows if window.whole_nodes and window.overlaps(start, end)), None)


def longest_limit(now: datetime, until: datetime) -> int:
    """A time limit in round minutes that ends by then, with five to spare for the scheduler to get to the job."""
    minutes = int((until - now).total_seconds() // 60) - 5
    return max(0, minutes - minutes % (10 if minutes >= 120 else 5))
