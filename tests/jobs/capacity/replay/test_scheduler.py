import math

import numpy as np
import pytest

from jobs.capacity.replay import scheduler
from jobs.capacity.replay.results import DAY, Order, Policy
from jobs.capacity.replay.workload import Fleet
from tests.jobs.capacity.replay.arrays import fleet, pool, workload

NEVER = -1


def starts(jobs, gpus, until=1e9, **policy):
    return np.nan_to_num(scheduler.schedule(jobs, gpus, Policy(**policy), until).start, nan=NEVER).tolist()


def textbook_easy(jobs, gpus):
    """EASY backfilling as its papers give it, looking at every job at every second."""
    found, queue, running = [NEVER] * len(jobs), [], []

    def fill(now):
        while queue:
            free, head = gpus - sum(jobs.size[it] for it in running), queue[0]
            deadlines = {it: found[it] + jobs.limit[it] for it in running}
            spare = {
                at: free + sum(jobs.size[it] for it in running if deadlines[it] <= at) for at in deadlines.values()
            }
            shadow = min((at for at in spare if spare[at] >= jobs.size[head]), default=None)
            for job in (it for it in queue if jobs.size[it] <= free):
                if job == head or now + jobs.limit[job] <= shadow or jobs.size[job] <= spare[shadow] - jobs.size[head]:
                    found[job] = now
                    queue.remove(job)
                    running.extend([job] if jobs.run[job] else [])
                    break
            else:
                return

    for now in range(int(jobs.came[-1] + jobs.run.sum()) + 2):
        running[:] = [it for it in running if found[it] + jobs.run[it] > now]
        queue[:] = [it for it in queue if jobs.leaves[it] > now]
        fill(now)
        for job in np.flatnonzero(jobs.came == now):
            queue.append(job)
            fill(now)
    return found


def random_jobs(seed, count=80, **columns):
    chance = np.random.default_rng(seed)
    came, limit = np.sort(chance.integers(0, 3 * count, count)), chance.choice([5, 10, 20, 40], count)
    cancelled = chance.random(count) < 0.1
    return workload(
        came,
        size=chance.choice([0.5, 1, 1, 2, 3, 4, 8], count),
        limit=limit,
        run=chance.integers(1, limit + 1) * ~cancelled,
        leaves=np.where(cancelled, came + chance.integers(1, 30, count), np.inf),
        user=chance.integers(0, 5, count),
        **columns,
    )


@pytest.mark.parametrize("seed", range(12))
def test_it_starts_every_job_when_textbook_backfilling_does(seed):
    jobs = random_jobs(seed)
    assert starts(jobs, fleet(8)) == textbook_easy(jobs, 8)


@pytest.mark.parametrize("order", Order)
def test_no_job_starts_on_gpus_that_are_taken_or_out_of_service(order):
    jobs = random_jobs(1, 600, request=np.arange(600) % 3)
    pools = [pool(8, (200, 2, 6), (300, 8, 0), (900, 0, 0), (950, 8, 0)), pool(12)]
    made = scheduler.schedule(jobs, Fleet(pools, [(0,), (1,), (0, 1)]), Policy(order), 1e9)
    assert not np.isnan(made.start[jobs.run > 0]).any()
    for job in np.flatnonzero(jobs.run):
        now, there = made.start[job], pools[made.pool[job]]
        beside = (made.pool == made.pool[job]) & (made.start <= now) & (now < made.start + jobs.run)
        assert jobs.size[beside].sum() <= there.usable[there.times <= now][-1]
        assert now >= jobs.came[job] and jobs.request[job] in (2, made.pool[job])


def test_a_short_job_fills_the_gap_and_a_long_one_does_not():
    jobs = workload([0, 1, 2, 3], size=[3, 4, 1, 1], limit=[100, 100, 200, 50], run=[100, 10, 200, 50])
    assert starts(jobs, fleet(4)) == [0, 100, 110, 3]
    assert starts(jobs, fleet(4), order=Order.WHATEVER_FITS) == [0, 202, 2, 100]


def test_light_users_go_first_under_fair_share():
    jobs = workload([0, 1, 2, 3], run=10, user=[7, 7, 7, 2])
    assert starts(jobs, fleet(1)) == [0, 10, 20, 30]
    assert starts(jobs, fleet(1), order=Order.FAIR_SHARE) == [0, 20, 30, 10]


def test_old_use_counts_for_less():
    late = 70 * DAY
    jobs = workload([0, late, late + 1, late + 2], run=[500, 10, 10, 10], user=[1, 2, 2, 1])
    assert starts(jobs, fleet(1), order=Order.FAIR_SHARE) == [0, late, late + 20, late + 10]


def test_the_scheduler_keeps_clear_of_maintenance_but_cannot_foresee_an_outage():
    jobs = workload([0, 1, 120], limit=[150, 50, 10], run=[10, 10, 10])
    assert starts(jobs, fleet(2, (100, 0, 2), (200, 2, 0))) == [200, 1, 200]
    assert starts(jobs, fleet(2, (100, 0, 0), (200, 2, 0))) == [0, 1, 200]


def test_a_small_reservation_does_not_hide_the_maintenance_behind_it():
    steps = (10, 3, 1), (20, 4, 0), (100, 0, 4), (200, 4, 0)
    assert starts(workload([0], limit=150, run=10), fleet(4, *steps)) == [200]


def test_a_job_that_is_cancelled_stops_holding_others_back():
    jobs = workload([0, 1, 2], size=[1, 2, 1], limit=100, run=[100, 0, 100], leaves=[math.inf, 30, math.inf])
    assert starts(jobs, fleet(2)) == [0, NEVER, 30]


def test_a_job_for_any_model_takes_the_first_pool_that_has_room_and_only_that():
    jobs = workload([0, 0, 1, 2], run=[50, 20, 100, 5], request=[0, 1, 2, 0])
    made = scheduler.schedule(jobs, Fleet([pool(1), pool(1)], [(0,), (1,), (0, 1)]), Policy(), 1e9)
    assert (made.start.tolist(), made.pool.tolist()) == ([0, 0, 20, 50], [0, 1, 1, 0])


def test_running_work_goes_on_on_draining_nodes_but_not_on_missing_ones():
    jobs = workload([0, 0, 0, 1], size=2, run=100, running=[True, True, True, False])
    draining = Fleet([pool(4)._replace(usable=np.array([2.0]))], [(0,)])
    assert starts(jobs, draining) == [0, 0, NEVER, 100]


def test_slack_keeps_gpus_for_longer_and_nothing_starts_after_the_end():
    assert starts(workload([0, 0, 0], run=100), fleet(1), until=200, slack=0.25) == [0, 125, NEVER]


def test_countless_time_limits_are_rounded_up_to_few():
    limits = np.append(np.arange(60.0, 600_000, 60), np.inf)
    rounded = scheduler._few(limits)
    assert len(set(rounded)) < scheduler.MOST_LIMITS
    assert (limits <= rounded).all() and (rounded <= limits * scheduler.LIMIT_STEP).all()
