"""Free GPUs by model and partition."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import msgspec
from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast

from fleet import catalog
from fleet.cache import shared
from fleet.db import chunks
from fleet.models import Node, Partition, Provider
from fleet.providers.reports import GpuState


@dataclass
class Pool:
    """GPUs of one model: in the whole fleet, or in one partition."""

    model: str  # the first of its spellings
    provider: str = ""
    partition: str = ""
    states: Counter[str] = field(default_factory=Counter)
    most_on_one_node: int = 0
    partitions: dict[tuple[str, str], "Pool"] = field(default_factory=dict)
    providers: set[str] = field(default_factory=set)
    spellings: set[str] = field(default_factory=set)
    name: str = ""  # the catalog's, which the nodes' `pool` filter takes
    label: str = ""  # the catalog's name, with the memory if all its GPUs have the same

    def add(self, states: Counter[str], times: int = 1) -> None:
        for state, count in states.items():
            self.states[state] += count * times
        self.most_on_one_node = max(self.most_on_one_node, states[GpuState.FREE])

    @property
    def provider_names(self) -> list[str]:
        return sorted(self.providers)

    @property
    def total(self) -> int:
        return self.states.total()

    @property
    def free(self) -> int | None:
        return None if self.unknown == self.total else self.states[GpuState.FREE]

    @property
    def in_use(self) -> int:
        return self.states[GpuState.ALLOCATED] + self.states[GpuState.SHARED]

    @property
    def unavailable(self) -> int:
        return self.states[GpuState.UNAVAILABLE]

    @property
    def unknown(self) -> int:
        return self.states[GpuState.UNKNOWN]


def group_identical_nodes(nodes: QuerySet[Node]) -> list[tuple[Node, list[int]]]:
    """Groups the nodes that have the same provider, partitions and slots. Each group is an unsaved example and the ids.

    A large fleet has few such groups, so this is far faster than loading its nodes.
    """
    lists = ("partitions", "gpus", "faulty", "labelled")
    ids: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    columns = nodes.values_list("pk", "provider", "indexed", *(Cast(name, TextField()) for name in lists))
    for pk, *shape, faulty, labelled in columns:
        # Labels change a count only where a card has a fault.
        ids[*shape, faulty, "[]" if faulty == "[]" else labelled].append(pk)
    providers = Provider.objects.defer("facts").in_bulk()
    found = []
    for (provider_id, indexed, *texts), each in ids.items():
        values = dict(zip(lists, map(msgspec.json.decode, texts), strict=True))
        found.append((Node(provider=providers[provider_id], indexed=indexed, **values), each))
    return found


@shared("nodes")
def fleet_groups() -> list[tuple[Node, list[int]]]:
    return group_identical_nodes(Node.objects.current().order_by("sort_name"))


@shared("nodes")
def fleet_pools(stale_providers: frozenset[int]) -> list[Pool]:
    return _pools(((node, len(ids)) for node, ids in fleet_groups()), stale_providers)


def pools(
    nodes: Iterable[Node], stale_providers: Collection[int], key: Callable[[str], str] | None = None
) -> list[Pool]:
    """One for each model of the catalog, unless `key` says which spellings count together."""
    return _pools(((node, 1) for node in nodes), stale_providers, key)


def _pools(
    counted_nodes: Iterable[tuple[Node, int]], stale_providers: Collection[int], key: Callable[[str], str] | None = None
) -> list[Pool]:
    """A GPU that was free when a stale provider last answered is not known to be free now."""
    closed, known = closed_partitions(), catalog.current()
    key = cache(key or (lambda spelling: known.model(spelling).pool.casefold()))
    by_key: dict[str, Pool] = {}
    for node, count in counted_nodes:
        on_node: dict[str, Counter[str]] = {}
        for spelling, states in node.states_by_model().items():
            if (group := key(spelling)) not in by_key:
                by_key[group] = Pool(spelling)
            by_key[group].spellings.add(spelling)
            on_node[group] = on_node[group] + states if group in on_node else states
        for group, states in on_node.items():
            if node.provider_id in stale_providers:
                states = _recount(states, GpuState.UNKNOWN)
            pool = by_key[group]
            pool.add(states, count)
            pool.providers.add(node.provider.name)
            for name in node.partitions:
                where = (node.provider.name, name)
                part = pool.partitions.setdefault(where, Pool(pool.model, *where))
                shut = (node.provider_id, name) in closed
                part.add(_recount(states, GpuState.UNAVAILABLE) if shut else states, count)
    for pool in by_key.values():
        labels = set(map(known.label, pool.spellings))
        pool.name = known.model(pool.model).pool
        pool.label = labels.pop() if len(labels) == 1 else pool.name
    return [pool for _, pool in sorted(by_key.items(), key=lambda item: (not item[0], item[0]))]


def free_counts_as(*, current: bool, closed: bool = False) -> GpuState:
    """What a free GPU counts as, where its provider may be stale and its partition may take no jobs."""
    return GpuState.UNKNOWN if not current else GpuState.UNAVAILABLE if closed else GpuState.FREE


def _recount(states: Counter[str], instead_of_free: GpuState) -> Counter[str]:
    moved = states.copy()
    moved[instead_of_free] += moved.pop(GpuState.FREE, 0)
    return moved


class ReservedSlots(NamedTuple):
    """Slots of one node that are closed to others, and free to the person who asks."""

    node_id: int
    indices: tuple[int, ...]
    reservation: str  # that their job must name, if any


class ReservedGpus(NamedTuple):
    """The GPUs of one model that a person's reserved slots add to those free on a node."""

    node: Node
    model: str
    gpus: int
    reservation: str


