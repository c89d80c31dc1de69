from datetime import date

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.billing import changes
from dashboard.billing.prices import price_rows
from fleet import catalog
from fleet.models import AuditEntry, GpuSpelling
from jobs.usage.models import Price
from jobs.usage.prices import Prices
from tests.jobs.usage.helpers import at, past, usage
from tests.support.web import form_values, words

SXM = "NVIDIA-A100-SXM4-80GB"
A100 = {"model": "A100", "per_hour": 2, "currency": "EUR"}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr("django.utils.timezone.now", lambda: at("2024-06-10 12:00"))


@pytest.fixture
def jobs(store):
    """Two GPU-hours in March, two early in June, and two today."""
    for day in ("2024-03-10", "2024-06-02", "2024-06-10"):
        store(past(day, f"{day} 08:00", f"{day} 10:00"))


def costs():
    return [line.cost.get("EUR") for line in usage("day").values()]


def rate(model, partition="", qos="", day="2024-06-10"):
    found = Prices().rate(model, partition, qos, date.fromisoformat(day).toordinal())
    return found and found[1]


def test_the_most_specific_price_wins_however_old_it_is(db):
    scopes = [{"partition": "Dev", "qos": "low"}, {"qos": "LOW"}, {"partition": "dev"}, {"model": "A100 80GB"}, {}]
    for number, scope in enumerate(scopes, 1):
        Price.objects.create(**A100 | scope | {"per_hour": number, "since": date(2024, number, 1)})
    assert [rate(SXM, *job) for job in (("DEV", "Low"), ("main", "low"), ("dev", "high"), ("main", ""))] == [1, 2, 3, 4]
    assert [rate(name) for name in ("a100", "A100 40GB", "a100_1g.5gb", "h100", "a100, h100", "")] == [
        5,
        5,
        5,
        *[None] * 3,
    ]
    assert [rate("a100", day=day) for day in ("2024-04-30", "2024-05-01")] == [None, 5]


def test_a_price_from_0_1_0_keeps_its_spelling_until_one_for_the_model_follows(db):
    for model, per_hour, since in (("a100", 2, None), (SXM, 3, None), ("nvidia_a100", 4, date(2024, 3, 1))):
        Price.objects.create(model=model, per_hour=per_hour, currency="EUR", since=since, one_spelling=True)
    Price.objects.create(**A100 | {"per_hour": 5, "since": date(2024, 6, 1)})
    spellings = ("a100", SXM, "nvidia_a100", "A100 40GB")
    assert [rate(name, day="2024-05-31") for name in spellings] == [2, 3, 4, None]
    assert [rate(name) for name in spellings] == [5, 3, 5, 5]
    assert [row.state for row in price_rows(Prices())] == ["past", "in force", "past", "in force"]


def test_a_change_starts_today_and_leaves_the_past(jobs, browse, api_of):
    admin = browse("admin")
    Price.objects.create(**A100)
    [row] = admin.get("/prices/").context["in_force"]
    form = form_values(admin.get(f"/prices/add/?{row.change_query}"))
    assert (form["per_hour"], form["valid_from"]) == ("2", "2024-06-10")
    for _ in range(2):  # the second is the same day's again, so it is not saved unasked
        admin.post("/prices/add/", form | {"per_hour": "3"})
    assert admin.post("/prices/add/", form | {"per_hour": "4", "valid_from": "2024-07-01"}).status_code == 302
    assert costs() == [4, 4, 6]
    items = api_of("researcher").items("prices")
    assert [(it["model"], it["per_hour"], it["valid_from"], it["valid_until"], it["state"]) for it in items] == [
        ("A100", 2, None, "2024-06-09", "past"),
        ("A100", 3, "2024-06-10", "2024-06-30", "in force"),
        ("A100", 4, "2024-07-01", None, "coming"),
    ]
    page = words(browse("researcher").get("/prices/"))
    assert "3.00 EUR 10 Jun 2024 30 Jun 2024" in page and "Withdraw" not in page


