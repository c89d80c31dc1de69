import random
from datetime import date

import pytest
from pytest import approx

from dashboard.tasks import prune
from fleet import deletion
from fleet.providers.reports import Holding, JobState
from jobs.capacity import days as stored_days
from jobs.capacity import tasks
from jobs.capacity.models import ClusterDay, Correction
from jobs.capacity.report import report
from jobs.capacity.times import Times
from jobs.failures.reliability.report import report as reliability
from jobs.models import Job
from jobs.spellings import save_mapping
from jobs.usage import reports as usage
from jobs.usage.selections import Selection
from tests.jobs.capacity.helpers import column, days, job, list_jobs, steady, total
from tests.support.node_polls import SETTINGS, at, node, play, see

pytestmark = pytest.mark.both_databases


@pytest.fixture
def other(add_provider):
    return add_provider(SETTINGS | {"url": "http://127.0.0.1:10", "site": "other"}, "other")


def test_the_hours_of_each_state_and_a_stack_that_is_exactly_what_was_installed(hpc):
    play(hpc, (0,), (10, "draining"), (14, "down"), (16,), (20, "maintenance"), (25, "reserved"), (30,), (100,))
    list_jobs(hpc, job(1, 2, 13, n1=3), job(2, 27, 40, n1=2))
    found = report(days(), "model")
    figures, stack = found.total.figures, found.total.stack
    assert (figures.installed_gpu_hours, figures.gpu_hours, figures.allocated_pct) == approx((400, 59, 14.75))
    assert (figures.down_gpu_hours, figures.planned_gpu_hours, figures.reserved_gpu_hours) == approx((24, 20, 20))
    assert (figures.draining_gpu_hours, figures.reserved_allocated_gpu_hours) == approx((9, 6))
    assert (figures.used_gpu_hours, figures.use_pct, figures.measured_gpu_hours) == (None, None, 0)
    assert (stack.allocated, stack.out, stack.reserved, stack.free) == approx((59, 35, 14, 292))
    assert [day.stack.installed for day in found.days] == approx([4] * 5)


def test_a_queue_whose_waits_nothing_dates_is_not_known(hpc):
    steady(hpc)
    undated = job(1, 2, 13, n1=3)
    undated.submitted_at = None
    list_jobs(hpc, undated)
    assert (total().gpu_hours, total().queued_gpu_hours) == (33, None)


def test_jobs_from_before_the_nodes_were_known_count_as_usage_and_in_no_percentage(hpc):
    steady(hpc, since=60)
    list_jobs(hpc, job(1, 0, 70, n1=4))
    figures = total()
    assert (figures.gpu_hours, figures.installed_gpu_hours, figures.allocated_pct) == approx((280, 160, 25))
    before = total(1, 2)
    assert (before.gpu_hours, before.installed_gpu_hours, before.down_gpu_hours) == (192, None, None)
    assert before.allocated_pct is None
    picture = report(days(), "model").days
    assert [day.nodes_known for day in picture] == [False, False, True, True, True]
    assert [(day.stack.allocated, day.stack.installed) for day in picture[1:3]] == [(4, 4), approx((40 / 12, 4))]


def test_a_gap_is_not_known_and_its_jobs_are_left_out_of_the_percentage(hpc):
    play(hpc, (0,), (12,), "gap", (60,), (100,))
    list_jobs(hpc, job(1, 0, 60, gpus=4))
    assert (total().installed_gpu_hours, total().unknown_gpu_hours) == approx((208, 192))
    assert total().allocated_pct == approx(100 * 48 / 208)
    assert (total(2, 2).installed_gpu_hours, total(2, 2).allocated_pct, total(2, 2).gpu_hours) == (None, None, 96)


def test_jobs_on_one_node_that_is_out_of_sight_do_not_fill_the_others(hpc):
    steady(hpc, node(), node("unknown", name="n2"))
    spread = job(3, 0, 50, gpus=2)
    spread.holdings = (Holding("n1"), Holding("n2"))
    list_jobs(hpc, job(1, 0, 100, n2=3), job(2, 0, 100, n1=1), spread)
    assert (total().gpu_hours, total().compared_gpu_hours, total().installed_gpu_hours) == approx((500, 150, 400))


def test_once_its_jobs_are_pruned_a_time_with_an_unseen_node_has_no_percentage(hpc, settings):
    steady(hpc, node(), node("unknown", name="n2"))
    list_jobs(hpc, job(1, 0, 24, n2=4))
    Job.objects.all().delete()
    settings.RETENTION_DAYS = 1
    assert (total(1, 1).gpu_hours, total(1, 1).installed_gpu_hours, total(1, 1).allocated_pct) == (96, 96, None)


