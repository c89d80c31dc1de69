import time
from datetime import timedelta

import jwt
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleet import config
from fleet.models import Feed, Node
from fleet.polling import engine
from fleet.providers.slurm.adapter import SlurmAdapter
from tests.support.fake_slurm import job, node


def feed(name="jobs"):
    return Feed.objects.get(name=name)


def seconds_until(moment):
    return (moment - timezone.now()).total_seconds()


def during_fetch(monkeypatch, happen):
    """Runs `happen` once, after the reply has been read and before it is stored."""
    original = SlurmAdapter.fetch

    def fetch(self, name):
        monkeypatch.setattr(SlurmAdapter, "fetch", original)
        report = original(self, name)
        happen()
        return report

    monkeypatch.setattr(SlurmAdapter, "fetch", fetch)


@pytest.mark.both_databases
def test_due_feeds_are_dispatched_once_and_again_if_the_message_is_lost(slurm, add_provider, enqueued):
    add_provider(slurm.settings())
    assert (engine.dispatch_due_feeds(), engine.dispatch_due_feeds()) == (5, 0)
    assert {queue for queue, _ in enqueued} == {"polls"}
    Feed.objects.update(dispatched_at=timezone.now() - timedelta(minutes=1))
    assert engine.dispatch_due_feeds() == 5


def test_failing_feeds_leave_slots_for_healthy_ones(slurm, add_provider, monkeypatch, enqueued):
    monkeypatch.setattr(engine, "POLL_SLOTS", 4)
    add_provider(slurm.settings(), "broken").feeds.update(failures=3)
    healthy = add_provider(slurm.settings(), "healthy")
    assert engine.dispatch_due_feeds() == 7
    assert {pk for _, pk in enqueued} >= set(healthy.feeds.values_list("pk", flat=True))


def test_a_feed_runs_only_when_due_and_unleased(provider):
    assert not engine.poll(feed().pk)
    Feed.objects.update(due_at=timezone.now(), leased_until=timezone.now() + timedelta(seconds=30))
    assert not engine.poll(feed().pk)
    Feed.objects.update(leased_until=timezone.now())
    assert engine.poll(feed().pk)


@pytest.mark.both_databases
def test_a_late_result_never_overwrites_a_newer_one(provider, slurm, poll, api, monkeypatch):
    def newer_poll():
        slurm.jobs = [job(1, "COMPLETED")]
        poll("jobs")

    slurm.jobs = [job(1, "SUSPENDED"), job(2)]
    during_fetch(monkeypatch, newer_poll)
    poll("jobs")
    assert [item["state"] for item in api.items("jobs")] == ["succeeded"]


def test_a_poll_begun_before_an_action_does_not_undo_what_the_action_saw(provider, slurm, poll, api, work, monkeypatch):
    during_fetch(monkeypatch, lambda: work(api.ask(1, "stop")))
    poll("jobs")
    assert api.job(1)["state"] == "stopped"


def test_a_poll_with_outdated_settings_is_discarded(provider, slurm, add_provider, poll, api, monkeypatch):
    slurm.jobs = [job(1), job(2)]
    during_fetch(monkeypatch, lambda: add_provider(slurm.settings(user="other")))
    poll("jobs")
    assert len(api.items("jobs")) == 1 and seconds_until(feed().due_at) <= 0


@pytest.mark.both_databases
def test_an_unchanged_poll_writes_no_job_or_node(provider, poll):
    with CaptureQueriesContext(connection) as queries:
        poll("jobs", "nodes")
    writes = [query["sql"] for query in queries if query["sql"].startswith(("INSERT", "UPDATE", "DELETE"))]
    assert writes and all('"fleet_feed"' in statement for statement in writes)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ((502, b"Bad Gateway"), "controller is not answering"),
        ((200, b"<html>Sign in</html>"), "a web page"),
        ((200, b'{"jobs": [{"job_id": 1'), "cut off"),
        ((200, b'{"jobs": ' + b"[" * 100_000), "not the JSON"),
        ((200, {"status": "fine"}), "no 'jobs' list"),
        ((404, b"Not found"), "does not offer"),
    ],
)
def test_a_failed_poll_keeps_the_data_and_backs_off(reply, said, provider, slurm, poll, api):
    slurm.overrides["GET slurm/jobs"] = reply
    poll("jobs")
    assert said in feed().error and 14 < seconds_until(feed().due_at) < 19
    poll("jobs")
    assert 29 < seconds_until(feed().due_at) < 38
    assert (api.job(1)["state"], api.job(1)["stale"]) == ("running", True)
    slurm.overrides.clear()
    poll("jobs")
    assert (api.items("providers")[0]["stale"], api.items("providers")[0]["error"]) == (False, None)


