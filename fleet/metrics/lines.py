"""Stored frames as evenly spaced points. A stretch with no reading is a gap, never a zero."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fleet.metrics import history
from fleet.metrics.frames import UNKNOWN, Frames, known, mean
from fleet.models import Series

POINTS = 150

Points = list[float | None]


@dataclass(frozen=True)
class Line:
    label: str
    means: Points
    peaks: Points


class Window:
    """Some series between two times."""

    def __init__(self, series: Sequence[Series], start: int, end: int, interval: int) -> None:
        # A step shorter than the time between readings would show gaps where none was missed.
        wanted = max(60, 2 * interval, -(-(end - start) // POINTS))
        self.tier = history.tier_for(start, wanted)
        unit = self.tier.step or 60
        self.step = -(-wanted // unit) * unit
        self.start = start - start % self.step
        self.count = (min(end, int(time.time())) - self.start) // self.step + 1
        frames = history.read(series, self.tier, start, end)
        self._buckets = {pk: self._bucketed(each) for pk, each in frames.items()}

    def _bucketed(self, frames: Frames) -> dict[int, list[Sequence[float]]]:
        """For each point, the values of each column."""
        buckets = defaultdict(list)
        for at, values in frames.items():
            buckets[(at - self.start) // self.step].append(values)
        return {position: list(zip_longest(*rows, fillvalue=UNKNOWN)) for position, rows in buckets.items()}

    def line(self, series: Series, column: int, label: str = "") -> Line:
        of_mean, of_peak = (2 * column, 2 * column + 1) if self.tier.step else (column, column)
        line = Line(label, [None] * self.count, [None] * self.count)
        for position, columns in self._buckets[series.pk].items():
            if 0 <= position < self.count and of_peak < len(columns):
                means, peaks = _known(columns[of_mean]), _known(columns[of_peak])
                line.means[position] = mean(means) if means else None
                line.peaks[position] = max(peaks, default=None)
        return line


def _known(values: Sequence[float]) -> Sequence[float]:
    return known(values) if math.isnan(sum(values)) else values


def averaged(label: str, lines: Sequence[Line], weights: Sequence[Line] | None = None) -> Line:
    result = Line(label, [], [])
    for position in range(len(lines[0].means) if lines else 0):
        given = [weight.means[position] or 0 for weight in weights] if weights else [1.0] * len(lines)
        rows = [(value, w) for line, w in zip(lines, given, strict=True) if (value := line.means[position]) is not None]
        total = sum(weight for _, weight in rows)
        result.means.append(sum(value * weight for value, weight in rows) / total if total else None)
        result.peaks.append(max((peak for line in lines if (peak := line.peaks[position]) is not None), default=None))
    return result


def summed(label: str, lines: Sequence[Line]) -> Line:
    """Peaks need not coincide, so a sum of several lines has none."""
    if len(lines) == 1:
        return Line(label, lines[0].means, lines[0].peaks)
    columns = (
        [value for value in column if value is not None] for column in zip(*(x.means for x in lines), strict=True)
    )
    means: Points = [sum(column) if column else None for column in columns]
    return Line(label, means, [None] * len(means))
