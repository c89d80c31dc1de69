from datetime import timedelta

import pytest

from fleet.models import Identity, Provider
from jobs.usage.budgets import budget_statuses
from jobs.usage.models import Budget
from tests.jobs.usage.helpers import at, past
from tests.support.scripted import quota
from tests.support.web import words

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
    assert [(item.subject, item.scope, item.user_id, item.used, item.share) for item in budget_statuses()] == [
        ("alice", "person", alice.pk, 3, 0.3),
        ("bob", "person", bob.pk, 8, 0.8),
        ("vision", "project", None, 31, 3.1),
    ]


def test_periods_follow_the_local_calendar_and_running_jobs_count(script, poll):
    script.jobs = [past("1", "2024-03-01 00:00", None, "running", listed=True, project="vision", gpus=2)]
    poll()
    for period, limit in (("day", 20), ("week", 200), ("month", 2000)):
        Budget.objects.create(project="vision", period=period, gpu_hours=limit)
    assert [(item.period_start, item.resets_at, item.used, item.forecast) for item in budget_statuses()] == [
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
    assert "Over by 4.0 GPU-hours 24.0 20 48" in page and "Week 80.0 GPU-hours left 120.0 200 336" in page
    assert [row.item.subject for row in alice.get("/").context["quotas"]] == ["alice", "vision"]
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


@pytest.mark.both_databases
def test_an_admin_sets_a_budget_and_bad_ones_are_refused(browse, person):
    admin, budget = browse("admin"), {"user": "", "project": "vision", "gpu_hours": "100", "period": "week"}
    assert admin.post("/admin/usage/budget/add/", budget).status_code == 302
    for change, cause in (
        ({}, "already has a budget"),
        ({"project": ""}, "either a person or a project"),
        ({"user": person("admin").pk}, "either a person or a project"),
        ({"gpu_hours": "0"}, "between 0.01"),
    ):
        assert cause in words(admin.post("/admin/usage/budget/add/", budget | change))
    assert Budget.objects.count() == 1
