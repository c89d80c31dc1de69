"""From stored reports and node intervals to an answer."""

from datetime import date

import pytest
from msgspec.structs import replace

from fleet.models import Feed, Provider
from fleet.providers.reports import JobState, WaitCause, Waiting
from jobs.capacity.replay import runs
from jobs.capacity.replay.results import Verdict
from jobs.usage.models import UsageRun
from tests.support.replays import HOURS, Past, answered, congested, hour

pytestmark = pytest.mark.django_db


@pytest.fixture
def what_if(person):
    return lambda *period, **change: answered(person("operator"), *period, **change).result


def hours(answer):
    """Of waiting, on both fleets."""
    return [answer.jobs * wait / 3600 for wait in (answer.mean.before, answer.mean.high)]


def seen_waiting(past, job, cause, at, **asked):
    waiting = {"state": JobState.QUEUED, "started_at": None, "ended_at": None, "listed": True}
    past.store(replace(job, waiting=Waiting(cause=cause), **waiting, **asked), seen=at)


@pytest.mark.both_databases
def test_more_gpus_end_the_waits_and_lower_the_use(what_if, monkeypatch):
    monkeypatch.setattr(runs, "RUNS_AT_ONCE", 100)
    congested()
    result = what_if(add_gpus=4, model="H100")
    before, after = result.answer.before, result.answer.after
    assert (result.verdict, result.scope.pools, result.answer.jobs) == (Verdict.GOOD, ["H100 in gpu"], 480)
    assert [(check.real, check.replayed) for check in result.match.checks] == [(600, 600)] * 2 + [
        (1200, 1200),
        (600, 600),
    ]
    assert (result.answer.mean.before, before.installed_gpu_hours, before.gpu_hours) == (600, 960, pytest.approx(640))
    assert (result.answer.mean.high, after.installed_gpu_hours, after.gpu_hours) == (0, 1920, pytest.approx(640))
    assert what_if(add_gpus=3).answer.mean.high == 600


def test_jobs_that_no_longer_fit_are_counted_and_are_in_neither_average(what_if):
    past = Past()
    for name in ("gpu01", "gpu02"):
        past.node(name)
    past.pairs(wait=0).store(*(past.job(at + 0.7, at + 0.7, at + 0.95, gpus=8) for at in range(10)))
    result = what_if(remove_nodes="gpu02")
    found = result.answer
    assert (result.verdict, found.jobs, found.unfit_jobs, found.unfit_gpu_hours) == (Verdict.NO_WAITS, 480, 10, 20)
    assert (found.mean.before, found.mean.high) == (0, 600)
    assert [(size.most_gpus, size.jobs, size.unfit_jobs) for size in found.sizes] == [(4, 480, 0), (8, 0, 10)]
    nothing = what_if(remove_nodes="gpu[01-02]").answer
    assert (nothing.jobs, nothing.unfit_jobs, nothing.mean, nothing.after.use_pct) == (0, 490, None, None)


def test_a_job_does_not_fit_a_partition_that_has_lost_its_nodes(what_if):
    past = Past()
    past.node("gpu01", partitions=("gpu",))
    past.node("gpu02", partitions=("debug", "gpu"))
    past.pairs(wait=0).store(past.job(0.7, 0.7, 0.8, gpus=1, partition="debug"))
    assert [what_if(remove_nodes=name).answer.unfit_jobs for name in ("gpu01", "gpu02")] == [0, 1]


def test_only_the_time_in_which_the_nodes_were_known_is_replayed(what_if):
    past = Past()
    past.node("gpu01", since=48)
    past.pairs()
    result = what_if(add_gpus=4)
    assert (result.scope.since, result.answer.jobs) == (hour(48).timestamp(), 384)
    assert result.answer.before.installed_gpu_hours == 4 * (HOURS - 48)
    assert what_if(date(2024, 1, 1), date(2024, 1, 31), add_gpus=4).scope is None
    assert what_if(date(2024, 2, 1), date(2024, 3, 9), add_gpus=4).verdict is Verdict.GOOD
    assert what_if(date(2024, 2, 1), date(2024, 3, 8), add_gpus=4).verdict is Verdict.TOO_LITTLE_HISTORY


def test_a_short_gap_is_bridged_and_a_long_one_ends_what_is_known(what_if):
    past = Past()
    past.node("gpu01", changes=[(10, "not known"), (40, "in service"), (100, "not known"), (103, "in service")])
    past.pairs()
    result = what_if(add_gpus=4)
    assert (result.scope.since, result.scope.unseen_hours) == (hour(40).timestamp(), 3)
    assert result.answer.mean.before == 600


def test_nothing_is_replayed_after_the_last_poll_of_jobs(what_if):
    congested()
    Feed.objects.filter(name="jobs").update(succeeded_at=hour(200))
    assert what_if(add_gpus=4).scope.until == hour(200).timestamp()


