"""One row for each person, and never one for two."""

import re
from importlib import import_module
from itertools import product

import pytest
from django.apps import apps

from fleet.models import Identity, Provider
from fleet.providers.reports import JobKind
from jobs.usage.budgets import budget_statuses
from jobs.usage.models import Budget, HubName
from jobs.usage.people import everyone
from tests.jobs.usage.helpers import hours, past, running
from tests.support.projects import list_project, make_lead

MARCH = "from=2024-03-01&to=2024-03-31"


@pytest.fixture
def apart(add_script):
    """Adds providers that have user names of their own."""

    def add(*names):
        for name in names:
            add_script(name, same_usernames=False)
        return [Provider.objects.get(name=name) for name in names]

    return add


@pytest.fixture
def ran(store):
    """Each takes a provider and an owner. The first has 2 GPU-hours, and each next one twice as many."""

    def run(*names, **fields):
        for power, (provider, owner) in enumerate(names):
            store(past(f"{provider}{owner}", owner=owner, gpus=2**power, **fields), provider=provider)

    return run


@pytest.mark.both_databases
def test_linked_names_share_a_row_and_namesakes_do_not(apart, ran, person):
    north, _ = apart("north", "south")
    Identity.objects.create(provider=north, username="a.smith", user=person("researcher", "alice"))
    ran(("cloud", "alice"), ("north", "a.smith"), ("south", "alice"), ("north", "bob"), ("south", "bob"))
    assert hours() == {"alice": 6, "alice (south)": 8, "bob (north)": 16, "bob (south)": 32}
    assert hours("provider", person="alice") == {"cloud": 2, "north": 4}
    assert hours(owner="a.smith") == {"alice": 4}
    assert hours(owner="BOB") == {"bob (north)": 16, "bob (south)": 32}
    assert hours(owner="bob (south)") == {"bob (south)": 32}
    assert hours(owner="alice") == {"alice": 6, "alice (south)": 8}
    assert hours(person="nobody") == hours(person="alice", provider="south") == {}


def test_the_site_s_names_are_one_person_with_no_account_and_empty_owners_are_nobody(add_script, apart, ran):
    add_script("other")
    apart("north")
    ran(("cloud", "bob"), ("other", "bob"), ("north", "bob"), ("cloud", ""), ("north", ""))
    assert hours() == {"bob": 6, "bob (north)": 8, "": 48}


def test_rows_follow_new_owners_accounts_links_and_renames(apart, ran, person):
    [north] = apart("north")
    ran(("north", "bob"))
    assert hours() == {"bob": 2}
    ran(("cloud", "bob"))
    assert hours() == {"bob": 2, "bob (north)": 2}
    robert = person("researcher", "robert")
    link = Identity.objects.create(provider=north, username="bob", user=robert)
    assert hours() == {"bob": 2, "robert": 2}
    robert.username = "bob"
    robert.save()
    assert hours() == {"bob": 4}
    link.delete()
    assert hours() == {"bob": 2, "bob (north)": 2}


def test_signing_in_does_not_outdate_the_directory(person, browse):
    person("viewer")
    before = everyone()
    browse("viewer")
    assert everyone() is before


def test_a_namesake_with_no_usage_leaves_an_owner_their_name(add_provider, apart, store, person):
    Provider.objects.filter(name="cloud").update(settings={})
    [north] = apart("north")
    list_project(north, "speech", members=["alice"])
    person("viewer", "alice")
    store(past())
    assert hours() == {"alice": 2}
    assert set(everyone().by_key) == {"alice", "alice (north)", "alice (account)"}


def test_a_name_at_two_providers_of_one_cluster_is_one_person_s(apart, ran, person):
    north, twin = apart("north", "twin")
    Provider.objects.filter(pk=twin.pk).update(cluster=north.cluster)
    ran(("north", "bob"), ("twin", "bob"))
    assert hours() == {"bob": 6}
    robert = person("researcher", "robert")
    Identity.objects.create(provider=north, username="bob", user=robert)
    assert (hours(), everyone().account_of(twin.pk, "bob")) == ({"robert": 6}, None)
    Identity.objects.create(provider=twin, username="bob", user=person("researcher", "bobby"))
    assert hours() == {"robert": 2, "bobby": 4}


@pytest.fixture
def serve(store):
    def run(hub, pod, owner):
        server = running(f"alice/{pod}", kind=JobKind.SERVER, runs_as=(pod,))
        store(server, seen="2024-03-10 10:00", provider=hub)
        store(past(pod, owner=owner), provider="pods")

    return run


