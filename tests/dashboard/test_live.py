"""What a refresh sends, and when it is deferred."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from dashboard import live
from dashboard.cli.processes import WEB_THREADS
from fleet.models import Feed
from tests.dashboard.pages import HTMX, live_paths, refresh
from tests.support.fake_slurm import job, node
from tests.support.tools import wait_for

pytestmark = pytest.mark.usefixtures("provider")


def test_an_unchanged_refresh_sends_no_body_and_asks_no_provider(browse, slurm):
    client = browse("operator")
    slurm.requests.clear()
    for path in live_paths():
        version = client.get(path).context["live"]["version"]
        response = refresh(client, path, version)
        assert (response.status_code, response.content) == (204, b"") and response["X-Live-As-Of"]
    assert slurm.requests == []


def test_a_refresh_has_a_body_only_if_this_view_changed(browse, slurm, poll):
    client = browse("operator")
    versions = {path: client.get(path).context["live"]["version"] for path in ("/jobs/", "/jobs/?owner=alice")}
    slurm.jobs.append(job(2, user_name="bob"))
    poll("jobs")
    changed, same = (refresh(client, path, version) for path, version in versions.items())
    assert "train-2" in changed.text and "<html" not in changed.text
    assert same.status_code == 204


def test_a_lapsed_sign_in_never_lands_in_a_fragment(client):
    response = client.get("/jobs/", headers={**HTMX, "HX-Current-URL": "http://testserver/jobs/?q=a"})
    assert (response.status_code, response.content) == (401, b"")
    assert response["HX-Redirect"] == "/accounts/login/?next=/jobs/%3Fq%3Da"


def test_a_refresh_is_compressed_for_a_browser_that_accepts_it(browse):
    compressed = refresh(browse("viewer"), "/jobs/", "", **{"Accept-Encoding": "gzip, br"})
    assert compressed["Content-Encoding"] == "gzip" and b"train-1" in gzip.decompress(compressed.content)


def test_a_shared_view_is_shared_within_a_role_and_until_a_change(browse, slurm, poll):
    assert ">Drain<" in browse("operator").get("/nodes/").text
    assert ">Drain<" not in browse("researcher", "alice").get("/nodes/").text
    slurm.nodes.append(node("gpu03"))
    poll("nodes")
    assert "gpu03" in browse("researcher", "bob").get("/nodes/").text


def test_a_deferred_refresh_keeps_the_age_of_what_it_shows(browse, slurm, poll, monkeypatch):
    client = browse("viewer")
    Feed.objects.update(succeeded_at=timezone.now() - timedelta(seconds=20))
    shown = client.get("/jobs/").context["live"]
    slurm.jobs.append(job(2))
    poll()
    monkeypatch.setattr(live, "OVERDUE_AFTER", 1000)
    with live.render_slot(0):
        deferred = refresh(client, "/jobs/", shown["version"])
        assert (deferred.status_code, deferred["X-Live-As-Of"]) == (204, shown["as_of"])
        assert "train-2" in refresh(client, "/jobs/?q=train", "").text  # someone is waiting for a filter
        monkeypatch.setattr(live, "OVERDUE_AFTER", 0)
        overdue = refresh(client, "/jobs/", deferred["X-Live-Version"])
    assert "train-2" in overdue.text and overdue["X-Live-As-Of"] > shown["as_of"]


def test_places_in_the_queue_go_to_the_oldest_pages(browse, monkeypatch, django_assert_num_queries):
    client = browse("viewer")
    shown, urgent = (client.get(path).context["live"]["version"] for path in ("/jobs/", "/actions/outcome/"))
    with monkeypatch.context() as patch, live.render_slot(0):
        patch.setattr(live, "PLACES_OPEN_AFTER", (0, 1000))
        with django_assert_num_queries(0):
            assert refresh(client, "/jobs/", shown)["X-Live-Version"] == shown
        assert refresh(Client(), "/actions/outcome/", urgent).status_code == 401
    monkeypatch.setattr(live, "_queue", {1, 2})
    assert [live.must_defer(waited) for waited in (0, 7, 8)] == [True, True, False]
    assert len(live.PLACES_OPEN_AFTER) + 1 < WEB_THREADS


def test_a_queued_refresh_gets_the_next_slot(monkeypatch):
    monkeypatch.setattr(live, "MAX_QUEUE_WAIT", 60)

    def wait_in_queue():
        with live.render_slot(live.PLACES_OPEN_AFTER[1]) as mine:
            return mine

    with ThreadPoolExecutor(1) as pool:
        with live.render_slot(0):
            waiting = pool.submit(wait_in_queue)
            wait_for(lambda: len(live._queue) == 2 or waiting.done(), "the refresh to queue")
            assert not waiting.done() and live.must_defer(live.PLACES_OPEN_AFTER[1])
        assert waiting.result()
    assert not live.must_defer(0)
