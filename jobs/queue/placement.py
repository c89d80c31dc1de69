"""Whether a job's GPUs fit on a set of nodes, and from when reservations leave it room."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from fleet.providers.reports import ReservationReport, Waiting
from jobs.queue.snapshot import Host, Running
from jobs.queue.windows import Window, first_in_the_way, windows_by_node


class Shape(NamedTuple):
    """How many GPUs a job asks for, and how they may be spread over nodes."""

    gpus: int
    per_node: int = 1
    min_nodes: int = 1
    max_nodes: int | None = None

    @classmethod
    def of(cls, gpus: int, wait: Waiting) -> "Shape":
        if wait.in_parts and wait.gpus_per_node:
            return cls(wait.gpus_per_node, wait.gpus_per_node, 1, 1)
        if not gpus:  # it is placed on `node_slots`
            return cls(wait.min_nodes or 1, 1, wait.min_nodes or 1, wait.max_nodes)
        return cls(gpus, wait.gpus_per_node or 1, wait.min_nodes or 1, wait.max_nodes)

    def fits(self, sizes: Iterable[tuple[int, int]]) -> bool:
        """`sizes` are pairs of a number of GPUs and how many nodes have so many."""
        gpus = nodes = 0
        for size, count in sorted(sizes, reverse=True):
            if size >= self.per_node:
                count = count if self.max_nodes is None else min(count, self.max_nodes - nodes)
                gpus, nodes = gpus + count * (size - size % self.per_node), nodes + count
        return gpus >= self.gpus and nodes >= min(self.min_nodes, self.gpus)


class Scope(NamedTuple):
    """What decides which nodes a job may use."""

    partitions: tuple[str, ...]
    model: str
    reservation: str = ""
    excluded: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    @classmethod
    def of(cls, partitions: tuple[str, ...], model: str, wait: Waiting) -> "Scope":
        # Nodes that it names are all that it gets only if they are as many as it may have.
        named_all = wait.max_nodes is not None and len(wait.required_nodes) >= wait.max_nodes
        return cls(partitions, model, wait.reservation, wait.excluded_nodes, wait.required_nodes if named_all else ())


class Alike(NamedTuple):
    """Nodes that are the same to one job."""

    gpus: int
    free: int
    in_service: bool
    windows: tuple[Window, ...]
    nodes: int

    def closed_at(self, moment: datetime) -> bool:
        return first_in_the_way(self.windows, moment, 1) is not None


class Opening(NamedTuple):
    at: datetime | None  # None if reservations leave it no room as far as they are known
    after: Window | None  # the one whose end it must wait for


class Placement:
    """One provider's nodes and reservations. Its answers are cached, since many jobs ask alike."""

    def __init__(
        self, hosts: Mapping[str, Host], reservations: Sequence[ReservationReport], now: datetime | None = None
    ) -> None:
        self.hosts, self.reservations = hosts, {item.name: item for item in reservations}
        self.now = now or datetime.now(UTC)
        self._windows: dict[str, dict[str, tuple[Window, ...]]] = {}
        self._nodes: dict[Scope, frozenset[str]] = {}
        self._groups: dict[Scope, list[Alike]] = {}

    def nodes(self, scope: Scope) -> frozenset[str]:
        if scope not in self._nodes:
            if scope.reservation or scope.excluded or scope.only:
                found = self.nodes(Scope(scope.partitions, scope.model)).difference(scope.excluded)
                own = self.reservations.get(scope.reservation)
                found = found.intersection(own.nodes) if own and not own.flexible else found
                self._nodes[scope] = found.intersection(scope.only) if scope.only else found
            else:
                self._nodes[scope] = frozenset(name for name, host in self.hosts.items() if _serves(host, scope))
        return self._nodes[scope]

    def narrowed(self, scope: Scope, shape: Shape, required: tuple[str, ...]) -> Scope:
        """A job that fits on the nodes which it names waits for those, whatever else is free."""
        named = scope._replace(only=required)
        return named if required and fits_when_empty(shape, self.groups(named)) else scope

    def windows(self, scope: Scope) -> dict[str, tuple[Window, ...]]:
        if (inside := scope.reservation) not in self._windows:
            self._windows[inside] = windows_by_node(self.reservations.values(), self.now, inside=inside)
        return self._windows[inside]

    def groups(self, scope: Scope) -> list[Alike]:
        if scope not in self._groups:
            self._groups[scope] = self.group(scope, self.nodes(scope))
        return self._groups[scope]

    def group(self, scope: Scope, names: Iterable[str]) -> list[Alike]:
        windows, model = self.windows(scope), scope.model
        # By identity, which is far quicker than hashing each node's windows.
        counts: Counter[tuple[int, int, bool, int]] = Counter()
        by_id = {}
        for name in names:
            host, its = self.hosts[name], windows.get(name, ())
            by_id[id(its)] = its
            counts[_of(model, host.gpus), _of(model, host.free), host.in_service, id(its)] += 1
        return [Alike(*key[:3], by_id[key[3]], count) for key, count in counts.items()]


