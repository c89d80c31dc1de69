"""What a run adds to the demand of each day, and the stored sums of that, by day and by month.

The sums hold all that is settled: a wait up to its last change of cause, and the peak memory of a run that has ended.
Like the totals of usage, they hold nothing that the runs do not.
"""

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter

import msgspec

from fleet.db import chunks, fingerprint, write_rows
from jobs.usage.causes import stretches_of
from jobs.usage.models import DemandTotal
from jobs.usage.periods import by_day, day_of, month_of
from jobs.usage.runs import HELD, Run
from jobs.usage.waits import repack

LARGEST = (1, 2, 4, 8, 16)  # GPUs of a job in each class of size. One more class holds the larger jobs
WAIT_BITS = 28  # a stored wait is its seconds, with its class of size above them, so one sort orders every class
LONGEST_WAIT = 2**WAIT_BITS - 1
CARD_SIZES = (8, 12, 16, 24, 32, 40, 48, 80, 96, 141, 192, 288)  # GB, as cards are sold
_REPEATED = ("queued", "unsized", "undated")
COLUMNS = ("key", "provider", "monthly", "start", "model", "partition", *_REPEATED, "figures", "waits")

# The keys of a sum's figures are words joined by spaces. Times are GPU-milliseconds unless it says otherwise.
QUEUED = "queued"  # with a class of size and a cause
UNSIZED = "unsized"  # the milliseconds that jobs of unknown size waited
UNDATED = "undated"  # jobs whose wait is not known
TASKS = "tasks"  # with a stored wait: how many tasks of arrays waited so long
PEAK_JOBS, PEAK_TIME = "jobs", "time"  # with SHARED, UNMEASURED, or the card's MiB and the size that would have done
SHARED, UNMEASURED = "shared", "unmeasured"

Place = tuple[int, int, str, str]  # a provider, a day, a model and a partition

decode_figures = msgspec.json.Decoder(dict[str, int]).decode
_of_wait = attrgetter(
    *("provider", "zone", "model", "partition", "tasks", "asked", "queued", "eligible", "started", "until"),
    *("cause", "cause_since", "earlier_causes", "outcome", "tallied"),
)


class Sum(msgspec.Struct, gc=False):
    figures: defaultdict[str, int] = msgspec.field(default_factory=lambda: defaultdict(int))
    waits: list[int] = []
    taken_back: list[int] = []  # waits too


def size_class(gpus: float) -> int:
    return bisect_left(LARGEST, round(gpus, 6))


def stored_wait(size: int, seconds: int) -> int:
    return size << WAIT_BITS | min(max(0, seconds), LONGEST_WAIT)


def size_needed(peak_mib: float) -> int:
    """The smallest card that holds it, or 0. Any card offers its size in decimal GB, after what it keeps for itself."""
    place = bisect_left(CARD_SIZES, peak_mib * 2**20 / 1e9)
    return CARD_SIZES[place] if place < len(CARD_SIZES) else 0


