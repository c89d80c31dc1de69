"""Finding the machines of the Kubernetes clusters, and their latest samples."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records, segment
from fleet.providers.lightning import wire
from fleet.providers.lightning.api import Lightning, Project
from fleet.providers.lightning.samples import recent, recent_span
from fleet.providers.parallel import side_by_side, where_offered
from fleet.providers.readings import machine_name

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


def list_machines(api: Lightning) -> Records[Machine]:
    projects = api.projects()

    def clusters_of(project: Project) -> Records[Cluster]:
        raws = api.get(f"{project.path}/clusters", wire.Page).clusters or ()
        return Records[Cluster]().read(raws, wire.Cluster, _cluster, lambda _: "")

    lists, _ = where_offered(clusters_of, projects.items)
    clusters = {cluster.id: cluster for found in lists for cluster in found.items}  # projects share them
    answers, _ = where_offered(lambda cluster: _machines_of(api, cluster), list(clusters.values()))
    if not answers:
        raise ProviderError(Cause.NOT_OFFERED, NO_CLUSTER)
    machines = Records([machine for found in answers for machine in found.items])
    sources: list[Records[Any]] = [projects, *lists, *answers]
    for found in sources:
        machines.unreadable |= found.unreadable
        machines.complete &= found.complete
        machines.notices += found.notices
    uses = Counter(machine_name(machine.name) for machine in machines.items)
    for machine in machines.items:
        if uses[machine_name(machine.name)] > 1:  # or two machines' readings would be taken for one's
            machine.name = f"{machine.name}@{machine.cluster.id}".replace(".", "-")
    return machines


def read_samples(api: Lightning, machines: list[Machine]) -> None:
    def read(machine: Machine) -> wire.NodeSeries:
        path = f"{machine.cluster.path}/metrics/nodes/{segment(machine.node.name)}"
        return api.get(path, wire.NodeSeries, recent_span())

    for machine, result in zip(machines, side_by_side(read, machines), strict=True):
        if isinstance(result, ProviderError):
            machine.error = result
        else:
            machine.samples = recent(result.node_metrics)


def _cluster(record: wire.Cluster) -> Cluster:
    return Cluster(wire.named(record.id), record.name or wire.named(record.id))


def _machines_of(api: Lightning, cluster: Cluster) -> Records[Machine]:
    def machine(node: wire.Node) -> Machine | None:
        return None if wire.moment(node.deleted_at) else Machine(wire.named(node.name), cluster, node)

    try:
        raws = api.get(f"{cluster.path}/nodes", wire.Page).nodes or ()
    except ProviderError as error:
        if error.status != 400:  # the request has nothing to be wrong but the kind of cluster
            raise
        raise ProviderError(Cause.NOT_OFFERED, str(error)) from None
    return Records[Machine]().read(raws, wire.Node, machine, lambda record: record["name"])
