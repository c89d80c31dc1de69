"""Usage over a period: the totals of the ledger's ended runs, and its live ones."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cache, cached_property
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple, get_args

import msgspec
from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet import catalog
from fleet.catalog import NO_GPU
from fleet.db import Query, Rows, chunks, dialect, snapshot
from fleet.models import Provider
from fleet.projects import Project, project_tree
from jobs.permissions import EVERYONE, OTHERS, Visibility, named_in
from jobs.usage import ledger, live
from jobs.usage.figures import COIN, COUNTS, HOUR, KWH, OUTCOMES, Figures, add, held_in, new_figures, sums_of
from jobs.usage.models import SeenName, Total, UsageInterval, UsageRun
from jobs.usage.people import Name, People, Person, everyone, keys_among
from jobs.usage.periods import EARLIEST, LATEST, Stretch, midnight, month_of, next_month, stretches
from jobs.usage.prices import Prices
from jobs.usage.runs import Run
from jobs.usage.totals import NAMES, Part, cut_for, joined, split
from jobs.usage.waits import Waits, repack

Grouping = Literal["owner", "project", "tree", "cost_centre", "provider", "model", "partition", "qos", "day", "month"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)
AS_BILLED = "name"  # groups by the providers' names for projects, whatever has been joined
FILTERS = ("provider", *NAMES, "person", "cost_centre")
IN_TIME = ("day", "month")
CATCH_UP_SECONDS = 3  # that a report may spend on what an upgrade or a change of time zone has left

Owner = Person | str  # a text is the row of those with no owner, or of the others

_OF_PROJECTS = ("project", "tree", "cost_centre", AS_BILLED)
_OWNER = ["provider_id", "owner"]
_PERSONAL = frozenset(("owner", *_OF_PROJECTS))
_caught_up = ContextVar("caught_up", default=False)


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
    owner: str = ""  # a user name at any provider, or a person
    project: str = ""  # with the names that are joined to it, and all below it
    model: str = ""
    partition: str = ""
    qos: str = ""
    person: str = ""  # see `People.find`
    cost_centre: str = ""
    alone: bool = False  # leaves out what is below the project
    project_keys: frozenset[str] | None = None  # the providers' names, casefolded, whatever the tree says of them

    def __post_init__(self) -> None:
        if not all(EARLIEST <= day <= LATEST for day in (self.first, self.last)):
            raise BadPeriod(f"A period lies between {EARLIEST} and {LATEST}.")
        if self.first > self.last:
            raise BadPeriod(f"The period ends before it begins: from {self.first} to {self.last}.")

    @classmethod
    def of(cls, first: date | None, last: date | None, **names: Any) -> "Selection":
        """By default up to today, and from the first of the last day's month."""
        last = last or max(timezone.localdate(), first or EARLIEST)
        return cls(first or last.replace(day=1), last, **names)

    @property
    def names(self) -> dict[str, str]:
        return {name: value for name in NAMES if (value := getattr(self, name))}


class NotReady(Exception):
    pass


@dataclass(frozen=True)
class Branch:
    """Where a rolled-up line hangs. Only the lines with no parent add up to the total."""

    parent: str | None
    depth: int
    own_gpu_hours: float | None  # without those below it


@dataclass(frozen=True)
class Report:
    total: Line
    # By grouping. Days and months are in order, the others have the most GPU-hours first, and a tree each parent first.
    lines: dict[str, list[Line]]
    as_of: datetime  # live runs are counted up to their provider's last good poll before this
    people: dict[str, Person] = field(default_factory=dict)  # by the key of their line
    branches: dict[str, Branch] = field(default_factory=dict)  # by the key of each line of the tree


