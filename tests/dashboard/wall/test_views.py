"""A display's link, and the admins' pages."""

import logging
import re

import pytest
from django.core.exceptions import ValidationError
from django.test import Client

from dashboard.wall import models, views
from dashboard.wall.models import Display
from tests.support.web import words

FORM = {"name": "Lobby", "all_providers": "on", "panels": ["free", "jobs"], "rotate_seconds": 30, "theme": "light"}
FORM["names"] = "follow"


def link_in(response):
    return re.search(r"/wall/[\w-]+/", words(response))[0]


def test_the_link_opens_the_wall_and_nothing_else(provider, client, browse):
    path = Display.add("Lobby")
    secret = path.split("/")[2]
    for visitor in (client, browse("admin")):
        response = visitor.get(path)
        assert "Lobby" in words(response)
        assert (response["Referrer-Policy"], response["Cache-Control"]) == ("no-referrer", "no-store")
        assert not response.cookies
        assert not re.search(rf"<a |<form|{secret}", response.content.decode())
    assert client.get("/jobs/").status_code == 302
    assert client.get("/api/v1/jobs", headers={"Authorization": f"Bearer {secret}"}).status_code == 401
    assert client.post(path).status_code == 405
    assert secret not in repr(list(Display.objects.values()))


@pytest.mark.parametrize("path", ["/wall/", "/wall/gpw_wrong/", "/wall/%00/", "/wall/%ff/x", "/wall/None/"])
def test_a_wrong_link_is_not_redirected(path, db, client):
    Display.add("Lobby")
    Display.objects.get().revoke()
    response = client.get(path)
    assert (response.status_code, response["Referrer-Policy"]) == (404, "no-referrer")
    assert b"Lobby" not in response.content


def test_the_secret_reaches_no_log(db, caplog, monkeypatch):
    path, client = Display.add("Lobby"), Client(raise_request_exception=False)

    def crash(request, display):
        raise RuntimeError(f"while drawing {path}")

    monkeypatch.setattr(views, "picture_of", crash)
    with caplog.at_level(logging.WARNING, "django"):
        responses = [client.get(path), client.post(path), client.get(path + "more"), client.get(path + "?%00")]
    assert [response.status_code for response in responses] == [500, 405, 404, 400]
    assert {response["Referrer-Policy"] for response in responses} == {"no-referrer"}
    assert "Internal Server Error: /wall/[hidden]/" in caplog.text
    assert "RuntimeError: while drawing /wall/[hidden]/" in caplog.text
    assert path.split("/")[2][4:] not in caplog.text


def test_an_admin_adds_renews_revokes_and_deletes(provider, browse, client):
    admin = browse("admin")
    first = link_in(admin.post("/displays/add/", FORM))
    display = Display.objects.get()
    address = f"/displays/{display.pk}/"
    assert 'class="picture light" data-rotate="30"' in client.get(first).content.decode()
    assert all(first not in admin.get(page).content.decode() for page in ("/displays/", address))

    renewal = {"replaces": re.search(r'name="replaces" value="(\w*)"', admin.get(address).content.decode())[1]}
    second = link_in(admin.post(address + "link/", renewal))
    assert "still stands" in words(admin.post(address + "link/", renewal, follow=True))  # the page was reloaded
    assert [client.get(path).status_code for path in (first, second)] == [404, 200]

    admin.post(address + "revoke/")
    assert "Hall Revoked" in words(admin.post(address, FORM | {"name": "Hall"}, follow=True))
    assert client.get(second).status_code == 404
    assert client.get(link_in(admin.post(address + "link/", {"replaces": ""}))).status_code == 200
    admin.post(address + "delete/")
    assert not Display.objects.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "Taken"}, "Another display has this name."),
        ({"name": "a\x1b[0m"}, "control characters"),
        ({"panels": []}, "Choose at least one panel."),
        ({"panels": ["logs"]}, "not one of the available choices"),
        ({"rotate_seconds": 2}, "5 seconds or more"),
        ({"rotate_seconds": "x"}, "Enter a whole number."),
        ({"all_providers": ""}, "Choose at least one provider"),
        ({"providers": [0]}, "not one of the available choices"),
    ],
)
def test_bad_choices_are_refused(change, message, browse):
    Display.add("Taken")
    assert message in words(browse("admin").post("/displays/add/", FORM | change))
    assert Display.objects.count() == 1


def test_ticking_a_provider_does_not_quietly_keep_them_all(provider, browse):
    assert "not both" in words(browse("admin").post("/displays/add/", FORM | {"providers": [provider.pk]}))


def test_the_number_of_displays_is_limited(db, monkeypatch):
    monkeypatch.setattr(models, "MAX_DISPLAYS", 1)
    Display.add("One")
    with pytest.raises(ValidationError, match="displays already"):
        Display.add("Two")
