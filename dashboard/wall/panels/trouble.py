"""Faults and alerts, the gravest first."""

from dataclasses import dataclass
from datetime import datetime

from dashboard.pages.live import Context
from dashboard.wall.panels import MOST_ROWS
from dashboard.wall.scope import Scope
from fleet.metrics.meanings import meaning
from fleet.models import Fault, Provider, Severity
from fleet.providers.registry import kinds
from fleet.providers.reports import NodeState
from fleet.search import OUT_OF_SERVICE


@dataclass(frozen=True)
class Trouble:
    grave: bool
    title: str
    about: str
    since: datetime | None


def alerts_panel(scope: Scope) -> Context:
    found = [*_faults(scope), *_incidents(scope), *_nodes_out(scope)]
    found.sort(key=lambda item: (not item.grave, -item.since.timestamp() if item.since else 0))
    return {
        "rows": found[:MOST_ROWS],
        "total": len(found),
        "grave": any(item.grave for item in found),
        "all_current": bool(scope.sources) and not scope.stale,
    }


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
