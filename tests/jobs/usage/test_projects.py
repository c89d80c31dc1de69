"""Reports, budgets and statements roll up the tree, and a lead sees exactly their part. It is 15 June 2024."""

import csv
import io
import random
import re
from collections import Counter
from datetime import date
from decimal import Decimal
from importlib import import_module

import pytest
from django.apps import apps
from django.test import override_settings

from dashboard.accounts.models import User
from dashboard.alerts import evaluation
from dashboard.alerts.models import Delivery
from dashboard.api.usage import UsageList
from fleet.models import Provider
from jobs.usage import statements
from jobs.usage.budgets import budget_statuses
from jobs.usage.models import Budget, LineShare, Price, StatementLine
from jobs.usage.selections import GROUPINGS
from tests.jobs.usage.helpers import hours, past, running
from tests.support.projects import WAYS, list_project, make_lead, remove_lead, state_project
from tests.support.web import words

MARCH = "from=2024-03-01&to=2024-03-31"
IN_MARCH = {"period": "dates", "first_day": date(2024, 3, 1), "last_day": date(2024, 6, 30)}


@pytest.fixture(autouse=True)
def site(clock, script, add_script, store):
    """science > physics > (optics, with the namespace optics-ns), and secret beside them. An hour costs 1.3333."""
    clock("2024-06-15 12:00")
    add_script("pods")
    Price.objects.create(model="a100", per_hour=Decimal("1.3333"), currency="EUR")
    store(past("1", project="physics"), past("2", project="optics", owner="bob", gpus=2))
    store(past("3", project="optics-ns", owner="carol", gpus=4), provider="pods")
    store(past("4", project="secret", owner="zelda", gpus=8), past("5", owner="zelda", gpus=16))
    list_project(cloud(), "optics", parent="physics")
    state_project("physics", parent="Science", cost_centre="CC-1")
    state_project("optics-ns", joined_to="optics")
    state_project("secret", cost_centre="CC-secret")


def cloud():
    return Provider.objects.get(name="cloud")


@pytest.fixture
def admin(site, api_of):
    return api_of("admin")


@pytest.fixture
def lena(site, person, settings):
    settings.PRIVATE_JOBS = True
    return person("researcher", "lena")


def table(response):
    assert response.status_code == 200
    return list(csv.DictReader(io.StringIO(response.getvalue().decode("utf-8-sig"))))


def close(admin, month):
    assert admin.post(f"statements/{month}/close").status_code == 200


def billed(api, query):
    return [(item["project"], item["cost"]) for item in api.items(f"statements/{query}")]


@pytest.mark.both_databases
def test_a_project_covers_its_joined_names_and_all_below_it(store):
    assert hours("project") == {"physics": 2, "optics": 12, "secret": 16, "": 32}
    assert hours(project="SCIENCE") == {"alice": 2, "bob": 4, "carol": 8}
    assert hours(project="optics-ns") == hours(project="optics") == {"bob": 4, "carol": 8}
    assert hours(project="physics", alone=True) == {"alice": 2}
    assert hours("tree", project="physics") == {"physics": 14, "optics": 12}
    assert hours("cost_centre") == {"CC-1": 14, "CC-secret": 16, "": 32}
    assert hours("project", cost_centre="cc-1") == {"physics": 2, "optics": 12}
    assert hours(project="nothing") == hours(project="secret", cost_centre="CC-1") == {}
    store(running("6", "2024-06-15 11:00", project="Optics-NS"))
    assert hours("tree")["Science"] == 15


def test_the_tree_says_which_rows_add_up(admin, browse):
    tree = [("", None, 0, 32, 32), ("secret", None, 0, 16, 16), ("Science", None, 0, 14, 0)]
    tree += [("physics", "Science", 1, 14, 2), ("optics", "physics", 2, 12, 12)]
    names, reply = ("parent", "depth", "gpu_hours", "own_gpu_hours"), admin.get(f"usage?{MARCH}&by=tree")
    assert {(item["key"], *map(item.get, names)) for item in reply["items"]} == set(tree)
    assert (reply["total"]["gpu_hours"], UsageList.model_validate(reply).model_dump(mode="json")) == (62, reply)
    rows = table(admin.client.get(f"/api/v1/usage.csv?{MARCH}&by=tree"))
    assert [(row["tree"], row["parent"] or None, *(float(row[name]) for name in names[1:])) for row in rows] == tree
    browser = browse("viewer")
    by_name = browser.get(f"/usage/?{MARCH}&by=tree&sort=-key").context["page"].rows
    assert [row.name for row in by_name] == ["secret", "Science", "physics", "optics", "No project"]


