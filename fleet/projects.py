"""The tree of projects, and who leads what.

A name belongs to one project, whatever its case and its provider, as on statements. That two providers use one name
gives nobody rights: a coordinator leads only what their own provider puts under their account.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from fleet.cache import shared
from fleet.models import ChangeCounter, ProjectLead, ProjectSettings, ProjectSource, SignOnGroup

TOPIC, SHARES_TOPIC = "projects", "shares"

Reach = frozenset[tuple[int, str]]  # provider ids, each with a name exactly as `Job.project` and the ledger have it


@dataclass(frozen=True, slots=True)
class Source:
    """See `ProjectSource`."""

    provider_id: int
    name: str
    listed: bool
    kind: str
    description: str
    parent: str
    members: list[str]
    coordinators: list[str]


@dataclass(eq=False)
class Project:
    key: str  # its name, casefolded
    name: str
    description: str = ""
    own_cost_centre: str = ""
    keys: set[str] = field(default_factory=set)  # its own, and those of the names that are joined to it
    sources: list[Source] = field(default_factory=list)
    parent: "Project | None" = field(default=None, repr=False)
    children: list["Project"] = field(default_factory=list, repr=False)  # by name
    lead_groups: list[str] = field(default_factory=list)
    named_leads: set[int] = field(default_factory=set)  # user ids, as is the next
    group_leads: set[int] = field(default_factory=set)
    groups_of: dict[int, list[str]] = field(default_factory=dict)  # which of its groups each of those is in
    follows_providers: bool = True  # no admin has set its parent
    in_circle: bool = False  # it has no parent, since that one lies below it

    def __eq__(self, other: object) -> bool:
        """By key, since two caches can hold trees that were read at different moments."""
        return isinstance(other, Project) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def line(self) -> Iterator["Project"]:
        """Itself, and then those above it."""
        project: Project | None = self
        while project:
            yield project
            project = project.parent

    def subtree(self) -> Iterator["Project"]:
        """Itself and all below it, each before its children."""
        waiting = [self]
        while waiting:
            yield (project := waiting.pop())
            waiting += reversed(project.children)

    @property
    def cost_centre(self) -> str:
        return next((project.own_cost_centre for project in self.line() if project.own_cost_centre), "")

    @property
    def reach(self) -> Reach:
        """All that rolls up into it."""
        return frozenset((item.provider_id, item.name) for project in self.subtree() for item in project.sources)


class Tree:
    """Shared between requests, so nothing in it may be changed. It names people: pages apply privacy to it."""

    def __init__(self, sources: list[Source], stated: list[ProjectSettings]) -> None:
        self._by_key: dict[str, Project] = {}
        self._led: dict[int, list[Project]] = defaultdict(list)
        self._coordinated: dict[tuple[int, str], list[Source]] = defaultdict(list)
        self._sources: dict[tuple[int, str], Source] = {}
        self._below: dict[tuple[int, str], list[Source]] = defaultdict(list)
        rows = {row.key: row for row in stated}
        heads = {key: _head(row, rows) for key, row in rows.items()}
        for row in heads.values():
            about = {"description": row.description, "own_cost_centre": row.cost_centre, "lead_groups": row.lead_groups}
            self._by_key[row.key] = Project(row.key, row.name, follows_providers=row.parent is None, **about)
        for key, head in heads.items():
            self._by_key[key] = self._by_key[head.key]
            self._by_key[key].keys.add(key)
        for source in sources:
            self._add(source)
        self.projects = sorted(set(self._by_key.values()), key=lambda project: project.key)
        self._plant({row.key: row.parent for row in heads.values() if row.parent is not None})

    def _add(self, source: Source) -> None:
        if (key := source.name.casefold()) not in self._by_key:
            self._by_key[key] = Project(key, source.name, keys={key})
        project = self._by_key[key]
        project.sources.append(source)
        self._sources[source.provider_id, source.name] = source
        project.description = project.description or source.description
        self._below[source.provider_id, source.parent].append(source)
        for name in source.coordinators:
            self._coordinated[source.provider_id, name].append(source)

    def _plant(self, stated: dict[str, str]) -> None:
        """Admins' parents come first. Where providers disagree, or would make a circle, a project has none."""
        for project in sorted(self.projects, key=lambda project: project.follows_providers):
            parents = {*self.parents_given(project)} if project.follows_providers else {self.get(stated[project.key])}
            if len(parents) == 1 and (parent := parents.pop()) and parent is not project:
                project.in_circle = project in parent.line()
                project.parent = None if project.in_circle else parent
        for project in self.projects:
            if project.parent:
                project.parent.children.append(project)

    def parents_given(self, project: Project) -> dict[Project, list[Source]]:
        """Where its providers put it. A joined name counts only if the project's own name has no parent."""
        own: dict[Project, list[Source]] = {}
        joined: dict[Project, list[Source]] = {}
        for source in project.sources:
            if (parent := self.get(source.parent)) and parent is not project:
                (own if source.name.casefold() == project.key else joined).setdefault(parent, []).append(source)
        return own or joined

    def name_lead(self, key: str, user_id: int, group: str = "") -> None:
        """Only while the tree is being made."""
        project = self._by_key[key]
        (project.group_leads if group else project.named_leads).add(user_id)
        if group:
            project.groups_of.setdefault(user_id, []).append(group)
        self._led[user_id].append(project)

    def get(self, name: str) -> Project | None:
        """By any of its names, in any case."""
        return self._by_key.get(name.casefold())

    @property
    def roots(self) -> list[Project]:
        return [project for project in self.projects if not project.parent]

    def led_by(self, user_id: int | None) -> Reach:
        """What an admin or a group has made them the lead of, with all below it."""
        return frozenset().union(*(project.reach for project in self._led.get(user_id or 0, ())))

    def entrusted_to(self, user_id: int | None) -> Reach:
        """The part of `led_by` that they may act on."""
        return frozenset().union(*map(self.mandate_of, self._led.get(user_id or 0, ())))

    def mandate_of(self, top: Project) -> Reach:
        """What its named leads may act on. A provider cannot hand them another provider's namesake."""
        found: set[tuple[int, str]] = set()
        waiting = [(top, {provider_id for provider_id, _ in top.reach})]
        while waiting:
            project, providers = waiting.pop()
            found.update((it.provider_id, it.name) for it in project.sources if it.provider_id in providers)
            for child in project.children:
                placing = {source.provider_id for source in self.parents_given(child).get(project, ())}
                waiting.append((child, providers & placing if child.follows_providers else providers))
        return frozenset(found)

    def source_line(self, source: Source) -> list[Source]:
        """Itself, and then those above it at its provider."""
        line = {source.name: source}
        while (above := self._sources.get((source.provider_id, source.parent))) and above.name not in line:
            line[above.name] = source = above
        return list(line.values())

    def sources_below(self, provider_id: int, name: str) -> list[Source]:
        """As that provider has them. An empty name gives those at its top."""
        return self._below.get((provider_id, name), [])

    def coordinated_by(self, provider_id: int, names: Collection[str]) -> set[str]:
        """The provider's projects that these user names coordinate there, with those below them there."""
        found: set[str] = set()
        waiting = [source for name in names for source in self._coordinated.get((provider_id, name), ())]
        while waiting:
            if (source := waiting.pop()).name not in found:
                found.add(source.name)
                waiting += self._below.get((provider_id, source.name), ())
        return found


