"""Which GPUs stand free at one moment while jobs wait, and why.

Free GPUs are handed out on paper to the waiting jobs, those that would start first before the rest. So no GPU counts
twice, and no more count than the jobs ask for.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from fleet import catalog
from fleet.capacity import group_identical_nodes
from fleet.models import Partition
from fleet.providers.reports import GpuState, NodeState, Waiting
from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.placement import Placement, Scope, Shape, fits_now, has_room
from jobs.queue.snapshot import Host, Snapshot

_NONE = 1e-9  # cards: what rounding leaves of slices
_FOR_HARDWARE = (BlockerKind.PRIORITY, BlockerKind.RESOURCES, BlockerKind.NODES)


class Why(StrEnum):
    QUOTA = "quota"
    RESERVED = "reserved"
    SCATTERED = "scattered"  # too few for the job, or kept for a larger one before it
    CPUS_OR_MEMORY = "cpus_or_memory"
    OTHER_PARTITION = "other_partition"
    UNKNOWN = "unknown"
    OTHER_MODEL = "other_model"  # no waiting job could use them, so they are no part of a total


class Finding(NamedTuple):
    model: str
    partitions: str
    why: Why
    gpus: float  # whole cards


@dataclass(eq=False)
class _Spare:
    """One node's unallocated GPUs of one model, which are all open or all closed to jobs."""

    host: Host
    model: str
    closed: bool
    left: float  # cards


@dataclass(eq=False)
class _Request:
    """Waiting jobs that ask alike."""

    kind: BlockerKind
    scope: Scope
    shape: Shape
    gpus: int
    wait: Waiting
    left: float = 0  # cards


def find_free_gpus(snapshot: Snapshot, blockers: Mapping[int, Blocker]) -> list[Finding]:
    placement = Placement(snapshot.hosts, snapshot.reservations, snapshot.now)
    if not (requests := _requests(snapshot, blockers, placement)):
        return []
    handout = _Handout(snapshot, placement)
    for request in requests:
        handout.give(request, handout.within(request.scope), partial(handout.why, request))
    # Only a job that lacks hardware would gain by asking for something else.
    flexible = [request for request in requests if request.kind in _FOR_HARDWARE]
    for request in flexible:
        handout.give(request, handout.of_models(handout.models(request.scope)), lambda spare: Why.OTHER_PARTITION)
    for request in flexible:
        handout.give(request, handout.of_models(None), lambda spare: Why.OTHER_MODEL)
    return [Finding(*key, gpus) for key, gpus in sorted(handout.found.items())]


def _requests(snapshot: Snapshot, blockers: Mapping[int, Blocker], placement: Placement) -> list[_Request]:
    """In the scheduler's order, with those that lack more than GPUs last."""
    known = catalog.current()
    found: dict[Hashable, _Request] = {}
    for job in sorted(snapshot.queued, key=lambda job: not blockers[job.pk].competes):
        blocker, wait = blockers[job.pk], job.wait
        if job.gpus and job.eligible_at and blocker.in_line and blocker.kind is not BlockerKind.ARRAY_LIMIT:
            scope, shape = Scope.of(job.partitions, job.model, wait), Shape.of(job.gpus, wait)
            scope = placement.narrowed(scope, shape, wait.required_nodes)
            key = (blocker.kind, scope, shape, job.gpus, wait.cpus, wait.mem_mib, wait.whole_nodes)
            if key not in found:
                found[key] = _Request(blocker.kind, scope, shape, job.gpus, wait)
            found[key].left += job.gpus * (job.tasks or 1) * known.model(job.model).share
    return list(found.values())


def _spares(snapshot: Snapshot) -> Iterator[_Spare]:
    """A faulty card is not in service, and one whose state is not known is not free."""
    nodes = snapshot.provider.nodes.filter(retired_at=None, gpus_total__gt=0).exclude(state=NodeState.MAINTENANCE)
    names, known = dict(nodes.values_list("pk", "name")), catalog.current()
    for node, ids in group_identical_nodes(nodes):
        counts = Counter((gpu["model"], False) for gpu in node.slots if gpu["state"] == GpuState.FREE)
        unavailable = [(gpu["model"], True) for gpu in node.gpus if gpu["state"] == GpuState.UNAVAILABLE]
        counts.update(unavailable[len(node.faulty) :])
        for host in (snapshot.hosts.get(names.get(pk, "")) for pk in ids if counts):
            for (model, closed), count in counts.items():
                if host and host.in_service:
                    yield _Spare(host, model, closed, count * known.model(model).share)


