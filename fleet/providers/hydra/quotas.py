"""Workspace quotas, and the capacity of file storages."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from fleet.providers.hydra import schemas
from fleet.providers.hydra.client import ADMIN_API, Installation, Place, redact
from fleet.providers.hydra.schemas import nonempty_details
from fleet.providers.json_api import Records
from fleet.providers.reports import QuotaListing, QuotaReport
from fleet.providers.utils.text import parse_time

QUOTAS_PATH = f"{ADMIN_API}/workspace-quotas"
CYCLES = {"REFRESH_CYCLE_DAY": "day", "REFRESH_CYCLE_WEEK": "week", "REFRESH_CYCLE_MONTH": "month"}

_QUANTITY = re.compile(r"(\d{1,19}(?:\.\d+)?) ?(?:([kKMGTPE])(i?)B?)?")


# Workspace quotas. Their unit is not published, so they are plain numbers


def read_quotas(hydra: Installation, workspace: int | None = None) -> Records[QuotaReport]:
    def convert(item: schemas.Quota) -> QuotaReport | None:
        wanted = hydra.wants("workspaces", item.workspace) and workspace in (None, item.workspace)
        return _quota_report(item, names.get(item.workspace, "")) if wanted else None

    names = hydra.workspaces
    raws = hydra.client.records(QUOTAS_PATH, workspace=workspace)
    return Records[QuotaReport]().read(raws, schemas.Quota, convert, lambda plain: f"workspace/{plain['workspace']}")


def list_quotas(hydra: Installation) -> QuotaListing:
    records = read_quotas(hydra)
    records.complete &= bool(records.items)  # a reply that lacks its list looks like an empty one
    return QuotaListing(quotas=records.items, **records.caveats())


def _quota_report(item: schemas.Quota, project: str) -> QuotaReport:
    cycle = CYCLES.get(item.refresh_cycle, "")
    return QuotaReport(
        key=f"workspace/{item.workspace}",
        subject=item.workspace_name or project or f"workspace {item.workspace}",
        scope="workspace",
        title="Quota",
        limit=None if item.unlimited_quota or item.quota < 0 else float(item.quota),
        unlimited=item.unlimited_quota,
        used=None if item.used_quota < 0 else float(item.used_quota),
        accumulates=True,
        falls=bool(cycle) and not parse_time(item.next_refresh_time),
        window=cycle and f"each {cycle}",
        resets_at=parse_time(item.next_refresh_time),
        project=project,
        # What `allocatedQuota` means is not published, so it is not taken from what is left.
        details={"Allocated": f"{item.allocated_quota:,}"},
        ref={"workspace": item.workspace, "quota": item.quota, "unlimited": item.unlimited_quota, "cycle": cycle},
    )


# File storages: the platform's under the admin routes, and each workspace's own


def read_storages(hydra: Installation) -> Records[tuple[Place, schemas.Storage]]:
    records: Records[tuple[Place, schemas.Storage]] = Records()
    answers = hydra.read_each(
        hydra.places, lambda client, place: client.records(f"{place.prefix}/filesstorages", cluster=place.cluster)
    )
    for place, raws in answers:
        records.read(
            raws, schemas.Storage, partial(_located_storage, hydra, place), partial(_unreadable_storage_key, place)
        )
    # One that several lists have counts once, under the admin routes if they have it.
    unique: dict[object, tuple[Place, schemas.Storage]] = {}
    for place, item in sorted(records.items, key=lambda pair: pair[0].workspace or 0):
        unique.setdefault((place.cluster, item.name, item.pvc_namespace, item.create_time), (place, item))
    records.items = list(unique.values())
    return records


def _located_storage(hydra: Installation, place: Place, item: schemas.Storage) -> tuple[Place, schemas.Storage] | None:
    return None if hydra.is_elsewhere(item.cluster, place) else (replace(place, storage=item.name), item)


def storage_id(place: Place) -> str:
    return "/".join(str(part) for part in (place.cluster, place.workspace, place.storage) if part)


def _unreadable_storage_key(place: Place, plain: Any) -> str:
    return f"storage/{storage_id(replace(place, storage=plain['name']))}"


def list_storages(hydra: Installation) -> QuotaListing:
    records = read_storages(hydra)
    records.complete &= bool(hydra.workspaces) and not hydra.missed
    records.notices += hydra.notices()
    return QuotaListing(quotas=[_storage_report(hydra, *pair) for pair in records.items], **records.caveats())


def _storage_report(hydra: Installation, place: Place, item: schemas.Storage) -> QuotaReport:
    status = item.status or schemas.StorageStatus()
    workspace = "" if place.workspace is None else hydra.workspaces[place.workspace]
    limit, unit = parse_capacity(item.capacity)
    return QuotaReport(
        key=f"storage/{storage_id(place)}",
        subject=f"{item.name} on {place.cluster}",
        scope="file storage",
        title="Capacity",
        unit=unit,
        limit=limit,
        project=workspace,
        details=nonempty_details(
            {
                "Status": status.phase.removeprefix("PvcPhase") or "Unknown",
                "Reason": redact(status.reason),
                "Storage server": status.storage_server and status.storage_server.phase,
                "Capacity": item.capacity,
                "Workspace": workspace,
                "Storage class": item.storage_class_name,
            }
        ),
    )


def parse_capacity(text: str) -> tuple[float | None, str]:
    """In GiB where the text has a Kubernetes suffix. A bare number's unit is not published."""
    if not (match := _QUANTITY.fullmatch(text)):
        return None, ""
    number, prefix, binary = match.groups()
    if not prefix:
        return float(number), ""
    return float(number) * (1024 if binary else 1000) ** ("KMGTPE".index(prefix.upper()) + 1) / 2**30, "GiB"
