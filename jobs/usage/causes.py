"""What kept a run waiting, from when to when, by its provider's word. No database is involved.

A run keeps the moments at which its cause changed. Time before the first of them has no known cause.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from fleet.providers.reports import JobReport, JobState, WaitCause
from jobs.usage.runs import Run

QUOTA, HARDWARE, RESERVATION, OTHER, UNKNOWN = CAUSES = ("quota", "hardware", "reservation", "other", "unknown")
BLOCKED = "blocked"  # held, or waiting for another job or a set time, which is no demand
MOST_CHANGES = 24
_GATHERED = 8  # more than there are causes, so that gathering so many stretches always saves some

_BY_WORD = {
    **dict.fromkeys((WaitCause.HELD, WaitCause.DEPENDENCY, WaitCause.BEGIN_TIME, WaitCause.ARRAY_LIMIT), BLOCKED),
    **dict.fromkeys((WaitCause.PRIORITY, WaitCause.RESOURCES), HARDWARE),
    **dict.fromkeys((WaitCause.RESERVATION, WaitCause.NODES), RESERVATION),
    **dict.fromkeys((WaitCause.REQUEST, WaitCause.OTHER), OTHER),
    WaitCause.QUOTA: QUOTA,
    WaitCause.UNKNOWN: UNKNOWN,
}

Change = tuple[int, str]
_decode = msgspec.json.Decoder(list[Change]).decode


def stated_cause(report: JobReport) -> str:
    """Of a job that has not started."""
    wait = report.waiting
    if report.blocked or (wait and wait.held_by):
        return BLOCKED
    if report.state is JobState.STARTING:
        return OTHER
    return QUOTA if report.waits_on else _BY_WORD[wait.cause] if wait else UNKNOWN


def change_cause(run: Run, cause: str, at: int) -> None:
    if cause == (run.cause or UNKNOWN):
        return
    changes = _changes(run)
    at = max(at, run.cause_since or 0)
    changes = [*(change for change in changes if change[0] < at), (at, cause)]
    *earlier, (run.cause_since, run.cause) = _gathered(changes) if len(changes) > MOST_CHANGES else changes
    run.earlier_causes = msgspec.json.encode(earlier).decode() if earlier else None


def _changes(run: Run) -> list[Change]:
    earlier = _decode(run.earlier_causes) if run.earlier_causes else []
    return [*earlier, (run.cause_since or 0, run.cause)] if run.cause else earlier


def _gathered(changes: list[Change]) -> list[Change]:
    """Where the cause changed fastest, each cause keeps its time and the order is given up."""
    first = min(range(len(changes) - _GATHERED), key=lambda place: changes[place + _GATHERED][0] - changes[place][0])
    lengths: Counter[str] = Counter()
    for (since, cause), (until, _) in pairwise(changes[first : first + _GATHERED + 1]):
        lengths[cause] += until - since
    at, gathered = changes[first][0], []
    for cause, length in lengths.items():
        gathered.append((at, cause))
        at += length
    return [*changes[:first], *gathered, *changes[first + _GATHERED :]]


def stretches_of(run: Run, until: int) -> Iterator[tuple[int, int, str]]:
    """From when to when it was eligible and had not started, up to `until` at most, with each cause."""
    if run.eligible is None:
        return
    until = min(until, run.started or run.until or until)
    for (since, cause), (end, _) in pairwise([(0, UNKNOWN), *_changes(run), (until, "")]):
        if cause == BLOCKED and since < run.eligible:  # it was released before a poll showed that
            cause = UNKNOWN
        since, end = max(since, run.eligible), min(end, until)
        if since < end and cause != BLOCKED:
            yield since, end, cause
