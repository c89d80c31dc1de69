"""Usage over a period: the ledger's totals, and the runs that have not ended."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from itertools import chain, pairwise
from typing import Any, Literal, get_args

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.models import Provider
from fleet.rows import chunks
from jobs.usage import ledger
from jobs.usage.days import midnight, moment_of, month_of
from jobs.usage.lines import Heap, Line
from jobs.usage.models import Entry, Total
from jobs.usage.ongoing import DaySum, Ongoing
from jobs.usage.prices import Prices
from jobs.usage.runs import Run, decode_run, live_runs
from jobs.usage.selection import Selection
from jobs.usage.sight import EVERYONE, OTHERS, Sight
from jobs.usage.snapshot import snapshot
from jobs.usage.split import Part, split
from jobs.usage.stretches import Stretch, stretches
from jobs.usage.totals import cut_for, grouped

Grouping = Literal["owner", "project", "provider", "model", "day", "month"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)
IN_TIME = ("day", "month")
PATIENCE_SECONDS = 3

_PERSONAL = frozenset(("owner", "project"))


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
        self.price_changes = [day for day in self.prices.changes if self.first < day <= self.last]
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

        def heap_of(key: Any, provider: int = 0, owner: str = "") -> Heap:
            if guarded and not self.sight.shows(provider, owner):
                return Heap() if self.only_own else heaps[OTHERS]
            return heaps[month_of(key) if by == "month" else key]

        totals = self._totals(cut)
        keys = ["start" if by in IN_TIME else by, *(["provider_id", "owner"] if guarded else [])]
        today = timezone.localdate().toordinal()
        for first, after in pairwise([self.first, *self.price_changes, self.last + 1]):
            era = self.prices.era(first)
            for stretch in [Stretch(first, after)] if by == "day" else stretches(first, after, today):
                rows = totals.filter(monthly=int(stretch.monthly), start__gte=stretch.first, start__lt=stretch.after)
                for names, figures, waits in grouped(rows, keys):
                    heap_of(*names).add_totals(era, figures, waits, take_back=stretch.take_back)
        for item in self._ongoing(cut, ongoing):
            heap = heap_of(item.day if by in IN_TIME else getattr(item, by), item.provider, item.owner)
            heap.figures[self.prices.era(item.day)].append(item.figures)
            heap.waits.loose += item.waits
        if by in IN_TIME:
            return {str(date.fromordinal(day))[: 7 if by == "month" else None]: heap for day, heap in heaps.items()}
        return {self.providers[pk]: heap for pk, heap in heaps.items()} if by == "provider" else heaps

    def _totals(self, cut: str) -> QuerySet[Total]:
        totals = Total.objects.filter(cut=cut, **self.names)
        if self.selection.provider:
            totals = totals.filter(provider__in=list(self.providers))
        if self.only_own:
            totals = totals.filter(owner__in={name for _, name in self.sight.own or ()})
        return totals

    def _ongoing(self, cut: str, ongoing: Ongoing) -> list[DaySum]:
        sums = [item for item in ongoing.sums(cut) if self.first <= item.day <= self.last]
        for name, value in self.names.items():
            sums = [item for item in sums if getattr(item, name) == value]
        return [item for item in sums if item.provider in self.providers]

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
