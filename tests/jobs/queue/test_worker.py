import subprocess
import sys
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleet import config
from fleet.deletion import delete_provider
from fleet.models import ChangeCounter, Feed, Partition, Provider
from fleet.polling.stores import store_quotas
from fleet.providers.reports import WaitCause
from jobs.queue import learning, predictions, worker
from jobs.queue.forecast import model
from jobs.queue.models import OutlookSchedule, StoredForecast, StoredModel, StoredOutlook
from jobs.queue.outlook import Forecast, outlook_of, outlooks, request_forecast
from jobs.queue.snapshot import Pool
from jobs.queue.worker import update_outlook, update_outlooks
from tests.jobs.queue.cluster import DAY, HOUR, MINUTE, Cluster, forecast_of, node
from tests.support.scripted import quota
from tests.support.tools import ROOT

POOL = Pool("gpu", "a100")


@pytest.fixture
def cluster(script):
    """Two nodes, which are full."""
    cluster = Cluster(Provider.objects.get())
    cluster.add_nodes(node("n1"), node("n2"))
    cluster.run("n1", "n2")
    return cluster


@pytest.fixture
def seasoned(cluster):
    cluster.add_past()
    update_outlook(cluster.provider)
    return cluster


@pytest.fixture
def looks(monkeypatch):
    """The names of the providers whose queues were read."""
    names, take = [], worker.take_snapshot
    monkeypatch.setattr(worker, "take_snapshot", lambda provider: names.append(provider.name) or take(provider))
    return names


def version():
    return ChangeCounter.current().get("queue")


def test_a_new_site_gets_the_schedulers_estimate_if_that_can_be_believed(cluster):
    soon = cluster.now + HOUR
    planned = cluster.submit(estimated_start=soon)
    without = [
        cluster.submit(),
        cluster.submit(estimated_start=cluster.now - MINUTE),
        cluster.submit(estimated_start=cluster.now + 350 * DAY),
        cluster.submit(estimated_start=soon, wait={"cause": WaitCause.HELD, "held_by": "owner"}),
        cluster.submit(estimated_start=soon, wait={"cause": WaitCause.DEPENDENCY}),
    ]
    update_outlook(cluster.provider)
    assert forecast_of(planned) == Forecast(soon, None, "scheduler")
    assert [forecast_of(job) for job in without] == [None] * 5
    assert request_forecast(cluster.provider.pk, POOL, 1, 60) is None
    assert not StoredForecast.objects.exists()


@pytest.mark.both_databases
def test_the_worker_learns_from_history_and_then_gives_a_range(cluster):
    cluster.add_past()
    job, held = cluster.submit(), cluster.submit(wait={"cause": WaitCause.HELD, "held_by": "owner"})
    update_outlooks()
    assert forecast_of(job) is None
    cluster.end_rest()
    update_outlooks()
    forecast = forecast_of(job)
    assert forecast.source == "history"
    assert cluster.now <= forecast.start_p50 <= forecast.start_p90 < cluster.now + 2 * DAY
    assert forecast.start_p50.second == forecast.start_p90.second == 0
    assert forecast_of(held) is None
    stored = StoredForecast.objects.get()
    assert (stored.attempt.job, stored.start_p50, stored.start_p90) == (job, forecast.start_p50, forecast.start_p90)


def test_nothing_is_forecast_to_start_before_the_reservation_in_its_way_ends(seasoned):
    seasoned.reserve(seasoned.reservation("repair", 1, 30, ["n1", "n2"]))
    job = seasoned.submit(time_limit=720)
    cpus = seasoned.submit(gpus=0, estimated_start=seasoned.now + HOUR)
    update_outlook(seasoned.provider)
    assert forecast_of(job).source == "history"
    assert forecast_of(job).start_p50 >= seasoned.now + 30 * HOUR
    assert request_forecast(seasoned.provider.pk, POOL, 4, 720).start_p50 >= seasoned.now + 30 * HOUR - MINUTE
    assert forecast_of(cpus).source == "scheduler"


def test_free_gpus_that_maintenance_keeps_from_a_job_do_not_bring_its_forecast_forward(seasoned):
    seasoned.add_nodes(node("n1"), node("n2"), node("n3", state="idle"))
    running = seasoned.provider.jobs.get(state="running")
    times = {"submitted_at": running.submitted_at, "started_at": running.started_at}
    seasoned.run("n1", "n2", native_id=running.native_id, deadline=seasoned.now + 40 * HOUR, time_limit=2410, **times)
    seasoned.reserve(seasoned.reservation("repair", 6, 10, ["n3"]))
    job = seasoned.submit(time_limit=720, wait={"cause": WaitCause.NODES})
    update_outlook(seasoned.provider)
    assert outlook_of(job).blocker.name == "repair"
    assert 10 * HOUR <= forecast_of(job).start_p50 - seasoned.now <= forecast_of(job).start_p90 - seasoned.now < DAY


