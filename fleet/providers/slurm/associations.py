"""The associations and their fair-share, which the quotas feed and the projects feed both read."""

from collections.abc import Callable

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client import Cluster
from fleet.providers.slurm.jobs.listing import Claims
from fleet.providers.utils.downloads import Downloads

FIRST_WITH_SHARES = 40  # API version


def read_associations(cluster: Cluster, downloads: Downloads) -> list[schemas.Association]:
    """Those of every cluster that shares the accounting."""
    return downloads.once("associations", lambda: cluster.ask(lambda source: source.associations()))


def of_this_cluster(
    cluster: Cluster, records: list[schemas.Association], jobs: Callable[[], Claims]
) -> list[schemas.Association]:
    if len({record.cluster for record in records}) <= 1:
        return records
    if not cluster.facts.get("cluster"):
        named = {job.cluster for job in jobs().counts if job.cluster}
        if len(named) != 1:
            problem = "Accounting has several clusters, and no job says yet which one this is."
            raise ProviderError(Cause.BAD_REPLY, problem)
        cluster.facts["cluster"] = named.pop()
    return [record for record in records if record.cluster == cluster.facts["cluster"]]


def read_shares(cluster: Cluster, downloads: Downloads) -> list[schemas.Share]:
    """Empty where slurmrestd is too old to give them, and there are no commands."""
    if cluster.has_commands:
        return downloads.once("shares", cluster.commands.shares)
    return downloads.once("shares", cluster.rest.shares) if cluster.api >= FIRST_WITH_SHARES else []


def fair_share_factors(shares: list[schemas.Share]) -> dict[schemas.Holder, float]:
    """0 is what Slurm gives where it works out none: for accounts under Fair Tree, and for all under priority/basic."""
    given = {share.holder: schemas.number_at(share.fairshare, "factor") for share in shares}
    worked_out = any(given.values())
    return {
        holder: factor
        for holder, factor in given.items()
        if factor is not None and 0 <= factor <= 1 and (factor or (holder.user and worked_out))
    }
