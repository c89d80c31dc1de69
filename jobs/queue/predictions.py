"""Puts a pool's rows into the model's terms, and its answers into ours. It loads NumPy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from itertools import chain, count, product

import numpy as np

from jobs.queue.blockers import Blocker
from jobs.queue.bottlenecks import find_bottlenecks, has_whole_pool
from jobs.queue.forecast.examples import MAX_LOG
from jobs.queue.forecast.model import Model, plan, predict, predict_new, train
from jobs.queue.forecast.state import RECENT, Block, Floats, Jobs, Log, State
from jobs.queue.history import Past, latest_starts
from jobs.queue.outlook import FURTHEST, Forecast, RequestWaits, believable_estimate
from jobs.queue.shared_pools import SharedPool, SharedPools, competing_tasks
from jobs.queue.snapshot import Pool, Snapshot

MAX_RECENT = 6000  # starts of all a provider's pools together
MAX_FURTHER_TASKS = 10_000  # of a pool's arrays, beside the first of each
LIMITS = (30, 60, 120, 240, 480, 720, 1440, 2880, 4320, 10_080, 43_200)  # minutes, of requests that are forecast ahead


class _Numbers(defaultdict[str, int]):
    """A number from 1 for each name, and 0 for none."""

    def __init__(self) -> None:
        super().__init__(count(1).__next__, {"": 0})

    def of(self, names: Iterable[str]) -> list[int]:
        return [self[name] for name in names]


def read_model(data: bytes | memoryview | None) -> Model | None:
    return Model.from_bytes(bytes(data)) if data else None


def learn(pool: SharedPool, attempts: Sequence[Past], now: datetime, previous: Model | None) -> Model | None:
    jobs = _past(attempts[:MAX_LOG], _Numbers(), _Numbers())
    return train(Log(jobs, pool.installed), now.timestamp(), previous)


def forecast_pools(
    pools: SharedPools, blockers: Mapping[int, Blocker], models: Mapping[Pool, Model]
) -> tuple[dict[int, Forecast], list[RequestWaits]]:
    """For the waiting jobs by id, and for new requests."""
    pools.fill(blockers, models)
    snapshot, recent = pools.snapshot, latest_starts(pools, min(RECENT * len(pools.all), MAX_RECENT))
    partitions = snapshot.provider.partitions.values_list("name", "accepts_jobs", "max_minutes")
    longest = {name: 0 if accepts is False else minutes for name, accepts, minutes in partitions}
    forecasts: dict[int, Forecast] = {}
    requests: list[RequestWaits] = []
    for pool in pools.all:
        if (model := models.get(pool.key)) and pool.in_service:
            queue = _Queue(snapshot, pool, blockers, recent.get(pool, ()))
            forecasts |= queue.forecast_jobs(partial(predict, model))
            requests += queue.forecast_requests(model, longest)
    return _with_bottlenecks(snapshot, blockers, forecasts, chain(*recent.values())), requests


def _with_bottlenecks(
    snapshot: Snapshot, blockers: Mapping[int, Blocker], forecasts: Mapping[int, Forecast], recent: Iterable[Past]
) -> dict[int, Forecast]:
    """Such a job must get through both. One that waits for anything else, such as a licence, gets no forecast."""
    found = {pk: forecast for pk, forecast in forecasts.items() if has_whole_pool(blockers[pk])}
    by_owner = defaultdict(list)
    for attempt in recent:
        by_owner[attempt.owner].append(attempt)
    for pool, holds in find_bottlenecks(snapshot, blockers) if len(found) < len(forecasts) else ():
        owners = {job.owner for job in pool.waiting} | {job.owner for job, _ in pool.running}
        theirs = [attempt for owner in owners for attempt in by_owner[owner]]
        for pk, planned in _Queue(snapshot, pool, blockers, theirs).forecast_jobs(plan).items():
            if pk in holds and (learned := forecasts.get(pk)) and learned.start_p90 and planned.start_p90:
                p50, p90 = max(learned.start_p50, planned.start_p50), max(learned.start_p90, planned.start_p90)
                found[pk] = Forecast(p50, p90, "history")
    return found


class _Queue:
    """One pool now. A job's partition is its class of service."""

    def __init__(
        self, snapshot: Snapshot, pool: SharedPool, blockers: Mapping[int, Blocker], recent: Sequence[Past]
    ) -> None:
        self.snapshot, self.pool, self.users, self.partitions = snapshot, pool, _Numbers(), _Numbers()
        now, jobs = snapshot.now, pool.waiting
        further = np.array([competing_tasks(job, blockers[job.pk]) - 1 for job in jobs], np.intp)
        tasks = 1 + np.diff(np.minimum(further.cumsum(), MAX_FURTHER_TASKS), prepend=0)
        self.first_tasks, rows = tasks.cumsum() - tasks, np.repeat(np.arange(len(jobs)), tasks)
        self.not_before = _seconds(blockers[job.pk].not_before for job in jobs)
        waiting = Jobs.of(
            [job.gpus or 0 for job in jobs],
            limit=60 * np.array([job.time_limit for job in jobs], float),
            eligible=np.fmin(_seconds(job.eligible_at for job in jobs), now.timestamp()),
            user=self.users.of(job.owner for job in jobs),
            queue=self.partitions.of(",".join(job.partitions) for job in jobs),
        )
        self.state = State(
            now.timestamp(),
            pool.in_service,
            self._running(),
            waiting[rows],
            _past(recent, self.users, self.partitions).latest_starts(),
            [Block(at.timestamp(), end.timestamp() if end else math.inf, n) for (at, end), n in pool.reserved.items()],
            self.not_before[rows],
            _seconds(believable_estimate(job.estimated_start, now) for job in jobs)[rows],
            np.array([not blockers[job.pk].competes for job in jobs], bool)[rows],
        )

    def _running(self) -> Jobs:
        jobs = [job for job, _ in self.pool.running]
        start = np.fmin(_seconds(job.started_at for job in jobs), self.snapshot.now.timestamp())
        limit = _seconds(job.deadline for job in jobs) - start
        return Jobs.of(
            [gpus for _, gpus in self.pool.running],
            limit=np.where(np.isnan(limit), 60 * np.array([job.time_limit for job in jobs], float), limit),
            start=start,
            user=self.users.of(job.owner for job in jobs),
            queue=self.partitions.of(job.partition for job in jobs),
        )

    def forecast_jobs(self, waits: Callable[[State], tuple[Floats, Floats]]) -> dict[int, Forecast]:
        """An array's forecast is that of its next task."""
        if not self.pool.waiting:
            return {}
        now, (p50, p90) = self.state.now, waits(self.state)
        known = p90[self.first_tasks] < FURTHEST.total_seconds()
        minutes = (np.ceil(np.fmax(now + it[self.first_tasks], self.not_before) / 60).tolist() for it in (p50, p90))
        moment: Callable[[float], datetime] = cache(lambda minute: datetime.fromtimestamp(60 * minute, UTC))
        return {
            job.pk: Forecast(moment(median), moment(bound), "history")
            for job, is_known, median, bound in zip(self.pool.waiting, known.tolist(), *minutes, strict=True)
            if is_known
        }

    def forecast_requests(self, model: Model, longest: Mapping[str, int | None]) -> list[RequestWaits]:
        """`longest`: each partition's limit in minutes, which is 0 if it takes no jobs."""
        grids = [grid for pool in self.pool.pools if (grid := self._grid(pool, longest.get(pool.partition)))]
        if not grids:
            return []
        cells = [(self.partitions[it.pool.partition], *cell) for it in grids for cell in product(it.gpus, it.minutes)]
        queue, gpus, minutes = np.array(cells).T
        p50, p90 = predict_new(model, self.state, Jobs.of(gpus, limit=60 * minutes, queue=queue))
        waits = (
            (math.ceil(median / 60), math.ceil(bound / 60)) if bound < FURTHEST.total_seconds() else None
            for median, bound in zip(p50.tolist(), p90.tolist(), strict=True)
        )
        for grid in grids:
            grid.waits = [[next(waits) for _ in grid.minutes] for _ in grid.gpus]
        return grids

    def _grid(self, pool: Pool, longest: int | None) -> RequestWaits | None:
        hosts = [self.snapshot.hosts[name] for name in self.snapshot.pools[pool]]
        largest = sum(host.gpus[pool.model] for host in hosts if host.in_service)
        if not largest or longest == 0:
            return None
        sizes = [*(2**power for power in range((largest - 1).bit_length())), largest]
        limits = [*(limit for limit in LIMITS if limit < longest), longest] if longest else list(LIMITS)
        return RequestWaits(pool, sizes, limits, [])


def _seconds(moments: Iterable[datetime | None]) -> Floats:
    return np.array([moment and moment.timestamp() for moment in moments], float)


def _past(attempts: Sequence[Past], users: _Numbers, partitions: _Numbers) -> Jobs:
    gpus, limit, eligible, start, end = np.array([attempt[:5] for attempt in attempts], float).reshape(-1, 5).T
    user, queue = users.of(it.owner for it in attempts), partitions.of(it.partition for it in attempts)
    return Jobs.of(gpus, limit=60 * limit, eligible=eligible, start=start, end=end, user=user, queue=queue)
