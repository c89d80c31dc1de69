"""Winds a log back to what could be seen at a moment. Training and the benchmark read the past only through this."""

import numpy as np

from jobs.queue.forecast.state import RECENT, Ints, Log, State

PEAK_STARTS = 10_000  # a capacity that is not known is the most in use at any of so many of the latest starts


class Replay:
    """At a moment, the jobs submitted up to it are known, and the starts and ends before it."""

    def __init__(self, log: Log) -> None:
        self.jobs, self._capacity = log.jobs, log.capacity
        start, end = self.jobs.start, self.jobs.end
        self._came = np.fmin(self.jobs.eligible, start)
        self._by_coming = self._came.argsort(kind="stable")
        self._by_start = start.argsort(kind="stable")
        self._comings, self._starts = self._came[self._by_coming], start[self._by_start]
        self._live, self._seen, self._now = np.empty(0, np.intp), 0, -np.inf
        if log.capacity is None:
            by_end = np.where(np.isnan(start), np.nan, end).argsort(kind="stable")
            ends = np.where(np.isnan(start), np.nan, end)[by_end]
            freed = np.concatenate(([0], self.jobs.size[by_end].cumsum()))[ends.searchsorted(self._starts, "right")]
            self._in_use = self.jobs.size[self._by_start].cumsum() - freed

    def at(self, now: float) -> tuple[State, Ints]:
        """With the rows of the log that wait, oldest first. Moments must be asked for in their order."""
        if now < self._now:
            raise ValueError("A replay cannot go back in time.")
        jobs, seen = self.jobs, int(self._comings.searchsorted(now, "right"))
        live = np.concatenate((self._live, self._by_coming[self._seen : seen]))
        self._live, self._seen, self._now = live[~(jobs.end[live] < now)], seen, now
        started = jobs.start[self._live] < now
        rows = self._live[~started]
        rows = rows[jobs.eligible[rows] <= now]
        starts = int(self._starts.searchsorted(now))
        running, waiting = jobs[self._live[started]], jobs[rows]
        recent = jobs[self._by_start[max(starts - RECENT, 0) : starts]]
        running.end[:] = waiting.start[:] = waiting.end[:] = np.nan
        recent.end[recent.end >= now] = np.nan
        capacity = self._capacity or self._in_use[max(starts - PEAK_STARTS, 0) : starts].max(initial=1)
        return State(now, float(capacity), running, waiting, recent), rows
