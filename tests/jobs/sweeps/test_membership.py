"""Which jobs are one sweep, however they arrive."""

import random
from collections import defaultdict
from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.utils import timezone

from dashboard.tasks import prune
from fleet.models import Provider
from fleet.providers.reports import JobKind
from jobs.models import Job, Sweep, SweepBacklog
from jobs.sweeps.finding import distinct_sweeps, settled
from jobs.sync.sweeps import counting
from jobs.sync.sweeps.upkeep import place_backlog
from tests.support.sweeps import at, run, store, task, waiting

pytestmark = pytest.mark.both_databases


def members():
    found = defaultdict(set)
    for sweep, name, submitted in Job.objects.exclude(sweep=None).values_list("sweep", "native_id", "submitted_at"):
        found[sweep].add((name, submitted))
    assert {it.pk: it.job_count for it in Sweep.objects.all()} == {pk: len(jobs) for pk, jobs in found.items()}
    return set(map(frozenset, found.values()))


def together(*groups):
    return {frozenset((it.native_id, it.submitted_at) for it in group) for group in groups}


def chain(first, count, begin=0, step=60, **fields):
    return [run(first + n, submitted=begin + n * step, **fields) for n in range(count)]


@pytest.fixture
def mixed():
    """Reports, and the sweeps that they make."""
    long, later, bobs = chain(100, 35), chain(200, 10, begin=34 * 60 + 61), chain(300, 10, owner="bob")
    old = [task(n, listed=False) for n in range(3)] + [task(3, submitted=900, restarts=1, listed=False)]
    reused = [task(n, submitted=5000, listed=False) for n in (0, 1)]
    reused.append(task(8, submitted=6000, restarts=2, listed=False))
    carols = [task(20, owner="carol", listed=False)]
    apart = [
        *chain(400, 9, owner="dave"),
        *chain(500, 12, owner="erin", step=61),
        *chain(600, 10, owner=""),
        *chain(700, 10, owner="frank", kind=JobKind.SERVER),
        *chain(800, 5, project="nlp"),
        *chain(900, 5, name="other"),
    ]
    sweeps = (long, later, bobs, old, reused, carols)
    return [*apart, *(it for group in sweeps for it in group)], together(*sweeps)


@pytest.mark.parametrize("seed", range(6))
def test_sweeps_do_not_depend_on_the_order_or_the_batches(seed, cloud, mixed):
    (reports, wanted), chance = mixed, random.Random(seed)
    chance.shuffle(reports)
    while reports:
        size = chance.randint(1, (2, 10, 300)[seed % 3])
        store(cloud, reports[:size])
        reports = reports[size:]
    assert members() == wanted


def test_jobs_from_before_there_were_sweeps_get_the_same(cloud, mixed, monkeypatch, django_assert_num_queries):
    reports, wanted = mixed
    store(cloud, reports[:-30])
    Sweep.objects.all().delete()
    Job.objects.update(likeness=None)
    SweepBacklog.objects.create(provider=cloud, last_job=Job.objects.latest("pk").pk)
    store(cloud, reports[-30:])  # a poll comes before the worker
    place_backlog(stop_at=0)
    assert SweepBacklog.objects.exists()
    monkeypatch.setattr("fleet.batches.LARGEST", 7)
    place_backlog()
    assert members() == wanted
    with django_assert_num_queries(1):
        place_backlog()


def test_a_job_that_is_renamed_or_handed_over_leaves_its_burst(cloud):
    jobs = chain(100, 25, state="running")
    store(cloud, jobs)
    first = Sweep.objects.get()
    jobs[13].name = "other"
    store(cloud, [jobs[13]])
    assert members() == together(jobs[:13], jobs[14:]) and first.jobs.count() == 13
    jobs[4].owner = "bob"
    store(cloud, [jobs[4]])
    assert members() == together(jobs[14:])
    jobs[4].owner, jobs[13].name = "alice", "lr-1e-3"
    store(cloud, [jobs[4], jobs[13]])
    assert members() == together(jobs)


@pytest.mark.parametrize(
    ("name", "shown"),
    [("resnet50-lr0.{n}-seed{n}", "resnet50-lr*-seed*"), ("wrap", "wrap"), ("v2-1{n}", "v2-*"), ("{n}e-4", "*")],
)
def test_a_bursts_name_keeps_the_numbers_that_all_share(name, shown, cloud):
    store(cloud, [run(n, name=name.format(n=n)) for n in range(1, 13)])
    assert Sweep.objects.get().name == shown


