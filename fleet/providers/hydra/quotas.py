"""Workspace quotas, and setting them. Their unit is not published, so they are plain numbers."""

from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Ability, Evidence, Order, Param, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import wire
from fleet.providers.hydra.api import ADMIN
from fleet.providers.hydra.places import Installation
from fleet.providers.json_api import Records
from fleet.providers.reports import QuotaListing, QuotaReport
from fleet.providers.utils.text import parse_time

PATH = f"{ADMIN}/workspace-quotas"
CYCLES = {"REFRESH_CYCLE_DAY": "day", "REFRESH_CYCLE_WEEK": "week", "REFRESH_CYCLE_MONTH": "month"}


def _read(hydra: Installation, workspace: int | None = None) -> Records[QuotaReport]:
    def convert(item: wire.Quota) -> QuotaReport | None:
        wanted = hydra.wants("workspaces", item.workspace) and workspace in (None, item.workspace)
        return _report(item, names.get(item.workspace, "")) if wanted else None

    names = hydra.workspaces
    raws = hydra.api.records(PATH, workspace=workspace)
    return Records[QuotaReport]().read(raws, wire.Quota, convert, lambda plain: f"workspace/{plain['workspace']}")


def quota_listing(hydra: Installation) -> QuotaListing:
    records = _read(hydra)
    records.complete &= bool(records.items)  # a reply that lacks its list looks like an empty one
    return QuotaListing(quotas=records.items, **records.caveats())


def _report(item: wire.Quota, project: str) -> QuotaReport:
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


def abilities(quota: QuotaReport) -> dict[str, Ability]:
    if "workspace" not in quota.ref:  # a file storage
        return {}
    total = Param("quota", "integer", "Quota", "The new total, in Hydra's own unit.", max(0, quota.ref["quota"]))
    unlimited = Param("unlimited", "flag", "Unlimited", "The total then does not apply.", quota.unlimited)
    choices = tuple((cycle, f"Each {cycle}") for cycle in CYCLES.values())
    cycle = Param("cycle", "choice", "Refresh cycle", initial=quota.ref["cycle"] or None, choices=choices)
    return {
        "set_quota": Ability(
            consequence="This replaces the workspace's quota. Hydra does not publish its unit, which may be money.",
            params=(total, unlimited),
        ),
        "set_cycle": Ability(consequence="This changes how often the workspace's quota is refreshed.", params=(cycle,)),
    }


def _fresh(hydra: Installation, quota: QuotaReport) -> QuotaReport:
    records = _read(hydra, quota.ref["workspace"])
    if not records.items:
        raise ProviderError(Cause.NOT_FOUND, next(iter(records.notices), "Hydra no longer lists this quota."))
    return records.items[0]


def plan(hydra: Installation, order: Order, quota: QuotaReport) -> Plan:
    path = f"{PATH}/{_fresh(hydra, quota).ref['workspace']}"
    body: dict[str, Any]
    expect: dict[str, Any]
    if order.verb == "set_cycle":
        expect = {"cycle": order.params["cycle"]}
        path, body = f"{path}/refresh-cycle", {"refreshCycle": f"REFRESH_CYCLE_{expect['cycle'].upper()}"}
    else:
        total, unlimited = order.params["quota"], bool(order.params.get("unlimited"))
        expect = {"unlimited": True} if unlimited else {"unlimited": False, "quota": total}
        body = {"quota": str(total), "unlimitedQuota": unlimited}

    def send() -> str:
        hydra.quoting_api.call("PUT", path, json=body)
        return "Accepted."

    return Plan(send, expect)


def check(hydra: Installation, order: Order, quota: QuotaReport, expect: Mapping[str, Any]) -> Evidence:
    fresh = _fresh(hydra, quota)
    if order.verb == "set_cycle":
        message = f"It is refreshed {fresh.window}." if fresh.window else "It has no refresh cycle."
    else:
        message = "The quota is unlimited." if fresh.unlimited else f"The quota is {fresh.ref['quota']:,}."
    done = all(fresh.ref[name] == value for name, value in expect.items())
    return Evidence(done or None, message, quotas=[fresh])
