"""What can happen between two transactions of one poll, or of other long work."""

from datetime import date, timedelta

import pytest
from django.utils import timezone

from dashboard.cli import providers as commands
from dashboard.tasks import prune
from fleet import batches, clusters, config, deletion
from fleet.models import ChangeCounter, Feed, Node, NodeInterval, Provider
from fleet.polling import engine
from fleet.polling.stores import store_nodes
from fleet.providers.reports import GpuReport, GpuState, Holding, JobHistory, JobReading, NodeReport, NodeState
from jobs.models import GpuUse, Job
from jobs.usage import ledger, statements
from jobs.usage.models import Backlog, ItemBatch, Statement, Total, UsageRun
from tests.jobs.usage.helpers import at, billed_and_uncertain, hours, past, running
from tests.support.fake_slurm import job, node
from tests.support.readings import card
from tests.support.scripted import batch


class Death(BaseException):
    """As a killed worker, it gets no chance to record a failure."""


def die():
    raise Death


def feed(name="jobs"):
    return Feed.objects.get(name=name)


def states():
    return list(Job.objects.order_by("native_id").values_list("state", flat=True))


@pytest.fixture
def after(monkeypatch):
    """Batches hold one item. `after(n, event)` makes the event happen once n more have been stored."""
    events = []
    monkeypatch.setattr(batches, "LARGEST", 1)
    monkeypatch.setattr(batches, "LIGHT_CHUNKS", 1)
    monkeypatch.setattr(batches, "FIRST", 1)
    monkeypatch.setattr(engine, "SHOW_PROGRESS_FROM", 2)
    monkeypatch.setattr(batches, "give_way", lambda **given: events and events.pop(0)())
    return lambda count, event: events.extend([*[lambda: None] * count, event])


@pytest.fixture
def clock(monkeypatch):
    return lambda time: monkeypatch.setattr(timezone, "now", lambda: at(f"2024-03-10 {time}"))


@pytest.mark.both_databases
@pytest.mark.parametrize("change", ["paused", "edited", "deleted", "taken over"])
def test_a_poll_stops_when_it_loses_its_lease(slurm, add_provider, after, change):
    provider, slurm.jobs = add_provider(slurm.settings()), [job(1), job(2), job(3)]
    events = {
        "paused": lambda: config.set_paused(provider, True),
        "edited": lambda: add_provider(slurm.settings(user="other")),
        "deleted": lambda: deletion.delete_provider(provider),
        "taken over": lambda: Feed.objects.update(lease="another"),
    }
    after(1, events[change])
    assert not engine.poll(feed().pk)
    assert Job.objects.count() == (change != "deleted")
    assert not Feed.objects.exclude(succeeded_at=None, failures=0).exists()


def test_a_stop_between_two_batches_is_not_undone(provider, slurm, poll, api, work, after):
    slurm.jobs = [job(1), job(2)]
    poll("jobs")
    slurm.jobs = [job(1, limit=999), job(2, limit=999)]
    after(1, lambda: work(api.ask(2, "stop")))
    poll("jobs")
    assert (states(), Job.objects.get(native_id="1").time_limit) == (["running", "stopped"], 999)


def test_each_batch_renews_the_lease_and_outdates_the_pages(script, poll, after, clock):
    script.jobs, seen = [running(name) for name in "123"], []

    def look(time):
        seen.append((feed().leased_until - timezone.now(), ChangeCounter.current()["jobs"]))
        clock(time)

    clock("11:00")
    after(1, lambda: look("11:01"))
    after(0, lambda: look("11:02"))
    after(0, lambda: look("11:03"))
    poll("jobs")
    leases, versions = map(set, zip(*seen, strict=True))
    assert (leases, len(versions), feed().duration) == ({timedelta(seconds=engine.LEASE_SECONDS)}, 3, 180)


def test_a_poll_that_dies_bills_no_job_past_its_end(script, poll, after, clock):
    script.jobs = [running(name, owner=name) for name in "abc"]
    clock("11:00")
    poll("jobs")
    script.jobs = [past("a", end="2024-03-10 11:30", owner="a", listed=True), running("b", owner="b")]
    clock("12:00")
    after(1, die)
    with pytest.raises(Death):
        poll("jobs")
    assert billed_and_uncertain("owner") == {"a": (1.5, 0), "b": (1, 1), "c": (1, 1)}
    poll("jobs")
    assert billed_and_uncertain("owner") == {"a": (1.5, 0), "b": (2, 0), "c": (1, 1)}
    assert states() == ["succeeded", "running", "lost"]