def test_the_stack_holds_even_if_a_provider_does_not_say_where_jobs_ran(hpc):
    steady(hpc, node("draining"))
    list_jobs(hpc, job(1, 0, 100, gpus=3))
    stack = report(days(), "model").total.stack
    assert (stack.allocated, stack.out, stack.free) == approx((300, 100, 0))


def test_a_hosted_providers_jobs_do_not_fill_the_fleet(hpc, other):
    steady(hpc)
    list_jobs(hpc, job(1, 0, 100, n1=1))
    list_jobs(other, job(1, 0, 100, gpus=8))
    assert (total().gpu_hours, total().allocated_pct) == approx((900, 25))
    assert column("allocated_pct", "site") == {"hpc": approx(25), "other": None}
    assert column("installed_gpu_hours", "site") == {"hpc": 400, "other": None}
    assert report(days(), "site").days[0].stack.allocated == approx(1)


def test_nodes_whose_jobs_are_not_listed_are_not_empty(hpc, other):
    steady(hpc)
    steady(other)
    list_jobs(hpc, job(1, 0, 40, n1=2), hour=50)
    assert column("gpu_hours", "site") == {"hpc": 80, "other": None}
    assert (total().installed_gpu_hours, total().allocated_pct) == approx((800, 40))
    assert report(days(), "site").total.stack.unwatched == approx(600)


def test_a_job_that_names_no_one_model_counts_in_the_total_and_for_no_model(hpc):
    steady(hpc, node(), node(name="n2", models=("h100",) * 4))
    list_jobs(hpc, job(1, 0, 100, model="", gpus=2), job(2, 0, 100, model="a100, h100", gpus=2), job(3, 0, 100, n1=1))
    assert column("allocated_pct") == {"A100": approx(25), "H100": None, "": None, "A100, H100": None}
    assert total().allocated_pct == approx(62.5)
    found = report(days(model="H100"), "model")
    assert (found.total.figures.allocated_pct, found.unnamed_gpu_hours) == (None, approx(400))


def test_a_node_counts_in_each_of_its_partitions_and_once_in_the_total(hpc):
    steady(hpc, node(partitions=("long", "short")), node(name="n2", partitions=("short",)))
    list_jobs(hpc, job(1, 0, 100, partition="long", n1=3), job(2, 0, 100, partition="short", n2=2))
    assert column("installed_gpu_hours", "partition") == {"long": 400, "short": 800}
    assert column("allocated_pct", "partition") == approx({"long": 75, "short": 25})
    assert report(days(), "partition").total.figures.installed_gpu_hours == 800
    assert (total(partition="LONG").installed_gpu_hours, total(partition="LONG").gpu_hours) == (400, 300)


def test_a_machine_that_two_providers_list_counts_once(hpc, add_provider):
    twin = add_provider(SETTINGS | {"url": "http://127.0.0.1:11"}, "twin")
    for hour in (0, 100):
        see(hpc, hour, node())
        see(twin, hour, node())
    assert total().installed_gpu_hours == 400


def test_slices_count_as_parts_of_a_card(hpc):
    steady(hpc, node(models=("a100_1g.10gb",) * 7))
    list_jobs(hpc, job(1, 0, 70, model="a100_1g.10gb", n1=2))
    assert (total().installed_gpu_hours, total().gpu_hours, total().allocated_pct) == approx((100, 20, 20))


def test_time_to_come_counts_for_nothing_and_a_live_job_counts_up_to_its_poll(hpc):
    steady(hpc)
    live = job(1, 90, 100, n1=2)
    live.state, live.ended_at, live.listed, live.unbroken = JobState.RUNNING, None, True, True
    list_jobs(hpc, live)
    found = report(days(5, 31), "model")
    assert (found.total.figures.installed_gpu_hours, found.total.figures.allocated_pct) == approx((16, 50))
    assert [(day.day.day, day.stack.allocated) for day in found.days] == [(5, approx(2))]
    assert (report(days(6, 31), "model").lines, total(6, 31).installed_gpu_hours) == ([], None)


def test_days_are_local_and_follow_a_change_of_zone(hpc, clock, settings):
    clock(1000)
    for hour in (0, 1000):
        see(hpc, hour, node())
    list_jobs(hpc, job(1, 0, 1000, n1=1), hour=1000)
    assert total(29, 29).installed_gpu_hours == 96
    settings.TIME_ZONE = "Europe/Berlin"
    [day] = report(days(29, 29), "model").days
    assert (day.figures.installed_gpu_hours, day.figures.gpu_hours, day.stack.installed) == approx((92, 23, 4))


def test_stored_days_are_not_added_up_again(hpc, monkeypatch):
    play(hpc, (0,), (10, "down"), (12,), (100,))
    list_jobs(hpc, job(1, 0, 9, n1=1))
    tasks.add_up_days()
    before = total(1, 4)
    monkeypatch.setattr(stored_days, "spans", None)
    assert (total(1, 4), ClusterDay.objects.count()) == (before, 4)


