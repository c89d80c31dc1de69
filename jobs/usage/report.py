"""Usage over a period: the ledger's totals, and the runs that have not ended."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from itertools import chain
from typing import Any

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from fleet.models import Provider
from fleet.rows import chunks
from jobs.usage import ledger
from jobs.usage.days import midnight, moment_of, month_of, next_month
from jobs.usage.figures import decode_figures
from jobs.usage.lines import Heap, Line
from jobs.usage.models import Entry, Total
from jobs.usage.prices import Prices
from jobs.usage.runs import Run, live_runs
from jobs.usage.snapshot import snapshot
from jobs.usage.split import Part, split
from jobs.usage.totals import cut_for
from jobs.usage.waits import unpack

GROUPINGS = ("owner", "project", "provider", "model", "day")
EARLIEST, LATEST = date(2000, 1, 1), date(2999, 12, 31)
PATIENCE_SECONDS = 3


class BadPeriod(ValueError):
    pass


class NotReady(Exception):
    pass


@dataclass(frozen=True)
class Selection:
    """Both days are included. An empty name selects all."""

    first: date
    last: date
    provider: str = ""
    owner: str = ""
    project: str = ""
    model: str = ""

    def __post_init__(self) -> None:
        if self.first > self.last:
            raise BadPeriod(f"The period ends before it begins: from {self.first} to {self.last}.")
        if self.first < EARLIEST or self.last > LATEST:
            raise BadPeriod(f"A period lies between {EARLIEST} and {LATEST}.")

    @classmethod
    def of(cls, first: date | None, last: date | None, **names: str) -> "Selection":
        """By default up to today, and from the first of the last day's month."""
        last = last or max(timezone.localdate(), first or EARLIEST)
        return cls(first or last.replace(day=1), last, **names)

    @property
    def names(self) -> dict[str, str]:
        return {name: value for name in ("owner", "project", "model") if (value := getattr(self, name))}


@dataclass(frozen=True)
class Report:
    total: Line
    lines: dict[str, list[Line]]  # by grouping: days in order, and the others with the most GPU-hours first


def report(selection: Selection, *groupings: str) -> Report:
    _check_ready()
    with snapshot():
        source = _Source(selection)
        whole = source.heaps("")[""].line("", source.prices)
        lines = {by: [heap.line(key, source.prices) for key, heap in source.heaps(by).items()] for by in groupings}
    for by, found in lines.items():
        found.sort(key=lambda line: (0 if by == "day" else -(line.gpu_hours or 0), line.key))
    return Report(whole, lines)


def itemised(selection: Selection) -> Iterator[tuple[Run, str, Line]]:
    """Each run with its provider's name and its part of the period. The ended ones are read as they are asked for."""
    _check_ready()
    with snapshot():
        source = _Source(selection)
    return source.runs()


def _check_ready() -> None:
    if not ledger.follow_time_zone(PATIENCE_SECONDS):
        raise NotReady(f"Usage is being split again into days of {settings.TIME_ZONE}. Try again in a few minutes.")


class _Source:
    def __init__(self, selection: Selection) -> None:
        self.selection, self.prices = selection, Prices()
        self.first, self.last = selection.first.toordinal(), selection.last.toordinal()
        names = Provider.objects.values_list("pk", "name")
        self.providers = {pk: name for pk, name in names if selection.provider in ("", name)}
        zone = settings.TIME_ZONE
        end = moment_of(midnight(self.last + 1, zone))
        wanted = Q(queued_at=None) | Q(queued_at__lt=end) | Q(started_at__lt=end)
        wanted &= Q(**{f"job__{name}": value for name, value in selection.names.items() if name != "model"})
        runs = [run for run in live_runs(wanted, timezone.now()) if run.provider in self.providers]
        self.live = [(run, self._selected(split(run, zone))) for run in runs]

    def _selected(self, parts: list[Part]) -> list[Part]:
        model = self.selection.model
        return [part for part in parts if self.first <= part.day <= self.last and model in ("", part.model)]

    def heaps(self, by: str) -> dict[str, Heap]:
        heaps: dict[Any, Heap] = defaultdict(Heap)
        column = {"day": "start", "": "monthly"}.get(by, by)
        totals = Total.objects.filter(cut=cut_for([by, *self.selection.names]), **self.selection.names)
        if self.selection.provider:
            totals = totals.filter(provider__in=list(self.providers))
        for monthly, first, last in self._stretches(by_day=by == "day"):
            era = self.prices.era(first)
            rows = totals.filter(monthly=monthly, start__range=(first, last))
            for key, figures, waits in rows.values_list(column, "figures", "waits"):
                heap = heaps[key if by else ""]
                heap.figures[era].append(decode_figures(figures))
                heap.waits.append(unpack(waits))
        for run, parts in self.live:
            for part in parts:
                heaps[getattr(part if by in ("day", "model") else run, by, "")].add(part, self.prices)
        if by == "day":
            return {date.fromordinal(day).isoformat(): heap for day, heap in heaps.items()}
        return {self.providers[pk]: heap for pk, heap in heaps.items()} if by == "provider" else heaps

    def _stretches(self, *, by_day: bool) -> Iterator[tuple[int, int, int]]:
        """The period as whole months and the days around them, with no change of price inside any."""
        starts = [self.first, *(day for day in self.prices.changes if self.first < day <= self.last)]
        for first, after in zip(starts, [*starts[1:], self.last + 1], strict=True):
            months_from, months_until = next_month(first - 1), month_of(after)
            if by_day or months_from >= months_until:
                yield 0, first, after - 1
            else:
                stretches = ((0, first, months_from), (1, months_from, months_until), (0, months_until, after))
                yield from ((monthly, start, end - 1) for monthly, start, end in stretches if start < end)

    def runs(self) -> Iterator[tuple[Run, str, Line]]:
        for run, parts in chain(self._ended(), self.live):
            if parts:
                heap = Heap()
                for part in parts:
                    heap.add(part, self.prices)
                yield run, self.providers[run.provider], heap.line(run.label, self.prices)

    def _ended(self) -> Iterator[tuple[Run, list[Part]]]:
        chosen, counted = self.selection, {run.attempt for run, _ in self.live}  # some may have ended since
        entries = Entry.objects.filter(last_day__gte=chosen.first, first_day__lte=chosen.last)
        ids = entries.filter(provider__in=list(self.providers)).values_list("pk", flat=True)
        for some in chunks(sorted(set(ids) - counted)):
            for encoded, parts in Entry.objects.filter(pk__in=some).order_by("pk").values_list("run", "parts"):
                run = ledger.decode_run(encoded)
                if chosen.owner in ("", run.owner) and chosen.project in ("", run.project):
                    yield run, self._selected(ledger.decode_parts(parts))
