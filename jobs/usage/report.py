"""Usage over a period: the ledger's totals, and the runs that have not ended."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from itertools import chain
from typing import Any, Literal, get_args

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from fleet.models import Provider
from fleet.rows import chunks
from jobs.usage import ledger
from jobs.usage.days import midnight, moment_of, month_of, next_month
from jobs.usage.figures import Figures, decode_figures
from jobs.usage.lines import Heap, Line
from jobs.usage.models import Entry, Total
from jobs.usage.ongoing import Ongoing
from jobs.usage.prices import Prices
from jobs.usage.runs import Run, decode_run, live_runs
from jobs.usage.selection import Selection
from jobs.usage.sight import EVERYONE, OTHERS, Sight
from jobs.usage.snapshot import snapshot
from jobs.usage.split import Part, split
from jobs.usage.totals import cut_for
from jobs.usage.waits import unpack

Grouping = Literal["owner", "project", "provider", "model", "day", "month"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)
IN_TIME = ("day", "month")
PATIENCE_SECONDS = 3

_PERSONAL = frozenset(("owner", "project"))
_Row = tuple[int, Any, int, str, Figures, Sequence[int]]  # era of prices, key, provider, owner, figures, waits


class NotReady(Exception):
    pass


@dataclass(frozen=True)
class Report:
    total: Line
    lines: dict[str, list[Line]]  # by grouping: days and months in order, the others with the most GPU-hours first
    as_of: datetime  # up to when live jobs are counted


def report(selection: Selection, *groupings: str, sight: Sight = EVERYONE) -> Report:
    _check_ready()
    with snapshot():
        now = timezone.now()
        scope = _Scope(selection, sight)
        ongoing = Ongoing(scope.live, now)
        heaps = {by: scope.heaps(by, ongoing) for by in groupings}
        # The total comes from the grouping with the fewest rows.
        coarsest = next((heaps[by] for by in ("month", "provider") if by in heaps), None)
        whole = Heap.of((scope.heaps("provider", ongoing) if coarsest is None else coarsest).values())
    lines = {}
    for by, found in heaps.items():
        lines[by] = [line for key, heap in found.items() if not (line := heap.line(key, scope.prices)).empty]
        lines[by].sort(key=lambda line: (0 if by in IN_TIME else -(line.gpu_hours or 0), line.key))
    return Report(whole.line("", scope.prices), lines, ongoing.as_of or now)


def itemised(selection: Selection, sight: Sight = EVERYONE) -> Iterator[tuple[Run, str, Line]]:
    """Each run with its provider's name and its part of the period. The ended ones are read as they are asked for."""
    _check_ready()
    with snapshot():
        scope = _Scope(selection, sight)
        live = live_runs(scope.live, timezone.now())
    return scope.runs(live)


def _check_ready() -> None:
    if not ledger.follow_time_zone(PATIENCE_SECONDS):
        raise NotReady(f"Usage is being split again into days of {settings.TIME_ZONE}. Try again in a few minutes.")


