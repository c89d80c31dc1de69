"""Linking one name, in each of the four places, and the commands for many."""

import re

import pytest
from typer.testing import CliRunner

from dashboard.cli.main import app
from fleet.models import Identity
from jobs.usage.people import everyone
from tests.dashboard.people.campus import addresses, links, ran
from tests.support.projects import list_project, make_lead
from tests.support.scripted import server
from tests.support.web import form_values, words

BRINGS = "ann now owns the jobs of alice on hpc: 2 jobs and 5.0 GPU-hours so far."


@pytest.fixture
def ann(campus, person):
    campus.run(ran("alice", 4), ran("alice", 1, "speech"))
    return person("researcher", "ann")


@pytest.fixture
def command(monkeypatch):
    for module in ("accounts", "onboarding"):
        monkeypatch.setattr(f"dashboard.cli.{module}.start_django", lambda: None)
    return lambda *arguments: CliRunner().invoke(app, ["user", *map(str, arguments)]).output


@pytest.fixture(params=["page", "django admin", "api", "command"])
def link(request, campus, ann, command):
    """Returns what the admin is told."""

    def in_django_admin(name):
        path = f"/admin/accounts/user/{ann.pk}/change/"
        typed = {"identities-0-provider": campus.hpc.pk, "identities-0-username": name}
        return words(campus.admin.post(path, form_values(campus.admin.get(path)) | typed, follow=True))

    return {
        "page": lambda name: words(
            campus.admin.post(
                f"/accounts/people/{ann.pk}/names/", {"provider": campus.hpc.pk, "name": name}, follow=True
            )
        ),
        "django admin": in_django_admin,
        "api": lambda name: str(
            campus.api.post("accounts/link", {"account": "ann", "provider": "hpc", "name": name}).json()
        ),
        "command": lambda name: command("link", "ann", "hpc", name),
    }[request.param]


def test_a_name_in_another_case_is_refused_and_the_right_one_says_what_it_brings(campus, ann, link):
    list_project(campus.hpc, "vision", coordinators=["alice"])
    said = link("Alice")
    assert "Did you mean “alice”?" in said and "now owns" not in said and links() == {}
    assert f"{BRINGS} As a coordinator, they lead vision" in link("alice")
    assert links() == {"alice on hpc": "ann"} and everyone().account_of(campus.hpc.pk, "alice") == ann.pk


def test_a_name_that_was_never_seen_is_called_that(link):
    assert "hpc has shown no job or member named “alcie”. Did you mean “alice”?" in link("alcie")


def test_someone_can_be_linked_before_their_first_job(campus, ann, command):
    path, typed = f"/accounts/people/{ann.pk}/names/", {"provider": campus.hpc.pk, "name": "new"}
    asked = campus.admin.post(path, typed)
    assert "Link new all the same" in words(asked) and links() == {}
    assert "none yet" in words(campus.admin.post(path, form_values(asked) | typed, follow=True))
    body = {"account": "ann", "provider": "cloud", "name": "new"}
    assert campus.api.post("accounts/link", body).status_code == 409
    assert campus.api.post("accounts/link", body | {"unseen": True}).json()["seen"] is False
    assert "none yet" in command("link", "ann", "hpc", "newer") and "none yet" in command(
        "link", "ann", "hpc", "Alice", "--exactly"
    )
    assert len(links()) == 4


def test_the_names_without_an_account_are_offered(campus, ann):
    campus.run(server("eve/", owner="eve"), "bob", at="cloud")
    list_project(campus.hpc, "vision", members=["member"])
    Identity.objects.create(provider=campus.cloud, username="bob", user=ann)
    for path in (f"/accounts/people/{ann.pk}/", f"/admin/accounts/user/{ann.pk}/change/"):
        page = campus.admin.get(path).text
        offered = re.search(r'<datalist id="seen-names">.*?</datalist>', page)[0]
        assert re.findall('value="(.*?)"', offered) == ["eve", "alice", "member"] and 'list="seen-names"' in page
    assert [item["name"] for item in campus.api.items("accounts/unlinked")] == ["eve", "alice", "member"]


def test_the_command_says_whom_it_takes_a_name_from(ann, command):
    command("link", "boss", "hpc", "alice")
    assert command("link", "ann", "hpc", "alice") == f"{BRINGS} boss no longer owns them.\n"


def test_a_deactivated_person_is_no_longer_a_named_lead(campus, ann):
    make_lead(ann, "vision", campus.hpc)
    for active in ("no", "yes"):
        campus.admin.post(f"/accounts/people/{ann.pk}/active/", {"active": active})
    assert not ann.as_actor().reach


def test_the_import_command_previews_and_then_applies_just_that(campus, ann, command, tmp_path):
    (file := tmp_path / "people.csv").write_text(command("unlinked").replace(',"",', ",a@uni.example,", 1))
    preview = command("import", file, "--invite")
    assert "Line 2 (alice): create, link, invite: alice <a@uni.example>, researcher." in preview and links() == {}
    fingerprint = preview.split()[-1]
    assert "Something has changed since the preview" in command("import", file, "--apply", fingerprint)
    assert "Done: 1 new account" in command("import", file, "--invite", "--apply", fingerprint)
    assert command("invitations").split()[:3] == ["alice", "not", "mailed"]
    link = command("invite", "alice").split()[-1]
    assert "/accounts/invitation/" in link and link in command("invitations", "--links")

    campus.run("bob", "svc-1")
    options = ["import", "--provider", "hpc", "--pattern", "{name}@uni.example", "--leave-out", "svc-*"]
    command(*options, "--apply", command(*options).split()[-1])
    assert addresses() == {"ann": "", "alice": "a@uni.example", "bob": "bob@uni.example"}


def test_the_import_command_names_what_is_wrong(campus, command, tmp_path):
    assert "give a CSV file, or --provider" in command("import")
    file = tmp_path / "people.csv"
    assert "No such file" in command("import", file)
    file.write_text("username,email\nalice,nothing\n")
    assert "not for a file" in command("import", file, "--owners-only")
    said = command("import", file, "--provider", "hpc")
    assert "Line 2 (alice): bad. “nothing” is not" in said and "because of 1 bad row" in said


def test_an_account_in_another_case_is_not_shown_as_the_owner_without_a_word(provider, person, browse):
    page = browse("admin").get(f"/accounts/people/{person('researcher', 'Alice').pk}/")
    assert "Did you mean “alice”?" in words(page)
