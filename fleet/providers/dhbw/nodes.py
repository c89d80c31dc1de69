"""GPU nodes and inference machines. The platform does not say what runs on either."""

import time
from datetime import UTC, datetime
from typing import Any

import msgspec

from fleet.providers.dhbw import schemas
from fleet.providers.dhbw.client import DhbwClient
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.reports import GpuReport, GpuState, NodeListing, NodeReport, NodeState
from fleet.providers.utils.text import clean, parse_time

FLEET_PATH = "/v1/gpu/fleet"


def list_nodes(client: DhbwClient) -> NodeListing:
    fleet = client.get(FLEET_PATH, schemas.Fleet)
    records = Records[NodeReport]().read(fleet.nodes or (), schemas.Node, _node_report, lambda plain: plain["name"])
    if not fleet.nodes:  # it answers so too when it has no connection to its cluster
        records.complete, records.notices = False, ["The platform lists no GPU nodes."]
    client.facts["pools"] = [[pool.id, clean(pool.name or pool.id), pool.lend] for pool in fleet.pools or ()]
    client.facts["tiers"] = [tier.id for tier in fleet.tiers or ()]
    client.facts["classes"] = [
        [clean(item.name or item.id), clean(item.hardware), _figure(item.nodes), _figure(item.gpus)]
        for item in fleet.classes or ()
    ]
    _remember_assignments(client.facts, records)
    return NodeListing(nodes=records.items, **records.caveats())


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:g}"


def _remember_assignments(facts: dict[str, Any], records: Records[NodeReport]) -> None:
    """Taking a node out deletes its assignment, whoever does it. This keeps the last one seen, and since when."""
    old = facts.get("assignments", {})
    remembered = {name: last for name, last in old.items() if name in records.unreadable or not records.complete}
    for node in records.items:
        last, assignment = old.get(node.name), node.ref["assignment"]
        if assignment and not (last and last["assignment"] == assignment and not last.get("out")):
            remembered[node.name] = {"assignment": assignment, "at": time.time()}
        elif last:
            remembered[node.name] = last if assignment else {**last, "out": True}
    facts["assignments"] = remembered


def has_expired(assignment: schemas.Assignment) -> bool:
    until = parse_time(assignment.available_until)
    return until is not None and until < datetime.now(UTC)


def _node_report(node: schemas.Node) -> NodeReport:
    state, reason = _node_state(node)
    assignment = node.assignment
    until = parse_time(assignment.available_until) if assignment else None
    details = {
        "Pool": assignment.pool if assignment else "",
        "Tier": assignment.tier if assignment else "",
        "Suggested tier": node.suggested_tier,
        "Available until": f"{until:%Y-%m-%d %H:%M} UTC" if until else "",
        "Model run while idle": {"-": "none"}.get(assignment.gap_model, assignment.gap_model) if assignment else "",
        "Memory of each GPU": f"{node.memory_gb:.4g} GB" if node.memory_gb else "",
        "Architecture": node.arch,
    }
    return NodeReport(
        name=node.name,
        state=state,
        native_state=("ready" if node.ready else "not ready") + ("" if assignment else ", unassigned"),
        reason=reason,
        unavailable=reason,
        partitions=(node.gpu_class,) if node.gpu_class else (),
        cpus_total=round(node.cpu) or None,
        mem_total_mib=round(node.memory_gi * 1024) or None,
        gpus=tuple(GpuReport(index, node.product, GpuState.UNKNOWN) for index in range(int(node.gpus))),
        indexed=False,
        details={label: value for label, value in details.items() if value},
        ref={"assignment": msgspec.to_builtins(assignment), "suggested_tier": node.suggested_tier},
    )


def _node_state(node: schemas.Node) -> tuple[NodeState, str]:
    if node.assignment and has_expired(node.assignment):
        return NodeState.DRAINED, "The time for which it was available is over"
    if not node.ready:
        return NodeState.DOWN, "It is not ready, or is cordoned in the cluster"
    if node.assignment is None:
        return NodeState.DRAINED, "It is in no pool, so it gets no new work"
    return NodeState.UP, ""


def list_machines(client: DhbwClient) -> NodeListing:
    if (machines := client.machines()) is None:
        return NodeListing(nodes=[], complete=False, notices=["The platform gives no list of machines."])
    records = Records[NodeReport]().read(
        machines, schemas.Machine, _machine_report, lambda plain: _machine_name(plain["name"], plain["serial"])
    )
    # The field that cannot be read may be part of the name, so no machine is taken for gone.
    records.complete = not records.notices
    return NodeListing(nodes=records.items, **records.caveats())


def _machine_name(name: str, serial: str) -> str:
    """Names need not be unique, and no GPU node's can end in a bracket."""
    return clean(f"{clean(name, 100) or 'Machine'} ({serial})")


def _machine_report(machine: schemas.Machine) -> NodeReport:
    state, reason = _machine_state(machine)
    seen = parse_time(machine.last_seen)
    details = {
        "Role": "Inference machine",
        "Hardware": machine.hardware,
        "Location": machine.location,
        "Serial number": machine.serial,
        "Last seen": f"{seen:%Y-%m-%d %H:%M} UTC" if seen else "",
    }
    return NodeReport(
        name=_machine_name(machine.name, machine.serial),
        state=state,
        native_state=machine.state,
        reason=reason,
        partitions=("inference",),
        mem_total_mib=round(machine.ram_gb * 1024) or None,
        details={label: value for label, value in details.items() if value},
        ref={"serial": machine.serial, "blocked": machine.blocked},
    )


def _machine_state(machine: schemas.Machine) -> tuple[NodeState, str]:
    if machine.blocked:
        return NodeState.DRAINED, "It is blocked"
    if machine.state == "ohne Rückmeldung":
        return NodeState.DOWN, "It has stopped reporting"
    if machine.state != "aktiv":
        return NodeState.UNKNOWN, f"The platform calls it '{machine.state}'" if machine.state else ""
    if not machine.enabled:
        return NodeState.MAINTENANCE, "It is switched off for inference"
    if machine.busy:
        return NodeState.RESERVED, "Someone is working at it, so it serves no requests"
    return (NodeState.UP, "") if parse_time(machine.last_seen) else (NodeState.UNKNOWN, "It has never reported")


def read_node(client: DhbwClient, name: str) -> NodeReport | None:
    listing = list_machines(client) if name.endswith(")") else list_nodes(client)
    found = next((node for node in listing.nodes if node.name == name), None)
    if found is None and (name in listing.unreadable or not listing.complete):
        raise ProviderError(Cause.BAD_REPLY, listing.notices[0])
    return found