def test_the_time_after_a_first_poll_that_died_is_a_gap(script, poll, after, clock):
    script.jobs = [running(name, None, queued="2024-03-10 10:00", owner=name) for name in "ab"]
    clock("11:00")
    after(1, die)
    with pytest.raises(Death):
        poll("jobs")
    clock("13:00")
    assert billed_and_uncertain("owner") == {"a": (0, 2)}
    poll("jobs")
    assert billed_and_uncertain("owner")["a"] == (0, 2)


def test_nodes_are_stored_in_batches_and_a_death_leaves_a_gap(slurm, add_provider, poll, after, clock):
    add_provider(slurm.settings())
    slurm.nodes = [node(f"gpu0{number}", "IDLE") for number in (1, 2, 3)]
    clock("11:00")
    after(2, die)
    with pytest.raises(Death):
        poll("nodes")
    assert Node.objects.count() == 2
    clock("13:00")
    poll("nodes")
    gaps = NodeInterval.objects.filter(observed=False).values_list("started_at__hour", "ended_at__hour")
    assert (list(gaps), NodeInterval.objects.filter(ended_at=None, observed=True).count()) == ([(11, 13)] * 2, 3)


def test_progress_shows_on_the_page_and_in_the_api_while_it_lasts(script, poll, after, api, browse):
    script.jobs, viewer, seen = [batch(name) for name in "abc"], browse("viewer"), []

    def look():
        seen.append((api.items("providers")[0]["feeds"][0]["progress"], viewer.get("/providers/").text))

    after(2, look)
    poll("jobs")
    look()
    assert [progress for progress, _ in seen] == [{"stored": 2, "total": 3, "more": False}, None]
    assert ["2 of 3 records stored" in page for _, page in seen] == [True, False]


def test_the_progress_of_a_dead_poll_ends_with_its_lease(script, poll, after):
    script.jobs = [batch(name) for name in "abc"]
    after(2, die)
    with pytest.raises(Death):
        poll("jobs")
    assert feed().status == "importing"
    Feed.objects.update(leased_until=timezone.now())
    assert feed().status == "waiting"


def test_an_import_counts_on_over_its_polls_and_the_command_shows_it(script, after, monkeypatch, capsys):
    provider = Provider.objects.get()
    provider.feeds.exclude(name="jobs").delete()
    parts = [JobHistory(jobs=[past(name) for name in names], more=names != "ef") for names in ("ab", "cd", "ef")]
    monkeypatch.setattr(provider.adapter_class, "fetch", lambda adapter, name: parts.pop(0))
    monkeypatch.setattr("django.db.transaction.on_commit", lambda then: then())
    monkeypatch.setattr("django.db.connection.close", lambda: None)
    assert all(commands._poll_provider(provider) for _ in range(3))
    said = capsys.readouterr()
    assert "cloud/jobs: 4 of 4 records stored, with more to read. The next poll goes on." in said.out
    assert "cloud/jobs: 5 of 6 records stored\n" in said.err and feed().progress is None


def test_an_interrupted_archiving_is_finished_by_a_worker(script, poll, after):
    script.jobs = [batch(name) for name in "abc"]
    poll("jobs")
    after(1, die)
    with pytest.raises(Death):
        config.set_archived(Provider.objects.get(), True)
    assert sorted(states()) == ["lost", "running", "running"]
    deletion.finish_deletions()
    assert states() == ["lost"] * 3


def test_an_archiving_stops_when_the_provider_is_restored(script, poll, after):
    script.jobs = [batch(name) for name in "abc"]
    poll("jobs")
    after(1, lambda: config.set_archived(Provider.objects.get(), False))
    config.set_archived(Provider.objects.get(), True)
    assert sorted(states()) == ["lost", "running", "running"]


@pytest.mark.parametrize("stored", [1, 4, 13])
def test_a_recount_that_dies_or_meets_a_poll_counts_each_run_once(script, poll, after, stored):
    script.jobs = [past(name, listed=True) for name in "ab"]
    poll("jobs")
    Total.objects.filter(cut="owner", monthly=1).delete()
    after(stored - 1, die)
    with pytest.raises(Death):
        ledger.recount()
    script.jobs = [past(name, end="2024-03-10 13:00", listed=True) for name in "abc"]
    poll("jobs")
    assert (hours(), hours("project"), Backlog.objects.count()) == ({"alice": 9}, {"": 9}, 0)


