import heapq
from dataclasses import replace
from random import Random

import msgspec
import numpy as np
import pytest

from jobs.queue.forecast.features import DAY, HOUR, MINUTE, log_minutes
from jobs.queue.forecast.history import Replay
from jobs.queue.forecast.model import ENOUGH_STARTS, Model, predict, predict_new, train
from jobs.queue.forecast.state import Block, Jobs, Log, State

pytestmark = pytest.mark.filterwarnings("error")

GPUS, LIMIT, LEARNED = 8, 2 * HOUR, 700


def first_come_first_served(count):
    random, free, now, rows = Random(1), [0] * GPUS, 1_800_000_000, []
    for _ in range(count):
        now += 1 + int(random.expovariate(1 / 1200))
        size, seconds = random.choice((1, 1, 2, 4)), random.randrange(600, 6600)
        start = max(now, *(heapq.heappop(free) for _ in range(size)))
        for _ in range(size):
            heapq.heappush(free, start + seconds)
        rows.append((size, now, start, start + seconds, random.randint(1, 9)))
    size, eligible, start, end, user = zip(*rows, strict=True)
    return Log(Jobs.of(size, limit=LIMIT, eligible=eligible, start=start, end=end, user=user), GPUS)


LOG = first_come_first_served(1200)
NOW = float(LOG.jobs.eligible[LEARNED])


@pytest.fixture(scope="module")
def model():
    return train(LOG, NOW)


def pool(waiting=(4,), running=(4, 4), **fields):
    """The waiting jobs have just come, and the running ones began ten minutes ago."""
    return State(
        NOW,
        GPUS,
        Jobs.of(running, limit=LIMIT, start=NOW - 10 * MINUTE, user=1),
        Jobs.of(waiting, limit=LIMIT, eligible=NOW, user=2),
        Replay(LOG).at(NOW)[0].recent,
        **{name: value if name == "blocks" else NOW + np.array(value, float) for name, value in fields.items()},
    )


@pytest.mark.parametrize("after", [0, 20 * MINUTE], ids=["at submission", "having waited"])
def test_later_jobs_start_around_their_medians_and_mostly_by_their_bounds(model, after):
    replay, made = Replay(LOG), []
    for row in range(LEARNED, len(LOG.jobs)):
        state, rows = replay.at(LOG.jobs.eligible[row] + after)
        if row in rows:
            p50, p90 = (seconds[rows == row][0] for seconds in predict(model, state))
            made.append((LOG.jobs.start[row] - state.now, p50, p90))
    waits, p50, p90 = np.array(made).T
    error, guess = (np.abs(log_minutes(it) - log_minutes(waits)).mean() for it in (p50, np.median(waits)))
    assert error < 0.6 * guess
    assert 0.8 < (waits <= p90).mean() < 0.98
    assert (p90 >= p50).all() and (p50 >= 0).all()


def test_training_sees_nothing_of_the_future(model):
    jobs = LOG.jobs[:LEARNED]
    start, end = (np.where(times < NOW, times, np.nan) for times in (jobs.start, jobs.end))
    assert np.isnan(end).any()
    assert train(Log(replace(jobs, start=start, end=end), GPUS), NOW) == model


def test_moments_that_were_described_before_give_the_same_model(model):
    seen = {}
    train(LOG, float(LOG.jobs.eligible[300]), seen=seen)
    assert len(seen) >= 300
    assert train(LOG, NOW, seen=seen) == model


def test_too_little_history_gives_no_model():
    last = float(np.sort(LOG.jobs.start)[ENOUGH_STARTS - 1])
    assert train(LOG, last) is None
    assert train(Log(Jobs.of()), NOW) is None
    assert train(Log(replace(LOG.jobs, eligible=np.full(len(LOG.jobs), np.nan))), NOW) is None


def test_one_burst_is_too_little_history():
    assert train(Log(Jobs.of([1] * 500, eligible=NOW - DAY, start=NOW - DAY, end=NOW - HOUR)), NOW) is None


def test_where_nothing_ever_waited_no_wait_is_forecast():
    times = LOG.jobs.eligible[:ENOUGH_STARTS]
    model = train(Log(Jobs.of([1] * ENOUGH_STARTS, eligible=times, start=times, end=times + HOUR)), NOW)
    p50, p90 = predict(model, pool(running=()))
    assert p50[0] == 0 and p90[0] < MINUTE


