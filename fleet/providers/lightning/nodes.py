"""Nodes. Lightning counts allocated GPUs by cluster, so a node's free GPUs are often not known."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, read_in_parallel
from fleet.providers.lightning import units, wire
from fleet.providers.lightning.api import Lightning
from fleet.providers.lightning.clusters import Machine, count_gpus, list_machines, read_samples
from fleet.providers.lightning.node_metrics import gpu_keys
from fleet.providers.reports import GpuReport, GpuState, NodeListing, NodeReport, NodeState

MAX_CPUS = 100_000


def list_nodes(api: Lightning, facts: dict[str, Any]) -> NodeListing:
    try:
        machines = list_machines(api, facts)
    except ProviderError as error:
        if error.cause is Cause.NOT_OFFERED and facts.get("had_nodes"):  # take them off the pages
            return NodeListing(nodes=[], notices=[str(error)])
        raise
    facts["had_nodes"] = True
    read_samples(api, machines.items)
    by_cluster = defaultdict(list)
    for machine in machines.items:
        by_cluster[machine.cluster].append(machine)
    listing = NodeListing(nodes=[], **machines.caveats())
    errors = [machine.error for machine in machines.items if machine.error]
    counts = read_in_parallel(lambda cluster: count_gpus(api, cluster), list(by_cluster))
    for members, count in zip(by_cluster.values(), counts, strict=True):
        if isinstance(count, ProviderError):
            errors.append(count)
            count = wire.ClusterSample()
        shares = _shares(count, [_capacity(machine) for machine in members])
        listing.nodes += [_report(machine, share, count) for machine, share in zip(members, shares, strict=True)]
    listing.notices += dict.fromkeys(str(error) for error in errors if error.cause not in ABSENT)
    return listing


def _capacity(machine: Machine) -> int:
    stated = units.whole(machine.node.gpu_capacity, units.MAX_GPUS)
    return max((len(gpu_keys(sample)) for _, sample in machine.samples), default=0) if stated is None else stated


def _shares(count: wire.ClusterSample, capacities: Sequence[int]) -> list[int | None]:
    """Each node's allocated GPUs, where the cluster's count leaves only one answer."""
    total, taken = sum(capacities), count.num_allocated_gpus
    if taken is None or count.num_gpus != total or not 0 <= taken <= total:
        return [None] * len(capacities)
    bounds = [(max(0, taken - (total - own)), min(own, taken)) for own in capacities]
    return [least if least == most else None for least, most in bounds]


def _report(machine: Machine, taken: int | None, count: wire.ClusterSample) -> NodeReport:
    node, total = machine.node, _capacity(machine)
    sample = machine.samples[-1][1] if machine.samples else None
    state, native_state, reason = _standing(sample, taken, total)
    unavailable = reason if native_state else ""
    spare = GpuState.UNAVAILABLE if unavailable else GpuState.FREE if sample else GpuState.UNKNOWN
    if taken is None:
        states = [GpuState.UNKNOWN] * total
    else:
        unusable = min(total - taken, max(0, (sample and sample.num_unschedulable_gpus) or 0))
        states = [GpuState.ALLOCATED] * taken + [GpuState.UNAVAILABLE] * unusable + [spare] * (total - taken - unusable)
    model = units.machine_gpus(node.instance_type)[1]
    return NodeReport(
        name=machine.name,
        state=state,
        native_state=native_state,
        reason=reason,
        unavailable=unavailable,
        partitions=(machine.cluster.id,),
        cpus_total=units.whole(node.cpu_capacity, MAX_CPUS),
        mem_total_mib=units.quantity_mib(node.memory_capacity),
        gpus=tuple(GpuReport(index, model, each) for index, each in enumerate(states)),
        indexed=False,
        details=_details(machine, sample or wire.NodeSample(), count),
    )


def _standing(sample: wire.NodeSample | None, taken: int | None, total: int) -> tuple[NodeState, str, str]:
    if sample is None:
        return NodeState.UNKNOWN, "", "Lightning AI gives no recent readings of it"
    if sample.kubelet_failure:
        return NodeState.DOWN, "kubelet failure", "Its kubelet has failed"
    if sample.unschedulable:
        return NodeState.DRAINED if taken == 0 else NodeState.DRAINING, "unschedulable", "It takes no new jobs"
    if taken is None or not total:
        return NodeState.UP, "", ""
    return NodeState.ALLOCATED if taken == total else NodeState.MIXED if taken else NodeState.IDLE, "", ""


def _details(machine: Machine, sample: wire.NodeSample, count: wire.ClusterSample) -> dict[str, str]:
    def listed(counts: dict[str, float | None] | None) -> str:
        return ", ".join(f"{key}: {value:g}" for key, value in sorted((counts or {}).items()) if value)

    known = count.num_allocated_gpus is not None and count.num_gpus
    details = {
        "Cluster": machine.cluster.name,
        "GPUs allocated in the cluster": f"{count.num_allocated_gpus} of {count.num_gpus}" if known else "",
        "Machine": machine.node.instance_type,
        "Region": machine.node.region,
        "Zone": machine.node.zone,
        "Unschedulable GPUs": str(sample.num_unschedulable_gpus or ""),
        # It is not published whether these hold codes or counts, so they open no faults.
        "GPU errors, as reported": listed(sample.per_gpu_errors),
        "XID errors, as reported": listed(sample.xid_errors),
    }
    return {label: text for label, text in details.items() if text}