class _Scope:
    def __init__(self, selection: Selection, sight: Sight) -> None:
        self.selection, self.names, self.sight, self.prices = selection, selection.names, sight, Prices()
        self.first, self.last = selection.first.toordinal(), selection.last.toordinal()
        names = Provider.objects.values_list("pk", "name")
        self.providers = {pk: name for pk, name in names if selection.provider in ("", name)}
        # Picking out an owner or a project would show what nameless load consists of.
        self.only_own = sight.only_own or (sight.own is not None and not _PERSONAL.isdisjoint(self.names))
        end = moment_of(midnight(self.last + 1, settings.TIME_ZONE))
        self.live = Q(queued_at=None) | Q(queued_at__lt=end) | Q(started_at__lt=end)
        self.live &= Q(**{f"job__{name}": value for name, value in self.names.items() if name in _PERSONAL})

    def heaps(self, by: str, ongoing: Ongoing) -> dict[str, Heap]:
        guarded = self.only_own or (self.sight.own is not None and by in _PERSONAL)
        cut = cut_for([by, *self.names, *(["owner"] if guarded else [])])
        heaps: dict[Any, Heap] = defaultdict(Heap)
        for era, key, provider, owner, figures, waits in chain(self._ended(by, cut), self._ongoing(by, cut, ongoing)):
            if guarded and not self.sight.shows(provider, owner):
                if self.only_own:
                    continue
                key = OTHERS
            heap = heaps[month_of(key) if by == "month" else key]
            heap.figures[era].append(figures)
            heap.waits.append(waits)
        if by in IN_TIME:
            return {str(date.fromordinal(day))[: 7 if by == "month" else None]: heap for day, heap in heaps.items()}
        return {self.providers[pk]: heap for pk, heap in heaps.items()} if by == "provider" else heaps

    def _ended(self, by: str, cut: str) -> Iterator[_Row]:
        totals = Total.objects.filter(cut=cut, **self.names)
        if self.selection.provider:
            totals = totals.filter(provider__in=list(self.providers))
        if self.only_own:
            totals = totals.filter(owner__in={name for _, name in self.sight.own or ()})
        columns = ("start" if by in IN_TIME else by, "provider_id", "owner", "figures", "waits")
        for monthly, first, last in self._stretches(by_day=by == "day"):
            era = self.prices.era(first)
            rows = totals.filter(monthly=monthly, start__range=(first, last))
            for key, provider, owner, figures, waits in rows.values_list(*columns):
                yield era, key, provider, owner, decode_figures(figures), unpack(waits)

    def _ongoing(self, by: str, cut: str, ongoing: Ongoing) -> Iterator[_Row]:
        for item in ongoing.sums(cut):
            chosen = all(getattr(item, name) == value for name, value in self.names.items())
            if chosen and self.first <= item.day <= self.last and item.provider in self.providers:
                key = item.day if by in IN_TIME else getattr(item, by)
                yield self.prices.era(item.day), key, item.provider, item.owner, item.figures, item.waits

    def _stretches(self, *, by_day: bool) -> Iterator[tuple[int, int, int]]:
        """The period as whole months and the days around them, with no change of price inside any."""
        end = self.last + 1
        rest = Total.objects.filter(cut="provider", monthly=0, start__range=(end, next_month(self.last) - 1))
        if not by_day and not rest.exists():
            end = next_month(self.last)  # as in a period that ends today: the month's total will do
        starts = [self.first, *(day for day in self.prices.changes if self.first < day <= self.last)]
        for first, after in zip(starts, [*starts[1:], end], strict=True):
            months_from, months_until = next_month(first - 1), month_of(after)
            if by_day or months_from >= months_until:
                yield 0, first, after - 1
            else:
                stretches = ((0, first, months_from), (1, months_from, months_until), (0, months_until, after))
                yield from ((monthly, start, until - 1) for monthly, start, until in stretches if start < until)

    def runs(self, live: list[Run]) -> Iterator[tuple[Run, str, Line]]:
        chosen = self.selection
        ended = self._entries(but={run.attempt for run in live})  # some may have ended since
        for run, parts in chain(ended, ((run, split(run, settings.TIME_ZONE)) for run in live)):
            named = chosen.owner in ("", run.owner) and chosen.project in ("", run.project)
            if not (named and run.provider in self.providers and self.sight.shows(run.provider, run.owner)):
                continue
            heap = Heap()
            for part in parts:
                if self.first <= part.day <= self.last and chosen.model in ("", part.model):
                    heap.add(part, self.prices)
            if heap.figures:
                yield run, self.providers[run.provider], heap.line(run.label, self.prices)

    def _entries(self, but: set[int]) -> Iterator[tuple[Run, list[Part]]]:
        entries = Entry.objects.filter(last_day__gte=self.selection.first, first_day__lte=self.selection.last)
        ids = entries.filter(provider__in=list(self.providers)).values_list("pk", flat=True)
        for some in chunks(sorted(set(ids) - but)):
            for run, parts in Entry.objects.filter(pk__in=some).order_by("pk").values_list("run", "parts"):
                yield decode_run(run), ledger.decode_parts(parts)
