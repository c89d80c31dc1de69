"""The usage ledger: an entry for each attempt that has ended, and totals of the entries.

The totals are by day and by month, and in several cuts, so that a report reads few rows. The job store calls `record`
in its own transaction, so a job and its usage are stored together or not at all. Recording takes back what an attempt
had added before, so doing it twice changes nothing.
"""

import sys
import time
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, chain, repeat
from operator import getitem
from typing import Any, TypeVar

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.db import CHUNK, chunks, delete_in_steps, dialect, fingerprint, save_all, snapshot
from fleet.models import Provider
from fleet.providers.reports import LIVE_STATES
from jobs.models import Attempt, GpuUse, Job
from jobs.usage.models import Checkpoint, Entry, Total
from jobs.usage.periods import TIMESTAMP_TOLERANCE, by_day, day_of, month_of
from jobs.usage.runs import Readings, Run, decode_run, ended_runs, live_runs, miscounted_processes

K = TypeVar("K")

HOUR = 3_600_000  # times are milliseconds, or GPU-milliseconds
KWH = 1_000_000_000  # energy is microwatt-hours
COIN = 1_000_000_000  # money is billionths
OUTCOMES = ("succeeded", "failed", "stopped", "lost", "running", "waiting")

_MAPPINGS = 3  # the last fields of Figures
_FEW_NAMES = 8

LONGEST_WAIT = 2**31 - 1  # seconds
_WAIT_BYTES = 4  # when packed
_SHORT_LIST = 64 * _WAIT_BYTES  # shorter lists are faster to sort together than to search one by one
_FEW_WAITS = 100
_KEY_COLUMNS = ("cut", "monthly", "start", "provider_id", "owner", "project", "model")
CUTS: dict[str, tuple[str, ...]] = {  # with the names that each tells apart
    "provider": (),
    "owner": ("owner",),
    "project": ("project",),
    "model": ("model",),
    "all": ("owner", "project", "model"),
}

KEPT_DAYS = 3660

MANY_LIVE_JOBS = 500  # with more live jobs than this, a checkpoint is kept
CHECKPOINT_RENEWED_AFTER = timedelta(minutes=2)
CHECKPOINT_TRUSTED_FOR = timedelta(minutes=5)
_UNCOMMITTED_FOR = timedelta(minutes=30)  # far more than a poll lasts, or the clocks of two workers differ
_IMPORT_ENTRIES = 10_000  # so many new entries come only from an import
_ATTEMPTS = "attempts"  # the checkpoint's row that lists them


class Figures(msgspec.Struct, array_like=True, gc=False):
    """What is added up, stored by position. All are whole numbers, so taking an entry back leaves no rounding."""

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


decode_figures = msgspec.json.Decoder(Figures).decode
_Row: Any = tuple[*(field.type for field in msgspec.structs.fields(Figures))]  # type: ignore[misc]
_decode_rows = msgspec.json.Decoder(list[_Row]).decode


def summed(items: Sequence[Figures], stored: Sequence[bytes] = ()) -> Figures:
    """`stored` are more of them, still encoded: decoding those together is several times faster."""
    if len(items) <= 1 and not stored:
        return items[0] if items else Figures()
    rows = _decode_rows(b"[%b]" % b",".join(stored)) if stored else []
    *numbers, cost, unbilled, array_waits = zip(*rows, *map(msgspec.structs.astuple, items), strict=True)
    values: list[Any] = [*map(sum, numbers), _by_name(cost), _by_name(unbilled), merged(array_waits)]
    return Figures(*values)


def _by_name(mappings: Sequence[dict[str, int]]) -> dict[str, int]:
    """As `merged`, and faster where all have the same few keys."""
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
        return packed // _WAIT_BYTES + len(self.loose) + sum(self.repeated.values())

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
    lists: list[Sequence[int]] = [unpack(item) for item in packed if len(item) >= _SHORT_LIST]
    if short := [*loose, *unpack(b"".join([item for item in packed if len(item) < _SHORT_LIST]))]:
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
        low, high, below = -1, LONGEST_WAIT, 0
        while guesses:
            middle = len(guesses) // 2
            places = list(map(bisect_right, lists, repeat(guess := guesses[middle]), starts, ends))
            if (reached := sum(places) + self._adjustment(guess)) < rank:
                low, below, starts, guesses = guess, reached, places, guesses[middle + 1 :]
            else:
                high, ends, guesses = guess, places, guesses[:middle]
        if sum(ends) - sum(starts) > _FEW_WAITS:  # half of all waits can be the same
            ends = list(map(bisect_left, lists, repeat(high), starts, ends))
        between = list(chain.from_iterable(map(getitem, lists, map(slice, starts, ends))))
        repeated = _between([self.values], low, high) if self.values else []
        without = _between(self.without, low, high)
        if repeated or len(without) > _FEW_WAITS:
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
            first.wait = min(run.wait, LONGEST_WAIT)
        else:
            first.figures.array_waits[min(run.wait, LONGEST_WAIT)] = run.tasks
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


# The stored totals.

