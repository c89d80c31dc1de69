"""Divides a provider's GPUs and jobs into pools that have nothing in common, as the forecast model needs them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from jobs.queue.blockers import Blocker, BlockerKind
from jobs.queue.snapshot import Pool, Queued, Running, Snapshot
from jobs.queue.windows import Window, windows_by_node

Span = tuple[datetime, datetime | None]


@dataclass(eq=False)
class SharedPool:
    """The GPUs of one model in partitions that share nodes. Their jobs wait for each other."""

    pools: list[Pool]
    nodes: frozenset[str]
    installed: int
    in_service: int
    running: list[tuple[Running, float]] = field(default_factory=list)  # each with its GPUs here
    waiting: list[Queued] = field(default_factory=list)  # in the scheduler's order
    reserved: Counter[Span] = field(default_factory=Counter)  # GPUs

    @property
    def key(self) -> Pool:
        return self.pools[0]


class SharedPools:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.all = [self._of(sorted(pools), nodes) for pools, nodes in _overlapping(snapshot.pools)]
        self._by_pool = {pool: shared for shared in self.all for pool in shared.pools}
        self._by_node: dict[str, dict[str, SharedPool]] = defaultdict(dict)
        for shared in self.all:
            for node in shared.nodes:
                self._by_node[node][shared.key.model] = shared
        self._open_to: dict[tuple[tuple[str, ...], str], list[SharedPool]] = {}

    def _of(self, pools: list[Pool], nodes: frozenset[str]) -> SharedPool:
        hosts, model = [self.snapshot.hosts[name] for name in nodes], pools[0].model
        in_service = sum(host.gpus[model] for host in hosts if host.in_service)
        return SharedPool(pools, nodes, sum(host.gpus[model] for host in hosts), in_service)

    def open_to(self, partitions: tuple[str, ...], model: str) -> list[SharedPool]:
        if (key := (partitions, model)) not in self._open_to:
            found = {self._by_pool[pool] for pool in self.snapshot.pools_of(partitions, model)}
            self._open_to[key] = sorted(found, key=lambda shared: shared.key)
        return self._open_to[key]

    def home_of(self, pk: int, partition: str, model: str, node: str | None) -> SharedPool | None:
        """Where a job ran. Jobs for which that is not known are spread over their pools by those pools' sizes."""
        if there := self._by_node.get(node or ""):
            if model in there:
                return there[model]
            choices = list(there.values())
        else:
            choices = self.open_to(tuple(filter(None, partition.split(","))), model)
        if len(choices) < 2:
            return choices[0] if choices else None
        gpu = pk * 2_654_435_761 % (sum(shared.installed for shared in choices) or 1)  # a prime, to scatter the ids
        return next((shared for shared in choices if (gpu := gpu - shared.installed) < 0), None)

    def fill(self, blockers: Mapping[int, Blocker], known: Collection[Pool]) -> None:
        """Gives each pool its jobs and reservations. `known` are the keys of those that can be forecast."""
        self._add_running(self._add_reservations())
        self._add_waiting(blockers, known)

    def _add_reservations(self) -> set[str]:
        """Returns the nodes that are reserved now. One that floats never begins, and so takes no GPUs."""
        hosts, now = self.snapshot.hosts, self.snapshot.now
        standing = [item for item in self.snapshot.reservations if not item.floating]
        windows = windows_by_node((item for item in standing if item.whole_nodes), now)
        spans = {id(its): _joined(its) for its in {id(its): its for its in windows.values()}.values()}
        reserved_now = set()
        for node, its in windows.items():
            if node in hosts and hosts[node].in_service:
                for model, shared in self._by_node[node].items():
                    for span in spans[id(its)]:
                        shared.reserved[span] += hosts[node].gpus[model]
                if its[0].starts_at <= now:
                    reserved_now.add(node)
        for item in (item for item in standing if item.gpus and not item.whole_nodes):
            times = _joined(next(iter(windows_by_node([item], now).values()), ()))
            left = Counter({model.lower(): gpus for model, gpus in item.gpus.items()})
            for shared in self.all:
                model = shared.key.model
                room = sum(hosts[node].gpus[model] for node in shared.nodes.intersection(item.nodes))
                for asked in (model, ""):
                    taken = min(room, left[asked])
                    room, left[asked] = room - taken, left[asked] - taken
                    shared.reserved += dict.fromkeys(times, taken)  # it drops the zeros
        return reserved_now

    def _add_running(self, reserved_now: Collection[str]) -> None:
        """The end of a job on a node that is reserved or out of service frees nothing."""
        hosts = self.snapshot.hosts
        for job in self.snapshot.running:
            held: dict[SharedPool | None, float] = defaultdict(float)
            for node, gpus in job.shares.items():
                if node in hosts and hosts[node].in_service and node not in reserved_now:
                    share = job.gpus / len(job.shares) if gpus is None else gpus
                    held[self.home_of(job.pk, job.partition, job.model, node)] += share
            if not job.shares:
                held[self.home_of(job.pk, job.partition, job.model, None)] = job.gpus
            for shared, share in held.items():
                if shared and share:
                    shared.running.append((job, share))

    def _add_waiting(self, blockers: Mapping[int, Blocker], known: Collection[Pool]) -> None:
        """A job that can use several pools joins the one with the least demand ahead of it for its size.

        One that waits inside a reservation, or for nodes that are down, does not wait for a pool's GPUs.
        """
        demand = {shared: sum(gpus for _, gpus in shared.running) for shared in self.all}
        for job in self.snapshot.queued:
            blocker = blockers[job.pk]
            if not job.gpus or not blocker.in_line or blocker.kind is BlockerKind.NODES or job.wait.reservation:
                continue
            choices = [shared for shared in self.open_to(job.partitions, job.model) if shared.in_service >= job.gpus]
            if len(choices) > 1:
                choices.sort(key=lambda it: (it.key not in known, (demand[it] + (job.gpus or 0)) / it.in_service))
            if choices:
                choices[0].waiting.append(job)
                demand[choices[0]] += job.gpus * competing_tasks(job, blocker)


def competing_tasks(job: Queued, blocker: Blocker) -> int:
    """An array that is at its limit starts a task only as another ends."""
    return 1 if blocker.kind is BlockerKind.ARRAY_LIMIT else job.tasks or 1


def _overlapping(pools: Mapping[Pool, frozenset[str]]) -> list[tuple[list[Pool], frozenset[str]]]:
    groups: list[tuple[list[Pool], frozenset[str]]] = []
    for pool, nodes in sorted(pools.items()):
        members, apart = [pool], []
        for others, theirs in groups:
            if others[0].model == pool.model and not theirs.isdisjoint(nodes):
                members, nodes = members + others, nodes | theirs
            else:
                apart.append((others, theirs))
        groups = [*apart, (members, nodes)]
    return groups


def _joined(windows: Iterable[Window]) -> list[Span]:
    """Of windows in the order of their starts, so that GPUs in two at once count once."""
    spans: list[Span] = []
    for window in windows:
        if not spans or ((end := spans[-1][1]) and end < window.starts_at):
            spans.append((window.starts_at, window.ends_at))
        elif end:
            spans[-1] = (spans[-1][0], window.ends_at and max(end, window.ends_at))
    return spans
