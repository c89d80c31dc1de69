"""Exact percentiles of waits. Each total keeps its waits sorted, so a million need no sorting to be searched."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, repeat
from operator import getitem

LONGEST_WAIT = 2**31 - 1  # seconds
_WAIT_BYTES = 4  # when packed
_SHORT_LIST = 64 * _WAIT_BYTES  # shorter lists are faster to sort together than to search one by one
_FEW_WAITS = 100


def unpack(packed: bytes) -> "array[int]":
    waits = array("i")
    waits.frombytes(packed)
    if sys.byteorder == "big":
        waits.byteswap()
    return waits


def repack(packed: bytes, added: Iterable[int], removed: Iterable[int]) -> bytes:
    waits = array("i", sorted(chain(unpack(packed), added)))
    for wait in removed:
        place = bisect_left(waits, wait)
        if place < len(waits) and waits[place] == wait:
            del waits[place]
    if sys.byteorder == "big":
        waits.byteswap()
    return waits.tobytes()


class Waits:
    """A collection of waits. Its percentiles are worked out only if they are asked for."""

    def __init__(self) -> None:
        self.packed: list[bytes] = []
        self.loose: list[int] = []
        self.taken_back: list[bytes] = []  # of those in `packed`
        self.repeated: Mapping[int, int] = {}  # how often each is added, or taken back

    def __len__(self) -> int:
        packed = sum(map(len, self.packed)) - sum(map(len, self.taken_back))
        return packed // _WAIT_BYTES + len(self.loose) + sum(self.repeated.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Waits) and self.percentiles == other.percentiles

    @cached_property
    def percentiles(self) -> tuple[int, int] | tuple[None, None]:
        """The 50th and the 95th, by nearest rank."""
        if not (count := len(self)):
            return None, None
        search = _Search(_sorted_lists(self.packed, self.loose), _sorted_lists(self.taken_back, []), self.repeated)
        return search.nth(-(-count * 50 // 100), count), search.nth(-(-count * 95 // 100), count)


def _sorted_lists(packed: list[bytes], loose: list[int]) -> list[Sequence[int]]:
    lists: list[Sequence[int]] = [unpack(item) for item in packed if len(item) >= _SHORT_LIST]
    if short := [*loose, *unpack(b"".join([item for item in packed if len(item) < _SHORT_LIST]))]:
        short.sort()
        lists.append(short)
    return lists


class _Search:
    def __init__(self, lists: list[Sequence[int]], without: list[Sequence[int]], repeated: Mapping[int, int]) -> None:
        self.lists, self.without, self.values = lists, without, sorted(repeated)
        self.up_to = [0, *accumulate(map(repeated.__getitem__, self.values))]

    def at_most(self, wait: int) -> int:
        return sum(map(bisect_right, self.lists, repeat(wait))) + self._adjustment(wait)

    def _adjustment(self, wait: int) -> int:
        added = self.up_to[bisect_right(self.values, wait)]
        return added - sum(map(bisect_right, self.without, repeat(wait))) if self.without else added

    def nth(self, rank: int, count: int) -> int:
        """Each list's own percentile is a guess. Two of those enclose the answer, and few waits lie between them."""
        lists = self.lists
        starts, ends = [0] * len(lists), list(map(len, lists))
        guesses = sorted({waits[size * (rank - 1) // count] for waits, size in zip(lists, ends, strict=True)})
        low, high, below = -1, LONGEST_WAIT, 0
        while guesses:
            middle = len(guesses) // 2
            places = list(map(bisect_right, lists, repeat(guess := guesses[middle]), starts, ends))
            if (reached := sum(places) + self._adjustment(guess)) < rank:
                low, below, starts, guesses = guess, reached, places, guesses[middle + 1 :]
            else:
                high, ends, guesses = guess, places, guesses[:middle]
        if sum(ends) - sum(starts) > _FEW_WAITS:  # half of all waits can be the same
            ends = list(map(bisect_left, lists, repeat(high), starts, ends))
        between = list(chain.from_iterable(map(getitem, lists, map(slice, starts, ends))))
        repeated = _between([self.values], low, high) if self.values else []
        without = _between(self.without, low, high)
        if repeated or len(without) > _FEW_WAITS:
            between = sorted(between + repeated)
            place = bisect_left(between, rank, key=self.at_most)
        else:
            between.sort()
            for wait in without:
                del between[bisect_left(between, wait)]
            place = rank - below - 1
        return between[place] if place < len(between) else high


def _between(lists: list[Sequence[int]], low: int, high: int) -> list[int]:
    found: list[int] = []
    for waits in lists:
        found += waits[bisect_right(waits, low) : bisect_left(waits, high)]
    return found
