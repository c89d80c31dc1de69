import numpy as np
import pytest

from jobs.queue.forecast.boosting import fit

ROWS = 4000
GROUPS = np.array([[0], [1]], np.float32)


def two_groups():
    """The targets of one are spread evenly from 0 to 4, and those of the other from 4 to 8."""
    rng = np.random.default_rng(1)
    table = rng.integers(2, size=(ROWS, 1)).astype(np.float32)
    return table, 4 * (table[:, 0] + rng.random(ROWS)), rng


@pytest.mark.parametrize("quantile", [0.5, 0.9])
def test_it_finds_each_groups_quantile(quantile):
    table, targets, _ = two_groups()
    forest = fit(table, targets, np.full(ROWS, np.inf), np.ones(ROWS), quantile, 40, 0.2)
    assert forest.predict(GROUPS) == pytest.approx([4 * quantile, 4 + 4 * quantile], abs=0.15)


def test_targets_that_could_not_be_seen_yet_do_not_pull_it_down():
    table, targets, rng = two_groups()
    horizons = 8 * rng.random(ROWS)
    seen = np.where(targets < horizons, targets, horizons + 1)
    assert fit(table, seen, horizons, np.ones(ROWS), 0.5, 60, 0.2).predict(GROUPS) == pytest.approx([2, 6], abs=0.25)


def test_it_tells_apart_the_rare_values_of_a_column_that_is_mostly_zero():
    values = np.concatenate((np.zeros(ROWS), np.linspace(1, 5, 100)))
    forest = fit(values[:, None].astype(np.float32), values, values + 9, np.ones(len(values)), 0.5, 60, 0.2)
    assert forest.predict(np.array([[0], [2], [4]], np.float32)) == pytest.approx([0, 2, 4], abs=0.4)


def test_it_follows_a_trend_beyond_what_it_has_seen():
    values = np.linspace(0.2, 1, 500)
    data = values[:, None].astype(np.float32), 5 * values, values + 9, np.ones(500), 0.5, 60, 0.2
    beyond = np.array([[1], [2]], np.float32)
    flat, rising = (np.diff(fit(*data, trends=trends).predict(beyond))[0] for trends in (0, 1))
    assert flat == 0 and 0.5 < rising < 5
