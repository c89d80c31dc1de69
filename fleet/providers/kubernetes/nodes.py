"""Node reports. Kubernetes keeps no count of what a node has given out, so it is summed over the pods."""

from collections import defaultdict
from fractions import Fraction
from math import ceil

import msgspec

from fleet.providers.json_api import Records
from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.api import MANAGER
from fleet.providers.kubernetes.cards import Bank
from fleet.providers.kubernetes.cluster import Cluster, unless_forbidden
from fleet.providers.kubernetes.machines import Machine
from fleet.providers.kubernetes.quantities import MAX_COUNT, MIB, Amounts, plural, words
from fleet.providers.reports import GpuReport, GpuState, NodeListing, NodeReport, NodeState

CORDON_REASON = "gpudeck/cordon-reason"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
PARTLY_SEEN = "The token may not list the pods of all namespaces, so it is not known which GPUs are free."

_TROUBLES = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")
_LEAST = (("pods", 1, "room for a pod"), ("cpu", Fraction(1, 10), "CPU"), ("memory", 256 * MIB, "memory"))


class Loads:
    """What the pods on each node ask for."""

    def __init__(self, cluster: Cluster, selector: str = UNFINISHED) -> None:
        raws = unless_forbidden(lambda: cluster.api.items("pods", fieldSelector=selector))
        self.partial = raws is None
        if raws is None:
            raws = cluster.watched("pods", fieldSelector=selector)
        self.records = Records[tuple[str, Amounts]]().read(
            raws, wire.Pod, lambda pod: (pod.spec.node_name, pod.spec.requests), _node_of
        )
        self.by_node: dict[str, dict[str, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
        for node, requests in self.records.items:
            for resource, amount in {**requests, "pods": Fraction(1)}.items():
                self.by_node[node][resource] += amount

    def whole(self, node: str) -> bool:
        return not self.partial and self.records.complete and node not in self.records.unreadable


def _node_of(raw: dict[str, dict[str, str]]) -> str:
    return raw["spec"].get("nodeName") or "on no node"


def node_listing(cluster: Cluster) -> NodeListing:
    machines, loads = cluster.machines(), Loads(cluster)
    listing = NodeListing(nodes=[], **machines.caveats())
    listing.notices += loads.records.notices + ([PARTLY_SEEN] if loads.partial else [])
    for machine in machines.items:
        if machine.banks:
            listing.nodes.append(node_report(cluster, machine, loads))
        if any(bank.cards is None for bank in machine.banks):
            listing.notices.append(
                f"{machine.name} offers more units than it can have cards, and no label counts them."
            )
    return listing


def read_node(cluster: Cluster, name: str) -> NodeReport | None:
    machine = cluster.machine(name)
    if machine is None:
        return None
    report = node_report(cluster, machine, Loads(cluster, f"{UNFINISHED},spec.nodeName={name}"))
    # Not in listings, where every heartbeat would count as a change.
    meta = machine.node.metadata
    return msgspec.structs.replace(report, ref={**report.ref, "uid": meta.uid, "version": meta.resource_version})


def node_report(cluster: Cluster, machine: Machine, loads: Loads) -> NodeReport:
    node, room = machine.node, machine.allocatable
    used, whole = loads.by_node[machine.name], loads.whole(machine.name)
    ready = next((item for item in node.status.conditions or () if item.type == "Ready"), None)
    standing = "Ready" if ready and ready.status == "True" else "NotReady" if ready else "Unknown"
    report = NodeReport(
        name=machine.name,
        state=NodeState.UP,
        native_state=standing + (",SchedulingDisabled" if node.spec.unschedulable else ""),
        cpus_total=_figure(room.get("cpu")),
        cpus_allocated=_figure(used["cpu"]) if whole else None,
        mem_total_mib=_figure(room.get("memory"), MIB),
        mem_allocated_mib=_figure(used["memory"], MIB) if whole else None,
        indexed=False,
        gpus_counted=all(bank.cards is not None for bank in machine.banks),
        details=_details(machine, used, whole),
        ref={"cordoned": node.spec.unschedulable},
    )
    taken = sum(used[resource] for resource in machine.capacity)
    if whole:
        full = taken >= sum(machine.offered.values())
        report.state = NodeState.IDLE if not taken else NodeState.ALLOCATED if full else NodeState.MIXED
    _take_out_of_service(cluster, machine, ready, report, busy=bool(taken) or not whole)
    if not report.unavailable:
        short = (what for name, least, what in _LEAST if name in room and room[name] - used[name] < least)
        report.unavailable = next((f"No {what} is left on the node" for what in short), "")
    spare = GpuState.UNAVAILABLE if report.unavailable else GpuState.FREE
    slots = [(bank.model, state) for bank in machine.banks for state in _states(machine, bank, used, spare)]
    if not report.unavailable and not any(state is GpuState.FREE for _, state in slots):
        missing = any(state is GpuState.UNAVAILABLE for _, state in slots)
        report.unavailable = "The device plugin does not offer all of its GPUs" if missing else ""
    unsure = () if whole else (GpuState.FREE,)
    report.gpus = tuple(
        GpuReport(index, model, GpuState.UNKNOWN if state in unsure else state)
        for index, (model, state) in enumerate(slots)
    )
    return report


def _figure(amount: Fraction | None, unit: int = 1) -> int | None:
    return None if amount is None or amount / unit > MAX_COUNT else ceil(amount / unit)


def _take_out_of_service(
    cluster: Cluster, machine: Machine, ready: wire.Condition | None, report: NodeReport, busy: bool
) -> None:
    node = machine.node
    trouble = next(filter(None, map(node.status.condition, _TROUBLES)), None)
    tolerated = words(cluster.config["tolerated_taints"])
    barring = [
        str(taint)
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule" and taint.key not in cluster.gpus and taint.key not in tolerated
    ]
    if node.spec.unschedulable:
        report.reason_by, report.reason_at = machine.cordon
        # The note outlives our cordon if someone else lifts that.
        ours = node.metadata.annotations.get(CORDON_REASON) if report.reason_by == MANAGER else ""
        report.state = NodeState.DRAINING if busy else NodeState.DRAINED
        report.reason, report.unavailable = ours or "Cordoned", "The node is cordoned"
    elif trouble:
        report.reason, report.reason_at = trouble.message or trouble.type, trouble.at
        report.unavailable = f"The node reports {trouble.type}"
    elif barring:
        report.state, report.reason = NodeState.RESERVED, f"Tainted {', '.join(barring)}"
        report.unavailable = "Only pods that tolerate its taints can use the node"
    if ready is None:
        report.state, report.unavailable = NodeState.UNKNOWN, "The node's state is not known"
    elif ready.status != "True":
        report.state, report.unavailable = NodeState.DOWN, "The node is not ready"
        if not node.spec.unschedulable:
            report.reason, report.reason_at = ready.message or ready.reason, ready.at


def _states(machine: Machine, bank: Bank, used: Amounts, spare: GpuState) -> list[GpuState]:
    cards = bank.cards or 0
    units = sum(machine.capacity.get(resource, 0) for resource in bank.resources)
    offered = sum(machine.offered.get(resource, 0) for resource in bank.resources)
    taken = ceil(sum(used[resource] for resource in bank.resources))
    # A broken card takes all of its parts with it. Parts in use may each lie on a different card.
    sound = (cards * offered // units if units else 0) if bank.part else min(cards, offered)
    busy = min(cards, taken)
    left = max(0, sound - busy)
    return [GpuState.ALLOCATED] * busy + [spare] * left + [GpuState.UNAVAILABLE] * (cards - busy - left)


def _details(machine: Machine, used: Amounts, whole: bool) -> dict[str, str]:
    node, details = machine.node, {}
    for bank in machine.banks:
        for resource in bank.resources:
            offered = plural(machine.offered.get(resource, 0), bank.part or "GPU")
            text = f"{ceil(used[resource]):,} of {offered} in use" if whole else offered
            under = "an unknown number of GPUs" if bank.cards is None else plural(bank.cards, "GPU")
            details[resource] = f"{text}, on {under}" if bank.part else text
    details["Conditions"] = ", ".join(f"{item.type}={item.status}" for item in node.status.conditions or ())
    details["Taints"] = ", ".join(map(str, node.spec.taints))
    details["Kubelet"] = node.status.node_info.kubelet_version
    return {label: text for label, text in details.items() if text}
