import pytest
import typer
from django.test import Client

from dashboard.accounts.models import ApiToken, User
from dashboard.cli import accounts as command_line
from fleet.actions import engine
from fleet.models import Identity
from tests.support.deck import PASSWORD
from tests.support.web import words


@pytest.fixture
def admin(browse):
    return browse("admin")


def test_a_new_person_can_sign_in(admin):
    asked = {"username": "dana", "role": "operator", "email": "dana@uni.invalid"}
    assert "too short" in words(admin.post("/accounts/people/add/", asked | {"new_password": "abc"}))
    assert admin.post("/accounts/people/add/", asked | {"new_password": PASSWORD}).status_code == 302
    assert "has that name already" in words(admin.post("/accounts/people/add/", asked | {"username": "Dana"}))
    dana = User.objects.get(username="dana")
    admin.post(f"/accounts/people/{dana.pk}/", asked | {"username": "alice", "role": "viewer"})
    assert Client().login(username="dana", password=PASSWORD)
    assert "dana dana@uni.invalid Viewer Active Password" in words(admin.get("/accounts/people/?q=uni.invalid"))
    assert "Nobody matches" in words(admin.get("/accounts/people/?q=dana&role=admin"))


@pytest.mark.parametrize("way", ["page", "command", "django admin"])
def test_deactivation_ends_sessions_and_tokens_for_good(admin, browse, api_of, person, way, monkeypatch):
    monkeypatch.setattr(command_line, "start_django", lambda: None)
    dana, api = person("researcher", "dana"), api_of("researcher", "dana")
    at_once, later = browse("researcher", "dana"), browse("researcher", "dana")
    address = f"/accounts/people/{dana.pk}/active/"
    if way == "page":
        admin.post(address, {"active": "no"})
    elif way == "command":
        command_line.deactivate("dana")
    else:
        forms = {"identities-TOTAL_FORMS": 0, "identities-INITIAL_FORMS": 0}
        admin.post(f"/admin/accounts/user/{dana.pk}/change/", {"username": "dana", "role": "researcher"} | forms)
    assert (at_once.get("/").status_code, api.client.get("/api/v1/jobs").status_code) == (302, 401)
    assert not Client().login(username="dana", password=PASSWORD)
    admin.post(address, {"active": "yes"})
    assert (later.get("/").status_code, api.client.get("/api/v1/jobs").status_code) == (302, 401)
    assert Client().login(username="dana", password=PASSWORD)


def test_what_a_deactivated_person_asked_for_is_not_sent(admin, provider, slurm, person, api_of, api, caplog):
    theirs = api_of("researcher", "alice").ask(1, "stop").json()["id"]
    others = api.ask(1, "extend", {"minutes": 5}).json()["id"]
    admin.post(f"/accounts/people/{person('researcher', 'alice').pk}/active/", {"active": "no"})
    engine.advance(theirs)
    assert [route for route, _ in slurm.requests if not route.startswith("GET")] == []
    assert api.get(f"actions/{theirs}")["message"] == "Withdrawn. alice was deactivated. Nothing was sent."
    assert api.get(f"actions/{others}")["state"] == "requested"
    assert "admin deactivated alice" in caplog.text


def test_the_commands_refuse_what_the_pages_refuse(provider, person, monkeypatch, capsys):
    monkeypatch.setattr(command_line, "start_django", lambda: None)
    person("researcher", "dana")
    command_line.deactivate("dana")
    for command, why in [
        (lambda: command_line.add_user("Dana", command_line.RoleName.VIEWER), "already exists"),
        (lambda: command_line.add_token("dana"), "is deactivated"),  # it would work once they are activated
        (lambda: command_line.link("dana", "hpc", " "), "1 to 255 characters"),  # it would own the ownerless jobs
    ]:
        with pytest.raises(typer.Exit):
            command()
        assert why in capsys.readouterr().err
    assert (User.objects.count(), ApiToken.objects.count(), Identity.objects.count()) == (1, 0, 0)


def test_an_admin_cannot_lock_themselves_out(admin, person):
    own = f"/accounts/people/{person('admin').pk}/"
    assert admin.post(own + "active/", {"active": "no"}).status_code == 403
    admin.post(own, {"role": "viewer", "new_password": "another-long-phrase"})
    assert admin.get("/accounts/people/").status_code == 200


def test_a_linked_name_gives_its_jobs_to_one_person(admin, provider, person, api_of):
    dana, api = person("researcher", "dana"), api_of("researcher", "dana")
    link = {"provider": provider.pk, "name": " alice "}
    assert "hpc dana Same user name" in words(admin.get(f"/accounts/people/{dana.pk}/"))
    admin.post(f"/accounts/people/{dana.pk}/names/", link)
    assert "stop" in api.job(1)["actions"]
    refused = admin.post(f"/accounts/people/{person('viewer').pk}/names/", link)
    assert "alice on hpc is linked to dana already" in words(refused)
    admin.post(f"/accounts/names/{dana.identities.get().pk}/unlink/")
    assert api.job(1)["actions"] == []


def test_an_admin_revokes_anyones_token(admin, person):
    secret = ApiToken.issue(person("viewer"), "laptop")
    assert "laptop Revoked" in words(admin.post(f"/accounts/tokens/{ApiToken.objects.get().pk}/revoke/", follow=True))
    assert ApiToken.holder(secret) is None
