"""GPUs that stand free while jobs wait."""

from datetime import date, timedelta

import pytest
from django.utils import timezone

from dashboard import tasks
from fleet.models import Feed, Node, Provider
from fleet.providers.reports import GpuReport, GpuState, NodeReport, NodeState, WaitCause
from jobs.capacity.demand.free_gpus import Finding, Why, find_free_gpus
from jobs.capacity.demand.free_report import free_report
from jobs.capacity.demand.models import FreeDay
from jobs.capacity.demand.recording import add_findings
from jobs.capacity.scope import Keys, Scope
from jobs.queue.blockers import find_blockers
from jobs.queue.snapshot import take_snapshot
from jobs.queue.worker import update_outlook
from jobs.usage.periods import milliseconds
from tests.jobs.capacity.demand.helpers import march
from tests.jobs.queue.cluster import Cluster
from tests.jobs.usage.helpers import at

QUOTA, PRIORITY = {"cause": WaitCause.QUOTA}, {"cause": WaitCause.PRIORITY}
_SLOTS = {".": GpuState.FREE, "x": GpuState.ALLOCATED, "-": GpuState.UNAVAILABLE, "?": GpuState.UNKNOWN}


def node(name, slots, model="a100", partitions=("gpu",), state="mixed", **fields):
    gpus = tuple(GpuReport(index, model, _SLOTS[sign]) for index, sign in enumerate(slots))
    return NodeReport(name=name, state=NodeState(state), partitions=partitions, gpus=gpus, **fields)


@pytest.fixture
def cluster(script, clock):
    clock("2024-03-10 12:00")
    return Cluster(Provider.objects.get())


def found(cluster):
    snapshot, by_why = take_snapshot(cluster.provider), {}
    for finding in find_free_gpus(snapshot, find_blockers(snapshot)):
        by_why[finding.why] = by_why.get(finding.why, 0) + finding.gpus
    return by_why


def test_no_more_count_than_the_jobs_ask_for_nor_than_are_free(cluster):
    cluster.add_nodes(node("n1", "...."), node("n2", "xx.?"))
    assert found(cluster) == {}
    cluster.submit(wait=QUOTA, gpus=2)
    assert found(cluster) == {"quota": 2}
    cluster.submit(wait=QUOTA, gpus=1, tasks=100)
    assert found(cluster) == {"quota": 5}


def test_held_jobs_and_gpus_that_are_out_of_service_do_not_count(cluster):
    out = [node(state, "----", state=state) for state in ("down", "drained", "maintenance")]
    cluster.add_nodes(node("n1", "x..."), *out)
    for cause in (WaitCause.HELD, WaitCause.DEPENDENCY, WaitCause.ARRAY_LIMIT):
        cluster.submit(wait={"cause": cause}, blocked=True)
    assert found(cluster) == {}
    cluster.submit(wait=QUOTA, gpus=4, tasks=9)
    Node.objects.filter(name="n1").update(faulty=[3])
    assert found(cluster) == {"quota": 2}


def test_gpus_that_a_large_job_gathers_are_scattered_also_for_those_behind_it_and_not_left_to_a_quota(cluster):
    cluster.add_nodes(node("n1", "x..."), node("n2", "xx.."))
    cluster.submit(wait=QUOTA | {"priority": 9}, gpus=1)
    cluster.submit(wait={"max_nodes": 1, "priority": 5}, gpus=4)
    cluster.submit(wait=PRIORITY | {"priority": 1}, gpus=1)
    assert found(cluster) == {"scattered": 5}


def test_a_job_that_fits_and_still_waits_has_no_known_reason(cluster):
    cluster.add_nodes(node("n1", "x..."))
    cluster.submit(wait=PRIORITY, gpus=2)
    assert found(cluster) == {"unknown": 2}


@pytest.mark.parametrize(
    ("host", "wait"),
    [
        (node("n1", "x...", cpus_total=16, cpus_allocated=14), {"cpus": 8}),
        (node("n1", "x...", mem_total_mib=9000, mem_allocated_mib=8000), {"mem_mib": 4000}),
        (node("n1", "x---", cpus_total=16, cpus_allocated=16, unavailable="No CPU is left on the node"), {}),
    ],
)
def test_a_node_can_be_short_of_cpus_or_memory(cluster, host, wait):
    cluster.add_nodes(host)
    cluster.submit(wait=wait, gpus=2)
    assert found(cluster) == {"cpus_or_memory": 2}


