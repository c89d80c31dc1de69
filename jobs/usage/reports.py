"""Reports of usage over a period: ranked, rolled up the tree of projects, or run by run."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any

from django.conf import settings

from fleet.db import snapshot
from jobs.permissions import EVERYONE, Visibility
from jobs.usage import ledger
from jobs.usage.figures import HOUR
from jobs.usage.lines import Accumulator, Line
from jobs.usage.people import Name, Person, keys_among
from jobs.usage.periods import month_of
from jobs.usage.prices import Prices
from jobs.usage.reading import OWNER_COLUMNS, Owner, Reader
from jobs.usage.runs import Run
from jobs.usage.selections import AS_BILLED, IN_TIME, Selection

CATCH_UP_SECONDS = 3  # that a report may spend on what an upgrade or a change of time zone has left

_caught_up = ContextVar("caught_up", default=False)


class NotReady(Exception):
    pass


@dataclass(frozen=True)
class Branch:
    """Where a rolled-up line hangs. Only the lines with no parent add up to the total."""

    parent: str | None
    depth: int
    own_gpu_hours: float | None  # without those below it


@dataclass(frozen=True)
class Report:
    total: Line
    # By grouping. Days and months are in order, the others have the most GPU-hours first, and a tree each parent first.
    lines: dict[str, list[Line]]
    as_of: datetime  # live runs are counted up to their provider's last good poll before this
    people: dict[str, Person] = field(default_factory=dict)  # by the key of their line
    branches: dict[str, Branch] = field(default_factory=dict)  # by the key of each line of the tree


def report(
    selection: Selection, *groupings: str, visibility: Visibility = EVERYONE, prices: Prices | None = None
) -> Report:
    flat = dict.fromkeys("project" if by == "tree" else by for by in groupings)
    with caught_up():
        scope = Reader(selection, visibility, prices)
        accumulators = {by: scope.accumulators(by) for by in sorted(flat, key=lambda by: by == "month")}
        # The total comes from the grouping with the fewest rows.
        whole = Accumulator.of(min(accumulators.values() or [scope.accumulators("provider")], key=len).values())
        found = Report(whole.line("", scope.prices), {}, scope.now)
        if "owner" in accumulators:
            keys = _keys_of(accumulators["owner"], visibility)
            accumulators["owner"] = {keys[owner]: item for owner, item in accumulators["owner"].items()}
            found.people.update({key: owner for owner, key in keys.items() if isinstance(owner, Person)})
        for by, some in accumulators.items():
            found.lines[by] = _ranked(some, scope.prices)
            if by in IN_TIME:
                found.lines[by].sort(key=lambda line: line.key)
        if "tree" in groupings:
            _roll_up(found, accumulators["project"], scope)
    return Report(found.total, {by: found.lines[by] for by in groupings}, found.as_of, found.people, found.branches)


def owner_report(selection: Selection, step: str, rows: slice, visibility: Visibility) -> tuple[Report, int, float]:
    """As `report` by owner and by `step`, with only those rows of owners. Also gives their number and the most hours.

    Thousands of whole lines take too long, so owners are first ranked by their GPU-hours alone.
    """
    with caught_up():
        scope = Reader(selection, visibility)
        if scope.hides_others:  # and so has few rows
            found = report(selection, "owner", step, visibility=visibility)
            lines = found.lines["owner"]
            found.lines["owner"] = lines[rows]
            return found, len(lines), max((line.gpu_hours or 0 for line in lines), default=0)
        held, names, doubtful = scope.rank_owners()
        keys = _keys_of(held, visibility)
        without_hours = {owner for owner in held if not held[owner]}
        if rows.stop > len(held) - len(without_hours):  # among them, those whose hours are not known come last
            doubtful = without_hours
        known = scope.owner_accumulators([name for owner in doubtful for name in names[owner]])
        unsure = {owner: known[owner].line("", scope.prices) for owner in doubtful}
        gone = {owner for owner, line in unsure.items() if line.empty}
        not_known = {owner for owner, line in unsure.items() if line.gpu_hours is None}
        ranked = sorted(held.keys() - gone, key=lambda owner: (owner in not_known, -held[owner], keys[owner]))
        keys = _keys_of(ranked, visibility) if gone else keys
        known = scope.owner_accumulators([name for owner in ranked[rows] for name in names[owner]])
        in_time = scope.accumulators(step)
    lines = [known[owner].line(keys[owner], scope.prices) for owner in ranked[rows]]
    steps = sorted(_ranked(in_time, scope.prices), key=lambda line: line.key)
    people = {keys[owner]: owner for owner in ranked[rows] if isinstance(owner, Person)}
    total = Accumulator.of(in_time.values()).line("", scope.prices)
    return (
        Report(total, {"owner": lines, step: steps}, scope.now, people),
        len(ranked),
        max(held.values(), default=0) / HOUR,
    )


def hours_by_person(selection: Selection, visibility: Visibility) -> dict[Person, float]:
    """Only their GPU-hours, which is quick enough to rank thousands by. Under privacy it needs `only_own`."""
    with caught_up():
        held = Reader(selection, visibility).rank_owners()[0]
    return {owner: time / HOUR for owner, time in held.items() if isinstance(owner, Person)}


def lines_by_person(selection: Selection, people: Collection[Person], visibility: Visibility) -> dict[Person, Line]:
    """For those of them who have anything in the period. Under privacy it needs `only_own`."""
    with caught_up():
        scope = Reader(selection, visibility)
        found = scope.owner_accumulators([name for person in people for name in person.counted])
    lines = {owner: item.line(owner.key, scope.prices) for owner, item in found.items() if isinstance(owner, Person)}
    return {person: line for person, line in lines.items() if not line.empty}


def _keys_of(owners: Collection[Owner], visibility: Visibility) -> dict[Owner, str]:
    seen = keys_among([owner for owner in owners if isinstance(owner, Person)]) if visibility.private else {}
    return {owner: owner if isinstance(owner, str) else seen.get(owner, owner.key) for owner in owners}


def _ranked(accumulators: dict[str, Accumulator], prices: Prices) -> list[Line]:
    lines = [line for key, item in accumulators.items() if not (line := item.line(key, prices)).empty]
    return sorted(lines, key=_largest_first)


def _largest_first(line: Line) -> tuple[float, str]:
    return -(line.gpu_hours or 0), line.key


def _roll_up(found: Report, own: dict[str, Accumulator], scope: Reader) -> None:
    lines = {line.key: line for line in found.lines["project"]}
    parts: dict[str, list[str]] = defaultdict(list)
    for key in lines:
        parent = None
        for depth, name in enumerate([*reversed(scope.above(key, lines)), key]):
            parts[name].append(key)
            found.branches[name], parent = Branch(parent, depth, lines[name].gpu_hours if name in lines else 0.0), name
    rolled = [
        lines[key] if keys == [key] else Accumulator.of(own[it] for it in keys).line(key, scope.prices)
        for key, keys in parts.items()
    ]
    found.lines["tree"] = depth_first(sorted(rolled, key=_largest_first), found.branches)


def depth_first(lines: list[Line], branches: dict[str, Branch]) -> list[Line]:
    """Each before its children. Those with one parent keep their order."""
    children = defaultdict(list)
    for line in reversed(lines):
        children[branches[line.key].parent].append(line)
    ordered, waiting = [], children[None]
    while waiting:
        ordered.append(line := waiting.pop())
        waiting += children[line.key]
    return ordered


def spending(
    first: date, last: date, *, owners: Iterable[str] = (), projects: Iterable[str] = (), jobs: bool = True
) -> dict[Name | str, Line]:
    """The lines of these owners, by provider id and name, and of the providers' projects, by casefolded name.

    Without `jobs`, only their hours and costs are whole.
    """
    found: dict[Any, Accumulator] = defaultdict(Accumulator)
    with caught_up():
        scope = Reader(Selection(first, last), EVERYONE)
        scope.counts_jobs = jobs
        if names := set(owners):
            scope.names = {"owner": names}
            scope.add_up(OWNER_COLUMNS, lambda day, *key: found[key])
        if folded := {name.casefold() for name in projects}:
            scope.names = {"project": {name for name in scope.seen("project") if name.casefold() in folded}}
            scope.add_up(["project"], lambda day, name: found[name.casefold()])
    return {key: accumulator.line("", scope.prices) for key, accumulator in found.items()}


def billed_by_month(selection: Selection, visibility: Visibility) -> list[tuple[date, Line]]:
    """The lines of `AS_BILLED`, for each month apart. Only their hours and costs are whole."""
    found: dict[tuple[int, str], Accumulator] = defaultdict(Accumulator)
    with caught_up():
        scope = Reader(selection, visibility)
        scope.counts_jobs, key_of = False, scope.key_of(AS_BILLED)
        scope.add_up(["project"], lambda day, name: found[month_of(day), key_of(day, name)], "month")
    return [(date.fromordinal(month), item.line(name, scope.prices)) for (month, name), item in found.items()]


def itemised(selection: Selection, visibility: Visibility = EVERYONE) -> Iterator[tuple[Run, str, Line]]:
    """Each run with its provider's name and its part of the period: once for each owner and project that it had."""
    with caught_up():
        return Reader(selection, visibility).runs()


@contextmanager
def caught_up() -> Iterator[None]:
    """A snapshot in which the totals are whole. One inside another is a part of it."""
    if _caught_up.get():
        yield
        return
    stop_at = time.monotonic() + CATCH_UP_SECONDS
    while True:
        with snapshot():
            if ledger.catch_up(-1):  # with no time, it only tells
                token = _caught_up.set(True)
                try:
                    yield
                finally:
                    _caught_up.reset(token)
                return
        if not ledger.catch_up(stop_at - time.monotonic()):
            break
    raise NotReady(f"Usage is being added up again, in days of {settings.TIME_ZONE}. Try again in a few minutes.")
