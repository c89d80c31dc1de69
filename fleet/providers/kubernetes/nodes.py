"""Nodes and their GPUs. Kubernetes keeps no count of what a node has given out, so that is summed over the pods."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from fractions import Fraction
from math import ceil

import msgspec

from fleet.providers.json_api import Records
from fleet.providers.kubernetes import schemas
from fleet.providers.kubernetes.client import FIELD_MANAGER, Cluster, none_if_forbidden
from fleet.providers.kubernetes.schemas import (
    MAX_COUNT,
    MIB,
    Amounts,
    GpuResources,
    amounts,
    mig_profile,
    parse_time,
    plural,
    split_setting,
)
from fleet.providers.reports import GpuReport, GpuState, NodeListing, NodeReport, NodeState

MAX_CARDS = 128  # more units than this on one node are not cards

_MODEL_LABELS = (".product", ".product-name")
_GKE_MODEL = "cloud.google.com/gke-accelerator"
_GKE_REPLICAS = "cloud.google.com/gke-max-shared-clients-per-gpu"
_GKE_PROFILE = "cloud.google.com/gke-gpu-partition-size"

CORDON_REASON = "gpudeck/cordon-reason"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
PODS_PARTLY_LISTED = "The token may not list the pods of all namespaces, so it is not known which GPUs are free."

_PROBLEM_CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")
# With less than this left on a node no pod can start, so its spare GPUs are not free.
_MINIMUM_ROOM = (("pods", 1, "room for a pod"), ("cpu", Fraction(1, 10), "CPU"), ("memory", 256 * MIB, "memory"))


# The physical cards behind what a node advertises, which may be MIG slices or time-sliced shares of them


@dataclass(frozen=True)
class CardGroup:
    """Cards that are offered together."""

    resources: tuple[str, ...]
    cards: int | None
    model: str
    part: str = ""  # what one unit is, where it is not a whole card
    profile: str = ""  # of its MIG slices, where the resource's name does not give it
    label: tuple[str, str] | None = None  # the node's label that names the model


def _card_groups(labels: Mapping[str, str], capacity: Mapping[str, int]) -> list[CardGroup]:
    """`capacity` has the node's GPU resources that are above zero."""
    by_family: dict[str, dict[str, int]] = {}
    for resource, units in capacity.items():
        family = "nvidia.com/gpu" if mig_profile(resource) else resource.removesuffix(".shared")
        by_family.setdefault(family, {})[resource] = units
    return [
        replace(group, label=_model_label(labels, family))
        for family, units in by_family.items()
        for group in _family_groups(labels, family, units)
    ]


def _model_label(labels: Mapping[str, str], family: str) -> tuple[str, str] | None:
    keys = (*(family + end for end in _MODEL_LABELS), _GKE_MODEL)
    return next(((key, labels[key]) for key in keys if key in labels), None)


def _family_groups(labels: Mapping[str, str], family: str, capacity: Mapping[str, int]) -> list[CardGroup]:
    _, model = _model_label(labels, family) or ("", "")
    stated = _label_number(labels, f"{family}.count")
    replicas = _label_number(labels, f"{family}.replicas") or _label_number(labels, _GKE_REPLICAS) or 1
    slices = {name: units for name, units in capacity.items() if mig_profile(name)}
    whole = tuple(name for name in capacity if name not in slices) or (family,)
    units = sum(capacity.get(name, 0) for name in whole)
    # With MIG's "single" strategy, the plain resource and the count label both count slices.
    card, _, profile = model.removesuffix("-SHARED").partition("-MIG-")
    if profile := mig_profile(f"/mig-{profile or labels.get(_GKE_PROFILE, '')}"):
        cards = ceil((stated or units / replicas) / _slices_per_card(card, profile))
        return [replace(_card_group(whole, cards, f"{card} MIG", "MIG slice"), profile=profile)]
    # Once shares have a name of their own, what keeps the plain name is whole cards.
    renamed = capacity.get(f"{family}.shared", 0)
    cards = units - renamed + ceil(renamed / replicas) if renamed else ceil(units / replicas)
    if stated:
        cards = min(cards, stated) if slices else stated if units > stated or not units else max(stated, cards)
    groups = [_card_group(whole, cards, model, "share" if units > cards else "")] if cards else []
    if slices:
        least = ceil(sum(_cards_under(labels, model, name, number) for name, number in slices.items()) - 1e-9)
        groups.append(
            _card_group(tuple(slices), stated - cards if stated > cards else least, f"{model} MIG", "MIG slice")
        )
    return groups


