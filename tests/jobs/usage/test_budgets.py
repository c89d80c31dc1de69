import re
from datetime import date, timedelta

import pytest

from dashboard.alerts import evaluation
from dashboard.alerts.models import Alert
from dashboard.wall.panels import Scope, quotas_panel
from fleet.models import Identity, Provider
from fleet.polling.freshness import freshness
from jobs.usage import budgets
from jobs.usage.budgets import budget_statuses
from jobs.usage.models import Budget, Price
from jobs.usage.reports import NotReady
from tests.jobs.usage.helpers import at, past, running
from tests.support.scripted import quota
from tests.support.web import form_values, words

NOW = at("2024-04-03 10:00")  # a Wednesday; noon in Berlin, where the clocks went forward on the Sunday before


@pytest.fixture(autouse=True)
def clock(monkeypatch, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    monkeypatch.setattr("django.utils.timezone.now", lambda: NOW)


@pytest.mark.both_databases
def test_a_person_s_budget_spans_their_names_and_no_one_else_s(add_script, store, person):
    add_script("hub", same_usernames=False)
    add_script("other")
    alice, bob = person("researcher", "alice"), person("researcher", "bob")
    hub, other = (Provider.objects.get(name=name) for name in ("hub", "other"))
    Identity.objects.create(provider=hub, username="a.smith", user=alice)
    Identity.objects.create(provider=other, username="alice", user=bob)
    names = [("cloud", "alice"), ("hub", "a.smith"), ("hub", "alice"), ("other", "alice"), ("cloud", "a.smith")]
    for power, (provider, owner) in enumerate(names):
        job = past(str(power), "2024-04-02 08:00", "2024-04-02 09:00", owner=owner, gpus=2**power, project="vision")
        store(job, provider=provider)
    for fields in ({"user": alice}, {"user": bob}, {"project": "vision"}):
        Budget.objects.create(gpu_hours=10, **fields)
    assert [
        (item.budget.subject, item.budget.scope, item.budget.user_id, item.used, item.share)
        for item in budget_statuses()
    ] == [
        ("alice", "person", alice.pk, 3, 0.3),
        ("bob", "person", bob.pk, 8, 0.8),
        ("vision", "project", None, 31, 3.1),
    ]


def test_periods_follow_the_local_calendar_and_running_jobs_count(script, poll):
    script.jobs = [past("1", "2024-03-01 00:00", None, "running", listed=True, project="vision", gpus=2)]
    poll()
    for period, limit in (("day", 20), ("week", 200), ("month", 2000)):
        Budget.objects.create(project="vision", period=period, gpu_hours=limit)
    assert [(item.period_start, item.period_end, item.used, item.forecast) for item in budget_statuses()] == [
        (at("2024-04-02 22:00"), at("2024-04-03 22:00"), 24, 48),
        (at("2024-03-31 22:00"), at("2024-04-07 22:00"), 120, 336),
        (at("2024-03-31 22:00"), at("2024-04-30 22:00"), 120, 1440),
    ]
    assert [item.runs_out_at for item in budget_statuses()] == [None, NOW + timedelta(hours=40), None]
    assert script.calls == []  # it stops nothing


def test_budgets_show_beside_the_providers_quotas(script, poll, browse, api, person):
    script.jobs = [past("1", "2024-03-01 00:00", None, "running", listed=True, project="vision", gpus=2)]
    script.quotas = [quota("own", limit=4, used=1)]
    poll()
    Budget.objects.create(project="vision", period="week", gpu_hours=200)
    Budget.objects.create(user=person("researcher", "alice"), period="day", gpu_hours=20)
    Budget.objects.create(project="nlp", gpu_hours=50)
    alice = browse("researcher", "alice")
    page = words(alice.get("/quotas/"))
    assert (
        "Over by 4.0 GPU-hours 24.0 20 GPU-hours 48" in page
        and "week 60% used · 80.0 GPU-hours left 120.0 200 GPU-hours 336" in page
    )
    assert [row.item.budget.subject for row in alice.get("/").context["quotas"]] == ["alice", "vision"]
    assert "Budget per week 120.0 of 200" in words(alice.get("/"))
    items, cursor = [], ""
    while cursor is not None:
        reply = api.get(f"quotas?limit=1&cursor={cursor}")
        items, cursor = items + reply["items"], reply["next"]
    assert items == api.items("quotas")
    assert [(item["provider"], item["limit"], item["used"], item["forecast"]) for item in items] == [
        ("cloud", 4, 1, None),
        (None, 200, 120, 336),
        (None, 20, 24, 48),
        (None, 50, 0, 0),
    ]
    assert [len(api.items(f"quotas?{query}")) for query in ("provider=cloud", "q=nlp")] == [1, 1]


def test_a_stale_provider_leaves_a_budget_without_a_forecast(script, poll, api, monkeypatch):
    script.jobs = [past("1", "2024-04-03 08:00", None, "running", listed=True, project="vision")]
    poll()
    Budget.objects.create(project="vision", gpu_hours=10)
    monkeypatch.setattr("django.utils.timezone.now", lambda: NOW + timedelta(hours=5))
    (item,) = api.items("quotas")
    assert (item["used"], item["stale"], item["forecast"], item["runs_out_at"]) == (2, True, None, None)


def grant(first, last, **fields):
    days = {"first_day": date.fromisoformat(first), "last_day": date.fromisoformat(last)}
    return Budget.objects.create(period="dates", **{"project": "Vision"} | days | fields)


@pytest.fixture
def two_gpus(script, poll):
    """Alice has held them for the project `vision` since March, at 1.50 EUR each."""
    script.jobs = [past("1", "2024-03-01 00:00", None, "running", listed=True, project="vision", gpus=2)]
    poll()
    Price.objects.create(model="a100", per_hour=1.5, currency="EUR")


@pytest.mark.both_databases
def test_a_grant_counts_its_own_days_and_is_forecast_to_its_end(two_gpus, api):
    grant("2024-03-04", "2024-03-05", gpu_hours=100)
    grant("2024-04-01", "2024-04-10", money=360, currency="EUR")
    grant("2024-04-04", "2024-12-31", gpu_hours=100)
    assert [(it["phase"], it["gpu_hours"], it["unit"], it["used"], it["forecast"]) for it in api.items("budgets")] == [
        ("ended", 100, "GPU-hours", 96, None),
        ("running", None, "EUR", 180, pytest.approx(720)),
        ("not begun", 100, "GPU-hours", 0, None),
    ]
    [status], [item] = budget_statuses(), api.items("quotas")
    assert status.runs_out_at == NOW + timedelta(hours=60)
    assert (item["unit"], item["limit"], item["resets_at"]) == ("EUR", 360, None)


def test_a_budget_in_money_says_what_it_leaves_out(store, browse):
    Price.objects.create(model="a100", per_hour=2, currency="EUR")
    Price.objects.create(model="h100", per_hour=5, currency="USD")
    for model in ("a100", "h100", "l4"):
        store(past(model, "2024-04-02 08:00", "2024-04-02 11:00", project="vision", gpu_model=model))
    Budget.objects.create(project="vision", money=10, currency="EUR")
    page = words(browse("viewer").get("/budgets/"))
    assert "4.00 EUR left Without 3.0 GPU-hours that have no price Without 15.0 USD, which is another currency" in page


def test_the_list_of_budgets_has_pages_with_the_running_and_fullest_first(store, browse, monkeypatch):
    monkeypatch.setattr("dashboard.billing.budgets.PAGE_SIZE", 2)
    store(past("1", "2024-04-02 08:00", "2024-04-02 11:00", project="vision"))
    ended = grant("2024-04-01", "2024-04-02", gpu_hours=1)
    idle, used = (Budget.objects.create(project=name, gpu_hours=10) for name in ("speech", "vision"))
    pages = [browse("viewer").get(f"/budgets/?page={number}").text for number in (1, 2, 3)]
    assert [re.findall(r'id="budget-(\d+)"', page) for page in pages] == [
        [str(used.pk), str(idle.pk)],
        [str(ended.pk)],
        [str(ended.pk)],
    ]
    assert 'href="?page=2"' in pages[0]


def test_alerts_and_walls_word_money_and_dates_and_leave_out_ended_grants(two_gpus, person):
    alice = person("researcher", "alice")
    grant("2024-04-01", "2024-04-10", money=200, currency="EUR")
    grant("2024-03-04", "2024-03-05", gpu_hours=1)
    evaluation.evaluate()
    alert = Alert.objects.get(kind="budget")
    assert alert.title == "Budget at 90%: project Vision, from 2024-04-01 to 2024-04-10"
    assert alert.detail.startswith("180.00 of 200.00 EUR spent.") and list(alert.people.all()) == [alice]

    def wall(everything, hide_names):
        rows = quotas_panel(Scope(freshness(), everything, hide_names))["rows"]
        return [(row["title"], row["percent"], row["left"], row["unit"]) for row in rows]

    assert (wall(True, False), wall(True, True)) == ([("Vision", 90, 20, "EUR")], [("One project", 90, 20, "EUR")])
    assert wall(False, False) == []


@pytest.mark.both_databases
def test_under_privacy_a_member_sees_the_project_s_budget_whatever_its_case(store, api_of, settings):
    settings.PRIVATE_JOBS = True
    store(past("1", "2024-04-03 08:00", "2024-04-03 09:00", project="ökologie"))
    for name in ("ÖKOLOGIE", "secret"):
        Budget.objects.create(project=name, gpu_hours=5)
    assert [(it["project"], it["used"]) for it in api_of("researcher", "alice").items("budgets")] == [("ÖKOLOGIE", 1)]
    assert api_of("researcher", "bob").items("budgets") == []


def test_use_is_not_known_while_the_ledger_cannot_be_read(two_gpus, browse, api, monkeypatch):
    def not_ready(*days, **names):
        raise NotReady("Later.")

    Budget.objects.create(project="vision", gpu_hours=1)
    evaluation.evaluate()
    monkeypatch.setattr(budgets, "spending", not_ready)
    evaluation.evaluate()
    assert Alert.objects.get(kind="budget").resolved_at is None
    assert [(item["used"], item["remaining"]) for item in api.items("quotas")] == [(None, None)]
    assert all("Not known until" in words(browse("researcher", "alice").get(path)) for path in ("/", "/budgets/"))


def test_a_name_that_no_job_has_had_is_saved_only_after_a_notice(two_gpus, browse):
    admin, budget = browse("admin"), {"project": "VISION", "gpu_hours": "100", "period": "week"}
    assert '<option value="vision">' in admin.get("/budgets/add/").text
    assert admin.post("/budgets/add/", budget).status_code == 302
    shown = admin.post("/budgets/add/", budget | {"project": "vison"})
    assert "No job has had the project name “vison”. Nearest: vision." in words(shown)
    assert "“visoin”" in words(admin.post("/budgets/add/", form_values(shown) | {"project": "visoin"}))
    assert admin.post("/budgets/add/", form_values(shown)).status_code == 302
    assert [budget.project for budget in Budget.objects.order_by("pk")] == ["vision", "vison"]
    assert words(admin.get("/budgets/")).count("No job has had this name") == 1


@pytest.mark.both_databases
def test_the_api_adds_changes_and_removes_budgets_and_refuses_bad_ones(api_of):
    api, budget = api_of("admin"), {"project": "Größe", "gpu_hours": 100}
    added = api.post("budgets", budget).json()
    assert (added["period"], added["notices"]) == ("month", ["No job has had the project name “Größe”."])
    for change, cause in (
        ({"project": "GRÖSSE"}, "already has a budget"),
        ({"project": None}, "either a person or a project"),
        ({"person": "admin"}, "either a person or a project"),
        ({"project": None, "person": "nobody"}, "Nobody has this username"),
        ({"gpu_hours": 0}, "between 0.01"),
        ({"gpu_hours": "inf"}, "gpu_hours"),
        ({"money": 5, "currency": "EUR"}, "either GPU-hours or money"),
        ({"gpu_hours": None, "money": 5}, "needs a currency"),
        ({"first_day": "2024-05-01"}, "the last day"),
        ({"first_day": "2024-05-01", "last_day": "2024-04-30"}, "ends before it begins"),
        ({"first_day": "2024-05-01", "last_day": "9999-12-31"}, "between 2000-01-01"),
        ({"first_day": "2024-05-01", "last_day": "2024-05-01", "period": "week"}, "period 'dates'"),
    ):
        reply = api.post("budgets", budget | change)
        assert reply.status_code == 422 and cause in reply.json()["detail"], change
    namesake = Budget.objects.create(project="größe", gpu_hours=1)  # as 0.1.0 allowed
    assert api.post(f"budgets/{namesake.pk}", {"gpu_hours": 2}).json()["gpu_hours"] == 2
    change = {"gpu_hours": None, "money": 9.5, "currency": "eur", "first_day": "2024-05-01", "last_day": "2024-05-01"}
    changed = api.post(f"budgets/{added['id']}", change).json()
    assert [changed[name] for name in ("project", "money", "unit", "period")] == ["Größe", 9.5, "EUR", "dates"]
    assert api.post("budgets", {"person": "admin", "gpu_hours": 1, "period": "day"}).json()["person"] == "admin"
    assert api.post(f"budgets/{added['id']}/remove").status_code == 204 and Budget.objects.count() == 2


def test_a_project_s_running_jobs_count_beside_a_person_s_budget(script, poll, person):
    script.jobs = [running(owner, "2024-04-03 08:00", owner=owner, project="vision") for owner in ("alice", "bob")]
    poll()
    Budget.objects.create(user=person("researcher", "alice"), gpu_hours=10)
    Budget.objects.create(project="vision", gpu_hours=10)
    assert [status.used for status in budget_statuses()] == [2, 4]