def report(
    selection: Selection, *groupings: str, visibility: Visibility = EVERYONE, prices: Prices | None = None
) -> Report:
    flat = dict.fromkeys("project" if by == "tree" else by for by in groupings)
    with caught_up():
        scope = _Scope(selection, visibility, prices)
        accumulators = {by: scope.accumulators(by) for by in sorted(flat, key=lambda by: by == "month")}
        # The total comes from the grouping with the fewest rows.
        whole = Accumulator.of(min(accumulators.values() or [scope.accumulators("provider")], key=len).values())
        found = Report(whole.line("", scope.prices), {}, scope.now)
        if "owner" in accumulators:
            keys = _keys_of(accumulators["owner"], visibility)
            accumulators["owner"] = {keys[owner]: item for owner, item in accumulators["owner"].items()}
            found.people.update({key: owner for owner, key in keys.items() if isinstance(owner, Person)})
        for by, some in accumulators.items():
            found.lines[by] = _ranked(some, scope.prices)
            if by in IN_TIME:
                found.lines[by].sort(key=lambda line: line.key)
        if "tree" in groupings:
            _roll_up(found, accumulators["project"], scope)
    return Report(found.total, {by: found.lines[by] for by in groupings}, found.as_of, found.people, found.branches)


def owner_report(selection: Selection, step: str, rows: slice, visibility: Visibility) -> tuple[Report, int, float]:
    """As `report` by owner and by `step`, with only those rows of owners. Also gives their number and the most hours.

    Thousands of whole lines take too long, so owners are first ranked by their GPU-hours alone.
    """
    with caught_up():
        scope = _Scope(selection, visibility)
        if scope.hides_others:  # and so has few rows
            found = report(selection, "owner", step, visibility=visibility)
            lines = found.lines["owner"]
            found.lines["owner"] = lines[rows]
            return found, len(lines), max((line.gpu_hours or 0 for line in lines), default=0)
        held, names, doubtful = scope.rank_owners()
        keys = _keys_of(held, visibility)
        without_hours = {owner for owner in held if not held[owner]}
        if rows.stop > len(held) - len(without_hours):  # among them, those whose hours are not known come last
            doubtful = without_hours
        known = scope.owner_accumulators([name for owner in doubtful for name in names[owner]])
        unsure = {owner: known[owner].line("", scope.prices) for owner in doubtful}
        gone = {owner for owner, line in unsure.items() if line.empty}
        not_known = {owner for owner, line in unsure.items() if line.gpu_hours is None}
        ranked = sorted(held.keys() - gone, key=lambda owner: (owner in not_known, -held[owner], keys[owner]))
        keys = _keys_of(ranked, visibility) if gone else keys
        known = scope.owner_accumulators([name for owner in ranked[rows] for name in names[owner]])
        in_time = scope.accumulators(step)
    lines = [known[owner].line(keys[owner], scope.prices) for owner in ranked[rows]]
    steps = sorted(_ranked(in_time, scope.prices), key=lambda line: line.key)
    people = {keys[owner]: owner for owner in ranked[rows] if isinstance(owner, Person)}
    total = Accumulator.of(in_time.values()).line("", scope.prices)
    return (
        Report(total, {"owner": lines, step: steps}, scope.now, people),
        len(ranked),
        max(held.values(), default=0) / HOUR,
    )


def hours_by_person(selection: Selection, visibility: Visibility) -> dict[Person, float]:
    """Only their GPU-hours, which is quick enough to rank thousands by. Under privacy it needs `only_own`."""
    with caught_up():
        held = _Scope(selection, visibility).rank_owners()[0]
    return {owner: time / HOUR for owner, time in held.items() if isinstance(owner, Person)}


def lines_by_person(selection: Selection, people: Collection[Person], visibility: Visibility) -> dict[Person, Line]:
    """For those of them who have anything in the period. Under privacy it needs `only_own`."""
    with caught_up():
        scope = _Scope(selection, visibility)
        found = scope.owner_accumulators([name for person in people for name in person.counted])
    lines = {owner: item.line(owner.key, scope.prices) for owner, item in found.items() if isinstance(owner, Person)}
    return {person: line for person, line in lines.items() if not line.empty}


