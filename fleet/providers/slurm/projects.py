"""The projects feed: this cluster's tree of accounts, with their members, coordinators and fair-share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import ProjectListing, ProjectReport, Share
from fleet.providers.slurm import schemas
from fleet.providers.slurm.associations import fair_share_factors, of_this_cluster, read_associations, read_shares
from fleet.providers.slurm.client import Cluster
from fleet.providers.slurm.jobs.listing import read_claims
from fleet.providers.slurm.schemas import USES_PARENT, Holder, count, number_at
from fleet.providers.utils.downloads import Downloads

T = TypeVar("T")

ROOT = "root"  # the whole cluster, and so no project
_REFUSALS = (Cause.FORBIDDEN, Cause.NOT_OFFERED)
_NO_TREE = (
    "Slurm does not show the tree of accounts. With PrivateData=users, gpudeck's Slurm user needs AdminLevel=Operator."
)


def fetch_projects(cluster: Cluster, downloads: Downloads) -> ProjectListing:
    everywhere = read_associations(cluster, downloads)
    associations = of_this_cluster(cluster, everywhere, lambda: read_claims(cluster, downloads))
    parents = {item.account: item.parent_account or "" for item in associations if not item.user}
    if ROOT not in parents:
        raise ProviderError(Cause.FORBIDDEN, _NO_TREE)
    members: dict[str, set[str]] = defaultdict(set)
    for item in associations:
        if item.user:
            members[item.account].add(item.user)
    notices: list[str] = []
    found = _unless(_REFUSALS, notices, "Coordinators", lambda: cluster.ask(lambda source: source.accounts()))
    if not (notices or any(item.name == ROOT for item in found)):  # a coordinator is shown their own accounts
        notices.append("Coordinators could not be read for all accounts, which takes AdminLevel=Operator here.")
    accounts = {item.name: item for item in found if item.name != ROOT}

    def coordinators(name: str) -> set[str]:
        return {item.name for item in accounts[name].coordinators or ()} if name in accounts else set()

    if _may_be_one_users_view(members, coordinators):
        raise ProviderError(Cause.FORBIDDEN, _NO_TREE)
    # Fair-share is the controller's, whose failure must not keep a removed coordinator in place.
    shares = _shares(_unless(tuple(Cause), notices, "Fair-share", lambda: read_shares(cluster, downloads)), parents)
    reports = [
        ProjectReport(
            name=name,
            kind="account",
            description=accounts[name].own_description if name in accounts else "",
            parent="" if parent == ROOT else parent,
            members=tuple(members[name]),
            # Slurm lists the inherited ones too. Those of root stay with the top accounts, once Slurm passes them down.
            coordinators=tuple(coordinators(name) - coordinators(parent)),
            shares=tuple(shares.get(name, ())),
        )
        for name, parent in parents.items()
        if name != ROOT
    ]
    return ProjectListing(projects=reports, notices=notices)


def _may_be_one_users_view(members: Mapping[str, set[str]], coordinators: Callable[[str], set[str]]) -> bool:
    """Under PrivateData=users, a user sees their own associations and those of the accounts that they coordinate.

    22.05 adds the accounts above them, up to root, so that the part looks like a whole tree.
    """
    if ROOT in members.get(ROOT, ()):
        return False
    shown_to = [coordinators(name) | (users if len(users) == 1 else set()) for name, users in members.items()]
    return not shown_to or bool(set.intersection(*shown_to))


def _unless(causes: Sequence[Cause], notices: list[str], what: str, read: Callable[[], list[T]]) -> list[T]:
    try:
        return read()
    except ProviderError as error:
        if error.cause not in causes or error.cause is Cause.RATE_LIMITED:
            raise
        notices.append(f"{what} could not be read. {error}")
        return []


def _shares(records: list[schemas.Share], parents: Mapping[str, str]) -> dict[str, list[Share]]:
    """By account. Empty under priority/basic, where Slurm works out neither use nor factors."""
    factors = fair_share_factors(records)
    if not (factors or any(number_at(record.usage_normalized) for record in records)):
        return {}
    by_holder = {record.holder: record for record in records}
    own: dict[tuple[str, str], list[Share]] = defaultdict(list)
    for holder, record in by_holder.items():
        raw = count(record.shares)
        own[holder.account, holder.user].append(
            Share(
                user=holder.user,
                shares=None if raw == USES_PARENT else raw,
                due=_due(holder, by_holder, parents),
                used=number_at(record.usage_normalized),
                factor=factors.get(holder),
            )
        )
    found = defaultdict(list)
    for (account, _), parts in own.items():
        found[account].append(parts[0] if len(parts) == 1 else _together(parts))
    return found


def _due(holder: Holder, records: Mapping[Holder, schemas.Share], parents: Mapping[str, str]) -> float | None:
    """Its part of the whole cluster. With FairShare=parent it has none of its own."""
    root = records.get(Holder(ROOT))
    if root is None or count(records[holder].shares) == USES_PARENT:
        return None
    if number_at(root.shares_normalized) == 1:  # the classic algorithm. Fair Tree gives the part among siblings
        return number_at(records[holder].shares_normalized)
    due = 1.0
    for _ in range(len(parents) + 1):
        if holder == Holder(ROOT):
            return due
        record = records.get(holder)
        if record is None or (part := number_at(record.shares_normalized)) is None:
            break
        due *= 1 if count(record.shares) == USES_PARENT else part
        holder = Holder(holder.account if holder.user else parents.get(holder.account, ""))
    return None


def _together(parts: list[Share]) -> Share:
    """A member has an association for each partition that was named, and each has a factor of its own."""

    def total(values: list[float | None]) -> float | None:
        return None if None in values else sum(filter(None, values))

    factors = {part.factor for part in parts}
    return Share(
        user=parts[0].user,
        shares=count(total([part.shares for part in parts])),
        due=total([part.due for part in parts]),
        used=total([part.used for part in parts]),
        factor=factors.pop() if len(factors) == 1 else None,
    )
