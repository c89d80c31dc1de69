"""The projects feed: the namespaces that have to do with GPUs. Most of a cluster's others hold its own machinery."""

from collections.abc import Collection

from fleet.providers.json_api import Records
from fleet.providers.kubernetes import schemas
from fleet.providers.kubernetes.client import Cluster, none_if_forbidden
from fleet.providers.kubernetes.quotas import limited_namespaces, read_quotas
from fleet.providers.reports import ProjectListing, ProjectReport

DESCRIPTION = "kubernetes.io/description"
_HAVE_HAD_WORK = "gpu_namespaces"  # among the facts


def list_projects(cluster: Cluster, in_use: Collection[str]) -> ProjectListing:
    """`in_use`: the namespaces that have GPU jobs now. Nobody is a member: roles name logins, and not jobs' owners."""
    quotas = none_if_forbidden(lambda: read_quotas(cluster)) or Records()
    raws = none_if_forbidden(lambda: cluster.client.items("namespaces")) or []
    existing = Records[schemas.Meta]().read(
        raws, schemas.Namespace, lambda item: item.metadata, lambda raw: raw["metadata"]["name"]
    )
    descriptions = {meta.name: meta.annotations.get(DESCRIPTION, "") for meta in existing.items}
    # One that has had work stays a project for as long as it is seen to exist.
    worked = {*in_use, *(descriptions.keys() | existing.unreadable) & set(cluster.facts.get(_HAVE_HAD_WORK, ()))}
    cluster.facts[_HAVE_HAD_WORK] = sorted(worked)
    names = set(cluster.namespaces) or worked | limited_namespaces(cluster, quotas.items)
    reports = [
        ProjectReport(name=name, kind="namespace", description=descriptions.get(name, ""))
        for name in sorted(names - existing.unreadable)
    ]
    notices = quotas.notices + existing.notices
    return ProjectListing(projects=reports, complete=not notices, notices=notices)
