"""A hub's server and the job that it runs as count once, whatever either provider missed."""

from itertools import permutations

import pytest

from fleet.providers.reports import JobKind
from jobs.models import Job
from tests.jobs.usage.helpers import hours, past, running, usage


@pytest.mark.both_databases
def test_a_server_and_the_job_that_it_runs_as_count_once(script, add_script, poll, clock):
    clock("2024-03-10 12:00")
    hub = add_script("hub")
    hub.jobs = [running("alice/lab", kind=JobKind.SERVER, runs_as=("pod",))]
    script.jobs = [running("pod")]
    poll()
    assert hours("provider") == {"cloud": 2}
    hub.jobs = [past("alice/lab", kind=JobKind.SERVER, listed=True)]
    script.jobs = [past("pod", listed=True)]
    poll()
    assert (hours("provider"), usage()["alice"].jobs) == ({"cloud": 2}, 1)


@pytest.mark.both_databases
def test_a_server_counts_once_when_its_job_is_only_reported_after_both_ended(script, add_script, poll, store, clock):
    clock("2024-03-10 12:00")
    hub = add_script("hub")
    hub.jobs = [running("alice/lab", kind=JobKind.SERVER, runs_as=("7",))]
    poll()
    hub.jobs = [past("alice/lab", kind=JobKind.SERVER, listed=True)]
    poll()
    clock("2024-03-10 15:00")
    store(past("7", "2024-03-09 10:00", "2024-03-09 11:00", owner="bob"))  # an earlier holder of that id
    store(past("7", "2024-03-10 13:00", "2024-03-10 14:00", owner="carol"))  # and a later one
    assert hours("provider") == {"hub": 2, "cloud": 2}
    store(past("7"))
    assert (hours("provider"), usage()["alice"].jobs) == ({"cloud": 4}, 1)
    assert list(Job.objects.exclude(front=None).values_list("owner", "front__native_id")) == [("alice", "alice/lab")]


@pytest.fixture
def hub(add_script, store):
    """Stores a report of alice's server in the run that began at that hour, and lasted half of it."""
    add_script("hub")

    def saw(hour, runs_as, ended=False):
        start, end = f"2024-03-10 {hour}:00", f"2024-03-10 {hour}:30"
        times = (start, end, "stopped") if ended else (start, None, "running")
        report = past("alice/lab", *times, kind=JobKind.SERVER, runs_as=(runs_as,), listed=True)
        store(report, seen=end if ended else start, provider="hub")

    return saw


def its_job(hour, name=None, **fields):
    return past(name or str(hour), f"2024-03-10 {hour}:00", f"2024-03-10 {hour}:30", **fields)


@pytest.mark.parametrize("order", list(permutations([10, 11, 12])))
def test_each_run_of_a_server_that_was_restarted_during_an_outage_counts_once(hub, store, order):
    for hour in (10, 11, 12):
        hub(hour, str(hour))
        hub(hour, "jupyterhub:alice/lab", ended=True)  # a hub forgets the batch job as it stops the server
    assert (Job.objects.count(), hours("provider")) == (1, {"hub": 1.5})
    for hour in order:
        store(its_job(hour))
        assert hours() == {"alice": 1.5}
    assert (hours("provider"), usage()["alice"].jobs) == ({"cloud": 1.5}, 3)


def test_a_pod_s_name_covers_only_the_run_that_it_served(hub, store):
    for hour in (10, 11):
        hub(hour, "hub/jupyter-alice")
        hub(hour, "hub/jupyter-alice", ended=True)
    store(its_job(10, "uid-1", aliases=("hub/jupyter-alice",), gpus=4))
    assert hours("provider") == {"cloud": 2, "hub": 0.5}


@pytest.mark.parametrize("job", [its_job(10, "7"), its_job(10, "uid-1", aliases=("7",))], ids=["id", "alias"])
@pytest.mark.both_databases
def test_a_server_that_is_first_seen_after_its_job_ended_counts_once(hub, store, job):
    store(job, its_job(11, "8", owner="bob"))
    hub(10, "7")
    hub(10, "7", ended=True)
    assert (hours("provider"), hours()) == ({"cloud": 1}, {"alice": 0.5, "bob": 0.5})


@pytest.mark.parametrize("second", ["7", "8"], ids=["the same name", "another"])
def test_a_job_last_seen_before_a_restart_does_not_cover_the_next_run(hub, store, second):
    hub(10, "7")
    store(running("7"), seen="2024-03-10 10:00")
    hub(10, "7", ended=True)
    hub(11, second)
    hub(11, second, ended=True)
    store(its_job(10, "7", listed=True))  # its provider is back, and has no record of the second
    assert hours("provider") == {"cloud": 0.5, "hub": 0.5}