def test_stored_days_follow_a_provider_that_says_when_in_a_gap_an_outage_began(hpc):
    play(hpc, (0,), (10,))
    see(hpc, 99, gap=True, complete=False)
    assert total(1, 4).down_gpu_hours == 0
    see(hpc, 100, node("down", reason_at=at(48)))
    assert total(1, 4).down_gpu_hours == 192
    assert Correction.objects.count() <= 2


def test_stored_days_follow_a_poll_that_confirms_the_rest_of_one(hpc):
    play(hpc, (0,), (90,))
    assert total(4, 4).installed_gpu_hours == 72
    see(hpc, 100, node())
    assert total(4, 4).installed_gpu_hours == 96


def test_stored_days_follow_history_that_is_imported_late(hpc):
    steady(hpc, since=12)
    list_jobs(hpc, job(1, 12, 24, n1=1))
    assert total(1, 1).allocated_pct == approx(25)
    list_jobs(hpc, job(2, 0, 12, n1=4))
    assert (total(1, 1).gpu_hours, total(1, 1).allocated_pct) == approx((60, 25))


def test_stored_days_follow_a_mapped_spelling_and_a_deleted_provider(hpc, other, person):
    steady(hpc)
    steady(other, node(models=("big",) * 2))
    assert column("installed_gpu_hours") == {"A100": 400, "big": 200}
    save_mapping(person("admin").as_actor(), "big", "A100", None, None)
    assert column("installed_gpu_hours") == {"A100": 600}
    deletion.delete_provider(other)
    assert column("installed_gpu_hours") == {"A100": 400}
    prune()
    assert set(ClusterDay.objects.values_list("cluster", flat=True)) == {hpc.cluster}


def test_a_report_that_runs_out_of_time_says_so_and_keeps_what_it_has_done(hpc, monkeypatch):
    steady(hpc)
    monkeypatch.setattr(stored_days, "DAYS_AT_ONCE", 3)
    monkeypatch.setattr("jobs.capacity.report.CATCH_UP_SECONDS", -1)
    with pytest.raises(usage.NotReady):
        total()
    assert total().installed_gpu_hours == 400


@pytest.mark.parametrize("seed", range(3))
def test_a_random_fleet_agrees_with_a_count_hour_by_hour_and_with_the_other_reports(hpc, seed):
    chance, models = random.Random(seed), {"n1": "a100", "n2": "a100", "n3": "h100"}
    states = ["idle", "idle", "idle", "draining", "down", "maintenance", "reserved", "unknown"]
    hours = [20, *sorted(chance.sample(range(21, 100), 12)), 100]
    seen = {}
    for since, until in zip(hours, [*hours[1:], 100], strict=True):
        now = {name: chance.choice(states) for name in models}
        see(hpc, since, *(node(state, name=name, models=(models[name],) * 4) for name, state in now.items()))
        seen |= {(name, hour): state for name, state in now.items() for hour in range(since, until)}
    jobs, held = [], dict.fromkeys(seen, 0)
    for name in (*models, *models):
        edges = sorted(chance.sample(range(100), 8))
        for since, until in zip(edges[::2], edges[1::2], strict=True):
            jobs.append(job(len(jobs), since, until, model=models[name], **{name: (gpus := chance.randint(1, 2))}))
            held |= {(name, hour): held[name, hour] + gpus for hour in range(max(20, since), until)}
    list_jobs(hpc, *jobs)

    def counted(*wanted):
        return sum(held[key] for key, state in seen.items() if state in wanted)

    installed = 4 * sum(state != "unknown" for state in seen.values())
    assert total().installed_gpu_hours == approx(installed)
    assert total().allocated_pct == approx(100 * counted(*states[:-1]) / installed)
    assert total().draining_gpu_hours == approx(counted("draining", "down", "maintenance"))
    assert total().reserved_allocated_gpu_hours == approx(counted("reserved"))
    period = Selection(date(2026, 3, 1), date(2026, 3, 5))
    assert column("gpu_hours") == approx({it.key: it.gpu_hours for it in usage.report(period, "model").lines["model"]})
    for name in ("down_gpu_hours", "planned_gpu_hours", "unknown_gpu_hours"):
        assert column(name) == approx({it.key: getattr(it.figures, name) for it in reliability(period).lines["model"]})


def test_times_behave_as_sets_of_moments():
    chance = random.Random(1)
    for _ in range(200):
        pair = [[(chance.randrange(20), chance.randrange(20)) for _ in range(4)] for _ in range(2)]
        (one, two), (first, second) = map(Times, pair), ({at for it in own for at in range(*it)} for own in pair)
        for times, moments in ((one, first), (one & two, first & second), (one - two, first - second)):
            assert {at for it in times for at in range(*it)} == moments
            assert times.within(3, 12) == len(moments & set(range(3, 12)))