@pytest.mark.parametrize("stored", range(2, 12, 3))
def test_usage_stays_whole_while_a_twin_is_deleted(add_script, poll, after, stored):
    for name, jobs in (("gone", "abc"), ("heir", "cd")):
        add_script(name).jobs = [past(it, listed=True) for it in jobs]
    poll("jobs")
    clusters.join(*Provider.objects.all())
    after(stored, die)
    with pytest.raises(Death):
        deletion.delete_provider(Provider.objects.get(name="gone"))
    assert hours() == {"alice": 8}
    deletion.finish_deletions()
    assert hours("provider") == {"heir": 8}


def test_retention_spares_a_node_that_comes_back_meanwhile(slurm, add_provider, poll, after):
    add_provider(slurm.settings())
    slurm.nodes = [node(f"gpu0{number}", "IDLE") for number in (1, 2)]
    poll("nodes")
    Node.objects.update(retired_at=at("2000-01-01"))
    after(1, lambda: poll("nodes"))
    batches.delete_in_steps(Node.objects.filter(retired_at__lt=at("2001-01-01")))
    assert Node.objects.filter(retired_at=None).count() == 2


def test_a_platforms_readings_are_stored_in_batches_and_count_once(script, poll, after):
    script.jobs, now = [batch(name) for name in "ab"], timezone.now()
    times = [now - timedelta(seconds=120), now - timedelta(seconds=60)]
    script.readings = [JobReading(native_id=name, at=time, gpus=(card(0),)) for name in "ab" for time in times]
    poll("jobs")
    after(1, die)
    with pytest.raises(Death):
        poll("metrics")
    assert GpuUse.objects.count() == 1
    poll("metrics")
    assert [use.summaries[0].samples for use in GpuUse.objects.all()] == [2, 2]


@pytest.mark.both_databases
def test_a_closing_that_dies_closes_nothing_and_is_cleared_away(script, poll, after, person, monkeypatch):
    march, admin = date(2024, 3, 1), person("admin").as_actor()
    script.jobs = [past(name, project=name, listed=True) for name in "ab"]
    poll("jobs")
    after(1, die)
    with pytest.raises(Death):
        statements.close(march, admin)
    assert (Statement.objects.count(), ItemBatch.objects.count()) == (0, 1)
    assert statements.close(march, admin).number == 1
    assert [item.job for item in statements.items_of(march)] == ["a", "b"]
    later = timezone.now() + timedelta(days=2)
    monkeypatch.setattr(timezone, "now", lambda: later)
    prune()
    assert (Statement._base_manager.count(), ItemBatch.objects.count()) == (1, 2)


def on(name, *nodes):
    """Its provider names no model."""
    return past(name, listed=True, gpu_model="", gpus=len(nodes), holdings=tuple(Holding(it, 1) for it in nodes))


def add_node(name, model):
    report = NodeReport(name=name, state=NodeState.IDLE, gpus=(GpuReport(0, model, GpuState.FREE),))
    store_nodes(Provider.objects.get(), [report], timezone.now())


def test_a_run_is_not_named_after_the_first_of_its_nodes_to_be_stored(script, poll):
    script.jobs = [on("a", "gpu01", "gpu02")]
    poll("jobs")
    add_node("gpu01", "a100")
    add_node("gpu02", "h100")
    assert hours("model") == {"": 4}


@pytest.mark.both_databases
def test_nodes_that_come_after_a_long_history_name_it_in_batches(script, poll, after, monkeypatch):
    script.jobs = [on("a", "gpu02"), on("b", "gpu02"), on("c", "gpu01"), on("d", "gpu01"), on("e", "gone")]
    poll("jobs")
    monkeypatch.setattr(ledger, "CHUNK", 1)
    add_node("gpu01", "a100")
    assert not UsageRun.objects.exclude(model="").exists()
    after(3, lambda: add_node("gpu02", "h100"))
    assert (hours("model"), Backlog.objects.count()) == ({"A100": 4, "H100": 4, "": 2}, 0)