def test_jobs_behind_a_quota_are_forecast_to_take_turns_in_it(seasoned):
    seasoned.add_nodes(node("n1"), node("n2"), node("n3"), *(node(name, state="idle") for name in ("n4", "n5")))
    seasoned.run("n3", project="vision", owner="bob", deadline=seasoned.now + 20 * HOUR, time_limit=1210)
    full = {"limit": 4, "used": 4, "project": "vision"}
    store_quotas(seasoned.provider, [quota("gpus", **full), quota("time", unit="GPU-minutes", **full)], seasoned.now)
    first, second, for_time = (
        seasoned.submit(project="vision", waits_on=key, wait={"cause": WaitCause.QUOTA}, time_limit=600)
        for key in ("gpus", "gpus", "time")
    )
    for_a_licence = seasoned.submit(wait={"cause": WaitCause.OTHER})
    update_outlook(seasoned.provider)
    assert forecast_of(first).start_p90 >= seasoned.now + 20 * HOUR - MINUTE
    assert forecast_of(second).start_p90 >= seasoned.now + 30 * HOUR - MINUTE
    assert forecast_of(second).start_p50 > forecast_of(first).start_p50 > seasoned.now + HOUR
    assert forecast_of(for_time) is forecast_of(for_a_licence) is None


def test_a_job_at_a_quota_is_not_promised_the_gpus_that_are_free(seasoned, monkeypatch):
    states, predict = [], predictions.predict
    monkeypatch.setattr(predictions, "predict", lambda model, state: states.append(state) or predict(model, state))
    seasoned.submit(gpus=1, wait={"cause": WaitCause.QUOTA})
    seasoned.submit(gpus=2)
    update_outlook(seasoned.provider)
    assert states[0].waiting.size[states[0].obstructed].tolist() == [1]


def test_an_arrays_tasks_stand_before_later_jobs_up_to_a_limit(seasoned, monkeypatch):
    states, predict = [], predictions.predict
    monkeypatch.setattr(predictions, "predict", lambda model, state: states.append(state) or predict(model, state))
    monkeypatch.setattr(predictions, "MAX_FURTHER_TASKS", 4)
    jobs = [
        seasoned.submit(gpus=1, tasks=3),
        seasoned.submit(gpus=2, tasks=50, wait={"cause": WaitCause.ARRAY_LIMIT}),
        seasoned.submit(gpus=3, tasks=1_000_000),
        seasoned.submit(gpus=4),
    ]
    update_outlook(seasoned.provider)
    assert states[0].waiting.size.tolist() == [1, 1, 1, 2, 3, 3, 3, 4]
    assert [forecast_of(job) and forecast_of(job).source for job in jobs] == ["history", None, "history", "history"]
    assert StoredForecast.objects.get().attempt.job == jobs[-1]


def test_a_request_is_forecast_within_what_its_pool_allows(seasoned):
    Partition.objects.create(provider=seasoned.provider, name="gpu", max_minutes=300)
    update_outlook(seasoned.provider)
    pk = seasoned.provider.pk
    (grid,) = outlooks()[pk].requests
    assert (grid.gpus, grid.minutes) == ([1, 2, 4, 8], [30, 60, 120, 240, 300])
    forecast = request_forecast(pk, POOL, 3, None)
    assert forecast.start_p90 - forecast.start_p50 == (grid.waits[2][4][1] - grid.waits[2][4][0]) * MINUTE
    assert request_forecast(pk, POOL, 9, 60) is None
    assert request_forecast(pk, POOL, 1, 301) is None
    assert request_forecast(pk, Pool("gpu", "v100"), 1, 60) is None
    Partition.objects.update(accepts_jobs=False)
    update_outlook(seasoned.provider)
    assert request_forecast(pk, POOL, 1, 60) is None


def test_while_nothing_changes_nothing_is_read_or_written(cluster, looks):
    cluster.submit(estimated_start=cluster.now + HOUR)
    update_outlooks()
    cluster.end_rest()
    ChangeCounter.bump("jobs")
    with CaptureQueriesContext(connection) as queries:
        update_outlooks()
    assert looks == ["cloud"]
    assert all(query["sql"].startswith("SELECT") for query in queries)


def test_an_old_outlook_is_confirmed_without_redrawing_pages(cluster, looks):
    cluster.submit(estimated_start=cluster.now + HOUR)
    update_outlooks()
    before, made_at = version(), StoredOutlook.objects.get().made_at
    OutlookSchedule.objects.update(rests_until=None, due_at=timezone.now())
    update_outlooks()
    assert (len(looks), version()) == (2, before)
    assert StoredOutlook.objects.get().made_at > made_at


