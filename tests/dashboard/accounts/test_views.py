import re
from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from django.core.management import call_command
from django.urls import reverse
from django.utils import timezone

from dashboard.accounts.models import ApiToken, SetupLink, SignInAttempt, User
from tests.support.deck import PASSWORD
from tests.support.web import form_values


def sign_in(client, password, name="admin", **meta):
    return client.post("/accounts/login/", {"username": name, "password": password}, **meta).status_code


def test_failed_sign_ins_are_throttled_even_for_the_right_password(client, person):
    person("admin"), person("viewer")
    spellings = ["admin", " admin", "ADMIN", "\uff41dmin", "admin "]
    assert [sign_in(client, "guess", name, HTTP_X_FORWARDED_FOR=str(n)) for n, name in enumerate(spellings)] == [
        200
    ] * 5
    assert sign_in(client, PASSWORD) == 429
    assert (sign_in(client, PASSWORD, "viewer"), sign_in(client, PASSWORD, REMOTE_ADDR="127.0.0.2")) == (302, 302)
    SignInAttempt.objects.update(at=timezone.now() - timedelta(minutes=16))
    assert sign_in(client, PASSWORD) == 302


def test_guesses_from_many_addresses_are_throttled_too(client, person, settings):
    settings.TRUSTED_PROXIES = 1
    statuses = [sign_in(client, "guess", HTTP_X_FORWARDED_FOR=f"claimed, 127.0.1.{n}") for n in range(31)]
    assert statuses == [200] * 30 + [429]


def test_django_admin_has_no_sign_in_of_its_own(client, person):
    person("admin")
    response = client.post("/admin/login/", {"username": "admin", "password": PASSWORD})
    assert response.url.startswith("/accounts/login/") and client.get("/").status_code == 302


def test_the_setup_link_makes_one_admin_once(client, db):
    outdated, link = (f"/accounts/setup/{SetupLink.issue()}/" for _ in range(2))
    fields = {"username": "root", "password1": PASSWORD, "password2": PASSWORD}
    assert client.post(outdated, fields).status_code == 404
    assert client.post(link, fields | {"password2": "typo"}).status_code == 200
    assert "Add provider" in client.post(link, fields, follow=True).text
    User.objects.update(role="viewer")
    assert client.post(link, fields | {"username": "second"}).status_code == 404


def test_createsuperuser_makes_an_admin_and_a_demotion_takes_djangos_flags(db):
    call_command("createsuperuser", "--noinput", "--username=root", "--email=root@example.org", verbosity=0)
    user = User.objects.get(role="admin", is_superuser=True)
    user.role = "researcher"
    user.save(update_fields=["role"])
    assert User.objects.filter(is_superuser=False, is_staff=False).count() == 1


@pytest.mark.parametrize("ending", ["revoked", "expired", "deactivated"])
def test_a_token_is_shown_once_stored_hashed_and_can_end(ending, browse, client):
    owner = browse("researcher")
    secret = re.search(r"gpd_[\w-]{40,}", owner.post("/accounts/", {"name": "ci", "days": 1}).text)[0]
    assert secret not in owner.get("/accounts/").text + str(list(ApiToken.objects.values()))
    headers = {"Authorization": f"Bearer {secret}"}
    assert client.get("/api/v1/jobs", headers=headers).status_code == 200
    if ending == "revoked":
        owner.post(f"/accounts/tokens/{ApiToken.objects.get().pk}/revoke/")
    elif ending == "expired":
        ApiToken.objects.update(expires_at=timezone.now())
    else:
        User.objects.update(is_active=False)
    assert client.get("/api/v1/jobs", headers=headers).status_code == 401


def test_an_admin_adds_a_person_and_links_their_name(provider, browse, api_of):
    fields = {"username": "a.smith", "role": "researcher", "password1": PASSWORD, "password2": PASSWORD}
    link = {"TOTAL_FORMS": 1, "INITIAL_FORMS": 0, "0-provider": provider.pk, "0-username": "alice"}
    fields |= {f"identities-{key}": value for key, value in link.items()}
    assert browse("admin").post("/admin/accounts/user/add/", fields).status_code == 302
    assert "stop" in api_of("researcher", "a.smith").job(1)["actions"]


@pytest.mark.parametrize("fault", ["expired", "deleted", "deactivated", "not a key"])
@pytest.mark.both_databases  # PostgreSQL cannot compare text with a NUL in it
def test_a_session_that_is_no_longer_valid_signs_nobody_in(browse, settings, fault):
    client = browse("viewer")
    assert client.get("/jobs/").status_code == 200
    if fault == "expired":
        Session.objects.update(expire_date=timezone.now() - timedelta(seconds=1))
    elif fault == "deleted":
        Session.objects.all().delete()
    elif fault == "deactivated":
        User.objects.update(is_active=False)
    else:
        client.cookies[settings.SESSION_COOKIE_NAME] = "12345678\0é"
    assert client.get("/jobs/").status_code == 302


def test_signing_in_never_adopts_a_key_that_the_browser_made_up(client, person, settings):
    person("viewer")
    client.cookies[settings.SESSION_COOKIE_NAME] = "a" * 32
    client.post(reverse("login"), {"username": "viewer", "password": PASSWORD})
    assert client.get("/jobs/").status_code == 200 and Session.objects.get().pk != "a" * 32


def test_sending_the_token_form_again_makes_no_second_token(browse):
    owner = browse("researcher")
    tab, other_tab = (form_values(owner.get("/accounts/")) | {"name": "ci"} for _ in range(2))
    made = owner.post("/accounts/", tab)
    secret = re.search(r"gpd_[\w-]{40,}", made.text)[0]
    again = owner.post("/accounts/", tab, follow=True)
    assert "already" in again.text and ApiToken.objects.count() == 1
    assert secret[10:] not in f"{again.text} {made.cookies} {owner.cookies} {dict(owner.session)}"
    for form in (other_tab, form_values(made) | {"name": "ci"}, tab | {"starts_with": "gpd_<"}):
        owner.post("/accounts/", form)
    assert ApiToken.objects.count() == 3


def test_an_account_asks_for_no_link_where_there_are_no_jobs(provider, measure, browse):
    measure({})
    page = browse("researcher", "alice").get(reverse("account")).text
    assert "On hpc" in page and "On gpus" not in page
