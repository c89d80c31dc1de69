import numpy as np
import pytest

from jobs.queue.forecast.history import Replay
from jobs.queue.forecast.state import Jobs, Log

# The sizes name the jobs. That of size 4 is cancelled while it waits.
JOBS = Jobs.of([1, 2, 3, 4, 5], eligible=[0, 0, 10, 10, 30], start=[0, 5, 20, None, 50], end=[15, 40, 60, 25, 70])


def test_a_moment_shows_only_what_had_happened_before_it():
    replay = Replay(Log(JOBS, 8))
    state, rows = replay.at(20)
    assert (state.running.size.tolist(), state.waiting.size.tolist(), rows.tolist()) == ([2], [3, 4], [2, 3])
    assert np.isnan([*state.running.end, *state.waiting.start, *state.waiting.end]).all()
    assert np.array_equal(state.recent.end, [15, np.nan], equal_nan=True)
    assert replay.at(30)[0].waiting.size.tolist() == [5]
    with pytest.raises(ValueError, match="back in time"):
        replay.at(29)


def test_a_capacity_that_is_not_known_is_the_most_in_use_so_far():
    replay = Replay(Log(JOBS))
    assert [replay.at(now)[0].capacity for now in (0, 10, 30, 55)] == [1, 3, 5, 8]
