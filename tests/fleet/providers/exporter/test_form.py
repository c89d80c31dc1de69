"""Targets and headers in the web form."""

import pytest

from fleet import encryption
from fleet.models import Provider

HEADERS = "X-Scope-OrgID: hush-tenant\r\nX-Key: a:b"
TARGETS = "http://gpu[1-2].invalid:9400/metrics\r\nhttp://other.invalid/metrics gpu3"


@pytest.fixture
def admin(browse):
    return browse("admin")


def add(admin, kind, **values):
    assert admin.post(f"/providers/add/?kind={kind}", {"name": "gpus", **values}).status_code == 302
    return f"/providers/{Provider.objects.get().pk}/"


def secrets():
    return encryption.decrypt(Provider.objects.get().secrets)


def test_a_token_stays_with_its_targets(admin):
    path = add(admin, "exporter", targets=TARGETS, token="hush")
    assert Provider.objects.get().settings["targets"][1] == {"url": "http://other.invalid/metrics", "node": "gpu3"}
    assert TARGETS.replace("\r", "") in admin.get(path).text
    assert "Enter it again" in admin.post(path, {"targets": f"{TARGETS}\nhttp://new.invalid"}).text
    assert admin.post(path, {"targets": TARGETS.splitlines()[0]}).status_code == 302
    assert secrets() == {"token": "hush"}
    assert admin.post(path, {"targets": "http://new.invalid", "forget_token": "on"}).status_code == 302
    assert secrets() == {}


def test_headers_are_secret(admin):
    path = add(admin, "prometheus", url="http://a.invalid", headers=HEADERS)
    assert secrets() == {"headers": {"X-Scope-OrgID": "hush-tenant", "X-Key": "a:b"}}
    assert Provider.objects.get().settings == {"url": "http://a.invalid"}
    assert "hush" not in admin.get(path).text + admin.post(path, {"url": "wrong", "headers": HEADERS}).text
    assert "Enter it again" in admin.post(path, {"url": "http://b.invalid"}).text
