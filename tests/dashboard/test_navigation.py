"""What each role is led to on each kind of site."""

import re
from datetime import date

import pytest
from django.conf import settings as configured
from django.test.utils import override_script_prefix
from django.urls import reverse

from dashboard import navigation
from fleet.models import ChangeCounter, Provider
from jobs.usage.models import Price
from tests.support.scripted import server
from tests.support.web import words

FOR_ALL = {"Overview", "Find GPUs", "Jobs", "Queue", "Nodes", "Calendar", "Alerts", "Quotas", "Usage", "Statements"}
FOR_ALL |= {"Projects"}
FOR_ALL |= {"Reliability", "Capacity", "People"}
FOR_STAFF = FOR_ALL | {"Requests", "Reclaim", "Providers", "Audit log"}


def links(response, label="Main"):
    """By their words: the address, and `aria-current`."""
    part = re.search(rf'<nav [^>]*aria-label="{label}".*?</nav>', response.text, re.S)
    found = re.findall(r'<a href="([^"]+)" aria-current="(\w+)">(.*?)</a>', part[0] if part else "")
    return {re.sub("<[^>]+>", "", inside): (address, current) for address, current, inside in found}


def marked(response, label="Main"):
    return [name for name, (_, current) in links(response, label).items() if current != "false"]


@pytest.fixture
def site_of(db):
    def add(*kinds):
        Provider.objects.bulk_create(Provider(name=kind, kind=kind, site=kind) for kind in kinds)
        ChangeCounter.bump("providers")

    return add


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("viewer", FOR_ALL),
        ("researcher", FOR_ALL | {"Requests"}),
        ("operator", FOR_STAFF),
        ("admin", FOR_STAFF | {"Settings"}),
    ],
)
def test_each_role_on_a_slurm_site_gets_its_own_links_and_may_open_them(provider, browse, role, expected):
    client = browse(role)
    shown = links(client.get("/"))
    assert set(shown) == expected
    for name, (address, _) in shown.items():
        assert marked(client.get(address)) == [name]


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ((), set()),
        (("uninstalled",), set()),
        (("exporter",), {"Find GPUs", "Nodes", "Calendar", "Reliability", "Capacity"}),
        (("jupyterhub",), {"Jobs", "Servers", "Projects", "Usage", "People", "Statements"}),
        (("kubernetes",), FOR_ALL),
        (("slurm", "jupyterhub"), FOR_ALL | {"Servers"}),
    ],
)
def test_a_site_has_the_links_that_its_providers_can_fill(site_of, browse, kinds, expected):
    site_of(*kinds)
    assert set(links(browse("viewer").get("/accounts/"))) == {"Overview", "Alerts"} | expected


def test_what_is_stored_has_a_link_though_no_adapter_declares_it(script, poll, browse):
    script.jobs = [server()]
    poll()
    Price.objects.create(model="A100", per_hour=2, currency="EUR", since=date(2024, 1, 1))
    assert {"Servers", "Prices"} <= set(links(browse("viewer").get("/accounts/")))


def test_the_demo_links_to_its_outbox(site_of, browse, settings):
    settings.DEMO = True
    site_of()
    assert "Outbox" in links(browse("researcher").get("/accounts/"))


def test_a_page_with_no_link_still_opens_and_then_shows_where_one_is(provider, browse):
    assert marked(browse("viewer").get("/servers/")) == ["Servers"]


@pytest.mark.parametrize(
    ("path", "main", "tab"),
    [
        ("/settings/", ["Settings"], ["All settings"]),
        ("/providers/add/", ["Providers"], ["Providers"]),
        ("/accounts/people/add/", ["Settings"], ["People"]),
        ("/alerts/rules/", ["Settings"], ["Alert rules"]),
        ("/alerts/reclaim/add/", ["Settings"], ["Reclaim policies"]),
        ("/prices/", ["Settings"], ["Prices"]),
        ("/reservations/", ["Calendar"], []),
        ("/reservations/plan/", ["Calendar"], []),
        ("/requests/gpus/", ["Requests"], []),
        ("/alerts/notifications/", [], []),
        ("/search/?q=a", [], []),
    ],
)
def test_a_page_marks_where_it_belongs(site_of, browse, path, main, tab):
    site_of("slurm")
    page = browse("admin").get(path)
    assert (marked(page), marked(page, "Settings")) == (main, tab)


def test_only_admins_get_the_tabs_of_the_settings(provider, browse):
    client = browse("admin")
    tabs = links(client.get("/settings/"), "Settings")
    assert len(tabs) == len(navigation.SETTINGS)
    for name, (address, _) in tabs.items():
        page = client.get(address)
        assert marked(page, "Settings") == [name] or 'href="/settings/"' in page.text  # Django's admin leads back
    assert links(browse("operator").get("/providers/"), "Settings") == {}


def test_a_researcher_reaches_what_they_have_done_from_their_menu(provider, browse, api_of, api):
    api_of("researcher", "alice").ask(1, "extend", {"minutes": 5})
    api.ask_node("gpu01", "drain", {"reason": "Loud fan"})
    client = browse("researcher", "alice")
    history = words(client.get(re.search(r'href="([^"]+)">What you have done', client.get("/").text)[1]))
    assert "Extend" in history and "Loud fan" not in history


def test_links_follow_the_path_prefix(site_of):
    site_of("slurm")
    for prefix in ("/", "/gpus/"):
        with override_script_prefix(prefix):
            jobs = navigation.navigation_for("viewer", reverse("job", args=[1]), "job").main["Work"][0]
        assert (jobs.address, jobs.current) == (f"{prefix}jobs/", "page")


def test_the_links_cost_one_query_until_the_site_changes(site_of, django_assert_num_queries):
    site_of("slurm")
    navigation.navigation_for("admin", "/", "overview")
    with django_assert_num_queries(1):
        assert "servers" not in str(navigation.navigation_for("viewer", "/jobs/", "jobs"))
    site_of("jupyterhub")
    assert "servers" in str(navigation.navigation_for("viewer", "/jobs/", "jobs"))


def test_every_main_entry_has_an_icon():
    icons = set(re.findall(r'id="(\w+)"', (configured.ASSETS / "static" / "icons.svg").read_text()))
    assert {entry.route for group in navigation.MAIN.values() for entry in group} <= icons
