import math

import pytest

from benchmarks import replay
from benchmarks.swf import read_swf
from jobs.capacity.replay.results import Verdict


def test_the_replay_of_the_public_log_is_a_good_match(samples):
    log = read_swf(samples / "traces" / "kth-sp2.swf.gz").log
    result = replay.what_if(replay.workload_of(log.jobs), log.capacity, log.capacity)
    assert result.verdict is Verdict.GOOD
    assert [round(check.error_pct) for check in result.match.checks if check.figure != "median"] == [0, 27, -15]
    assert (result.answer.mean.low, result.answer.median) == (result.answer.mean.before, None)


@pytest.mark.parametrize("changed", [461, 640])
def test_the_range_is_near_what_another_scheduler_really_does_on_that_fleet(changed):
    submitted, gpus = replay.invented(3, 20_000)
    jobs, there = (replay.really_run(submitted, size, math.inf) for size in (gpus, changed))
    answer = replay.what_if(jobs, gpus, changed).answer
    factor = replay.mean_wait(there) / replay.mean_wait(jobs)
    assert 0.95 * answer.mean.low <= factor * answer.mean.before <= 1.05 * answer.mean.high