class Releases:
    """When running jobs give their GPUs back, at the latest."""

    def __init__(self, placement: Placement, running: Iterable[Running]) -> None:
        self.placement = placement
        self.ends = sorted((job.deadline, job.pk, job) for job in running if job.deadline)
        self._known: dict[tuple[Scope, Shape], datetime | None] = {}

    def free_by(self, scope: Scope, shape: Shape) -> datetime | None:
        """None if enough are free now, or if jobs with no limit hold them."""
        if (scope, shape) not in self._known:
            self._known[scope, shape] = self._free_by(scope, shape)
        return self._known[scope, shape]

    def _free_by(self, scope: Scope, shape: Shape) -> datetime | None:
        placement, model = self.placement, scope.model
        nodes, windows = placement.nodes(scope), placement.windows(scope)
        sizes: Counter[int] = Counter()
        for group in placement.groups(scope):
            sizes[group.free] += group.nodes
        if shape.fits(sizes.items()):
            return None
        free: dict[str, int] = {}
        for deadline, _, job in self.ends:
            for name in nodes.intersection(job.shares):
                host, gpus = placement.hosts[name], job.shares[name]
                same_model = model in ("", job.model) or len(host.gpus) == 1
                if gpus and same_model and host.in_service and not first_in_the_way(windows.get(name, ()), deadline, 1):
                    before = free.get(name, _of(model, host.free))
                    free[name] = before + gpus
                    sizes[before] -= 1
                    sizes[before + gpus] += 1
                    if shape.fits(sizes.items()):
                        return deadline
        return None


def _of(model: str, by_model: Mapping[str, int]) -> int:
    """A job can ask for several models, as in "h100, t4". They are counted together."""
    return sum(by_model.get(name, 0) for name in model.split(", ")) if model else sum(by_model.values())


def _serves(host: Host, scope: Scope) -> bool:
    in_partition = not (scope.partitions and host.partitions) or any(
        name in host.partitions for name in scope.partitions
    )
    return in_partition and (not scope.model or any(name in host.gpus for name in scope.model.split(", ")))


def has_room(host: Host, gpus: int, wait: Waiting) -> bool:
    """For the job's CPUs and memory, in proportion to the GPUs that it would take there."""
    if wait.whole_nodes and any(host.taken.values()):
        return False
    share = min(gpus, wait.gpus_per_node or sum(host.free.values())) / gpus
    asked_and_free = ((wait.cpus, host.free_cpus), (wait.mem_mib, host.free_mem_mib))
    return all(asked is None or free is None or asked * share <= free for asked, free in asked_and_free)


def fits_when_empty(shape: Shape, groups: Iterable[Alike]) -> bool:
    return shape.fits((group.gpus, group.nodes) for group in groups)


def fits_now(shape: Shape, groups: Iterable[Alike]) -> bool:
    return shape.fits((group.free, group.nodes) for group in groups)


def first_opening(shape: Shape, groups: Sequence[Alike], minutes: int, start: datetime) -> Opening:
    """The earliest start that reservations allow, were there no other jobs. The job must fit on the empty nodes."""
    at, after = start, None
    while True:
        in_the_way = [first_in_the_way(group.windows, at, minutes) for group in groups]
        if shape.fits((group.gpus, group.nodes) for group, it in zip(groups, in_the_way, strict=True) if not it):
            return Opening(at, after)
        windows = list(filter(None, in_the_way))
        ending = [(window.ends_at, window) for window in windows if window.ends_at]
        if not ending:
            return Opening(None, windows[0])
        at, after = min(ending, key=lambda pair: pair[0])


def closing(shape: Shape, groups: Sequence[Alike], now: datetime) -> Window | None:
    """The window by whose start a job must end to fit on the GPUs that are free now. None if there is no such bound."""
    first = [(next((it for it in group.windows if it.whole_nodes), None), group) for group in groups if group.free]
    usable = [group for window, group in first if window is None]
    if fits_now(shape, usable):
        return None
    bounded = [(window, group) for window, group in first if window and window.starts_at > now]
    for window, group in sorted(bounded, key=lambda pair: pair[0].starts_at, reverse=True):
        usable.append(group)
        if fits_now(shape, usable):
            return window
    return None
