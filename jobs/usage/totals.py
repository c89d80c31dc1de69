"""What a run adds to each day, and the stored sums of that over ended runs.

The totals are by day and by month, and in several cuts, so that a report reads few rows. They hold nothing that the
runs do not, and can be made again from them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from fleet.db import chunks, fingerprint, write_rows
from jobs.usage.models import Total
from jobs.usage.periods import by_day, day_of, month_of
from jobs.usage.runs import HELD, OBSERVED, SUSPENDED, UNCERTAIN, Interval, Run
from jobs.usage.waits import LONGEST_WAIT, repack

K = TypeVar("K")

HOUR = 3_600_000  # times are milliseconds, or GPU-milliseconds
KWH = 1_000_000_000  # energy is microwatt-hours
COIN = 1_000_000_000  # money is billionths
OUTCOMES = ("succeeded", "failed", "stopped", "lost", "running", "waiting")
AMOUNTS = ("measured", "used", "idle", "metered", "energy", "cost")
CHARGE = "charge"  # the condition of a row that carries the cost of a run that held no GPU
SEPARATOR = "\x1f"  # which no stored name has

NAMES = ("owner", "project", "model", "partition", "qos")
_KEY_COLUMNS = ("cut", "monthly", "start", "provider", *NAMES)
_MAPPINGS = 4  # the last fields of Figures
_NO_AMOUNTS = (0,) * len(AMOUNTS)


class Figures(msgspec.Struct, array_like=True, gc=False):
    """What is added up, stored by position. All are whole numbers, so taking a run back leaves no rounding."""

    held: int = 0
    suspended: int = 0  # a part of that
    uncertain: int = 0
    unsized: int = 0  # time run with a GPU count that is not known
    measured: int = 0
    unmeasured: int = 0
    used: int = 0
    idle: int = 0
    metered: int = 0  # with a power reading
    energy: int = 0
    succeeded: int = 0
    failed: int = 0
    stopped: int = 0
    lost: int = 0
    running: int = 0
    waiting: int = 0
    requeued: int = 0
    never_started: int = 0
    untimed: int = 0  # runs with no known start, or with times that cannot be true
    misdated: int = 0  # runs whose end was dated in the future
    cost: dict[str, int] = {}  # the providers' own, by currency
    costed: dict[str, int] = {}  # the billed time that it is for
    to_price: dict[str, int] = {}  # the other billed time, by model, partition and QOS
    array_waits: dict[int, int] = {}  # tasks by seconds waited; single waits are kept apart, packed

    def add_time(self, condition: str, what: str, currency: str | None, time: int, amounts: Sequence[int]) -> None:
        """`what` is a key of `to_price`. `currency` is None unless the provider gives the cost."""
        if condition == UNCERTAIN:
            self.uncertain += time
            return
        measured, used, idle, metered, energy, cost = amounts
        self.held += time
        self.measured += measured
        self.unmeasured += max(0, time - measured)
        self.used += used
        self.idle += idle
        self.metered += metered
        self.energy += energy
        if condition == SUSPENDED:
            self.suspended += time
        elif time:
            billed, key = (self.to_price, what) if currency is None else (self.costed, currency)
            billed[key] = billed.get(key, 0) + time
        if cost and currency is not None:
            self.cost[currency] = self.cost.get(currency, 0) + cost


_Row: Any = tuple[*(field.type for field in msgspec.structs.fields(Figures))]  # type: ignore[misc]
_decode_rows = msgspec.json.Decoder(list[_Row]).decode


def summed(items: Sequence[Figures], stored: Sequence[bytes] = ()) -> Figures:
    """`stored` are more of them, still encoded: decoding those together is several times faster."""
    if len(items) <= 1 and not stored:
        return items[0] if items else Figures()
    rows = _decode_rows(b"[%b]" % b",".join(stored)) if stored else []
    *numbers, cost, costed, to_price, waits = zip(*rows, *map(msgspec.structs.astuple, items), strict=True)
    values: list[Any] = [*map(sum, numbers), *map(merged, (cost, costed, to_price, waits))]
    return Figures(*values)


def negated(figures: Figures) -> Figures:
    values = msgspec.structs.astuple(figures)
    mappings = ({key: -amount for key, amount in mapping.items()} for mapping in values[-_MAPPINGS:])
    return Figures(*(-value for value in values[:-_MAPPINGS]), *mappings)


def merged(mappings: Iterable[Mapping[K, int]]) -> dict[K, int]:
    found: dict[K, int] = {}
    for mapping in filter(None, mappings):
        for key, amount in mapping.items():
            found[key] = found.get(key, 0) + amount
    return {key: amount for key, amount in found.items() if amount}


class Place(NamedTuple):
    """Where in a report a figure belongs."""

    day: int
    owner: str
    project: str
    model: str
    partition: str
    qos: str


class Part(msgspec.Struct, gc=False):
    figures: Figures
    wait: int | None = None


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
    parts: dict[Place, Part] = {}

    def part(day: int, of: Run | Interval) -> Part:
        place = Place(day, of.owner, of.project, of.model, of.partition, of.qos)
        return parts.get(place) or parts.setdefault(place, Part(Figures()))

    if not run.outcome:
        return parts
    until = max(run.seen, horizon) if run.until is None else run.until
    currency = None if run.cost is None else run.currency
    for item, amounts in with_amounts(run):
        end = max(until, item.since) if item.until is None else item.until
        days = list(by_day(item.since, end, zone)) or [(day_of(end, zone), 0)]
        what = SEPARATOR.join((item.model, item.partition, item.qos))
        for (day, length), shares in zip(days, _shared(amounts, [length for _, length in days]), strict=True):
            figures = part(day, item).figures
            figures.add_time(item.condition, what, currency, round(length * (item.gpus or 0)), shares)
            figures.unsized += length * (item.gpus is None and item.condition == HELD)
        for day, length in by_day(end, doubted_until, zone) if item.until is None else ():
            part(day, item).figures.uncertain += round(length * (item.gpus or 0))
    last = part(day_of(until, zone), run).figures
    setattr(last, run.outcome, run.tasks)
    last.untimed, last.misdated = int(run.untimed), int(bool(run.gone_by and not run.recorded))
    if run.started is None and run.until is not None and not (run.untimed or run.intervals):
        last.never_started = run.tasks
    if (wait := wait_of(run, until)) is not None:
        first = part(day_of(run.queued or until, zone), run)
        if run.tasks == 1:
            first.wait = wait
        else:
            first.figures.array_waits[wait] = run.tasks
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
        self._parts: dict[tuple[Any, ...], tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))

    def add(self, run: Run, *, take_back: bool = False) -> None:
        for (day, owner, project, *what), part in split(run, run.zone).items() if run.zone and run.until else ():
            for when in ((0, day, run.provider), (1, month_of(day), run.provider)):
                for key in (
                    ("provider", *when, "", "", "", "", ""),
                    ("owner", *when, owner, "", "", "", ""),
                    ("project", *when, "", project, "", "", ""),
                    ("model", *when, "", "", *what),
                    ("all", *when, owner, project, *what),
                ):
                    self._parts[key][take_back].append(part)

    def save(self) -> None:
        for keys in chunks(sorted(self._parts)):
            hashed = {fingerprint(key): key for key in keys}
            found = Total.objects.filter(key__in=list(hashed)).values_list("key", "pk", "figures", "waits")
            stored: dict[int, Any] = {digest: rest for digest, *rest in found}
            new, changed, emptied = [], [], []
            for digest, key in hashed.items():
                (added, removed), (pk, before, waits) = self._parts[key], stored.get(digest, (None, b"", b""))
                items = [part.figures for part in added] + [negated(part.figures) for part in removed]
                figures = summed(items, [before] if pk else ())
                waits = repack(bytes(waits), _waits(added), _waits(removed))
                if waits or figures != Figures():
                    row = (digest, *key, msgspec.json.encode(figures), waits)
                    changed.append((pk, *row)) if pk else new.append(row)
                elif pk:
                    emptied.append(pk)
            write_rows(Total, ("key", *_KEY_COLUMNS, "figures", "waits"), new)
            write_rows(Total, ("id", "key", *_KEY_COLUMNS, "figures", "waits"), changed)
            if emptied:
                Total.objects.filter(pk__in=emptied).delete()


def _waits(parts: list[Part]) -> list[int]:
    return [part.wait for part in parts if part.wait is not None]
