"""The list of people and a person's page, for each kind of reader."""

import re
from urllib.parse import quote, urljoin

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.accounts.models import User
from fleet.models import Identity
from jobs.usage.models import Budget
from tests.dashboard.people.campus import ran
from tests.support.projects import WAYS, list_project, make_lead
from tests.support.scripted import batch, quota
from tests.support.web import words


@pytest.fixture
def lab(campus, person):
    """Alice works in vision on hpc, and in a secret project there and as asmith on cloud. Bob has no account."""
    alice = person("researcher", "alice")
    alice.email = "alice@uni.example"
    alice.save()
    for provider, name in ((campus.hpc, "alice"), (campus.cloud, "asmith")):
        Identity.objects.create(provider=provider, username=name, user=alice)
    campus.scripts["hpc"].quotas = [quota(name, project=name, limit=8, used=2) for name in ("vision", "secret")]
    live = [batch("waits", "queued", project="vision"), batch("secret-run", "queued", project="secret")]
    campus.run(ran("alice", 2), ran("alice", 4, "secret", "failed"), ran("bob", 16, "secret"), ran("cy", 3), *live)
    campus.run(ran("asmith", 1, "secret"), ran("cy", 5, "secret"), at="cloud")
    campus.poll("quotas")
    list_project(campus.hpc, "vision", members=["alice", "newcomer"])
    list_project(campus.hpc, "secret", members=["bob"], coordinators=["alice"])
    Budget.objects.bulk_create([Budget(user=alice, gpu_hours=777), Budget(project="secret", gpu_hours=888)])
    return campus


def hours(items):
    return [(item["name"], item["gpu_hours"]) for item in items if item["jobs"]]


def test_each_person_has_one_row_with_the_most_hours_first(lab):
    assert hours(lab.api.items("people")) == [("bob", 16), ("alice", 7), ("cy", 5), ("cy", 3)]
    unlinked = lab.api.items("people?unlinked=true")
    assert [item["key"] for item in unlinked] == ["bob", "cy (cloud)", "cy (hpc)", "newcomer"]
    text = words(lab.admin.get("/people/?unlinked=1"))
    assert "4 people have no account , and used 24.0 GPU-hours" in text and "alice" not in text
    first = lab.api.get("people?limit=1")
    assert lab.api.items(f"people?limit=1&cursor={first['next']}")[0]["key"] == "alice"


def test_the_list_is_searched_and_sorted(lab):
    def listed(query):
        return re.findall(r'<td class="name"><a [^>]+>(.*?)</a>', lab.admin.get(f"/people/?{query}").text)

    assert listed("q=SMITH") == ["alice"] and listed("sort=-failed")[0] == "alice"
    assert listed("sort=gpu_hours") == ["boss", "newcomer", "cy (hpc)", "cy (cloud)", "alice", "bob"]
    assert listed("sort=-key&page=9")[0] == "newcomer" and listed("q=nobody") == []
    for path in ("/people/", "/people/alice/"):
        reply = lab.admin.get(f"{path}?from=yesterday")
        assert reply.status_code == 400 and "is not a date" in reply.text


def test_a_page_adds_up_all_the_names_of_a_person(lab):
    found = lab.api.get("people/alice")
    assert (found["gpu_hours"], found["failed"], found["running"], found["waiting"]) == (7, 1, 0, 2)
    projects = [(item["name"], item["role"], item["gpu_hours"]) for item in found["projects"]]
    assert projects == [("secret", "coordinator", 5), ("vision", "member", 2)]
    assert (found["failures"], len(found["quota_ids"]), len(found["budget_ids"])) == ({"unknown": 1}, 2, 2)
    text = words(lab.admin.get("/people/alice/"))
    assert all(part in text for part in ("On cloud asmith", "secret-run", "777", "alice@uni.example", "Failures"))


def test_someone_with_no_account_gets_only_their_projects_budgets(lab):
    Budget.objects.create(project="vision", gpu_hours=999)
    text = words(lab.admin.get("/people/bob/"))
    assert "888" in text and "999" not in text and "777" not in text and "They have no account" in text