def _keys_of(owners: Collection[Owner], visibility: Visibility) -> dict[Owner, str]:
    seen = keys_among([owner for owner in owners if isinstance(owner, Person)]) if visibility.private else {}
    return {owner: owner if isinstance(owner, str) else seen.get(owner, owner.key) for owner in owners}


def _ranked(accumulators: dict[str, Accumulator], prices: Prices) -> list[Line]:
    lines = [line for key, item in accumulators.items() if not (line := item.line(key, prices)).empty]
    return sorted(lines, key=_largest_first)


def _largest_first(line: Line) -> tuple[float, str]:
    return -(line.gpu_hours or 0), line.key


def _roll_up(found: Report, own: dict[str, Accumulator], scope: "_Scope") -> None:
    lines = {line.key: line for line in found.lines["project"]}
    parts: dict[str, list[str]] = defaultdict(list)
    for key in lines:
        parent = None
        for depth, name in enumerate([*reversed(scope.above(key, lines)), key]):
            parts[name].append(key)
            found.branches[name], parent = Branch(parent, depth, lines[name].gpu_hours if name in lines else 0.0), name
    rolled = [
        lines[key] if keys == [key] else Accumulator.of(own[it] for it in keys).line(key, scope.prices)
        for key, keys in parts.items()
    ]
    found.lines["tree"] = depth_first(sorted(rolled, key=_largest_first), found.branches)


def depth_first(lines: list[Line], branches: dict[str, Branch]) -> list[Line]:
    """Each before its children. Those with one parent keep their order."""
    children = defaultdict(list)
    for line in reversed(lines):
        children[branches[line.key].parent].append(line)
    ordered, waiting = [], children[None]
    while waiting:
        ordered.append(line := waiting.pop())
        waiting += children[line.key]
    return ordered


def spending(
    first: date, last: date, *, owners: Iterable[str] = (), projects: Iterable[str] = (), jobs: bool = True
) -> dict[Name | str, Line]:
    """The lines of these owners, by provider id and name, and of the providers' projects, by casefolded name.

    Without `jobs`, only their hours and costs are whole.
    """
    found: dict[Any, Accumulator] = defaultdict(Accumulator)
    with caught_up():
        scope = _Scope(Selection(first, last), EVERYONE)
        scope.counts_jobs = jobs
        if names := set(owners):
            scope.names = {"owner": names}
            scope.add_up(_OWNER, lambda day, *key: found[key])
        if folded := {name.casefold() for name in projects}:
            scope.names = {"project": {name for name in scope.seen("project") if name.casefold() in folded}}
            scope.add_up(["project"], lambda day, name: found[name.casefold()])
    return {key: accumulator.line("", scope.prices) for key, accumulator in found.items()}


def billed_by_month(selection: Selection, visibility: Visibility) -> list[tuple[date, Line]]:
    """The lines of `AS_BILLED`, for each month apart. Only their hours and costs are whole."""
    found: dict[tuple[int, str], Accumulator] = defaultdict(Accumulator)
    with caught_up():
        scope = _Scope(selection, visibility)
        scope.counts_jobs, key_of = False, scope.key_of(AS_BILLED)
        scope.add_up(["project"], lambda day, name: found[month_of(day), key_of(day, name)], "month")
    return [(date.fromordinal(month), item.line(name, scope.prices)) for (month, name), item in found.items()]


def itemised(selection: Selection, visibility: Visibility = EVERYONE) -> Iterator[tuple[Run, str, Line]]:
    """Each run with its provider's name and its part of the period: once for each owner and project that it had."""
    with caught_up():
        return _Scope(selection, visibility).runs()


def keys_within(project: Project) -> set[str]:
    """The casefolded names of all that rolls up into it."""
    return {key for item in project.subtree() for key in item.keys}


def seen_names(kind: str) -> list[str]:
    return all_seen_names(kind)[kind]


