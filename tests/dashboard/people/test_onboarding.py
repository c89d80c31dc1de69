"""Linking many people: what a preview says, and that just this is stored."""

import csv
import io

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.accounts.models import ApiToken, User
from dashboard.accounts.sso import NotAdmitted, admit
from dashboard.people.models import AddressPattern, Invitation
from dashboard.people.onboarding import applying, plans
from dashboard.people.tasks import link_later_owners
from fleet.models import AuditEntry, ChangeCounter, Identity, Provider
from jobs.usage.people import everyone
from tests.dashboard.people.campus import addresses, links, ran
from tests.support.projects import list_project
from tests.support.web import form_values, words

PAGE = "/accounts/people/import/"
BY_PATTERN = {"provider": "hpc", "pattern": "{name}@uni.example"}
HEADER = "provider,username,email,gpudeck_account,role\n"


def notes(preview):
    return {row["name"]: (row["outcome"], " ".join(row["notes"])) for row in preview["rows"]}


def confirm(client, preview):
    fingerprint = preview.context["plan"].fingerprint
    assert f'name="fingerprint" value="{fingerprint}"' in preview.text
    carried = {name: value for name, value in form_values(preview).items() if name != "q"}
    return client.post(PAGE, carried | {"fingerprint": fingerprint}, follow=True)


def upload(client, text, **more):
    return client.post(
        PAGE, {"source": "file", "file-file": SimpleUploadedFile("a.csv", text.encode("utf-16")), **more}
    )


@pytest.mark.both_databases
def test_a_providers_users_are_linked_by_a_pattern_once(campus):
    campus.run("alice", "root", "svc-backup", "DOM\\eve", "x%evil.example")
    list_project(campus.hpc, "vision", members=["alice", "bob"])
    body = BY_PATTERN | {"left_out": ["root", "svc-*"]}
    preview = campus.preview(**body)
    assert [name for name, (outcome, _) in notes(preview).items() if outcome == "change"] == ["alice", "bob"]
    assert "makes no e-mail address" in notes(preview)["DOM\\eve"][1]
    assert (addresses(), AddressPattern.objects.count()) == ({}, 0)

    assert campus.apply(**body)["counts"]["left_out"] == 4
    assert addresses() == {"alice": "alice@uni.example", "bob": "bob@uni.example"}
    assert links() == {"alice on hpc": "alice", "bob on hpc": "bob"}
    alice = User.objects.get(username="alice")
    assert (alice.role, alice.has_usable_password(), Invitation.objects.count()) == ("researcher", False, 0)
    assert everyone().account_of(campus.hpc.pk, "alice") == alice.pk
    entry = AuditEntry.objects.get(target_type="person", target_id=alice.pk)
    assert (entry.actor, entry.verb) == ("boss", "add") and ["linked name", None, "alice on hpc"] in entry.changes

    entries = AuditEntry.objects.count()
    assert campus.apply(provider="hpc")["counts"]["unchanged"] == 2  # by the pattern that was kept
    assert AuditEntry.objects.count() == entries


def test_members_with_no_job_can_be_left_alone(campus):
    campus.run("alice")
    list_project(campus.hpc, "vision", members=["bob"])
    campus.apply(**BY_PATTERN, owners_only=True)
    assert list(addresses()) == ["alice"]


