"""Plans a queue as a backfilling scheduler does: each job in turn takes the first gap that it fits.

GPUs are only counted, not placed on nodes. Times are seconds from now.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Self

import numpy as np

from jobs.queue.forecast.state import Floats, Ints

_CHUNK = 1 << 16  # jobs times steps in one array


class Profile:
    """How many GPUs are free: `free[i]` from `times[i]` until the next time, and the last for ever."""

    def __init__(self, times: list[float], free: list[float]) -> None:
        self.times, self.free = times, free

    @classmethod
    def of(
        cls,
        capacity: float,
        sizes: Floats,
        ends: Floats,
        blocks: Iterable[tuple[float, float, float]] = (),
        steps: int | None = None,
    ) -> Self:
        """With running jobs of these sizes and ends. Past `steps` of them, neighbours end with the later one."""
        order = ends.argsort()
        times, freed = ends[order], sizes[order].cumsum()
        free = capacity - (float(freed[-1]) if len(freed) else 0)
        if steps and len(times) > steps:
            # The first ends decide the short waits, so they are kept closest together.
            kept = (np.arange(steps) ** 2 * (len(times) - 1)) // (steps - 1) ** 2
            times, freed = times[kept], freed[kept]
        by_time = {0.0: free} | dict(zip(np.maximum(times, 0).tolist(), (free + freed).tolist(), strict=True))
        profile = cls(list(by_time), list(by_time.values()))
        for start, end, size in blocks:
            if end > max(start, 0):
                profile.take(max(start, 0), end, size)
        return profile

    def copy(self) -> "Profile":
        return Profile(self.times.copy(), self.free.copy())

    def take(self, start: float, end: float, size: float) -> None:
        first = self._step_at(start)
        last = len(self.times) if end == np.inf else self._step_at(end)
        self.free[first:last] = [free - size for free in self.free[first:last]]

    def _step_at(self, time: float) -> int:
        step = bisect_left(self.times, time)
        if step == len(self.times) or self.times[step] != time:
            self.times.insert(step, time)
            self.free.insert(step, self.free[step - 1])
        return step

    def place(self, size: float, duration: float, not_before: float = 0) -> float:
        """Gives a job the first gap that it fits, and returns its start, which is infinite if there is none."""
        start, _ = self.first_gap(size, duration, not_before)
        if start < np.inf:
            self.take(start, start + duration, size)
        return start

    def first_gap(self, size: float, duration: float, not_before: float = 0) -> tuple[float, float]:
        """When a job would start, and how many GPUs it would leave free at that moment."""
        first = self._step_at(not_before) if not_before > 0 else 0
        start = end = spare = np.inf
        for time, free in zip(self.times[first:], self.free[first:], strict=True):
            if time >= end:
                break
            if free < size:
                start = end = spare = np.inf
            elif start > time:
                start, end, spare = time, time + duration, free - size
        return start, spare

    def first_gaps(self, sizes: Floats, durations: Floats, not_before: Floats | None = None) -> Floats:
        """When each of these jobs would start if it were the only one to be placed."""
        times, free = np.array([*self.times, np.inf]), np.array(self.free)
        starts = np.empty(len(sizes))
        at_once = max(_CHUNK // len(free), 1)
        for first in range(0, len(sizes), at_once):
            rows = slice(first, first + at_once)
            too_few = np.where(free < sizes[rows, None], times[:-1], np.inf)
            gap_ends = np.minimum.accumulate(too_few[:, ::-1], axis=1)[:, ::-1]
            begins = times[:-1] if not_before is None else np.maximum(times[:-1], not_before[rows, None])
            fits = (gap_ends >= begins + durations[rows, None]) & (begins < times[1:])
            starts[rows] = np.where(fits, begins, np.inf).min(axis=1)
        return starts

    def time_for(self, work: Floats) -> Floats:
        """When the free GPUs would have done so many GPU-seconds, if work could be poured into every gap."""
        times, free = np.array(self.times), np.maximum(self.free, 1e-9)
        done = np.concatenate(([0], (free[:-1] * (times[1:] - times[:-1])).cumsum()))
        step = done.searchsorted(work, "right") - 1
        return np.asarray(times[step] + (work - done[step]) / free[step])


class Plan:
    """A queue laid into a profile. Like a real scheduler, it holds gaps for only the first `depth` jobs."""

    def __init__(self, profile: Profile, sizes: Floats, durations: Floats, not_before: Floats, depth: int) -> None:
        self.profile = profile.copy()
        head = zip(sizes[:depth].tolist(), durations[:depth].tolist(), not_before[:depth].tolist(), strict=True)
        self.placed = np.array([self.profile.place(*job) for job in head])
        self._work = np.concatenate(([0], (sizes[depth:] * durations[depth:]).cumsum()))

    def starts(self, places: Ints, sizes: Floats, durations: Floats, not_before: Floats) -> Floats:
        """For the jobs at these places in the queue, from 0. A place just past its end is that of a new job."""
        depth, starts = len(self.placed), np.empty(len(places))
        placed = places < depth
        starts[placed] = self.placed[places[placed]]
        if not placed.all():
            rest = ~placed
            sizes, durations, earliest = sizes[rest], durations[rest], not_before[rest]
            if (ahead := self._work[places[rest] - depth]).any():
                poured = self.profile.time_for(ahead + sizes * durations) - durations
                earliest = np.maximum(earliest, np.where(ahead > 0, poured, 0))
            starts[rest] = self.profile.first_gaps(sizes, durations, earliest)
        return starts
