"""GPUs asked for, times the time eligible and not started."""

import pytest
from django.core.management import call_command

from dashboard import tasks
from fleet.deletion import delete_provider
from fleet.models import Provider
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import Holding
from jobs.capacity.demand.queued import queued_by_day
from jobs.models import Job
from jobs.usage.figures import HOUR
from jobs.usage.models import DemandTotal, UsageRun
from tests.jobs.capacity.demand.helpers import march, queued, queued_hours
from tests.jobs.queue.cluster import Cluster, node
from tests.jobs.usage.helpers import at, past, running


@pytest.mark.both_databases
def test_a_wait_falls_on_its_days_from_when_the_job_was_eligible(store):
    store(past(queued="2024-03-08 10:00", eligible_at=at("2024-03-09 22:00"), gpus=4))
    assert queued_hours() == {9: 8, 10: 40}
    assert queued_hours(scope=march(10, 10)) == {10: 40}


@pytest.mark.both_databases
def test_a_live_wait_counts_up_to_the_last_good_poll_and_once_when_it_is_over(listing, script):
    listing("12:00", queued(gpus=2), queued("2", since="2024-03-09 23:00", gpus=2))
    assert queued_hours() == {9: 2, 10: 30}
    script.failing["jobs"] = ProviderError(Cause.SERVER, "No.")
    listing("2024-03-12 12:00")
    assert queued_hours() == {9: 2, 10: 30}
    script.failing.clear()
    started = running(start="2024-03-11 01:00", queued="2024-03-10 09:00", gpus=2)
    listing(
        "2024-03-12 12:00",
        started,
        past("2", None, "2024-03-10 13:00", "stopped", "2024-03-09 23:00", gpus=None, listed=True),
    )
    assert queued_hours() == {9: 2, 10: 56, 11: 2}


def test_held_and_dependent_jobs_and_those_without_gpus_are_no_demand(listing):
    jobs = queued("1", "held", blocked=True), queued("2", "dependency", blocked=True), queued("3", gpus=0)
    listing("09:00", *jobs)
    listing("12:00", *jobs)
    assert queued_by_day(march()) == []


def test_an_array_counts_by_its_waiting_tasks_and_each_task_once(listing):
    listing("10:00", queued("7", group="7", tasks=10, gpus=2))
    assert queued_hours() == {10: 20}
    task = running("8", "2024-03-10 10:30", queued="2024-03-10 09:00", group="7", gpus=2)
    listing("11:00", queued("7", group="7", tasks=9, gpus=2), task)
    assert queued_hours() == {10: 9 * 2 * 2 + 3}


def test_a_slice_is_its_share_of_a_card_and_an_unknown_size_is_kept_apart(listing):
    listing("16:00", queued(gpu_model="a100_1g.5gb"), queued("2", gpus=None, gpu_model="t4"))
    assert {row.model: (round(row.time / HOUR, 6), row.unsized / HOUR) for row in queued_by_day(march())} == {
        "a100_1g.5gb": (1, 0),
        "t4": (0, 7),
    }


def test_a_request_for_any_model_has_a_model_only_if_its_partitions_have_one(listing, clock):
    clock("2024-03-10 09:00")
    Cluster(Provider.objects.get()).add_nodes(node("a", "a100", ("a",)), node("h", "h100", ("h",)))
    listing("10:00", queued("1", partition="h", gpu_model=""), queued("2", partition="a,h", gpu_model="", gpus=2))
    assert (queued_hours("model"), queued_hours("partition")) == ({"h100": 1, "": 2}, {"h": 1, "a,h": 2})
    held = {"partition": "a", "gpus": 2, "holdings": (Holding("a", 2),), "time_limit": 90}
    listing("10:00", queued("1", partition="h", gpu_model=""), running("2", queued="2024-03-10 09:00", **held))
    assert (queued_hours("model"), queued_hours("partition")) == ({"h100": 1, "a100": 2}, {"h": 1, "a": 2})
    asked = UsageRun.objects.values_list("asked", "asked_model", "asked_partition", "nodes", "time_limit")
    assert asked.get(native_id="2") == (2, "", "a,h", 1, 90)


@pytest.mark.both_databases
def test_the_sums_follow_a_correction_a_new_time_zone_and_a_deletion(store, settings):
    store(past(queued="2024-03-09 22:00"))
    store(past(start="2024-03-10 11:00", queued="2024-03-09 22:00", accounted=True))
    assert queued_hours() == {9: 2, 10: 11}
    tasks.prune()
    call_command("recount_usage")
    assert (Job.objects.count(), queued_hours()) == (0, {9: 2, 10: 11})
    settings.TIME_ZONE = "Europe/Berlin"
    assert queued_hours() == {9: 1, 10: 12}
    delete_provider(Provider.objects.get())
    assert (queued_hours(), DemandTotal.objects.count()) == ({}, 0)
