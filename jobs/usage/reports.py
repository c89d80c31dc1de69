"""Usage over a period: the ledger's totals, and the runs that have not ended."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, Literal, get_args

import msgspec
from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.db import chunks, snapshot
from fleet.models import Provider
from jobs.permissions import EVERYONE, OTHERS, Visibility
from jobs.usage import ledger
from jobs.usage.ledger import (
    COIN,
    HOUR,
    KWH,
    OUTCOMES,
    DaySum,
    Figures,
    Ongoing,
    Part,
    Waits,
    cut_for,
    grouped,
    negated,
    split,
    summed,
)
from jobs.usage.models import Entry, Total
from jobs.usage.periods import EARLIEST, LATEST, Stretch, midnight, moment_of, month_of, stretches
from jobs.usage.prices import Prices
from jobs.usage.runs import Run, decode_run, live_runs

Grouping = Literal["owner", "project", "provider", "model", "day", "month"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)

_outcomes = attrgetter(*OUTCOMES)

FILTERS = ("provider", "owner", "project", "model")

IN_TIME = ("day", "month")
RESPLIT_SECONDS = 3  # that a report may spend on splitting entries again after a change of time zone

_PERSONAL = frozenset(("owner", "project"))


class Line(msgspec.Struct, frozen=True):
    """One line of a report, in the units that people read. None is not known. See docs/reference/usage.md."""

    key: str
    gpu_hours: float | None
    unknown_size_hours: float
    used_gpu_hours: float | None
    idle_gpu_hours: float | None
    measured_gpu_hours: float
    unmeasured_gpu_hours: float
    energy_kwh: float | None
    unmetered_gpu_hours: float
    cost: dict[str, float]
    unpriced_gpu_hours: float
    jobs: int
    succeeded: int
    failed: int
    stopped: int
    lost: int
    running: int
    waiting: int
    requeued: int
    never_started: int
    untimed: int
    waits: Waits
    billed: dict[str, float]  # the billed GPU-hours by currency; "" is those with no price
    suspended_gpu_hours: float = 0
    uncertain_gpu_hours: float = 0

    @property
    def billed_gpu_hours(self) -> float:
        return sum(self.billed.values())

    @property
    def wait_p50_seconds(self) -> int | None:
        return self.waits.percentiles[0]

    @property
    def wait_p95_seconds(self) -> int | None:
        return self.waits.percentiles[1]

    @property
    def use_pct(self) -> float | None:
        return None if self.used_gpu_hours is None else 100 * self.used_gpu_hours / self.measured_gpu_hours

    @property
    def outcomes(self) -> dict[str, int]:
        return {name: count for name in OUTCOMES if (count := getattr(self, name))}

    @property
    def empty(self) -> bool:
        counts = (self.gpu_hours, self.unknown_size_hours, self.cost, self.jobs, self.requeued)
        return not any(counts) and not self.waits


_FIELDS = tuple(
    name
    for name in Line.__struct_fields__
    if name not in ("key", "waits", "billed", "suspended_gpu_hours", "uncertain_gpu_hours")
)
FIGURES = (*_FIELDS, "wait_p50_seconds", "wait_p95_seconds")


class Accumulator:
    """What a line is made from. The figures are kept by era: the days between two changes of price."""

    def __init__(self) -> None:
        self.figures: dict[int, list[Figures]] = defaultdict(list)
        self.stored: dict[int, list[bytes]] = defaultdict(list)
        self.waits = Waits()

    @classmethod
    def of(cls, accumulators: Iterable["Accumulator"]) -> "Accumulator":
        whole = cls()
        for accumulator in accumulators:
            whole.waits.packed += accumulator.waits.packed
            whole.waits.loose += accumulator.waits.loose
            whole.waits.taken_back += accumulator.waits.taken_back
            for era, items in accumulator.figures.items():
                whole.figures[era] += items
            for era, stored in accumulator.stored.items():
                whole.stored[era] += stored
        return whole

    def add(self, part: Part, prices: Prices) -> None:
        self.figures[prices.era(part.day)].append(part.figures)
        if part.wait is not None:
            self.waits.loose.append(part.wait)

    def add_totals(self, era: int, figures: Sequence[bytes], waits: Sequence[bytes], *, take_back: bool) -> None:
        if take_back:
            self.figures[era].append(negated(summed((), figures)))
            self.waits.taken_back += waits
        else:
            self.stored[era] += figures
            self.waits.packed += waits

    def line(self, key: str, prices: Prices) -> Line:
        eras = {era: summed(self.figures[era], self.stored[era]) for era in {*self.figures, *self.stored}}
        whole = summed(list(eras.values()))
        cost: dict[str, int] = {}
        unpriced = 0
        for era, figures in eras.items():
            amounts = list(figures.cost.items())
            for model, held in figures.unbilled.items():
                if price := prices.rate(model, "", "", era):
                    amounts.append((price[0], int(price[1] * COIN) * held // HOUR))
                else:
                    unpriced += held
            for currency, amount in amounts:
                cost[currency] = cost.get(currency, 0) + amount
        self.waits.repeated = whole.array_waits
        outcomes = _outcomes(whole)
        return Line(
            key=key,
            gpu_hours=None if (whole.unsized or whole.untimed) and not whole.held else whole.held / HOUR,
            unknown_size_hours=whole.unsized / HOUR,
            used_gpu_hours=whole.used / HOUR if whole.measured else None,
            idle_gpu_hours=whole.idle / HOUR if whole.measured else None,
            measured_gpu_hours=whole.measured / HOUR,
            unmeasured_gpu_hours=whole.unmeasured / HOUR,
            energy_kwh=whole.energy / KWH if whole.energy else None,
            unmetered_gpu_hours=max(0, whole.held - whole.metered) / HOUR,
            cost={currency: cost[currency] / COIN for currency in sorted(cost)},
            unpriced_gpu_hours=unpriced / HOUR,
            jobs=sum(outcomes),
            **dict(zip(OUTCOMES, outcomes, strict=True)),
            requeued=whole.requeued,
            never_started=whole.never_started,
            untimed=whole.untimed,
            waits=self.waits,
            billed={
                name: held / HOUR
                for name, held in (("", unpriced), (min(cost, default=""), whole.held - unpriced))
                if held
            },
        )


class BadPeriod(ValueError):
    pass


@dataclass(frozen=True)
class Selection:
    """What a report is about. Both days are included. An empty name selects all."""

    first: date
    last: date
    provider: str = ""
    owner: str = ""
    project: str = ""
    model: str = ""

    def __post_init__(self) -> None:
        if not all(EARLIEST <= day <= LATEST for day in (self.first, self.last)):
            raise BadPeriod(f"A period lies between {EARLIEST} and {LATEST}.")
        if self.first > self.last:
            raise BadPeriod(f"The period ends before it begins: from {self.first} to {self.last}.")

    @classmethod
    def of(cls, first: date | None, last: date | None, **names: str) -> "Selection":
        """By default up to today, and from the first of the last day's month."""
        last = last or max(timezone.localdate(), first or EARLIEST)
        return cls(first or last.replace(day=1), last, **names)

    @property
    def names(self) -> dict[str, str]:
        return {name: value for name in ("owner", "project", "model") if (value := getattr(self, name))}


