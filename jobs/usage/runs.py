"""A run and its intervals, and how each new fact changes them. No database is involved. Times are epoch milliseconds.

Only what is certain is billed. An observed interval ends at its last sighting unless the provider vouches for the time
since, and the rest of a gap is uncertain. The provider's record supersedes observations.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

HELD, SUSPENDED, UNCERTAIN = "held", "suspended", "uncertain"
OBSERVED, RECORD = "observed", "record"
ROUNDING = 5000  # by which two of a provider's times for one event may differ


class Interval(Struct, frozen=True, gc=False):
    """So many GPUs of one model, held from one time to another."""

    since: int
    until: int | None  # None while it lasts
    condition: str
    source: str
    owner: str
    project: str
    partition: str
    qos: str
    model: str  # as the provider spells it
    devices: int | None  # as the provider counts them: cards, slices or shares
    gpus: float | None  # in whole cards


Shape = Sequence[Interval]  # what is held at one moment: an interval for each model


class Run(Struct, gc=False):
    """One attempt as the ledger has it. See `UsageRun` for the fields."""

    attempt: int
    provider: int
    identity: int
    native_id: str
    kind: str
    label: str = ""
    name: str = ""
    owner: str = ""
    project: str = ""
    hub_project: str = ""
    partition: str = ""
    qos: str = ""
    model: str = ""
    outcome: str = ""
    tasks: int = 1
    queued: int | None = None
    eligible: int | None = None
    started: int | None = None
    until: int | None = None
    gone_by: int | None = None
    seen: int = 0
    holding: bool = False
    recorded: bool = False
    covered: bool = False
    untimed: bool = False
    cost: int | None = None
    currency: str = ""
    measured: int = 0
    used: int = 0
    idle: int = 0
    metered: int = 0
    energy: int = 0
    read_at: int = 0
    zone: str = ""
    first_day: int = 0
    last_day: int = 0
    unchecked: bool = False
    asked: float | None = None
    asked_model: str | None = None
    asked_partition: str | None = None
    nodes: int | None = None
    time_limit: int | None = None
    cause: str | None = None
    cause_since: int | None = None
    earlier_causes: str | None = None
    peak_mib: float | None = None
    card_mib: float | None = None
    peak_shared: bool | None = None
    tallied: bool | None = True
    intervals: list[Interval] = []


class Fact(Struct, kw_only=True):
    """What a poll has learnt about a run."""

    at: int
    last_seen: int  # by the poll before
    shape: Shape | None  # None if this poll did not see it
    started: int | None = None
    redated: bool = False  # the provider has changed that
    over: bool = False
    ended: int | None = None  # only if the provider dates it
    unbroken: bool = False  # it is known not to have stopped since it was last seen
    slack: int = 0  # if nothing dates its start: by how much the provider's answer may be later than `at`
    changed: int | None = None  # the rest are as in a JobReport
    suspended: int | None = None
    stints: Shape | None = None


def observe(run: Run, fact: Fact) -> None:
    lasting = any(item.until is None for item in run.intervals)
    if run.recorded or (fact.over and fact.ended is None and run.intervals and not lasting):
        return
    if fact.shape is not None and not (fact.shape or fact.stints or fact.over or run.intervals):  # it waits, as most do
        run.seen, run.holding = run.seen or fact.at, False
        return
    until = fact.at if fact.ended is None else fact.ended
    since, before, kept = _last_known(run, fact)
    now = fact.shape or ()
    if len(before) == len(now) == 1 and before[0].devices in (None, now[0].devices) and not _is_known(before[0]):
        known = replace(before[0], model=now[0].model or before[0].model, devices=now[0].devices, gpus=now[0].gpus)
        before, kept = [known], [known if item == before[0] else item for item in kept]
    if fact.shape is None and not fact.over:
        run.intervals = _joined([*clipped(kept, 0, since), *_moved(before, since, None, UNCERTAIN)])
        run.seen = since
        return
    if not fact.over and (not fact.unbroken or _cards(now) > _cards(before)):
        since, until = since + fact.slack * (since == until), until + fact.slack
    dated = fact.changed is not None and since - ROUNDING <= fact.changed and not fact.over
    until = max(since, fact.changed or 0) if dated else until if fact.over else max(since, until)
    intervals = [*clipped(kept, 0, min(since, until)), *_gap(before, fact, since, until, dated=dated)]
    if fact.over:
        run.seen = since if fact.ended is None else until
        run.holding = bool(before)
    else:
        intervals += _moved(now, until, None)
        run.seen, run.holding = max(fact.at, until) if intervals else run.seen or fact.at, bool(now)
    if fact.suspended is not None and fact.started is not None and (up_to := fact.ended or fact.changed):
        intervals = _with_suspended(intervals, fact.started, up_to, fact.suspended)
    run.intervals = _joined(intervals)


def _last_known(run: Run, fact: Fact) -> tuple[int, Shape, list[Interval]]:
    """Up to when the run's intervals are known, what it held then, and those intervals."""
    intervals, started = run.intervals, fact.started
    certain = [item for item in intervals if item.condition != UNCERTAIN]
    anew = [replace(item, condition=HELD) for item in fact.shape or ()]
    if not any(item.source == OBSERVED for item in certain):
        if started is None:
            return fact.at, () if fact.over else fact.shape or (), intervals
        return max([started, *(item.until or 0 for item in certain)]), anew, intervals
    lasting = any(item.until is None for item in certain)
    since = max(run.seen, fact.last_seen) if lasting or not run.holding else run.seen
    if started is not None and fact.redated:
        first = min(item.since for item in certain) if fact.stints is None else 0  # then only those tell what was held
        intervals = [replace(item, since=started) if item.since == first > started else item for item in intervals]
        intervals = clipped(intervals, started, None)
        if anew and not (run.holding and started < since):
            return max([started, *(item.until or 0 for item in certain)]), anew, intervals
    held = [item for item in intervals if item.condition != UNCERTAIN and item.until in (None, since)]
    latest = [item for item in held if item.until is None] or held
    return since, latest if run.holding else (), intervals


