from dataclasses import replace

import numpy as np
import pytest

from jobs.capacity.replay.results import DAY, Order, Policy, Scope, Shift, Verdict
from jobs.capacity.replay.scheduler import schedule
from jobs.capacity.replay.study import study
from tests.jobs.capacity.replay.arrays import fleet, workload

HOUR, UNTIL = 3600, 30 * DAY


def pairs(real_wait, run=HOUR, count=720):
    """Two jobs come together every two hours, so on one GPU the second waits for as long as the first runs."""
    return workload(np.arange(count) // 2 * 2 * HOUR, run=run, real_wait=np.arange(count) % 2 * real_wait)


def studied(jobs, gpus=1, changed=2, until=UNTIL, **more):
    return study(jobs, fleet(gpus), fleet(changed), Scope(0, until), **more)


def test_the_answer_has_the_waits_and_the_use_of_both_fleets():
    shares = []
    result = studied(pairs(HOUR / 2, run=HOUR / 2), progress=shares.append)
    before, after = result.answer.before, result.answer.after
    assert (result.verdict, result.match.overlap, result.match.policy) == (Verdict.GOOD, 1, Policy())
    assert (result.answer.mean, result.answer.p90) == (Shift(900, 0, 0), Shift(1800, 0, 0))
    assert (before.use_pct, before.gpu_hours, after.use_pct, after.gpu_hours) == (50, 360, 25, 360)
    assert shares == sorted(shares) and shares[-1] == 1


@pytest.mark.parametrize(("factor", "answers"), [(0.7, False), (0.8, True), (1.6, True), (1.8, False)])
def test_there_is_no_answer_if_the_replay_is_off_by_over_a_third_even_with_slack(factor, answers):
    result = studied(pairs(factor * 3000, run=3000))
    assert (result.verdict, bool(result.answer)) == (Verdict.GOOD if answers else Verdict.POOR, answers)


def test_the_right_mean_on_the_wrong_days_is_a_poor_match():
    busy = np.arange(720) // 24 % 2
    result = studied(pairs(3000 * (1 - busy), run=1 + 3000 * busy))
    assert not any(check.too_far for check in result.match.checks)
    assert (result.verdict, result.answer) == (Verdict.POOR, None)


def test_a_bad_beginning_is_not_hidden_by_leaving_it_out_of_the_check():
    result = studied(pairs(np.where(np.arange(720) < 100, 40_000, 3000), run=3000))
    assert [check.whole_period for check in result.match.checks if check.too_far] == [True]
    assert result.answer is None


def busy_site(policy):
    chance, count = np.random.default_rng(3), 3000
    came, run = np.sort(chance.integers(0, UNTIL, count)), chance.integers(60, 4 * HOUR, count)
    size, user = chance.choice([1, 1, 2, 8], count), chance.zipf(1.5, count).clip(max=20)
    jobs = workload(came, size=size, limit=4 * HOUR, run=run, user=user)
    return replace(jobs, real_wait=schedule(jobs, fleet(32), policy, 1e9).start - came)


@pytest.mark.parametrize("policy", [Policy(Order.FAIR_SHARE, 0.05), Policy(Order.WHATEVER_FITS, 0.1)])
def test_it_finds_the_policy_from_the_first_third_alone(policy):
    jobs = busy_site(policy)
    match = studied(jobs, 32, 40).match
    assert match.policy == policy
    assert (match.jobs, match.since, match.checks[0].error_pct) == (2000, jobs.came[1000], 0)
    other_future = replace(jobs, real_wait=np.where(jobs.came + jobs.real_wait > match.since, 9e5, jobs.real_wait))
    result = studied(other_future, 32, 40)
    assert (result.match.policy, result.verdict) == (policy, Verdict.POOR)


def test_a_fleet_on_which_nobody_waited_is_a_case_of_its_own():
    result = studied(pairs(20), gpus=2, changed=1)
    assert (result.verdict, result.answer.mean.high) == (Verdict.NO_WAITS, HOUR / 2)
    assert studied(pairs(20)).verdict is Verdict.POOR


def test_it_needs_a_week_and_three_hundred_known_waits():
    assert studied(pairs(HOUR, count=300)).verdict is Verdict.GOOD
    unknown = replace(pairs(HOUR), real_wait=np.where(np.arange(720) < 299, 0, np.nan))
    for result in (studied(unknown), studied(workload(np.arange(400)), until=7 * DAY - 1)):
        assert (result.verdict, result.match, result.answer) == (Verdict.TOO_LITTLE_HISTORY, None, None)


def test_jobs_that_still_wait_at_the_end_are_counted_up_to_then():
    answer = studied(pairs(0, run=1.5 * HOUR), gpus=2, changed=1).answer
    assert (answer.after.still_waiting, answer.after.use_pct) == (239, 100)
    assert answer.mean.low > 3 * DAY


def test_a_period_in_which_all_jobs_came_at_once_is_still_judged():
    jobs = workload(np.zeros(400), run=HOUR, real_wait=np.arange(400) * HOUR)
    assert studied(jobs).verdict is Verdict.GOOD


def test_it_tells_how_much_of_the_waiting_has_no_known_cause():
    jobs = replace(pairs(HOUR), quota_wait=np.where(np.arange(720) < 180, np.nan, 60))
    assert (studied(jobs).answer.unexplained, studied(jobs).answer.quota_wait) == (0.25, 45)


@pytest.mark.parametrize("varied", [720, 100])
def test_the_range_allows_that_unexplained_waiting_stays(monkeypatch, varied):
    monkeypatch.setattr("jobs.capacity.replay.study.MOST_VARIED", varied)
    mean = studied(pairs(4200, run=3000)).answer.mean
    assert (mean.before, mean.low, round(mean.high)) == (1725, 0, 459)


def test_a_range_that_is_too_wide_gives_no_answer():
    """Only with slack is the smaller fleet overloaded."""
    jobs = workload(np.arange(720) // 4 * 4 * HOUR, run=3400, real_wait=np.arange(720) // 2 % 2 * 3910)
    result = studied(jobs, gpus=2, changed=1)
    assert (result.match.verdict, result.verdict, result.answer) == (Verdict.GOOD, Verdict.UNCERTAIN, None)


def test_a_wait_that_is_not_reproduced_gets_no_answer():
    turn = np.arange(720) % 3
    real_wait = np.array([400, 400, 9000])[turn]
    jobs = workload(np.arange(720) // 3 * 3 * HOUR, run=np.array([0, 9000, 60])[turn], real_wait=real_wait)
    result = studied(jobs)
    assert (result.verdict, result.answer.median, result.answer.mean.before) == (Verdict.GOOD, None, 3300)
    assert [check.reproduced for check in result.match.checks] == [True, False, True, True]
