"""Stretches the bound to fit its record, because sites change."""

from typing import Self

import msgspec
import numpy as np

from jobs.queue.forecast.state import Floats

COVERAGE = 0.9
STRETCHES = np.geomspace(0.2, 5, 41)
USUAL_STRETCH = 1.1  # until there is a record
ENOUGH_OUTCOMES = 50
HALF_LIFE = 12_000  # jobs: enough that a calm week does not erase what the last large arrays showed
LEAST_SPREAD = 0.02  # about a second, so that a bound that equals its median can be stretched too
LEAST_SHARE = 0.04  # of the median: no long wait is certain


def stretched(medians: Floats, bounds: Floats, stretch: float) -> Floats:
    """Only the first unit of a range is stretched. Its scale is logarithmic, so a wide one would grow to years."""
    spreads = np.maximum(bounds - medians, LEAST_SPREAD + LEAST_SHARE * medians)
    return medians + spreads + (stretch - 1) * np.minimum(spreads, 1)


class Calibration(msgspec.Struct, frozen=True):
    """For each stretch, of how many forecasts the outcome is known, and how many of those would have held."""

    known: tuple[float, ...] = (0.0,) * len(STRETCHES)
    held: tuple[float, ...] = (0.0,) * len(STRETCHES)

    def updated(self, medians: Floats, bounds: Floats, waits: Floats, horizons: Floats, jobs: Floats) -> Self:
        """With forecasts for jobs that their trees had not seen.

        Each counts only once its bound has passed. Counting early starts any sooner than late ones would flatter it.
        """
        known, held = np.array([self.known, self.held]) * 0.5 ** (jobs.sum() / HALF_LIFE)
        for index, stretch in enumerate(STRETCHES.tolist()):
            tried = stretched(medians, bounds, stretch)
            known[index] += jobs @ (tried < horizons)
            held[index] += jobs @ ((tried < horizons) & (waits <= tried))
        return type(self)(tuple(known.tolist()), tuple(held.tolist()))

    def stretch(self) -> float:
        """The least with which nine in ten held, or else the most that there is a record of."""
        known, held = np.array([self.known, self.held])
        judged = known >= ENOUGH_OUTCOMES
        if (enough := judged & (held >= COVERAGE * known)).any():
            return float(STRETCHES[enough][0])
        return float(STRETCHES[judged].max(initial=USUAL_STRETCH))
