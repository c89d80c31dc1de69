import math
from datetime import date

import pytest
from django.utils import timezone
from pytest import approx

from fleet.models import Provider
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from jobs.failures.models import Failure
from jobs.failures.reliability.report import report
from jobs.sync.ingest import store_jobs
from jobs.usage import reports as usage
from jobs.usage.selections import Selection
from tests.support.node_polls import SETTINGS, at, fail, node, play, ran, see

pytestmark = pytest.mark.both_databases


@pytest.fixture(autouse=True)
def now(monkeypatch):
    monkeypatch.setattr(timezone, "now", lambda: at(100))


@pytest.fixture
def hpc(add_provider):
    return add_provider(SETTINGS | {"racks": "A: n[1-2]"}, "hpc")


def days(first=1, last=5, **names):
    return Selection(date(2026, 3, first), date(2026, 3, last), **names)


def column(found, by, name):
    return {line.key: getattr(line.figures, name) for line in found.lines[by]}


def test_a_nodes_time_is_divided_and_only_what_was_seen_is_available(hpc):
    play(hpc, (0,), (10, "down"), (12,), (20, "maintenance"), (25, "reserved"), (30, "reserved"), "gap", (40,), (90,))
    total = report(days()).total
    assert (total.up_hours, total.down_hours, total.planned_hours, total.unknown_hours) == approx((73, 2, 5, 20))
    assert (total.down_gpu_hours, total.planned_gpu_hours, total.unknown_gpu_hours) == approx((8, 20, 80))
    assert (total.availability_pct, total.outages, total.median_repair_hours) == approx((100 * 73 / 75, 1, 2))


def test_a_time_without_an_outage_is_exactly_all_available(hpc):
    play(hpc, (0,), (hours := 41 / 60,))
    assert 100 * hours / hours != 100 == report(days()).total.availability_pct


def test_a_day_that_nobody_saw_is_not_known(hpc):
    play(hpc, (0,), (1,), "gap", (100,))
    total = report(days(2, 2)).total
    assert (total.availability_pct, total.down_gpu_hours, total.unknown_hours) == (None, None, approx(24))
    assert report(days(20, 21)).lines["node"] == []


def test_an_outage_counts_on_the_day_it_began_and_its_hours_where_they_fell(hpc):
    play(hpc, (0,), (20, "down"), (50,), (96, "drained"), (100, "drained"))
    each = [report(days(day, day)).total for day in range(1, 6)]
    assert [(it.outages, it.earlier_outages, it.ongoing_outages, it.median_repair_hours) for it in each] == [
        (1, 0, 0, 30),
        (0, 1, 0, None),
        (0, 1, 0, None),
        (0, 0, 0, None),
        (1, 0, 1, None),
    ]
    assert [it.down_hours for it in each] == [4, 24, 2, 0, 4]
    assert [it.availability_pct for it in each][1::2] == [0, 100]


def test_models_racks_and_nodes_each_add_up_and_a_second_provider_adds_nothing(hpc, add_provider):
    second = add_provider(SETTINGS | {"url": "http://127.0.0.1:10"}, "second")
    for hour, state in ((0, "idle"), (10, "down"), (20, "idle"), (100, "idle")):
        nodes = [node(state, models=["a100", "a100", "t4"]), node(name="n2"), node(state, name="n3", models=["t4"])]
        for provider in (hpc, second):
            see(provider, hour, *nodes, node(state, name="cpu", models=()))
    found = report(days())
    assert (found.total.nodes, found.total.outages, found.total.up_hours) == (3, 2, approx(280))
    assert column(found, "node", "down_gpu_hours") == {"n1": 30, "n2": 0, "n3": 10}
    assert column(found, "rack", "down_gpu_hours") == {"A": 30, "": 10}
    assert column(found, "model", "down_gpu_hours") == {"A100": 20, "T4": 20}
    assert column(found, "model", "availability_pct") == approx({"A100": 95, "T4": 90})


def test_a_node_that_is_refitted_counts_under_each_model_in_turn(hpc):
    for hour, model in ((0, "a100"), (40, "h100"), (100, "h100")):
        see(hpc, hour, node(models=[model]))
    found = report(days())
    assert (found.total.up_hours, column(found, "model", "up_hours")) == (approx(100), approx({"A100": 40, "H100": 60}))


def test_an_outage_of_uncounted_gpus_is_not_zero_gpu_hours(hpc):
    for hour, state in enumerate(["idle", "down", "idle"]):
        see(hpc, hour, node(state, models=(), gpus_counted=False))
    total = report(days()).total
    assert (total.outages, total.down_hours, total.down_gpu_hours) == (1, 1, None)


