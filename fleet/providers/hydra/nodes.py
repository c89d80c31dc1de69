"""Kpanda's nodes, with what they hold and how busy they are."""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import schemas
from fleet.providers.hydra.client import ADMIN_API, Installation, Place, kpanda_path
from fleet.providers.hydra.schemas import count, nonempty_details, percent
from fleet.providers.json_api import ABSENT, Records, read_in_parallel
from fleet.providers.reports import (
    GpuReport,
    GpuState,
    HostReading,
    Metrics,
    NodeListing,
    NodeReading,
    NodeReport,
    NodeState,
    host_name,
)
from fleet.providers.utils.downloads import Downloads

MIB = 2**20
MAX_GPUS = 1024  # on one node, where shared cards may count many times
GPU_TAINTS = {"nvidia.com/gpu", "amd.com/gpu"}  # a pod that asks for the resource tolerates the taint of its name


@dataclass(frozen=True)
class _Node:
    cluster: str
    item: schemas.Node

    @property
    def status(self) -> schemas.NodeStatus:
        return self.item.status or schemas.NodeStatus()

    @property
    def phase(self) -> str:
        return (self.status.status and self.status.status.phase) or "NODE_PHASE_UNSPECIFIED"

    @property
    def measured(self) -> bool:
        """Zeros are left out of replies. No running machine uses no memory, so that means no figures at all."""
        return bool(percent(self.status.memory_usage))


class NodeReader:
    def __init__(self, hydra: Installation, facts: dict[str, Any], downloads: Downloads) -> None:
        self.hydra = hydra
        self.facts = facts
        self.downloads = downloads

    def list_nodes(self) -> NodeListing:
        records, _ = self._download()
        notices = list(records.notices)
        cards = self._cards(sorted({node.cluster for node in records.items}), notices)
        tolerated = GPU_TAINTS | self.hydra.chosen("tolerated_taints")
        nodes = [
            _node_report(
                self._name(node),
                node,
                cards.get((node.cluster, node.item.metadata.name), schemas.NodeGpus()),
                tolerated,
            )
            for node in records.items
        ]
        return NodeListing(nodes=nodes, unreadable=records.unreadable, complete=records.complete, notices=notices)

    def read_metrics(self) -> Metrics:
        records, now = self._download()
        readings = [
            NodeReading(
                node=self._name(node), source=f"Kpanda, cluster {node.cluster}", at=now, host=_host_reading(node)
            )
            for node in records.items
            if node.phase == "Ready" and node.measured
        ]
        return Metrics(readings=readings, own_nodes=False)

    def _download(self) -> tuple[Records[_Node], datetime]:
        return self.downloads.once("nodes", lambda: (self._read(), datetime.now(UTC)))

    def _read(self) -> Records[_Node]:
        clusters = [place for place in self.hydra.places if place.workspace is None]
        known = {name for name in self.facts.get("clusters", ()) if self.hydra.wants("clusters", name)}
        # One that has left the list of clusters is gone only if Kpanda says so too.
        unlisted = [Place(name) for name in sorted(known - {place.cluster for place in clusters})]
        answers = self.hydra.read_each(
            clusters + unlisted, lambda client, place: client.records(kpanda_path(place.cluster, "nodes"))
        )
        gaps = {place: str(error) for place, error in self.hydra.skipped.items() if place in clusters}
        gaps |= {
            place: "Kpanda lists none, and yet has some."
            for place, raws in answers
            if not raws and self._has_nodes(place)
        }
        for place, why in gaps.items():
            if place.cluster in known:  # its stored nodes would otherwise be retired, or seem current and free
                raise ProviderError(Cause.SERVER, f"The nodes of cluster {place.cluster} cannot be read. {why}")
        self.facts["clusters"] = sorted(place.cluster for place, raws in answers if raws)
        records: Records[_Node] = Records()
        broken: list[tuple[str, str]] = []
        for place, raws in answers:
            records.read(
                raws, schemas.Node, partial(_valid_node, place.cluster), lambda plain: plain["metadata"]["name"]
            )
            broken += [(place.cluster, name) for name in records.unreadable]
            records.unreadable.clear()
        self.facts["a_node_of"] = {node.cluster: node.item.metadata.name for node in reversed(records.items)}
        names = Counter(map(host_name, [node.item.metadata.name for node in records.items] + [n for _, n in broken]))
        # Once repeated, always repeated: a bare name must never pass from one machine to another.
        repeated = {name for name, times in names.items() if times > 1}
        self.facts["repeated_names"] = sorted(repeated.union(self.facts.get("repeated_names", ())))
        records.unreadable = {self._qualified(*pair) for pair in broken}
        skipped = (item for item in self.hydra.skipped.items() if item[0] in clusters)
        records.notices += [f"Skipped the nodes of {place}. {error}" for place, error in skipped]
        return records

    def _has_nodes(self, place: Place) -> bool:
        """A reply that lacks its list looks like an empty one, so a node that was there is asked for."""
        name = self.facts.get("a_node_of", {}).get(place.cluster)
        return bool(name and self.hydra.client.find(kpanda_path(place.cluster, "nodes", name), schemas.Node))

    def _name(self, node: _Node) -> str:
        return self._qualified(node.cluster, node.item.metadata.name)

    def _qualified(self, cluster: str, name: str) -> str:
        """Bare where it can be, to match the site's other providers. Two clusters can each have one of a name."""
        return f"{cluster}/{name}".replace(".", "-") if host_name(name) in self.facts["repeated_names"] else name

    def _cards(self, clusters: list[str], notices: list[str]) -> dict[tuple[str, str], schemas.NodeGpus]:
        """Without the admin routes, as on Hydra v0.15.2, the GPU model comes from the node's label instead."""

        def read(cluster: str) -> schemas.NodeGpusList:
            return self.hydra.client.get(f"{ADMIN_API}/node-gpu-info", schemas.NodeGpusList, {"cluster": cluster})

        cards: dict[tuple[str, str], schemas.NodeGpus] = {}
        for cluster, result in zip(clusters, read_in_parallel(read, clusters), strict=True):
            if not isinstance(result, ProviderError):
                cards |= {(item.cluster_name or cluster, item.node_name): item for item in result.items or ()}
            elif result.cause not in ABSENT:
                notices.append(f"The GPU models of cluster {cluster} could not be read. {result}")
        return cards


