"""Optional feeds that have answered, and are then refused."""

from contextlib import closing

import pytest
from django.utils import timezone

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.registry import kinds
from fleet.providers.reports import JobKind
from tests.fleet.providers.stand_ins import STAND_INS


@pytest.fixture
def refused():
    """The names of the feeds that get a 403."""
    return set()


@pytest.fixture
def cloud(refused, add_provider, poll, monkeypatch):
    """It has two feeds of jobs, and two of nodes."""
    fetch = kinds()["dhbw"].fetch

    def narrowed(adapter, feed):
        if feed in refused:
            raise ProviderError(Cause.FORBIDDEN, "The token may not do this.")
        return fetch(adapter, feed)

    monkeypatch.setattr(kinds()["dhbw"], "fetch", narrowed)
    with closing(STAND_INS["dhbw"]()) as server:
        provider = add_provider(server.settings(), "cloud", "dhbw")
        poll()
        yield provider


def test_a_feed_of_nodes_retires_its_own_until_it_answers_again(cloud, refused, poll, api):
    def names(feed):
        return set(cloud.nodes.filter(feed=feed, retired_at=None).values_list("name", flat=True))

    own, others = names("nodes"), names("machines")
    assert own and others
    refused.add("nodes")
    poll("nodes")
    feed = cloud.feeds.get(name="nodes")
    assert (feed.status, api.items("providers")[0]["stale"]) == ("not offered", False)
    assert {node["name"] for node in api.items("nodes")} == others
    assert (feed.due_at - timezone.now()).total_seconds() < 300
    refused.clear()
    poll("nodes")
    assert (cloud.feeds.get(name="nodes").status, names("nodes")) == ("current", own)


def test_a_feed_of_jobs_is_stale_only_while_it_has_live_ones(cloud, refused, poll, api):
    before = {job["id"]: job["state"] for job in api.items("jobs")}
    refused.add("jobs")
    poll("jobs")
    assert (cloud.feeds.get(name="jobs").status, api.items("providers")[0]["stale"]) == ("failing", True)
    assert {job["id"]: job["state"] for job in api.items("jobs")} == before
    cloud.jobs.filter(kind=JobKind.BATCH).update(state="succeeded")
    poll("jobs")
    assert api.items("jobs?kind=server&state=running")  # these are another feed's
    assert (cloud.feeds.get(name="jobs").status, api.items("providers")[0]["stale"]) == ("not offered", False)
