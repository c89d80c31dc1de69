"""A cluster's GPUs over time, by pool, from the ledger of its nodes. Times are whole Unix seconds."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fleet import catalog
from fleet.models import Provider
from jobs.capacity.replay.pools import Equipment, label_of, shared_pools
from jobs.capacity.replay.results import DAY
from jobs.capacity.replay.workload import Supply
from jobs.capacity.supply import Span, State
from jobs.queue.forecast.state import Floats

LONGEST_GAP = DAY  # through which a node that was not seen is taken to have stayed as it was
HOUR = 3600


class Known(NamedTuple):
    since: int
    until: int
    unseen: int  # seconds, in gaps


class Change(NamedTuple):
    added: dict[int, int]  # GPUs, by the number of their pool
    removed: Collection[str]  # nodes


NO_CHANGE = Change({}, ())


def longest_known(spans: Iterable[Span]) -> Known | None:
    """The longest time in which gpudeck never lost sight of all the nodes for long."""
    found: list[Known] = []
    for since, until in sorted({(it.since // 1000, it.until // 1000) for it in spans if it.state is not State.UNKNOWN}):
        if not found or since - (last := found[-1]).until > LONGEST_GAP:
            found.append(Known(since, until, 0))
        else:
            found[-1] = Known(last.since, max(last.until, until), last.unseen + max(0, since - last.until))
    return max(reversed(found), key=lambda it: it.until - it.since, default=None)


class Hardware:
    """Its pools are numbered by their place in `pools.all`."""

    def __init__(self, provider: Provider, spans: Iterable[Span], known: Known) -> None:
        self.known, self.models = known, catalog.current()
        self._spans: dict[Equipment, list[tuple[str, tuple[float, ...]]]] = defaultdict(list)
        self._nodes: dict[Equipment, Counter[str]] = defaultdict(Counter)  # the most GPUs that each had
        spellings, states = {}, dict[str, State]()
        for span in sorted(spans, key=attrgetter("since")):
            since, until = max(span.since // 1000, known.since), min(span.until // 1000, known.until)
            if span.state is not State.UNKNOWN or span.until - span.since > 1000 * LONGEST_GAP:
                states[span.node] = span.state
            if since < until:
                state, gpus = states.get(span.node), round(span.gpus / self.models.model(span.model).share)
                usable, planned = state is State.IN_SERVICE, state in (State.RESERVED, State.PLANNED)
                kind = Equipment(span.partitions, span.model.lower())
                self._spans[kind].append((span.node, (since, until, gpus, gpus * usable, gpus * planned)))
                self._nodes[kind][span.node] = max(gpus, self._nodes[kind][span.node])
                spellings[kind.model] = span.model
        self.pools = shared_pools(provider, {kind: nodes.total() for kind, nodes in self._nodes.items()})
        self.labels = [label_of(pool, spellings[pool.key.model], self.models) for pool in self.pools.all]
        self._kinds = [[kind for kind in self._nodes if repr(kind) in pool.nodes] for pool in self.pools.all]

    def open_to(self, partitions: tuple[str, ...], model: str) -> list[int]:
        return [self.pools.all.index(pool) for pool in self.pools.open_to(partitions, model.lower())]

    def pools_with(self, nodes: Collection[str]) -> set[int]:
        having = {kind for kind, own in self._nodes.items() if own.keys() & nodes}
        return {number for number, kinds in enumerate(self._kinds) if having.intersection(kinds)}

    def room(self, pool: int, partitions: tuple[str, ...], change: Change) -> int:
        """The GPUs that a job for these partitions can reach there. New ones join all the pool's partitions."""
        kinds = [
            it for it in self._kinds[pool] if not (partitions and it.partitions) or {*partitions} & {*it.partitions}
        ]
        kept = sum(gpus for kind in kinds for node, gpus in self._nodes[kind].items() if node not in change.removed)
        return kept + change.added.get(pool, 0)

    def supply(self, pool: int, change: Change, holds: Floats) -> Supply:
        """`holds` has the start, end and size of what really ran there.

        Jobs run on nodes that are draining or reserved. So GPUs that are out of service are usable in each hour in
        which they were used. New GPUs are out of service only while all the cluster's are.
        """
        since, until, _ = self.known
        real, kept = (self._table(self._kinds[pool], removed) for removed in ((), change.removed))
        whole = self._table(self._spans, ()) if pool in change.added else real
        edges = np.unique(np.concatenate((whole[:, :2].ravel(), np.arange(since, until, HOUR), [until])))
        times, (installed, usable, planned) = edges[:-1], _levels(kept, edges[:-1])
        in_use = np.ceil(_most_held(holds, edges))
        usable = usable + (in_use - _levels(real, times)[1]).clip(0, installed - usable)
        if added := change.added.get(pool):
            _, any_usable, any_planned = _levels(whole, times) > 0
            installed, usable = installed + added, usable + added * (any_usable | (usable > 0))
            planned = planned + added * (any_planned & (usable == 0))
        steps = np.diff([installed, usable, planned], prepend=-1).any(axis=0)
        share = self.models.model(self.pools.all[pool].key.model).share
        return Supply(times[steps], installed[steps], usable[steps], planned[steps], share)

    def _table(self, kinds: Iterable[Equipment], without: Collection[str]) -> Floats:
        rows: Sequence[tuple[float, ...]] = [
            row for it in kinds for node, row in self._spans[it] if node not in without
        ]
        return np.array(rows, float).reshape(-1, 5)


def _levels(table: Floats, times: Floats) -> Floats:
    """For each column after a start and an end, its sum over the rows that last at each of these times."""
    starts, ends, *columns = table.T
    first, after, length = times.searchsorted(starts), times.searchsorted(ends), len(times) + 1
    return np.array([(np.bincount(first, it, length) - np.bincount(after, it, length)).cumsum()[:-1] for it in columns])


def _most_held(holds: Floats, edges: Floats) -> Floats:
    """At any moment from each of these times until the next."""
    times = np.unique(np.concatenate((holds[:, 0], edges)))
    return np.maximum.reduceat(_levels(holds, times)[0], times.searchsorted(edges))[:-1]
