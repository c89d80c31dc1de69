"""Refreshes that are answered before Django sees them."""

import pytest
from django.conf import settings
from django.test import RequestFactory

from dashboard.live import middleware, state
from dashboard.unchanged import answer_unchanged
from dashboard.wall import views as wall_views
from dashboard.wall.models import Display
from fleet.models import ChangeCounter
from tests.dashboard.pages import HTMX, OpenPage

PASSED_ON = None


@pytest.fixture
def answer(provider, cached_pages, monkeypatch, django_assert_num_queries):
    """The headers of the reply, once another's refresh has read the counters."""
    monkeypatch.setattr(state, "REUSE_SECONDS", 1000)

    def ask(path, headers, method="get", *, read=True):
        state._read_state() if read else None
        environ, head = getattr(RequestFactory(), method)(path, headers=headers).environ, []
        with django_assert_num_queries(0):
            body = answer_unchanged(lambda *_: PASSED_ON)(environ, lambda *given: head.extend(given))
        if body is PASSED_ON:
            return PASSED_ON
        assert (head[0], body) == ("204 No Content", [])
        return dict(head[1])

    return ask


@pytest.fixture
def page(answer, browse):
    opened = OpenPage(browse("viewer"), "/jobs/")
    opened.refresh()
    cookie = f"{settings.SESSION_COOKIE_NAME}={opened.client.session.session_key}"
    return {**HTMX, "X-Live-Version": opened.version, "Cookie": cookie}


@pytest.fixture
def wall(answer, client):
    path = Display.add("Lobby")
    return path, {"X-Wall-Version": client.get(path)["X-Wall-Version"]}


def test_a_page_is_told_that_nothing_has_changed_until_something_has(answer, page):
    assert answer("/jobs/", page, read=False) is PASSED_ON  # it knows of the last reading already
    told = answer("/jobs/", page)
    assert told["Cache-Control"] == "no-store"
    assert answer("/jobs/", page | {"X-Live-Version": told["X-Live-Version"]})
    ChangeCounter.bump("jobs")
    assert answer("/jobs/", page) is PASSED_ON


def test_any_other_request_is_left_to_django(answer, page, monkeypatch):
    assert answer("/jobs/", page)
    assert answer("/jobs/?mine=1", page) is PASSED_ON
    assert answer("/jobs/", page, "post") is PASSED_ON
    assert answer("/jobs/", page | {"Cookie": ""}) is PASSED_ON
    assert answer("/jobs/", page | {"X-Live-Version": "nonsense"}) is PASSED_ON
    monkeypatch.setattr(middleware, "TRUSTED_SECONDS", 0)
    assert answer("/jobs/", page) is PASSED_ON


@pytest.mark.parametrize("change", [Display.revoke, Display.new_link, Display.save, Display.delete])
def test_a_wall_learns_at_once_of_a_change_to_its_display(answer, wall, change):
    assert {"X-Wall-Version", "X-Wall-Release", "X-Wall-Data", "X-Wall-Now"} <= answer(*wall).keys()
    change(Display.objects.get())
    assert answer(*wall) is PASSED_ON


def test_a_walls_version_serves_only_its_own_link_and_not_for_long(answer, wall, client, monkeypatch):
    path, seen = wall
    assert answer("/wall/another/", seen) is PASSED_ON
    monkeypatch.setattr(wall_views, "TRUSTED_SECONDS", 0)
    assert answer(path, {"X-Wall-Version": client.get(path)["X-Wall-Version"]}) is PASSED_ON


def test_a_link_that_is_revoked_while_its_wall_is_drawn_is_looked_up_again(answer, wall, client, monkeypatch):
    path, _ = wall
    monkeypatch.setattr(wall_views, "_record_visit", Display.revoke)
    assert answer(path, {"X-Wall-Version": client.get(path)["X-Wall-Version"]}) is PASSED_ON
