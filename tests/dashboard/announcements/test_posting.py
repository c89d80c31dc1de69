from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from dashboard.announcements.models import MAX_LINKS, MAX_TEXT, Announcement, HelpLink
from dashboard.wall.models import Display
from tests.support.web import form_values

GUIDE = {"label": "Cluster guide", "url": "https://example.org/guide/"}


@pytest.fixture
def admin(api_of):
    return api_of("admin")


@pytest.fixture
def wall(provider):
    path = Display.add("Hall")
    return lambda: Client().get(path).text


def test_an_announcement_is_on_pages_and_walls_until_it_is_removed(admin, browse, wall, cached_pages):
    reader = browse("viewer")
    assert "Scratch" not in reader.get("/").text + wall()

    reply = admin.post("announcement", {"text": "Scratch is <b>full</b>", "url": "https://example.org/news"})

    assert reply.status_code == 200
    for text in (*(reader.get(path).text for path in ("/", "/usage/", "/announcement/banner/")), wall()):
        assert "Scratch is &lt;b&gt;full&lt;/b&gt;" in text
        assert "example.org/news" in text
    assert admin.post("announcement/remove").status_code == 204
    assert "Scratch" not in reader.get("/").text + wall()


def test_nobody_reads_it_before_signing_in(admin, client):
    admin.post("announcement", {"text": "Scratch is full"})
    admin.post("help_links", GUIDE)

    assert "Scratch" not in (text := client.get("/accounts/login/").text)
    assert "Cluster guide" not in text


def test_it_ends_by_itself(admin, browse, wall, monkeypatch):
    end = timezone.now() + timedelta(minutes=5)
    admin.post("announcement", {"text": "Scratch is full", "ends_at": end.isoformat()})
    assert "Scratch" in browse("viewer").get("/").text

    monkeypatch.setattr(timezone, "now", lambda: end)

    assert "Scratch" not in browse("viewer").get("/").text + wall()
    assert admin.get("announcement")["announcement"] is None
    assert "This one ended" in browse("admin").get("/announcement/").text


def test_walls_show_only_what_is_meant_for_them(admin, browse, wall):
    admin.post("announcement", {"text": "Scratch is full", "on_walls": False})
    admin.post("help_links", GUIDE)
    admin.post("help_links", {"label": "Help desk", "url": "mailto:gpu@example.org?subject=Help", "on_walls": True})

    assert "Help desk <b>gpu@example.org</b>" in wall()
    assert "Scratch" not in wall()
    assert "Cluster guide" not in wall()
    page = browse("viewer").get("/jobs/").text
    assert '<a href="https://example.org/guide/" rel="noreferrer">Cluster guide</a>' in page
    assert "Scratch is full" in page


def test_a_new_announcement_replaces_all_of_the_old_one(admin):
    admin.post("announcement", {"text": "Old", "url": "https://example.org/old", "important": True, "on_walls": False})
    admin.post("announcement", {"text": "New"})

    expected = {"text": "New", "url": "", "ends_at": None, "important": False, "on_walls": True}
    assert admin.get("announcement") == {"announcement": expected, "links": []}


def test_the_form_reads_its_time_on_the_sites_clock(browse, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    client = browse("admin")

    client.post("/announcement/", {"text": "Scratch is full", "ends_at": "2999-01-01T09:00"})

    assert Announcement.objects.get().ends_at.isoformat() == "2999-01-01T00:00:00+00:00"
    assert form_values(client.get("/announcement/"))["ends_at"] == "2999-01-01T09:00"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"text": " "}, "text: This field is required."),
        ({"text": "x" * (MAX_TEXT + 1)}, f"at most {MAX_TEXT} characters"),
        ({"text": "one\ntwo"}, "on one line"),
        ({"text": "half \ud800 a character"}, "no control characters"),
        ({"url": "javascript:alert(1)"}, "url: Give an address that begins with https://"),
        ({"url": "example.org/news"}, "url: Give an address that begins with https://"),
        ({"url": "mailto:nobody"}, "url: Enter a valid email address."),
        ({"ends_at": "2020-01-01T00:00:00Z"}, "That time has passed"),
        ({"ends_at": "9999-12-31T23:59:59-12:00"}, "too far off"),
    ],
)
def test_a_bad_announcement_is_refused_and_the_old_one_stays(admin, given, said):
    admin.post("announcement", {"text": "Old"})

    reply = admin.post("announcement", {"text": "New", **given})

    assert reply.status_code == 422
    assert said in reply.json()["detail"]
    assert Announcement.objects.get().text == "Old"


def test_links_are_few_and_differ(admin):
    for number in range(MAX_LINKS - 1):
        admin.post("help_links", GUIDE | {"label": f"Guide {number}"})

    assert "has this label already" in admin.post("help_links", GUIDE | {"label": "Guide 0"}).json()["detail"]
    assert admin.post("help_links", GUIDE).status_code == 201
    assert "Remove one first" in admin.post("help_links", GUIDE | {"label": "More"}).json()["detail"]
    assert HelpLink.objects.count() == MAX_LINKS
