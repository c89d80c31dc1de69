"""Where a project stands in each scheduler's fair-share: what it is due, and what it has lately had."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from dashboard.projects.access import Access
from fleet.models import ProjectSource, Provider
from fleet.projects import Project, Source
from fleet.providers.reports import Share
from jobs.permissions import named_in

NEAR = 1.1  # use within this factor of what is due is about even
SHOWN = 10  # rows of a picture


class Part(NamedTuple):
    """A project or a member beside its rivals. `due` and `used` are parts of the account that holds them all."""

    name: str
    is_project: bool
    share: Share  # as the scheduler gives it
    due: float | None
    used: float | None
    is_this: bool = False

    @property
    def standing(self) -> str:
        """Whether it is "over", "under" or "about" its share. Empty if that is not known."""
        if self.due is None or self.used is None:
            return ""
        return "over" if self.used > self.due * NEAR else "under" if self.used * NEAR < self.due else "about"


@dataclass(frozen=True)
class Picture:
    parts: list[Part]  # the largest users first

    @property
    def shown(self) -> list[tuple[Part, tuple[int, int], tuple[int, int]]]:
        """Each with its two bars, as the filled and the empty thousandths."""
        parts = [part for place, part in enumerate(self.parts) if place < SHOWN or part.is_this]
        most = max((value or 0 for part in parts for value in (part.due, part.used)), default=0) or 1
        bars = [[round(1000 * (value or 0) / most) for value in (part.due, part.used)] for part in parts]
        return [(part, (due, 1000 - due), (used, 1000 - used)) for part, (due, used) in zip(parts, bars, strict=True)]

    @property
    def more(self) -> int:
        return sum(not part.is_this for part in self.parts[SHOWN:])

    @property
    def has_factors(self) -> bool:
        return any(part.share.factor is not None for part in self.parts)


@dataclass(frozen=True)
class FairShare:
    provider: str
    source: Source
    own: Part
    over_above: list[str]  # the accounts above it that have had more than their share
    siblings: Picture
    inside: Picture


def fair_shares(access: Access, project: Project) -> list[FairShare]:
    """One for each cluster that works them out. Under privacy, only the reader's own rows and those they lead."""
    tree, sources = access.tree, [source for source in access.sources_of(project) if source.listed]
    wanted = {
        (source.provider_id, near.name)
        for source in sources
        for near in (
            *tree.source_line(source),
            *tree.sources_below(source.provider_id, source.parent),
            *tree.sources_below(source.provider_id, source.name),
        )
    }
    rows = ProjectSource.objects.filter(named_in("name", wanted)).values_list("provider", "name", "shares")
    shares = {(pk, name): msgspec.convert(stored, list[Share]) for pk, name, stored in rows}
    clusters = dict(Provider.objects.values_list("pk", "cluster")) if any(shares.values()) else {}
    found: dict[tuple[str, str], FairShare] = {}
    for source in sources:
        at_provider = {name: its for (pk, name), its in shares.items() if pk == source.provider_id}
        if item := _fair_share(access, source, at_provider):
            found.setdefault((clusters[source.provider_id], source.name), item)
    return list(found.values())


def _fair_share(access: Access, source: Source, shares: dict[str, list[Share]]) -> FairShare | None:
    of_account = {name: share for name, its in shares.items() for share in its if not share.user}
    if source.name not in of_account:
        return None

    def whole_of(name: str) -> Share:
        return of_account.get(name, Share()) if name else Share(due=1, used=1)

    def part_of(account: Source) -> Part:
        return _part(account.name, True, of_account[account.name], whole_of(account.parent), account is source)

    def picture(within: Source | None) -> Picture:
        name = within.name if within else ""
        below = [it for it in access.tree.sources_below(source.provider_id, name) if it.name in of_account]
        parts = [part_of(it) for it in below if it is source or access.sees_inside(it)]
        for share in shares.get(name, ()):
            if within and share.user and access.may_name(within, share.user):
                parts.append(_part(share.user, False, share, whole_of(name)))
        return Picture(sorted(parts, key=lambda part: (-(part.used or 0), -(part.due or 0), part.name)))

    above = access.tree.source_line(source)[1:]
    over = [it.name for it in above if it.name in of_account and part_of(it).standing == "over"]
    siblings = picture(above[0] if above else None)
    return FairShare(
        access.provider_names[source.provider_id], source, part_of(source), over, siblings, picture(source)
    )


def _part(name: str, is_project: bool, share: Share, whole: Share, is_this: bool = False) -> Part:
    return Part(name, is_project, share, _within(share.due, whole.due), _within(share.used, whole.used), is_this)


def _within(part: float | None, whole: float | None) -> float | None:
    """The stored figures are rounded, so a part can come out a little larger than its whole."""
    if part is None or whole is None:
        return None
    return min(1.0, part / whole) if whole else 0.0
