"""Which cluster this is, the same through slurmrestd and through the commands.

Slurm has no id for a cluster, and installations from one recipe share their ClusterName and their controller's host
name. Those two can only tell clusters apart. The proof of one cluster is a node that started in the same second.
"""

import contextlib
from collections.abc import Sequence

from fleet.providers.errors import ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client import Cluster

MARKED_NODES = 8


def cluster_identity(cluster: Cluster) -> ClusterIdentity:
    config, facts = cluster.config, cluster.facts
    login = (config["ssh"] or "").rpartition("@")[2].lower()
    route = [login, config["ssh_options"], config["command_prefix"] or []]
    return ClusterIdentity.of(
        [normal_url(config["url"]) if cluster.has_rest else route],
        facts.get("node_starts", ()) if facts.get("controller") else (),
        {name: facts.get(name) for name in ("cluster", "controller")},
    )


def note_nodes(cluster: Cluster, nodes: Sequence[schemas.Node]) -> None:
    """Keeps the nodes that have been up longest, since those change least often."""
    starts = sorted(
        [started, node.name, schemas.number(node.boot_time) or 0, schemas.number(node.port) or 0]
        for node in nodes
        if (started := schemas.number(node.slurmd_start_time))
    )[:MARKED_NODES]
    if starts and starts != cluster.facts.get("node_starts"):
        with contextlib.suppress(ProviderError):  # the next poll tries again
            cluster.ask(lambda source: source.learn_names())
            cluster.facts["node_starts"] = starts