def test_backoff_has_a_cap_and_jitter():
    waits = {engine.backoff(15, 10_000) for _ in range(20)}
    assert len(waits) > 1 and all(120 <= wait <= 150 for wait in waits)


def test_retry_after_holds_back_every_feed_of_the_provider(provider, slurm, poll):
    slurm.overrides["GET slurm/jobs"] = (429, b"", {"Retry-After": 900})
    poll("jobs")
    assert all(seconds_until(item.due_at) > 890 for item in provider.feeds.all())


def test_data_goes_stale_by_age_alone(provider, api, browse):
    Feed.objects.update(succeeded_at=timezone.now() - timedelta(minutes=10))
    assert api.items("providers")[0]["stale"]
    overview = browse("viewer").get("/")
    assert "Polls are not finishing. Tell an admin" in overview.text
    assert "beat or the workers are not running" in browse("admin").get("/").text
    assert (overview.context["whole"].free, overview.context["whole"].unknown) == (0, 6)


def test_a_cluster_without_accounting_is_healthy(slurm, add_provider, poll, api):
    slurm.accounting = False
    add_provider(slurm.settings())
    poll()
    [seen] = api.items("providers")
    assert (seen["stale"], seen["error"], feed("history").status) == (False, None, "not offered")


def test_a_paused_provider_is_neither_polled_nor_acted_on(provider, slurm, poll, api):
    config.set_paused(provider, True)
    slurm.requests.clear()
    poll()
    assert (slurm.requests, engine.dispatch_due_feeds(), api.ask(1, "stop").status_code) == ([], 0, 409)
    config.set_paused(provider, False)
    assert engine.dispatch_due_feeds() == 5


@pytest.mark.both_databases
def test_archiving_keeps_history_and_can_be_undone(provider, poll, api):
    config.set_archived(provider, True)
    assert (api.job(1)["state"], api.items("nodes"), engine.dispatch_due_feeds()) == ("lost", [], 0)
    config.set_archived(provider, False)
    poll()
    assert ([item["state"] for item in api.items("jobs")], len(api.items("nodes"))) == (["running"], 2)


@pytest.mark.parametrize(("hours", "announced"), [(5, True), (500, False)])
def test_a_token_about_to_expire_is_announced(hours, announced, slurm, add_provider, poll, browse):
    add_provider(slurm.settings(token=jwt.encode({"exp": int(time.time()) + hours * 3600}, "k" * 32)))
    poll("jobs")
    assert ("The token of hpc expires" in browse("admin").get("/").text) == announced


def test_a_token_file_is_read_at_each_use(slurm, add_provider, poll, tmp_path):
    (file := tmp_path / "token").write_text("outdated\n")
    add_provider(slurm.settings(token={"file": str(file)}))
    poll("jobs")
    assert "refused the token" in feed().error
    file.write_bytes(f"\ufeffSLURM_JWT={slurm.settings()['token']}\r\n".encode("utf-16-le"))
    poll("jobs")
    assert feed().error == ""


def test_a_lost_key_is_explained(provider, poll, settings):
    settings.ENCRYPTION_KEY = "another"
    poll("jobs")
    assert "encrypted with another key" in feed().error


def test_a_node_that_left_is_retired_and_may_return(provider, slurm, poll, api):
    slurm.nodes.pop()
    poll("nodes")
    assert [item["name"] for item in api.items("nodes")] == ["gpu01"]
    slurm.nodes.append(node("gpu02", "IDLE+DRAIN", reason="burn-in"))
    poll("nodes")
    history = Node.objects.get(name="gpu02").events.order_by("pk").values_list("state", "reason")
    assert list(history) == [("in service", ""), ("retired", ""), ("drained", "burn-in")]


def test_an_unreadable_node_is_not_retired(provider, slurm, poll, api):
    slurm.nodes[1]["cpus"] = "many"
    poll("nodes")
    assert len(api.items("nodes")) == 2 and "gpu02" in feed("nodes").notices[0]


def test_within_a_site_a_node_counts_once(provider, slurm, add_provider, poll, api):
    elsewhere = slurm.settings(url=slurm.url.replace("127.0.0.1", "127.1"))  # not known to be the same cluster
    add_provider(elsewhere | {"site": "hpc"}, "second")
    poll("nodes")
    assert [item["provider"] for item in api.items("nodes")] == ["hpc", "hpc"]
    add_provider(elsewhere, "second")
    assert len(api.items("nodes")) == 4