@pytest.mark.both_databases
@pytest.mark.parametrize(("owner", "expected"), [("alice", "smith"), ("", "smith"), ("jupyter", "jupyter")])
def test_a_server_s_job_counts_for_whom_the_hub_names(apart, serve, person, owner, expected):
    hub, _ = apart("hub", "pods")
    smith = person("researcher", "smith")
    Identity.objects.create(provider=hub, username="alice", user=smith)
    Budget.objects.create(user=smith, gpu_hours=9, period="dates", first_day="2024-03-01", last_day="2024-03-31")
    serve("hub", "pod", owner)
    assert hours() == {expected: 2}
    assert budget_statuses(Budget.objects.all())[0].used == 2 * (expected == "smith")
    noted = list(HubName.objects.values_list("provider", "hub", "name"))
    HubName.objects.all().delete()
    import_module("jobs.usage.migrations.0013_projects_and_people").find_hub_names(apps, None)
    assert list(HubName.objects.values_list("provider", "hub", "name")) == noted


def test_a_name_that_two_hubs_gave_is_neither_s(apart, serve, person):
    hub, *_ = apart("hub", "second", "pods")
    Identity.objects.create(provider=hub, username="alice", user=person("researcher", "smith"))
    serve("hub", "pod", "alice")
    serve("second", "other", "alice")
    assert hours() == {"alice (pods)": 4}


def test_the_directory_agrees_with_the_rule_for_rights(add_script, apart, ran, person):
    north, twin = apart("north", "twin")
    Provider.objects.filter(pk=twin.pk).update(cluster=north.cluster)
    add_script("other")
    users = [person("researcher", name) for name in ("alice", "bob", "carol")]
    providers = list(Provider.objects.all())
    for provider, name, user in (("north", "alice", 1), ("other", "alice", 2), ("cloud", "c", 2), ("twin", "bob", 0)):
        Identity.objects.create(provider=Provider.objects.get(name=provider), username=name, user=users[user])
    ran(*product(["cloud", "north", "twin"], ["alice", "bob", "c"]))
    for user in users:
        theirs = {(provider.pk, name) for provider in providers for name in user.as_actor().names_at(provider)}
        assert set(everyone().by_user[user.pk].names) == theirs
        assert {name for name in everyone().by_name if everyone().account_of(*name) == user.pk} == theirs


@pytest.mark.parametrize("private", [False, True])
def test_each_row_s_link_selects_exactly_that_row(apart, ran, person, browse, api_of, settings, private):
    settings.PRIVATE_JOBS = private
    apart("north", "south")
    owners = ["alice", "Alice", "alice (north)", "(others)", "a/b?c#<i>模型"]
    ran(*product(["cloud", "north", "south"], owners), project="vision")
    person("viewer", "alice")
    make_lead(person("researcher", "lena"), "vision")
    browser, api = browse("researcher", "lena"), api_of("researcher", "lena")
    rows = browser.get(f"/usage/?{MARCH}").context["page"].rows
    assert len({row.name for row in rows}) == len(rows) == 15
    for row in rows:
        assert browser.get(f"/usage/{row.link}").context["total"].gpu_hours == row.line.gpu_hours
    for item in api.items(f"usage?{MARCH}"):
        reply = api.client.get("/api/v1/usage", {"from": "2024-03-01", "to": "2024-03-31", "person": item["person"]})
        assert reply.json()["total"]["gpu_hours"] == item["gpu_hours"]


@pytest.mark.both_databases
def test_the_page_goes_through_every_owner_once(store, browse, monkeypatch):
    """The period takes February's total less its first day, on which one of them did all that they did."""
    monkeypatch.setattr("dashboard.views.usage.PAGE_SIZE", 2)
    store(past("early", "2024-02-01 10:00", "2024-02-01 11:00", owner="early"), past("odd", owner="odd", gpus=None))
    store(*(past(name, owner=name, gpus=gpus) for name, gpus in (("a", 1), ("b", 3), ("c", 1), ("", 2))))
    browser = browse("viewer")
    pages = [browser.get(f"/usage/?from=2024-02-02&to=2024-03-31&page={n}").context["page"] for n in (1, 2, 3, 9)]
    assert [[row.name for row in page.rows] for page in pages] == [["b", "No owner"], ["a", "c"], ["odd"], ["odd"]]
    assert ({page.total for page in pages}, pages[1].rows[0].bar) == ({5}, (333, 667))


def test_under_privacy_nothing_tells_of_a_namesake(apart, store, person, browse, api_of, settings):
    def seen():
        queries = ("", "&person=bob", "&owner=bob", "&person=bob (north)", "&person=bob (south)")
        page = re.findall(r'href="([^"]*bob[^"]*)"', browser.get(f"/usage/?{MARCH}").text)
        return page, [api.items(f"usage?{MARCH}{query}") for query in queries]

    settings.PRIVATE_JOBS = True
    apart("north", "south")
    store(past(owner="bob", project="vision"), provider="north")
    make_lead(person("researcher", "lena"), "vision")
    browser, api = browse("researcher", "lena"), api_of("researcher", "lena")
    before = seen()
    assert [item["key"] for item in before[1][0]] == ["bob"]
    for provider in ("south", "cloud"):
        store(past(owner="bob", project="secret"), provider=provider)
        person("viewer", "bob")
        assert seen() == before
