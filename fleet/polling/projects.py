"""Storing the projects that a provider lists, and ending the rights that it no longer vouches for."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from fleet import projects
from fleet.batches import work_off
from fleet.db import chunks, save_all
from fleet.models import ChangeCounter, Feed, ProjectSource, Provider
from fleet.polling.engine import Poll, Writer
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import ProjectListing, ProjectReport, Share
from fleet.providers.utils.text import clean

FEED = "projects"
MAX_PROJECTS = 10_000
MAX_ENTRIES = 500_000  # members, coordinators and shares of all a provider's projects together
RIGHTS_LAST = timedelta(days=1)  # after the last good listing, while polls fail


class Row(NamedTuple):
    """The columns of a `ProjectSource` that a listing sets. The defaults are those of an unlisted one."""

    listed: bool = False
    kind: str = ""
    description: str = ""
    parent: str = ""
    members: list[str] = []
    coordinators: list[str] = []
    shares: list[dict[str, Any]] = []


UNLISTED = Row()


def prepare_projects(poll: Poll, listing: ProjectListing) -> Writer:
    """All changes share one transaction, since half of a rearranged tree could give someone rights."""
    _check_size(listing)
    sources = ProjectSource.objects.filter(provider=poll.provider)
    stored = {name: Row(*row) for name, *row in sources.filter(listed=True).values_list("name", *Row._fields)}
    wanted = {report.name: _row(report) for report in listing.projects if _is_name(report.name)}
    if listing.complete:
        wanted |= dict.fromkeys(stored.keys() - wanted.keys() - listing.unreadable, UNLISTED)
    changed = {name: row for name, row in wanted.items() if row != stored.get(name)}
    columns = {
        column
        for name, row in changed.items()
        for column, new, old in zip(Row._fields, row, stored.get(name, UNLISTED), strict=True)
        if new != old
    }

    def write() -> None:
        for names in chunks(list(changed)):
            ids = dict(sources.filter(name__in=names).values_list("name", "pk"))  # a job may have named it by now
            rows = [
                ProjectSource(pk=ids.get(name), provider=poll.provider, name=name, **changed[name]._asdict())
                for name in names
            ]
            save_all(ProjectSource, rows)
        if "shares" in columns:
            ChangeCounter.bump(projects.SHARES_TOPIC)
        if columns & {"coordinators", "parent"}:
            projects.rights_changed()
        elif columns - {"shares"}:
            ChangeCounter.bump(projects.TOPIC)

    return write


def _check_size(listing: ProjectListing) -> None:
    if len(listing.projects) > MAX_PROJECTS:
        raise ProviderError(Cause.TOO_LARGE, f"It lists over {MAX_PROJECTS:,} projects, which is gpudeck's limit.")
    if sum(len(item.members) + len(item.coordinators) + len(item.shares) for item in listing.projects) > MAX_ENTRIES:
        problem = f"Its projects have over {MAX_ENTRIES:,} members and shares, which is gpudeck's limit."
        raise ProviderError(Cause.TOO_LARGE, problem)


def _is_name(text: str) -> bool:
    """A name is never repaired: it could turn into that of another person or project."""
    return bool(text) and clean(text) == text


def _names(names: Iterable[str]) -> list[str]:
    return sorted(set(filter(_is_name, names)))


def _row(report: ProjectReport) -> Row:
    shares = {share.user: share for share in report.shares if not share.user or _is_name(share.user)}
    return Row(
        listed=True,
        kind=clean(report.kind, 32),
        description=clean(report.description),
        parent=report.parent if _is_name(report.parent) and report.parent != report.name else "",
        members=_names(report.members),
        coordinators=_names(report.coordinators),
        shares=[_rounded(shares[user]) for user in sorted(shares)],
    )


def _rounded(share: Share) -> dict[str, Any]:
    parts = {name: _part(getattr(share, name)) for name in ("due", "used", "factor")}
    stored: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(share, **parts))
    return stored


def _part(value: float | None) -> float | None:
    """To three places, or two digits of a small one. Finer figures would change with every poll."""
    if value is None or not 0 <= round(value, 3) <= 1:
        return None
    return round(value, 3) if value >= 0.01 else round(float(f"{value:.2g}"), 6)


def unlist_projects(provider: Provider) -> None:
    """For one that is archived, or now leads somewhere else. The caller bumps "providers", which outdates all."""
    ProjectSource.objects.filter(provider=provider, listed=True).update(**UNLISTED._asdict())


def prune_projects(named_by_jobs: "QuerySet[Any]") -> None:
    """Deletes the unlisted ones that no usage names. `named_by_jobs` has the fields `provider` and `name`."""
    named = named_by_jobs.filter(provider=OuterRef("provider"), name=OuterRef("name"))
    unused = ProjectSource.objects.filter(~Exists(named), listed=False)

    def delete(ids: Sequence[int]) -> None:
        unused.filter(pk__in=ids).delete()
        ChangeCounter.bump(projects.TOPIC)

    work_off(unused, delete, Provider.lock_all)  # or a poll could be storing its first job


def expire_people(feed: Feed, **_: object) -> None:
    """Once the list is refused or long unread, nobody is known to be in a project or to coordinate it.

    The tree stays, so that a passing refusal does not move usage between departments.
    """
    if feed.name != FEED or feed.succeeded_at is None:
        return
    if timezone.now() - feed.succeeded_at > RIGHTS_LAST or Feed.objects.filter(pk=feed.pk, offered=False).exists():
        nobody: dict[str, Any] = {"members": [], "coordinators": [], "shares": []}
        if ProjectSource.objects.filter(provider=feed.provider_id).exclude(**nobody).update(**nobody):
            projects.rights_changed()