class NotReady(Exception):
    pass


@dataclass(frozen=True)
class Report:
    total: Line
    lines: dict[str, list[Line]]  # by grouping: days and months in order, the others with the most GPU-hours first
    as_of: datetime  # up to when live jobs are counted


def report(selection: Selection, *groupings: str, visibility: Visibility = EVERYONE) -> Report:
    _check_ready()
    with snapshot():
        now = timezone.now()
        scope = _Scope(selection, visibility)
        ongoing = Ongoing(scope.live, now)
        accumulators = {by: scope.accumulators(by, ongoing) for by in groupings}
        # The total comes from the grouping with the fewest rows.
        coarsest = next((accumulators[by] for by in ("month", "provider") if by in accumulators), None)
        whole = Accumulator.of((scope.accumulators("provider", ongoing) if coarsest is None else coarsest).values())
    lines = {}
    for by, found in accumulators.items():
        lines[by] = [
            line for key, accumulator in found.items() if not (line := accumulator.line(key, scope.prices)).empty
        ]
        lines[by].sort(key=lambda line: (0 if by in IN_TIME else -(line.gpu_hours or 0), line.key))
    return Report(whole.line("", scope.prices), lines, ongoing.as_of or now)


def itemised(selection: Selection, visibility: Visibility = EVERYONE) -> Iterator[tuple[Run, str, Line]]:
    """Each run with its provider's name and its part of the period. The ended ones are read as they are asked for."""
    _check_ready()
    with snapshot():
        scope = _Scope(selection, visibility)
        live = live_runs(scope.live, timezone.now())
    return scope.runs(live)


def seen_names(kind: str) -> list[str]:
    """The owners, projects, models, partitions or QOS names in the ledger, as their providers spell them."""
    runs = itemised(Selection(EARLIEST, LATEST))
    return sorted({getattr(run, kind, "") for run, *_ in runs} - {""})


