import pytest

from dashboard.reclaim.models import Policy
from dashboard.runtime import environment
from fleet.models import Feed
from tests.support.web import words


@pytest.fixture
def shown(browse, api_of):
    """The page's text, and the API's items by name."""
    return lambda: (
        words(browse("admin").get("/settings/")),
        {item["name"]: item for item in api_of("admin").items("settings")},
    )


def test_what_is_off_says_what_follows_and_how_to_turn_it_on(shown, settings):
    settings.PRIVATE_JOBS, settings.EMAIL_HOST, settings.OIDC, settings.PUBLIC_URL = False, "", None, ""
    page, items = shown()
    assert "Privacy Off Everyone who can sign in sees every job" in page and "GPUDECK_PRIVATE_JOBS" in page
    assert "Mail Off Nobody gets e-mail" in page and "GPUDECK_EMAIL_URL" in page
    assert "Single sign-on Off" in page and "Public address Not set" in page
    assert [items[name]["enabled"] for name in ("privacy", "mail", "single_sign_on", "mode")] == [False] * 3 + [None]
    assert [name for name, item in items.items() if item["needs_attention"]] == ["mail"]


def test_what_is_on_is_shown_without_its_secrets(shown, settings, monkeypatch):
    sso = {"ISSUER": "https://me:hunter2@127.0.0.1/realm", "CLIENT_ID": "deck", "CLIENT_SECRET": "hunter2"}
    for name, value in (sso | {"ADMIN_GROUPS": "staff"}).items():
        monkeypatch.setenv(f"GPUDECK_OIDC_{name}", value)
    settings.OIDC, settings.PRIVATE_JOBS = environment.oidc(), True
    settings.EMAIL_HOST, settings.EMAIL_PORT, settings.EMAIL_USE_TLS = "127.0.0.1", 587, True
    settings.EMAIL_HOST_USER = settings.EMAIL_HOST_PASSWORD = "hunter2"
    settings.REDIS_URL, settings.PUBLIC_URL = "redis://:hunter2@127.0.0.1/0", "https://127.0.0.1/gpus"
    settings.TIME_ZONE, settings.RETENTION_DAYS = "Europe/Berlin", 1000
    page, items = shown()
    for text in (
        "Privacy On Researchers and viewers see their own work",
        "Mail On 127.0.0.1, port 587, with TLS",
        "1 person has no address",
        "Single sign-on On 127.0.0.1 People",
        "Public address https://127.0.0.1/gpus",
        "Time zone Europe/Berlin",
        "Retention 1,000 days",
        "queued in Redis",
    ):
        assert text in page
    assert [items[name]["enabled"] for name in ("privacy", "mail", "single_sign_on")] == [True] * 3
    assert not any(secret in f"{page} {items}" for secret in ("hunter2", settings.SECRET_KEY, settings.ENCRYPTION_KEY))


def test_the_other_pages_are_summed_up(provider, shown, browse):
    Feed.objects.update(failures=1, error="No answer.")
    Policy.objects.create(provider=provider)
    page, _ = shown()
    assert "Providers 1 stale 1 provider" in page and "1 policy, 0 enforced" in page and "No prices" in page
    assert "Trial Provider hpc Warns after" in words(browse("admin").get("/alerts/reclaim/policies/"))
