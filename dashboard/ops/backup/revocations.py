"""Access that was taken away stays away after a restore.

People, tokens, displays, linked names and leads each hold some grants. A grant that is lost is stored as a
`Revocation`, since its mere absence says nothing: the backup may be another installation's, or newer than the data that
it replaces.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from django.contrib.sessions.models import Session
from django.db import connection
from django.db.models import Model, signals
from django.utils import timezone

from dashboard.accounts.models import ApiToken, Revocation, User, digest
from dashboard.alerts.models import Destination, Names
from dashboard.wall.models import Display
from fleet.models import Identity, ProjectLead, ProjectSettings, ProjectSource, SignOnGroup
from fleet.permissions import Role
from fleet.projects import rights_changed
from fleet.providers.utils.text import counted

M = TypeVar("M", bound=Model)

_ROLES = [Role.VIEWER, Role.RESEARCHER, Role.OPERATOR, Role.ADMIN]
_NAMES = [Names.HIDE, Names.FOLLOW, Names.SHOW]
_SIGN_IN = ("password", "uses_sso", "sso_subject")


def _person_key(person: User) -> str:
    """The id alone is not enough, since every installation has a person with the id 1."""
    return f"{person.pk} {person.date_joined.timestamp()}"


def _grant(person: User, *what: object) -> str:
    """A digest that names one right of one person."""
    return digest(" ".join(map(str, (_person_key(person), *what))))


def _sign_in_grant(person: User) -> str:
    return _grant(person, *(getattr(person, name) for name in _SIGN_IN))


def _link_grant(link: Identity) -> str:
    return _grant(link.user, "name", link.provider_id, link.username)


def _lead_grant(lead: ProjectLead) -> str:
    return _grant(lead.user, "lead", lead.project.key)


def _group_grant(project: ProjectSettings, group: str) -> str:
    return digest(repr(("lead group", project.key, group)))


def _grants(row: Model) -> set[str]:
    if isinstance(row, User):
        roles = _ROLES[: _ROLES.index(Role(row.role)) + 1]
        return {_sign_in_grant(row), *(_grant(row, what) for what in (*roles, *["active"] * row.is_active))}
    if isinstance(row, Identity):
        return {_link_grant(row)}
    if isinstance(row, ProjectLead):
        return {_lead_grant(row)}
    if isinstance(row, ProjectSettings):
        return {_group_grant(row, group) for group in row.lead_groups}
    assert isinstance(row, ApiToken | Display)
    return {row.digest} if row.digest and not getattr(row, "revoked_at", None) else set()


def start_recording() -> None:
    for model in (User, ApiToken, Display, Identity, ProjectLead, ProjectSettings):
        signals.pre_save.connect(_record_change, model)
        signals.pre_delete.connect(_record_deletion, model)


def _record_change(sender: type[Model], instance: Model, update_fields: Collection[str] | None, **signal: Any) -> None:
    if instance.pk is None or update_fields == {"last_login"}:
        return
    if stored := sender._default_manager.filter(pk=instance.pk).first():
        before = _grants(stored)
        for name in update_fields or ():
            setattr(stored, name, getattr(instance, name))
        _store(before - _grants(stored if update_fields else instance))


def _record_deletion(instance: Model, **signal: Any) -> None:
    _store(_grants(instance) | ({instance.digest} if isinstance(instance, ApiToken) else set()))


def _store(grants: Iterable[str]) -> None:
    rows = [Revocation(grant=grant) for grant in sorted(grants)]
    Revocation.objects.bulk_create(rows, update_conflicts=True, unique_fields=["grant"], update_fields=["at"])


@dataclass(frozen=True)
class Access:
    """Who had access to what, just before a restore."""

    people: dict[str, User]
    tokens: dict[str, ApiToken]
    displays: dict[tuple[int, str], Display]
    destinations: dict[tuple[int, str], Destination]
    sessions: list[Session]
    groups: set[tuple[int, str]]  # of single sign-on, each with its person's id
    coordinators: dict[tuple[int, str], list[str]]  # by provider id and project
    held: set[str]
    revoked: set[str]


def read() -> Access:
    people = {person.pk: person for person in _rows(User)}
    tokens, displays, links = _rows(ApiToken), _rows(Display), _rows(Identity)
    for link in links:
        link.user = people[link.user_id]
    projects, leads = {project.pk: project for project in _rows(ProjectSettings)}, _rows(ProjectLead)
    for lead in leads:
        lead.user, lead.project = people[lead.user_id], projects[lead.project_id]
    rows = (*people.values(), *tokens, *displays, *links, *projects.values(), *leads)
    held = {grant for row in rows for grant in _grants(row)}
    revoked = {row.grant for row in _rows(Revocation)} | {token.digest for token in tokens}
    revoked |= {_grant(person, "active") for person in people.values()}
    return Access(
        people={_person_key(person): person for person in people.values()},
        tokens={token.digest: token for token in tokens},
        displays={(display.pk, display.name): display for display in displays},
        destinations={(item.pk, item.name): item for item in _rows(Destination)},
        sessions=_rows(Session),
        groups={(row.user_id, row.name) for row in _rows(SignOnGroup)},
        coordinators={(row.provider_id, row.name): row.coordinators for row in _rows(ProjectSource)},
        held=held,
        revoked=revoked - held,
    )


def _rows(model: type[M]) -> list[M]:
    """The database may be new, or of another release."""
    table = model._meta.db_table
    if table not in connection.introspection.table_names():
        return []
    with connection.cursor() as cursor:
        columns = {column.name for column in connection.introspection.get_table_description(cursor, table)}
    names = [field.attname for field in model._meta.concrete_fields if field.column in columns]
    return [model(**values) for values in model._default_manager.order_by().values(*names)]


def carry_over(before: Access, backup_tables: Collection[str]) -> list[str]:
    """Takes from the restored data what had been revoked, and returns a line for each thing that it changed."""
    people = list(User.objects.order_by("username"))
    ours = any(_person_key(person) in before.people for person in people)
    # What was lost between such a backup and the upgrade is not on record, so only what is still held is kept.
    unrecorded = ours and Revocation._meta.db_table not in backup_tables

    def is_revoked(grant: str) -> bool:
        return grant in before.revoked or (unrecorded and grant not in before.held)

    done = []
    for token in ApiToken.objects.filter(revoked_at=None).select_related("user"):
        later = before.tokens.get(token.digest)
        if is_revoked(token.digest):
            token.revoked_at = (later and later.revoked_at) or timezone.now()
            token.save(update_fields=["revoked_at"])
            done.append(f"the token {token} of {token.user}: revoked")
        elif later and later.expires_at != token.expires_at:
            token.expires_at = min(filter(None, (token.expires_at, later.expires_at)))
            token.save(update_fields=["expires_at"])
    for display in Display.objects.exclude(digest=None):
        if is_revoked(str(display.digest)):
            successor = before.displays.get((display.pk, display.name))
            display.digest = successor.digest if successor else None
            display.save(update_fields=["digest"])
            done.append(f"the display {display}: {'keeps its newer link' if display.digest else 'link revoked'}")
    done += _withhold_names(Display.objects.all(), before.displays)
    done += _withhold_names(Destination.objects.all(), before.destinations)
    for link in Identity.objects.select_related("user", "provider"):
        if is_revoked(_link_grant(link)):
            link.delete()
            done.append(f"{link.user}: no longer linked to {link}")
    if removed := [*_remove_leads(is_revoked), *(_remove_reported_leads(before) if ours else ())]:
        done += removed
        rights_changed()
    # An identity of single sign-on may have passed to another account, and only one can hold it.
    User.objects.filter(pk__in=[person.pk for person in people if is_revoked(_sign_in_grant(person))]).update(
        sso_subject=None
    )
    for person in people:
        if changes := _restrict(person, before.people.get(_person_key(person)), is_revoked):
            done.append(f"{person}: {', '.join(changes)}")
    if before.people:  # an older backup has sessions, which may have ended since
        Session.objects.all().delete()
        Session.objects.bulk_create(before.sessions)
    _store(before.revoked)
    for given_again in before.held.intersection(Revocation.objects.values_list("pk", flat=True)):
        Revocation.objects.filter(pk=given_again).delete()
    return done


def _remove_leads(is_revoked: Callable[[str], bool]) -> Iterator[str]:
    for lead in ProjectLead.objects.select_related("user", "project").order_by("pk"):
        if is_revoked(_lead_grant(lead)):
            lead.delete()
            yield f"{lead.user}: no longer leads {lead.project}"
    for project in ProjectSettings.objects.order_by("key"):
        if lost := [group for group in project.lead_groups if is_revoked(_group_grant(project, group))]:
            project.lead_groups = [group for group in project.lead_groups if group not in lost]
            project.save(update_fields=["lead_groups"])
            yield f"the project {project}: no longer led by {', '.join(lost)}"


def _remove_reported_leads(before: Access) -> Iterator[str]:
    """Only what both sides have is kept, since the next sign-in or poll brings back all that is still true."""
    lost = defaultdict(list)
    for group in SignOnGroup.objects.select_related("user").order_by("name"):
        if _person_key(group.user) in before.people and (group.user_id, group.name) not in before.groups:
            lost[group.user].append(group.name)
    for person, names in lost.items():
        person.sign_on_groups.filter(name__among=set(names)).delete()
        yield f"{person}: no longer in {counted(len(names), 'group')} of single sign-on"
    for source in ProjectSource.objects.order_by("name"):
        later = before.coordinators.get((source.provider_id, source.name), source.coordinators)
        if names := [name for name in source.coordinators if name not in later]:
            source.coordinators = [name for name in source.coordinators if name in later]
            source.save(update_fields=["coordinators"])
            yield f"the project {source.name}: no longer coordinated by {', '.join(names)}"


def _withhold_names(
    restored: Iterable[Display | Destination], later: Mapping[tuple[int, str], Display | Destination]
) -> Iterator[str]:
    for row in restored:
        chosen = Names(later.get((row.pk, row.name), row).names)
        if _NAMES.index(chosen) < _NAMES.index(Names(row.names)):
            row.names = chosen
            row.save(update_fields=["names"])
            yield f"the {row._meta.verbose_name} {row.name}: keeps its newer choice about names"


def _restrict(person: User, later: User | None, is_revoked: Callable[[str], bool]) -> list[str]:
    changes = []
    if person.is_active and is_revoked(_grant(person, "active")):
        person.is_active = False
        changes.append("deactivated")
    roles = _ROLES[1 : _ROLES.index(Role(person.role)) + 1]
    if lost := [role for role in roles if is_revoked(_grant(person, role))]:
        person.role = _ROLES[_ROLES.index(lost[0]) - 1]
        changes.append(f"demoted to {person.role}")
    if is_revoked(_sign_in_grant(person)):
        if later:
            for name in _SIGN_IN:
                setattr(person, name, getattr(later, name))
            changes.append("keeps their newer password" if later.has_usable_password() else "signs in as they last did")
        else:
            person.uses_sso = False
            person.set_unusable_password()
            changes.append("has no way to sign in")
    if later:
        person.sso_refused |= later.sso_refused
        person.session_epoch = max(person.session_epoch, later.session_epoch)
        person.last_login = max(filter(None, (person.last_login, later.last_login)), default=None)
    if changes or later:
        person.save()
    if later and later.lapse_grace_until:  # or an older backup's upgrade would give lapsed tokens a second grace
        User.objects.filter(pk=person.pk).update(lapse_grace_until=later.lapse_grace_until)
    return changes