def _head(row: ProjectSettings, rows: dict[str, ProjectSettings]) -> ProjectSettings:
    """The row that it is joined to in the end. One that leads nowhere, or back to itself, stands for itself."""
    head, passed = row, {row.key}
    while following := rows.get(head.joined_to):
        if following.key in passed:
            return following
        head = following
        passed.add(head.key)
    return head


@shared(TOPIC)
def project_tree() -> Tree:
    return read_tree()


def read_tree() -> Tree:
    """Not shared, for a transaction that changes it."""
    sources = ProjectSource.objects.order_by("-listed", "name", "provider").values_list(*Source.__match_args__)
    stated = list(ProjectSettings.objects.all())
    tree = Tree([Source(*row) for row in sources], stated)
    # The leads of a joined name rest until it is separated again.
    own = {row.pk: row for row in stated if (project := tree.get(row.key)) and project.key == row.key}
    if own:
        for pk, user_id in ProjectLead.objects.filter(user__is_active=True).values_list("project", "user"):
            if pk in own:
                tree.name_lead(own[pk].key, user_id)
    keys = defaultdict(list)
    for row in own.values():
        for group in row.lead_groups:
            keys[group].append(row.key)
    in_groups = SignOnGroup.objects.filter(name__in=list(keys), user__is_active=True)
    for group, user_id in in_groups.values_list("name", "user"):
        for key in keys[group]:
            tree.name_lead(key, user_id, group)
    return tree


def note_names(names: Collection[tuple[int, str]]) -> None:
    """Makes projects of names that jobs have for the first time. The caller holds the lock of their providers."""
    rows = [ProjectSource(provider_id=provider_id, name=name) for provider_id, name in names]
    ProjectSource.objects.bulk_create(rows, batch_size=500, ignore_conflicts=True)
    ChangeCounter.bump(TOPIC)


def rights_changed() -> None:
    """Call it last in a transaction that changes who leads what. Every open page is then drawn again."""
    ChangeCounter.bump(TOPIC)
    ChangeCounter.bump("providers")
