"""Sets of moments, such as all those at which a cluster was seen."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

Stretch = tuple[int, int]


class Times:
    def __init__(self, stretches: Iterable[Stretch] = ()) -> None:
        self._starts, self._ends = list[int](), list[int]()
        for start, end in sorted({it for it in stretches if it[0] < it[1]}):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        self._sums = list(accumulate((end - start for start, end in self), initial=0))

    def __iter__(self) -> Iterator[Stretch]:
        return zip(self._starts, self._ends, strict=True)

    def __bool__(self) -> bool:
        return bool(self._starts)

    def __and__(self, other: "Times") -> "Times":
        return Times(part for stretch in self for part in other._cut(*stretch))

    def __sub__(self, other: "Times") -> "Times":
        return self & Times(zip([-(2**62), *other._ends], [*other._starts, 2**62], strict=True))

    @property
    def start(self) -> int:
        return self._starts[0]

    @property
    def end(self) -> int:
        return self._ends[-1]

    def within(self, start: int, end: int) -> int:
        """How much of it lies between the two."""
        return max(0, self._before(end) - self._before(start))

    def _before(self, at: int) -> int:
        count = bisect_right(self._starts, at)
        return self._sums[count] - max(0, self._ends[count - 1] - at) if count else 0

    def _cut(self, start: int, end: int) -> Iterator[Stretch]:
        for place in range(bisect_right(self._ends, start), bisect_right(self._starts, end)):
            yield max(start, self._starts[place]), min(end, self._ends[place])
