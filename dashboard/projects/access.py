"""What one reader may know of projects, and of who is in them.

Under privacy a project exists only for those who are in it, have run in it or lead it, or one below it. Its people
have names only where the reader leads.
"""

from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

from django.db.models import QuerySet
from django.utils import timezone

from dashboard.accounts.models import User
from fleet.cache import shared
from fleet.models import Provider
from fleet.permissions import Actor, Leadership
from fleet.projects import TOPIC, Project, Reach, Source, project_tree
from jobs.permissions import Visibility, named_in, visibility_of
from jobs.usage.models import Total, UsageRun
from jobs.usage.people import People, Person, everyone, keys_among
from jobs.usage.totals import cut_for


class Lead(NamedTuple):
    person: Person
    reasons: list[str]
    direct: bool  # of this very project, and not only of one above it


class Access:
    def __init__(self, reader: Actor) -> None:
        self.reader, self.private, self.tree = reader, not reader.sees_everyone, project_tree()

    @cached_property
    def visibility(self) -> Visibility:
        return visibility_of(self.reader)

    @cached_property
    def provider_names(self) -> dict[int, str]:
        return dict(Provider.objects.values_list("pk", "name"))

    @cached_property
    def _own_names(self) -> frozenset[tuple[int, str]]:
        return (self.visibility if self.private else visibility_of(self.reader, mine=True)).own or frozenset()

    @cached_property
    def _own_sources(self) -> Reach:
        """Those that list them as a member, and those that they have run in."""
        names = defaultdict(set)
        for provider_id, name in self._own_names:
            names[provider_id].add(name)
        sources = (source for project in self.tree.projects for source in project.sources)
        listed = {(it.provider_id, it.name) for it in sources if not names[it.provider_id].isdisjoint(it.members)}
        theirs = named_in("owner", self._own_names)
        found = (rows.filter(theirs, owner__among={name for _, name in self._own_names}) for rows in _ledger())
        return frozenset(listed).union(*(rows.values_list("provider", "project").distinct() for rows in found))

    @cached_property
    def own_projects(self) -> list[Project]:
        """By name."""
        found = {self.tree.get(name) for _, name in self._own_sources}
        return [project for project in self.tree.projects if project in found]

    @cached_property
    def _known(self) -> set[Project]:
        led = (it for top in self.reader.led_projects for it in top.subtree() if self.reader.leadership(it))
        return {above for project in (*led, *self.own_projects) for above in project.line()}

    def sees(self, project: Project) -> bool:
        return not self.private or bool(self.reader.leadership(project)) or project in self._known

    def get(self, name: str) -> Project | None:
        """None for a hidden project, as for one that does not exist."""
        project = self.tree.get(name)
        if project is None or not self.sees(project):
            return None
        return project if name.casefold() in map(str.casefold, self.names_of(project)) else None

    def all(self) -> list[Project]:
        return [project for project in self.tree.projects if not self.private or project in self._known]

    def sees_whole(self, project: Project) -> bool:
        return not self.private or self.reader.leadership(project) is Leadership.WHOLE

    def sees_inside(self, source: Source) -> bool:
        return not self.private or (source.provider_id, source.name) in self.reader.reach

    def extent(self, project: Project) -> str:
        """Whose work their figures for it hold: "all", the "part" that they lead with their own, or their "own"."""
        if self.sees_whole(project):
            return "all"
        return "own" if project.reach.isdisjoint(self.reader.reach) else "part"

    def sources_of(self, project: Project) -> list[Source]:
        if self.sees_whole(project):
            return project.sources
        return [source for source in project.sources if self.sees_inside(source) or self._is_around(source)]

    def _is_around(self, source: Source) -> bool:
        """Whether they work or lead in it, or below it at its provider."""
        return (source.provider_id, source.name) in self._around

    @cached_property
    def _around(self) -> Reach:
        theirs = self._own_sources | self.reader.reach
        sources = (it for project in self._known for it in project.sources if (it.provider_id, it.name) in theirs)
        return frozenset((it.provider_id, it.name) for source in sources for it in self.tree.source_line(source))

    def names_of(self, project: Project) -> list[str]:
        """Its own, and then the joined ones that they may know."""
        names = {source.name.casefold(): source.name for source in self.sources_of(project)}
        joined = (project.keys if self.sees_whole(project) else names.keys()) - {project.key}
        return [project.name, *(names.get(key, key) for key in sorted(joined))]

    def rival_parents(self, project: Project) -> list[tuple[str, list[str]]]:
        """If its providers give it several parents: each of those, with the providers that do."""
        given = self.tree.parents_given(project)
        if len(given) < 2 or self.private:
            return []
        return [
            (parent.name, [self.provider_names.get(source.provider_id, "") for source in sources])
            for parent, sources in given.items()
        ]

    def may_name(self, source: Source, name: str) -> bool:
        return self.sees_inside(source) or (source.provider_id, name) in self._own_names

    def members(self, project: Project) -> set[Person]:
        """With those of the projects below it."""
        return {person for below in project.subtree() for person in self._members.get(below, ())}

    @cached_property
    def _members(self) -> dict[Project, set[Person]]:
        if not self.private:
            return _all_members(self._people)
        return _members_of(self._known, self._people, self)

    def leads(self, project: Project) -> list[Lead]:
        """Its own first. A coordinator needs no account, but a deactivated account is no lead."""
        reasons: dict[Person | None, list[tuple[bool, str]]] = defaultdict(list)
        for above in project.line() if self.sees_whole(project) else ():
            direct, of = above == project, "" if above == project else f" for {above.name}"
            for user_id in above.named_leads:
                reasons[self._people.by_user.get(user_id)].append((direct, f"Named by an admin{of}"))
            for user_id, groups in above.groups_of.items():
                why = f"In the sign-on group {', '.join(sorted(groups))}{of and f', which leads {above.name}'}"
                reasons[self._people.by_user.get(user_id)].append((direct, why))
        for source in filter(self.sees_inside, project.sources):
            for at in self.tree.source_line(source):
                why = f"Coordinator of {at.name} on {self.provider_names.get(at.provider_id)}"
                for name in at.coordinators:
                    reasons[self._people.by_name.get((at.provider_id, name))].append((at is source, why))
        leads = [
            Lead(person, list(dict.fromkeys(why for _, why in found)), any(direct for direct, _ in found))
            for person, found in reasons.items()
            if person and person.user_id not in self._deactivated
        ]
        return sorted(leads, key=lambda lead: (not lead.direct, lead.person.key.casefold()))

    def labels(self, people: Iterable[Person]) -> dict[Person, str]:
        """Under privacy, a key would tell of a namesake whom they cannot see."""
        return keys_among(set(people)) if self.private else {person: person.key for person in people}

    @cached_property
    def _people(self) -> People:
        return everyone()

    @cached_property
    def _deactivated(self) -> set[int]:
        return set(User.objects.filter(is_active=False).values_list("pk", flat=True))


