from concurrent.futures import ThreadPoolExecutor

import pytest
import typer
from django.contrib.admin.models import LogEntry
from django.db import connection

from dashboard.accounts.models import ApiToken, LastAdmin, User, keeping_an_admin
from dashboard.cli import accounts as command_line
from tests.support.deck import PASSWORD
from tests.support.tools import wait_for
from tests.support.web import words

FORM = {"username": "admin", "role": "admin", "identities-TOTAL_FORMS": 0, "identities-INITIAL_FORMS": 0}
WAYS = {
    "demote": ("{pk}/change/", FORM | {"is_active": "on", "role": "operator"}),
    "deactivate": ("{pk}/change/", FORM),
    "single sign-on that is not set up": ("{pk}/change/", FORM | {"is_active": "on", "uses_sso": "on"}),
    "no password": ("{pk}/password/", {"usable_password": "false", "unset-password": "1"}),
    "delete": ("{pk}/delete/", {"post": "yes"}),
    "delete in bulk": ("", {"action": "delete_selected", "post": "yes"}),
}


def give_up(client, admin, way):
    path, form = WAYS[way]
    address = f"/admin/accounts/user/{path.format(pk=admin.pk)}"
    return client.post(address, form | {"_selected_action": admin.pk}, follow=True)


@pytest.mark.parametrize("way", WAYS)
def test_django_admin_keeps_the_last_admin(browse, person, way):
    admin, client = person("admin"), browse("admin")
    token = ApiToken.issue(admin)
    User.objects.create_user("script", role="admin")  # it has no password
    User.objects.create_user("gone", password=PASSWORD, role="admin", is_active=False)
    assert "would leave no admin who can sign in" in words(give_up(client, admin, way))
    assert client.get("/accounts/people/").status_code == 200
    assert (ApiToken.holder(token), LogEntry.objects.count()) == (admin, 0)


@pytest.mark.parametrize("way", ["demote", "delete in bulk"])
def test_an_admin_with_a_successor_may_go(browse, person, way):
    successor = person("admin", "next")
    give_up(browse("admin"), person("admin"), way)
    assert list(User.objects.filter(role="admin")) == [successor]


def test_the_command_keeps_the_last_admin(person, monkeypatch, capsys):
    monkeypatch.setattr(command_line, "start_django", lambda: None)
    person("admin")
    with pytest.raises(typer.Exit):
        command_line.deactivate("admin")
    assert "Make someone else an admin first" in capsys.readouterr().err
    assert User.objects.get().is_active


@pytest.mark.parametrize(("path", "form"), [("", {"role": "viewer"}), ("active/", {"active": "no"})])
def test_the_people_pages_keep_the_last_admin_who_can_sign_in(client, person, path, form):
    client.force_login(User.objects.create_user("sso", role="admin", uses_sso=True))  # since switched off
    refused = client.post(f"/accounts/people/{person('admin').pk}/{path}", form)
    assert refused.status_code == 403 and "would leave no admin" in refused.text
    assert User.objects.filter(username="admin", role="admin", is_active=True).exists()


@pytest.mark.scaled
@pytest.mark.django_db(transaction=True)
def test_two_admins_cannot_demote_each_other_at_once(person):
    first, second = person("admin", "first"), person("admin", "second")
    first.role = second.role = "viewer"

    def demote_second():
        try:
            with keeping_an_admin():
                second.save()
        finally:
            connection.close()

    def it_waits():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))")
            return cursor.fetchall()

    with ThreadPoolExecutor() as pool:
        with keeping_an_admin():
            first.save()
            other = pool.submit(demote_second)
            wait_for(lambda: other.done() or it_waits(), "the other change")
        assert isinstance(other.exception(), LastAdmin)
    assert list(User.objects.filter(role="admin")) == [second]
