"""A forced restore gives back no access that was taken away after the backup."""

from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from django.test import Client
from django.utils import timezone

from dashboard.accounts.models import ApiToken, Revocation, User
from dashboard.alerts.models import Destination
from dashboard.ops.backup import save as saving
from dashboard.ops.backup.restore import restore
from dashboard.ops.backup.save import save
from dashboard.people import invitations
from dashboard.people.models import AddressPattern
from dashboard.wall.models import Display
from fleet import encryption
from fleet.models import AuditEntry, Identity
from tests.dashboard.ops.backup.archives import as_from_release_0_1_0
from tests.releases.sessions import as_release_0_1_0_stored
from tests.support.deck import PASSWORD
from tests.support.projects import WAYS, make_lead, remove_lead, state_project

pytestmark = pytest.mark.django_db(transaction=True)

NEW_PASSWORD = "another-long-phrase"


def change(person, **values):
    person.refresh_from_db()
    for name, value in values.items():
        setattr(person, name, value)
    person.save()


def opens(path):
    return Client().get(path).status_code == 200


def signs_in(name, password=PASSWORD):
    return Client().login(username=name, password=password)


@pytest.mark.parametrize("older_release", [False, True])
@pytest.mark.both_databases
def test_every_kind_of_revocation_is_carried_over(
    home, provider, person, browse, tmp_path, monkeypatch, request, older_release
):
    names = ("kept", "off", "deleted", "demoted", "password", "sso", "refused")
    people = {name: person("operator", name) for name in names}
    change(people["refused"], uses_sso=True, sso_subject="r")
    tokens = {name: ApiToken.issue(people["kept"], name) for name in ("kept", "revoked", "deleted", "shortened")}
    tokens |= {f"of {name}": ApiToken.issue(people[name]) for name in ("off", "deleted", "refused")}
    links = {name: Display.add(name) for name in ("kept", "revoked", "replaced", "deleted")}
    for name in ("kept", "unlinked", "moved"):
        provider.identities.create(username=name, user=people["kept"])
    staying, leaving = browse("operator", "kept"), browse("operator", "kept")
    cookie = leaving.session.session_key
    if older_release:  # it wrote sessions
        monkeypatch.setattr(saving, "SESSIONS", "")
    else:
        request.getfixturevalue("no_rebuild")
    save(tmp_path / "backup")
    if older_release:
        as_from_release_0_1_0(tmp_path / "backup")

    leaving.post("/accounts/logout/")
    change(people["off"], is_active=False)
    change(people["off"], is_active=True, role="viewer")  # their token stays revoked
    change(people["off"], is_active=False)
    people["deleted"].delete()
    change(people["demoted"], role="researcher")
    change(people["kept"], role="admin")
    people["password"].set_password(NEW_PASSWORD)
    people["password"].save()
    change(people["sso"], uses_sso=True)
    change(people["refused"], sso_refused=True)
    ApiToken.objects.filter(name="revoked").update(revoked_at=timezone.now())
    ApiToken.objects.filter(name="deleted").delete()
    ApiToken.objects.filter(name="shortened").update(expires_at=timezone.now() - timedelta(days=1))
    Display.objects.get(name="revoked").revoke()
    links["newer"] = Display.objects.get(name="replaced").new_link()
    Display.objects.filter(name="deleted").delete()
    Identity.objects.filter(username="unlinked").delete()
    change(Identity.objects.get(username="moved"), user=people["demoted"])
    if older_release:
        Revocation.objects.all().delete()

    done = restore(tmp_path / "backup", force=True)

    assert [name for name, secret in tokens.items() if ApiToken.holder(secret)] == ["kept"]
    assert [name for name, path in links.items() if opens(path)] == ["kept", "newer"]
    assert [name for name in names if signs_in(name)] == ["kept", "demoted"]
    assert signs_in("password", NEW_PASSWORD)
    roles = dict(User.objects.values_list("username", "role"))
    assert (roles["kept"], roles["demoted"], roles["off"]) == ("operator", "researcher", "viewer")
    assert list(Identity.objects.values_list("username", flat=True)) == ["kept"]
    assert staying.get("/").status_code == 200 and not Session.objects.filter(pk=cookie).exists()
    assert "demoted: demoted to researcher" in done.revoked
    assert "demoted to researcher" in str(AuditEntry.objects.get(verb="restore").changes)


@pytest.mark.usefixtures("no_rebuild")
def test_trying_an_older_backup_first_neither_forgets_nor_invents_a_revocation(home, person, tmp_path):
    person("admin")
    save(tmp_path / "monday")
    stays, goes = person("operator", "stays"), person("operator", "goes")
    secret, link = ApiToken.issue(stays), Display.add("Lobby")
    revoked = ApiToken.issue(stays, "revoked")
    save(tmp_path / "tuesday")
    change(goes, is_active=False)
    ApiToken.objects.filter(name="revoked").update(revoked_at=timezone.now())
    for day in ("monday", "tuesday"):
        restore(tmp_path / day, force=True)
    assert (ApiToken.holder(secret), ApiToken.holder(revoked), opens(link)) == (stays, None, True)
    assert (signs_in("stays"), signs_in("goes")) == (True, False)


