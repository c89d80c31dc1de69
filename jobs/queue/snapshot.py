"""One provider's queue at one moment: its nodes, what runs, what waits and what is reserved."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import msgspec
from django.db.models import F
from django.utils import timezone
from msgspec import Struct

from fleet.capacity import group_identical_nodes
from fleet.models import Provider
from fleet.providers.reports import HOLDING_STATES, GpuState, JobState, NodeState, ReservationReport, Waiting
from jobs.models import Allocation, Job, QueueOrder, read_waiting

_OUT_OF_SERVICE = (NodeState.DOWN, NodeState.DRAINED, NodeState.DRAINING, NodeState.UNKNOWN)
_SPARE = (F("cpus_total") - F("cpus_allocated"), F("mem_total_mib") - F("mem_allocated_mib"))
_NOT_STATED = Waiting()


class Pool(NamedTuple):
    """The GPUs of one model in one partition. Either is empty where the provider has none."""

    partition: str
    model: str  # in lower case


class Host(Struct, frozen=True, gc=False):
    """A node with GPUs. Models are in lower case."""

    name: str
    partitions: tuple[str, ...]
    gpus: dict[str, int]
    free: dict[str, int]  # to anyone, now
    taken: dict[str, int]  # by jobs
    in_service: bool  # a reservation leaves it so
    free_cpus: int | None = None
    free_mem_mib: int | None = None


class Running(Struct, gc=False):
    pk: int
    owner: str
    project: str
    name: str
    partition: str
    model: str  # in lower case
    gpus: int
    started_at: datetime | None
    deadline: datetime | None
    time_limit: int | None  # minutes
    shares: dict[str, int | None]  # its GPUs on each node
    qos: str = ""


class Queued(Struct, gc=False):
    pk: int
    attempt: str
    label: str
    owner: str
    project: str
    name: str
    partitions: tuple[str, ...]  # empty for any
    model: str  # in lower case, and empty for any
    gpus: int | None  # for one task
    tasks: int | None
    time_limit: int | None  # minutes
    queued_at: datetime | None
    eligible_at: datetime | None  # None while something other than the queue keeps it from starting
    estimated_start: datetime | None
    waits_on: str
    wait: Waiting


@dataclass
class Snapshot:
    provider: Provider
    now: datetime
    hosts: dict[str, Host]
    running: list[Running]  # those that hold GPUs
    queued: list[Queued]  # by priority, and then the oldest first
    reservations: list[ReservationReport]  # those that the scheduler heeds
    complete: bool = True  # False: some of its nodes have GPUs that are not counted
    slots: dict[str, Host] = field(default_factory=dict)  # its `node_slots`, if a job without GPUs needs them

    @cached_property
    def pools(self) -> dict[Pool, frozenset[str]]:
        """The names of each one's nodes."""
        found = defaultdict(set)
        for host in self.hosts.values():
            for partition in host.partitions or ("",):
                for model in host.gpus:
                    found[Pool(partition, model)].add(host.name)
        return {pool: frozenset(names) for pool, names in found.items()}

    def pools_of(self, partitions: tuple[str, ...], model: str) -> tuple[Pool, ...]:
        """Those that could run a job which asks for these."""
        if (key := (partitions, model)) not in self._pools_of:
            self._pools_of[key] = tuple(
                pool
                for pool in self.pools
                if model in ("", pool.model) and (not partitions or not pool.partition or pool.partition in partitions)
            )
        return self._pools_of[key]

    @cached_property
    def _pools_of(self) -> dict[tuple[tuple[str, ...], str], tuple[Pool, ...]]:
        return {}


def take_snapshot(provider: Provider) -> Snapshot:
    reservations = [row.as_report() for row in provider.reservations.filter(listed=True)]
    hosts, running, queued = hosts_of(provider), running_on(provider), _queued(provider)
    complete = not provider.nodes.filter(retired_at=None, gpus_total=None).exists()
    slots = node_slots(provider) if any(job.gpus == 0 for job in queued) else {}
    return Snapshot(provider, timezone.now(), hosts, running, queued, reservations, complete, slots)


