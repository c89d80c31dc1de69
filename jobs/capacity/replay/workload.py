"""What a replay is made from: jobs, and the GPUs that they can use. Times are whole Unix seconds.

Sizes are as the scheduler counts them, so a slice of a card is one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jobs.queue.forecast.state import Floats, Ints

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Workload:
    """A table of jobs, in the order in which they began to wait for GPUs. Those that already ran come first."""

    came: Floats  # when only the lack of GPUs held it back, and at the earliest when the replay begins
    size: Floats
    limit: Floats  # infinite if it has none
    run: Floats  # how long it held its GPUs, from the replay's beginning on. 0 if it never did
    leaves: Floats  # when it was cancelled while it waited, and otherwise infinite
    real_wait: Floats  # NaN if that is not known, and infinite if it still waits
    quota_wait: Floats  # for a quota or another rule, before `came`. NaN if no cause of its wait was seen
    running: Flags  # when the replay begins
    user: Ints
    request: Ints  # its place in `Fleet.options`

    def __len__(self) -> int:
        return len(self.came)

    def __getitem__(self, rows: Ints | Flags | slice) -> "Workload":
        return Workload(*(getattr(self, column.name)[rows] for column in fields(self)))


class Supply(NamedTuple):
    """The GPUs of one pool: so many from each time until the next. The first time is the replay's beginning."""

    times: Floats
    installed: Floats
    usable: Floats
    planned: Floats  # those that are reserved or in maintenance, of which the scheduler knew beforehand
    share: float = 1  # of a card, for each of them

    def installed_seconds(self, until: float) -> float:
        """In whole cards."""
        return self.share * float(self.installed @ np.diff(self.times, append=until))


class Fleet(NamedTuple):
    pools: Sequence[Supply]
    options: Sequence[tuple[int, ...]]  # for each request, the pools that it fits, with the one that it prefers first
