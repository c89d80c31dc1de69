"""The nodes of the Kubernetes clusters. Lightning counts allocated GPUs by cluster, so free ones are often unknown."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, read_in_parallel, read_where_allowed, segment, suppress_absent
from fleet.providers.lightning import schemas
from fleet.providers.lightning.client import LightningClient, Project
from fleet.providers.reports import GpuReport, GpuState, NodeListing, NodeReport, NodeState, host_name
from fleet.providers.utils.downloads import Downloads

NO_CLUSTER = "No project has a Kubernetes cluster whose nodes the token may read."

MAX_CPUS = 100_000


# Finding the machines, and their latest samples


@dataclass(frozen=True)
class Cluster:
    id: str
    name: str

    @property
    def path(self) -> str:
        return f"/v1/k8s-clusters/{segment(self.id)}"


@dataclass
class Machine:
    name: str  # unique within the provider
    cluster: Cluster
    node: schemas.Node
    samples: list[tuple[datetime, schemas.NodeSample]] = field(default_factory=list)
    error: ProviderError | None = None  # why there are no samples


def list_machines(client: LightningClient, facts: dict[str, Any]) -> Records[Machine]:
    """Where a cluster's nodes cannot be listed, those that it last had are used. Their state comes from readings."""
    projects = client.projects()
    known = {Cluster(*names): msgspec.convert(nodes, list[schemas.Node]) for names, nodes in facts.get("nodes", ())}
    before = {cluster.id: nodes for cluster, nodes in known.items()}
    lists, closed = read_where_allowed(lambda project: clusters_of(client, project), projects.items)
    listed = {
        each.id: Cluster(schemas.require_id(each.id), each.name or schemas.require_id(each.id))
        for found in lists
        for each in found.items
    }
    # Projects share clusters. One that has left their lists is gone only if its own route says so too.
    clusters = {cluster.id: cluster for cluster in known} | listed
    answers, refusals = read_where_allowed(
        lambda cluster: _machines_of(client, cluster, cluster.id in before), list(clusters.values())
    )
    for cluster, error in refusals:
        if cluster.id in before and (cluster.id in listed or closed):
            remembered = [Machine(schemas.require_id(node.name), cluster, node) for node in before[cluster.id]]
            answers.append(Records(remembered, notices=[f"The nodes of {cluster.name} cannot be listed. {error}"]))
    machines = Records([machine for found in answers for machine in found.items])
    by_cluster = defaultdict(list)
    for machine in machines.items:
        by_cluster[machine.cluster].append(msgspec.to_builtins(machine.node))
    facts["nodes"] = [[[cluster.id, cluster.name], nodes] for cluster, nodes in by_cluster.items()]
    if not answers:
        raise ProviderError(Cause.NOT_OFFERED, NO_CLUSTER)
    sources: list[Records[Any]] = [projects, *lists, *answers]
    for found in sources:
        machines.unreadable |= found.unreadable
        machines.complete &= found.complete
        machines.notices += found.notices
    uses = Counter(host_name(machine.name) for machine in machines.items)
    # Once repeated, always repeated: a bare name must never pass from one machine to another.
    repeated = {name for name, times in uses.items() if times > 1}.union(facts.get("repeated_names", ()))
    facts["repeated_names"] = sorted(repeated)
    for machine in machines.items:
        if host_name(machine.name) in repeated:
            machine.name = f"{machine.name}@{machine.cluster.id}".replace(".", "-")
    return machines


def read_samples(client: LightningClient, machines: list[Machine]) -> None:
    def read(machine: Machine) -> schemas.NodeSeries:
        path = f"{machine.cluster.path}/metrics/nodes/{segment(machine.node.name)}"
        return client.get(path, schemas.NodeSeries, schemas.recent_span())

    for machine, result in zip(machines, read_in_parallel(read, machines), strict=True):
        if isinstance(result, ProviderError):
            machine.error = result
        else:
            machine.samples = schemas.recent_samples(result.node_metrics)


def _count_gpus(client: LightningClient, cluster: Cluster) -> schemas.ClusterSample:
    samples = schemas.recent_samples(
        client.get(f"{cluster.path}/cluster-metrics", schemas.ClusterSeries, schemas.recent_span()).cluster_metrics
    )
    return samples[-1][1] if samples else schemas.ClusterSample()


def clusters_of(client: LightningClient, project: Project) -> Records[schemas.Cluster]:
    def identified(cluster: schemas.Cluster) -> schemas.Cluster:
        schemas.require_id(cluster.id)
        return cluster

    raws = client.page(f"{project.path}/clusters").clusters or ()
    return Records[schemas.Cluster]().read(raws, schemas.Cluster, identified, lambda _: "")


def _machines_of(client: LightningClient, cluster: Cluster, had_nodes: bool) -> Records[Machine]:
    def machine(node: schemas.Node) -> Machine | None:
        return None if schemas.past_time(node.deleted_at) else Machine(schemas.require_id(node.name), cluster, node)

    try:
        raws = client.page(f"{cluster.path}/nodes").nodes or ()
    except ProviderError as error:
        if error.status != 400:  # the request has nothing to be wrong but the kind of cluster
            raise
        raise ProviderError(Cause.NOT_OFFERED, str(error)) from None
    if had_nodes and not raws:
        with suppress_absent():
            if gpus := _count_gpus(client, cluster).num_gpus:
                raise ProviderError(
                    Cause.BAD_REPLY, f"Lightning AI counts {gpus:,} GPUs in {cluster.name}, and lists no nodes."
                )
    return Records[Machine]().read(raws, schemas.Node, machine, lambda record: record["name"])


