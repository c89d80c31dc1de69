"""What a refresh sends, and what is drawn for it."""

import gzip
import time
from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.live import fragments, middleware, state
from fleet.models import ChangeCounter, Feed, Node, Provider
from jobs.models import Job
from tests.dashboard.pages import HTMX, OpenPage, drawn, live_paths, refresh
from tests.support.fake_slurm import job
from tests.support.readings import card, store_readings

pytestmark = pytest.mark.usefixtures("provider", "cached_pages")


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


@pytest.mark.parametrize("path", ["/jobs/", "/servers/", "/nodes/", "/quotas/", "/find/?gpus=2", "job", "node"])
def test_a_page_is_drawn_once_for_each_role_and_change(path, browse, slurm, poll):
    path = {"job": f"/jobs/{Job.objects.get().pk}/", "node": f"/nodes/{Node.objects.first().pk}/"}.get(path, path)
    readers = [browse("researcher", "bob"), browse("researcher", "chen"), browse("operator")]
    assert [bool(drawn(client.get(path))) for client in readers] == [True, False, True]
    Feed.objects.update(failures=1, error="No answer.")
    assert [bool(drawn(client.get(path))) for client in readers] == [True, False, True]


def test_of_the_overview_only_the_personal_parts_are_drawn_for_each_person(browse, slurm, poll):
    alice, bob = (OpenPage(browse("researcher", name), "/") for name in ("alice", "bob"))
    assert drawn(bob.response) == {"needs", "own_jobs", "quotas"}
    slurm.jobs.append(job(2, user_name="bob"))
    poll("jobs")
    assert (drawn(alice.refresh()), drawn(bob.refresh())) == ({"overview_live"}, {"needs", "own_jobs"})
    assert "train-2" in bob.html and "train-2" not in alice.html and "train-1" in alice.html


def test_the_page_of_one_job_node_or_person_is_not_drawn_for_a_change_to_another(browse, slurm, poll):
    paths = [f"/jobs/{Job.objects.get().pk}/", f"/nodes/{Node.objects.get(name='gpu01').pk}/", "/jobs/?mine=1"]
    pages = [OpenPage(browse("researcher", "alice"), path) for path in paths]
    slurm.jobs.append(job(2, user_name="bob", node="gpu02"))
    slurm.nodes[1]["reason"] = "noisy"
    poll("jobs", "nodes")
    assert [(drawn(page.refresh()), page.response.status_code) for page in pages] == [(set(), 204)] * 3
    slurm.jobs[0]["name"] = "renamed"
    poll()
    assert all("renamed" in page.refresh().text for page in pages)


@pytest.mark.parametrize("kind", [Job, Node])
def test_while_refreshes_queue_the_charts_are_left_for_the_next(kind, browse, measure, monkeypatch):
    measure({"gpu01": [card(0, 11)]}, ago=60)
    page = OpenPage(browse("viewer"), f"/{kind.__name__.lower()}s/{kind.objects.order_by('pk')[0].pk}/")
    store_readings(Provider.objects.get(name="gpus"), {"gpu01": [card(0, 77)]}, timezone.now())
    with monkeypatch.context() as queueing:
        queueing.setattr(fragments, "BUSY", -1)
        assert "charts" not in drawn(page.refresh()) and "77%" in page.html and 'id="charts"' in page.html
    assert drawn(page.refresh()) == {"charts"}
    assert not drawn(page.refresh())


def test_many_pages_that_each_watch_something_else_share_their_questions(browse, slurm, poll, monkeypatch):
    monkeypatch.setattr(state, "REUSE_SECONDS", 1000)
    slurm.jobs = [job(number, "PENDING", user_name=f"user{number}") for number in range(1, 7)]
    poll("jobs")
    pages = [
        OpenPage(browse("researcher", it.owner), path)
        for it in Job.objects.all()
        for path in (f"/jobs/{it.pk}/", "/jobs/?mine=1")
    ]
    for page in pages:
        page.refresh()
    ChangeCounter.bump("jobs")
    asked = []
    for page in reversed(pages):
        with CaptureQueriesContext(connection) as queries:
            assert page.refresh().status_code == 204
        asked.append(len(queries))
    assert all(asked[:2]) and not any(asked[2:])


def test_what_changes_with_time_alone_is_drawn_again(browse, monkeypatch):
    page, now = OpenPage(browse("viewer"), "/nodes/"), time.time()
    assert not drawn(page.refresh())
    monkeypatch.setattr(time, "time", lambda: now + 60.5)
    assert drawn(page.refresh())


def test_the_age_of_the_data_follows_a_poll_that_changed_nothing(browse, poll):
    Feed.objects.update(succeeded_at=timezone.now() - timedelta(seconds=20))
    page = OpenPage(browse("viewer"), "/jobs/")
    before = page.refresh()["X-Live-As-Of"]
    poll()
    assert page.refresh()["X-Live-As-Of"] > before


def test_refreshes_share_a_reading_of_the_counters_but_none_gets_the_same_twice(
    browse, slurm, poll, monkeypatch, django_assert_num_queries
):
    monkeypatch.setattr(state, "REUSE_SECONDS", 1000)
    first, second = (OpenPage(browse("viewer", name), "/jobs/") for name in ("one", "two"))
    for page in (second, first, first):
        page.refresh()
    with django_assert_num_queries(0):
        assert second.refresh().status_code == 204
    slurm.jobs.append(job(2))
    poll("jobs")
    assert "train-2" in second.refresh().text


@pytest.mark.both_databases
@pytest.mark.parametrize(
    "end",
    [
        lambda: Session.objects.all().delete(),
        lambda: Session.objects.update(expire_date=timezone.now()),
        lambda: User.objects.update(is_active=False),
        lambda: User.objects.update(session_epoch=7),
        lambda: User.objects.update(password="another"),
    ],
)
def test_nothing_new_is_sent_once_a_sign_in_has_ended(end, browse):
    page = OpenPage(browse("operator"), "/jobs/")
    assert [page.refresh().status_code for _ in range(2)] == [204, 204]
    end()
    Job.objects.update(name="renamed")
    ChangeCounter.bump("jobs")
    assert page.refresh().status_code == 401


def test_a_page_on_which_nothing_changes_also_learns_that_its_sign_in_has_ended(browse, monkeypatch):
    page = OpenPage(browse("operator"), "/jobs/")
    page.refresh()
    Session.objects.all().delete()
    monkeypatch.setattr(middleware, "TRUSTED_SECONDS", 0)
    assert page.refresh().status_code == 401


def test_what_is_sent_obeys_a_lower_role_at_once(browse, settings):
    settings.PRIVATE_JOBS = True
    page = OpenPage(browse("operator"), "/jobs/")
    page.refresh()
    assert "train-1" in page.html
    User.objects.update(role="researcher", is_staff=False)
    Job.objects.update(partition="other", gpus=3)
    ChangeCounter.bump("jobs")
    page.refresh()
    assert "train-1" not in page.html