@pytest.mark.parametrize("by", ["project", "tree", "cost_centre"])
def test_a_row_s_link_selects_that_row_s_hours(browse, by):
    browser = browse("viewer")
    rows = [row for row in browser.get(f"/usage/?{MARCH}&by={by}").context["page"].rows if row.link]
    totals = [browser.get(f"/usage/{row.link}").context["total"].gpu_hours for row in rows]
    assert totals == [row.line.gpu_hours for row in rows] != []
    assert by == "cost_centre" or {browser.get(row.page).status_code for row in rows} == {200}


def all_that_they_read(browser, api):
    for query in ("", "&project=secret", "&project=Science", "&owner=zelda", "&person=zelda", "&cost_centre=CC-secret"):
        yield from (table(browser.get(f"/usage/usage.csv?{MARCH}&by={by}{query}")) for by in ("tree", "run"))
    yield from (api.get(f"usage?{MARCH}&by={by}") for by in GROUPINGS)
    for by in ("owner", "tree"):
        yield words(browser.get(f"/usage/?{MARCH}&by={by}"))
    yield re.findall("<option.*?>", browser.get("/usage/").text), words(browser.get("/statements/"))
    for month in ("2024-03", "2024-06"):
        yield words(browser.get(f"/statements/{month}/"))
        for query in ("", "?project=secret", "?tree=Science", "?cost_centre=CC-secret"):
            yield api.get(f"statements/{month}{query}"), api.get(f"statements/{month}/jobs{query}")
            yield words(browser.get(f"/statements/{month}/project/{query}"))
            yield from (table(browser.get(f"/statements/{month}/{part}.csv{query}")) for part in ("lines", "jobs"))


@pytest.mark.parametrize("way", ["named", "coordinator"])
def test_nothing_that_a_lead_reads_depends_on_other_projects(lena, way, admin, store, browse, api_of):
    make_lead(lena, "physics", cloud(), way)
    close(admin, "2024-03")
    browser, api = browse("researcher", "lena"), api_of("researcher", "lena")
    before = list(all_that_they_read(browser, api))
    assert "zelda" not in str(before) and "bob" in str(before)
    for name, start in (("7", "2024-02-10"), ("8", "2024-03-11"), ("9", "2024-04-10")):
        store(past(name, f"{start} 10:00", f"{start} 11:00", project="hidden", owner="bob"))
        store(past(f"1{name}", f"{start} 10:00", f"{start} 11:00", project="secret", owner="yves"))
    state_project("hidden", parent="Science", cost_centre="CC-hidden")
    if way == "coordinator":
        store(past("20", project="optics", owner="yves"), provider="pods")
    assert list(all_that_they_read(browser, api)) == before


@pytest.mark.both_databases
@pytest.mark.parametrize("way", WAYS)
def test_a_lead_sees_their_members_and_a_coordinator_their_provider_s_part(lena, way, store, browse, api_of):
    make_lead(lena, "physics", cloud(), way)
    store(past("6", project="secret", owner="lena"), past("7", project="physics", owner="lena"))
    store(running("8", "2024-06-15 11:00", project="optics", owner="bob"), running("9", project="secret"))
    api, whole = api_of("researcher", "lena"), way != "coordinator"

    def seen(by):
        return {item["key"]: item["gpu_hours"] for item in api.items(f"usage?from=2024-03-01&by={by}")}

    assert seen("owner") == {"alice": 2, "bob": 5, "lena": 4} | ({"carol": 8} if whole else {})
    assert seen("tree") == {"physics": 9 + 8 * whole, "optics": 5 + 8 * whole, "secret": 2}
    assert seen("month") == {"2024-03": 10 + 8 * whole, "2024-06": 1}
    assert seen("owner&mine=true") == {"lena": 4}
    browser = browse("researcher", "lena")
    rows = [row for by in ("owner", "tree") for row in browser.get(f"/usage/?{MARCH}&by={by}").context["page"].rows]
    assert {browser.get(row.page).status_code for row in rows if row.name != "secret"} == {200}
    for path in (f"/usage/?{MARCH}", "/statements/2024-03/", "/statements/2024-03/project/?tree=physics"):
        page = words(browser.get(path))
        assert "only the projects that you lead" in page and ("your accounts at cloud" in page) != whole