@pytest.mark.both_databases
@pytest.mark.parametrize(
    "change",
    [
        lambda cluster: cluster.submit(),
        lambda cluster: cluster.submit("mine", time_limit=60),
        lambda cluster: cluster.add_nodes(node("n1", state="down")),
        lambda cluster: cluster.reserve(cluster.reservation("repair", 1, 2, ["n1"])),
    ],
    ids=["submitted", "shortened", "node", "reservation"],
)
def test_a_change_leads_to_a_look_at_its_provider_alone_once_that_has_rested(cluster, add_script, looks, change):
    add_script("other")
    cluster.submit("mine")
    update_outlooks()
    looks.clear()
    OutlookSchedule.objects.update(rests_until=timezone.now() + MINUTE)
    change(cluster)
    update_outlooks()
    assert looks == []
    cluster.end_rest()
    update_outlooks()
    assert looks == ["cloud"]


def test_a_queue_that_another_worker_has_is_left_until_its_lease_ends(cluster, looks):
    OutlookSchedule.objects.create(provider=cluster.provider, lease="other", leased_until=timezone.now() + MINUTE)
    update_outlooks()
    assert looks == []
    OutlookSchedule.objects.update(leased_until=timezone.now())
    update_outlooks()
    assert looks == ["cloud"]


def test_a_worker_that_has_lost_its_lease_stores_nothing(cluster, monkeypatch):
    find = worker.find_blockers
    monkeypatch.setattr(worker, "find_blockers", lambda it: OutlookSchedule.objects.update(lease="other") and find(it))
    update_outlooks()
    assert not StoredOutlook.objects.exists()
    assert OutlookSchedule.objects.get().lease == "other"


def test_one_providers_failure_stops_no_other_and_is_not_repeated_at_once(cluster, add_script, monkeypatch, caplog):
    add_script("other")
    find = worker.find_blockers
    monkeypatch.setattr(worker, "find_blockers", lambda it: 1 / 0 if it.provider.name == "cloud" else find(it))
    update_outlooks()
    cluster.submit()
    update_outlooks()
    assert list(outlooks()) == [Provider.objects.get(name="other").pk]
    assert caplog.messages.count("Looking at the queue of cloud failed") == 1


def test_a_failing_model_leaves_the_blockers_and_the_schedulers_estimates(seasoned, monkeypatch, caplog):
    monkeypatch.setattr(predictions, "predict", lambda *_: 1 / 0)
    job = seasoned.submit(estimated_start=seasoned.now + HOUR)
    update_outlook(seasoned.provider)
    assert forecast_of(job).source == "scheduler"
    assert "Forecasting for cloud failed" in caplog.text


@pytest.mark.parametrize("feed", [{"failures": 1}, {"due_at": None}], ids=["failing", "paused"])
def test_a_provider_that_is_not_current_keeps_its_blockers_and_loses_its_forecasts(seasoned, feed):
    job = seasoned.submit(estimated_start=seasoned.now + HOUR)
    update_outlooks()
    assert forecast_of(job)
    Feed.objects.update(**feed)
    seasoned.end_rest()
    update_outlooks()
    assert (outlook_of(job).blocker.kind, forecast_of(job)) == ("resources", None)
    assert request_forecast(seasoned.provider.pk, POOL, 1, 60) is None


def test_readers_drop_the_forecasts_of_a_worker_that_has_stopped_until_it_is_back(cluster):
    job = cluster.submit(estimated_start=cluster.now + HOUR)
    update_outlook(cluster.provider)
    StoredOutlook.objects.update(made_at=cluster.now - 16 * MINUTE)
    ChangeCounter.bump("queue")
    assert (outlook_of(job).blocker.kind, forecast_of(job)) == ("resources", None)
    update_outlook(cluster.provider)
    assert forecast_of(job)


def test_an_archived_provider_has_no_outlook_and_a_deleted_one_no_rows(seasoned):
    seasoned.submit()
    update_outlook(seasoned.provider)
    tables = (StoredOutlook, OutlookSchedule, StoredModel, StoredForecast)
    assert all(table.objects.exists() for table in tables)
    config.mark_archived(seasoned.provider, True)
    assert outlooks() == {}
    assert delete_provider(seasoned.provider)
    assert not any(table.objects.exists() for table in tables)


def test_a_model_of_another_format_is_trained_again(seasoned):
    job = seasoned.submit()
    StoredModel.objects.update(data=b"of another release")
    update_outlooks()
    assert forecast_of(job) is None
    seasoned.end_rest()
    update_outlooks()
    assert forecast_of(job).source == "history"


def test_a_model_is_trained_again_after_a_day_or_once_its_history_has_doubled(seasoned):
    def reviewed():
        return learning.review(StoredModel.objects.get())

    seasoned.add_past(100, seed=2)
    assert not reviewed()
    seasoned.add_past(250, seed=3)
    assert reviewed()
    assert not reviewed()
    StoredModel.objects.update(trained_at=timezone.now() - timedelta(hours=25))
    row = StoredModel.objects.get()
    assert [learning.review(row), learning.review(row)] == [True, False]  # the second is another worker


def test_numpy_is_loaded_only_for_enough_history():
    assert learning.ENOUGH_STARTS == model.ENOUGH_STARTS
    code = "import django, sys; django.setup(); import jobs.queue.tasks; print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "False\n"