def test_a_job_that_fits_in_an_empty_queue_starts_now_even_if_none_ever_has():
    jobs = LOG.jobs[:300]
    model = train(Log(replace(jobs, eligible=jobs.eligible - 5 * HOUR), GPUS), NOW)
    assert predict(model, pool(running=())).p50[0] <= MINUTE
    assert predict_new(model, pool((), ()), Jobs.of([GPUS], limit=LIMIT)).p50[0] <= MINUTE
    assert predict(model, pool()).p50[0] > 20 * MINUTE
    assert predict(model, replace(pool(running=()), obstructed=np.array([True]))).p50[0] > 20 * MINUTE


def test_a_job_further_back_waits_longer_and_a_request_joins_the_end(model):
    state = pool([4] * 6)
    p50 = predict(model, state).p50
    assert 10 * MINUTE < p50[0] < p50[2] < p50[5]
    assert predict_new(model, state, Jobs.of([4], limit=LIMIT)).p50[0] > p50[2]


def test_a_queue_far_longer_than_any_before_gives_a_longer_wait_than_any_before(model):
    longest = (LOG.jobs.start - LOG.jobs.eligible)[:LEARNED].max()
    assert predict(model, pool([4] * 300)).p50[-1] > 3 * longest


def test_a_job_that_would_run_into_a_reservation_waits_for_its_end_and_a_shorter_one_does_not(model):
    state = pool((), (), blocks=[Block(NOW + HOUR, NOW + DAY, GPUS)])
    p50, p90 = predict_new(model, state, Jobs.of([4, 4], limit=[LIMIT, 50 * MINUTE]))
    assert DAY <= p50[0] <= p90[0] < DAY + HOUR
    assert p50[1] <= MINUTE


def test_the_jobs_behind_a_reservation_take_turns_after_it(model):
    p50 = predict(model, pool([GPUS] * 3, (), blocks=[Block(NOW - HOUR, NOW + DAY, GPUS)])).p50
    assert DAY == p50[0] < p50[1] < p50[2]


def test_nothing_starts_before_its_time_whatever_the_scheduler_says(model):
    p50, p90 = predict(model, pool([1, 1], (), not_before=[3 * DAY, np.nan], estimate=[HOUR, np.nan]))
    assert 3 * DAY <= p50[0] <= p90[0]
    assert p50[1] < DAY


def test_a_job_for_which_there_will_never_be_room_gets_no_forecast(model):
    p50, p90 = predict(model, pool([GPUS + 1, 6, 2], (), blocks=[Block(NOW, np.inf, 4)], estimate=[HOUR] * 3))
    assert np.isnan(p50).tolist() == np.isnan(p90).tolist() == [True, True, False]


def test_a_forecast_moves_towards_an_estimate_that_differs_from_our_own_plan(model):
    def given(estimate):
        return np.array(predict(model, pool(estimate=[estimate])))[:, 0]

    alone = given(np.nan)
    assert given(LIMIT - 10 * MINUTE) == pytest.approx(alone)  # when the running jobs reach their limits
    assert (given(5 * MINUTE) < alone).all() and given(5 * MINUTE)[0] >= 5 * MINUTE
    p50, p90 = given(DAY)
    assert alone[0] + 10 * HOUR < p50 < 20 * HOUR < p90 <= DAY


def test_what_is_not_known_is_no_obstacle(model):
    assert len(predict(model, pool(())).p50) == 0
    bare = State(NOW, GPUS, Jobs.of([6, 6]), Jobs.of([1, 8] * 40), Jobs.of())
    assert np.isfinite(predict(model, bare)).all()


def test_a_stored_model_forecasts_the_same_and_one_of_another_format_is_refused(model):
    data = model.to_bytes()
    assert np.array_equal(predict(Model.from_bytes(data), pool()), predict(model, pool()))
    assert len(data) < 150_000
    assert Model.from_bytes(data[:-9]) is None
    assert Model.from_bytes(msgspec.structs.replace(model, format=0).to_bytes()) is None


def test_the_bound_widens_after_it_has_failed(model):
    jobs = LOG.jobs[:1000]
    late = np.where(jobs.eligible >= NOW, 6 * HOUR, 0)
    slower = Log(replace(jobs, start=jobs.start + late, end=jobs.end + late), GPUS)
    assert train(slower, float(jobs.eligible[-1]), model).stretch > 1.25 * model.stretch
