"""Usage over a period: the totals of the ledger's ended runs, and its live ones."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args

import msgspec
from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from fleet import catalog
from fleet.catalog import NO_GPU
from fleet.db import Query, Rows, chunks, dialect, snapshot
from fleet.models import Provider
from jobs.permissions import EVERYONE, OTHERS, Visibility
from jobs.usage import ledger, live
from jobs.usage.figures import COIN, COUNTS, HOUR, KWH, OUTCOMES, Figures, add, new_figures, sums_of
from jobs.usage.models import SeenName, Total, UsageInterval, UsageRun
from jobs.usage.periods import EARLIEST, LATEST, Stretch, midnight, next_month, stretches
from jobs.usage.prices import Prices
from jobs.usage.runs import Run
from jobs.usage.totals import NAMES, Part, cut_for, joined, split
from jobs.usage.waits import Waits, repack

Grouping = Literal["owner", "project", "provider", "model", "partition", "qos", "day", "month"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)
FILTERS = ("provider", *NAMES)
IN_TIME = ("day", "month")
CATCH_UP_SECONDS = 3  # that a report may spend on what an upgrade or a change of time zone has left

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
    misdated: int
    suspended_gpu_hours: float
    uncertain_gpu_hours: float
    waits: Waits
    billed: dict[str, float]  # the billed GPU-hours by currency; "" is those with no price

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
        counts = (
            self.gpu_hours,
            self.uncertain_gpu_hours,
            self.unknown_size_hours,
            self.cost,
            self.jobs,
            self.requeued,
        )
        return not any(counts) and not self.waits


FIGURES = (*Line.__struct_fields__[1:-2], "wait_p50_seconds", "wait_p95_seconds")


class Accumulator:
    """What a line is made from. The figures are kept by era: the days between two changes of price."""

    def __init__(self) -> None:
        self.figures: dict[int, Figures] = defaultdict(new_figures)
        self.waits = Waits()

    @classmethod
    def of(cls, accumulators: Iterable["Accumulator"]) -> "Accumulator":
        whole = cls()
        for accumulator in accumulators:
            whole.waits.packed += accumulator.waits.packed
            whole.waits.taken_back += accumulator.waits.taken_back
            for era, figures in accumulator.figures.items():
                add(whole.figures[era], figures)
        return whole

    def add(self, era: int, part: Part) -> None:
        add(self.figures[era], part.figures)
        self.waits.packed.append(repack(b"", part.waits))

    def line(self, key: str, prices: Prices) -> Line:
        whole = joined([Part(figures) for figures in self.figures.values()]).figures
        cost, billed, unpriced, repeated = defaultdict[str, float](float), new_figures(), 0, new_figures()
        for era, figures in self.figures.items():
            for name, amount in [item for item in figures.items() if item[1] and type(item[0]) is not str]:
                if isinstance(name, int):
                    repeated[name] += amount
                elif name[0] == "cost":
                    cost[name[1]] += amount / COIN
                elif name[0] == "costed":
                    billed[name[1]] += amount
                elif price := prices.rate(*name[1:], era):
                    billed[price[0]] += amount
                    cost[price[0]] += float(price[1]) * amount / HOUR
                else:
                    billed[""] += amount
                    unpriced += amount
        self.waits.repeated = repeated
        return Line(
            key=key,
            gpu_hours=None if (whole["unsized"] or whole["untimed"]) and not whole["held"] else whole["held"] / HOUR,
            suspended_gpu_hours=whole["suspended"] / HOUR,
            uncertain_gpu_hours=whole["uncertain"] / HOUR,
            unknown_size_hours=whole["unsized"] / HOUR,
            used_gpu_hours=whole["used"] / HOUR if whole["measured"] else None,
            idle_gpu_hours=whole["idle"] / HOUR if whole["measured"] else None,
            measured_gpu_hours=whole["measured"] / HOUR,
            unmeasured_gpu_hours=whole["unmeasured"] / HOUR,
            energy_kwh=whole["energy"] / KWH if whole["energy"] else None,
            unmetered_gpu_hours=max(0, whole["held"] - whole["metered"]) / HOUR,
            cost={currency: round(cost[currency], 9) for currency in sorted(cost)},
            billed={currency: time / HOUR for currency, time in billed.items()},
            unpriced_gpu_hours=unpriced / HOUR,
            jobs=sum(map(whole.__getitem__, OUTCOMES)),
            **{name: whole[name] for name in COUNTS},
            waits=self.waits,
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
    partition: str = ""
    qos: str = ""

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
        return {name: value for name in NAMES if (value := getattr(self, name))}


class NotReady(Exception):
    pass


@dataclass(frozen=True)
class Report:
    total: Line
    lines: dict[str, list[Line]]  # by grouping: days and months in order, the others with the most GPU-hours first
    as_of: datetime  # live runs are counted up to their provider's last good poll before this


def report(
    selection: Selection, *groupings: str, visibility: Visibility = EVERYONE, prices: Prices | None = None
) -> Report:
    with _caught_up():
        scope = _Scope(selection, visibility, prices)
        accumulators = {by: scope.accumulators(by) for by in sorted(groupings, key=lambda by: by == "month")}
        # The total comes from the grouping with the fewest rows.
        whole = Accumulator.of(min(accumulators.values() or [scope.accumulators("provider")], key=len).values())
    lines = {}
    for by, found in accumulators.items():
        lines[by] = [line for key, item in found.items() if not (line := item.line(key, scope.prices)).empty]
        lines[by].sort(key=lambda line: (0 if by in IN_TIME else -(line.gpu_hours or 0), line.key))
    return Report(whole.line("", scope.prices), lines, scope.now)


def spending(
    first: date, last: date, *, owners: Iterable[str] = (), projects: Iterable[str] = ()
) -> dict[tuple[int, str] | str, Line]:
    """The lines of these owners, by provider id and name, and of these projects, by casefolded name."""
    found: dict[Any, Accumulator] = defaultdict(Accumulator)
    folded = {name.casefold() for name in projects}
    with _caught_up():
        scope = _Scope(Selection(first, last), EVERYONE)
        if names := set(owners):
            scope.names = {"owner": names}
            scope.add_up(["provider_id", "owner"], lambda day, *key: found[key])
        if folded:
            scope.names = {"project": {name for name in seen_names("project") if name.casefold() in folded}}
            scope.add_up(["project"], lambda day, name: found[name.casefold()])
    return {key: accumulator.line("", scope.prices) for key, accumulator in found.items()}


def itemised(selection: Selection, visibility: Visibility = EVERYONE) -> Iterator[tuple[Run, str, Line]]:
    """Each run with its provider's name and its part of the period: once for each owner and project that it had."""
    with _caught_up():
        return _Scope(selection, visibility).runs()


