"""Feeds that share a download, and the time that a long poll is given."""

from contextlib import closing
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.models import Feed, Machine, Node, Quota
from fleet.polling import engine, rounds
from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.utils.http import Http
from tests.fleet.providers.slurm.records import association
from tests.fleet.providers.slurm.test_quotas import gpus, running
from tests.fleet.providers.stand_ins import STAND_INS


@pytest.fixture
def asked(monkeypatch):
    """The addresses that were asked for, without their queries."""
    urls, request = [], Http.request

    def noted(http, method, url, **options):
        urls.append(url.partition("?")[0])
        return request(http, method, url, **options)

    monkeypatch.setattr(Http, "request", noted)
    return urls


@pytest.fixture
def cluster(slurm, add_provider):
    slurm.jobs = [running(1), running(2), running(3, 1)]
    slurm.associations = [association("vision", parent="root", total=gpus(8)), association("vision", "alice")]
    return add_provider(slurm.settings())


def feed(name):
    return Feed.objects.get(name=name)


def used():
    return Quota.objects.get(key="account=vision/GrpTRES").used


def lists(asked):
    return sum("/slurm/" in url and url.endswith("/jobs") for url in asked)


def test_quotas_follow_the_jobs_and_are_dated_at_their_download(cluster, asked):
    rounds.poll_due(feed("quotas").pk)
    assert asked == []
    rounds.poll_due(feed("jobs").pk)
    assert (lists(asked), used()) == (1, 5)
    assert feed("quotas").succeeded_at <= feed("jobs").succeeded_at


def test_a_follower_keeps_its_own_interval(slurm, cluster):
    rounds.poll_due(feed("jobs").pk)
    slurm.jobs.pop()
    for due, expected in ((["jobs"], 5), (["quotas"], 5), (["jobs"], 4)):
        Feed.objects.filter(name__in=due).update(due_at=timezone.now())
        rounds.poll_due(feed("jobs").pk)
        assert used() == expected


def test_a_follower_does_not_wait_for_a_failing_leader(cluster):
    Feed.objects.filter(name="jobs").update(failures=1)
    rounds.poll_due(feed("quotas").pk)
    assert used() == 5


def test_nothing_is_counted_from_a_list_that_was_cut_off(slurm, cluster):
    slurm.overrides["GET slurm/jobs$"] = (200, b'{"jobs": [')
    rounds.poll_due(feed("jobs").pk)
    assert "cut off" in feed("quotas").error
    assert not Quota.objects.exists()


@pytest.mark.parametrize("meanwhile", ["a newer poll", "other settings"])
def test_an_outdated_download_is_not_used(meanwhile, slurm, cluster, add_provider, poll):
    turns = rounds.of(feed("jobs"), cluster.feeds.all())
    leader, downloads = next(turns)
    engine.poll(leader.pk, downloads=downloads)
    slurm.jobs.pop()
    poll("quotas") if meanwhile == "a newer poll" else add_provider(slurm.settings(history_days=2))
    follower, downloads = next(turns)
    engine.poll(follower.pk, force=True, downloads=downloads)
    assert used() == 4


@pytest.mark.parametrize("kind", ["kubernetes", "hydra", "lightning", "mswarm"])
def test_a_round_stores_the_same_with_fewer_requests(kind, add_provider, poll, asked):
    def stored():
        assert not Feed.objects.filter(failures__gt=0).exists()
        nodes = Node.objects.order_by("name").values_list("name", "state", "gpus", "cpus_allocated")
        return list(nodes), sorted(Machine.objects.values_list("name", "gpus")), Quota.objects.count()

    with closing(STAND_INS[kind]()) as server:
        provider = add_provider(server.settings(), "it", kind)
        poll()
        asked.clear()
        poll()
        apart, expected = len(asked), stored()
        asked.clear()
        Node.objects.update(fingerprint=0, state="", gpus=[])
        for member, downloads in rounds.every_feed(provider):
            engine.poll(member.pk, force=True, downloads=downloads)
    assert expected[0] and stored() == expected
    assert len(asked) <= apart - (1 if kind == "hydra" else 2)


@pytest.mark.parametrize(
    ("name", "took", "given"), [("jobs", 5, 60), ("jobs", 60, 180), ("jobs", 600, 900), ("nodes", 60, 60)]
)
def test_a_long_feed_gets_three_times_its_last_poll_and_a_lease_to_match(cluster, monkeypatch, name, took, given):
    seen, fetch = [], SlurmAdapter.fetch

    def noted(adapter, name):
        seen.append((adapter.deadline.seconds, feed(name).leased_until))
        return fetch(adapter, name)

    monkeypatch.setattr(SlurmAdapter, "fetch", noted)
    Feed.objects.update(duration=took)
    began = timezone.now()
    engine.poll(feed(name).pk)
    ((seconds, leased_until),) = seen
    assert seconds == given
    assert leased_until > began + timedelta(seconds=given)