def test_lost_hours_are_those_of_usage_and_add_up_every_way(hpc):
    see(hpc, 0, node(), node(name="n2"), node(name="n3"))
    fail(hpc, ran(1, 20, 30, n1=3, n2=1), "network")
    fail(hpc, ran(2, 0, 5, n1=4, n2=4), "gpu_fault", "n2")
    fail(hpc, ran(3, 50, 51, gone=2), "gpu_memory")
    fail(hpc, ran(4, 60, 63, gpus=1), "unknown")
    fail(hpc, ran(5, 60, 62, gpus=None), "unknown")
    store_jobs(hpc, [ran(6, 0, 90, "succeeded", n3=4, owner="bob")], at(99))
    found = report(days())
    assert column(found, "node", "lost_gpu_hours") == {"n1": 30, "n2": 50, "n3": 0, "gone": 2, "": 3}
    assert column(found, "node", "site_lost_gpu_hours") == {"n1": 30, "n2": 50, "n3": 0, "gone": 0, "": 0}
    assert column(found, "rack", "lost_gpu_hours") == {"A": 80, "": 5}
    assert found.causes == [
        ("gpu_fault", "site", 1, 40),
        ("network", "site", 1, 40),
        ("unknown", "", 2, 3),
        ("gpu_memory", "job", 1, 2),
    ]
    assert found.unknown_size_hours == 2
    for period in (days(), *(days(day, day) for day in range(1, 6))):
        found, used = report(period), usage.report(Selection(period.first, period.last, owner="alice")).total
        assert (found.total.lost_gpu_hours, sum(it.failures for it in found.causes)) == (used.gpu_hours, used.failed)
        assert {sum(column(found, by, "lost_gpu_hours").values()) for by in found.lines} == {used.gpu_hours}


def test_a_failure_that_two_providers_report_counts_once_by_its_known_cause(hpc, add_provider):
    second = add_provider(SETTINGS | {"url": "http://127.0.0.1:10"}, "second")
    other = add_provider(SETTINGS | {"url": "http://127.0.0.1:11", "site": "far"}, "other")
    Provider.objects.filter(name="second").update(cluster=hpc.cluster)
    second.refresh_from_db()
    for provider, kind in ((hpc, "unknown"), (second, "node_failure"), (other, "nan_loss")):
        fail(provider, ran(1, 0, 2, n1=4), kind)
    assert Failure.objects.count() == 3
    assert report(days()).causes == [("nan_loss", "job", 1, 8), ("node_failure", "site", 1, 8)]
    for name in ("hpc", "second"):
        found = report(days(provider=name))
        assert found.causes == [("node_failure", "site", 1, 8)]
        assert [(it.run_hours, it.failures) for it in found.job_sizes] == [(2, 1)]
    assert report(days(provider="nobody")).causes == []


def test_what_is_older_than_the_kept_jobs_is_not_known(hpc, settings):
    see(hpc, 0, node())
    fail(hpc, ran(1, 70, 80, n1=1), "node_failure")
    settings.RETENTION_DAYS = 1
    old, both = report(days(1, 2)), report(days())
    assert (old.total.lost_gpu_hours, old.jobs_since, old.job_sizes) == (None, None, [])
    assert (both.total.lost_gpu_hours, both.jobs_since, both.jobs_cut) == (4, at(76), True)


def test_mean_time_to_failure_counts_only_hardware_and_has_the_chi_squared_range(hpc):
    kinds = ["node_failure", "gpu_fault", "network", "preemption", "time_limit", "unknown"]
    for number, kind in enumerate(kinds):
        fail(hpc, ran(number, 0, 10, n1=8), kind)
    fail(hpc, ran(10, 0, 5, n1=3), "gpu_fault")
    mixed = ran(11, 0, 15, "succeeded", gpus=32)
    mixed.holdings = (Holding("n1", 16, None, "a100"), Holding("n2", 16, None, "h100"))
    process = ran(12, 0, 50, "succeeded", n1=8, kind=JobKind.PROCESS)
    store_jobs(hpc, [mixed, process], at(99))
    few, enough, large = report(days()).job_sizes
    assert few[:5] == (2, 4, 5, 1, None) and few[5:] == (approx(2 * 5 / 9.488, rel=0.01), None, None)
    assert enough[:5] == (5, 8, 60, 3, 20)
    # From a table of the chi-squared distribution: 95% at 8 degrees of freedom, and 5% at 6.
    assert enough[5:7] == approx((2 * 60 / 15.507, 2 * 60 / 1.635), rel=0.01)
    assert large[:5] == (17, 32, 15, 0, None) and large.low_hours == approx(15 / math.log(20), rel=0.01)
    assert (enough.projected_hours, large.projected_hours) == approx((40, 10))


@pytest.mark.parametrize(("large", "outages"), [(5, 1), (4, 0)])
def test_only_a_large_report_is_kept_through_a_poll(hpc, monkeypatch, large, outages):
    monkeypatch.setattr("jobs.failures.reliability.report.LARGE_NODE_DAYS", large)
    play(hpc, (0,))
    assert report(days()).total.outages == 0
    play(hpc, (1, "down"))
    assert report(days()).total.outages == outages


def test_a_running_job_counts_up_to_its_last_poll(hpc):
    job = JobReport(native_id="1", state=JobState.RUNNING, gpus=1, started_at=at(90), holdings=(Holding("n1", 1),))
    store_jobs(hpc, [job], at(91))
    hpc.feeds.filter(name="jobs").update(succeeded_at=at(95), job_kinds=["batch"])
    assert [it.run_hours for it in report(days()).job_sizes] == [5]
