"""Boosted quantile trees. The libraries that have them import SciPy, for which a worker has no memory."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from jobs.queue.forecast.state import Floats, Ints

DEPTH = 5
LEAVES = 2**DEPTH
BINS = 32
SMALLEST_LEAF = 12
SHARE_OF_ROWS = 0.6
SHARE_OF_COLUMNS = 0.4
_CHUNK = 128  # rows that go through the trees together
_STORED = np.dtype("<f4")

Table = NDArray[np.float32]


class Forest(msgspec.Struct, frozen=True):
    """Full trees, with `LEAVES` values of each kind for each.

    From the root, which is 1, node `n` leads to `2n + 1` if a value is above its threshold, and else to `2n`.
    """

    columns: bytes
    thresholds: bytes
    leaves: bytes
    trends: int  # see `fit`

    def predict(self, table: Table) -> Floats:
        columns = np.frombuffer(self.columns, np.uint8)
        thresholds, leaves = np.frombuffer(self.thresholds, _STORED), np.frombuffer(self.leaves, _STORED)
        roots, sums = np.arange(0, len(leaves), LEAVES), np.empty(len(table))
        for first in range(0, len(table), _CHUNK):
            rows = table[first : first + _CHUNK]
            offsets = np.arange(len(rows))[:, None] * table.shape[1]
            nodes = np.ones((len(rows), len(roots)), np.intp)
            for _ in range(DEPTH):
                at = roots + nodes
                nodes = 2 * nodes + (rows.take(offsets + columns.take(at)) > thresholds.take(at))
            scales = _scales(rows, self.trends)[:, np.arange(len(roots)) % (self.trends + 1)]
            sums[first : first + _CHUNK] = (leaves.take(roots + nodes - LEAVES) * scales).sum(axis=1, dtype=float)
        return sums


def fit(
    table: Table,
    targets: Floats,
    horizons: Floats,
    weights: Floats,
    quantile: float,
    trees: int,
    rate: float,
    trends: int = 0,
) -> Forest:
    """A target above its horizon could not have been seen yet, and need only be some value above it.

    A row counts only while its forecast is below its horizon, whatever its target (Powell's censored regression).
    So neither leaving out the long waits that are not over, nor cutting them short, pulls the forecast down.

    Plain trees forecast nothing beyond what they have seen. So the trees take turns at being multiplied by 1 and by
    each of the first `trends` columns, which must be above 0 and about 1. The forecast can then go on rising with them.
    """
    rng = np.random.default_rng(0)
    count, width = table.shape
    edges = np.full((width, BINS), np.inf, np.float32)
    bins = np.empty((width, count), np.uint8)
    for column, values in enumerate(table.T):
        found = _edges(values)
        edges[column, : len(found)], bins[column] = found, found.searchsorted(values)
    tested = np.zeros((trees, LEAVES), np.uint8)
    thresholds, leaves = np.zeros((2, trees, LEAVES), _STORED)
    base = _quantiles(np.zeros(count, np.intp), targets, weights, quantile)[0]
    forecasts, everyone = np.full(count, base), np.arange(count)
    all_scales = _scales(table, trends)
    for tree in range(trees):
        scales = all_scales[:, tree % (trends + 1)]
        rows = np.flatnonzero((rng.random(count) < SHARE_OF_ROWS) & (forecasts < horizons))
        columns = rng.permutation(width)[: max(round(width * SHARE_OF_COLUMNS), 1)]
        errors, scale = targets[rows] - forecasts[rows], scales[rows]
        weight = weights[rows] * scale
        # An error of next to nothing has no direction worth following.
        slopes = np.clip(errors * 10, -1, 1)
        slopes *= np.where(slopes > 0, quantile, 1 - quantile) * weight
        sample, nodes = bins[columns][:, rows], np.ones(count, np.intp)
        for level in (2**depth for depth in range(DEPTH)):
            best, cuts = _splits(sample, nodes[rows] - level, level, slopes, weight)
            chosen = columns[best]
            tested[tree, level : 2 * level] = chosen
            thresholds[tree, level : 2 * level] = edges[chosen, cuts]
            at = nodes - level
            nodes = 2 * nodes + (bins.take(chosen[at] * count + everyone) > cuts[at])
        leaves[tree] = rate * _quantiles(nodes[rows] - LEAVES, errors / scale, weight, quantile)
        forecasts += leaves[tree, nodes - LEAVES] * scales
    leaves[0] += base
    return Forest(tested.tobytes(), thresholds.tobytes(), leaves.tobytes(), trends)


def _scales(table: Table, trends: int) -> Floats:
    return np.concatenate((np.ones((len(table), 1)), table[:, :trends]), axis=1)


def _edges(values: Table) -> Table:
    """Half of them split the rows evenly and half the distinct values, so a column that is mostly 0 keeps its tail."""
    half = BINS // 2
    ordered, distinct = np.sort(values), np.unique(values)
    evenly = ordered[np.arange(1, half) * len(ordered) // half]
    return np.union1d(evenly, distinct[(2 * np.arange(half) + 1) * len(distinct) // BINS])


def _splits(bins: NDArray[np.uint8], nodes: Ints, count: int, slopes: Floats, weights: Floats) -> tuple[Ints, Ints]:
    """For each node, the best column and the last bin that goes left. That is the last of all if no split helps."""
    sums, totals = np.empty((2, len(bins), count * BINS))
    offsets = nodes * BINS
    for column, values in enumerate(bins):
        cells = offsets + values
        sums[column] = np.bincount(cells, slopes, count * BINS)
        totals[column] = np.bincount(cells, weights, count * BINS)
    left, left_total = (each.reshape(-1, count, BINS).swapaxes(0, 1).cumsum(axis=2) for each in (sums, totals))
    right, right_total = left[..., -1:] - left, left_total[..., -1:] - left_total
    gains = left**2 / (left_total + 1) + right**2 / (right_total + 1)
    gains = np.where(np.minimum(left_total, right_total) >= SMALLEST_LEAF, gains, -1).reshape(count, -1)
    columns, cuts = np.divmod(gains.argmax(axis=1), BINS)
    return columns, np.where(gains.max(axis=1) < 0, BINS - 1, cuts)


def _quantiles(leaves: Ints, values: Floats, weights: Floats, quantile: float) -> Floats:
    """Of each leaf's values, or 0 where it has none."""
    if not len(values):
        return np.zeros(LEAVES)
    order = (leaves * (np.ptp(values) + 1) + values).argsort()
    totals = np.bincount(leaves, weights, LEAVES)
    at = weights[order].cumsum().searchsorted(totals.cumsum() - (1 - quantile) * totals)
    return np.where(totals > 0, values[order[np.minimum(at, len(order) - 1)]], 0)
