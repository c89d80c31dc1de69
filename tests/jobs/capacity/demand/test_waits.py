"""Waits by size and by cause."""

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from fleet.providers.errors import Cause, ProviderError
from jobs.capacity.demand.percentiles import RankedWaits
from jobs.capacity.demand.queued import queued_by_day
from jobs.capacity.demand.report import demand_report
from jobs.capacity.scope import Keys
from jobs.usage.causes import CAUSES, MOST_CHANGES, change_cause, stretches_of
from jobs.usage.demand import LONGEST_WAIT, stored_wait
from jobs.usage.models import DemandTotal, UsageRun
from jobs.usage.requests import tally_older_runs
from jobs.usage.runs import Run
from jobs.usage.waits import repack
from tests.jobs.capacity.demand.helpers import march, queued, queued_hours
from tests.jobs.usage.helpers import at, past, running, usage


def report(by="model", **scope):
    return demand_report(Keys(march(**scope)), by)


def minutes(line=None):
    """Queued GPU-minutes by cause."""
    return {cause: round(60 * hours, 6) for cause, hours in (line or report().total).hours.items() if hours}


def started(name="1", start="10:00", **fields):
    return running(name, f"2024-03-10 {start}", queued="2024-03-10 09:00", **fields)


@pytest.mark.both_databases
def test_sizes_have_their_jobs_and_percentiles_with_those_that_still_wait(store, listing):
    for number, (gpus, hour) in enumerate([(1, 9), (1, 8), (1, 2), (3, 7), (4, 6), (16, 5), (17, 4), (0, 1)]):
        store(past(f"old{number}", queued=f"2024-03-10 {hour:02}:00", gpus=gpus))
    listing("12:00", queued(gpus=1), queued("7", gpus=2, tasks=5))
    found = report()
    figures = {
        it.key: (*it[1:3], it.wait_p50_seconds / 3600, it.wait_p95_seconds / 3600) for it in found.by_size.values()
    }
    assert figures == {
        "1": (4, 1, 2, 8),
        "2": (5, 5, 3, 3),
        "3-4": (2, 0, 3, 4),
        "9-16": (1, 0, 5, 5),
        "17+": (1, 0, 6, 6),
    }
    assert found.total.queued_gpu_hours == sum(queued_hours().values()) == 14 + 30 + 25 + 80 + 102
    assert (found.total.jobs, found.total.waiting, found.total.wait_p95_seconds) == (13, 6, 8 * 3600)


def test_the_percentiles_are_those_of_the_usage_report_over_odd_days_of_several_months(store):
    for day in range(1, 29):
        for month in (2, 3, 4):
            date = f"2024-{month:02}-{day:02}"
            store(
                past(date, f"{date} 10:00", f"{date} 11:00", queued=f"{date} 0{month}:{2 * day:02}", gpus=day % 5 + 1)
            )
    scope = march().of(at("2024-02-03").date(), at("2024-04-26").date())
    found, [line] = demand_report(Keys(scope), "site"), usage("provider", "2024-02-03", "2024-04-26").values()
    assert found.total[1:5] == (line.jobs, 0, line.wait_p50_seconds, line.wait_p95_seconds) == found.lines[0][1:5]
    assert sum(it.jobs for it in found.by_size.values()) == line.jobs == 80


@pytest.mark.both_databases
def test_each_cause_has_the_time_until_the_next_was_seen(listing):
    for minute, cause in enumerate(["quota", "quota", "priority", "resources", "nodes", "other", "unknown"], 1):
        listing(f"09:{minute:02}", queued(cause=cause, gpus=2))
    listing("09:08", queued(cause="unknown", gpus=2))
    expected = {"quota": 6, "hardware": 4, "reservation": 2, "other": 2, "unknown": 2}
    assert minutes() == expected
    listing("09:09", started(start="09:08", gpus=2))
    assert minutes() == expected


def test_imported_history_and_the_time_before_the_first_poll_have_no_cause(store, listing):
    store(past("old", queued="2024-03-10 09:30"))
    listing("11:00", queued(cause="quota"))
    listing("11:01", queued(cause="quota"))
    assert minutes() == {"unknown": 150, "quota": 1}


@pytest.mark.parametrize(("after", "hardware"), [(started(start="12:00"), {}), (queued(), {"hardware": 1})])
def test_an_outage_across_which_the_cause_changed_has_none(listing, script, after, hardware):
    listing("09:01", queued(cause="quota"))
    script.failing["jobs"] = ProviderError(Cause.SERVER, "No.")
    listing("10:00")
    script.failing.clear()
    listing("12:00", after)
    listing("12:01", after)
    assert minutes() == {"quota": 1, "unknown": 179} | hardware


