"""Finding the machines of the Kubernetes clusters, and their latest samples."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records, read_in_parallel, read_where_allowed, segment, suppress_absent
from fleet.providers.lightning import wire
from fleet.providers.lightning.api import Lightning, Project
from fleet.providers.lightning.samples import recent, recent_span
from fleet.providers.reports import host_name

NO_CLUSTER = "No project has a Kubernetes cluster whose nodes the token may read."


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
    node: wire.Node
    samples: list[tuple[datetime, wire.NodeSample]] = field(default_factory=list)
    error: ProviderError | None = None  # why there are no samples


def list_machines(api: Lightning, facts: dict[str, Any]) -> Records[Machine]:
    """Where a cluster's nodes cannot be listed, those that it last had stand in. Their state comes from readings."""
    projects = api.projects()
    known = {Cluster(*names): msgspec.convert(nodes, list[wire.Node]) for names, nodes in facts.get("nodes", ())}
    before = {cluster.id: nodes for cluster, nodes in known.items()}
    lists, closed = read_where_allowed(lambda project: clusters_of(api, project), projects.items)
    listed = {
        each.id: Cluster(wire.named(each.id), each.name or wire.named(each.id))
        for found in lists
        for each in found.items
    }
    # Projects share clusters. One that has left their lists is gone only if its own route says so too.
    clusters = {cluster.id: cluster for cluster in known} | listed
    answers, refusals = read_where_allowed(
        lambda cluster: _machines_of(api, cluster, cluster.id in before), list(clusters.values())
    )
    for cluster, error in refusals:
        if cluster.id in before and (cluster.id in listed or closed):
            stand_ins = [Machine(wire.named(node.name), cluster, node) for node in before[cluster.id]]
            answers.append(Records(stand_ins, notices=[f"The nodes of {cluster.name} cannot be listed. {error}"]))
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


def read_samples(api: Lightning, machines: list[Machine]) -> None:
    def read(machine: Machine) -> wire.NodeSeries:
        path = f"{machine.cluster.path}/metrics/nodes/{segment(machine.node.name)}"
        return api.get(path, wire.NodeSeries, recent_span())

    for machine, result in zip(machines, read_in_parallel(read, machines), strict=True):
        if isinstance(result, ProviderError):
            machine.error = result
        else:
            machine.samples = recent(result.node_metrics)


def count_gpus(api: Lightning, cluster: Cluster) -> wire.ClusterSample:
    samples = recent(api.get(f"{cluster.path}/cluster-metrics", wire.ClusterSeries, recent_span()).cluster_metrics)
    return samples[-1][1] if samples else wire.ClusterSample()


def clusters_of(api: Lightning, project: Project) -> Records[wire.Cluster]:
    def identified(cluster: wire.Cluster) -> wire.Cluster:
        wire.named(cluster.id)
        return cluster

    raws = api.page(f"{project.path}/clusters").clusters or ()
    return Records[wire.Cluster]().read(raws, wire.Cluster, identified, lambda _: "")


def _machines_of(api: Lightning, cluster: Cluster, had_nodes: bool) -> Records[Machine]:
    def machine(node: wire.Node) -> Machine | None:
        return None if wire.moment(node.deleted_at) else Machine(wire.named(node.name), cluster, node)

    try:
        raws = api.page(f"{cluster.path}/nodes").nodes or ()
    except ProviderError as error:
        if error.status != 400:  # the request has nothing to be wrong but the kind of cluster
            raise
        raise ProviderError(Cause.NOT_OFFERED, str(error)) from None
    if had_nodes and not raws:
        with suppress_absent():
            if gpus := count_gpus(api, cluster).num_gpus:
                raise ProviderError(
                    Cause.BAD_REPLY, f"Lightning AI counts {gpus:,} GPUs in {cluster.name}, and lists no nodes."
                )
    return Records[Machine]().read(raws, wire.Node, machine, lambda record: record["name"])
