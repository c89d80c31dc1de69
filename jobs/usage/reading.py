"""Reads a selection from the totals of ended runs and from the live ones, as far as a viewer may see it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import closing
from datetime import date
from functools import cache, cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet import catalog
from fleet.catalog import NO_GPU
from fleet.db import Query, Rows, chunks, dialect, snapshot
from fleet.models import Provider
from fleet.projects import Project, project_tree
from jobs.permissions import OTHERS, Visibility, named_in
from jobs.usage import ledger, live
from jobs.usage.figures import held_in, sums_of
from jobs.usage.lines import Accumulator, Line
from jobs.usage.models import Total, UsageInterval, UsageRun
from jobs.usage.people import Name, People, Person, everyone
from jobs.usage.periods import Stretch, midnight, next_month, stretches
from jobs.usage.prices import Prices
from jobs.usage.runs import Run
from jobs.usage.selections import AS_BILLED, IN_TIME, Selection, keys_within, seen_names
from jobs.usage.totals import cut_for, split

Owner = Person | str  # a text is the row of those with no owner, or of the others

_OF_PROJECTS = ("project", "tree", "cost_centre", AS_BILLED)
OWNER_COLUMNS = ["provider_id", "owner"]
_PERSONAL = frozenset(("owner", *_OF_PROJECTS))


def _among(column: str, pairs: Collection[Name]) -> Q:
    """Rows with one of these providers and its name. The first condition lets the database use its index."""
    return Q(**{f"{column}__among": {name for _, name in pairs}}) & named_in(column, pairs)


class _Share(NamedTuple):
    """Some of the totals."""

    rows: Q
    names: list[str]  # that those are picked by
    take_back: bool = False


class Reader:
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
        key_of, columns = self.key_of(by), {"owner": OWNER_COLUMNS, "provider": ["provider_id"], "day": [], "month": []}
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
            self.add_up(OWNER_COLUMNS, lambda *names: found[key_of(*names)], part=(shares, self.visible & theirs))
        return found

    def rank_owners(self) -> tuple[dict[Owner, float], dict[Owner, list[Name]], set[Owner]]:
        """The time that each held, their names, and those of them who may turn out to have nothing in the period."""
        held, certain = defaultdict[Name, float](float), set[Name]()
        if self.selects_any:
            today = timezone.localdate(self.now).toordinal()
            plan, queries = stretches(self.first, self.last + 1, today), list[Query]()
            joined_held = dialect().joined_hex.format("substr(figures, 1, 8)")
            for share, stretch in product(self.shares, plan):
                inner, values = (
                    self._totals(share, stretch, OWNER_COLUMNS)
                    .values(*OWNER_COLUMNS, "figures")
                    .query.sql_with_params()
                )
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
