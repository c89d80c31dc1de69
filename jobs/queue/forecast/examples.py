"""Turns a pool's history into examples to learn from: a waiting job as it looked at a moment, and its wait from then.

Describing a moment is what training spends its time on, so it takes a sample of them.
"""

from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jobs.queue.forecast.boosting import Table
from jobs.queue.forecast.features import HOUR, Description, describe, log_minutes
from jobs.queue.forecast.history import Replay
from jobs.queue.forecast.state import Floats, Ints, Log, State

MAX_LOG = 20_000  # the latest jobs, which are all that training needs
STUDIED = 18_000  # of those. The older ones only show what was running.
SUBMISSIONS = 4000  # moments at which jobs came
REVISITS = 600  # moments some time after one of those, since jobs that have waited are forecast too
OLDEST_ODDS = 1 / 4  # of being picked, against the newest moment: sites change
BURST = 8  # examples from the jobs that came at one moment
WITH_AN_OLDER_JOB = 0.15  # the share of submissions at which one that was already waiting is described too


class Moment(NamedTuple):
    """Some of the jobs that were waiting. The first `new` of them are all those that had just come."""

    rows: Ints  # of the log
    description: Description
    new: int


class Examples(NamedTuple):
    """Waits are on the scale of `log_minutes`."""

    table: Table
    moments: Floats
    waits: Floats  # above its horizon if the job has not started
    horizons: Floats  # the longest wait that could have been seen
    jobs: Floats  # how many jobs each stands for
    is_new: NDArray[np.bool_]

    def where(self, kept: NDArray[np.bool_]) -> "Examples":
        return Examples._make(column[kept] for column in self)


def observe(state: State, rows: Ints) -> Moment:
    """Takes what `Replay.at` gives."""
    random, is_new = Random(state.now), state.waiting.eligible == state.now
    places, older = np.flatnonzero(is_new).tolist(), np.flatnonzero(~is_new)
    new = len(places)
    if len(older) and not new:
        places += sorted({older[-1], random.choice(older)})
    elif len(older) and random.random() < WITH_AN_OLDER_JOB:
        places.append(random.choice(older))
    picked = np.array(places, np.intp)
    return Moment(rows[picked], describe(state, state.waiting[picked], picked), new)


def collect(log: Log, now: float, seen: dict[float, Moment] | None = None) -> Examples:
    """`seen` spares a caller who trains often on one log from describing a moment twice. It is kept up to date."""
    came = np.sort(log.jobs.eligible[log.jobs.eligible < now])[-STUDIED:]
    replay, parts = Replay(log), []
    for time in _sample(came, now):
        moment = seen.get(time) if seen else None
        if moment is None:
            state, rows = replay.at(time)
            if not len(rows):
                continue
            moment = observe(state, rows)
            if seen is not None:
                seen[time] = moment
        parts.append(_thinned(time, moment))
    if seen:
        for time in [time for time in seen if time < came[0]]:
            del seen[time]
    table, facts = (np.concatenate(part) for part in zip(*parts, strict=True))
    moments, rows, jobs, is_new = facts.T
    asked = log.jobs[rows.astype(np.intp)]
    started = asked.start < now
    # A job that was cancelled tells only that it would have waited longer.
    horizons = log_minutes(np.where(started, now, np.fmin(asked.end, now)) - moments)
    waits = np.where(started, log_minutes(asked.start - moments), horizons + 1)
    return Examples(table, moments, waits, horizons, jobs, is_new > 0)


def _sample(came: Floats, now: float) -> list[float]:
    """In order. A moment draws the same lot each time, so one day's model differs little from the last."""
    times, counts = np.unique(came, return_counts=True)
    lots, delays = (np.modf(np.abs(times) * step)[0] for step in (np.sqrt(2), np.sqrt(3)))
    odds = np.sqrt(np.minimum(counts, BURST**2)) / np.linspace(1 / OLDEST_ODDS, 1, len(times))
    picked = (lots / odds).argsort(kind="stable")
    shortest, longest = 15, 12 * HOUR
    revisits = (times + np.round(shortest * (longest / shortest) ** delays))[picked[:REVISITS]]
    return sorted({*times[picked[:SUBMISSIONS]].tolist(), *revisits[revisits < now].tolist()})


def _thinned(time: float, moment: Moment) -> tuple[Table, Floats]:
    """The rows to learn from, and for each its moment, its row of the log, the jobs it stands for, and if it is new."""
    new = moment.new
    kept = [*range(new)] if new <= BURST else sorted(Random(time).sample(range(new), BURST))
    facts = [(time, moment.rows[place], new / len(kept), 1) for place in kept]
    facts += [(time, row, 1, 0) for row in moment.rows[new:]]
    return moment.description.table[[*kept, *range(new, len(moment.rows))]], np.array(facts, float)
