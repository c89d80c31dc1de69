"""Answers a what-if: chooses a policy, checks the real fleet's replay against what happened, and replays the change.

The policy is chosen on the first jobs alone, and judged on the rest. Other policies can fit as well and answer
differently, so each wait of the answer is a range.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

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
    Shift,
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
CHOOSING_SHARE, MOST_CHOOSING = 1 / 3, 30_000  # of the jobs
MOST_VARIED = 80_000  # the first so many jobs show how far other policies differ
FEWEST_WEEKS = 4  # a shorter time is compared day by day
SIZES = (1, 2, 4, 8, 16)  # the largest job of each class but the last


def study(
    jobs: Workload, real: Fleet, changed: Fleet, scope: Scope, progress: Callable[[float], None] = lambda share: None
) -> Result:
    known = np.flatnonzero(~np.isnan(jobs.real_wait))
    if len(known) < FEWEST_JOBS or scope.until - scope.since < FEWEST_DAYS * DAY:
        return Result(Verdict.TOO_LITTLE_HISTORY, scope, len(known))
    cut = int(known[min(int(len(known) * CHOOSING_SHARE), MOST_CHOOSING)])
    varied = jobs[: MOST_VARIED + int(jobs.running.sum())]
    for_choosing, done = cut * len(Order) * len(SLACKS), 0

    def count(more: int) -> None:
        nonlocal done
        done += more
        progress(done / (for_choosing + 2 * len(jobs) + 2 * len(Order) * len(varied)))

    policy = _choose(jobs[:cut], real, float(jobs.came[cut]), count)
    count(for_choosing - done)
    before = schedule(jobs, real, policy, scope.until, count)
    match = _match(jobs, before, policy, cut, scope.until)
    if match.verdict is Verdict.POOR:
        return Result(match.verdict, scope, len(known), match)
    after = schedule(jobs, changed, policy, scope.until, count)
    end = float(jobs.came[len(varied)]) if len(varied) < len(jobs) else scope.until
    chosen = [_waits(varied, Schedule(made.start[: len(varied)], made.pool), end) for made in (before, after)]
    others = [
        [_waits(varied, schedule(varied, fleet, Policy(order), end, count), end) for fleet in (real, changed)]
        for order in Order
    ]
    spread = _Spread([chosen, *others], _real_waits(varied, end))
    answer = _answer(jobs, (real, before), (changed, after), scope.until, match, spread)
    if answer.mean and answer.mean.too_wide:
        return Result(Verdict.UNCERTAIN, scope, len(known), match)
    return Result(match.verdict, scope, len(known), match, answer)


class _Spread(NamedTuple):
    """The first jobs' waits on both fleets: under the chosen policy, and then under each order without slack.

    The real waiting that a policy does not explain may change with the hardware as the rest does. Or it may stay as it
    is, as a wait for an unrecorded quota would. The range covers both, for every policy.
    """

    policies: Sequence[Sequence[Floats]]
    real: Floats

    def shift(self, figure: str, rows: Flags, before: Floats, after: Floats) -> Shift | None:
        """Factors are of waits that are a negligible time longer, so that a wait of nothing has one too."""

        def of(waits: Floats, rows: Flags) -> float:
            return float(getattr(_summary(waits[rows]), figure)) + NEGLIGIBLE_WAIT

        if not rows.any():
            return None
        factors, first = [1.0], rows[: len(self.real)]
        if first.any():
            pairs = [(of(was, first), of(becomes, first)) for was, becomes in self.policies]
            known = first & ~np.isnan(self.real)
            level = max(pairs[0][0], of(self.real, known) if known.any() else 0)
            factors = [(new + gap) / (old + gap) for old, new in pairs for gap in (0, max(0, level - old))]
        scale = of(after, rows) / factors[0]
        low, high = (max(0, scale * pick(factors) - NEGLIGIBLE_WAIT) for pick in (min, max))
        return Shift(*(round(wait, 3) for wait in (of(before, rows) - NEGLIGIBLE_WAIT, low, high)))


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


def _answer(
    jobs: Workload,
    before: tuple[Fleet, Schedule],
    after: tuple[Fleet, Schedule],
    until: float,
    match: Match,
    spread: _Spread,
) -> Answer:
    unfit = _unfit(jobs, *after) & ~_unfit(jobs, *before)
    counted = ~unfit & ~jobs.running
    waits = [_waits(jobs, made, until) for _, made in (before, after)]
    mean, median, p90 = (spread.shift(it.figure, counted, *waits) if it.reproduced else None for it in match.checks[:3])
    outcomes = []
    for fleet, made in (before, after):
        unstarted = counted & np.isnan(made.start)
        outcomes.append(
            Outcome(
                gave_up=int((unstarted & (jobs.leaves < until)).sum()),
                still_waiting=int((unstarted & (jobs.leaves >= until)).sum()),
                installed_gpu_hours=sum(pool.installed_seconds(until) for pool in fleet.pools) / 3600,
                gpu_hours=float(_gpu_hours(jobs, fleet, made, until).sum()),
            )
        )
    sizes, reproduced = [], {size.least_gpus for size in match.sizes if size.reproduced}
    for least, most, own in _by_size(np.where(counted | unfit, jobs.size, 0)):
        shift = spread.shift("mean", own & counted, *waits) if least in reproduced else None
        sizes.append(SizeChange(least, most, int((own & counted).sum()), shift, int((own & unfit).sum())))
    quota_wait = float(np.nan_to_num(jobs.quota_wait[counted]).mean()) if counted.any() else 0
    lost = float(_gpu_hours(jobs, *before, until)[unfit].sum())
    real = np.nan_to_num(_real_waits(jobs, until))
    unseen = float(real[np.isnan(jobs.quota_wait)].sum() / max(real.sum(), 1))
    return Answer(
        int(counted.sum()),
        mean,
        median,
        p90,
        outcomes[0],
        outcomes[1],
        sizes,
        quota_wait,
        unseen,
        int(unfit.sum()),
        lost,
    )


def _unfit(jobs: Workload, fleet: Fleet, made: Schedule) -> Flags:
    nowhere = np.array([not pools for pools in fleet.options])[jobs.request]
    return np.asarray(nowhere | (jobs.running & np.isnan(made.start)))


def _gpu_hours(jobs: Workload, fleet: Fleet, made: Schedule, until: float) -> Floats:
    shares = np.array([pool.share for pool in fleet.pools])[made.pool]
    return np.asarray(np.nan_to_num(np.minimum(jobs.run, until - made.start)) * jobs.size * shares / 3600)