def told_of_budgets():
    User.objects.update(email="someone@example.org")
    with override_settings(EMAIL_HOST="127.0.0.1"):  # the messages are only stored
        evaluation.evaluate()
    return Counter(Delivery.objects.filter(alert__kind="budget").values_list("user__username", flat=True))


def budget_alerts(api):
    return [item for item in api.items("alerts") if item["kind"] == "budget"]


def test_a_budget_counts_all_that_rolls_up_and_its_leads_see_it_and_are_told(lena, person, admin, api_of):
    make_lead(lena, "Science")
    make_lead(person("researcher", "child"), "optics")
    make_lead(person("researcher", "coordinator"), "physics", cloud(), "coordinator")
    make_lead(person("researcher", "other"), "secret")
    for name in ("Science", "physics", "optics-ns"):
        reply = admin.post("budgets", {"project": name, "gpu_hours": 12} | IN_MARCH)
        assert reply.json()["notices"] == []
    assert admin.post("budgets", {"project": "optics", "gpu_hours": 1} | IN_MARCH).status_code == 422
    assert [status.used for status in budget_statuses()] == [14, 14, 12]
    names = ("lena", "child", "coordinator", "other")
    assert [len(api_of("researcher", name).items("budgets")) for name in names] == [3, 1, 0, 0]
    assert told_of_budgets() == {"lena": 3, "child": 1}
    assert [len(budget_alerts(api_of("researcher", name))) for name in names] == [3, 1, 0, 0]
    remove_lead(lena)
    assert api_of("researcher", "lena").items("budgets") == budget_alerts(api_of("researcher", "lena")) == []


def test_a_coordinator_of_all_of_a_project_is_told_of_its_budget(lena):
    make_lead(lena, "secret", cloud(), "coordinator")
    Budget.objects.create(project="secret", gpu_hours=1, **IN_MARCH)
    assert told_of_budgets() == {"lena": 1}


def test_a_lead_whom_single_sign_on_has_turned_away_is_not_told_of_a_budget(lena):
    make_lead(lena, "secret")
    lena.uses_sso = lena.sso_refused = True
    lena.save()
    Budget.objects.create(project="secret", gpu_hours=1, **IN_MARCH)
    assert told_of_budgets() == {}


@pytest.mark.both_databases
def test_closing_freezes_projects_and_cost_centres_and_changing_them_adjusts_nothing(admin, browse):
    def read():
        queries = ("", "?tree=science", "?tree=optics", "?cost_centre=cc-1", "?cost_centre=", "/jobs?tree=physics")
        return [admin.items(f"statements/2024-03{query}") for query in queries]

    draft = read()
    assert [(item["project"], item["belongs_to"], item["cost_centre"]) for item in draft[0]] == [
        ("", "", ""),
        ("optics", "optics", "CC-1"),
        ("optics-ns", "optics", "CC-1"),
        ("physics", "physics", "CC-1"),
        ("secret", "secret", "CC-secret"),
    ]
    assert [len(items) for items in draft[1:]] == [3, 2, 3, 1, 3]
    close(admin, "2024-03")
    assert billed(admin, "2024-03?tree=optics-ns") == [("optics", 5.33), ("optics-ns", 10.67)]
    assert billed(admin, "2024-03?project=physics") == [("physics", 2.67)]
    state_project("optics-ns", joined_to="secret")
    state_project("physics", parent="", cost_centre="CC-2")
    frozen = read()
    assert frozen[:-1] == draft[:-1] and sorted(map(str, frozen[-1])) == sorted(map(str, draft[-1]))
    assert billed(admin, "2024-06") == []
    for part in ("lines", "jobs"):
        rows = table(admin.client.get(f"/api/v1/statements/2024-03/{part}.csv?tree=Science"))
        assert sum(Decimal(row["cost"]) for row in rows) == Decimal("18.67")
        assert {tuple(row.items())[-1] for row in rows} == {("cost_centre", "CC-1")}
    page = browse("viewer").get("/statements/2024-03/")
    assert [(row["name"], row["costs"]) for row in page.context["centres"]] == [
        ("CC-1", ["18.67 EUR"]),
        ("CC-secret", ["21.33 EUR"]),
        ("", ["42.67 EUR"]),
    ]
    assert [(row["name"], row["depth"]) for row in page.context["branches"]] == [
        ("Science", 0),
        ("physics", 1),
        ("optics", 2),
    ]


