"""Exact percentiles of waits. Each total keeps all its waits, packed."""

import struct
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

LONGEST_WAIT = 2**31 - 1  # seconds
_BYTES = 4


def repack(packed: bytes, added: list[int], removed: Iterable[int] = ()) -> bytes:
    if removed:  # a corrected run usually keeps its wait, and then the many others need not be unpacked
        new, old = Counter(added), Counter(removed)
        added, removed = list((new - old).elements()), list((old - new).elements())
    packed += struct.pack(f"<{len(added)}i", *added)
    if not removed:
        return packed
    kept = Counter(struct.unpack(f"<{len(packed) // _BYTES}i", packed)) - Counter(removed)
    return repack(b"", list(kept.elements()))


class Waits:
    """A collection of waits. Its percentiles are worked out only if they are asked for."""

    def __init__(self) -> None:
        self.packed: list[bytes] = []
        self.taken_back: list[bytes] = []  # of those in `packed`
        self.repeated: Mapping[int, int] = {}  # how often each counts

    def __len__(self) -> int:
        packed = sum(map(len, self.packed)) - sum(map(len, self.taken_back))
        return packed // _BYTES + sum(self.repeated.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Waits) and self.percentiles == other.percentiles

    @cached_property
    def percentiles(self) -> tuple[int, int] | tuple[None, None]:
        """The 50th and the 95th, by nearest rank."""
        import numpy as np  # 17 MB, which workers and commands have no use for

        waits, gone = (np.frombuffer(bytearray().join(some), "<i4") for some in (self.packed, self.taken_back))
        if not (count := waits.size - gone.size + sum(self.repeated.values())):
            return None, None
        waits.sort()
        gone.sort()
        below = waits.searchsorted(gone) - gone.searchsorted(gone)  # how many that stay are shorter than each
        ranks = [-(-count * percent // 100) for percent in (50, 95)]
        if not self.repeated:
            median, high = (waits[rank - 1 + below.searchsorted(rank)] for rank in ranks)
            return int(median), int(high)
        waits, more = np.delete(waits, below + np.arange(gone.size)), sorted(self.repeated)
        places = waits.searchsorted(more)
        counts = np.insert(np.ones(waits.size, int), places, [self.repeated[wait] for wait in more])
        median, high = np.insert(waits, places, more)[counts.cumsum().searchsorted(ranks)]
        return int(median), int(high)
