"""Faults and alerts, the gravest first."""

from dataclasses import dataclass
from datetime import datetime

from dashboard.alerts import models as alerts
from dashboard.pages.live import Context
from dashboard.wall.panels import MOST_ROWS
from dashboard.wall.scope import Scope
from fleet.metrics.meanings import meaning
from fleet.models import Fault, Provider, Severity
from fleet.providers.registry import kinds
from fleet.providers.reports import NodeState
from fleet.search import OUT_OF_SERVICE

# The panel has these from the fleet itself, without an alert's delay; a stale provider has the banner.
_SHOWN_ALREADY = ("gpu_fault", "node_down", "provider_stale")


@dataclass(frozen=True)
class Trouble:
    grave: bool
    title: str
    about: str
    since: datetime | None


def alerts_panel(scope: Scope) -> Context:
    found = [*_faults(scope), *_incidents(scope), *_nodes_out(scope), *_alerts(scope)]
    found.sort(key=lambda item: (not item.grave, -item.since.timestamp() if item.since else 0))
    return {
        "rows": found[:MOST_ROWS],
        "total": len(found),
        "grave": any(item.grave for item in found),
        "all_current": bool(scope.sources) and not scope.stale,
    }


def _alerts(scope: Scope) -> list[Trouble]:
    found = alerts.Alert.objects.open().unsilenced().exclude(kind__in=_SHOWN_ALREADY).order_by("pk")
    if not scope.everything:  # one with no provider, such as a budget's, is about the whole fleet
        found = found.filter(provider__in=scope.names)
    rows = found.values_list("severity", "anonymous_title" if scope.hide_names else "title", "unknown", "raised_at")
    return [
        Trouble(severity == alerts.Severity.CRITICAL, title, "No current data" if unknown else "", since)
        for severity, title, unknown, since in rows
    ]


def _faults(scope: Scope) -> list[Trouble]:
    names = {node.machine_id: node.name for node in scope.nodes}
    return [
        Trouble(
            fault.severity == Severity.FAULT,
            f"GPU {fault.gpu_index} of {names[fault.machine_id]} has a {fault.severity}",
            meaning(fault.kind, fault.code).title,
            fault.seen_at,
        )
        for fault in Fault.objects.filter(ended_at=None).order_by("pk")
        if fault.machine_id in names
    ]


def _nodes_out(scope: Scope) -> list[Trouble]:
    return [
        Trouble(
            node.state == NodeState.DOWN,
            f"The state of {node} is not known" if node.state == NodeState.UNKNOWN else f"{node} is {node.state}",
            "" if scope.hide_names else node.reason[:120],
            node.reason_at,
        )
        for node in scope.nodes
        if node.state in OUT_OF_SERVICE
    ]


def _incidents(scope: Scope) -> list[Trouble]:
    return [
        Trouble(item.grave, f"{provider} reports an incident", "" if scope.hide_names else item.title, item.started_at)
        for provider in Provider.objects.filter(pk__in=scope.names, kind__in=kinds())
        for item in provider.offline_adapter().incidents()
    ]