def gpu_keys(sample: schemas.NodeSample) -> list[str]:
    maps = (
        sample.per_gpu_util,
        sample.per_gpu_mem_used,
        sample.per_gpu_mem_free,
        sample.per_gpu_temperature_c,
        sample.per_gpu_power_usage_watts,
    )
    return sorted({key for each in maps for key in each or ()}, key=lambda key: (len(key), key))[: schemas.MAX_GPUS]


# Node reports


def list_nodes(client: LightningClient, facts: dict[str, Any], downloads: Downloads) -> NodeListing:
    try:
        machines = list_machines(client, facts)
    except ProviderError as error:
        if error.cause is Cause.NOT_OFFERED and facts.get("had_nodes"):  # take them off the pages
            return NodeListing(nodes=[], notices=[str(error)])
        raise
    facts["had_nodes"] = True
    read_samples(client, machines.items)
    downloads.once("machines", lambda: machines.items)
    by_cluster = defaultdict(list)
    for machine in machines.items:
        by_cluster[machine.cluster].append(machine)
    listing = NodeListing(nodes=[], **machines.caveats())
    errors = [machine.error for machine in machines.items if machine.error]
    counts = read_in_parallel(lambda cluster: _count_gpus(client, cluster), list(by_cluster))
    for members, count in zip(by_cluster.values(), counts, strict=True):
        if isinstance(count, ProviderError):
            errors.append(count)
            count = schemas.ClusterSample()
        shares = _allocated_by_node(count, [_gpu_capacity(machine) for machine in members])
        listing.nodes += [_node_report(machine, share, count) for machine, share in zip(members, shares, strict=True)]
    listing.notices += dict.fromkeys(str(error) for error in errors if error.cause not in ABSENT)
    return listing


def _gpu_capacity(machine: Machine) -> int:
    stated = schemas.whole_number(machine.node.gpu_capacity, schemas.MAX_GPUS)
    return max((len(gpu_keys(sample)) for _, sample in machine.samples), default=0) if stated is None else stated


def _allocated_by_node(count: schemas.ClusterSample, capacities: Sequence[int]) -> list[int | None]:
    """Each node's allocated GPUs, where the cluster's count leaves only one answer."""
    total, taken = sum(capacities), count.num_allocated_gpus
    if taken is None or count.num_gpus != total or not 0 <= taken <= total:
        return [None] * len(capacities)
    bounds = [(max(0, taken - (total - own)), min(own, taken)) for own in capacities]
    return [least if least == most else None for least, most in bounds]


def _node_report(machine: Machine, taken: int | None, count: schemas.ClusterSample) -> NodeReport:
    node, total = machine.node, _gpu_capacity(machine)
    sample = machine.samples[-1][1] if machine.samples else None
    state, native_state, reason = _node_state(sample, taken, total)
    unavailable = reason if native_state else ""
    spare = GpuState.UNAVAILABLE if unavailable else GpuState.FREE if sample else GpuState.UNKNOWN
    if taken is None:
        states = [GpuState.UNKNOWN] * total
    else:
        unusable = min(total - taken, max(0, (sample and sample.num_unschedulable_gpus) or 0))
        states = [GpuState.ALLOCATED] * taken + [GpuState.UNAVAILABLE] * unusable + [spare] * (total - taken - unusable)
    model = schemas.machine_gpus(node.instance_type)[1]
    return NodeReport(
        name=machine.name,
        state=state,
        native_state=native_state,
        reason=reason,
        unavailable=unavailable,
        partitions=(machine.cluster.id,),
        cpus_total=schemas.whole_number(node.cpu_capacity, MAX_CPUS),
        mem_total_mib=schemas.quantity_mib(node.memory_capacity),
        gpus=tuple(GpuReport(index, model, each) for index, each in enumerate(states)),
        indexed=False,
        details=_node_details(machine, sample or schemas.NodeSample(), count),
    )


def _node_state(sample: schemas.NodeSample | None, taken: int | None, total: int) -> tuple[NodeState, str, str]:
    if sample is None:
        return NodeState.UNKNOWN, "", "Lightning AI gives no recent readings of it"
    if sample.kubelet_failure:
        return NodeState.DOWN, "kubelet failure", "Its kubelet has failed"
    if sample.unschedulable:
        return NodeState.DRAINED if taken == 0 else NodeState.DRAINING, "unschedulable", "It takes no new jobs"
    if taken is None or not total:
        return NodeState.UP, "", ""
    return NodeState.ALLOCATED if taken == total else NodeState.MIXED if taken else NodeState.IDLE, "", ""


def _node_details(machine: Machine, sample: schemas.NodeSample, count: schemas.ClusterSample) -> dict[str, str]:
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