@pytest.mark.both_databases
def test_an_adjustment_goes_where_its_month_was_billed(lena, admin, api_of, store, browse):
    def jobs(query):
        rows = table(admin.client.get(f"/api/v1/statements/2024-06/jobs.csv?{query}"))
        return [(row["job"], row["cost_centre"]) for row in rows if row["job"]]

    make_lead(lena, "Science")
    close(admin, "2024-03")
    state_project("optics", parent="secret")
    store(past("6", project="optics", gpus=3), past("7", "2024-06-10 10:00", "2024-06-10 12:00", project="optics"))
    api = api_of("researcher", "lena")
    for query in ("cost_centre=CC-1", "tree=Science"):
        assert (billed(admin, f"2024-06?{query}"), jobs(query)) == ([("optics", 8)], [("6", "CC-1")])
    assert (billed(admin, "2024-06?tree=secret"), jobs("tree=secret")) == ([("optics", 2.67)], [("7", "CC-secret")])
    assert jobs("") == [("7", "CC-secret"), ("6", "CC-1")]
    assert "Cost centre CC-1" in words(browse("admin").get("/statements/2024-06/project/?project=optics"))
    assert billed(api, "2024-06?tree=Science") == [("(others)", 8)]
    close(admin, "2024-04")
    assert billed(admin, "2024-04?cost_centre=CC-1") == [("optics", 8)]
    assert (billed(api, "2024-04?tree=Science"), billed(api, "2024-06?tree=Science")) == ([("(others)", 8)], [])


def test_a_deleted_provider_s_refund_reaches_the_cost_centre_that_paid(admin, store):
    store(past("6", project="lasers", gpus=3), provider="pods")
    list_project(Provider.objects.get(name="pods"), "lasers", parent="secret")
    close(admin, "2024-03")
    Provider.objects.filter(name="pods").delete()
    list_project(cloud(), "secret")
    assert billed(admin, "2024-06?cost_centre=CC-secret") == billed(admin, "2024-06?tree=secret") == [("lasers", -8)]


def test_a_cost_centre_that_changed_since_the_review_is_shown_again(browse):
    browser, path = browse("admin"), "/statements/2024-03/close/"
    reviewed = {"reviewed": browser.get(path).context["reviewed"]}
    state_project("physics", cost_centre="CC-2")
    assert "Not closed yet" in words(browser.post(path, reviewed))


def test_a_month_that_was_closed_before_projects_rolls_up_as_they_stand(admin, browse):
    close(admin, "2024-03")
    shares = sorted(row[1:] for row in LineShare.objects.values_list())
    StatementLine.objects.update(within=None, cost_centre="")
    LineShare.objects.all().delete()
    import_module("jobs.usage.migrations.0013_projects_and_people").sum_shares(apps, None)
    assert sorted(row[1:] for row in LineShare.objects.values_list()) == shares
    items = admin.items("statements/2024-03?tree=Science")
    assert [(item["belongs_to"], item["cost_centre"]) for item in items] == [("", "")] * 3
    assert "as projects stand today" in words(browse("viewer").get("/statements/2024-03/project/?tree=Science"))