def free_reserved_slots(nodes: Iterable[Node], reserved_slots: Sequence[ReservedSlots]) -> None:
    by_id = {node.pk: node for node in nodes} if reserved_slots else {}
    for reserved in reserved_slots:
        if node := by_id.get(reserved.node_id):
            node.free_for_viewer(reserved.indices)


def nodes_as_seen(
    nodes: QuerySet[Node], reserved_slots: Sequence[ReservedSlots], current_providers: Collection[int]
) -> list[tuple[Node, list[int]]]:
    """`group_identical_nodes`, with one person's reserved slots free as they are in `own_pools`."""
    own: dict[int, Node] = {}
    for ids in chunks(list({reserved.node_id for reserved in reserved_slots})):
        own |= nodes.filter(provider__in=current_providers).prefetch_related("provider").in_bulk(ids)
    free_reserved_slots(own.values(), reserved_slots)
    common = ((node, [pk for pk in ids if pk not in own]) for node, ids in group_identical_nodes(nodes))
    return [*((node, ids) for node, ids in common if ids), *((node, [pk]) for pk, node in own.items())]


def reserved_gpus(reserved_slots: Sequence[ReservedSlots]) -> Iterator[ReservedGpus]:
    for some in chunks(reserved_slots):
        once = Node.objects.current().defer("details", "ref").prefetch_related("provider")
        nodes = once.in_bulk({it.node_id for it in some})
        for reserved in some:
            if node := nodes.get(reserved.node_id):
                before = node.states_by_model()
                node.free_for_viewer(reserved.indices)
                for model, states in node.states_by_model().items():
                    if gpus := states[GpuState.FREE] - before[model][GpuState.FREE]:
                        yield ReservedGpus(node, model, gpus, reserved.reservation)


def own_pools(
    common: list[Pool], reserved_slots: Sequence[ReservedSlots], stale_providers: Collection[int]
) -> list[Pool]:
    """The pools with one person's reserved GPUs counted as free. `common` is left as it is."""
    if not reserved_slots:
        return common
    closed = closed_partitions()
    own = deepcopy(common)
    by_spelling = {spelling: pool for pool in own for spelling in pool.spellings}
    for node, model, gpus, _ in reserved_gpus(reserved_slots):
        if node.provider_id not in stale_providers and (pool := by_spelling.get(model)):
            names = [name for name in node.partitions if (node.provider_id, name) not in closed]
            for part in filter(None, (pool, *(pool.partitions.get((node.provider.name, name)) for name in names))):
                part.add(Counter({GpuState.FREE: gpus, GpuState.UNAVAILABLE: -gpus}))
    return own


def closed_partitions() -> set[tuple[int, str]]:
    return set(Partition.objects.filter(accepts_jobs=False).values_list("provider_id", "name"))
