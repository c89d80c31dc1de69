"""What admins say about projects, for pages and the API alike.

A change is made in a transaction, and its effect is read off the trees before and after it. A change that is only
previewed is then rolled back, so a preview and the real thing cannot differ.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db import transaction

from dashboard.accounts.models import User
from fleet import audit
from fleet.actions.targets import Invalid, Refusal
from fleet.db import fingerprint
from fleet.models import ChangeCounter, ProjectLead, ProjectSettings
from fleet.projects import TOPIC, Project, Tree, read_tree, rights_changed
from jobs.usage.models import Budget

MAX_STATED = 10_000  # names that admins have said something about


class Missing(Refusal):
    status = 404


class Settings(NamedTuple):
    description: str = ""
    cost_centre: str = ""
    parent: str | None = None  # None follows the providers, and empty is none
    leads: Sequence[User] = ()
    lead_groups: Sequence[str] = ()


class Shift(NamedTuple):
    """The providers' projects that a person or a sign-on group would lead more, and lead no longer."""

    who: str
    is_group: bool
    gains: list[str]
    loses: list[str]


@dataclass
class Effect:
    name: str  # of the project, afterwards
    shifts: list[Shift] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    saved: bool = False

    @property
    def stamp(self) -> str:
        """A confirmation names it, so that it holds only for what the admin saw."""
        return str(fingerprint([self.shifts, self.notes]))


Accept = Callable[[Effect], bool]


def create(name: str, settings: Settings, accept: Accept) -> Effect:
    def change(tree: Tree) -> Effect:
        if namesake := tree.get(name):
            raise Refusal(f"The project {namesake.name} has this name already.")
        _store(tree, _new_row(name), settings)
        return Effect(name)

    return _apply(change, accept)


def edit(name: str, settings_from: Callable[[Settings], Settings], accept: Accept) -> Effect:
    """`settings_from` takes what is stored, which nobody else can change meanwhile."""

    def change(tree: Tree) -> Effect:
        project = _find(tree, name)
        _store(tree, _row_of(project), settings_from(settings_of(tree, project)))
        return Effect(project.name)

    return _apply(change, accept)


def join(name: str, into: str, accept: Accept) -> Effect:
    def change(tree: Tree) -> Effect:
        part, whole = _find(tree, name), _find(tree, into)
        if part is whole:
            raise Refusal(f"{name} and {into} are one project already.")
        _row_of(whole).save()  # so that it outlasts its providers
        row = _row_of(part)
        row.joined_to = whole.key
        row.save()
        audit.record("join", "project", row, after={"joined to": whole.name})
        notes = [f"{part.name} becomes a part of {whole.name}, with all its jobs and past usage."]
        if row.leads.exists() or row.lead_groups or row.cost_centre or row.parent is not None:
            notes.append(f"The leads, parent and cost centre that were set for {part.name} rest until it is separated.")
        if _has_budget(part):
            notes.append(f"The budgets of {part.name} stay, and then count all of {whole.name}.")
        if _has_budget(whole):
            notes.append(f"The budgets of {whole.name} then count {part.name} too.")
        return Effect(whole.name, notes=notes)

    return _apply(change, accept)


def separate(name: str, accept: Accept) -> Effect:
    def change(tree: Tree) -> Effect:
        whole = _find(tree, name)
        if whole.key == name.casefold():
            raise Refusal(f"{whole.name} is not joined to another project.")
        row = ProjectSettings.objects.get(key=name.casefold())
        _unjoin(row, whole)
        note = f"{row.name} becomes a project of its own again, with its past usage and what was set for it."
        return Effect(row.name, notes=[note])

    return _apply(change, accept)


def remove(name: str, accept: Accept) -> Effect:
    """Forgets what admins have said about it. A project that a provider has stays, as the provider has it."""

    def change(tree: Tree) -> Effect:
        project = _find(tree, name)
        if project.key != name.casefold():
            raise Refusal(f"{name} is a part of {project.name}. Separate it first.")
        if not (row := ProjectSettings.objects.filter(key=project.key).first()):
            raise Refusal(f"{project.name} comes from a provider, and no admin has set anything for it.")
        stays = any(source.name.casefold() == project.key for source in project.sources)
        notes = [f"{project.name} stays, as its providers have it." if stays else f"{project.name} goes."]
        for part in ProjectSettings.objects.filter(joined_to=project.key).order_by("key"):
            _unjoin(part, project)
            notes.append(f"{part.name} becomes a project of its own again.")
        for child in () if stays else ProjectSettings.objects.filter(parent=project.key):
            with audit.changing("project", child, _values):
                child.parent = None
                child.save()
        if not stays and _has_budget(project):
            notes.append(f"The budgets of {project.name} stay, and count nothing. Remove them under Budgets.")
        with audit.changing("project", row, _values):
            ProjectSettings.objects.filter(pk=row.pk).delete()
        return Effect(project.name, notes=notes)

    return _apply(change, accept)


