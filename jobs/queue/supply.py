"""What the finder searches, the same for everyone: GPUs by place, and the jobs that already wait for them."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product
from typing import NamedTuple

import msgspec
from django.db.models import TextField
from django.db.models.functions import Cast

from fleet import catalog
from fleet.cache import shared
from fleet.capacity import closed_partitions, group_identical_nodes
from fleet.catalog import GpuModel
from fleet.models import Node, Provider
from fleet.providers.reports import GpuState, JobState, NodeState, WaitCause, Waiting
from jobs.models import Job, read_waiting
from jobs.queue.blockers import Blocker, BlockerKind

_OUT_OF_SERVICE = (NodeState.DOWN, NodeState.DRAINED, NodeState.DRAINING, NodeState.UNKNOWN)
_AWAITS_GPUS = (WaitCause.RESOURCES, WaitCause.PRIORITY, WaitCause.UNKNOWN)


class NodeName(NamedTuple):
    pk: int
    name: str
    sort_name: str


@dataclass
class Supply:
    """GPUs of one model and size that a single job could be given together."""

    provider: Provider
    partition: str
    model: str  # as the provider spells it, which is how a job must ask for it
    memory_mib: float | None
    memory_gb: float | None
    gpu: GpuModel
    members: dict[int, NodeName] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)
    in_service: dict[str, int] = field(default_factory=dict)  # the sizes of those nodes, by name
    free_by_node: dict[NodeName, int] = field(default_factory=dict)
    unsure: bool = False  # some of its GPUs may or may not be free


class _Card(msgspec.Struct):
    mem_total_mib: float | None = None
    model: str | None = None


def _first_card(cards: str | None) -> tuple[float | None, str | None]:
    card = next(iter(msgspec.json.decode(cards or "[]", type=list[_Card])), _Card())
    return card.mem_total_mib, card.model


@shared("nodes")
def supplies(current_providers: frozenset[int]) -> list[Supply]:
    closed = closed_partitions()
    nodes = Node.objects.current().filter(gpus_total__gt=0)
    # As text: the database takes ten times as long to find the first card in it.
    rows = list(nodes.values_list("pk", "name", "sort_name", Cast("machine__gpus", TextField()), "state"))
    named = {pk: (NodeName(pk, name, order), _first_card(cards)) for pk, name, order, cards, _ in rows}
    out = {pk for pk, *_, state in rows if state in _OUT_OF_SERVICE}
    found: dict[tuple[int, str, str, int], Supply] = {}
    known = catalog.current()
    for node, ids in group_identical_nodes(nodes):
        by_model, current = node.states_by_model(), node.provider_id in current_providers
        partitions = [name for name in node.partitions or [""] if (node.provider_id, name) not in closed]
        by_size = defaultdict(list)
        for name, card in filter(None, map(named.get, ids)):
            by_size[card if len(by_model) == 1 else (None, None)].append(name)
        for (model, states), (card, names), partition in product(by_model.items(), by_size.items(), partitions):
            measured, read_as = card
            memory, gb = _memory(gpu := known.model(model), measured, known.model(str(read_as or "")))
            key = (node.provider_id, partition, model.lower(), round((memory or 0) / 4096))
            supply, size = (
                found.setdefault(key, Supply(node.provider, partition, model, memory, gb, gpu)),
                states.total(),
            )
            supply.memory_mib = min(filter(None, (supply.memory_mib, memory)), default=None)
            supply.memory_gb = min(filter(None, (supply.memory_gb, gb)), default=None)
            supply.members |= {name.pk: name for name in names}
            supply.sizes += [size] * len(names)
            supply.in_service |= {name.name: size for name in names if name.pk not in out}
            supply.unsure |= not current or GpuState.UNKNOWN in states
            if current and states[GpuState.FREE]:
                supply.free_by_node |= dict.fromkeys(names, states[GpuState.FREE])
    return list(found.values())


def _memory(gpu: GpuModel, measured: float | None, read_as: GpuModel) -> tuple[float | None, float | None]:
    """In MiB, and in GB as it is sold. A reading is of the whole card, so it says nothing about a slice."""
    if measured and gpu.part in ("", "shared"):
        return measured, catalog.sold_gb(measured, gpu, read_as)
    return gpu.memory_gib and gpu.memory_gib * 1024, gpu.memory_gib


@dataclass
class Demand:
    jobs: int = 0  # in line: not held, waiting for another job or a set time, or unable ever to start
    rivals: int = 0  # those of them that lack only GPUs
    nodes: int = 0  # the most that the rivals could take
    first_start: datetime | None = None  # of a rival, by the scheduler's estimate

    def add(self, jobs: int, rivals: int, nodes: int, start: datetime | None) -> None:
        self.jobs += jobs
        self.rivals += rivals
        self.nodes += nodes
        if start and (self.first_start is None or start < self.first_start):
            self.first_start = start


@shared("jobs")
def _demands() -> dict[int, dict[tuple[str, str, str], Demand]]:
    """By provider id, and then by partition, model and reservation.

    From the jobs and not from the worker's outlook, so that it is as fresh as the free GPUs.
    """
    out_of_line = {cause for cause in WaitCause if not Blocker(BlockerKind(cause)).in_line}
    found: dict[int, dict[tuple[str, str, str], Demand]] = defaultdict(lambda: defaultdict(Demand))
    queued, unstated = Job.objects.filter(state=JobState.QUEUED), Waiting()
    # Sizes are not in the filter, where they would lead to the index of all jobs by size.
    rows = queued.values_list("provider", "partition", "gpu_model", "gpus", "tasks", "estimated_start", "waiting")
    for provider_id, partition, model, gpus, tasks, start, text in rows:
        wait = read_waiting(text) if text else unstated
        if gpus and not wait.never and wait.cause not in out_of_line:
            demand = found[provider_id][partition, model.lower(), wait.reservation]
            if wait.cause in _AWAITS_GPUS:
                demand.add(1, 1, (wait.max_nodes or max(gpus, wait.min_nodes or 1)) * (tasks or 1), start)
            else:
                demand.add(1, 0, 0, None)
    return dict(found)


def demand_for(supply: Supply) -> dict[str, Demand]:
    """By the reservation that the jobs ask for, which is empty for most."""
    found: dict[str, Demand] = defaultdict(Demand)
    models = ("", supply.model.lower())
    for (partition, model, reservation), demand in _demands().get(supply.provider.pk, {}).items():
        if model in models and (not supply.partition or supply.partition in partition.split(",")):
            found[reservation].add(demand.jobs, demand.rivals, demand.nodes, demand.first_start)
    return found
