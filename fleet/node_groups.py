"""Nodes grouped by model, partition or rack, with the states of each group's GPUs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from django.db.models import QuerySet

from fleet import catalog
from fleet.capacity import Pool, ReservedSlots, closed_partitions, free_counts_as, nodes_as_seen
from fleet.models import Node
from fleet.providers.reports import GpuState
from fleet.racks import in_natural_order

Grouping = Literal["model", "partition", "rack"]
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)


@dataclass
class NodeGroup:
    """A node is in a group for each of its partitions or models, and of its models with only the GPUs of that one."""

    name: str  # empty for the nodes that have none
    scope: str = ""  # the provider of a partition, or the site of a rack
    closed: bool = False  # a partition that takes no jobs
    filters: dict[str, str] = field(default_factory=dict)  # for `filter_nodes`
    gpus: Pool = field(default_factory=lambda: Pool(""))
    node_ids: set[int] = field(default_factory=set)


def group_nodes(
    nodes: QuerySet[Node],
    by: Grouping,
    current_providers: Collection[int],
    reserved_slots: Sequence[ReservedSlots] = (),
) -> list[NodeGroup]:
    """Of the nodes that have GPUs, in the order of the groups' names."""
    known, groups = catalog.current(), dict[tuple[str, str], NodeGroup]()
    closed = closed_partitions() if by == "partition" else set()
    places = {pk: place for pk, *place in nodes.values_list("pk", "name", "reported_rack")} if by == "rack" else {}

    def memberships(node: Node, ids: list[int]) -> Iterator[tuple[NodeGroup, list[str], list[int]]]:
        """Each group of these like nodes, with the spellings and the nodes that count in it."""
        provider, spellings = node.provider, node.gpu_models
        if by == "model":
            for spelling in spellings:
                name = known.model(spelling).pool
                yield NodeGroup(name, filters={"pool": name}), [spelling], ids
        elif by == "partition":
            for name in dict.fromkeys(node.partitions or [""]):
                filters = {"provider": provider.name, "partition": name}
                yield NodeGroup(name, provider.name, (provider.pk, name) in closed, filters), spellings, ids
        else:
            by_rack = defaultdict(list)
            for pk in filter(places.__contains__, ids):  # a poll can come between the two queries
                by_rack[provider.rack_of(*places[pk])].append(pk)
            for name, members in by_rack.items():
                yield NodeGroup(name, provider.site, filters={"site": provider.site, "rack": name}), spellings, members

    for node, ids in nodes_as_seen(nodes, reserved_slots, current_providers):
        by_model, current = node.states_by_model(), node.provider_id in current_providers
        for new, spellings, members in memberships(node, ids) if by_model else ():
            group = groups.setdefault((new.scope, new.name.casefold() if by == "model" else new.name), new)
            states, free = Counter[str](), free_counts_as(current=current, closed=group.closed)
            for spelling in spellings:
                for state, count in by_model[spelling].items():
                    states[free if state == GpuState.FREE else state] += count
            group.gpus.add(states, len(members))
            group.gpus.spellings.update(spellings)
            group.node_ids.update(members)
    return sorted(groups.values(), key=lambda group: (not group.name, group.scope, in_natural_order(group.name)))
