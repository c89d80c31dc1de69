"""Which rack a node is in: by its features, or else its leaf switch or block. The topology feed reads those."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import Report
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client import Cluster
from fleet.providers.utils import hostlist

FACT = "topology"  # the host list of each leaf switch or block
SECONDS = 1800  # between polls

_LEAF = re.compile(r"^(?:SwitchName=(\S+) Level=0|BlockName=(\S+))(?: \S+)*? Nodes=(\S+)", re.MULTILINE)


def fetch_topology(cluster: Cluster) -> Report:
    """The nodes feed gives the racks from its next poll on."""
    leaves = {switch or block: nodes for switch, block, nodes in _LEAF.findall(cluster.commands.topology())}
    leaves = {name: nodes for name, nodes in leaves.items() if nodes != "(null)"}
    try:
        hostlist.expand(",".join(leaves.values()))
    except ValueError as problem:
        raise ProviderError(Cause.BAD_REPLY, f"Cannot read Slurm's topology: {problem}.") from None
    cluster.facts[FACT] = leaves
    return Report()


def racks_of(cluster: Cluster, nodes: Iterable[schemas.Node]) -> dict[str, str]:
    """By node name. Where Slurm gives a node several, its rack is not known."""
    if prefix := cluster.config.get("rack_feature"):
        return {node.name: _only(_by_feature(node, prefix)) for node in nodes}
    leaves = defaultdict(set)
    for leaf, names in (cluster.facts.get(FACT, {}) if cluster.has_commands else {}).items():
        for name in hostlist.expand(names):
            leaves[name].add(leaf)
    return {node.name: _only(leaves.get(node.name) or _by_own_field(node)) for node in nodes}


def _by_feature(node: schemas.Node, prefix: str) -> set[str]:
    features = node.features.split(",") if isinstance(node.features, str) else node.features or []
    return {feature.removeprefix(prefix) for feature in features if feature.startswith(prefix)}


def _by_own_field(node: schemas.Node) -> set[str]:
    """Each entry is a topology's name, then a block, or switches down to the leaf. A ring or torus ends in a number."""
    paths = (entry.split(":")[1:] for entry in (node.topology or "").split(","))
    return {path[-1] for path in paths if path and not (path[1:] and path[-1].isdecimal())}


def _only(racks: set[str]) -> str:
    return next(iter(racks)) if len(racks) == 1 else ""