def _valid_node(cluster: str, item: schemas.Node) -> _Node:
    node = _Node(cluster, item)
    if not (item.metadata.name and 0 <= node.status.gpu_total <= MAX_GPUS and node.status.gpu_allocated >= 0):
        raise ValueError("not a node")
    return node


def _node_report(name: str, node: _Node, cards: schemas.NodeGpus, tolerated: set[str]) -> NodeReport:
    status, metadata = node.status, node.item.metadata
    spec = node.item.spec or schemas.NodeSpec()
    cordoned, taints = spec.unschedulable, spec.taints or ()
    untolerated = [
        taint for taint in taints if taint.effect in ("NoSchedule", "NoExecute") and taint.key not in tolerated
    ]
    total = status.gpu_total or min(max(cards.gpu_count, 0), MAX_GPUS)
    counted = status.gpu_total == total and (node.measured or status.gpu_allocated > 0 or not total)
    taken = min(status.gpu_allocated, total) if counted else None
    state, why = _node_state(node.phase, cordoned, untolerated, total, taken)
    spare = GpuState.UNKNOWN if taken is None else GpuState.UNAVAILABLE if why else GpuState.FREE
    model = cards.gpu_product or (metadata.labels.gpu_product if metadata.labels else "")
    cpus, memory = _cpus(status), count(status.memory_capacity // MIB) or None
    return NodeReport(
        name=name,
        state=state,
        native_state=node.phase + (", cordoned" if cordoned else ""),
        reason=why[:1].upper() + why[1:],
        unavailable=why,
        partitions=(node.cluster,),
        cpus_total=cpus,
        cpus_allocated=_share(cpus, status.cpu_allocated) if node.measured else None,
        mem_total_mib=memory,
        mem_allocated_mib=_share(memory, status.memory_allocated) if node.measured else None,
        gpus=tuple(GpuReport(n, model, GpuState.ALLOCATED if n < (taken or 0) else spare) for n in range(total)),
        indexed=False,
        details=nonempty_details(
            {
                "Cluster": node.cluster,
                "Name in its cluster": name != metadata.name and metadata.name,
                "Taints": ", ".join(map(str, taints)),
                "GPU memory in all": status.gpu_memory_total > 0 and f"{status.gpu_memory_total / 2**30:,.0f} GiB",
            }
        ),
        ref={"cluster": node.cluster, "node": metadata.name, "cordoned": cordoned},
    )


def _node_state(
    phase: str, cordoned: bool, untolerated: list[schemas.Taint], total: int, taken: int | None
) -> tuple[NodeState, str]:
    """The state, and why the node takes no work."""
    if phase != "Ready":
        return (NodeState.DOWN, "not ready") if phase == "Not_Ready" else (NodeState.UNKNOWN, "not known to be ready")
    if cordoned:
        return NodeState.DRAINED if taken == 0 else NodeState.DRAINING, "cordoned"
    if untolerated:
        return NodeState.RESERVED, f"tainted {', '.join(map(str, untolerated))}"
    if taken is None or not total:
        return NodeState.UP, ""
    return NodeState.ALLOCATED if taken == total else NodeState.MIXED if taken else NodeState.IDLE, ""


def _cpus(status: schemas.NodeStatus) -> int | None:
    return round(status.cpu_capacity / 1000) if 0 < status.cpu_capacity < 2**40 else None


def _share(total: int | None, pct: float) -> int | None:
    return round(total * pct / 100) if total and percent(pct) is not None else None


def _host_reading(node: _Node) -> HostReading:
    status = node.status
    memory = count(status.memory_capacity // MIB) or None
    # With no GPU figure at all, nothing measures its GPUs: that is not the same as idle.
    gpus = status.gpu_total and (status.gpu_memory_total or status.gpu_core_usage or status.gpu_memory_usage)
    return HostReading(
        cpu_count=_cpus(status),
        cpu_pct=percent(status.cpu_usage),
        mem_total_mib=memory,
        mem_available_mib=memory and memory * (100 - status.memory_usage) / 100,
        gpus_util_pct=percent(status.gpu_core_usage) if gpus else None,
        gpus_mem_pct=percent(status.gpu_memory_usage) if gpus else None,
    )