@pytest.mark.both_databases
@pytest.mark.parametrize("way", ["named", "coordinator"])
def test_a_lead_s_statements_equal_the_admin_s_and_read_no_jobs(lena, way, admin, api_of, store, monkeypatch):
    state_project("optics-ns", joined_to="")
    make_lead(lena, "physics", cloud(), way)
    chance, api, months = random.Random(3), api_of("researcher", "lena"), [f"2024-0{n}" for n in range(2, 7)]
    for closing in chance.sample(months[:4], 4):
        for number in chance.sample(range(20), 10):
            start, names = f"{months[number % 4]}-10 10:", ["physics", "optics", "secret"]
            about = {"project": chance.choice(names), "owner": chance.choice(["lena", "bob"]), "accounted": True}
            store(past(f"n{number}", f"{start}00", f"{start}{chance.randrange(1, 60):02}", **about))
        for _ in ("draft", "closed"):
            with monkeypatch.context() as patch:
                for name in ("itemised", "_unpacked"):
                    patch.setattr(statements, name, None)
                for month in months:
                    whole = admin.get(f"statements/{month}?tree=physics")
                    assert api.get(f"statements/{month}?tree=physics") == whole
                    assert [it for it in api.items(f"statements/{month}") if it["project"] != "secret"] == whole[
                        "items"
                    ]
            admin.post(f"statements/{closing}/close")
    assert StatementLine.objects.filter(project="optics").count() > 4


def test_a_coordinator_s_statement_leaves_out_a_namesake_at_another_provider(lena, admin, api_of, store):
    def costs(query):
        return Counter({(item["project"], item["adjusts"]): item["cost"] for item in api.items(f"statements/{query}")})

    make_lead(lena, "secret", cloud(), "coordinator")
    store(past("6", project="secret"), provider="pods")
    api = api_of("researcher", "lena")
    assert costs("2024-03") == {("secret", None): 21.33}
    close(admin, "2024-03")
    assert costs("2024-03") == costs("2024-03?tree=secret") == {("secret", None): 21.33}
    store(past("7", project="secret", gpus=3), provider="pods")
    assert costs("2024-06") == {}
    store(past("8", project="secret"))
    assert costs("2024-06") == {("secret", "2024-03"): 2.67}
    close(admin, "2024-04")
    assert (costs("2024-04"), costs("2024-06")) == ({("secret", "2024-03"): 2.67}, {})
    Provider.objects.filter(name="pods").delete()
    list_project(cloud(), "secret")
    assert (costs("2024-03"), costs("2024-06")) == ({("secret", None): 21.33}, {})
    assert [item["job"] for item in api.items("statements/2024-03/jobs")] == ["4"]


def test_a_project_that_has_left_stays_in_its_old_parent_s_total_without_its_name(lena, admin, api_of, browse):
    make_lead(lena, "Science")
    close(admin, "2024-03")
    state_project("optics", parent="secret")
    api, query = api_of("researcher", "lena"), "statements/2024-03?tree=Science"
    assert billed(api, "2024-03?tree=Science") == [("physics", 2.67), ("(others)", 16)]
    assert api.get(query)["total_cost"] == admin.get(query)["total_cost"]
    browser = browse("researcher", "lena")
    rows = table(browser.get("/statements/2024-03/jobs.csv?tree=Science"))
    assert sum(Decimal(row["cost"]) for row in rows) == Decimal("18.67")
    page = browser.get("/statements/2024-03/project/?tree=Science")
    assert "Projects that have left" in page.text and "optics" not in page.text + str(rows)


def test_a_named_lead_keeps_what_a_deleted_provider_billed(lena, admin, api_of):
    make_lead(lena, "optics")
    close(admin, "2024-03")
    Provider.objects.filter(name="pods").delete()
    list_project(cloud(), "optics")
    api = api_of("researcher", "lena")
    for route in ("2024-03", "2024-03/jobs", "2024-06", "2024-06/jobs"):
        assert api.items(f"statements/{route}") == admin.items(f"statements/{route}?tree=optics") != []