def settings_of(tree: Tree, project: Project) -> Settings:
    if not (row := ProjectSettings.objects.filter(key=project.key).first()):
        return Settings()
    parent = tree.get(row.parent or "")
    # A parent that is gone, or has been joined to this project, is none.
    parent_name = parent.name if parent and parent is not project else None if row.parent is None else ""
    leads = User.objects.filter(leads__project=row, is_active=True).order_by("username")
    return Settings(row.description, row.cost_centre, parent_name, list(leads), row.lead_groups)


def _apply(change: Callable[[Tree], Effect], accept: Accept) -> Effect:
    with transaction.atomic():
        ChangeCounter.bump(TOPIC)  # first: its row lock makes changes wait for each other, and for polls of projects
        before = read_tree()
        effect = change(before)
        after = read_tree()
        for project in after.projects:
            if project.in_circle and not ((earlier := before.get(project.key)) and earlier.in_circle):
                raise Invalid(f"That would put {project.name} below itself. Give it another parent first.")
        effect.shifts = _shifts(before, after)
        effect.notes += _moves(before, after)
        effect.saved = accept(effect)
        if effect.saved:
            rights_changed()
        else:
            transaction.set_rollback(True)
    return effect


def _find(tree: Tree, name: str) -> Project:
    if project := tree.get(name):
        return project
    raise Missing(f"There is no project named “{name[:100]}”.")


def _row_of(project: Project) -> ProjectSettings:
    return ProjectSettings.objects.filter(key=project.key).first() or _new_row(project.name)


def _new_row(name: str) -> ProjectSettings:
    if ProjectSettings.objects.count() >= MAX_STATED:
        raise Refusal(f"At most {MAX_STATED:,} projects can have settings. Remove some first.")
    return ProjectSettings(key=name.casefold(), name=name)


def _store(tree: Tree, row: ProjectSettings, settings: Settings) -> None:
    parent = tree.get(settings.parent or "")
    if settings.parent and not parent:
        raise Invalid(f"There is no project named “{settings.parent}” to be its parent.")
    if parent and parent.key == row.key:
        raise Invalid(f"{row.name} cannot be its own parent.")
    with audit.changing("project", row, _values):
        row.description, row.cost_centre = settings.description, settings.cost_centre
        row.parent, row.lead_groups = parent.key if parent else settings.parent, sorted(set(settings.lead_groups))
        row.save()
        row.leads.exclude(user__in=settings.leads).delete()
        for user in set(settings.leads) - set(User.objects.filter(leads__project=row)):
            ProjectLead.objects.create(project=row, user=user)


def _unjoin(row: ProjectSettings, whole: Project) -> None:
    row.joined_to = ""
    row.save()
    audit.record("separate", "project", row, before={"joined to": whole.name})


def _values(row: ProjectSettings) -> audit.Values:
    return {
        "description": row.description,
        "cost centre": row.cost_centre,
        "parent": "(as the providers have it)" if row.parent is None else row.parent or "(none)",
        "leads": sorted(row.leads.values_list("user__username", flat=True)),
        "sign-on groups": row.lead_groups,
    }


def _has_budget(project: Project) -> bool:
    return any(name.casefold() in project.keys for name in Budget.objects.values_list("project", flat=True))


def _shifts(before: Tree, after: Tree) -> list[Shift]:
    """Coordinators are not among them: only their provider says what they lead."""
    old, new = _led(before), _led(after)
    moved = [who for who in {*old, *new} if old[who] != new[who]]
    ids = [who for who in moved if isinstance(who, int)]
    names: dict[int | str, str] = dict(User.objects.filter(pk__among=set(ids)).values_list("pk", "username"))
    shifts = (
        Shift(names.get(who, str(who)), isinstance(who, str), sorted(new[who] - old[who]), sorted(old[who] - new[who]))
        for who in moved
    )
    return sorted(shifts, key=lambda shift: (shift.is_group, shift.who))


def _led(tree: Tree) -> dict[int | str, set[str]]:
    """By user id and by sign-on group."""
    led: dict[int | str, set[str]] = defaultdict(set)
    for project in tree.projects:
        leads: Iterable[int | str] = (*project.named_leads, *project.group_leads, *project.lead_groups)
        reach = project.reach if leads else frozenset()
        only_seen = {name for _, name in reach - tree.mandate_of(project)} if reach else set()
        names = {f"{name} (at some providers only to see)" if name in only_seen else name for _, name in reach}
        for who in leads:
            led[who] |= names
    return led


def _moves(before: Tree, after: Tree) -> list[str]:
    moved = defaultdict(list)
    for project in after.projects:
        earlier = before.get(project.key)
        if earlier and earlier == project and earlier.parent != project.parent:
            moved[project.parent].append(project.name)
    return [
        f"{', '.join(names)} will "
        + (f"be below {parent.name}, in its reports and budgets too." if parent else "have no parent.")
        for parent, names in moved.items()
    ]