def _gap(before: Shape, fact: Fact, since: int, until: int, *, dated: bool) -> list[Interval]:
    """The time that no poll saw."""
    now = fact.shape or (before if fact.over else ())
    if until <= since:
        return []
    sure: list[Interval] = []
    most = before if fact.over or _cards(before) >= _cards(now) else now
    if fact.stints:
        sure = list(_added_up(clipped(fact.stints, since, until)))
        first_seen = fact.started == since
        return sure + _excess(() if first_seen else before, [it for it in sure if it.since == since], since, until)
    vouched = fact.ended is not None if fact.over else fact.unbroken
    alike = before and now and (fact.over or dated or before[0].condition == now[0].condition)
    if vouched and alike and fact.stints is None:
        shrunk = all(item.gpus is not None for item in (*before, *now)) and _cards(now) < _cards(before)
        sure = _moved(now if shrunk else before, since, until, before[0].condition)
    return sure + _excess(most, sure, since, until)


def _excess(most: Shape, sure: Shape, since: int, until: int) -> list[Interval]:
    if not sure:
        return _moved(most, since, until, UNCERTAIN)
    more = round(_cards(most) - _cards(sure), 9)
    return _moved([replace(most[0], devices=None, gpus=more)], since, until, UNCERTAIN) if more > 0 else []


def supersede(run: Run, fact: Fact, *, first: bool, last: bool, sized: bool) -> None:
    """Takes the provider's record of the run, or of its `first`, `last` or another part."""
    start, end, shape = fact.started, fact.ended, fact.shape or ()
    assert start is not None and end is not None
    seen = max(run.seen, fact.last_seen)
    closed = [item if item.until is not None else replace(item, until=max(seen, item.since)) for item in run.intervals]
    inside = [item for item in clipped(closed, start, end) if item.condition != UNCERTAIN]
    alike = [(b - a, held) for a, b, held in _segments(inside) if not sized or _devices(held) == _devices(shape)]
    if shape and (known := [item for item in alike if all(map(_is_known, item[1]))] or alike * (not sized)):
        # A record often lacks the model or the share, and sometimes the size, which the polls saw.
        held = max(known, key=lambda item: item[0])[1]
        shape = [replace(shape[0], model=item.model, devices=item.devices, gpus=item.gpus) for item in held]
    pauses = [(a, b) for a, b, held in _segments(inside) if held[0].condition == SUSPENDED]
    edges = [start, *(at for pause in pauses for at in pause), end]
    spans = [(a, b, SUSPENDED if number % 2 else HELD) for number, (a, b) in enumerate(pairwise(edges))]
    painted = [item for span in spans for item in _moved(shape, *span)]
    if fact.suspended is not None:
        painted = _with_suspended(painted, start, end, fact.suspended)
    earlier = [item for item in clipped(run.intervals, 0, start) if item.source == RECORD or not first]
    later = [item for item in clipped(run.intervals, end, None) if item.source == RECORD or not last]
    run.intervals = _joined([*earlier, *(replace(item, source=RECORD) for item in painted), *later])
    run.seen, run.recorded = max(run.seen, end), run.recorded or last