@pytest.mark.both_databases
def test_a_price_for_the_past_shows_what_moves_and_waits_to_be_confirmed(jobs, browse):
    admin = browse("admin")
    assert "4.0 GPU-hours Set its price" in words(admin.get("/prices/"))
    shown = admin.post("/prices/add/", A100 | {"from_the_beginning": "on"})
    assert "2024-03 No price 4.00 EUR 2024-06 No price 4.00 EUR" in words(shown) and not Price.objects.exists()
    assert "No price 40.00 EUR" in words(admin.post("/prices/add/", form_values(shown) | {"per_hour": "20"}))
    assert admin.post("/prices/add/", form_values(shown)).status_code == 302
    shown = admin.post("/prices/add/", A100 | {"per_hour": 5, "valid_from": "2024-06-01"})
    assert "2024-06 4.00 EUR 10.00 EUR" in words(shown) and "2024-03" not in words(shown)
    admin.post("/prices/add/", form_values(shown))
    assert costs() == [4, 10, 10]
    withdraw = f"/prices/{Price.objects.latest('pk').pk}/withdraw/"
    assert "2024-06 10.00 EUR 4.00 EUR" in words(admin.post(withdraw)) and costs() == [4, 10, 10]
    admin.post(withdraw, {"confirmed": "yes"})
    assert costs() == [4, 4, 4]
    assert [entry.verb for entry in AuditEntry.objects.filter(target_type="price").order_by("pk")] == [
        "add",
        "add",
        "remove",
    ]


def test_the_later_of_two_on_one_day_counts_until_it_is_withdrawn(jobs, api_of):
    api, march = api_of("admin"), A100 | {"valid_from": "2024-03-01"}
    first, again = (api.post("prices", march).json() for _ in range(2))
    assert first["id"] == again["id"] and first["moves"][0] == {"month": "2024-03", "before": {}, "after": {"EUR": 4}}
    second = api.post("prices", march | {"model": "nvidia_a100", "per_hour": 20, "currency": "eur"}).json()
    assert second["notices"] == ["It replaces 2.00 EUR, which was set for the same day."] and costs() == [40] * 3
    assert [item["state"] for item in api.items("prices")] == ["replaced", "in force"]
    assert api.post(f"prices/{second['id']}/withdraw", {}).status_code == 409
    assert api.post(f"prices/{second['id']}/withdraw", {"correct_past": True}).status_code == 200
    assert costs() == [4] * 3


def test_a_price_says_where_it_does_not_apply(jobs, api_of):
    api = api_of("admin")
    assert api.post("prices", A100 | {"model": SXM}).json()["notices"][-1].startswith("It covers only")
    assert api.post("prices", A100 | {"partition": "dev"}).json()["notices"] == [
        "No job has had the partition name “dev”."
    ]
    assert [text[:21] for text in api.post("prices", A100).json()["notices"]] == ["A more specific price"] * 2
    assert "“a1000”. Nearest: A100." in api.post("prices", A100 | {"model": "a1000"}).json()["notices"][0]
    assert [(it["memory_gib"], it["state"]) for it in api.items("prices")[:3]] == [
        (80, "in force"),
        *[(None, "in force")] * 2,
    ]


def test_bad_prices_are_refused_with_their_cause(api_of):
    api = api_of("admin")
    for change, cause in (
        ({"per_hour": -1}, "0 or more"),
        ({"per_hour": "NaN"}, "per_hour"),
        ({"per_hour": 1e30}, "12 digits"),
        ({"per_hour": 0.00001}, "4 decimal places"),
        ({"model": " "}, "model: This field is required"),
        ({"model": "a100_1g.5gb"}, "whole card"),
        ({"qos": "a\0"}, "Null characters"),
        ({"qos": "\ud800"}, "qos"),
        ({"valid_from": "1970-01-01"}, "between 2000-01-01"),
        ({"since": "2024-01-01"}, "since"),
    ):
        reply = api.post("prices", A100 | change)
        assert reply.status_code == 422 and cause in reply.json()["detail"], change
    assert not Price.objects.exists()


def test_mapping_a_spelling_to_a_size_narrows_no_price(db):
    GpuSpelling.objects.create(spelling="a100", name="A100", memory_gib=80)
    catalog.changed()
    Price.objects.create(**A100 | {"model": "A100 80GB", "per_hour": 3})
    Price.objects.create(**A100 | {"since": date(2024, 5, 1)})
    assert [rate(name) for name in ("a100", SXM, "A100 40GB")] == [3, 3, 2]
    assert [(row.memory_gib, row.state) for row in price_rows(Prices())] == [(80, "in force"), (None, "in force")]


def test_showing_what_moves_writes_nothing(jobs):
    """On SQLite, a write would lock out every action for as long as the report takes."""
    with CaptureQueriesContext(connection) as queries:
        assert changes.moves(Price(**A100))[0].after == {"EUR": 4}
    assert {query["sql"].split()[0] for query in queries} == {"SELECT"}


def test_a_price_from_the_middle_of_a_month_shows_the_whole_months_cost(jobs, store, api_of):
    Price.objects.create(**A100)
    store(past("later", "2024-03-20 08:00", "2024-03-20 10:00"))
    moves = api_of("admin").post("prices", A100 | {"per_hour": 5, "valid_from": "2024-03-15"}).json()["moves"]
    assert moves[0] == {"month": "2024-03", "before": {"EUR": 8}, "after": {"EUR": 14}}