class _Handout:
    def __init__(self, snapshot: Snapshot, placement: Placement) -> None:
        self.placement, self.found = placement, defaultdict[tuple[str, str, Why], float](float)
        # Lists are taken from their ends: open GPUs first, and of those the most on one node.
        self.spares = sorted(_spares(snapshot), key=lambda spare: (not spare.closed, spare.left, spare.host.name))
        self.reserved = set(snapshot.provider.nodes.filter(state=NodeState.RESERVED).values_list("name", flat=True))
        closed = Partition.objects.filter(provider=snapshot.provider, accepts_jobs=False)
        self.closed_partitions = set(closed.values_list("name", flat=True))
        self.within, self.of_models, self.models = cache(self._within), cache(self._of_models), cache(self._models)
        self._fits = cache(self._fits_now)
        self._kept_for_others: set[str] = set()  # nodes that a job further ahead is gathering
        self._gathering: set[Scope] = set()

    def give(self, request: _Request, spares: list[_Spare], why: Callable[[_Spare], Why]) -> None:
        while spares and request.left > _NONE:
            spare = spares[-1]
            if (gpus := min(spare.left, request.left)) > _NONE:
                self.found[spare.model, ",".join(spare.host.partitions), why(spare)] += gpus
                spare.left, request.left = spare.left - gpus, request.left - gpus
            else:
                spares.pop()

    def _within(self, scope: Scope) -> list[_Spare]:
        nodes = self.placement.nodes(scope)
        return [spare for spare in self.spares if spare.host.name in nodes and _is_wanted(spare.model, scope)]

    def _models(self, scope: Scope) -> frozenset[str]:
        """Those that the job could get."""
        held = {model for name in self.placement.nodes(scope) for model in self.placement.hosts[name].gpus}
        return frozenset(scope.model.split(", ") if scope.model else held)

    def _of_models(self, models: frozenset[str] | None) -> list[_Spare]:
        return [it for it in self.spares if not it.closed and (models is None or it.model.lower() in models)]

    def why(self, request: _Request, spare: _Spare) -> Why:
        host = spare.host
        if request.kind is BlockerKind.QUOTA:
            return Why.QUOTA
        if request.kind is BlockerKind.RESERVATION or self._is_reserved(spare, request.scope):
            return Why.RESERVED
        if spare.closed and host.partitions and self.closed_partitions.issuperset(host.partitions):
            return Why.OTHER_PARTITION
        if request.wait.whole_nodes and any(host.taken.values()):
            return Why.SCATTERED
        if not _has_room(host, request):
            return Why.CPUS_OR_MEMORY
        if spare.closed or request.kind is BlockerKind.OTHER:
            return Why.UNKNOWN
        if not self._fits(request):
            if request.scope not in self._gathering:
                self._gathering.add(request.scope)
                self._kept_for_others |= self.placement.nodes(request.scope)
            return Why.SCATTERED
        behind = request.kind is BlockerKind.PRIORITY and host.name in self._kept_for_others
        return Why.SCATTERED if behind else Why.UNKNOWN

    def _is_reserved(self, spare: _Spare, scope: Scope) -> bool:
        if not spare.closed or scope.reservation:
            return False
        windows = self.placement.windows(scope).get(spare.host.name, ())
        return spare.host.name in self.reserved or any(it.starts_at <= self.placement.now for it in windows)

    def _fits_now(self, request: _Request) -> bool:
        """On the GPUs that are free, where their nodes have the CPUs and the memory."""
        placement, scope = self.placement, request.scope
        if not fits_now(request.shape, placement.groups(scope)):
            return False
        hosts = map(placement.hosts.__getitem__, placement.nodes(scope))
        roomy = (host.name for host in hosts if any(host.free.values()) and _has_room(host, request))
        return fits_now(request.shape, placement.group(scope, roomy))


def _is_wanted(model: str, scope: Scope) -> bool:
    return not scope.model or model.lower() in scope.model.split(", ")


def _has_room(host: Host, request: _Request) -> bool:
    """Whether it has the job's CPUs and memory. A node that has closed its spare GPUs is asked about one of them."""
    one = host if any(host.free.values()) else replace(host, free={"": 1})
    return 0 not in (host.free_cpus, host.free_mem_mib) and has_room(one, request.gpus, request.wait)
