"""The people whom one reader may see, and the list of them with their GPU-hours."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import date, timedelta
from functools import cached_property
from typing import Any, NamedTuple

from django.utils import timezone

from dashboard.accounts.models import User
from fleet.models import Provider
from fleet.permissions import Actor
from fleet.projects import Reach, project_tree
from jobs.permissions import visibility_of
from jobs.usage.lines import Line
from jobs.usage.models import Total, UsageRun
from jobs.usage.people import Name, Person, everyone
from jobs.usage.reports import hours_by_person, lines_by_person, report
from jobs.usage.selections import Selection
from jobs.usage.totals import cut_for

USUAL_DAYS = 30
SORTS = ("key", "gpu_hours", "use_pct", "idle_gpu_hours", "jobs", "failed")


class Entry(NamedTuple):
    person: Person
    gpu_hours: float


def period(first: date | None, last: date | None) -> Selection:
    """By default the last 30 days, since a month that has just begun says little about anyone."""
    if first or last:
        return Selection.of(first, last)
    today = timezone.localdate()
    return Selection(today - timedelta(days=USUAL_DAYS - 1), today)


class Directory:
    """Under privacy it holds the reader, and whoever is a member of a project that they lead or has worked in one."""

    def __init__(self, reader: Actor) -> None:
        self.reader, self.people = reader, everyone()
        self.providers = Provider.objects.defer("facts").in_bulk()
        self.visibility = visibility_of(reader)
        self.private = not reader.sees_everyone
        if self.private:
            self.visibility = replace(self.visibility, only_own=True)

    @cached_property
    def _led_names(self) -> set[Name]:
        return _names_in(self.visibility.led)

    def is_reader(self, person: Person) -> bool:
        return person.user_id is not None and person.user_id == self.reader.user_id

    def sees_all_of(self, person: Person) -> bool:
        return self.reader.sees_everyone or self.is_reader(person)

    def sees_account_of(self, person: Person) -> bool:
        """Whether they have one, its state and its address."""
        return self.reader.is_admin or self.is_reader(person)

    def names_of(self, person: Person) -> list[Name]:
        """Under privacy, the reader's own are only those that are linked."""
        if not self.private:
            return person.counted
        return person.names if self.is_reader(person) else [name for name in person.counted if name in self._led_names]

    def key_of(self, person: Person) -> str:
        return person.key_for(private=self.private)

    def label_of(self, person: Person) -> str:
        """Under privacy, a key would tell of a namesake."""
        return person.name if self.private else person.key

    def labelled_names(self, person: Person) -> list[tuple[str, str]]:
        """Each with its provider's name."""
        return [(self.providers[pk].name, name) for pk, name in self.names_of(person) if pk in self.providers]

    def get(self, key: str) -> Person | None:
        """None for someone who is hidden, as for someone who does not exist."""
        person = self.people.find(key, private=self.private)
        return person if person and (self.sees_all_of(person) or self.names_of(person)) else None

    def all(self) -> Iterable[Person]:
        if self.reader.sees_everyone:
            return self.people.by_key.values()
        found = {self.people.by_user.get(self.reader.user_id or 0), *map(self.people.by_name.get, self._led_names)}
        return [person for person in found if person]

    def matching(self, q: str) -> list[Person]:
        """Those with every word in their account's name, their full name or a name at a provider."""
        people = list(self.all())
        for word in q.casefold().split():
            people = list(filter(self._matcher(word), people))
        return people

    def ranking(self, days: Selection, *, q: str = "", unlinked: bool = False, sort: str = "-gpu_hours") -> list[Entry]:
        """Those with no such figure come last either way. Only admins may ask for the `unlinked`."""
        people = [person for person in self.matching(q) if not (unlinked and person.user_id)]
        people.sort(key=lambda person: (person.name.casefold(), person.address), reverse=sort == "-key")
        hours = {person.address: amount for person, amount in hours_by_person(days, self.visibility).items()}
        entries = [Entry(person, hours.get(person.address, 0)) for person in people]
        if (figure := sort.removeprefix("-")) == "key":
            return entries
        values: dict[str, Any] = hours
        if figure != "gpu_hours":
            usage = report(days, "owner", visibility=self.visibility)
            lines = (line for line in usage.lines["owner"] if line.key in usage.people)
            values = {usage.people[line.key].address: getattr(line, figure) for line in lines}
        if figure in ("gpu_hours", "jobs", "failed"):  # someone who ran nothing has none of these
            values = {person.address: 0 for person in people} | values
        known = [entry for entry in entries if values.get(entry.person.address) is not None]
        known.sort(key=lambda entry: values[entry.person.address], reverse=figure != sort)
        return known + [entry for entry in entries if values.get(entry.person.address) is None]

    def lines(self, days: Selection, entries: list[Entry]) -> list[tuple[Person, Line | None]]:
        """For one page of them. A line is None if nothing of theirs ran or waited in the period."""
        found = lines_by_person(days, [entry.person for entry in entries], self.visibility)
        by_address = {person.address: line for person, line in found.items()}
        return [(entry.person, by_address.get(entry.person.address)) for entry in entries]

    def _matcher(self, word: str) -> Callable[[Person], bool]:
        def matches(person: Person) -> bool:
            texts = [self.label_of(person), self._full_names.get(person.user_id, "")]
            texts += [name for _, name in self.names_of(person)]
            return any(word in text.casefold() for text in texts)

        return matches

    @cached_property
    def _full_names(self) -> dict[int | None, str]:
        named = User.objects.exclude(first_name="", last_name="").values_list("pk", "first_name", "last_name")
        return {pk: f"{first} {last}" for pk, first, last in named}


def _names_in(reach: Reach) -> set[Name]:
    if not reach:
        return set()
    found: set[Name] = set()
    for source in (source for project in project_tree().projects for source in project.sources):
        if (source.provider_id, source.name) in reach:
            found.update((source.provider_id, name) for name in (*source.members, *source.coordinators))
    projects = {name for _, name in reach}
    ended = Total.objects.filter(project__among=projects, cut=cut_for(["owner", "project"]), monthly=1)
    for rows in (ended, UsageRun.objects.filter(project__among=projects, until=None)):
        worked = rows.values_list("provider", "project", "owner").distinct()
        found.update((pk, owner) for pk, project, owner in worked if (pk, project) in reach)
    return found