def _card_group(resources: tuple[str, ...], cards: int, model: str, part: str) -> CardGroup:
    if cards > MAX_CARDS:
        return CardGroup(resources, None, model.strip(), part or "unit")
    return CardGroup(resources, cards, model.strip(), part)


def _label_number(labels: Mapping[str, str], name: str) -> int:
    text = labels.get(name, "")
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else 0


def _compute_slices(model: str) -> int:
    return 4 if re.search(r"\bA30\b|RTX-PRO", model, re.IGNORECASE) else 7


def slice_share(profile: str, model: str) -> float:
    return min(1, int(profile[0]) / _compute_slices(model))


def _slices_per_card(model: str, profile: str) -> int:
    compute, memory = (max(1, int(number)) for number in re.findall(r"[0-9]+", profile))
    card_memory = re.search(r"([0-9]{1,4})GB", model, re.IGNORECASE)
    most = _compute_slices(model) // compute
    return max(1, min(most, int(card_memory[1]) // memory) if card_memory else most)


def _cards_under(labels: Mapping[str, str], model: str, resource: str, units: int) -> float:
    replicas = _label_number(labels, f"{resource.removesuffix('.shared')}.replicas") or 1
    return units / replicas * int(mig_profile(resource)[0]) / _compute_slices(model)


# What a node's own record says


@dataclass(frozen=True)
class Machine:
    node: schemas.Node
    capacity: dict[str, int]  # by GPU resource
    offered: dict[str, int]  # the healthy ones among them
    allocatable: Amounts
    groups: list[CardGroup]

    @property
    def name(self) -> str:
        return self.node.metadata.name

    @property
    def cordon(self) -> tuple[str, datetime | None]:
        """The program that cordoned it, and when. Only the server's record of who wrote which field has these."""
        writers = [item for item in self.node.metadata.managed_fields if "f:unschedulable" in item.written.spec]
        return (writers[0].manager, parse_time(writers[0].time)) if writers else ("", None)

    def group(self, resource: str) -> CardGroup | None:
        return next((group for group in self.groups if resource in group.resources), None)

    def share(self, resource: str) -> float | None:
        """How much of a card one unit of the resource is. None where the labels do not say."""
        group, labels = self.group(resource), self.node.metadata.labels
        if group is None or group.cards is None:
            return None
        family, renamed = resource.removesuffix(".shared"), resource.endswith(".shared")
        replicas = _label_number(labels, f"{family}.replicas") or _label_number(labels, _GKE_REPLICAS)
        if renamed and replicas < 2:
            return None
        if not renamed and (not group.part or f"{family}.shared" in self.capacity):
            replicas = 1
        if profile := mig_profile(resource) or group.profile:
            return slice_share(profile, group.model) / (replicas or 1)
        if replicas > 1 or not group.part or len(group.resources) > 1:
            return 1 / (replicas or 1)
        return group.cards / self.capacity[resource]


def list_machines(cluster: Cluster) -> Records[Machine]:
    machines = Records[Machine]().read(
        cluster.downloads.once("nodes", lambda: cluster.client.items("nodes")),
        schemas.Node,
        lambda node: _machine_of(node, cluster.gpus),
        lambda raw: raw["metadata"]["name"],
    )
    ages = sorted((item.node.metadata.creation_timestamp or "", item.node.metadata.uid) for item in machines.items)
    cluster.facts["oldest_nodes"] = [uid for _, uid in ages[:8]]  # they identify the cluster
    return machines


def find_machine(cluster: Cluster, name: str) -> Machine | None:
    node = cluster.client.one("nodes", "", name, schemas.Node)
    return _machine_of(node, cluster.gpus) if node else None


def _machine_of(node: schemas.Node, gpus: GpuResources) -> Machine:
    labels, allocatable = node.metadata.labels, amounts(node.status.allocatable)
    capacity = gpus.among(allocatable | amounts(node.status.capacity))
    groups = _card_groups(labels, capacity)
    if not groups and "nvidia.com/gpu" in gpus:  # its device plugin may be down
        groups = [group for group in _family_groups(labels, "nvidia.com/gpu", {}) if group.cards]
    return Machine(node, capacity, gpus.among(allocatable), allocatable, groups)


# Node reports


class PodRequests:
    """What the pods on each node ask for."""

    def __init__(self, cluster: Cluster, selector: str = UNFINISHED) -> None:
        def watched() -> list[msgspec.Raw]:
            if (listed := cluster.downloads.kept.get("pods")) is None or selector != UNFINISHED:
                return cluster.list_watched("pods", fieldSelector=selector)
            return list(filter(_may_be_unfinished, listed))  # as the jobs feed has just read them

        def everywhere() -> list[msgspec.Raw]:
            return cluster.client.items("pods", fieldSelector=selector) if cluster.namespaces else watched()

        raws = none_if_forbidden(everywhere)
        self.partial = raws is None
        if raws is None:
            raws = watched()
        self.records = Records[tuple[str, Amounts]]().read(
            raws, schemas.Pod, lambda pod: (pod.spec.node_name, pod.spec.requests), _node_of
        )
        self.by_node: dict[str, dict[str, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
        for node, requests in self.records.items:
            for resource, amount in {**requests, "pods": Fraction(1)}.items():
                self.by_node[node][resource] += amount

    def is_complete(self, node: str) -> bool:
        return not self.partial and self.records.complete and node not in self.records.unreadable


def _may_be_unfinished(pod: msgspec.Raw) -> bool:
    try:
        return msgspec.json.decode(pod, type=schemas.PodPhase).status.phase not in ("Succeeded", "Failed")
    except (msgspec.MsgspecError, RecursionError):
        return True


def _node_of(raw: dict[str, dict[str, str]]) -> str:
    return raw["spec"].get("nodeName") or "on no node"


def list_nodes(cluster: Cluster) -> NodeListing:
    machines, requested = list_machines(cluster), PodRequests(cluster)
    listing = NodeListing(nodes=[], **machines.caveats())
    cluster.facts["models"] = _ways_to_ask(cluster, machines.items)
    listing.notices += requested.records.notices + ([PODS_PARTLY_LISTED] if requested.partial else [])
    for machine in machines.items:
        if machine.groups:
            listing.nodes.append(_node_report(cluster, machine, requested))
        if any(group.cards is None for group in machine.groups):
            listing.notices.append(
                f"{machine.name} offers more units than it can have cards, and no label counts them."
            )
    return listing


def _ways_to_ask(cluster: Cluster, machines: list[Machine]) -> dict[str, dict[str, object]]:
    """By model in lower case: its resources, the labels that select its nodes, and the taints to tolerate there."""
    having = defaultdict(list)
    for machine in machines:
        for group in machine.groups:
            having[group.model.lower()].append((machine.node, group))
    tolerated = split_setting(cluster.config["tolerated_taints"])
    found: dict[str, dict[str, object]] = {}
    for model, pairs in having.items():
        taints = {taint.key for node, _ in pairs for taint in node.spec.taints}
        found[model] = {
            "resources": sorted({resource for _, group in pairs for resource in group.resources}),
            "labels": [list(label) for label in sorted({group.label for _, group in pairs if group.label})],
            "taints": sorted(key for key in taints if key in cluster.gpus or key in tolerated),
            "part": max(group.part for _, group in pairs),
        }
    return found


def read_node(cluster: Cluster, name: str) -> NodeReport | None:
    machine = find_machine(cluster, name)
    if machine is None:
        return None
    report = _node_report(cluster, machine, PodRequests(cluster, f"{UNFINISHED},spec.nodeName={name}"))
    # Not in listings, where every heartbeat would count as a change.
    meta = machine.node.metadata
    return msgspec.structs.replace(report, ref={**report.ref, "uid": meta.uid, "version": meta.resource_version})


def _node_report(cluster: Cluster, machine: Machine, requested: PodRequests) -> NodeReport:
    node, room = machine.node, machine.allocatable
    used, whole = requested.by_node[machine.name], requested.is_complete(machine.name)
    ready = next((item for item in node.status.conditions or () if item.type == "Ready"), None)
    readiness = "Ready" if ready and ready.status == "True" else "NotReady" if ready else "Unknown"
    report = NodeReport(
        name=machine.name,
        state=NodeState.UP,
        native_state=readiness + (",SchedulingDisabled" if node.spec.unschedulable else ""),
        rack=node.metadata.labels.get(cluster.config["rack_label"], ""),
        cpus_total=_figure(room.get("cpu")),
        cpus_allocated=_figure(used["cpu"]) if whole else None,
        mem_total_mib=_figure(room.get("memory"), MIB),
        mem_allocated_mib=_figure(used["memory"], MIB) if whole else None,
        indexed=False,
        gpus_counted=all(group.cards is not None for group in machine.groups),
        details=_node_details(machine, used, whole),
        ref={"cordoned": node.spec.unschedulable},
    )
    taken = sum(used[resource] for resource in machine.capacity)
    if whole:
        full = taken >= sum(machine.offered.values())
        report.state = NodeState.IDLE if not taken else NodeState.ALLOCATED if full else NodeState.MIXED
    _mark_unavailable(cluster, machine, ready, report, busy=bool(taken) or not whole)
    if not report.unavailable:
        short = (what for name, least, what in _MINIMUM_ROOM if name in room and room[name] - used[name] < least)
        report.unavailable = next((f"No {what} is left on the node" for what in short), "")
    spare = GpuState.UNAVAILABLE if report.unavailable else GpuState.FREE
    slots = [(group.model, state) for group in machine.groups for state in _gpu_states(machine, group, used, spare)]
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


def _mark_unavailable(
    cluster: Cluster, machine: Machine, ready: schemas.Condition | None, report: NodeReport, busy: bool
) -> None:
    node = machine.node
    problem = next(filter(None, map(node.status.condition, _PROBLEM_CONDITIONS)), None)
    tolerated = split_setting(cluster.config["tolerated_taints"])
    untolerated = [
        str(taint)
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule" and taint.key not in cluster.gpus and taint.key not in tolerated
    ]
    if node.spec.unschedulable:
        report.reason_by, report.reason_at = machine.cordon
        # The annotation outlives our cordon if someone else lifts that.
        ours = node.metadata.annotations.get(CORDON_REASON) if report.reason_by == FIELD_MANAGER else ""
        report.state = NodeState.DRAINING if busy else NodeState.DRAINED
        report.reason, report.unavailable = ours or "Cordoned", "The node is cordoned"
    elif problem:
        report.reason, report.reason_at = problem.message or problem.type, problem.at
        report.unavailable = f"The node reports {problem.type}"
    elif untolerated:
        report.state, report.reason = NodeState.RESERVED, f"Tainted {', '.join(untolerated)}"
        report.unavailable = "Only pods that tolerate its taints can use the node"
    if ready is None:
        report.state, report.unavailable = NodeState.UNKNOWN, "The node's state is not known"
    elif ready.status != "True":
        report.state, report.unavailable = NodeState.DOWN, "The node is not ready"
        if not node.spec.unschedulable:
            report.reason, report.reason_at = ready.message or ready.reason, ready.at


def _gpu_states(machine: Machine, group: CardGroup, used: Amounts, spare: GpuState) -> list[GpuState]:
    cards = group.cards or 0
    units = sum(machine.capacity.get(resource, 0) for resource in group.resources)
    offered = sum(machine.offered.get(resource, 0) for resource in group.resources)
    taken = ceil(sum(used[resource] for resource in group.resources))
    # A broken card takes all of its parts with it. Parts in use may each lie on a different card.
    sound = (cards * offered // units if units else 0) if group.part else min(cards, offered)
    busy = min(cards, taken)
    left = max(0, sound - busy)
    return [GpuState.ALLOCATED] * busy + [spare] * left + [GpuState.UNAVAILABLE] * (cards - busy - left)


def _node_details(machine: Machine, used: Amounts, whole: bool) -> dict[str, str]:
    node, details = machine.node, {}
    for group in machine.groups:
        for resource in group.resources:
            offered = plural(machine.offered.get(resource, 0), group.part or "GPU")
            text = f"{ceil(used[resource]):,} of {offered} in use" if whole else offered
            under = "an unknown number of GPUs" if group.cards is None else plural(group.cards, "GPU")
            details[resource] = f"{text}, on {under}" if group.part else text
    details["Conditions"] = ", ".join(f"{item.type}={item.status}" for item in node.status.conditions or ())
    details["Taints"] = ", ".join(map(str, node.spec.taints))
    details["Kubelet"] = node.status.node_info.kubelet_version
    return {label: text for label, text in details.items() if text}
