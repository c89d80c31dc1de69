"""Answers a what-if: chooses a policy, checks the real fleet's replay against what happened, and replays the change.

The policy is chosen on the first jobs alone, and judged on the rest.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from jobs.capacity.replay.results import (
    DAY,
    FEWEST_DAYS,
    FEWEST_JOBS,
    NEGLIGIBLE_WAIT,
    TOLERANCE,
    Answer,
    Check,
    Match,
    Order,
    Outcome,
    Policy,
    Result,
    Scope,
    SizeChange,
    SizeMatch,
    Stretch,
    Verdict,
    Waits,
)
from jobs.capacity.replay.scheduler import Schedule, schedule
from jobs.capacity.replay.workload import Flags, Fleet, Workload
from jobs.queue.forecast.state import Floats

SLACKS = (0, 0.02, 0.05, 0.1, 0.15)
CHOOSING_SHARE, MOST_CHOOSING = 1 / 3, 40_000  # of the jobs
FEWEST_WEEKS = 4  # a shorter time is compared day by day
SIZES = (1, 2, 4, 8, 16)  # the largest job of each class but the last


def study(
    jobs: Workload, real: Fleet, changed: Fleet, scope: Scope, progress: Callable[[float], None] = lambda share: None
) -> Result:
    known = np.flatnonzero(~np.isnan(jobs.real_wait))
    if len(known) < FEWEST_JOBS or scope.until - scope.since < FEWEST_DAYS * DAY:
        return Result(Verdict.TOO_LITTLE_HISTORY, scope, len(known))
    cut = int(known[min(int(len(known) * CHOOSING_SHARE), MOST_CHOOSING)])
    for_choosing, done = cut * len(Order) * len(SLACKS), 0

    def count(more: int) -> None:
        nonlocal done
        done += more
        progress(done / (for_choosing + 2 * len(jobs)))

    policy = _choose(jobs[:cut], real, float(jobs.came[cut]), count)
    count(for_choosing - done)
    before = schedule(jobs, real, policy, scope.until, count)
    match = _match(jobs, before, policy, cut, scope.until)
    if match.verdict is Verdict.POOR:
        return Result(match.verdict, scope, len(known), match)
    after = schedule(jobs, changed, policy, scope.until, count)
    return Result(match.verdict, scope, len(known), match, _answer(jobs, (real, before), (changed, after), scope.until))


def _choose(jobs: Workload, fleet: Fleet, until: float, count: Callable[[int], None]) -> Policy:
    """The one whose waits are nearest to the real ones. Slack only lengthens them, so it stops once they are longer."""
    known = ~np.isnan(jobs.real_wait)
    real, came = _real_waits(jobs, until)[known], jobs.came[known]
    if real.mean() < NEGLIGIBLE_WAIT:
        return Policy()
    distances = {}
    for order in Order:
        for slack in SLACKS:
            waits = _waits(jobs, schedule(jobs, fleet, policy := Policy(order, slack), until, count), until)[known]
            errors = sum(abs(check.replayed - check.real) / check.allowed for check in _checks(real, waits))
            distances[policy] = errors * TOLERANCE + 1 - _overlap(_stretches(came, real, waits, until)[1])
            if waits.mean() >= real.mean():
                break
    return min(distances, key=distances.__getitem__)


def _waits(jobs: Workload, made: Schedule, until: float) -> Floats:
    return np.asarray(np.fmin(made.start, np.minimum(jobs.leaves, until)) - jobs.came)


def _real_waits(jobs: Workload, until: float) -> Floats:
    return np.asarray(np.minimum(jobs.real_wait, until - jobs.came))


def _summary(waits: Floats) -> Waits:
    return Waits(float(waits.mean()), *np.percentile(waits, (50, 90)).tolist())


def _checks(real_waits: Floats, waits: Floats, *, whole_period: bool = False) -> list[Check]:
    """A percentile jumps from nothing to hours as a few more jobs wait, so it may be off by as much as the mean may."""
    real, replayed = _summary(real_waits), _summary(waits)
    return [
        Check(
            name, whole_period, value, getattr(replayed, name), max(NEGLIGIBLE_WAIT, TOLERANCE * max(value, real.mean))
        )
        for name in ("mean", "median", "p90")
        for value in [getattr(real, name)]
    ]


def _stretches(came: Floats, real: Floats, replayed: Floats, until: float) -> tuple[int, list[Stretch]]:
    days = 7 if until - came[0] >= FEWEST_WEEKS * 7 * DAY else 1
    places = ((came - came[0]) // (days * DAY)).astype(np.intp)
    sums = zip(*(np.bincount(places, weights).tolist() for weights in (None, real, replayed)), strict=True)
    return days, [
        Stretch(float(came[0]) + place * days * DAY, jobs, really / jobs, in_replay / jobs)
        for place, (jobs, really, in_replay) in enumerate(sums)
        if jobs
    ]


def _overlap(stretches: list[Stretch]) -> float:
    both = sum(it.jobs * min(it.real, it.replayed) for it in stretches)
    return both / max(sum(it.jobs * it.real for it in stretches), sum(it.jobs * it.replayed for it in stretches))


def _by_size(sizes: Floats) -> Iterator[tuple[int, int | None, Flags]]:
    for above, most in zip((0, *SIZES), (*SIZES, None), strict=True):
        if (rows := (sizes > above) & (sizes <= (most or math.inf))).any():
            yield above + 1, most, rows


def _match(jobs: Workload, made: Schedule, policy: Policy, cut: int, until: float) -> Match:
    """The answer is for the whole period, so the mean must hold for that as well."""
    real, waits, rows = _real_waits(jobs, until), _waits(jobs, made, until), np.flatnonzero(~np.isnan(jobs.real_wait))
    whole = _checks(real[rows], waits[rows], whole_period=True)[0]
    rows = rows[rows >= cut]
    real, waits = real[rows], waits[rows]
    days, stretches = _stretches(jobs.came[rows], real, waits, until)
    overlap = _overlap(stretches) if real.mean() >= NEGLIGIBLE_WAIT else None
    sizes = [
        SizeMatch(least, most, int(own.sum()), _summary(real[own]), _summary(waits[own]))
        for least, most, own in _by_size(jobs.size[rows])
    ]
    checks = [*_checks(real, waits), whole]
    return Match(policy, float(jobs.came[cut]), len(rows), checks, overlap, days, stretches, sizes)


def _answer(jobs: Workload, before: tuple[Fleet, Schedule], after: tuple[Fleet, Schedule], until: float) -> Answer:
    unfit = _unfit(jobs, *after) & ~_unfit(jobs, *before)
    counted = ~unfit & ~jobs.running
    waits = [_waits(jobs, made, until) for _, made in (before, after)]

    def summaries(rows: Flags) -> list[Waits | None]:
        return [_summary(each[rows]) if rows.any() else None for each in waits]

    outcomes = []
    for (fleet, made), each, summary in zip((before, after), waits, summaries(counted), strict=True):
        unstarted = counted & np.isnan(made.start)
        outcomes.append(
            Outcome(
                waits=summary,
                waiting_hours=float(each[counted].sum()) / 3600,
                gave_up=int((unstarted & (jobs.leaves < until)).sum()),
                still_waiting=int((unstarted & (jobs.leaves >= until)).sum()),
                installed_gpu_hours=sum(pool.installed_seconds(until) for pool in fleet.pools) / 3600,
                gpu_hours=float(_gpu_hours(jobs, fleet, made, until).sum()),
            )
        )
    sizes = []
    for least, most, own in _by_size(np.where(counted | unfit, jobs.size, 0)):
        was, becomes = summaries(own & counted)
        sizes.append(SizeChange(least, most, int((own & counted).sum()), was, becomes, int((own & unfit).sum())))
    quota_wait = float(np.nan_to_num(jobs.quota_wait[counted]).mean()) if counted.any() else 0
    lost = float(_gpu_hours(jobs, *before, until)[unfit].sum())
    real = np.nan_to_num(_real_waits(jobs, until))
    unseen = float(real[np.isnan(jobs.quota_wait)].sum() / max(real.sum(), 1))
    return Answer(int(counted.sum()), outcomes[0], outcomes[1], sizes, quota_wait, unseen, int(unfit.sum()), lost)


def _unfit(jobs: Workload, fleet: Fleet, made: Schedule) -> Flags:
    nowhere = np.array([not pools for pools in fleet.options])[jobs.request]
    return np.asarray(nowhere | (jobs.running & np.isnan(made.start)))


def _gpu_hours(jobs: Workload, fleet: Fleet, made: Schedule, until: float) -> Floats:
    shares = np.array([pool.share for pool in fleet.pools])[made.pool]
    return np.asarray(np.nan_to_num(np.minimum(jobs.run, until - made.start)) * jobs.size * shares / 3600)