Key = tuple[str, int, int, int, str, str, str]
_NOTHING = Figures()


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
                total = stored.get(digest) or Total(key=digest, **dict(zip(_KEY_COLUMNS, key, strict=True)))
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


# Keeping the entries in step with the attempts that have ended.


def identity(run: Run) -> int:
    return fingerprint((run.provider, run.native_id))


def pruned_duplicates(runs: Sequence[Run]) -> dict[int, Entry]:
    """By attempt, the entries that these runs have already: a provider can report a job again after we pruned it.

    Ids are reused and a job has several runs, so each entry goes to the run that ended nearest to it.
    """
    pruned = defaultdict(list)
    for some in chunks(list(set(map(identity, runs)))):
        alike = Entry.objects.filter(identity__in=some)
        kept = Attempt.objects.filter(pk__in=alike.values("pk"))
        for entry in alike.exclude(pk__in=kept.values("pk")):
            pruned[entry.identity].append((decode_run(entry.run), entry))
    pairs = [
        (abs(run.until - old.until), run.attempt, entry)
        for run in (runs if pruned else ())
        for old, entry in pruned[identity(run)]
        if _is_same(run, old)
    ]
    found: dict[int, Entry] = {}
    taken = set()
    for _, attempt, entry in sorted(pairs, key=lambda pair: pair[0]):
        if attempt not in found and entry.pk not in taken:
            found[attempt] = entry
            taken.add(entry.pk)
    return found


def corrects(run: Run, old: Run) -> bool:
    """Whether to replace the old one. Not if it agrees, since history lacks what polls saw, such as a size."""
    same = (run.started, run.until, run.outcome) == (old.started, old.until, old.outcome)
    return not same or run.cost not in (None, old.cost)


def _is_same(run: Run, old: Run) -> bool:
    times = ((run.queued, old.queued), (run.started, old.started), (run.until, old.until))
    return any(
        new is not None and before is not None and abs(new - before) <= TIMESTAMP_TOLERANCE for new, before in times
    )


decode_parts = msgspec.json.Decoder(list[Part]).decode


def record(job_ids: Sequence[int]) -> None:
    for ids in map(list, chunks(job_ids)):
        with transaction.atomic():
            _lock(Job.objects.filter(pk__in=ids))
            own = list(Entry.objects.filter(pk__in=Attempt.objects.filter(job__in=ids).values("pk")))
            recorded = {entry.pk: decode_run(entry.run) for entry in own}
            runs = ended_runs(ids)
            duplicates = pruned_duplicates([run for run in runs if run.attempt not in recorded])
            recorded |= {attempt: decode_run(entry.run) for attempt, entry in duplicates.items()}
            runs = [run for run in runs if run.attempt not in duplicates or corrects(run, recorded[run.attempt])]
            for run in runs:
                if run.attempt in recorded and not run.doubtful:
                    run.readings = run.readings or recorded[run.attempt].readings  # they went with the pruned job
            replace([*own, *(duplicates[run.attempt] for run in runs if run.attempt in duplicates)], runs)
            record(miscounted_processes(ids))


def record_late_readings(instance: GpuUse, **signal: Any) -> None:
    """A platform's own readings can arrive after the end of their run."""
    if instance.attempt.ended_at:
        record([instance.attempt.job_id])


def record_all(jobs: QuerySet[Job]) -> None:
    last = 0
    while ids := list(jobs.filter(pk__gt=last).order_by("pk").values_list("pk", flat=True)[:CHUNK]):
        record(ids)
        last = ids[-1]


def replace(old: Iterable[Entry], runs: Iterable[Run]) -> None:
    before = {entry.pk: entry for entry in old}
    changes, zone, now, written = Changes(), settings.TIME_ZONE, timezone.now(), []
    for run in runs:
        encoded, entry = msgspec.json.encode(run), before.get(run.attempt)
        if entry and (bytes(entry.run), entry.zone) == (encoded, zone):
            del before[run.attempt]
            continue
        parts = split(run, zone)
        changes.add(run, parts)
        days = [part.day for part in parts]
        written.append(
            Entry(
                id=run.attempt,
                provider_id=run.provider,
                identity=identity(run),
                run=encoded,
                zone=zone,
                parts=msgspec.json.encode(parts),
                first_day=date.fromordinal(min(days)),
                last_day=date.fromordinal(max(days)),
                written_at=now,
            )
        )
    for entry in before.values():
        changes.add(decode_run(entry.run), decode_parts(entry.parts), take_back=True)
    for ids in chunks(list(before.keys() - {entry.pk for entry in written})):
        Entry.objects.filter(pk__in=ids).delete()
    save_all(Entry, written)
    changes.save()


def _lock(rows: QuerySet[Any]) -> None:
    sites = Provider.objects.filter(pk__in=rows.values("provider")).values_list("site", flat=True)
    for site in sorted(set(sites)):
        Provider.lock_site(site)