def test_a_task_takes_the_causes_of_the_array_that_it_leaves(listing):
    array = {"group": "7", "tasks": 3}
    listing("09:01", queued("7", "quota", **array))
    listing("09:02", queued("7", "priority", **array))
    listing("09:03", queued("7", "priority", group="7", tasks=2), started("8", "09:03", group="7"))
    assert minutes() == {"quota": 6, "hardware": 3}


def test_the_time_on_hold_is_no_demand_and_the_time_after_it_is(listing):
    listing("09:01", queued(cause="held", blocked=True))
    listing("09:59", queued(cause="held", blocked=True))
    listing("10:01", started(start="10:01", eligible_at=at("2024-03-10 10:00")))
    assert minutes() == {"unknown": 1}


def test_what_is_not_known_is_none_and_not_nothing(store, listing):
    store(past(submitted_at=None, gpu_model="t4"))
    listing("10:00", queued("2", gpus=None))
    found = report()
    assert [(it.key, it.queued_gpu_hours, *it[-2:]) for it in found.lines] == [("A100", None, 1, 0), ("T4", None, 0, 1)]
    assert (found.by_size, found.total.wait_p50_seconds) == ({}, None)


def test_a_scope_picks_its_part(store):
    store(past("1", queued="2024-03-10 09:00", partition="a"))
    store(past("2", queued="2024-03-10 08:00", partition="b", gpu_model="h100"))
    hours = {name: report(**{name: value}).total.queued_gpu_hours for name, value in SCOPES.items()}
    assert hours == {"model": 2, "partition": 1, "site": 0, "first": 0}
    assert [(line.key, line.jobs) for line in report("partition").lines] == [("b", 1), ("a", 1)]


SOME_WAITS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9) | st.integers(0, LONGEST_WAIT)), max_size=30)
SCOPES = {"model": "H100", "partition": "A", "site": "elsewhere", "first": 11}


@seed(1)
@given(SOME_WAITS, SOME_WAITS, SOME_WAITS, st.sampled_from([(0,), (5,), range(6)]))
def test_percentiles_are_exact(kept, gone, thrice, sizes):
    packed = [repack(b"", [stored_wait(*wait) for wait in some]) for some in (kept, gone)]
    ranked = RankedWaits(packed, packed[1:], {stored_wait(*wait): 3 for wait in thrice})
    waits = sorted(seconds for size, seconds in kept + 3 * list(set(thrice)) if size in sizes)
    expected = [waits[-(-len(waits) * percent // 100) - 1] if waits else None for percent in (50, 95)]
    assert ranked.figures(sizes) == (len(waits), *expected)


@seed(1)
@given(st.lists(st.tuples(st.sampled_from(CAUSES), st.integers(1, 10**7)), min_size=30, max_size=200))
def test_a_cause_that_flaps_keeps_every_total_in_a_bounded_row(changes):
    run, now, expected = Run(1, 1, 1, "1", "batch", eligible=1), 1, dict.fromkeys(CAUSES, 0)
    for cause, length in changes:
        change_cause(run, cause, now)
        now += length
        expected[cause] += length
    stretches = list(stretches_of(run, now))
    assert {it: sum(b - a for a, b, cause in stretches if cause == it) for it in CAUSES} == expected
    assert len(stretches) <= MOST_CHANGES + 1


@pytest.mark.both_databases
def test_runs_from_before_an_upgrade_are_filled_from_their_jobs_and_until_then_nothing_is_told(listing, monkeypatch):
    cancelled = past("3", None, "2024-03-10 09:30", "stopped", "2024-03-10 09:00", gpus=8, listed=True)
    jobs = queued(cause="quota", gpus=2), started("2", gpus=4, time_limit=90), cancelled
    listing("11:00", *jobs)
    added = ("asked", "asked_model", "asked_partition", "nodes", "time_limit", "cause", "cause_since", "tallied")
    UsageRun.objects.update(**dict.fromkeys(added))
    DemandTotal.objects.all().delete()
    with monkeypatch.context() as patch:
        patch.setattr("jobs.capacity.demand.queued.TALLY_SECONDS", -1)
        assert (queued_by_day(march()), usage()["alice"].gpu_hours) == (None, 4)
    assert tally_older_runs()
    assert minutes() == {"unknown": 60 * (4 + 4 + 4)}
    assert UsageRun.objects.get(native_id="2").time_limit == 90
    listing("11:01", *jobs)
    listing("11:02", *jobs)
    assert minutes() == {"unknown": 60 * 12 + 2, "quota": 2}