@pytest.mark.usefixtures("no_rebuild")
def test_another_installations_people_revoke_nothing(home, person, tmp_path):
    ada = person("admin", "ada")
    save(tmp_path / "backup")
    User.objects.update(date_joined=timezone.now())  # the same name and id, on a new installation
    change(ada, role="viewer", password="!")
    assert restore(tmp_path / "backup", force=True).revoked == []
    assert signs_in("ada") and User.objects.get().is_admin


@pytest.mark.usefixtures("no_rebuild")
@pytest.mark.both_databases
def test_an_identity_that_passed_to_another_account_stays_there(home, person, tmp_path):
    first, second = person("viewer", "a"), person("viewer", "b")
    change(second, uses_sso=True, sso_subject="subject")
    save(tmp_path / "backup")
    change(second, sso_subject=None)
    change(first, uses_sso=True, sso_subject="subject")
    restore(tmp_path / "backup", force=True)
    assert User.objects.get(sso_subject="subject") == first


@pytest.mark.usefixtures("no_rebuild")
def test_names_that_were_withheld_stay_withheld(home, tmp_path):
    for name in ("stricter", "looser"):
        Display.add(name)
        Destination.objects.create(name=name, service="JSON", secret=encryption.encrypt({}))
    save(tmp_path / "backup")
    for model in (Display, Destination):
        model.objects.filter(name="stricter").update(names="hide")
        model.objects.filter(name="looser").update(names="show")
    assert len(restore(tmp_path / "backup", force=True).revoked) == 2
    for model in (Display, Destination):
        assert dict(model.objects.values_list("name", "names")) == {"stricter": "hide", "looser": "follow"}


@pytest.mark.usefixtures("no_rebuild")
@pytest.mark.parametrize("held_by", ["the backup", "the database"])
def test_sessions_of_release_0_1_0_outlast_a_restore(home, browse, tmp_path, monkeypatch, held_by):
    client = browse("viewer")
    session = Session.objects.get()
    session.session_data = as_release_0_1_0_stored(session.get_decoded())
    session.save()
    if held_by == "the backup":
        monkeypatch.setattr(saving, "SESSIONS", "")
    save(tmp_path / "backup")
    if held_by == "the backup":  # and it is restored into a new installation
        for model in (Session, User, Revocation):
            model.objects.all().delete()
    assert client.get("/").status_code == 302
    client.cookies["gpudeck_session"] = session.pk
    restore(tmp_path / "backup", force=True)
    assert client.get("/").status_code == 200


@pytest.mark.usefixtures("no_rebuild")
@pytest.mark.both_databases
def test_a_removed_lead_stays_removed(home, provider, person, tmp_path):
    people = {f"{fate}-{way}": way for fate in ("kept", "removed") for way in WAYS} | {"disowned-group": "group"}
    for name, way in people.items():
        change(person("researcher", name), uses_sso=True, sso_subject=name)
        make_lead(person("researcher", name), name, provider, way)
    save(tmp_path / "backup")
    for way in WAYS:
        remove_lead(person("researcher", f"removed-{way}"))
    state_project("disowned-group", lead_groups=[])
    for _ in range(2):
        assert len(restore(tmp_path / "backup", force=True).revoked) == 4
        leads = {user.username for user in User.objects.all() if user.as_actor().reach}
        assert leads == {f"kept-{way}" for way in WAYS}


@pytest.mark.usefixtures("no_rebuild")
@pytest.mark.both_databases
def test_only_the_invitations_that_were_still_open_work(home, provider, tmp_path):
    people = {name: User.objects.create_user(name) for name in ("open", "used", "withdrawn", "replaced", "readdressed")}
    invitations.invite(list(people.values()))
    links = {item.user.username: invitations.link_to_pass_on(item) for item in invitations.unanswered()}
    AddressPattern.objects.create(provider=provider, pattern="{name}@uni.example")
    save(tmp_path / "backup")
    Client().post(links["used"], dict.fromkeys(("new_password1", "new_password2"), NEW_PASSWORD))
    invitations.withdraw(people["withdrawn"])
    invitations.invite([people["replaced"]])
    change(people["readdressed"], email="right@uni.example")
    AddressPattern.objects.all().delete()
    restore(tmp_path / "backup", force=True)
    assert [name for name, link in links.items() if opens(link)] == ["open"]
    assert signs_in("used", NEW_PASSWORD) and AddressPattern.objects.get().pattern == "{name}@uni.example"