@pytest.mark.parametrize("condition", ["down", "reserved"])
def test_an_outage_of_the_whole_cluster_stops_the_new_gpus_too(what_if, condition):
    past = Past()
    past.node("gpu01", changes=[(100, condition), (101, "in service")])
    past.pairs([at for at in range(HOURS) if at not in (100, 101)]).store(past.job(100, 101, 101.25))
    result = what_if(add_gpus=4)
    assert (hours(result.answer)[0], hours(result.answer)[1]) == pytest.approx((238 / 3 + 1, 1), abs=1e-3)


def test_gpus_that_jobs_really_held_on_a_reserved_node_count_as_usable(what_if):
    past = Past()
    past.node("gpu01")
    past.node("gpu02", changes=[(-1, "reserved")])
    past.pairs().store(past.job(-5, -5, None, time_limit=None))
    result = what_if(add_gpus=4)
    assert (result.verdict, result.answer.mean.before, result.answer.mean.high) == (Verdict.GOOD, 600, 0)
    assert result.answer.before.gpu_hours == pytest.approx(640 + 960)


def test_work_from_before_the_period_is_there_at_its_start(what_if):
    past = Past()
    past.node("gpu01")
    past.pairs(range(3, HOURS)).store(past.job(-9, -8, 1), past.job(-5, 1, 2), past.job(-30, -29, -28))
    result = what_if(add_gpus=4)
    found = result.answer
    assert (found.jobs, hours(found)[0], hours(found)[1]) == (475, pytest.approx(237 / 3 + 1), 0)
    assert found.before.gpu_hours == pytest.approx(237 * 8 / 3 + 8)


def test_cancelled_and_waiting_jobs_are_in_the_queue_but_add_no_work(what_if):
    past = congested()
    past.store(past.job(5.1, None, 5.2), past.job(HOURS - 0.9, None, None, gpus=400), past.job(7, None, 8, gpus=None))
    result = what_if(add_gpus=8)
    before, after = result.answer.before, result.answer.after
    assert (result.answer.jobs, result.scope.left_out, before.gave_up, after.gave_up) == (481, 2, 1, 0)
    assert before.gpu_hours == pytest.approx(after.gpu_hours) == 640


def test_more_gpus_do_not_shorten_a_wait_for_a_quota(what_if):
    past = Past()
    past.node("gpu01")
    Feed.objects.update(interval=7200)
    job = past.job(0, 0.5, 0.75, listed=True)
    seen_waiting(past, job, WaitCause.QUOTA, 0)
    seen_waiting(past, job, WaitCause.RESOURCES, 0.5)
    past.store(job, seen=0.75)
    past.pairs(range(1, HOURS))
    found = what_if(add_gpus=4).answer
    assert (found.quota_wait * found.jobs, hours(found)[0]) == pytest.approx((1800, 239 / 3))
    assert (hours(found)[1], found.unexplained) == (0, 1)


@pytest.mark.parametrize(("asked", "unfit", "pools"), [("", 0, 2), ("v100", 1, 1)])
def test_a_job_that_asked_for_any_model_can_move_to_another(what_if, asked, unfit, pools):
    past = congested()
    past.node("old01", model="v100")
    past.node("old02", gpus=2, model="v100")
    job = past.job(0.7, 0.7, 0.9, gpu_model="v100", listed=True)
    seen_waiting(past, job, WaitCause.RESOURCES, 0.7, gpu_model=asked)
    past.store(job, seen=0.9)
    past.pairs(wait=0, gpus=1, gpu_model="v100")
    result = what_if(remove_nodes="old01")
    assert (result.answer.unfit_jobs, len(result.scope.pools)) == (unfit, pools)


def test_slices_are_scheduled_whole_and_reported_in_cards(what_if):
    past, model = Past(), "a100_1g.5gb"
    past.node("gpu01", gpus=1, slots=7, model=model)
    past.pairs(gpus=7, gpu_model=model)
    found = what_if(add_gpus=7).answer
    assert (found.mean.before, found.mean.high) == (600, 0)
    assert (found.before.installed_gpu_hours, found.before.gpu_hours) == pytest.approx((240, 160))


def test_a_cluster_is_one_whichever_of_its_providers_stored_what(what_if):
    first, second, other = Past("rest"), Past("ssh"), Past("elsewhere")
    Provider.objects.filter(name="ssh").update(cluster="rest")
    first.node("gpu01")
    second.node("gpu01", duplicate=True)
    other.node("gpu01")
    second.pairs()
    other.pairs(range(9))
    found = what_if(add_gpus=4, provider="rest").answer
    assert (found.jobs, found.mean.before, found.before.installed_gpu_hours) == (480, 600, 960)


def test_nodes_without_jobs_have_too_little_history(what_if):
    Past().node("gpu01")
    assert what_if(add_gpus=4).verdict is Verdict.TOO_LITTLE_HISTORY


def test_it_refuses_too_many_jobs_and_those_that_an_upgrade_has_not_read(what_if, monkeypatch):
    congested()
    monkeypatch.setattr(runs, "MOST_RUNS", 479)
    with pytest.raises(runs.CannotReplay, match="more than 479 jobs"):
        what_if(add_gpus=4)
    UsageRun.objects.update(tallied=None)
    with pytest.raises(runs.CannotReplay, match="After an upgrade"):
        what_if(add_gpus=4)