def _with_suspended(intervals: list[Interval], start: int, end: int, wanted: int) -> list[Interval]:
    """Providers give only the total, so what the polls missed is put at the end of the period."""
    segments = list(_segments([item for item in clipped(intervals, start, end) if item.condition != UNCERTAIN]))
    lacking = wanted - sum(b - a for a, b, held in segments if held[0].condition == SUSPENDED)
    condition, lacking = (SUSPENDED, lacking) if lacking > 0 else (HELD, -lacking)
    for a, b, held in reversed(segments):
        if lacking and held[0].condition != condition and held[0].source == OBSERVED:
            a = max(a, b - lacking)
            intervals = [*clipped(intervals, 0, a), *_moved(held, a, b, condition), *clipped(intervals, b, None)]
            lacking -= b - a
    return intervals


def clipped(intervals: Iterable[Interval], since: int, until: int | None) -> list[Interval]:
    found = []
    for item in intervals:
        a, b = max(item.since, since), item.until if until is None or (item.until or until) < until else until
        if b is None or a < b:
            found.append(item if (a, b) == (item.since, item.until) else replace(item, since=a, until=b))
    return found


def _moved(shape: Shape, since: int, until: int | None, condition: str = "") -> list[Interval]:
    return [replace(item, since=since, until=until, condition=condition or item.condition) for item in shape]


def _segments(closed: Shape) -> Iterator[tuple[int, int, Shape]]:
    """Each stretch of time in which the same intervals last."""
    waiting = sorted(closed, key=lambda item: item.since, reverse=True)
    held: list[Interval] = []
    for a, b in pairwise(sorted({at for item in closed for at in (item.since, item.until or 0)})):
        while waiting and waiting[-1].since <= a:
            held.append(waiting.pop())
        if held := [item for item in held if (item.until or 0) > a]:
            yield a, b, tuple(held)


def _added_up(closed: Shape) -> Iterator[Interval]:
    for a, b, held in _segments(closed):
        yield from _moved(by_model(held), a, b)


def by_model(items: Shape) -> list[Interval]:
    if len(items) < 2:
        return list(items)
    found = []
    for model in sorted({item.model for item in items}):
        alike = [item for item in items if item.model == model]
        gpus = None if any(item.gpus is None for item in alike) else _cards(alike)
        found.append(alike[0] if len(alike) == 1 else replace(alike[0], devices=_devices(alike), gpus=gpus))
    return found


def _joined(intervals: list[Interval]) -> list[Interval]:
    if len(intervals) < 2:
        return [item for item in intervals if item.since != item.until]
    found: list[Interval] = []
    ends: dict[Interval, int] = {}  # the place of each, by all but its start
    for item in sorted(intervals, key=lambda item: (item.since, item.until is None, item.until)):
        place = ends.pop(replace(item, since=0, until=item.since), len(found))
        found[place : place + 1] = [replace(item, since=found[place].since) if place < len(found) else item]
        ends[replace(item, since=0)] = place
    return [item for item in found if item.since != item.until]


def _is_known(item: Interval) -> bool:
    return bool(item.model) and item.gpus is not None


def _cards(shape: Shape) -> float:
    return sum(item.gpus or 0 for item in shape)


def _devices(shape: Shape) -> int | None:
    return None if any(item.devices is None for item in shape) else sum(item.devices or 0 for item in shape)
