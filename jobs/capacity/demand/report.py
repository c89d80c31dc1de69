"""Waits by job size and by cause, and peaks of memory, over a period: the ledger's sums, and the jobs that wait."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from django.db.models import BigIntegerField, F, FloatField, Q, Sum, Value
from django.db.models.functions import Greatest, Least
from django.utils import timezone

from jobs.capacity.demand.memory import Spread, spread_of
from jobs.capacity.demand.percentiles import RankedWaits
from jobs.capacity.demand.queued import Homes, decode_times, json_list, waiting_runs, whole_sums
from jobs.capacity.scope import Keys
from jobs.usage.causes import BLOCKED, CAUSES, UNKNOWN
from jobs.usage.demand import (
    LARGEST,
    LONGEST_WAIT,
    QUEUED,
    TASKS,
    UNDATED,
    UNSIZED,
    WAIT_BITS,
    decode_figures,
    size_class,
)
from jobs.usage.figures import HOUR
from jobs.usage.models import DemandTotal
from jobs.usage.periods import stretches
from jobs.usage.waits import repack

SIZES = range(len(LARGEST) + 1)
WAITING = "waiting"  # a figure, with a class of size: the jobs that still wait
_READ = ("provider", "partition", "model", "figures", "waits")


class Size(NamedTuple):
    """A class of jobs, by the GPUs of one task. A part of a card counts as one."""

    least: int
    most: int | None

    def __str__(self) -> str:
        return str(self.least) + ("+" if self.most is None else f"-{self.most}" if self.most > self.least else "")


_CLASSES = [Size(below + 1, most) for below, most in zip((0, *LARGEST), (*LARGEST, None), strict=True)]


class WaitLine(NamedTuple):
    """A job counts in the period in which it was submitted, and its hours on the days when it waited."""

    key: str
    jobs: int
    waiting: int  # of those, the ones that still do. Their waits count so far
    wait_p50_seconds: int | None
    wait_p95_seconds: int | None
    hours: dict[str, float]  # queued GPU-hours, by cause
    unknown_size_hours: float = 0  # that jobs waited whose GPU count is not known. They are in no other figure
    undated_jobs: int = 0  # that ran, and whose wait is not known

    @property
    def queued_gpu_hours(self) -> float | None:
        hours = sum(self.hours.values())
        return None if not (hours or self.jobs) and (self.unknown_size_hours or self.undated_jobs) else hours

    @property
    def is_empty(self) -> bool:
        return not self.jobs and self.queued_gpu_hours == 0


class DemandReport(NamedTuple):
    total: WaitLine
    by_size: dict[Size, WaitLine]  # the smallest first
    lines: list[WaitLine]  # the most hours first
    memory: list[Spread]  # the most hours first


@dataclass
class _Sums:
    figures: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    waits: list[bytes] = field(default_factory=list)
    taken_back: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Iterable["_Sums"]) -> "_Sums":
        whole = cls()
        for part in parts:
            whole.add(part.figures, 1)
            whole.waits += part.waits
            whole.taken_back += part.taken_back
        return whole

    def add(self, figures: dict[str, int], sign: int) -> None:
        own = self.figures
        for key, amount in figures.items():
            own[key] += sign * amount


def demand_report(keys: Keys, by: str) -> DemandReport:
    """It raises `NotReady` while the sums are being made."""
    places: dict[tuple[int, str, str], _Sums] = defaultdict(_Sums)
    with whole_sums():
        home = Homes().model

        @cache
        def sums_of(provider: int, partition: str, model: str) -> _Sums | None:
            place = provider, partition, home(provider, partition, model)
            return places[place] if keys.covers(*place) else None

        _add_stored(keys, sums_of)
        _add_waiting(keys, sums_of)
    by_key, by_model = (_grouped(places, keys, grouping) for grouping in (by, "model"))
    whole = _Sums.of(by_key.values())
    waits = _ranked(whole)
    lines = [_line(key, sums, _ranked(sums)) for key, sums in by_key.items()]
    lines.sort(key=lambda line: (-(line.queued_gpu_hours or 0), line.key))
    by_size = [_line(str(_CLASSES[size]), whole, waits, size) for size in SIZES]
    memory = [spread_of(keys.catalog.model(name)._replace(name=name), it.figures) for name, it in by_model.items()]
    return DemandReport(
        _line("", whole, waits),
        {size: line for size, line in zip(_CLASSES, by_size, strict=True) if not line.is_empty},
        [line for line in lines if not line.is_empty],
        sorted((spread for spread in memory if spread.gpu_hours), key=lambda it: (-it.gpu_hours, it.model)),
    )


def _add_stored(keys: Keys, sums_of: Callable[[int, str, str], _Sums | None]) -> None:
    days = keys.scope.days
    rows = DemandTotal.objects.filter(provider__in=list(keys.providers))
    for stretch in stretches(days.start, days.stop, timezone.localdate().toordinal()) if days else ():
        found = rows.filter(monthly=int(stretch.monthly), start__gte=stretch.first, start__lt=stretch.after)
        for provider, partition, model, figures, waits in found.values_list(*_READ):
            if sums := sums_of(provider, partition, model):
                sums.add(decode_figures(figures), -1 if stretch.take_back else 1)
                (sums.taken_back if stretch.take_back else sums.waits).append(bytes(waits))


def _add_waiting(keys: Keys, sums_of: Callable[[int, str, str], _Sums | None]) -> None:
    since, until = keys.scope.edges
    length = Greatest(
        Value(0), Least("stop", Value(until)) - Greatest("since", Value(since)), output_field=FloatField()
    )
    submitted = Q(queued__gte=since, queued__lt=until)
    alike = waiting_runs().values_list("provider", "partition", "model", "asked", "tasks", "cause")
    seconds = Greatest(Value(0), F("stop") - F("eligible"), output_field=BigIntegerField()) / 1000
    waited = Least(seconds, Value(LONGEST_WAIT), output_field=BigIntegerField())
    rows = alike.annotate(length=Sum(length), waits=json_list(waited, filter=submitted)).order_by()
    for provider, partition, model, asked, tasks, cause, length, text in rows:
        if not (sums := sums_of(provider, partition, model)):
            continue
        size = size_class(asked or 0)
        key = f"{QUEUED} {size} {cause or UNKNOWN}" if asked else UNSIZED
        sums.figures[key] += round(float(length) * (asked or 1)) * tasks * (cause != BLOCKED)
        waits = [size << WAIT_BITS | seconds for seconds in decode_times(text or "[]")] if asked else []
        sums.figures[f"{WAITING} {size}"] += len(waits) * tasks
        if tasks == 1:
            sums.waits.append(repack(b"", waits))
        for wait in waits if tasks != 1 else ():
            sums.figures[f"{TASKS} {wait}"] += tasks


def _grouped(places: dict[tuple[int, str, str], _Sums], keys: Keys, by: str) -> dict[str, _Sums]:
    parts = defaultdict(list)
    for place, sums in places.items():
        parts[keys.key(by, *place)].append(sums)
    return {key: _Sums.of(some) for key, some in parts.items()}


def _ranked(sums: _Sums) -> RankedWaits:
    of_arrays = {int(key.split()[1]): tasks for key, tasks in sums.figures.items() if key.startswith(TASKS)}
    return RankedWaits(sums.waits, sums.taken_back, of_arrays)


def _line(key: str, sums: _Sums, waits: RankedWaits, size: int | None = None) -> WaitLine:
    figures, sizes = sums.figures, SIZES if size is None else (size,)
    hours = {cause: sum(figures.get(f"{QUEUED} {it} {cause}", 0) for it in sizes) / HOUR for cause in CAUSES}
    jobs, median, high = waits.figures(sizes)
    waiting = sum(figures.get(f"{WAITING} {it}", 0) for it in sizes)
    line = WaitLine(key, jobs, waiting, median, high, hours)
    if size is not None:
        return line
    return line._replace(unknown_size_hours=figures.get(UNSIZED, 0) / HOUR, undated_jobs=figures.get(UNDATED, 0))