def hosts_of(provider: Provider) -> dict[str, Host]:
    nodes = provider.nodes.filter(retired_at=None, gpus_total__gt=0)
    named = {row[0]: row[1:] for row in nodes.values_list("pk", "name", "state", *_SPARE)}
    found: dict[str, Host] = {}
    for node, ids in group_identical_nodes(nodes):
        by_model = {model.lower(): states for model, states in node.states_by_model().items()}
        alike = (
            tuple(node.partitions),
            {model: states.total() for model, states in by_model.items()},
            {model: states[GpuState.FREE] for model, states in by_model.items()},
            {model: states[GpuState.ALLOCATED] + states[GpuState.SHARED] for model, states in by_model.items()},
        )
        for name, state, cpus, memory in filter(None, map(named.get, ids)):
            found[name] = Host(name, *alike, state not in _OUT_OF_SERVICE, cpus, memory)
    return found


def node_slots(provider: Provider) -> dict[str, Host]:
    """Every node as if it had one GPU, so that a job without GPUs is placed by the same rules, one to a node."""
    rows = provider.nodes.filter(retired_at=None).values_list("name", "partitions", "state", "cpus_allocated", *_SPARE)
    found = {}
    for name, partitions, state, busy, cpus, memory in rows:
        serves = state not in _OUT_OF_SERVICE
        counts = {"": 1}, {"": int(serves)}, {"": int(bool(busy))}
        found[name] = Host(name, tuple(partitions), *counts, serves, cpus, memory)
    return found


def running_on(provider: Provider) -> list[Running]:
    jobs = Job.objects.filter(provider=provider, listed=True, state__in=HOLDING_STATES, gpus__gt=0)
    columns = ("pk", "owner", "project", "name", "partition", "gpu_model", "gpus", "started_at", "deadline")
    found = {
        pk: Running(pk, owner, project, name, partition, model.lower(), gpus, started_at, deadline, limit, {}, qos)
        for pk, owner, project, name, partition, model, gpus, started_at, deadline, limit, qos in jobs.values_list(
            *columns, "time_limit", "qos"
        )
    }
    held = Allocation.objects.filter(attempt__job__in=jobs, attempt__ended_at=None, ended_at=None)
    for pk, node, gpus in held.values_list("attempt__job", "node", "gpus"):
        if job := found.get(pk):
            before = job.shares.get(node, 0)
            job.shares[node] = None if gpus is None or before is None else before + gpus
    return list(found.values())


def _priorities(provider: Provider) -> dict[str, int]:
    """By native id, from the order of the queue where the provider gives that."""
    text = QueueOrder.objects.filter(provider=provider).values_list("text", flat=True).first() or "[]"
    return {native_id: rank for rank, native_id in enumerate(reversed(msgspec.json.decode(text)), 1)}


def _queued(provider: Provider) -> list[Queued]:
    rows = Job.objects.filter(
        provider=provider, listed=True, state=JobState.QUEUED, missing_since=None, attempts__ended_at=None
    ).annotate(eligible_at=F("attempts__eligible_at"))
    columns = ("pk", "attempt", "label", "owner", "project", "name", "partition", "gpu_model", "gpus", "tasks")
    columns_after = ("time_limit", "queued_at", "eligible_at", "estimated_start", "waits_on", "waiting")
    found, priorities = {}, _priorities(provider)
    rows = rows.order_by(F("queued_at").asc(nulls_last=True), "pk")
    for native_id, *row in rows.values_list("native_id", *columns, *columns_after):
        partitions, wait = tuple(filter(None, row[6].split(","))), read_waiting(row[-1]) if row[-1] else _NOT_STATED
        if native_id in priorities:
            wait = msgspec.structs.replace(wait, priority=priorities[native_id])
        found[row[0]] = Queued(*row[:6], partitions, row[7].lower(), *row[8:-1], wait)  # type: ignore[call-arg]
    return sorted(found.values(), key=lambda job: -(job.wait.priority or 0))
