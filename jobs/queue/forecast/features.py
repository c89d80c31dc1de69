"""Describes waiting jobs and their pool in numbers. The trees only compare them, so their scales do not matter.

None assumes a scheduling policy. They give rival views of the queue, and a site's history shows which of them hold.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jobs.queue.forecast.boosting import Table
from jobs.queue.forecast.simulation import Plan, Profile
from jobs.queue.forecast.state import RECENT, Floats, Ints, Jobs, State

PLANNED_JOBS = 24
STEPS = 32
UNKNOWN = -1.0
MINUTE, HOUR, DAY, WEEK = 60, 3600, 86400, 7 * 86400
TRENDS = 2  # the first columns, with which a wait may grow beyond any that was seen
TREND_FLOOR, TREND_UNIT = 0.1, 5  # the trees need those columns to be above 0 and about 1
BANDS = 16  # of sizes, and of limits

# Weights for the recent starts, the latest last. They halve every 3 starts, or every 100.
_LATEST, _LATELY = (0.5 ** (np.arange(RECENT)[::-1] / half_life) for half_life in (3, 100))

Features = dict[str, Floats | Ints | float]


class Description(NamedTuple):
    """A row for each job. Times are seconds from now."""

    table: Table
    earliest: Floats  # what reservations allow, were the pool empty; infinite if that is never
    by_limits: Floats  # its start if every job runs to its limit
    by_habits: Floats  # its start if every job runs as long as its owner's usually do
    is_next: NDArray[np.bool_]  # it has only just come, nothing is ahead of it, and it fits


def log_minutes(seconds: Floats) -> Floats:
    """The scale on which waits are learned: 5 minutes for 10 is about as wrong as 5 hours for 10."""
    return np.log1p(seconds / MINUTE)


def describe(state: State, jobs: Jobs, places: Ints, not_before: Floats | None = None) -> Description:
    """`places`: how many of the waiting jobs are ahead of each. `not_before` is in Unix seconds."""
    view = _View(state, jobs, places, not_before)
    plans = view.plans()
    features = view.request() | view.backlog() | plans | view.pace() | view.owner() | view.classes() | view.lookalikes()
    # A queue that is served in order takes the first of these, and one that is shared fairly takes the second.
    trends = plans["planned_by_habits"], np.maximum(plans["first_by_habits"], features["user_backlog"])
    columns = [
        *(TREND_FLOOR + log_minutes(np.minimum(wait, 16 * WEEK)) / TREND_UNIT for wait in trends),
        *features.values(),
    ]
    table = np.empty((len(jobs), len(columns)), np.float32)
    for column, values in enumerate(columns):
        table[:, column] = values
    is_next = (places == 0) & (plans["planned_by_limits"] == 0) & (view.asked.age < 2 * MINUTE)
    return Description(table, view.earliest(), plans["planned_by_limits"], plans["planned_by_habits"], is_next)


class _Group(NamedTuple):
    """Jobs, with what is not known about them filled in."""

    size: Floats
    limit: Floats
    run: Floats  # how long each is expected to run
    age: Floats  # how long it has waited, or has run
    user: Ints
    queue: Ints


class _View:
    """A pool at one moment, as the jobs that are asked about see it."""

    def __init__(self, state: State, jobs: Jobs, places: Ints, not_before: Floats | None) -> None:
        self.now, self.places, self.capacity = state.now, places, max(state.capacity, 1)
        self.recent = recent = state.recent[-RECENT:]
        tables = state.running, state.waiting, recent, jobs
        self.users = 2 + max(int(each.user.max(initial=0)) for each in tables)
        self.queues = 1 + max(int(each.queue.max(initial=0)) for each in tables)

        self.latest, self.lately = _LATEST[RECENT - len(recent) :], _LATELY[RECENT - len(recent) :]
        self.since_start = self.now - recent.start
        waits = log_minutes(np.fmax(recent.start - recent.eligible, 0))
        self.in_three_hours = (self.since_start < 3 * HOUR).astype(float)
        self.latest_waits, self.latest_since = waits * self.latest, self.since_start * self.latest
        self.usual_waits = waits * self.lately
        self.ran = np.maximum(np.fmin(recent.end, self.now) - recent.start, 1)
        self.no_limit = float(self.ran.max(initial=HOUR))
        self.recent_limits = self._limits(recent)
        self.habits = self._shares_of_limits()

        self.running = self._group(state.running, state.running.start, state.running.user)
        self.waiting = self._group(state.waiting, state.waiting.eligible, state.waiting.user)
        # Somebody unknown is taken for a newcomer, and not for the owner of all the other jobs without a name.
        self.asked = self._group(jobs, jobs.eligible, np.where(jobs.user > 0, jobs.user, self.users - 1))
        self.not_before = self._from_now(not_before, len(jobs))
        self.waiting_not_before = self._from_now(state.not_before, len(state.waiting))
        self.blocks = [(start - self.now, end - self.now, size) for start, end, size in state.blocks]

        sizes, limits, runs, ages, *_ = self.running
        self.left_at_most = np.maximum(limits - ages, 1)
        # A job that has outrun its owner's habit is taken to be half done.
        self.left = np.minimum(np.maximum(runs - ages, ages + 1), self.left_at_most)
        self.by_limits = Profile.of(self.capacity, sizes, self.left_at_most, self.blocks, STEPS)
        self.by_habits = Profile.of(self.capacity, sizes, self.left, self.blocks, STEPS)
        self.free = self.by_limits.free[0]

    def _limits(self, jobs: Jobs) -> Floats:
        return np.where(np.isnan(jobs.limit), self.no_limit, jobs.limit)

    def _shares_of_limits(self) -> Floats:
        """For each user, the geometric mean of the share of their limits that their jobs lately used."""
        weights = self.lately * ~np.isnan(self.recent.end)
        shares = np.log(self.ran / self.recent_limits) * weights
        usual, prior = shares.sum() / (weights.sum() + 1e-9), 1e-3
        sums, totals = (_sums(self.recent.user, each, self.users) for each in (shares, weights))
        return np.asarray(np.exp(np.minimum((sums + usual * prior) / (totals + prior), 0)))

    def _group(self, jobs: Jobs, since: Floats, users: Ints) -> _Group:
        sizes, limits = np.minimum(jobs.size, self.capacity), self._limits(jobs)
        return _Group(sizes, limits, limits * self.habits[users], np.fmax(self.now - since, 0), users, jobs.queue)

    def _from_now(self, times: Floats | None, count: int) -> Floats:
        return np.zeros(count) if times is None else np.fmax(times - self.now, 0)

    def earliest(self) -> Floats:
        if not self.blocks:
            return self.not_before
        empty = Profile.of(self.capacity, np.empty(0), np.empty(0), self.blocks)
        return empty.first_gaps(self.asked.size, self.asked.limit, self.not_before)

    def request(self) -> Features:
        asked = self.asked
        return {
            "size": asked.size,
            "limit": asked.limit,
            "run": asked.run,
            "work": asked.size * asked.limit,
            "waited": asked.age,
            "time_of_day": self.now % DAY,
            "time_of_week": self.now % WEEK,
            "time_of_day_at_limit": (self.now + asked.limit) % DAY,
        }

    def backlog(self) -> Features:
        asked, waiting, places = self.asked, self.waiting, self.places
        spare, is_old = self.free - asked.size, waiting.age >= MINUTE
        # A job that fits and still waits shows that free GPUs are being kept from jobs like it.
        passed_over = is_old & (waiting.size <= self.free)
        least_work = _least_before(np.where(is_old, waiting.size * waiting.limit, np.inf))
        least_limit = _least_before(np.where(passed_over, waiting.limit, np.inf))
        return {
            "free": self.free / self.capacity,
            "spare": spare,
            "spare_after_those_ahead": spare - _before(waiting.size)[places],
            "spare_after_new_jobs": spare - _before(waiting.size * ~is_old)[places],
            "ahead": places,
            "ahead_by_limits": _before(waiting.size * waiting.limit)[places] / self.capacity,
            "ahead_by_habits": _before(waiting.size * waiting.run)[places] / self.capacity,
            "running_by_limits": self.running.size @ self.left_at_most / self.capacity,
            "running_by_habits": self.running.size @ self.left / self.capacity,
            "longest_wait": waiting.age.max(initial=0),
            "wait_of_next_ahead": np.concatenate(([UNKNOWN], waiting.age))[places],
            "passed_over": _before(passed_over)[places],
            "least_waiting_work": least_work[places] / (asked.size * asked.limit),
            "least_limit_passed_over": least_limit[places] / asked.limit,
        }

    def plans(self) -> dict[str, Floats]:
        """When it would start if it went first, or in its turn."""
        asked, waiting, places, not_before = self.asked, self.waiting, self.places, self.not_before
        plans = {}
        for name, profile, durations, own in (
            ("limits", self.by_limits, waiting.limit, asked.limit),
            ("habits", self.by_habits, waiting.run, asked.run),
        ):
            plan = Plan(profile, waiting.size, durations, self.waiting_not_before, PLANNED_JOBS)
            plans[f"first_by_{name}"] = profile.first_gaps(asked.size, asked.limit, not_before)
            plans[f"planned_by_{name}"] = plan.starts(places, asked.size, own, not_before)
            plans[f"backfill_gap_by_{name}"] = np.where(places, plan.placed[:1].sum(), 0) / asked.limit
        return plans

    def pace(self) -> Features:
        """How the whole queue has lately moved."""
        since = self.since_start
        return {
            "since_last_start": since.min(initial=np.inf),
            "since_last_end": self.now - np.fmax.reduce(self.recent.end, initial=-np.inf),
            "starts_in_an_hour": float(np.count_nonzero(since < HOUR)),
            "turns_ahead": self.places / (self.in_three_hours.sum() + 1),
            "latest_waits": self.latest_waits.sum() / (self.latest.sum() + 1e-9),
        }

    def owner(self) -> Features:
        """What fair share and limits for each user go by."""
        recent, running, waiting, own = self.recent, self.running, self.waiting, self.asked.user
        used = _sums(recent.user, recent.size * self.ran, self.users)
        lighter = np.sort(used[waiting.user[waiting.age > 0]]).searchsorted(used[own])
        return {
            **self._peers("user", recent.user, waiting.user, own, self.users),
            **self._holdings("user", recent.user, running.user, waiting.user, own, self.users),
            "user_jobs_running": np.bincount(running.user, minlength=self.users)[own],
            "user_share_of_use": used[own] / (used.sum() + 1),
            "user_share_of_limits": self.habits[own],
            "jobs_of_lighter_users": lighter,
        }

    def classes(self) -> Features:
        """A partition or QOS may have a priority, a limit or nodes of its own."""
        recent, waiting, own = self.recent.queue, self.waiting.queue, self.asked.queue
        return {
            **self._peers("class", recent, waiting, own, self.queues),
            **self._holdings("class", recent, self.running.queue, waiting, own, self.queues),
        }

    def lookalikes(self) -> Features:
        limits = [_band(each / MINUTE) for each in (self.recent_limits, self.waiting.limit, self.asked.limit)]
        sizes = [_band(each.size) for each in (self.recent, self.waiting, self.asked)]
        shapes = [size * BANDS + limit for size, limit in zip(sizes, limits, strict=True)]
        return {
            **self._peers("limit", limits[0], limits[1], limits[2], BANDS),
            **self._peers("shape", shapes[0], shapes[1], shapes[2], BANDS**2),
        }

    def _peers(self, name: str, recent: Ints, waiting: Ints, own: Ints, count: int) -> Features:
        """How the jobs of a job's own group have fared, and how those ahead of it are faring."""
        order, first, last = self._ahead_in_group(waiting, own)
        ages = np.concatenate((self.waiting.age[order], [UNKNOWN]))
        ahead = last - first
        latest = _sums(recent, self.latest, count)[own]
        return {
            f"{name}_ahead": ahead,
            f"{name}_first_has_waited": np.where(ahead, ages[first], UNKNOWN),
            f"{name}_last_has_waited": np.where(ahead, ages[last - 1], UNKNOWN),
            f"{name}_turns_ahead": ahead / (_sums(recent, self.in_three_hours, count)[own] + 0.5),
            f"{name}_latest_waits": _ratio(_sums(recent, self.latest_waits, count)[own], latest),
            f"{name}_since_start": _ratio(_sums(recent, self.latest_since, count)[own], latest),
            f"{name}_usual_waits": _ratio(
                _sums(recent, self.usual_waits, count)[own], _sums(recent, self.lately, count)[own]
            ),
        }

    def _holdings(self, name: str, recent: Ints, running: Ints, waiting: Ints, own: Ints, count: int) -> Features:
        """A group that holds as much as it lately ever has may be at a limit, and then waits for its own jobs."""
        order, first, last = self._ahead_in_group(waiting, own)
        sizes = self.waiting.size[order]
        wanted, work = _before(sizes), _before(sizes * self.waiting.run[order])
        held = _sums(running, self.running.size, count)[own]
        most = held + self._fall_from_peak(recent, own, count)
        ending = _sums(running, self.running.size / self.left, count)[own]
        needed = wanted[last] - wanted[first] + self.asked.size
        return {
            f"{name}_holds": held,
            f"{name}_room": most - held - needed,
            f"{name}_backlog": (work[last] - work[first]) / np.maximum(most, self.asked.size),
            f"{name}_turnover": _ratio(needed, ending),
        }

    def _ahead_in_group(self, waiting: Ints, own: Ints) -> tuple[Ints, Ints, Ints]:
        """The waiting jobs in the order of their groups, and the span of those ahead of each job in its own."""
        order, stride = waiting.argsort(kind="stable"), len(waiting) + 1
        keys = waiting[order] * stride + order
        return order, keys.searchsorted(own * stride), keys.searchsorted(own * stride + self.places)

    def _fall_from_peak(self, groups: Ints, own: Ints, count: int) -> Floats:
        """How many more GPUs the recent jobs of each job's group held at their peak than they do now."""
        falls, recent = np.zeros(count), self.recent
        for group in set(own.tolist()):
            if len(rows := (groups == group).nonzero()[0]):
                sizes, ends = recent.size[rows], recent.end[rows]
                by_end = ends.argsort()
                freed = _before(sizes[by_end])[ends[by_end].searchsorted(recent.start[rows], "right")]
                falls[group] = max((sizes.cumsum() - freed).max() - sizes @ np.isnan(ends), 0)
        return falls[own]


def _band(values: Floats) -> Ints:
    """Each spans a factor of about three."""
    return np.minimum(np.log1p(values), BANDS - 1).astype(np.intp)


def _sums(groups: Ints, values: Floats, count: int) -> Floats:
    return np.bincount(groups, values, count).astype(float, copy=False)


def _ratio(sums: Floats, totals: Floats) -> Floats:
    return np.where(totals > 0, sums / (totals + 1e-200), UNKNOWN)


def _before(values: Floats | NDArray[np.bool_]) -> Floats:
    """The sum of those before each place, up to the place past the end."""
    sums = np.zeros(len(values) + 1)
    values.cumsum(out=sums[1:])
    return sums


def _least_before(values: Floats) -> Floats:
    return np.minimum.accumulate(np.concatenate(([np.inf], values)))
