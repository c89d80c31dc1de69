"""What a forecast is made from. Times are Unix seconds, and whatever is not known, or has not happened, is NaN."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

RECENT = 1500  # how many of the latest starts a forecast looks at


@dataclass(frozen=True, slots=True)
class Jobs:
    """A table of jobs. One with an end and no start left the queue without running."""

    size: Floats
    limit: Floats  # seconds
    eligible: Floats
    start: Floats
    end: Floats
    user: Ints  # numbered from 1, without large gaps; 0 if not known
    queue: Ints  # its class of service, such as a QOS, numbered likewise

    @classmethod
    def of(
        cls,
        size: ArrayLike = (),
        *,
        limit: ArrayLike | None = None,
        eligible: ArrayLike | None = None,
        start: ArrayLike | None = None,
        end: ArrayLike | None = None,
        user: ArrayLike = 0,
        queue: ArrayLike = 0,
    ) -> Self:
        """Each column is a sequence, in which None is NaN, or one value for all."""
        sizes = np.asarray(size, float)
        if not (np.isfinite(sizes) & (sizes > 0)).all():
            raise ValueError("Every job needs a size above 0.")
        limits, eligibles, starts, ends = (
            np.broadcast_to(np.asarray(column, float), sizes.shape) for column in (limit, eligible, start, end)
        )
        users, queues = (np.broadcast_to(np.asarray(column, np.intp), sizes.shape) for column in (user, queue))
        limits = np.where(np.isfinite(limits) & (limits > 0), limits, np.nan)
        return cls(sizes, limits, eligibles, starts, ends, users, queues)

    def __len__(self) -> int:
        return len(self.size)

    def __getitem__(self, rows: Ints | NDArray[np.bool_] | slice) -> "Jobs":
        return Jobs(
            self.size[rows],
            self.limit[rows],
            self.eligible[rows],
            self.start[rows],
            self.end[rows],
            self.user[rows],
            self.queue[rows],
        )

    def latest_starts(self) -> "Jobs":
        """What `State.recent` takes."""
        started = np.flatnonzero(~np.isnan(self.start))
        return self[started[np.argsort(self.start[started], kind="stable")[-RECENT:]]]


@dataclass(frozen=True)
class Log:
    """The history of one pool of GPUs, in any order, with the jobs that still wait or run."""

    jobs: Jobs
    capacity: float | None = None  # if not known, the most that was lately in use at once


class Block(NamedTuple):
    """GPUs that the waiting jobs cannot have for a time, as in a reservation."""

    start: float
    end: float
    size: float


@dataclass(frozen=True)
class State:
    """One pool of GPUs at one moment."""

    now: float
    capacity: float  # in service, with those that are in use or in a block
    running: Jobs
    waiting: Jobs  # those that compete for the GPUs, in the scheduler's order
    recent: Jobs  # the latest to start, in that order, whether or not they have ended
    blocks: Sequence[Block] = ()
    not_before: Floats | None = None  # for each waiting job, a time before which it cannot start
    estimate: Floats | None = None  # for each waiting job, when the scheduler expects to start it
    obstructed: NDArray[np.bool_] | None = None  # for each waiting job, whether free GPUs would not start it
