"""What a run adds to each day, and the stored sums of that over ended runs.

The totals are by day and by month, and in several cuts, so that a report reads few rows. They hold nothing that the
runs do not, and can be made again from them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from fleet.db import chunks, fingerprint, write_rows
from jobs.usage.figures import READINGS, Figures, add, add_time, new_figures, packed, unpacked
from jobs.usage.models import Total
from jobs.usage.periods import by_day, day_of, month_of
from jobs.usage.runs import HELD, OBSERVED, Interval, Run
from jobs.usage.waits import LONGEST_WAIT, repack

AMOUNTS = (*READINGS, "cost")
CHARGE = "charge"  # the condition of a row that carries the cost of a run that held no GPU
NAMES = ("owner", "project", "model", "partition", "qos")
COLUMNS = ("key", "cut", "monthly", "start", "provider", *NAMES, "keys", "figures", "waits")
_NO_AMOUNTS = (0,) * len(AMOUNTS)
_EMPTY = (*packed(new_figures()), b"")


class Place(NamedTuple):
    """Where in a report a figure belongs."""

    day: int
    owner: str
    project: str
    model: str
    partition: str
    qos: str


class Part(msgspec.Struct, gc=False):
    figures: Figures = msgspec.field(default_factory=new_figures)
    waits: list[int] = []
    taken_back: list[int] = []  # waits too


def with_amounts(run: Run) -> list[tuple[Interval, Sequence[int]]]:
    """The intervals, each with its share of the run's cost and readings by GPU time."""
    intervals = run.intervals
    now, read = max(run.seen, run.read_at), run.outcome and (run.cost or run.measured or run.energy)
    lengths = [max(1, (item.until or now) - item.since) * (item.condition == HELD) for item in intervals if read]
    if not any(lengths):
        until, names = run.until or run.seen, (run.owner, run.project, run.partition, run.qos, run.model)
        charge = Interval(min(run.started or until, until - 1), until, CHARGE, OBSERVED, *names, 0, 0)
        charges = [(charge, (*_NO_AMOUNTS[1:], run.cost))] if read and run.cost else []
        return [*((item, _NO_AMOUNTS) for item in intervals), *charges]
    weights, scale, timed = lengths, 1.0, list(zip(intervals, lengths, strict=True))
    if all(item.gpus and item.devices for item, length in timed if length):
        weights = [round(length * (item.gpus or 0)) or min(length, 1) for item, length in timed]
        # Each slice or share is measured as if it were a card, and readings can outlast a corrected end.
        scale = sum(weights) / max(run.measured, sum(length * (item.devices or 0) for item, length in timed))
    amounts = [*(round(time * scale) for time in (run.measured, run.used, run.idle, run.metered)), run.energy]
    return list(zip(intervals, _shared([*amounts, run.cost or 0], weights), strict=True))