@pytest.mark.parametrize("pattern", ["uni.example", "{name}", "{user}@uni.example", "a@{name}.org", "{name} @a.org"])
def test_a_pattern_must_put_the_name_into_an_address(campus, pattern):
    campus.run("al@uni.example", "bob")
    reply = campus.api.post("accounts/import/preview", BY_PATTERN | {"pattern": pattern})
    if pattern == "{name}":
        assert [row["email"] for row in reply.json()["rows"]] == ["al@uni.example", None]
    else:
        assert reply.status_code == 422 and "{name}@uni.example" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ("hpc,bob,bob at uni", "“bob at uni” is not an e-mail address"),
        ("hpc,Bob,bob@uni.example", "hpc spells this name “bob”"),
        ("hpc,,bob@uni.example", "one line of 1 to 255 characters"),
        ("hpc,alice,other@uni.example", "Line 2 has this name too"),
        ("hpc,taken,new@uni.example,bob", "belongs to holder"),
        ("hpc,bob,bob@uni.example,,admin", "only viewers and researchers"),
        ("hpc,bob,bob@uni.example,,boss", "“boss” is not a role"),
        ("hpc,bob,bob@uni.example,Bob Builder", "cannot name an account"),
        ("hpc,bob,bob@uni.example,gone", "gone is deactivated"),
        ("hpc,holder,holder@uni.example", "another account named holder"),
        ("cloud,alice,alice@elsewhere.example", "another account named alice"),
        ("moon,bob,bob@uni.example", "no provider “moon”"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_done(campus, person, row, why):
    campus.run("alice", "bob", "taken")
    Identity.objects.create(provider=campus.hpc, username="taken", user=person("researcher", "holder"))
    User.objects.create_user("gone", is_active=False)
    before, body = (addresses(), links()), {"csv": f"{HEADER}hpc,alice,alice@uni.example\n{row}\n"}
    reply = campus.api.post("accounts/import", body | {"fingerprint": campus.preview(**body)["fingerprint"]})
    assert reply.status_code == 422 and reply.json()["detail"].startswith("Nothing was done. Line 3")
    assert why in reply.json()["detail"] and (addresses(), links()) == before


def test_names_become_one_person_only_where_that_is_said_or_shown(campus, person):
    person("researcher", "dana")
    rows = "hpc,alice,a@uni.example\ncloud,alice,A@uni.example\nhpc,b1,,bob\ncloud,b2,b@uni.example,Bob\n"
    found = campus.apply(csv=f"{HEADER}{rows}cloud,asmith,a@uni.example\n")
    assert "alice has this address too" in notes(found)["asmith"][1]
    assert addresses() == {"dana": "", "alice": "a@uni.example", "bob": "b@uni.example", "asmith": "a@uni.example"}
    assert [links()[f"{name} on cloud"] for name in ("alice", "b2")] == ["alice", "bob"]

    campus.run("dana")
    assert notes(campus.preview(**BY_PATTERN))["dana"][0] == "left out"
    campus.apply(**BY_PATTERN, namesakes=True)
    assert (links()["dana on hpc"], addresses()["dana"]) == ("dana", "dana@uni.example")


def test_an_existing_person_keeps_their_role_and_address(campus):
    User.objects.create_user("vic", "old@uni.example", role="viewer")
    found = campus.apply(csv=f"{HEADER}hpc,v,new@uni.example,vic,researcher\n")
    assert "keeps their address, old@uni.example. vic keeps their role, viewer." in notes(found)["v"][1]
    assert User.objects.values_list("email", "role").get(username="vic") == ("old@uni.example", "viewer")


def test_an_import_hands_over_no_service_account(campus):
    User.objects.create_user("ops", role="operator")
    ApiToken.issue(User.objects.create_user("ci", role="researcher"))
    campus.run("ops", "ci")
    campus.apply(**BY_PATTERN, namesakes=True, invite=True)
    assert (addresses()["ops"], Invitation.objects.count()) == ("", 0)


def test_the_preview_names_who_becomes_a_lead_and_what_else_an_account_gets(campus, add_script):
    add_script("site").jobs = [ran("carol")]
    campus.run("carol")
    list_project(campus.hpc, "vision", coordinators=["carol"])
    list_project(campus.hpc, "video", parent="vision")
    asked = {"source": "provider", "provider-provider": "hpc", "provider-namesakes": "on"}
    text = words(campus.admin.post(PAGE, asked))
    assert "1 person becomes a lead" in text and "they lead video, vision" in text
    assert "also get the jobs of carol on site" in text
    campus.apply(provider="hpc", namesakes=True)
    assert User.objects.get(username="carol").as_actor().projects_at(campus.hpc) == {"vision", "video"}


@pytest.fixture
def two_carols(campus, add_script):
    """One coordinates an account where user names are the site's own, and the other has a job on hpc."""
    campus.run("alice")
    campus.apply(**BY_PATTERN, automatic=True)
    add_script("site")
    campus.run("carol")
    list_project(Provider.objects.get(name="site"), "vision", coordinators=["carol"])


@pytest.mark.usefixtures("two_carols")
def test_a_pattern_gives_nobody_the_site_name_of_a_namesake(campus):
    link_later_owners()
    assert list(addresses()) == ["alice"]
    outcome, why = notes(campus.preview(provider="hpc"))["carol"]
    assert outcome == "left out" and "would also own the jobs of carol on site" in why


@pytest.mark.usefixtures("two_carols")
@pytest.mark.parametrize("order", [1, -1])
def test_in_a_file_the_address_tells_a_namesake_from_the_sites_user_in_either_order(campus, order):
    def file(address):
        return HEADER + "\n".join([f"hpc,carol,{address}", "site,carol,carol@uni.example"][::order])

    rows = campus.preview(csv=file("guest@elsewhere.example"))["rows"]
    assert [(row["provider"], row["outcome"]) for row in rows] == [("hpc", "bad"), ("site", "change")][::order]
    campus.apply(csv=file("carol@uni.example"))
    assert links()["carol on hpc"] == "carol" and User.objects.get(username="carol").as_actor().reach


@pytest.mark.parametrize(
    "change",
    [
        lambda campus: campus.run("late"),
        lambda campus: list_project(campus.hpc, "vision", coordinators=["alice"]),
        lambda campus: User.objects.create_user("alice", "alice@uni.example"),
    ],
)
def test_what_has_changed_since_the_preview_is_shown_again(campus, change):
    campus.run("alice")
    asked = {"source": "provider"} | {f"provider-{name}": value for name, value in BY_PATTERN.items()}
    preview = campus.admin.post(PAGE, asked)
    change(campus)
    again = confirm(campus.admin, preview)
    assert "Something has changed since the preview" in words(again) and links() == {}
    assert "Done:" in words(confirm(campus.admin, again)) and "alice on hpc" in links()


@pytest.mark.both_databases
def test_a_link_made_during_the_import_undoes_all_of_it(campus, person, monkeypatch):
    campus.run("alice", "bob")
    other, store = person("researcher", "other"), applying._store

    def after_another_admin(rows):
        Identity.objects.create(provider=campus.hpc, username="bob", user=other)
        store(rows)

    monkeypatch.setattr(applying, "_store", after_another_admin)
    reply = campus.api.post(
        "accounts/import", BY_PATTERN | {"fingerprint": campus.preview(**BY_PATTERN)["fingerprint"]}
    )
    assert (reply.status_code, list(addresses()), AddressPattern.objects.count()) == (409, ["other"], 0)


def test_the_file_of_unlinked_names_is_filled_in_and_uploaded(campus):
    campus.run(ran("alice", 2), ran("-dash", 8), ran("root", 1))
    text = b"".join(campus.admin.get("/accounts/people/unlinked.csv").streaming_content).decode("utf-8-sig")
    header, *rows = csv.reader(io.StringIO(text))
    assert [row[:3] for row in rows] == [["hpc", "'-dash", "8.0"], ["hpc", "alice", "2.0"], ["hpc", "root", "1.0"]]
    rows[0][3], rows[1][3:6] = "d@uni.example", ["a@uni.example", "Zoë <b>", "Müller"]
    filled = "\r\n".join(";".join(row) for row in [header, *rows])
    preview = upload(campus.admin, filled)
    assert "root It has no e-mail address." in words(preview) and "not read" not in words(preview)
    assert "Done: 2 new accounts, 2 linked names." in words(confirm(campus.admin, preview))
    assert links() == {"-dash on hpc": "-dash", "alice on hpc": "alice"}
    assert User.objects.get(username="alice").get_full_name() == "Zoë <b> Müller"
    assert "Done: nothing to change." in words(confirm(campus.admin, preview))  # the second of a double click
    assert "There is nothing to change." in words(upload(campus.admin, filled))


def test_the_page_names_a_bad_row_and_offers_no_button(campus):
    page = upload(campus.admin, "username,email\nalice,nothing\n", **{"file-provider": "hpc"})
    assert "2 alice “nothing” is not an e-mail address" in words(page) and 'name="fingerprint"' not in page.text
    assert "no header with a column “username”" in words(upload(campus.admin, "alice\n"))


def test_one_owner_is_linked_from_their_page(campus):
    campus.run("alice")
    typed = form_values(campus.admin.get("/people/alice/")) | {"owner-email": "a@uni.example", "owner-invite": "on"}
    assert campus.admin.post(PAGE, typed | {"back": "1"}).url == "/people/alice/"
    confirm(campus.admin, campus.admin.post(PAGE, typed))
    assert (addresses(), links()) == ({"alice": "a@uni.example"}, {"alice on hpc": "alice"})
    assert Invitation.objects.get().user.username == "alice"


def test_three_hundred_people_need_no_password_hash_and_two_queries_each(campus, settings, monkeypatch):
    settings.EMAIL_HOST = "127.0.0.1"
    monkeypatch.setattr("django.contrib.auth.hashers.get_hasher", lambda *_: pytest.fail("a password was hashed"))
    list_project(campus.hpc, "vision", members=[f"u{number}" for number in range(300)])
    with CaptureQueriesContext(connection) as queries:
        counts = campus.apply(**BY_PATTERN, invite=True)["counts"]
    assert (counts["accounts"], counts["invitations"]) == (300, 300) and len(queries) < 2 * 300 + 100


def test_what_is_past_the_limit_waits_for_the_next_import(campus, monkeypatch):
    monkeypatch.setattr(plans, "MAX_CHANGES", 2)
    campus.run("a", "b", "c")
    assert [campus.apply(**BY_PATTERN)["counts"]["accounts"] for _ in range(3)] == [2, 1, 0]


@pytest.mark.both_databases
def test_later_owners_get_accounts_and_an_admins_choices_stand(campus, person, django_assert_num_queries):
    campus.run("alice")
    campus.apply(**BY_PATTERN)
    campus.run("early")
    with django_assert_num_queries(1):
        link_later_owners()
    campus.apply(provider="hpc", automatic=True)
    person("admin", "namesake")
    campus.run("late", "root", "namesake")
    campus.run("elsewhere", at="cloud")
    link_later_owners()
    assert set(links().values()) == {"alice", "early", "late"} and addresses()["late"] == "late@uni.example"
    assert (AuditEntry.objects.latest("pk").actor, Invitation.objects.count()) == ("Address pattern", 0)

    User.objects.filter(username__in=["alice", "late"]).delete()
    counters = ChangeCounter.current()
    link_later_owners()
    assert list(links().values()) == ["early"] and ChangeCounter.current() == counters


def test_a_member_whom_an_admin_has_unlinked_stays_so_after_their_first_job(campus):
    for members in (["bob"], ["bob", "cy"]):  # the second import leaves the pattern as it is
        list_project(campus.hpc, "vision", members=members)
        campus.apply(**BY_PATTERN, automatic=True)
    Identity.objects.all().delete()
    campus.run("bob", "cy")
    link_later_owners()
    assert links() == {}


def test_later_owners_past_the_limit_wait_for_the_next_turn(campus, monkeypatch):
    campus.run("alice")
    campus.apply(**BY_PATTERN, automatic=True)
    monkeypatch.setattr(plans, "MAX_CHANGES", 2)
    campus.run("b", "c", "d")
    for accounts in (3, 4):
        link_later_owners()
        assert len(addresses()) == accounts


def test_a_first_single_sign_on_joins_the_prepared_account_once(campus, sso):
    issuer = sso()
    campus.run("alice")
    assert "whoever first signs in with Campus" in campus.apply(**BY_PATTERN)["notices"][0]
    claims = {"sub": "1", "preferred_username": "Alice", "groups": ["lab"]}
    with pytest.raises(NotAdmitted, match="None of your groups"):
        admit(issuer, claims | {"groups": ["other"]})
    assert admit(issuer, claims).as_actor().names_at(campus.hpc) == {"alice"}
    with pytest.raises(NotAdmitted, match="another account"):
        admit(issuer, claims | {"sub": "2"})


def test_where_single_sign_on_goes_by_address_so_do_new_accounts(campus, sso):
    issuer = sso(USERNAME_CLAIM="email")
    campus.run("alice")
    campus.apply(**BY_PATTERN)
    person = admit(issuer, {"sub": "1", "email": "alice@uni.example", "groups": ["lab"]})
    assert person.as_actor().names_at(campus.hpc) == {"alice"}


def test_providers_with_the_sites_user_names_need_one_row_and_no_links(campus, add_script):
    for name, gpus in (("east", 1), ("west", 2)):
        add_script(name, site=name).jobs = [ran("alice", gpus)]
    campus.run()
    text = b"".join(campus.api.client.get("/api/v1/accounts/unlinked.csv").streaming_content).decode("utf-8-sig")
    assert text.splitlines()[1:] == ['"east","alice",3.0,"","","",""']
    assert notes(campus.apply(csv=text.replace('""', "a@uni.example", 1))) == {"alice": ("change", "")}
    found = campus.api.get("people/alice")
    assert (found["has_account"], found["gpu_hours"], links()) == (True, 3, {})


def test_deleting_a_provider_takes_its_pattern_and_leaves_the_accounts(campus):
    campus.run("alice")
    campus.apply(**BY_PATTERN, automatic=True)
    assert campus.api.post(f"providers/{campus.hpc.pk}/delete", {"name": "hpc"}).status_code < 300
    assert (AddressPattern.objects.count(), links(), list(addresses())) == (0, {}, ["alice"])
