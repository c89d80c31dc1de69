"""What the finder searches, the same for everyone: GPUs by place, and the jobs that already wait for them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import NamedTuple

import msgspec
from django.db.models import TextField
from django.db.models.functions import Cast
from django.utils import timezone

from fleet import catalog
from fleet.cache import shared
from fleet.capacity import closed_partitions, group_identical_nodes
from fleet.catalog import GpuModel
from fleet.filters import OUT_OF_SERVICE
from fleet.models import Node, Provider, Reservation
from fleet.providers.reports import GpuState, JobState, WaitCause, Waiting
from jobs.models import Job, read_waiting
from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.outlook import believable_estimate
from jobs.queue.windows import Window, windows_by_node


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
    partitions: set[str] = field(default_factory=set)  # whose jobs can take its free GPUs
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
    out = {pk for pk, *_, state in rows if state in OUT_OF_SERVICE}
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
                supply.partitions.update(node.partitions)
    return list(found.values())


def _memory(gpu: GpuModel, measured: float | None, read_as: GpuModel) -> tuple[float | None, float | None]:
    """In MiB, and in GB as it is sold. A reading is of the whole card, so it says nothing about a slice."""
    if measured and gpu.part in ("", "shared"):
        return measured, catalog.sold_gb(measured, gpu, read_as)
    return gpu.memory_gib and gpu.memory_gib * 1024, gpu.memory_gib


@shared("nodes")
def unheeded_windows() -> dict[int, dict[str, tuple[Window, ...]]]:
    """By provider id and node, those that only gpudeck knows of. The scheduler starts jobs that run into them."""
    planned = defaultdict(list)
    for row in Reservation.objects.filter(listed=False):
        planned[row.provider_id].append(row.as_report())
    return {provider_id: windows_by_node(reports, timezone.now()) for provider_id, reports in planned.items()}


class Rivals(NamedTuple):
    """Jobs in line for which the scheduler may keep free GPUs, with the same plan."""

    start: datetime | None  # by the scheduler's estimate
    minutes: int | None
    nodes: int  # the most that they could take
    jobs: int = 1


@dataclass
class Demand:
    jobs: int = 0  # in line: not held, waiting for another job or a set time, or unable ever to start
    rivals: list[Rivals] = field(default_factory=list)  # for the same nodes, through any partition


@dataclass
class _Line:
    """The jobs that ask for the same partition, model and reservation."""

    jobs: dict[int, Rivals | None] = field(default_factory=dict)

    @cached_property
    def demand(self) -> Demand:
        alike = Counter(filter(None, self.jobs.values()))
        return Demand(len(self.jobs), [it._replace(nodes=it.nodes * jobs, jobs=jobs) for it, jobs in alike.items()])

    def without(self, pk: int) -> "_Line":
        return _Line({other: job for other, job in self.jobs.items() if other != pk}) if pk in self.jobs else self


@shared("jobs")
def _lines() -> dict[int, dict[tuple[str, str, str], _Line]]:
    """By provider id. From the jobs and not from the worker's outlook, so that it is as fresh as the free GPUs."""
    kinds = {cause: Blocker(BlockerKind(cause)) for cause in WaitCause}
    competes = {cause: blocker.competes for cause, blocker in kinds.items() if blocker.in_line}
    found: dict[int, dict[tuple[str, str, str], _Line]] = defaultdict(lambda: defaultdict(_Line))
    queued, unstated, now = Job.objects.filter(state=JobState.QUEUED), Waiting(), timezone.now()
    # Sizes are not in the filter, where they would lead to the index of all jobs by size.
    columns = ("pk", "provider", "partition", "gpu_model", "gpus", "tasks", "time_limit", "estimated_start", "waiting")
    for pk, provider_id, partition, model, gpus, tasks, limit, start, text in queued.values_list(*columns):
        wait, tasks = read_waiting(text) if text else unstated, tasks or 1
        if gpus and not wait.never and wait.cause in competes:
            # One that a reservation keeps from some nodes can be planned on the others.
            is_rival = competes[wait.cause] or (wait.cause is WaitCause.NODES and believable_estimate(start, now))
            nodes = (wait.max_nodes or max(gpus, wait.min_nodes or 1)) * tasks
            line = found[provider_id][partition, model.lower(), wait.reservation]
            line.jobs[pk] = Rivals(start, limit, nodes) if is_rival else None
    return dict(found)


def demand_for(supply: Supply, without: Job | None = None) -> dict[str, Demand]:
    """By the reservation that the jobs ask for, which is empty for most."""
    found: dict[str, Demand] = defaultdict(Demand)
    models = ("", supply.model.lower())
    for (partition, model, reservation), line in _lines().get(supply.provider.pk, {}).items():
        if model not in models:
            continue
        asked = partition.split(",")
        if (here := not supply.partition or supply.partition in asked) or not supply.partitions.isdisjoint(asked):
            total, more = found[reservation], (line.without(without.pk) if without else line).demand
            total.jobs += more.jobs if here else 0
            total.rivals += more.rivals
    return found
