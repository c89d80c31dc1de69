"""Runs a workload through a backfilling scheduler, with the run times that its jobs really had.

Jobs start in their order. The first that cannot is placed in the forecast's `Profile`, which knows only time limits,
and later jobs may start where they do not delay it. A million jobs pass through here twice, so no step looks at every
job that waits or runs.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jobs.capacity.replay.results import DAY, Order, Policy
from jobs.capacity.replay.workload import Fleet, Supply, Workload
from jobs.queue.forecast.simulation import Profile
from jobs.queue.forecast.state import Floats, Ints

NOTICE = 7 * DAY  # how far ahead the scheduler knows of reservations and maintenance
HALF_LIFE = 7 * DAY  # of past use under fair share, as in Slurm by default
MOST_LIMITS, LIMIT_STEP = 500, 1.05  # more different time limits are rounded up, to steps of this factor
STEPS_PER_END = 16  # a plan is made again after one job has ended for each so many of its steps
JOBS_AT_ONCE = 10_000

_END, _CANCEL, _SUPPLY = range(3)
_NEVER = math.inf
# When, what and in which pool. Then a job's deadline and size for an end, or its rank for a cancellation.
_Event = tuple[float, int, int, float, float]
_Job = tuple[float, float, float, int, tuple["_Pool", ...]]  # its size, limit, run time, row and pools


class Schedule(NamedTuple):
    start: Floats  # NaN if it did not start
    pool: Ints


def schedule(
    jobs: Workload, fleet: Fleet, policy: Policy, until: float, progress: Callable[[int], None] = lambda jobs: None
) -> Schedule:
    """A job that never ran keeps its place in the queue, but takes no GPUs: nobody knows for how long it would."""
    cluster = _Cluster(fleet, len(jobs), plans=policy.order is not Order.WHATEVER_FITS)
    limits, runs = (np.ceil(times * (1 + policy.slack)) for times in (_few(jobs.limit), jobs.run))
    ranks = _fair_ranks(jobs) if policy.order is Order.FAIR_SHARE else np.arange(len(jobs))
    columns = (jobs.came, ranks, jobs.size, limits, runs, jobs.leaves, jobs.running, jobs.request)
    options = [tuple(cluster.pools[number] for number in pools) for pools in fleet.options]
    events = cluster.events
    for first in range(0, len(jobs), JOBS_AT_ONCE):
        some = zip(*(column[first : first + JOBS_AT_ONCE].tolist() for column in columns), strict=True)
        for row, (came, rank, size, limit, run, leaves, running, request) in enumerate(some, first):
            if events[0][0] <= came:
                cluster.run_until(came)
            if running:
                cluster.carry_on(came, (size, limit, run, row, options[request]))
            else:
                cluster.submit(came, rank, (size, limit, run, row, options[request]), leaves)
        progress(min(JOBS_AT_ONCE, len(jobs) - first))
    cluster.run_until(until)
    return cluster.result


def _few(limits: Floats) -> Floats:
    if len(np.unique(limits)) <= MOST_LIMITS:
        return limits
    return np.asarray(LIMIT_STEP ** np.ceil(np.log(limits) / math.log(LIMIT_STEP)))


def _fair_ranks(jobs: Workload) -> Ints:
    """By the work of the same person's earlier jobs, which has mostly been done by the time that this one is next.

    Later work counts for more, as if earlier work had decayed. It is added up as logarithms, to stay finite.
    """
    work = np.log2(1 + jobs.size * jobs.run) + (jobs.came - jobs.came[:1]) / HALF_LIFE
    used, by_user = np.full(len(jobs), -np.inf), jobs.user.argsort(kind="stable")
    for rows in np.split(by_user, np.flatnonzero(np.diff(jobs.user[by_user])) + 1):
        used[rows[1:]] = np.logaddexp2.accumulate(work[rows[:-1]])
    ranks = np.empty(len(jobs), np.intp)
    ranks[used.argsort(kind="stable")] = np.arange(len(jobs))
    return ranks


class _Queue:
    """The ranks of the jobs that wait for one pool, in a line for each size and time limit."""

    def __init__(self, waiting: dict[int, _Job]) -> None:
        self.waiting = waiting
        self.order: list[int] = []  # a heap, as each line is. Only its first job is sure to be waiting still
        self.sizes: list[float] = []
        self.lines: dict[float, tuple[list[float], list[int], list[list[int]]]] = {}  # limits, their firsts and lines

    def add(self, rank: int, size: float, limit: float) -> None:
        heappush(self.order, rank)
        if size not in self.lines:
            insort(self.sizes, size)
            self.lines[size] = [limit], [rank], [[rank]]
            return
        limits, firsts, lines = self.lines[size]
        place = bisect_left(limits, limit)
        if place < len(limits) and limits[place] == limit:
            heappush(lines[place], rank)
            firsts[place] = lines[place][0]
        else:
            limits.insert(place, limit)
            firsts.insert(place, rank)
            lines.insert(place, [rank])

    def tidy(self, size: float, limit: float) -> None:
        """After such a job has left `waiting`."""
        waiting, order = self.waiting, self.order
        while order and order[0] not in waiting:
            heappop(order)
        limits, firsts, lines = self.lines[size]
        line = lines[place := bisect_left(limits, limit)]
        while line and line[0] not in waiting:
            heappop(line)
        if line:
            firsts[place] = line[0]
        elif len(limits) > 1:
            del limits[place], firsts[place], lines[place]
        else:
            del self.lines[size]
            self.sizes.remove(size)


class _Gate:
    """A time beyond which only `spare` more GPUs may be held."""

    __slots__ = ("spare", "time")

    def __init__(self, time: float, spare: float) -> None:
        self.time, self.spare = time, spare


class _Pool:
    def __init__(self, number: int, supply: Supply, waiting: dict[int, _Job], *, plans: bool) -> None:
        self.number, self.plans, self.queue = number, plans, _Queue(waiting)
        self.times: list[float] = supply.times.tolist()
        self.supply: list[float] = supply.usable.tolist()
        drops = np.flatnonzero(np.diff(supply.planned) > 0) + 1 if plans else np.empty(0, np.intp)
        self.drop_times: list[float] = supply.times[drops].tolist()
        self.drop_to: list[float] = supply.usable[drops].tolist()
        self.installed = float(supply.installed[0])
        self.usable = self.free = 0.0  # fewer than none are free while jobs outlast their nodes
        self.deadlines: list[float] = []  # of the jobs that run, in order
        self.freed: list[float] = []  # at each of those
        self.outages: list[_Gate] = []
        self.kept = _Gate(_NEVER, 0)  # for the first in line
        self.planned_for, self.ends_left = -1, 0

    def resupply(self, now: float) -> None:
        """Of the outages in sight, it heeds the next and the deepest."""
        usable = self.supply[max(bisect_right(self.times, now) - 1, 0)]
        self.usable, self.free, self.planned_for = usable, self.free + usable - self.usable, -1
        ahead = range(bisect_right(self.drop_times, now), bisect_right(self.drop_times, now + NOTICE))
        self.outages = []
        for drop in sorted({ahead[0], min(ahead, key=self.drop_to.__getitem__)}) if ahead else ():
            time = self.drop_times[drop]
            held = sum(self.freed[bisect_right(self.deadlines, time) :])
            self.outages.append(_Gate(time, self.drop_to[drop] - held))

    def hold(self, deadline: float, size: float) -> None:
        """A negative size gives GPUs back."""
        self.free -= size
        deadlines, freed = self.deadlines, self.freed
        place = bisect_left(deadlines, deadline)
        if place == len(deadlines) or deadlines[place] != deadline:
            deadlines.insert(place, deadline)
            freed.insert(place, size)
        elif freed[place] == -size:
            del deadlines[place], freed[place]
        else:
            freed[place] += size
        if deadline > self.kept.time:
            self.kept.spare -= size
        for gate in self.outages:
            if deadline > gate.time:
                gate.spare -= size

    def clear_until(self, size: float) -> float:
        """When a job of this size must be over, to be out of the way of planned outages."""
        for gate in self.outages:
            if size > gate.spare:
                return gate.time
        return _NEVER

    def next_job(self, now: float) -> int | None:
        """The rank of the first that may start."""
        queue, free = self.queue, self.free
        if not queue.order or queue.sizes[0] > free:
            return None
        first = queue.order[0]
        size, limit, _, _, _ = queue.waiting[first]
        if size <= free and (not self.outages or now + limit <= self.clear_until(size)):
            return first
        if self.plans and (first != self.planned_for or self.ends_left <= 0):
            self._plan(now, first, size, limit)
        kept, found = self.kept, None
        for size in queue.sizes:
            if size > free:
                break
            until = kept.time if size > kept.spare else _NEVER
            if self.outages:
                until = min(until, self.clear_until(size))
            limits, firsts, _ = queue.lines[size]
            if limits[0] <= until - now:
                rank = min(firsts[: bisect_right(limits, until - now)])
                if found is None or rank < found:
                    found = rank
        return found

    def _plan(self, now: float, rank: int, size: float, limit: float) -> None:
        """Nothing is kept for a job that has to wait until an outage is over."""
        steps, missing = 2, size - self.free
        while steps < len(self.freed) and sum(self.freed[:steps]) < missing:
            steps *= 2
        profile = Profile([now, *self.deadlines[:steps]], list(accumulate(self.freed[:steps], initial=self.free)))
        start, spare = profile.first_gap(size, limit)
        if self.outages and start + limit > self.clear_until(size):
            start = _NEVER
        self.kept.time, self.kept.spare = start, spare
        self.planned_for, self.ends_left = rank, max(steps // STEPS_PER_END, 1)


class _Cluster:
    """A job that can use several pools waits in each, and runs in the first that starts it."""

    def __init__(self, fleet: Fleet, jobs: int, *, plans: bool) -> None:
        self.waiting: dict[int, _Job] = {}  # by rank
        self.pools = [_Pool(number, supply, self.waiting, plans=plans) for number, supply in enumerate(fleet.pools)]
        self.result = Schedule(np.full(jobs, np.nan), np.zeros(jobs, np.intp))
        self._starts, self._places = self.result.start.data, self.result.pool.data  # quicker to write one by one
        self._changed: list[_Pool] = []
        self.events: list[_Event] = [(_NEVER, _END, 0, 0, 0)]
        for pool in self.pools:
            times = {*pool.times, *(max(time - NOTICE, pool.times[0]) for time in pool.drop_times)}
            self.events += [(time, _SUPPLY, pool.number, 0, 0) for time in times]
        heapify(self.events)

    def carry_on(self, now: float, job: _Job) -> None:
        """It may be running on nodes that are draining, but not on any that the fleet does not have."""
        for pool in job[4]:
            if pool.usable - pool.free + job[0] <= pool.installed:
                return self._start(now, job, pool)
        return None

    def submit(self, now: float, rank: int, job: _Job, leaves: float) -> None:
        size, limit, _, _, pools = job
        for pool in pools:
            if size <= pool.free and not pool.queue.order and now + limit <= pool.clear_until(size):
                return self._start(now, job, pool)
        self.waiting[rank] = job
        for pool in pools:
            pool.queue.add(rank, size, limit)
            if size <= pool.free or pool.queue.order[0] == rank:
                self._changed.append(pool)
        if leaves < _NEVER:
            heappush(self.events, (leaves, _CANCEL, 0, rank, 0))
        return self._fill(now) if self._changed else None

    def run_until(self, until: float) -> None:
        events, changed = self.events, self._changed
        while events[0][0] <= until:
            now, kind, number, which, size = heappop(events)
            pool = self.pools[number]
            if kind == _END:
                pool.hold(which, -size)
                pool.ends_left -= 1
            elif kind == _SUPPLY:
                pool.resupply(now)
            elif which in self.waiting:
                self._take(int(which), None)
            if pool.queue.order and pool not in changed:
                changed.append(pool)
            if changed and events[0][0] > now:
                self._fill(now)

    def _fill(self, now: float) -> None:
        while self._changed:
            pool = self._changed.pop(0)
            while (rank := pool.next_job(now)) is not None:
                self._start(now, self._take(rank, pool), pool)

    def _take(self, rank: int, taker: _Pool | None) -> _Job:
        size, limit, _, _, pools = job = self.waiting.pop(rank)
        for pool in pools:
            if pool is not taker and pool.queue.order[0] == rank:
                self._changed.append(pool)
            pool.queue.tidy(size, limit)
        return job

    def _start(self, now: float, job: _Job, pool: _Pool) -> None:
        size, limit, run, row, _ = job
        self._starts[row], self._places[row] = now, pool.number  # type: ignore[call-overload]
        if run:
            deadline = now + (limit if limit > run else run)
            pool.hold(deadline, size)
            heappush(self.events, (now + run, _END, pool.number, deadline, size))