@pytest.mark.parametrize(("site", "share"), [("hpc", 50), ("elsewhere", 0)])
def test_a_hubs_servers_fill_the_nodes_of_its_site(hpc, add_provider, site, share):
    hub = add_provider({"url": "http://127.0.0.1:12", "token": "unused", "site": site}, "hub", "jupyterhub")
    steady(hpc)
    list_jobs(hpc)
    list_jobs(hub, job(1, 0, 100, gpus=2))
    assert (total().gpu_hours, total().allocated_pct) == approx((200, share))


def test_a_second_schedulers_jobs_fill_the_machines_that_count_under_the_first(hpc, add_provider):
    second = add_provider(SETTINGS | {"url": "http://127.0.0.1:11"}, "second")
    for hour in (0, 100):
        see(hpc, hour, node())
        see(second, hour, node())
    list_jobs(hpc, job(1, 0, 100, n1=1))
    list_jobs(second, job(1, 0, 100, n1=2))
    assert (total().installed_gpu_hours, total().allocated_pct) == approx((400, 75))


def test_a_hub_beside_two_clusters_is_compared_with_both_once_both_are_known(hpc, add_provider):
    second = add_provider(SETTINGS | {"url": "http://127.0.0.1:11"}, "second")
    hub = add_provider({"url": "http://127.0.0.1:12", "token": "unused", "site": "hpc"}, "hub", "jupyterhub")
    steady(hpc)
    steady(second, node(name="n2", models=("l4",) * 4), since=48)
    list_jobs(hpc, job(1, 0, 100, n1=1))
    list_jobs(second)
    list_jobs(hub, job(1, 0, 100, model="l4", gpus=2))
    assert column("allocated_pct") == approx({"A100": 25, "L4": 50})
    assert (total(1, 2).installed_gpu_hours, total(1, 2).allocated_pct) == (192, None)


def test_seconds_after_the_first_poll_the_nodes_are_installed_and_their_jobs_are_known(hpc, clock):
    list_jobs(hpc, hour=100 - 1 / 3600)
    see(hpc, 100, node(), node("down", name="n2"), node("maintenance", name="n3"))
    clock(100 + 9 / 3600)
    found = report(days(), "model")
    [(key, figures, _)] = found.lines
    assert (key, figures.installed_gpu_hours, figures.down_gpu_hours) == ("A100", approx(0.03), approx(0.01))
    assert figures.planned_gpu_hours == approx(0.01)
    assert (figures.gpu_hours, figures.queued_gpu_hours, figures.allocated_pct) == (0, 0, None)
    assert found.days[-1].stack.installed == approx(12)


def test_the_time_before_a_hubs_first_server_does_not_empty_an_exporters_nodes(hpc, add_provider):
    hub = add_provider({"url": "http://127.0.0.1:12", "token": "unused", "site": "hpc"}, "hub", "jupyterhub")
    steady(hpc)
    list_jobs(hub, job(1, 48, 100, gpus=2))
    assert (total(1, 2).allocated_pct, total(1, 2).gpu_hours, total().allocated_pct) == (None, None, approx(50))


@pytest.mark.parametrize(("by", "name", "names"), [("model", "A100", {"model": ""}), ("partition", "long", {})])
def test_a_row_is_not_empty_while_jobs_that_no_row_has_may_have_filled_it(hpc, by, name, names):
    steady(hpc, node(partitions=("long",)))
    list_jobs(hpc, job(1, 0, 100, gpus=3, **names))
    assert (column("allocated_pct", by)[name], column("gpu_hours", by)[name]) == (None, None)
    assert total().allocated_pct == approx(75)
    alone = report(days(**{by: name}), "site").total
    assert (alone.figures.allocated_pct, alone.stack.unwatched, alone.stack.free) == (None, approx(300), approx(100))


def test_a_job_of_no_known_model_leaves_other_partitions_empty(hpc):
    steady(hpc, node(partitions=("long",)), node(name="n2", models=("h100",) * 4, partitions=("short",)))
    list_jobs(hpc, job(1, 0, 100, model="", partition="long", gpus=3))
    assert column("allocated_pct") == {"A100": None, "H100": 0, "": None}


def test_a_hosted_providers_hours_do_not_make_jobs_of_unknown_size_count_as_none(hpc, other):
    steady(hpc)
    list_jobs(hpc, job(1, 0, 100, gpus=None))
    list_jobs(other, job(1, 0, 100, gpus=8))
    assert (total().unknown_size_hours, total().allocated_pct) == (100, None)
