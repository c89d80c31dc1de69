import numpy as np
import pytest

from jobs.queue.forecast.calibration import HALF_LIFE, STRETCHES, USUAL_STRETCH, Calibration


def after(calibration, longest, count=2000, horizons=np.inf):
    """Medians of 0 and bounds of 1, for waits that are spread evenly up to the longest."""
    ones = np.ones(count)
    return calibration.updated(0 * ones, ones, np.linspace(0, longest, count), horizons * ones, ones)


@pytest.mark.parametrize("longest", [0.5, 1, 3])
def test_the_stretch_is_that_with_which_nine_in_ten_held(longest):
    assert after(Calibration(), longest).stretch() == pytest.approx(0.9 * longest, rel=0.1)


def test_a_few_outcomes_change_nothing():
    assert Calibration().stretch() == after(Calibration(), 5, count=20).stretch() == USUAL_STRETCH


def test_a_bound_that_has_not_passed_does_not_count():
    horizons = np.tile([0.1, np.inf], 1000)
    assert after(Calibration(), 3, horizons=horizons).stretch() == after(Calibration(), 3).stretch()


def test_old_outcomes_fade():
    assert after(after(Calibration(), 5), 1, count=5 * HALF_LIFE).stretch() < 1


def test_the_stretch_has_a_limit():
    assert after(Calibration(), 1000).stretch() == STRETCHES[-1]
