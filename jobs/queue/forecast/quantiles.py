"""The median of a wait and its bound, as trees learn them from examples. Both are on the scale of `log_minutes`."""

from typing import Self

import msgspec
import numpy as np

from jobs.queue.forecast.boosting import Forest, Table, fit
from jobs.queue.forecast.calibration import COVERAGE
from jobs.queue.forecast.examples import SUBMISSIONS, Examples
from jobs.queue.forecast.features import TREND_FLOOR, TREND_UNIT, TRENDS
from jobs.queue.forecast.state import Floats

MEDIAN_TREES, MARGIN_TREES, TRIAL_TREES = 200, 50, 50
PERIODS = 10
FAMILIAR = 0.99  # a trend above this quantile of the examples is beyond what the trees know
GROWTH = 0.75  # the power of such a trend with which a wait grows


class Quantiles(msgspec.Struct, frozen=True):
    median: Forest
    margin: Forest  # from the median to the bound
    familiar: tuple[float, ...]  # for each trend

    @classmethod
    def learn(cls, examples: Examples) -> Self:
        table, waits, horizons = examples.table, examples.waits, examples.horizons
        # A short history is learned as well in fewer and larger steps.
        effort = min(max(len(table) / SUBMISSIONS, 0.25), 1)
        # Trees remember their examples, so the margin is learned from the errors of trees that did not see them.
        trials, is_even = np.empty(len(table)), np.arange(len(table)) * PERIODS // len(table) % 2 == 0
        for half in (is_even, ~is_even):
            trees = _fit_median(examples.where(~half), round(TRIAL_TREES * effort**0.5), 0.2 / effort**0.5)
            trials[half] = np.maximum(trees.predict(table[half]), 0)
        errors = _with(table, trials), waits - trials, horizons - trials, _weights(examples)
        return cls(
            _fit_median(examples, round(MEDIAN_TREES * effort), 0.07 / effort**0.75),
            fit(*errors, COVERAGE, round(MARGIN_TREES * effort**0.5), 0.08),
            tuple(np.quantile(table[:, :TRENDS], FAMILIAR, axis=0).tolist()),
        )

    def predict(self, table: Table) -> tuple[Floats, Floats]:
        learned = np.maximum(self.median.predict(table), 0)
        trends = table[:, :TRENDS].astype(float)
        # In a queue that is longer than any before, a wait grows with its trend, though not past it.
        growth = np.exp(GROWTH * TREND_UNIT * np.maximum(trends - self.familiar, 0))
        grown = np.minimum(np.log1p(np.expm1(learned)[:, None] * growth), TREND_UNIT * (trends - TREND_FLOOR))
        medians = np.maximum(learned, grown.max(axis=1))
        return medians, medians + self.margin.predict(_with(table, learned))


def _fit_median(examples: Examples, trees: int, rate: float) -> Forest:
    return fit(examples.table, examples.waits, examples.horizons, _weights(examples), 0.5, trees, rate, TRENDS)


def _weights(examples: Examples) -> Floats:
    """The jobs of a burst share their luck, so they count for more than one job but for less than their number."""
    return np.sqrt(examples.jobs)


def _with(table: Table, medians: Floats) -> Table:
    """Three times, since a tree is offered only some of the columns, and this one tells most about the margin."""
    return np.concatenate((table, medians[:, None].repeat(3, axis=1)), axis=1, dtype=np.float32)
