import numpy as np
import pytest

from jobs.queue.forecast.simulation import Plan, Profile


def floats(*values):
    return np.array(values, float)


def half_full():
    """Four of eight GPUs are free, and the rest from 100 on."""
    return Profile.of(8, floats(4), floats(100))


def test_a_short_job_fills_the_gap_before_a_large_one_and_a_long_job_does_not():
    plan = Plan(half_full(), floats(8, 4, 4), floats(50, 200, 100), np.zeros(3), depth=3)
    assert plan.placed.tolist() == [100, 150, 0]


def test_a_gap_must_last_and_may_never_come():
    profile = Profile.of(8, floats(), floats(), [(60, 500, 8), (1000, np.inf, 2)])
    assert profile.first_gaps(floats(1, 1, 8), floats(60, 61, 600)).tolist() == [0, 500, np.inf]
    assert profile.first_gaps(floats(1), floats(60), floats(1)).tolist() == [500]


def test_jobs_past_the_plans_depth_wait_for_the_work_ahead_of_them():
    jobs = np.full(6, 8.0), np.full(6, 50.0), np.zeros(6)
    assert Plan(half_full(), *jobs, depth=6).starts(np.arange(6), *jobs).tolist() == [100, 150, 200, 250, 300, 350]
    assert Plan(half_full(), *jobs, depth=1).starts(np.arange(6), *jobs) == pytest.approx(
        [100, 150, 150, 200, 250, 300]
    )