def all_seen_names(*kinds: str) -> dict[str, list[str]]:
    """The owners, projects, models, partitions and QOS names in the ledger, as their providers spell them."""
    seen = sorted(set(SeenName.objects.filter(kind__in=kinds or NAMES).values_list("kind", "name")))
    return {kind: [name for its, name in seen if its == kind and name != NO_GPU] for kind in kinds or NAMES}


@contextmanager
def caught_up() -> Iterator[None]:
    """A snapshot in which the totals are whole. One inside another is a part of it."""
    if _caught_up.get():
        yield
        return
    stop_at = time.monotonic() + CATCH_UP_SECONDS
    while True:
        with snapshot():
            if ledger.catch_up(-1):  # with no time, it only tells
                token = _caught_up.set(True)
                try:
                    yield
                finally:
                    _caught_up.reset(token)
                return
        if not ledger.catch_up(stop_at - time.monotonic()):
            break
    raise NotReady(f"Usage is being added up again, in days of {settings.TIME_ZONE}. Try again in a few minutes.")


def _among(column: str, pairs: Collection[Name]) -> Q:
    """Rows with one of these providers and its name. The first condition lets the database use its index."""
    return Q(**{f"{column}__among": {name for _, name in pairs}}) & named_in(column, pairs)


class _Share(NamedTuple):
    """Some of the totals."""

    rows: Q
    names: list[str]  # that those are picked by
    take_back: bool = False


