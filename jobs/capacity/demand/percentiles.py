"""Exact percentiles of stored waits, for any of their classes of size, from a single sort."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jobs.usage.demand import WAIT_BITS

_BITS_A_STEP = 7


class RankedWaits:
    def __init__(self, packed: Iterable[bytes], taken_back: Iterable[bytes], repeated: Mapping[int, int]) -> None:
        """`taken_back` are among `packed`. `repeated` are further waits, with how often each counts."""
        import numpy as np  # 17 MB, which workers and commands have no use for

        self._kept, self._gone = (np.frombuffer(bytearray().join(some), "<i4") for some in (packed, taken_back))
        self._kept.sort()
        self._gone.sort()
        in_order = sorted(repeated)
        self._repeated = np.array(in_order, "<i4")
        self._repeats = np.cumsum([0, *map(repeated.__getitem__, in_order)])

    def _below(self, stored: Any) -> Any:
        """How many are less than each of these."""
        stored = stored.astype("<i4")  # or the million would be converted to their type
        singles = self._kept.searchsorted(stored) - self._gone.searchsorted(stored)
        return singles + self._repeats[self._repeated.searchsorted(stored)]

    def figures(self, sizes: Sequence[int]) -> tuple[int, int | None, int | None]:
        """The count, and the 50th and the 95th percentile by nearest rank."""
        import numpy as np

        starts = np.array(sizes)[:, None] << WAIT_BITS
        before = self._below(starts).sum()
        if not (count := int(self._below(starts + 2**WAIT_BITS).sum() - before)):
            return 0, None, None

        def of_rank(rank: int) -> int:
            """The longest wait that fewer than `rank` are shorter than, found some bits at a time."""
            wait = 0
            for shift in reversed(range(0, WAIT_BITS, _BITS_A_STEP)):
                tried = wait + (np.arange(2**_BITS_A_STEP) << shift)
                shorter = self._below(starts + tried).sum(axis=0) - before
                wait = int(tried[shorter.searchsorted(rank) - 1])
            return wait

        return count, of_rank(-(-count * 50 // 100)), of_rank(-(-count * 95 // 100))
