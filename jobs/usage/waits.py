"""Exact percentiles of waits. Each total keeps its waits sorted, so a million need no sorting to be searched."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, repeat

LONGEST = 2**31 - 1  # seconds
SHORT = 64  # lists shorter than this are quicker to sort together than to search one by one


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


def percentiles(lists: Sequence[Sequence[int]], repeated: Mapping[int, int], *percents: int) -> list[int | None]:
    """By nearest rank, over sorted `lists` and the waits that `repeated` adds or takes back."""
    values = sorted(repeated)
    up_to = [0, *accumulate(repeated[value] for value in values)]
    count = sum(map(len, lists)) + up_to[-1]
    if not count:
        return [None] * len(percents)
    short = sorted(chain.from_iterable(waits for waits in lists if len(waits) < SHORT))
    searched = [short, *(waits for waits in lists if len(waits) >= SHORT)]
    ranks = [-(-count * percent // 100) for percent in percents]
    if len(searched) == 1 and not repeated:
        return [short[rank - 1] for rank in ranks]

    def at_most(wait: int) -> int:
        return sum(map(bisect_right, searched, repeat(wait))) + up_to[bisect_right(values, wait)]

    longest = max(waits[-1] for waits in (*searched, values) if waits)
    return [bisect_left(range(longest + 1), rank, key=at_most) for rank in ranks]