class _Scope:
    counts_jobs = True  # live ones, with their waits. That is half the work, and no bill needs it

    def __init__(self, selection: Selection, visibility: Visibility, prices: Prices | None = None) -> None:
        self.selection, self.visibility, self.prices = selection, visibility, prices or Prices()
        self.catalog, self.now, self.seen = catalog.current(), timezone.now(), cache(seen_names)
        self.first, self.last = selection.first.toordinal(), selection.last.toordinal()
        self.horizons, self.live = live.Horizons(self.now), live.Sums()
        names = Provider.objects.values_list("pk", "name")
        self.providers = {pk: name for pk, name in names if selection.provider in ("", name)}
        self.tree, self.owners = project_tree(), self._owners()
        self.names = {
            kind: self._spellings(kind, name) for kind, name in selection.names.items() if kind not in _PERSONAL
        }
        if self.owners is not None:
            self.names["owner"] = {name for _, name in self.owners}
        if (keys := self._project_keys()) is not None:
            self.names["project"] = {name for name in ("", *self.seen("project")) if name.casefold() in keys}
        # Picking out an owner or a project would show what nameless load consists of. So would a lead's own share.
        personal = bool(visibility.leads or visibility.led) or not _PERSONAL.isdisjoint(self.names)
        self.only_own = visibility.only_own or (visibility.private and personal)
        self.hides_others = visibility.private and not self.only_own  # they count, with no names

    @cached_property
    def people(self) -> People:
        """One directory throughout, since its people are told apart by identity."""
        return everyone()

    def _spellings(self, kind: str, wanted: str) -> set[str]:
        seen = self.seen(kind)
        if kind == "model":
            return {name for name in (*seen, NO_GPU) if self.catalog.may_match(wanted, name)}
        if kind == "owner" and wanted in seen:
            return {wanted}  # two people's names can differ only in case
        return {name for name in seen if name.casefold() == wanted.casefold()}

    def _owners(self) -> set[Name] | None:
        def of_person(key: str) -> set[Name]:
            person = self.people.find(key, private=self.visibility.private)
            return {name for name in (person.counted if person else ()) if name[0] in self.providers}

        chosen = [of_person(self.selection.person)] if self.selection.person else []
        if wanted := self.selection.owner:
            alike = {(pk, name) for name in self._spellings("owner", wanted) for pk in self.providers}
            chosen.append(alike | of_person(wanted))
        return set.intersection(*chosen) if chosen else None

    def _project_keys(self) -> set[str] | None:
        selection, chosen = self.selection, list[set[str]]()
        if selection.project_keys is not None:
            chosen.append(set(selection.project_keys))
        if project := self.tree.get(selection.project):
            chosen.append(set(project.keys) if selection.alone else keys_within(project))
        elif selection.project:
            chosen.append({selection.project.casefold()})
        if centre := selection.cost_centre.casefold():
            chosen.append({key for it in self.tree.projects if it.cost_centre.casefold() == centre for key in it.keys})
        return set.intersection(*chosen) if chosen else None

    @property
    def wanted(self) -> Q:
        wanted = Q(**{f"{kind}__among": names for kind, names in self.names.items()})
        wanted &= Q(provider__in=list(self.providers)) if self.selection.provider else Q()
        return wanted & (_among("owner", self.owners) if self.owners else Q())

    @cached_property
    def shares(self) -> list[_Share]:
        """What the viewer may count, in parts that do not overlap."""
        own, led = self.visibility.own, self.visibility.led
        if not self.only_own:
            return [_Share(Q(), [])]
        if not led:
            return [_Share(_among("owner", own), ["owner"])] if own else []
        theirs = _Share(_among("project", led), ["project"])
        return [theirs, _Share(_among("owner", own) & ~theirs.rows, ["owner", "project"])] if own else [theirs]

    @property
    def visible(self) -> Q:
        """Not cached, since `spending` changes the names."""
        return self.wanted & (Q(*(share.rows for share in self.shares), _connector=Q.OR) if self.only_own else Q())

    @cached_property
    def _spelt(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.seen("project")}

    def _title(self, project: Project) -> str:
        return self._spelt.get(project.key, project.name)

    def above(self, name: str, used: Collection[str]) -> list[str]:
        """The projects that one rolls up into, up to the selected one. Under privacy, only the viewer's."""
        top, found = self.tree.get(self.selection.project), []
        project = None if name == OTHERS and self.visibility.private else self.tree.get(name)
        while project and project is not top and (project := project.parent):
            if not self.visibility.private or self._title(project) in used or project.key in self.visibility.leads:
                found.append(self._title(project))
        return found

    def key_of(self, by: str) -> Callable[..., Any]:
        """From a day and the names that the grouping goes by."""
        if by in IN_TIME:
            return lambda day, *_: str(date.fromordinal(day))[: 10 if by == "day" else 7]
        if by == "owner":
            people = self.people.by_name
            return lambda day, *names: people.get(names[:2], names[1])
        if by == "provider":
            return lambda day, pk, *_: self.providers[pk]
        if by == "model":
            return lambda day, spelling, *_: self.catalog.model(spelling).name
        if by == "project":
            return lambda day, name, *_: self._title(project) if (project := self.tree.get(name)) else name
        if by == "cost_centre":
            centres = {project.cost_centre.casefold(): project.cost_centre for project in self.tree.projects}
            return lambda day, name, *_: centres[it.cost_centre.casefold()] if (it := self.tree.get(name)) else ""
        spelt = self._spelt if by == AS_BILLED else {name.casefold(): name for name in self.seen(by)}
        return lambda day, name, *_: spelt.get(name.casefold(), name)

    def accumulators(self, by: str) -> dict[Any, Accumulator]:
        """By the key of a line, except that owners are by `Owner`."""
        found: dict[Hashable, Accumulator] = defaultdict(Accumulator)
        key_of, columns = self.key_of(by), {"owner": _OWNER, "provider": ["provider_id"], "day": [], "month": []}
        keys = ["project"] if by in _OF_PROJECTS else columns.get(by, [by])
        if not (self.hides_others and by in _PERSONAL):
            self.add_up(keys, lambda *names: found[key_of(*names)], by)
            return found
        # The others are all less their own, which takes far fewer totals than going through everyone's.
        if not self.visibility.own:
            self.add_up([], lambda day: found[OTHERS])
            return found
        own = _among("owner", self.visibility.own)
        self.add_up(keys, lambda *names: found[key_of(*names)], part=([_Share(own, ["owner"])], own))
        others = [_Share(Q(), []), _Share(own, ["owner"], take_back=True)]
        self.add_up([], lambda day: found[OTHERS], part=(others, ~own))
        return found

    def owner_accumulators(self, names: list[Name]) -> dict[Owner, Accumulator]:
        found: dict[Owner, Accumulator] = defaultdict(Accumulator)
        if names:
            key_of, theirs = self.key_of("owner"), _among("owner", names)
            shares = [_Share(share.rows & theirs, share.names) for share in self.shares]
            self.add_up(_OWNER, lambda *names: found[key_of(*names)], part=(shares, self.visible & theirs))
        return found

    def rank_owners(self) -> tuple[dict[Owner, float], dict[Owner, list[Name]], set[Owner]]:
        """The time that each held, their names, and those of them who may turn out to have nothing in the period."""
        held, certain = defaultdict[Name, float](float), set[Name]()
        if self.selects_any:
            today = timezone.localdate(self.now).toordinal()
            plan, queries = stretches(self.first, self.last + 1, today), list[Query]()
            joined_held = dialect().joined_hex.format("substr(figures, 1, 8)")
            for share, stretch in product(self.shares, plan):
                inner, values = self._totals(share, stretch, _OWNER).values(*_OWNER, "figures").query.sql_with_params()
                queries.append(
                    (f"SELECT provider_id, owner, {joined_held} FROM ({inner}) AS its GROUP BY 1, 2", values)
                )
            queries += live.owners(self.visible, self.first, min(self.last, today + 1) + 1, self.horizons)
            with closing(dialect().fetch_each(queries)) as results:
                taken_back = set[Any]()
                for stretch, rows in zip(plan * len(self.shares), results, strict=False):
                    for pk, name, text in rows:
                        held[pk, name] += -held_in(text) if stretch.take_back else held_in(text)
                    taken_back.update(row[:2] for row in rows if stretch.take_back)
                certain = held.keys() - taken_back
                for pk, name, amount in next(results):
                    held[pk, name] += amount
                for pk, name, jobs in next(results):
                    held.setdefault((pk, name), 0)
                    certain.add((pk, name)) if jobs else None
        people, names, sums = (
            self.people.by_name,
            defaultdict[Owner, list[Name]](list),
            defaultdict[Owner, float](float),
        )
        for name, amount in held.items():
            names[owner := people.get(name, name[1])].append(name)
            sums[owner] += round(amount)
        return sums, names, {owner for owner in sums if not sums[owner] and certain.isdisjoint(names[owner])}

    @property
    def selects_any(self) -> bool:
        return bool(self.providers and all(self.names.values()) and self.shares)

    def _totals(self, share: _Share, days: Stretch, keys: list[str]) -> QuerySet[Total]:
        cut, when = cut_for([*keys, *self.names, *share.names]), {"start__gte": days.first, "start__lt": days.after}
        return Total.objects.filter(self.wanted, share.rows, cut=cut, monthly=int(days.monthly), **when)

    def add_up(
        self,
        keys: list[str],
        accumulator_of: Callable[..., Accumulator],
        by: str = "",
        part: tuple[list[_Share], Q] | None = None,
    ) -> None:
        """`accumulator_of` takes a day and the values of `keys`. A `part` has its totals and its live runs."""
        if not self.selects_any:
            return
        shares, of_live = (part[0], self.wanted & part[1]) if part else (self.shares, self.visible)
        today = timezone.localdate(self.now).toordinal()
        eras = [self.first, *(day for day in self.prices.changes if self.first < day <= self.last), self.last + 1]
        plans = {
            self.prices.era(first): [Stretch(first, after)] if by == "day" else stretches(first, after, today)
            for first, after in pairwise(eras)
        }
        columns = ("keys", "figures", "waits", "start" if by in IN_TIME else "monthly", *keys)
        queries: list[Query] = [
            self._totals(share, stretch, keys).values_list(*columns).query.sql_with_params()
            for plan in plans.values()
            for share, stretch in product(shares, plan)
        ]
        after = min(self.last, today + 1) + 1
        days = range(self.first, after) if by == "day" else map(next_month, range(self.first, after, 28))
        edges = [*sorted(day for day in {*eras, *days} if day < after), after]
        ask = len(edges) > 1 and not (by == "month" and self.live)  # any other grouping's sums tell months apart too
        queries += live.queries(of_live, keys, edges, self.horizons, jobs=self.counts_jobs) if ask else []
        with closing(dialect().fetch_each(queries)) as results:
            for era, plan in plans.items():
                signs = [share.take_back != stretch.take_back for share, stretch in product(shares, plan)]
                _add_totals(era, zip(signs, results, strict=False), accumulator_of)
            running = live.sums(results, edges, self.horizons.now) if ask else self.live
        self.live = self.live if part else running
        for (day, values), its in running.items():
            accumulator_of(day, *values).add(self.prices.era(day), its)

    def runs(self) -> Iterator[tuple[Run, str, Line]]:
        if not self.shares:
            return
        runs = UsageRun.objects.filter(self.visible, first_day__lte=self.last).values_list("pk", flat=True)
        ids = {*runs.filter(last_day__gte=self.first), *runs.filter(until=None)}
        if self.names or self.only_own:  # a run has only the names that it had last
            held = UsageInterval.objects.filter(self.visible, day__lte=self.last).values_list("run", flat=True)
            ids.update(held.filter(until__gt=midnight(self.first, settings.TIME_ZONE)))
        for some in chunks(sorted(ids)):
            with snapshot():
                loaded = ledger.load(Q(pk__in=some))
            for _, run in sorted(loaded.items()):
                for (owner, project), accumulator in self.parts_of(run).items():
                    chosen = run.provider in self.providers and (
                        self.owners is None or (run.provider, owner) in self.owners
                    )
                    if chosen and self.visibility.shows(run.provider, owner, project):
                        until = run.until or max(run.seen, self.horizons.of(run)[0])
                        named = msgspec.structs.replace(run, owner=owner, project=project, until=until)
                        yield named, self.providers[run.provider], accumulator.line(run.label, self.prices)

    def parts_of(self, run: Run) -> dict[tuple[str, str], Accumulator]:
        found: dict[tuple[str, str], Accumulator] = defaultdict(Accumulator)
        for place, part in split(run, settings.TIME_ZONE, *self.horizons.of(run)).items():
            if self.first <= place.day <= self.last and all(getattr(place, k) in v for k, v in self.names.items()):
                found[place.owner, place.project].add(self.prices.era(place.day), part)
        return found


def _add_totals(era: int, found: Iterable[tuple[bool, Rows]], accumulator_of: Callable[..., Accumulator]) -> None:
    """Each lot of rows comes with whether it is taken back."""
    places: dict[Accumulator, int] = {}
    groups, signs, keys, amounts = list[int](), list[int](), list[bytes](), list[bytes]()
    for take_back, rows in (item for item in found if item[1]):
        its_keys, its_amounts, waits, *names = zip(*rows, strict=True)
        for accumulator, packed in zip(map(cache(accumulator_of), *names), waits, strict=True):
            groups.append(places.setdefault(accumulator, len(places)))
            (accumulator.waits.taken_back if take_back else accumulator.waits.packed).append(packed)
        signs += [-1 if take_back else 1] * len(rows)
        keys += its_keys
        amounts += its_amounts
    for accumulator, figures in zip(places, sums_of(groups, signs, keys, amounts) if places else (), strict=True):
        accumulator.figures[era] = figures