def spending(
    first: date, last: date, *, owners: Iterable[str] = (), projects: Iterable[str] = ()
) -> dict[tuple[int, str] | str, Line]:
    """The lines of these owners, by provider id and name, and of these projects, by casefolded name."""
    found: dict[tuple[int, str] | str, Line] = {}
    for provider in Provider.objects.all():
        lines = report(Selection(first, last, provider.name), "owner").lines["owner"]
        found |= {(provider.pk, line.key): line for line in lines if line.key in owners}
    wanted = {name.casefold() for name in projects}
    lines = report(Selection(first, last), "project").lines["project"]
    return found | {line.key.casefold(): line for line in lines if line.key.casefold() in wanted}


def _check_ready() -> None:
    if not ledger.follow_time_zone(RESPLIT_SECONDS):
        raise NotReady(f"Usage is being split again into days of {settings.TIME_ZONE}. Try again in a few minutes.")


class _Scope:
    def __init__(self, selection: Selection, visibility: Visibility) -> None:
        self.selection, self.names, self.visibility, self.prices = selection, selection.names, visibility, Prices()
        self.first, self.last = selection.first.toordinal(), selection.last.toordinal()
        self.price_changes = [day for day in self.prices.changes if self.first < day <= self.last]
        names = Provider.objects.values_list("pk", "name")
        self.providers = {pk: name for pk, name in names if selection.provider in ("", name)}
        # Picking out an owner or a project would show what nameless load consists of.
        self.only_own = visibility.only_own or (visibility.own is not None and not _PERSONAL.isdisjoint(self.names))
        end = moment_of(midnight(self.last + 1, settings.TIME_ZONE))
        self.live = Q(queued_at=None) | Q(queued_at__lt=end) | Q(started_at__lt=end)
        self.live &= Q(**{f"job__{name}": value for name, value in self.names.items() if name in _PERSONAL})

    def accumulators(self, by: str, ongoing: Ongoing) -> dict[str, Accumulator]:
        guarded = self.only_own or (self.visibility.own is not None and by in _PERSONAL)
        cut = cut_for([by, *self.names, *(["owner"] if guarded else [])])
        accumulators: dict[Any, Accumulator] = defaultdict(Accumulator)

        def accumulator_of(key: Any, provider: int = 0, owner: str = "") -> Accumulator:
            if guarded and not self.visibility.shows(provider, owner):
                return Accumulator() if self.only_own else accumulators[OTHERS]
            return accumulators[month_of(key) if by == "month" else key]

        totals = self._totals(cut)
        keys = ["start" if by in IN_TIME else by, *(["provider_id", "owner"] if guarded else [])]
        today = timezone.localdate().toordinal()
        for first, after in pairwise([self.first, *self.price_changes, self.last + 1]):
            era = self.prices.era(first)
            for stretch in [Stretch(first, after)] if by == "day" else stretches(first, after, today):
                rows = totals.filter(monthly=int(stretch.monthly), start__gte=stretch.first, start__lt=stretch.after)
                for names, figures, waits in grouped(rows, keys):
                    accumulator_of(*names).add_totals(era, figures, waits, take_back=stretch.take_back)
        for item in self._ongoing(cut, ongoing):
            accumulator = accumulator_of(item.day if by in IN_TIME else getattr(item, by), item.provider, item.owner)
            accumulator.figures[self.prices.era(item.day)].append(item.figures)
            accumulator.waits.loose += item.waits
        if by in IN_TIME:
            return {
                str(date.fromordinal(day))[: 7 if by == "month" else None]: accumulator
                for day, accumulator in accumulators.items()
            }
        if by == "provider":
            return {self.providers[pk]: accumulator for pk, accumulator in accumulators.items()}
        return accumulators

    def _totals(self, cut: str) -> QuerySet[Total]:
        totals = Total.objects.filter(cut=cut, **self.names)
        if self.selection.provider:
            totals = totals.filter(provider__in=list(self.providers))
        if self.only_own:
            totals = totals.filter(owner__in={name for _, name in self.visibility.own or ()})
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
            if not (named and run.provider in self.providers and self.visibility.shows(run.provider, run.owner)):
                continue
            accumulator = Accumulator()
            for part in parts:
                if self.first <= part.day <= self.last and chosen.model in ("", part.model):
                    accumulator.add(part, self.prices)
            if accumulator.figures:
                yield run, self.providers[run.provider], accumulator.line(run.label, self.prices)

    def _entries(self, but: set[int]) -> Iterator[tuple[Run, list[Part]]]:
        entries = Entry.objects.filter(last_day__gte=self.selection.first, first_day__lte=self.selection.last)
        ids = entries.filter(provider__in=list(self.providers)).values_list("pk", flat=True)
        for some in chunks(sorted(set(ids) - but)):
            for run, parts in Entry.objects.filter(pk__in=some).order_by("pk").values_list("run", "parts"):
                yield decode_run(run), ledger.decode_parts(parts)