def follow_time_zone(seconds: float) -> bool:
    """Splits again the entries that were made in another time zone. False if some are left after that long."""
    stop_at, zone = time.monotonic() + seconds, settings.TIME_ZONE
    for elsewhere in (Q(zone__lt=zone), Q(zone__gt=zone)):  # unlike "not equal", these use the index
        while ids := list(Entry.objects.filter(elsewhere).order_by("zone").values_list("pk", flat=True)[:CHUNK]):
            if time.monotonic() > stop_at:
                return False
            with transaction.atomic():
                _lock(Entry.objects.filter(pk__in=ids))
                entries = list(Entry.objects.filter(pk__in=ids))
                replace(entries, [decode_run(entry.run) for entry in entries])
    return True


def prune() -> None:
    oldest = timezone.localdate() - timedelta(days=max(KEPT_DAYS, settings.RETENTION_DAYS + 1))
    first = month_of(oldest.toordinal())
    delete_in_steps(Entry.objects.filter(last_day__lt=date.fromordinal(first)))
    delete_in_steps(Total.objects.filter(cut__in=list(CUTS), monthly__in=(0, 1), start__lt=first))


# The usage of attempts that have not ended, which the ledger does not hold.
#
# It is read when a report asks. Where there are many, a worker adds them up now and then, and reports use that
# checkpoint while it is recent. Those of its attempts that have reached the ledger since are taken back out.


class DaySum(msgspec.Struct, array_like=True, gc=False):
    day: int
    provider: int
    owner: str
    project: str
    model: str
    figures: Figures
    waits: list[int]  # sorted


_decode_sums = msgspec.json.Decoder(list[DaySum]).decode


class Ongoing:
    """For use inside a `snapshot`. `wanted` only saves work: the sums can hold other attempts too."""

    def __init__(self, wanted: Q, now: datetime, *, readings: bool = True) -> None:
        recent = Checkpoint.objects.filter(
            pk=_ATTEMPTS, zone=settings.TIME_ZONE, at__range=(now - CHECKPOINT_TRUSTED_FOR, now)
        )
        checkpoint = recent.defer("content").first()
        self.as_of = checkpoint.at if checkpoint else None
        if checkpoint:
            self._single = list(_taken_back(checkpoint.at))
        else:
            self._single = list(_day_sums(live_runs(wanted, now, readings=readings)))

    def sums(self, cut: str) -> list[DaySum]:
        stored = _decode_sums(Checkpoint.objects.get(pk=cut).content) if self.as_of else []
        return stored + self._single


def renew_checkpoint() -> None:
    now, zone = timezone.now(), settings.TIME_ZONE
    last = Checkpoint.objects.filter(pk=_ATTEMPTS).defer("content").first()
    if last and last.zone == zone and now - CHECKPOINT_RENEWED_AFTER < last.at <= now:
        return
    if Job.objects.filter(state__in=LIVE_STATES).values("pk")[: MANY_LIVE_JOBS + 1].count() <= MANY_LIVE_JOBS:
        if last:
            Checkpoint.objects.all().delete()
        return
    with snapshot():
        runs = live_runs(Q(), now)
    single = list(_day_sums(runs))
    contents: dict[str, object] = {_ATTEMPTS: sorted(run.attempt for run in runs)}
    contents |= {cut: _added_up(single, names) for cut, names in CUTS.items()}
    rows = [Checkpoint(cut=cut, at=now, zone=zone, content=msgspec.json.encode(item)) for cut, item in contents.items()]
    with transaction.atomic():
        save_all(Checkpoint, rows)


def _day_sums(runs: Iterable[Run]) -> Iterator[DaySum]:
    for run in runs:
        for part in split(run, settings.TIME_ZONE):
            waits = [] if part.wait is None else [part.wait]
            yield DaySum(part.day, run.provider, run.owner, run.project, part.model, part.figures, waits)


def _added_up(single: list[DaySum], names: tuple[str, ...]) -> list[DaySum]:
    owners, projects, models = (name in names for name in ("owner", "project", "model"))
    alike = defaultdict(list)
    for item in single:
        alike[item.day, item.provider, item.owner * owners, item.project * projects, item.model * models].append(item)
    return [
        DaySum(*key, summed([item.figures for item in items]), sorted(wait for item in items for wait in item.waits))
        for key, items in alike.items()
    ]


def _taken_back(since: datetime) -> Iterator[DaySum]:
    """Those written lately are far fewer to look through than the checkpoint's own, except after an import."""
    lately = Entry.objects.filter(written_at__gte=since - _UNCOMMITTED_FOR)
    if not (lately.exists() and (ids := msgspec.json.decode(Checkpoint.objects.get(pk=_ATTEMPTS).content))):
        return
    written = set(lately.filter(pk__range=(ids[0], ids[-1])).values_list("pk", flat=True)[:_IMPORT_ENTRIES])
    ids = list(written.intersection(ids)) if len(written) < _IMPORT_ENTRIES else ids
    entries = (row for some in chunks(ids) for row in Entry.objects.filter(pk__in=some).values_list("run", "parts"))
    for encoded, parts in entries:
        run = decode_run(encoded)
        for part in decode_parts(parts):
            figures = negated(part.figures)
            if part.wait is not None:
                figures.array_waits[part.wait] = -1
            yield DaySum(part.day, run.provider, run.owner, run.project, part.model, figures, [])