def seen_names(kind: str) -> list[str]:
    return all_seen_names(kind)[kind]


def all_seen_names(*kinds: str) -> dict[str, list[str]]:
    """The owners, projects, models, partitions and QOS names in the ledger, as their providers spell them."""
    seen = sorted(set(SeenName.objects.filter(kind__in=kinds or NAMES).values_list("kind", "name")))
    return {kind: [name for its, name in seen if its == kind and name != NO_GPU] for kind in kinds or NAMES}


@contextmanager
def _caught_up() -> Iterator[None]:
    """A snapshot in which the totals are whole."""
    stop_at = time.monotonic() + CATCH_UP_SECONDS
    while True:
        with snapshot():
            if ledger.catch_up(-1):  # with no time, it only tells
                yield
                return
        if not ledger.catch_up(stop_at - time.monotonic()):
            break
    raise NotReady(f"Usage is being added up again, in days of {settings.TIME_ZONE}. Try again in a few minutes.")


class _Scope:
    def __init__(self, selection: Selection, visibility: Visibility, prices: Prices | None = None) -> None:
        self.visibility, self.prices = visibility, prices or Prices()
        self.catalog, self.now = catalog.current(), timezone.now()
        self.first, self.last = selection.first.toordinal(), selection.last.toordinal()
        self.horizons, self.live = live.Horizons(self.now), live.Sums()
        names = Provider.objects.values_list("pk", "name")
        self.providers = {pk: name for pk, name in names if selection.provider in ("", name)}
        self.only_provider = bool(selection.provider)
        self.names = {kind: self._spellings(kind, wanted) for kind, wanted in selection.names.items()}
        # Picking out an owner or a project would show what nameless load consists of.
        self.only_own = visibility.only_own or (visibility.own is not None and not _PERSONAL.isdisjoint(self.names))

    def _spellings(self, kind: str, wanted: str) -> set[str]:
        seen = seen_names(kind)
        if kind == "model":
            return {name for name in (*seen, NO_GPU) if self.catalog.may_match(wanted, name)}
        if kind == "owner" and wanted in seen:
            return {wanted}  # two people's names can differ only in case
        return {name for name in seen if name.casefold() == wanted.casefold()}

    @property
    def wanted(self) -> Q:
        wanted = Q(**{f"{kind}__in": names for kind, names in self.names.items()})
        wanted &= Q(provider__in=list(self.providers)) if self.only_provider else Q()
        return wanted & (Q(owner__in={name for _, name in self.visibility.own or ()}) if self.only_own else Q())

    def accumulators(self, by: str) -> dict[str, Accumulator]:
        guarded = self.only_own or (self.visibility.own is not None and by in _PERSONAL)
        found: dict[str, Accumulator] = defaultdict(Accumulator)
        titles: dict[str, Callable[[Any], str]] = {
            "day": lambda day: str(date.fromordinal(day)),
            "month": lambda day: str(date.fromordinal(day))[:7],
            "provider": self.providers.__getitem__,
            "model": lambda spelling: self.catalog.model(spelling).name,
        }
        spelt = {name.casefold(): name for name in seen_names(by)} if by in ("project", "partition", "qos") else {}
        title: Callable[[Any], str] = titles.get(by, lambda name: spelt.get(name.casefold(), name))

        def accumulator_of(day: int, *names: Any) -> Accumulator:
            if guarded and not self.visibility.shows(*names[-2:]):
                return Accumulator() if self.only_own else found[OTHERS]
            return found[title(day if by in IN_TIME else names[0])]

        keys = [] if by in IN_TIME else ["provider_id" if by == "provider" else by]
        self.add_up([*keys, *(["provider_id", "owner"] if guarded else [])], accumulator_of, by)
        return found

    def add_up(self, keys: list[str], accumulator_of: Callable[..., Accumulator], by: str = "") -> None:
        """`accumulator_of` takes a day and the values of `keys`."""
        if not (self.providers and all(self.names.values())) or (self.only_own and not self.visibility.own):
            return
        today = timezone.localdate(self.now).toordinal()
        eras = [self.first, *(day for day in self.prices.changes if self.first < day <= self.last), self.last + 1]
        plans = {
            self.prices.era(first): [Stretch(first, after)] if by == "day" else stretches(first, after, today)
            for first, after in pairwise(eras)
        }
        totals = Total.objects.filter(self.wanted, cut=cut_for([*keys, *self.names]))
        rows = totals.values_list("keys", "figures", "waits", "start" if by in IN_TIME else "monthly", *keys)
        queries: list[Query] = [
            rows.filter(monthly=int(it.monthly), start__gte=it.first, start__lt=it.after).query.sql_with_params()
            for plan in plans.values()
            for it in plan
        ]
        after = min(self.last, today + 1) + 1
        days = range(self.first, after) if by == "day" else map(next_month, range(self.first, after, 28))
        edges = [*sorted(day for day in {*eras, *days} if day < after), after]
        ask = len(edges) > 1 and not (by == "month" and self.live)  # any other grouping's sums tell months apart too
        queries += live.queries(self.wanted, keys, edges, self.horizons) if ask else []
        with closing(dialect().fetch_each(queries)) as results:
            for era, plan in plans.items():
                _add_totals(era, zip(plan, results, strict=False), accumulator_of)
            self.live = live.sums(results, edges, self.horizons.now) if ask else self.live
        for (day, values), part in self.live.items():
            accumulator_of(day, *values).add(self.prices.era(day), part)

    def runs(self) -> Iterator[tuple[Run, str, Line]]:
        runs = UsageRun.objects.filter(self.wanted, first_day__lte=self.last).values_list("pk", flat=True)
        ids = {*runs.filter(last_day__gte=self.first), *runs.filter(until=None)}
        if self.names:  # a run has only the names that it had last
            held = UsageInterval.objects.filter(self.wanted, day__lte=self.last).values_list("run", flat=True)
            ids.update(held.filter(until__gt=midnight(self.first, settings.TIME_ZONE)))
        for some in chunks(sorted(ids)):
            with snapshot():
                loaded = ledger.load(Q(pk__in=some))
            for _, run in sorted(loaded.items()):
                for (owner, project), accumulator in self.parts_of(run).items():
                    if run.provider in self.providers and self.visibility.shows(run.provider, owner):
                        until = run.until or max(run.seen, self.horizons.of(run)[0])
                        named = msgspec.structs.replace(run, owner=owner, project=project, until=until)
                        yield named, self.providers[run.provider], accumulator.line(run.label, self.prices)

    def parts_of(self, run: Run) -> dict[tuple[str, str], Accumulator]:
        found: dict[tuple[str, str], Accumulator] = defaultdict(Accumulator)
        for place, part in split(run, settings.TIME_ZONE, *self.horizons.of(run)).items():
            if self.first <= place.day <= self.last and all(getattr(place, k) in v for k, v in self.names.items()):
                found[place.owner, place.project].add(self.prices.era(place.day), part)
        return found


def _add_totals(era: int, found: Iterable[tuple[Stretch, Rows]], accumulator_of: Callable[..., Accumulator]) -> None:
    places: dict[Accumulator, int] = {}
    groups, signs, keys, amounts = list[int](), list[int](), list[bytes](), list[bytes]()
    for stretch, rows in (item for item in found if item[1]):
        its_keys, its_amounts, waits, *names = zip(*rows, strict=True)
        for accumulator, packed in zip(map(cache(accumulator_of), *names), waits, strict=True):
            groups.append(places.setdefault(accumulator, len(places)))
            (accumulator.waits.taken_back if stretch.take_back else accumulator.waits.packed).append(packed)
        signs += [-1 if stretch.take_back else 1] * len(rows)
        keys += its_keys
        amounts += its_amounts
    for accumulator, figures in zip(places, sums_of(groups, signs, keys, amounts) if places else (), strict=True):
        accumulator.figures[era] = figures