def test_an_array_is_counted_as_its_waiting_tasks_start_and_their_record_becomes_the_last(cloud):
    store(cloud, [waiting("0-3", 4)])
    sweep = Sweep.objects.get()
    assert (sweep.counts, sweep.state, sweep.label, sweep.name) == ({"queued": 4}, "queued", "7", "search")
    store(cloud, [task(0, "failed"), task(1, "running"), task(2, "running"), waiting("3", 1)])
    sweep.refresh_from_db()
    assert (sweep.counts, sweep.state, sweep.gpus) == ({"queued": 1, "running": 2, "failed": 1}, "running", 2)
    store(cloud, [task(1), task(2), run(7, group="7", label="7_3", name="search", took=900)])
    sweep.refresh_from_db()
    assert (sweep.counts, sweep.state, sweep.ended_at) == ({"succeeded": 3, "failed": 1}, "failed", at(910))
    store(cloud, [task(0, "queued", submitted=2000, restarts=1)])
    sweep.refresh_from_db()
    assert (sweep.counts, sweep.ended_at, Sweep.objects.count()) == ({"queued": 1, "succeeded": 3}, None, 1)


def test_tasks_that_ran_unseen_are_not_counted_as_cancelled_too(cloud):
    store(cloud, [waiting("0-9", 10)])
    store(cloud, [task(0), task(1), waiting("…", None, "stopped")])
    assert Sweep.objects.get().counts == {"succeeded": 2, "stopped": 8}


def test_waiting_tasks_of_an_unknown_number_are_not_passed_off_as_one(cloud, api):
    store(cloud, [task(0), waiting("…", None)])
    assert api.items("sweeps")[0]["tasks"] is None


def test_a_large_sweep_is_counted_when_its_poll_ends(cloud, script, poll, monkeypatch):
    monkeypatch.setattr(counting, "LARGE", 2)
    for state in ("running", "failed"):
        script.jobs = [task(n, state) for n in range(4)]
        poll("jobs")
        assert list(Sweep.objects.values_list("counts", "outdated")) == [({state: 4}, False)]


def test_a_sweep_has_ended_for_sure_once_a_poll_finds_nothing_new_and_no_job_can_join(cloud, script, poll):
    just_now = (timezone.now() - at(0)).total_seconds() - 5
    script.jobs = [task(0), task(0, "running", array=8), *chain(100, 10)]
    script.jobs += chain(200, 10, begin=just_now, step=0, start=just_now, took=1)
    poll("jobs")
    assert not settled(Sweep.objects.all()).exists()
    poll("jobs")
    assert sorted(settled(Sweep.objects.all()).values_list("name", flat=True)) == ["lr-*", "search"]


def test_two_providers_of_one_cluster_show_a_sweep_once(cloud, add_script):
    add_script("twin")
    Provider.objects.update(cluster=cloud.cluster)
    burst = chain(100, 15)
    store(cloud, [task(0), *burst])
    store(Provider.objects.get(name="twin"), [task(0), task(1, submitted=9000), *burst[3:]])
    found = distinct_sweeps(Sweep.objects.all()).values_list("provider__name", "kind")
    assert sorted(found) == [("cloud", "array"), ("cloud", "burst"), ("twin", "array")]


def test_a_sweep_is_pruned_with_its_jobs(cloud, settings):
    store(cloud, [task(n, array=array, listed=False) for array in (7, 8) for n in range(3)])
    long_ago = timezone.now() - timedelta(days=settings.RETENTION_DAYS + 1)
    Sweep.objects.update(submitted_at=long_ago)
    Job.objects.exclude(label="8_2").update(ended_at=long_ago)
    prune()
    assert list(Sweep.objects.values_list("label", "counts")) == [("8", {"succeeded": 1})]


def projects_of_tasks():
    return sorted(Job.objects.values_list("project", "sweep__project", "sweep__job_count"))


def test_a_task_that_moves_to_another_project_leaves_its_sweep(cloud):
    store(cloud, [task(0, "running"), task(1, "queued"), task(2, "queued")])
    store(cloud, [task(1, "queued", project="audio"), task(2, "queued", project="")])
    assert projects_of_tasks() == [("", "", 1), ("audio", "audio", 1), ("vision", "vision", 1)]
    store(cloud, [task(1, "queued"), task(2, "queued")])
    assert projects_of_tasks() == [("vision", "vision", 3)] * 3 and Sweep.objects.count() == 1


def test_a_stored_array_in_two_projects_is_split_by_the_upgrade(cloud):
    store(cloud, [task(index) for index in range(3)])
    Job.objects.filter(label="7_2").update(project="zoology")
    import_module("jobs.migrations.0013_one_project_a_sweep").take_out_moved_tasks(apps, None)
    assert not Job.objects.filter(project="zoology", sweep__isnull=False)
    place_backlog()
    assert projects_of_tasks() == [("vision", "vision", 2), ("vision", "vision", 2), ("zoology", "zoology", 1)]
