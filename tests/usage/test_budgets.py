from datetime import timedelta

import pytest

from fleet.models import Identity, Provider
from jobs.usage.budgets import standings
from jobs.usage.models import Budget
from tests.usage.conftest import at, past

NOW = at("2024-04-03 10:00")  # a Wednesday; noon in Berlin, where the clocks went forward on the Sunday before


@pytest.fixture(autouse=True)
def clock(monkeypatch, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    monkeypatch.setattr("django.utils.timezone.now", lambda: NOW)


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
    assert [(item.subject, item.scope, item.user_id, item.used, item.share) for item in standings()] == [
        ("alice", "person", alice.pk, 3, 0.3),
        ("bob", "person", bob.pk, 8, 0.8),
        ("vision", "project", None, 31, 3.1),
    ]


def test_periods_follow_the_local_calendar_and_running_jobs_count(script, poll):
    script.jobs = [past("1", "2024-03-01 00:00", None, "running", listed=True, project="vision", gpus=2)]
    poll()
    for period, limit in (("day", 20), ("week", 200), ("month", 2000)):
        Budget.objects.create(project="vision", period=period, gpu_hours=limit)
    assert [(item.period_start, item.resets_at, item.used, item.forecast) for item in standings()] == [
        (at("2024-04-02 22:00"), at("2024-04-03 22:00"), 24, 48),
        (at("2024-03-31 22:00"), at("2024-04-07 22:00"), 120, 336),
        (at("2024-03-31 22:00"), at("2024-04-30 22:00"), 120, 1440),
    ]
    assert [item.runs_out_at for item in standings()] == [None, NOW + timedelta(hours=40), None]
    assert script.calls == []  # it stops nothing