@pytest.mark.parametrize("role", ["viewer", "researcher", "operator"])
def test_an_address_and_an_accounts_state_are_for_admins_and_the_person(lab, browse, api_of, role):
    client, api = browse(role), api_of(role)
    for path in ("/people/", "/people/?unlinked=1", "/people/alice/", "/people/bob/"):
        assert not re.search("uni.example|no account|last sign-in", words(client.get(path)), re.I)
    assert {(item["account"], item["has_account"]) for item in api.items("people") if item["name"] != role} == {
        (None, None)
    }
    assert api.client.get("/api/v1/people?unlinked=true").status_code == 403
    assert "alice@uni.example" in words(browse("researcher", "alice").get("/people/alice/"))


def test_under_privacy_a_hidden_person_looks_like_a_missing_one(lab, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    client, api = browse("researcher"), api_of("researcher")
    assert [item["name"] for item in api.items("people")] == ["researcher"] and api.items("people?q=alice") == []
    assert "alice" not in words(client.get("/people/")) and client.get("/people/researcher/").status_code == 200
    for key in ("alice", "bob", "bob (hpc)", "missing"):
        assert client.get(f"/people/{key}/").status_code == api.client.get(f"/api/v1/people/{key}").status_code == 404


@pytest.mark.parametrize("way", WAYS)
def test_under_privacy_a_lead_sees_only_the_work_in_their_projects(lab, person, browse, api_of, settings, way):
    settings.PRIVATE_JOBS = True
    lead = make_lead(person("researcher", "lena"), "vision", lab.hpc, way)
    Identity.objects.create(provider=lab.hpc, username="lena", user=lead)
    lab.run(batch("own", "queued", owner="lena", project="secret"))  # so they may see that project's limits as such
    client, api = browse("researcher", "lena"), api_of("researcher", "lena")
    assert {item["name"]: item["gpu_hours"] for item in api.items("people")} == {
        "cy": 3,
        "alice": 2,
        "lena": 0,
        "newcomer": 0,
    }
    found = api.get("people/alice")
    assert (found["names"], found["waiting"], found["failed"]) == ([{"provider": "hpc", "name": "alice"}], 1, 0)
    assert ([item["name"] for item in found["projects"]], found["budget_ids"]) == (["vision"], [])
    pages = re.findall(r'href="(/people/[^"?]+)', client.get("/people/").text)
    assert len(pages) == 4
    for path in ("/people/", *(page for page in pages if "lena" not in page)):
        assert not re.search("secret|asmith|cloud|bob|777|888|uni.example", words(client.get(path))), path
    assert api.items("people?q=asmith") == []
    assert [client.get(f"/people/{key}/").status_code for key in ("bob (hpc)", "cy (cloud)")] == [404, 404]


@pytest.mark.parametrize("name", ["a/b", "import", "DOM\\eve", "<b>李 ?#%2F", "(others)", ".", "..", "~..", "../a"])
def test_any_name_has_a_page(campus, name):
    campus.run(ran(name, 3))
    (item,) = campus.api.items("people?unlinked=true")
    address = re.search(r'<td class="name"><a href="([^"?]+)', campus.admin.get("/people/").text)[1]
    page = campus.admin.get(urljoin("/people/", address.replace("&#x27;", "'")))
    assert page.context["total"].gpu_hours == 3 and "<b>李" not in page.text
    assert campus.api.get(f"people/{quote(item['key'])}")["gpu_hours"] == 3


def test_a_project_named_with_dots_has_a_link_that_a_browser_keeps(campus):
    campus.run(ran("dana", project="../jobs"))
    address = re.search(r'<td class="name"><a href="(/projects/[^"]+)', campus.admin.get("/people/dana/").text)[1]
    assert campus.admin.get(urljoin("/people/", address)).context["project"].name == "../jobs"


def test_the_queries_do_not_grow_with_the_people(lab):
    def queries():
        lab.admin.get("/people/")
        with CaptureQueriesContext(connection) as found:
            assert {lab.admin.get(path).status_code for path in ("/people/", "/people/alice/")} == {200}
        return len(found)

    queries()
    few = queries()
    for number in range(20):
        User.objects.create_user(f"user{number}")
    lab.run(*(f"owner{number}" for number in range(20)))
    queries()
    assert queries() == few
