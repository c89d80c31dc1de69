import re
import runpy

import pytest
from django.core.exceptions import ImproperlyConfigured

from tests.support.tools import ROOT


@pytest.fixture
def load(monkeypatch):
    def settings_with(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return runpy.run_path(ROOT / "dashboard/settings.py")

    return settings_with


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("GPUDECK_URL", "gpus.example.org https:// https://u:planted@h https://h/a?b https://h/../a https://h:x"),
        ("GPUDECK_ALLOWED_HOSTS", "https://gpus.example.org host:8000"),
        ("DATABASE_URL", "sqlite:///x postgres://u:planted@host"),
        ("REDIS_URL", "host:6379 redis://:planted@host/one redis://"),
        ("REDIS_URL", "rediss://h?ssl_cert_reqs=planted rediss://:planted@h?ssl_ca_certs=/no/such/file"),
        ("REDIS_URL", "rediss://h?ssl_ca_certs=README.md"),  # the children of `up` start in another folder
        ("GPUDECK_SECRET_KEY", "planted"),
        ("GPUDECK_ENCRYPTION_KEY", "planted"),
        ("GPUDECK_WEB_PROCESSES", "0 65 many"),
        ("GPUDECK_HSTS_DAYS", "-1"),
        ("GPUDECK_LOG_FORMAT", "xml"),
        ("GPUDECK_TIME_ZONE", "Berlin"),
    ],
)
def test_a_wrong_value_is_refused_with_its_name_and_the_fix(load, name, values):
    for value in values.split():
        with pytest.raises(ImproperlyConfigured, match=f"^{name}: (give|name|.*Example)") as refusal:
            load(**{name: value})
        assert "planted" not in str(refusal.value)


@pytest.mark.parametrize(
    ("given", "origin", "prefix", "host"),
    [
        ("HTTPS://GPUs.example.org:443/a/b/", "https://gpus.example.org", "/a/b", "gpus.example.org"),
        ("http://[fd00::1]:8000/", "http://[fd00::1]:8000", "", "[fd00::1]"),
    ],
)
def test_the_public_address_is_taken_as_a_browser_would_send_it(load, given, origin, prefix, host):
    found = load(GPUDECK_URL=given)
    assert (found["PUBLIC_URL"], found["CSRF_TRUSTED_ORIGINS"]) == (origin + prefix, [origin])
    assert (found["STATIC_URL"], found["ALLOWED_HOSTS"][-1]) == (f"{prefix}/static/", host)
    assert found["SESSION_COOKIE_SECURE"] == found["SECURE_SSL_REDIRECT"] == origin.startswith("https")


def test_the_docs_name_every_variable():
    source = "".join(
        path.read_text() for path in (ROOT / "dashboard").rglob("*.py") if "demo" not in (path.parent.name, path.stem)
    )
    docs = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    used = set(re.findall(r'"(GPUDECK_[A-Z0-9_]*[A-Z])"', source))
    assert len(used) > 10 and used - set(re.findall(r"GPUDECK_\w+", docs)) == set()