def _shared(amounts: Sequence[int], weights: Sequence[int]) -> Iterator[Sequence[int]]:
    """Rounded cumulatively, so that the shares add up exactly."""
    whole, so_far, given = sum(weights), 0, _NO_AMOUNTS
    for weight in weights:
        so_far += weight
        due = tuple(amounts) if so_far == whole else tuple([amount * so_far // whole for amount in amounts])
        yield due if given is _NO_AMOUNTS else [now - before for now, before in zip(due, given, strict=True)]
        given = due


def split(run: Run, zone: str, horizon: int = 0, doubted_until: int = 0) -> dict[Place, Part]:
    """Time falls on the days when it was held, the outcome on the last day, and the wait on the first.

    A live run is known to have lasted up to the `horizon`, and may have up to `doubted_until`.
    """
    parts: dict[Place, Part] = defaultdict(Part)

    def part(day: int, of: Run | Interval) -> Part:
        return parts[Place(day, of.owner, of.project, of.model, of.partition, of.qos)]

    if not run.outcome:
        return parts
    until = max(run.seen, horizon) if run.until is None else run.until
    currency = None if run.cost is None else run.currency
    for item, amounts in with_amounts(run):
        end = max(until, item.since) if item.until is None else item.until
        days = list(by_day(item.since, end, zone)) or [(day_of(end, zone), 0)]
        what = item.model, item.partition, item.qos
        for (day, length), shares in zip(days, _shared(amounts, [length for _, length in days]), strict=True):
            figures = part(day, item).figures
            add_time(figures, item.condition, what, currency, round(length * (item.gpus or 0)), shares)
            if item.gpus is None and item.condition == HELD:
                figures["unsized"] += length
        for day, length in by_day(end, doubted_until, zone) if item.until is None else ():
            part(day, item).figures["uncertain"] += round(length * (item.gpus or 0))
    last = part(day_of(until, zone), run).figures
    last |= {
        run.outcome: run.tasks,
        "untimed": int(run.untimed),
        "misdated": int(bool(run.gone_by and not run.recorded)),
    }
    if run.started is None and run.until is not None and not (run.untimed or run.intervals):
        last["never_started"] = run.tasks
    if (wait := wait_of(run, until)) is not None:
        first = part(day_of(run.queued or until, zone), run)
        if run.tasks == 1:
            first.waits.append(wait)
        else:
            first.figures[wait] = run.tasks
    return parts


def wait_of(run: Run, until: int) -> int | None:
    """In seconds."""
    return None if run.eligible is None else min(max(0, (run.started or until) - run.eligible) // 1000, LONGEST_WAIT)


def cut_for(names: Collection[str]) -> str:
    """The cut with the fewest rows that tells these apart. Each tells providers and days apart."""
    needed = {name if name in ("owner", "project") else "model" for name in names if name in NAMES}
    return "all" if len(needed) > 1 else needed.pop() if needed else "provider"


class Changes:
    """Collects ended runs to add and to take back. The caller holds the lock of their providers."""

    def __init__(self) -> None:
        self._parts: dict[tuple[int, Place], list[Part]] = defaultdict(list)

    def add(self, run: Run, *, take_back: bool = False) -> None:
        for place, part in split(run, run.zone).items() if run.zone and run.until else ():
            if take_back:
                part = Part(new_figures({key: -amount for key, amount in part.figures.items()}), [], part.waits)
            self._parts[run.provider, place].append(part)

    def save(self) -> None:
        changes = defaultdict(list)
        for (provider, (day, owner, project, *what)), parts in self._parts.items():
            change = joined(parts)
            for when in ((0, day, provider), (1, month_of(day), provider)):
                for key in (
                    ("provider", *when, "", "", "", "", ""),
                    ("owner", *when, owner, "", "", "", ""),
                    ("project", *when, "", project, "", "", ""),
                    ("model", *when, "", "", *what),
                    ("all", *when, owner, project, *what),
                ):
                    changes[key].append(change)
        for keys in chunks(sorted(changes)):
            hashed = {fingerprint(key): key for key in keys}
            found = Total.objects.filter(key__among=set(hashed)).values_list("key", "pk", *COLUMNS[-3:])
            stored: dict[int, Any] = {digest: rest for digest, *rest in found}
            new, changed, emptied = [], [], []
            for digest, key in hashed.items():
                pk, *before, waits = stored.get(digest, (None, b""))
                whole = joined([Part(unpacked(*before)), *changes[key]] if pk else changes[key])
                values = (*packed(whole.figures), repack(bytes(waits), whole.waits, whole.taken_back))
                if values != _EMPTY:
                    changed.append((pk, digest, *key, *values)) if pk else new.append((digest, *key, *values))
                elif pk:
                    emptied.append(pk)
            write_rows(Total, COLUMNS, new)
            write_rows(Total, ("id", *COLUMNS), changed)
            if emptied:
                Total.objects.filter(pk__in=emptied).delete()


def joined(parts: Sequence[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    whole = Part()
    for part in parts:
        add(whole.figures, part.figures)
        whole.waits += part.waits
        whole.taken_back += part.taken_back
    return whole