class DemandChanges:
    """Collects runs to add and to take back. The caller holds the lock of their providers."""

    def __init__(self) -> None:
        self.sums: dict[Place, Sum] = defaultdict(Sum)

    def replace(self, old: Run | None, new: Run | None) -> None:
        if old and new and new.until is None and _of_wait(old) == _of_wait(new):
            return
        for run, sign in ((old, -1), (new, 1)):
            if run and run.tallied and run.zone and run.outcome and run.asked != 0:
                self._add_wait(run, sign)
                if run.until and run.intervals:
                    self._add_peak(run, run.until, sign)

    def _of(self, run: Run, day: int) -> Sum:
        return self.sums[run.provider, day, run.model, run.partition]

    def _add_wait(self, run: Run, sign: int) -> None:
        end = run.started or run.until
        if (settled := end or run.cause_since) is None:
            return
        size = size_class(run.asked or 0)
        for since, until, cause in stretches_of(run, settled):
            key = f"{QUEUED} {size} {cause}" if run.asked else UNSIZED
            for day, length in by_day(since, until, run.zone):
                self._of(run, day).figures[key] += sign * round(length * (run.asked or 1)) * run.tasks
        if end is None:
            return
        first = self._of(run, day_of(run.queued or end, run.zone))
        if run.eligible is None:
            first.figures[UNDATED] += sign * run.tasks * bool(run.started or run.untimed)
        elif run.asked:
            wait = stored_wait(size, (end - run.eligible) // 1000)
            if run.tasks == 1:
                (first.waits if sign > 0 else first.taken_back).append(wait)
            else:
                first.figures[f"{TASKS} {wait}"] += sign * run.tasks

    def _add_peak(self, run: Run, until: int, sign: int) -> None:
        """Its time counts as measured in the proportion that it had readings."""
        if not (held := [item for item in run.intervals if item.condition == HELD and item.gpus]):
            return
        if run.peak_mib is None:
            band = UNMEASURED
        elif run.peak_shared or any(item.devices != item.gpus or item.model != run.model for item in held):
            band = SHARED
        else:
            band = f"{round(run.card_mib or 0)} {size_needed(run.peak_mib)}"
        self._of(run, day_of(until, run.zone)).figures[f"{PEAK_JOBS} {band}"] += sign
        times: dict[tuple[int, str, str], int] = defaultdict(int)
        for item in held:
            for day, length in by_day(item.since, item.until or until, run.zone):
                times[day, item.model, item.partition] += round(length * (item.gpus or 0))
        whole = max(1, sum(times.values()))
        read = whole if band in (SHARED, UNMEASURED) else min(whole, run.measured)
        for place, time in times.items():
            figures, part = self.sums[run.provider, *place].figures, time * read // whole
            figures[f"{PEAK_TIME} {band}"] += sign * part
            figures[f"{PEAK_TIME} {UNMEASURED}"] += sign * (time - part)

    def save(self) -> None:
        changes: dict[tuple[int, int, int, str, str], list[Sum]] = defaultdict(list)
        for (provider, day, *names), change in self.sums.items():
            if any(change.figures.values()) or change.waits != change.taken_back:
                changes[provider, 0, day, names[0], names[1]].append(change)
                changes[provider, 1, month_of(day), names[0], names[1]].append(change)
        for keys in chunks(sorted(changes)):
            hashed = {fingerprint(key): key for key in keys}
            found = DemandTotal.objects.filter(key__among=set(hashed)).values_list("key", "pk", "figures", "waits")
            stored = {row[0]: row[1:] for row in found}
            new, changed, emptied = [], [], []
            for digest, key in hashed.items():
                pk, text, waits = stored.get(digest, (None, "{}", b""))
                if values := _applied(decode_figures(text), bytes(waits), changes[key]):
                    changed.append((pk, digest, *key, *values)) if pk else new.append((digest, *key, *values))
                elif pk:
                    emptied.append(pk)
            write_rows(DemandTotal, COLUMNS, new)
            write_rows(DemandTotal, ("id", *COLUMNS), changed)
            if emptied:
                DemandTotal.objects.filter(pk__in=emptied).delete()


def _applied(figures: dict[str, int], waits: bytes, changes: list[Sum]) -> tuple[object, ...] | None:
    """The last five of `COLUMNS`, or None if nothing is left."""
    for change in changes:
        for key, amount in change.figures.items():
            figures[key] = figures.get(key, 0) + amount
    kept = {key: amount for key, amount in sorted(figures.items()) if amount}
    added, removed = [it for one in changes for it in one.waits], [it for one in changes for it in one.taken_back]
    waits = repack(waits, added, removed)
    queued = sum(amount for key, amount in kept.items() if key.startswith(QUEUED))
    values = float(queued), float(kept.get(UNSIZED, 0)), kept.get(UNDATED, 0), msgspec.json.encode(kept).decode(), waits
    return values if kept or waits else None
