"""When steps run, and outages: what happened while nobody looked is notified late, but mere history is not."""

from importlib import import_module

import pytest
from django.apps import apps
from django.utils import timezone

from dashboard.alerts import evaluation
from dashboard.alerts.context import EvaluationLease, LeaseLost
from dashboard.alerts.models import Alert, Evaluator, Watched, format_time
from dashboard.ops.backup import restore
from dashboard.tasks import prune
from fleet import config
from fleet.models import Provider
from fleet.providers.errors import Cause, ProviderError
from tests.support.scripted import ago, batch, server

pytestmark = pytest.mark.usefixtures("clock", "mail")
DOWN = {"jobs": ProviderError(Cause.SERVER, "x")}


def failed(name, seconds_ago=0):
    times = {"submitted_at": ago(seconds_ago + 20), "started_at": ago(seconds_ago + 10), "ended_at": ago(seconds_ago)}
    return batch(name, "failed", **times)


@pytest.mark.parametrize("away", ["workers", "provider"])
def test_what_happened_in_an_outage_is_notified_once_with_its_time(script, wait, clock, mail, away):
    wait()
    script.jobs = [failed("a"), server(state="running", started_at=ago(0), ready_at=ago(0))]
    then = format_time(timezone.now())
    clock.advance(hours=5)
    if away == "provider":
        script.failing = DOWN
        wait(17)
        script.failing = {}
    wait(2)
    assert sorted(mail.subjects("alice")) == ["Job a failed", "Server alice/ is ready"]
    assert all(f"That was on {then}." in alert.full_detail for alert in Alert.objects.filter(job__isnull=False))


def test_an_end_that_is_read_only_after_a_second_outage_is_notified(script, wait, clock, mail):
    wait()
    job = failed("a")
    for _ in range(2):
        clock.advance(hours=5)
        wait(2)
    script.jobs = [job]
    wait()
    assert mail.subjects("alice") == ["Job a failed"]


def test_history_that_is_read_again_raises_no_event(script, wait, clock, mail):
    wait()
    clock.advance(hours=5)
    wait(16)
    script.jobs = [failed("old", 3600), failed("new")]
    wait()
    assert mail.subjects("alice") == ["Job new failed"]
    assert "That was" not in Alert.objects.get().detail


def test_an_end_is_not_notified_again_once_its_alert_is_pruned(script, wait, clock, mail):
    wait()
    script.jobs = [failed("a")]
    wait()
    clock.advance(days=8)
    prune()
    wait()
    assert mail.subjects("alice") == ["Job a failed"]


def test_the_first_import_raises_no_event_however_long_the_provider_took_to_answer(script, wait, clock, mail):
    script.failing = DOWN
    wait()
    clock.advance(days=2)
    script.failing, script.jobs = {}, [failed("old", 3600)]
    wait(2)
    assert mail.messages == []


@pytest.mark.parametrize("brought_back", ["backup", "provider"])
def test_the_time_before_a_restore_is_no_outage(script, wait, clock, mail, brought_back):
    wait()
    if brought_back == "backup":
        restore.make_safe_to_run({})
    else:
        config.set_archived(Provider.objects.get(), True)
        wait()
        config.set_archived(Provider.objects.get(), False)
    clock.advance(days=2)
    script.jobs = [failed("old", 3600)]
    wait()
    script.jobs.append(failed("new"))
    wait()
    assert mail.subjects("alice") == ["Job new failed"]


def test_an_upgrade_reports_its_own_downtime_and_of_nothing_before(script, wait, clock, mail):
    wait()
    clock.advance(days=2)
    wait()
    Watched.objects.update(minutes=[])
    script.jobs = [failed("before", 3600), failed("during", -600)]
    clock.advance(hours=1)
    import_module("dashboard.alerts.migrations.0006_watched_minutes").start_at_last_look(apps, None)
    wait()
    assert mail.subjects("alice") == ["Job during failed"]


def test_nothing_is_read_while_nothing_changes(clock, provider, django_assert_num_queries):
    clock.now = clock.now.replace(second=0)
    evaluation.evaluate()
    clock.advance(seconds=25)
    with django_assert_num_queries(4):
        evaluation.evaluate()


@pytest.mark.both_databases
def test_a_worker_that_lost_its_lease_writes_nothing(clock, db):
    Evaluator.objects.create(pk=1)
    slow = EvaluationLease.take()
    assert EvaluationLease.take() is None
    clock.advance(seconds=91)
    assert EvaluationLease.take()
    with pytest.raises(LeaseLost), slow.writing():
        pass
