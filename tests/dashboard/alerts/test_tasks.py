from datetime import timedelta
from importlib import import_module

import pytest
from django.apps import apps
from django.test import Client
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from dashboard.alerts.notifications import send_due
from dashboard.alerts.tasks import remind_of_lapsing_tokens
from tests.support.web import words

REMINDER = "Sign in to keep your API tokens"


@pytest.fixture
def alice(clock, mail):
    User.objects.filter(username="alice").update(uses_sso=True, last_login=timezone.now())
    return User.objects.get(username="alice")


def script(user, **options):
    return Client(headers={"Authorization": f"Bearer {ApiToken.issue(user, 'laptop', **options)}"})


def mailed(mail, name="alice"):
    remind_of_lapsing_tokens()
    send_due()
    return mail.subjects(name)


@pytest.mark.parametrize("path", ["/api/v1/jobs", "/metrics"])
def test_tokens_lapse_after_30_days_until_the_next_sign_in(alice, person, clock, path):
    hers, local = script(alice), script(person("researcher", "bob"))
    clock.advance(days=22)
    assert "Gpudeck-Notice" not in hers.get(path)
    clock.advance(days=7, hours=23)
    reply = hers.get(path)
    assert reply.status_code == 200 and reply["Gpudeck-Notice"].startswith("Your API tokens lapse on")
    clock.advance(hours=1)
    reply = hers.get(path)
    assert reply.status_code == 401 and "Sign in to gpudeck in a browser, and they work again" in reply.text
    assert local.get(path).status_code == 200
    Client().force_login(alice)
    assert hers.get(path).status_code == 200


def test_one_mail_comes_a_week_before_each_lapse(alice, mail, clock):
    script(alice)
    for round in range(2):
        clock.advance(days=22)
        assert mailed(mail) == [REMINDER] * round
        for _ in range(2):
            clock.advance(days=2)
            assert mailed(mail) == [REMINDER] * (round + 1)
        Client().force_login(alice)
    body = mail.messages[0].get_content()
    assert "laptop" in body and "https://deck.example.org/accounts/sso/?next=/accounts/" in body


def test_the_reminders_link_comes_back_to_a_page_under_the_sites_path(alice, mail, clock, settings):
    settings.PUBLIC_URL, settings.PATH_PREFIX = "https://example.org/deck", "/deck"
    script(alice)
    clock.advance(days=24)
    assert mailed(mail) == [REMINDER]
    assert "https://example.org/deck/accounts/sso/?next=/deck/accounts/" in mail.messages[0].get_content()


def test_no_mail_is_sent_for_tokens_that_end_anyway(alice, mail, clock):
    script(alice)
    alice.tokens.update(revoked_at=timezone.now())
    script(alice, days=28)
    clock.advance(days=25)
    assert mailed(mail) == []


@pytest.mark.parametrize("how", ["upgrade", "switch"])
def test_whoever_comes_under_the_rule_gets_notice_first(alice, mail, clock, how):
    hers = script(alice)
    User.objects.filter(pk=alice.pk).update(last_login=timezone.now() - timedelta(days=400), uses_sso=how == "upgrade")
    if how == "upgrade":
        import_module("dashboard.accounts.migrations.0002_token_lapse").give_grace(apps, None)
    else:
        alice.refresh_from_db()
        alice.uses_sso = True
        alice.save()
    clock.advance(days=7, minutes=1)
    assert (hers.get("/api/v1/jobs").status_code, mailed(mail)) == (200, [REMINDER])
    clock.advance(days=7)
    User.objects.get(pk=alice.pk).save()  # which gives no second grace
    assert hers.get("/api/v1/jobs").status_code == 401


def test_the_pages_say_when_tokens_lapse(alice, browse):
    script(alice)
    hers, admin = browse("researcher", "alice"), browse("admin")
    User.objects.filter(pk=alice.pk).update(last_login=timezone.now() - timedelta(days=25))
    assert "Your API tokens lapse on" in words(hers.get("/accounts/"))
    User.objects.filter(pk=alice.pk).update(last_login=timezone.now() - timedelta(days=31))
    page = words(admin.get(f"/accounts/people/{alice.pk}/"))
    assert "their tokens have lapsed" in page and "laptop Lapsed" in page and "Revoke" in page