@pytest.mark.parametrize(("host", "start"), [(node("n1", "----", state="reserved"), -1), (node("n1", "...."), 1)])
def test_a_reservation_keeps_gpus_free_while_it_lasts_and_ahead_of_it(cluster, host, start):
    cluster.add_nodes(host)
    cluster.reserve(cluster.reservation("course", start, 5, ["n1"]))
    cluster.submit(gpus=3)
    assert found(cluster) == {"reserved": 3}


def test_what_the_jobs_did_not_ask_for_counts_last_and_only_for_those_that_lack_hardware(cluster):
    cluster.add_nodes(node("n1", "xxxx"), node("n2", "xxx.", partitions=("other",)), node("n3", "....", "t4", ("t",)))
    cluster.submit(wait=QUOTA, gpus=4)
    assert found(cluster) == {}
    cluster.submit(gpus=3)
    assert found(cluster) == {"other_partition": 1, "other_model": 2}


def test_slices_count_as_their_share_of_a_card(cluster):
    cluster.add_nodes(node("n1", ".......", "a100_1g.5gb"))
    cluster.submit(wait=QUOTA, gpus=1, tasks=3, gpu_model="a100_1g.5gb")
    assert found(cluster) == {"quota": pytest.approx(3 / 7)}


@pytest.fixture
def look(clock):
    def run(*times):
        for time in times:
            clock(f"2024-03-10 {time}")
            Feed.objects.update(succeeded_at=timezone.now())
            update_outlook(Provider.objects.get())

    return run


def reported(by="model", scope=None):
    return free_report(Keys(scope or march(10, 10)), by)


@pytest.mark.both_databases
def test_a_look_holds_until_the_next_and_time_between_distant_ones_is_not_known(cluster, look):
    cluster.add_nodes(node("n1", "....", partitions=("gpu", "all")))
    cluster.submit(wait=QUOTA, gpus=3)
    look("12:00")
    assert reported().total is None
    look("12:01", "12:02", "14:58", "15:00")
    found = reported("partition")
    assert (found.total.gpu_hours, found.total.hours[Why.QUOTA]) == (0.2, 0.2)
    assert [(line.key, line.gpu_hours) for line in found.lines] == [("all", 0.2), ("gpu", 0.2)]
    assert found.watched_pct == pytest.approx(100 * 4 / (15 * 60))
    assert reported(scope=march(10, 10, model="H100")).total.gpu_hours == 0
    assert reported(scope=march(9, 9)).total is None


def test_a_stale_provider_is_not_watched(cluster, look, clock):
    cluster.add_nodes(node("n1", "...."))
    cluster.submit(wait=QUOTA)
    look("12:00")
    clock("2024-03-10 12:01")
    Feed.objects.update(succeeded_at=timezone.now() - timedelta(hours=1))
    update_outlook(cluster.provider)
    look("12:02")
    assert reported().total is None


@pytest.mark.both_databases
@pytest.mark.parametrize(("zone", "hours"), [("UTC", 4), ("Asia/Kathmandu", 9.75), ("America/New_York", 0)])
def test_a_period_has_the_days_of_the_time_zone_whenever_that_was_set(cluster, settings, zone, hours):
    since, until = (milliseconds(at(text)) for text in ("2024-03-01 00:00", "2024-03-05 04:00"))
    add_findings(cluster.provider.pk, [(since, until, [Finding("a100", "gpu", Why.QUOTA, 1)])])
    settings.TIME_ZONE = zone
    assert reported(scope=march(4, 9)).total.gpu_hours == 24 + hours - (zone == "America/New_York")
    assert reported(scope=Scope(date(2024, 2, 1), date(2024, 3, 9))).total.gpu_hours == 100


def test_old_days_are_pruned(cluster):
    for year in (2010, 2020):
        since = milliseconds(at(f"{year}-03-01"))
        add_findings(cluster.provider.pk, [(since, since + 1000, [])])
    tasks.prune()
    assert [date(1970, 1, 1) + timedelta(row.day) for row in FreeDay.objects.all()] == [date(2020, 3, 1)]
