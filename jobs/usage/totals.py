"""The ledger's sums, by day and by month, and in several cuts, so that a report reads few rows."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, chain, repeat
from operator import getitem
from typing import Any, TypeVar

import msgspec
from django.db.models import QuerySet

from fleet.db import chunks, dialect, fingerprint, save_all
from jobs.usage.models import Total
from jobs.usage.periods import by_day, day_of, month_of
from jobs.usage.runs import Readings, Run

# What is added up. All are whole numbers, so that taking an entry back leaves no rounding behind.

K = TypeVar("K")

HOUR = 3_600_000  # times are milliseconds, or GPU-milliseconds
KWH = 1_000_000_000  # energy is microwatt-hours
COIN = 1_000_000_000  # money is billionths
OUTCOMES = ("succeeded", "failed", "stopped", "lost", "running", "waiting")


class Figures(msgspec.Struct, array_like=True, gc=False):
    """Stored by position."""

    held: int = 0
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
    cost: dict[str, int] = {}  # the providers' own, by currency
    unbilled: dict[str, int] = {}  # held time for which they give none, by GPU model
    array_waits: dict[int, int] = {}  # tasks by seconds waited; single waits are kept apart, packed


_MAPPINGS = 3  # the last fields
_FEW_NAMES = 8

decode_figures = msgspec.json.Decoder(Figures).decode
_Row: Any = tuple[*(field.type for field in msgspec.structs.fields(Figures))]  # type: ignore[misc]
_decode_rows = msgspec.json.Decoder(list[_Row]).decode


def summed(items: Sequence[Figures], stored: Sequence[bytes] = ()) -> Figures:
    """`stored` are more of them, still encoded: decoding those together is several times quicker."""
    if len(items) <= 1 and not stored:
        return items[0] if items else Figures()
    rows = _decode_rows(b"[%b]" % b",".join(stored)) if stored else []
    *numbers, cost, unbilled, array_waits = zip(*rows, *map(msgspec.structs.astuple, items), strict=True)
    values: list[Any] = [*map(sum, numbers), _by_name(cost), _by_name(unbilled), merged(array_waits)]
    return Figures(*values)


def _by_name(mappings: Sequence[dict[str, int]]) -> dict[str, int]:
    """As `merged`, and quicker where all have the same few keys."""
    if not any(mappings):
        return {}
    if len(names := set().union(*mappings)) > _FEW_NAMES:
        return merged(mappings)
    sums = {name: sum(map(dict.get, mappings, repeat(name), repeat(0))) for name in names}
    return {name: amount for name, amount in sums.items() if amount}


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


# Exact percentiles of waits. Each total keeps its waits sorted, so a million need no sorting to be searched.

LONGEST = 2**31 - 1  # seconds
_SIZE = 4  # bytes
_SHORT = 64 * _SIZE  # shorter lists are quicker to sort together than to search one by one
_FEW = 100


def unpack(packed: bytes) -> "array[int]":
    waits = array("i")
    waits.frombytes(packed)
    if sys.byteorder == "big":
        waits.byteswap()
    return waits


def repack(packed: bytes, added: Iterable[int], removed: Iterable[int]) -> bytes:
    waits = array("i", sorted(chain(unpack(packed), added)))
    for wait in removed:
        place = bisect_left(waits, wait)
        if place < len(waits) and waits[place] == wait:
            del waits[place]
    if sys.byteorder == "big":
        waits.byteswap()
    return waits.tobytes()


class Waits:
    """A collection of waits. Its percentiles are worked out only if they are asked for."""

    def __init__(self) -> None:
        self.packed: list[bytes] = []
        self.loose: list[int] = []
        self.taken_back: list[bytes] = []  # of those in `packed`
        self.repeated: Mapping[int, int] = {}  # how often each is added, or taken back

    def __len__(self) -> int:
        packed = sum(map(len, self.packed)) - sum(map(len, self.taken_back))
        return packed // _SIZE + len(self.loose) + sum(self.repeated.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Waits) and self.percentiles == other.percentiles

    @cached_property
    def percentiles(self) -> tuple[int, int] | tuple[None, None]:
        """The 50th and the 95th, by nearest rank."""
        if not (count := len(self)):
            return None, None
        search = _Search(_sorted_lists(self.packed, self.loose), _sorted_lists(self.taken_back, []), self.repeated)
        return search.nth(-(-count * 50 // 100), count), search.nth(-(-count * 95 // 100), count)


def _sorted_lists(packed: list[bytes], loose: list[int]) -> list[Sequence[int]]:
    lists: list[Sequence[int]] = [unpack(item) for item in packed if len(item) >= _SHORT]
    if short := [*loose, *unpack(b"".join([item for item in packed if len(item) < _SHORT]))]:
        short.sort()
        lists.append(short)
    return lists


class _Search:
    def __init__(self, lists: list[Sequence[int]], without: list[Sequence[int]], repeated: Mapping[int, int]) -> None:
        self.lists, self.without, self.values = lists, without, sorted(repeated)
        self.up_to = [0, *accumulate(map(repeated.__getitem__, self.values))]

    def at_most(self, wait: int) -> int:
        return sum(map(bisect_right, self.lists, repeat(wait))) + self._adjustment(wait)

    def _adjustment(self, wait: int) -> int:
        added = self.up_to[bisect_right(self.values, wait)]
        return added - sum(map(bisect_right, self.without, repeat(wait))) if self.without else added

    def nth(self, rank: int, count: int) -> int:
        """Each list's own percentile is a guess. Two of those enclose the answer, and few waits lie between them."""
        lists = self.lists
        starts, ends = [0] * len(lists), list(map(len, lists))
        guesses = sorted({waits[size * (rank - 1) // count] for waits, size in zip(lists, ends, strict=True)})
        low, high, below = -1, LONGEST, 0
        while guesses:
            middle = len(guesses) // 2
            places = list(map(bisect_right, lists, repeat(guess := guesses[middle]), starts, ends))
            if (reached := sum(places) + self._adjustment(guess)) < rank:
                low, below, starts, guesses = guess, reached, places, guesses[middle + 1 :]
            else:
                high, ends, guesses = guess, places, guesses[:middle]
        if sum(ends) - sum(starts) > _FEW:  # half of all waits can be the same
            ends = list(map(bisect_left, lists, repeat(high), starts, ends))
        between = list(chain.from_iterable(map(getitem, lists, map(slice, starts, ends))))
        repeated = _between([self.values], low, high) if self.values else []
        without = _between(self.without, low, high)
        if repeated or len(without) > _FEW:
            between = sorted(between + repeated)
            place = bisect_left(between, rank, key=self.at_most)
        else:
            between.sort()
            for wait in without:
                del between[bisect_left(between, wait)]
            place = rank - below - 1
        return between[place] if place < len(between) else high


def _between(lists: list[Sequence[int]], low: int, high: int) -> list[int]:
    found: list[int] = []
    for waits in lists:
        found += waits[bisect_right(waits, low) : bisect_left(waits, high)]
    return found


# Cutting a run into days and GPU models.


class Part(msgspec.Struct, array_like=True, gc=False):
    day: int
    model: str
    figures: Figures
    wait: int | None = None


def split(run: Run, zone: str) -> list[Part]:
    """Time falls on the days when it was held, the outcome on the last day, and the wait on the day it began."""
    parts: dict[tuple[int, str], Part] = {}

    def part(day: int, model: str) -> Part:
        return parts.get((day, model)) or parts.setdefault((day, model), Part(day, model, Figures()))

    pieces = []
    for span in run.spans:
        for day, length in by_day(span.start, span.end, zone):
            figures, held = part(day, span.model).figures, length * max(0, span.gpus or 0)
            figures.held += held
            figures.unmeasured += held
            figures.unsized += length if span.gpus is None else 0
            if run.cost is None and held:
                figures.unbilled[span.model] = figures.held
            pieces.append((figures, held, length))
    last = part(day_of(run.until, zone), run.model).figures
    setattr(last, run.outcome, run.tasks)
    only_its_end_known = run.doubtful and run.queued == run.until
    if (run.outcome in ("succeeded", "running") or only_its_end_known) if run.started is None else run.doubtful:
        last.untimed = 1
    elif run.started is None and run.outcome != "waiting":
        last.never_started = run.tasks
    if run.wait is not None and run.queued is not None:
        first = part(day_of(run.queued, zone), run.model)
        if run.tasks == 1:
            first.wait = min(run.wait, LONGEST)
        else:
            first.figures.array_waits[min(run.wait, LONGEST)] = run.tasks
    if run.cost or run.readings:
        _apportion(run, pieces or [(last, 0, 1)])
    return list(parts.values())


def _apportion(run: Run, pieces: list[tuple[Figures, int, int]]) -> None:
    """Cost and readings are known only for the whole run, so each piece gets its share of the GPU time."""
    whole_held = sum(held for _, held, _ in pieces)
    by_gpu_time = whole_held and all(span.gpus is not None for span in run.spans)
    weights = [held if by_gpu_time else length for _, held, length in pieces]
    read = run.readings or Readings(0, 0, 0, 0, 0)
    # Readings can outlast a corrected end, and a card's slices are each measured.
    scale = min(1000, whole_held / read.measured) if by_gpu_time and read.measured else 1000
    amounts = [round(seconds * scale) for seconds in (read.measured, read.used, read.idle, read.metered)]
    amounts += [round(read.energy_wh * KWH / 1000), round(Fraction(run.cost) * COIN) if run.cost else 0]
    whole, so_far, given = sum(weights), 0, [0] * len(amounts)
    for (figures, held, _), weight in zip(pieces, weights, strict=True):
        so_far += weight
        due = [amount * so_far // whole for amount in amounts]  # cumulative, so that the shares add up exactly
        measured, used, idle, metered, energy, cost = (now - before for now, before in zip(due, given, strict=True))
        given = due
        figures.measured += measured
        figures.unmeasured -= min(held, measured)
        figures.used += used
        figures.idle += idle
        figures.metered += metered
        figures.energy += energy
        if cost:
            figures.cost[run.currency] = figures.cost.get(run.currency, 0) + cost


Key = tuple[str, int, int, int, str, str, str]
_KEY = ("cut", "monthly", "start", "provider_id", "owner", "project", "model")
_NOTHING = Figures()
CUTS: dict[str, tuple[str, ...]] = {  # with the names that each tells apart
    "provider": (),
    "owner": ("owner",),
    "project": ("project",),
    "model": ("model",),
    "all": ("owner", "project", "model"),
}


def cut_for(names: Collection[str]) -> str:
    """The cut with the fewest rows that tells these apart. Each tells providers and days apart."""
    needed = {"owner", "project", "model"}.intersection(names)
    return "all" if len(needed) > 1 else needed.pop() if needed else "provider"


def grouped(totals: QuerySet[Total], names: Sequence[str]) -> Iterator[tuple[Any, Sequence[bytes], Sequence[bytes]]]:
    """The values of these columns, with the figures and the waits of the totals that have them."""
    alike = defaultdict(list)
    for row in dialect().fetch_binary(totals.values_list("figures", "waits", *names)):
        alike[row[2:]].append(row)
    for values, rows in alike.items():
        figures, waits, *_ = zip(*rows, strict=True)
        yield values, figures, waits


class Changes:
    """Collects parts to add and to take back. The caller holds the lock of their providers' sites."""

    def __init__(self) -> None:
        self._parts: dict[Key, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))

    def add(self, run: Run, parts: Iterable[Part], *, take_back: bool = False) -> None:
        for part in parts:
            for when in ((0, part.day, run.provider), (1, month_of(part.day), run.provider)):
                for key in (
                    ("provider", *when, "", "", ""),
                    ("owner", *when, run.owner, "", ""),
                    ("project", *when, "", run.project, ""),
                    ("model", *when, "", "", part.model),
                    ("all", *when, run.owner, run.project, part.model),
                ):
                    self._parts[key][take_back].append(part)

    def save(self) -> None:
        for keys in chunks(sorted(self._parts)):
            hashed = {fingerprint(key): key for key in keys}
            stored = {total.key: total for total in Total.objects.filter(key__in=list(hashed))}
            kept, emptied = [], []
            for digest, key in hashed.items():
                total = stored.get(digest) or Total(key=digest, **dict(zip(_KEY, key, strict=True)))
                added, removed = self._parts[key]
                items = [part.figures for part in added] + [negated(part.figures) for part in removed]
                figures = summed([decode_figures(total.figures), *items] if total.pk else items)
                total.figures = msgspec.json.encode(figures)
                total.waits = repack(bytes(total.waits), _waits(added), _waits(removed))
                if total.waits or figures != _NOTHING:
                    kept.append(total)
                elif total.pk:
                    emptied.append(total.pk)
            save_all(Total, kept)
            Total.objects.filter(pk__in=emptied).delete()


def _waits(parts: list[Part]) -> list[int]:
    return [part.wait for part in parts if part.wait is not None]
