"""Answers a stored question from the ledger. It writes nothing, and only a replay's own process imports it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from django.utils import timezone

from fleet.catalog import NO_GPU
from fleet.models import Provider
from jobs.capacity import scope, supply
from jobs.capacity.replay.hardware import NO_CHANGE, Change, Hardware, Known, longest_known
from jobs.capacity.replay.models import Replay
from jobs.capacity.replay.results import Result, Scope, Verdict
from jobs.capacity.replay.runs import Runs, Want, read_runs
from jobs.capacity.replay.study import study
from jobs.capacity.replay.workload import Flags, Fleet, Workload
from jobs.queue.forecast.state import Floats
from jobs.usage.live import Horizons

READING = 0.3  # its share of the progress
PARTS = 64  # a share of a GPU is a whole number of these, so that sums of sizes are exact


class Request(NamedTuple):
    size: float
    homes: list[int]  # the pools in which it can really have run
    choices: list[tuple[int, tuple[str, ...]]]  # the pools that it could use, those first, each by which partitions


def answer(replay: Replay, progress: Callable[[float], None] = lambda share: None) -> Result:
    providers = list(Provider.objects.filter(cluster=replay.provider.cluster).values_list("pk", flat=True))
    polls = [at for (pk, _), (at, _) in Horizons(timezone.now()).by_kind.items() if pk in providers]
    start, end = scope.Scope(replay.first_day, replay.last_day).edges
    spans = supply.spans(start, min(end, polled := max(polls, default=0)), providers)
    if not (known := longest_known(spans)):
        return Result(Verdict.TOO_LITTLE_HISTORY)
    hardware, about = Hardware(replay.provider, spans, known), Scope(known.since, known.until)
    about.unseen_hours = known.unseen / 3600
    joined = hardware.open_to(_names(replay.partition), replay.model) if replay.add_gpus else []
    joined = [pool for pool in joined if hardware.pools.all[pool].key.model == replay.model][:1]
    change = Change(dict.fromkeys(joined, replay.add_gpus), frozenset(replay.remove_nodes))
    touched = hardware.pools_with(change.removed).union(joined)
    if not touched or (replay.add_gpus and not joined):
        return Result(Verdict.TOO_LITTLE_HISTORY, about)

    runs, wants = read_runs(providers, known.since, known.until, polled // 1000, lambda part: progress(READING * part))
    jobs, requests, about.left_out = _workload(runs, wants, hardware, known)
    del runs
    everywhere = range(len(hardware.labels))
    holds = [_really_held(jobs, requests, pool) for pool in everywhere]
    real, changed = (_fleet(hardware, it, holds, requests) for it in (NO_CHANGE, change))
    about.left_out += int(_of_requests(jobs, [not options for options in real.options]).sum())
    pools = _sharing_jobs(touched, real.options)
    about.pools = [hardware.labels[pool] for pool in pools]
    real, changed = _only(pools, real), _only(pools, changed)
    jobs = jobs[_of_requests(jobs, [bool(options) for options in real.options])]
    return study(jobs, real, changed, about, lambda part: progress(READING + (1 - READING) * part))


def _names(partitions: str) -> tuple[str, ...]:
    return tuple(filter(None, partitions.split(",")))


def _of_requests(jobs: Workload, flags: Sequence[bool]) -> Flags:
    return np.array(flags, bool)[jobs.request]


def _workload(runs: Runs, wants: list[Want], hardware: Hardware, known: Known) -> tuple[Workload, list[Request], int]:
    """With the number of jobs whose size is not known. A job that was resized does the same work at its largest."""
    ran, running = ~np.isnan(runs.started), runs.started < known.since
    came = np.fmin(runs.came, runs.started)
    leaves = np.where(ran | np.isnan(runs.ended), np.inf, runs.ended)
    wants_gpus = np.array([want.model != NO_GPU for want in wants], bool)[runs.want] & (runs.cards != 0)
    there = wants_gpus & (came < np.minimum(leaves, known.until)) & ~(running & (runs.card_seconds == 0))
    rows = np.flatnonzero(there & ~np.isnan(runs.cards))
    rows = rows[np.lexsort((came[rows], ~running[rows]))]
    shares = np.array([hardware.models.model(want.model).share for want in wants])[runs.want[rows]]
    parts = np.maximum(1, np.floor(runs.cards[rows] / shares * PARTS + 1e-3)).astype(np.int64)
    kinds, request = np.unique(parts * len(wants) + runs.want[rows], return_inverse=True)
    requests = [_request(wants[it % len(wants)], it // len(wants) / PARTS, hardware) for it in kinds.tolist()]
    came = np.maximum(came[rows], known.since)
    waited = np.fmin(runs.started, leaves)[rows] - came
    jobs = Workload(
        came=came,
        size=parts / PARTS,
        limit=np.where(runs.limit[rows] > 0, runs.limit[rows], np.inf),
        run=np.round(runs.card_seconds[rows] / runs.cards[rows]),
        leaves=leaves[rows],
        real_wait=np.where(running[rows] | np.isnan(runs.came[rows]), np.nan, waited),
        quota_wait=runs.held_back[rows],
        running=running[rows],
        user=runs.user[rows],
        request=request,
    )
    return jobs, requests, int(there.sum()) - len(rows)


def _request(want: Want, size: float, hardware: Hardware) -> Request:
    """One that was never seen waiting is taken to have asked for what it got."""
    partitions = _names(want.partition)
    if not hardware.open_to(partitions, want.model) and want.model:  # its partition has no known nodes
        partitions = ()
    homes = hardware.open_to(partitions, want.model)
    choices = [(pool, partitions) for pool in homes]
    if want.asked_model is not None:
        asked = _names(want.asked_partition or "")
        choices += [(pool, asked) for pool in hardware.open_to(asked, want.asked_model)]
    return Request(size, homes, choices)


def _really_held(jobs: Workload, requests: Sequence[Request], pool: int) -> Floats:
    own = jobs[_of_requests(jobs, [it.homes == [pool] for it in requests]) & (jobs.run > 0)]
    starts = own.came + np.nan_to_num(own.real_wait)
    return np.column_stack((starts, starts + own.run, own.size))


def _fleet(hardware: Hardware, change: Change, holds: Sequence[Floats], requests: Sequence[Request]) -> Fleet:
    pools = [hardware.supply(pool, change, held) for pool, held in enumerate(holds)]

    @cache
    def room(pool: int, partitions: tuple[str, ...]) -> float:
        return min(hardware.room(pool, partitions, change), float(pools[pool].installed.max()))

    fitting = ([pool for pool, partitions in it.choices if it.size <= room(pool, partitions)] for it in requests)
    return Fleet(pools, [tuple(dict.fromkeys(options)) for options in fitting])


def _sharing_jobs(pools: set[int], options: Sequence[tuple[int, ...]]) -> list[int]:
    while more := {pool for some in options if pools.intersection(some) for pool in some} - pools:
        pools = pools | more
    return sorted(pools)


def _only(pools: list[int], fleet: Fleet) -> Fleet:
    options = [tuple(pools.index(pool) for pool in some if pool in pools) for some in fleet.options]
    return Fleet([fleet.pools[pool] for pool in pools], options)
