"""ResourceQuotas: their GPU limits, and the other limits that can hold a GPU job back."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import msgspec

from fleet.providers.json_api import Records
from fleet.providers.kubernetes import schemas
from fleet.providers.kubernetes.client import Cluster
from fleet.providers.kubernetes.schemas import Amounts, GpuResources, amounts, unit_of
from fleet.providers.reports import QuotaListing, QuotaReport

_GIB = 2**30
_OTHER_LIMITS = {
    "pods": ("Pods at once", "pods", 1),
    "count/pods": ("Pods, with ended ones", "pods", 1),
    "cpu": ("CPU requests", "CPUs", 1),
    "requests.cpu": ("CPU requests", "CPUs", 1),
    "limits.cpu": ("CPU limits", "CPUs", 1),
    "memory": ("Memory requests", "GiB", _GIB),
    "requests.memory": ("Memory requests", "GiB", _GIB),
    "limits.memory": ("Memory limits", "GiB", _GIB),
}


@dataclass(frozen=True)
class Quota:
    meta: schemas.Meta
    hard: Amounts
    used: Amounts
    scope: str  # which pods it applies to, if not to all


def decode_quotas(raws: Iterable[msgspec.Raw]) -> Records[Quota]:
    return Records[Quota]().read(raws, schemas.ResourceQuota, _quota, lambda raw: raw["metadata"]["name"])


def _quota(record: schemas.ResourceQuota) -> Quota:
    terms = [
        " ".join(map(str, [term.get("scopeName"), term.get("operator"), *term.get("values", ())]))
        for term in record.spec.scope_selector.get("matchExpressions", ())
    ]
    hard = amounts(record.status.hard or record.spec.hard)
    return Quota(record.metadata, hard, amounts(record.status.used), ", ".join(record.spec.scopes + terms))


def is_gpu_limit(entry: str, gpus: GpuResources) -> bool:
    return entry.startswith("requests.") and entry.removeprefix("requests.") in gpus


def quota_key(namespace: str, quota: str, entry: str, gpus: GpuResources) -> str:
    """Empty for a limit that is not shown."""
    return f"{namespace}/{quota}/{entry}" if entry in _OTHER_LIMITS or is_gpu_limit(entry, gpus) else ""


def read_quotas(cluster: Cluster) -> Records[Quota]:
    return cluster.downloads.once("quotas", lambda: decode_quotas(cluster.list_watched("resourcequotas")))


def limited_namespaces(cluster: Cluster, quotas: Iterable[Quota]) -> set[str]:
    return {quota.meta.namespace for quota in quotas if any(is_gpu_limit(entry, cluster.gpus) for entry in quota.hard)}


def list_quotas(cluster: Cluster, in_use: Collection[str]) -> QuotaListing:
    """`in_use`: the namespaces that have GPU jobs."""
    records = read_quotas(cluster)
    limited = limited_namespaces(cluster, records.items)
    relevant = {*limited, *in_use, *cluster.namespaces}
    reports = [
        _quota_report(quota, entry, key)
        for quota in records.items
        if quota.meta.namespace in relevant
        for entry in quota.hard
        if (key := quota_key(quota.meta.namespace, quota.meta.name, entry, cluster.gpus))
    ]
    if records.notices:  # the skipped one may hold any limit
        return QuotaListing(quotas=reports, complete=False, notices=records.notices)
    watched = set(cluster.namespaces or in_use)
    return QuotaListing(quotas=reports + [_unlimited_report(namespace) for namespace in sorted(watched - limited)])


def _quota_report(quota: Quota, entry: str, key: str) -> QuotaReport:
    noun = f"{unit_of(entry)}s"
    title, unit, size = _OTHER_LIMITS.get(entry, (f"{noun} at once", noun, 1))
    details = {"ResourceQuota": quota.meta.name, "Resource": entry, "Use": "Counts waiting pods too"}
    return QuotaReport(
        key=key,
        subject=quota.meta.namespace,
        scope="namespace",
        project=quota.meta.namespace,
        title=f"{title} ({quota.scope})" if quota.scope else title,
        unit=unit,
        limit=float(quota.hard[entry] / size),
        used=float(quota.used[entry] / size) if entry in quota.used else None,
        details=details,
        ref={"scoped": True} if quota.scope else {},
    )


def _unlimited_report(namespace: str) -> QuotaReport:
    return QuotaReport(
        key=namespace,
        subject=namespace,
        scope="namespace",
        project=namespace,
        title="GPUs at once",
        unit="GPUs",
        unlimited=True,
        details={"ResourceQuota": "None limits GPUs in this namespace"},
    )