def _ledger() -> tuple[QuerySet[Total], QuerySet[UsageRun]]:
    """Between them, the two tell who has run in which project."""
    return Total.objects.filter(cut=cut_for(["owner", "project"]), monthly=1), UsageRun.objects.filter(until=None)


@shared(TOPIC)
def _all_members(people: People) -> dict[Project, set[Person]]:
    return _members_of(project_tree().projects, people, None)


def _members_of(projects: Iterable[Project], people: People, access: Access | None) -> dict[Project, set[Person]]:
    recent, found = _recent_users(), defaultdict(set)
    for project in projects:
        for source in project.sources:
            for name in (*source.members, *recent.get((source.provider_id, source.name), ())):
                if (person := people.by_name.get((source.provider_id, name))) and (
                    not access or access.may_name(source, name)
                ):
                    found[project].add(person)
    return dict(found)


@shared(TOPIC)
def _recent_users() -> dict[tuple[int, str], set[str]]:
    """Where a provider names no members, they are those who have run there this month or the last."""
    sources = [source for project in project_tree().projects for source in project.sources]
    naming = {source.provider_id for source in sources if source.members}
    unnamed = {(it.provider_id, it.name) for it in sources if not (it.listed and it.provider_id in naming)}
    since = (timezone.localdate().replace(day=1) - timedelta(days=1)).replace(day=1).toordinal()
    totals, live = _ledger()
    found = defaultdict(set)
    for rows in (totals.filter(start__gte=since), live):
        used = rows.filter(project__among={name for _, name in unnamed}).values_list("provider", "project", "owner")
        for provider_id, project, owner in used.distinct():
            if (provider_id, project) in unnamed:
                found[provider_id, project].add(owner)
    return dict(found)
