import csv
import io
import re

import msgspec
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from pytest import approx

from dashboard.api.capacity import CapacityList, EnergyList
from fleet.models import ChangeCounter
from jobs.capacity.metering import Cards
from jobs.capacity.models import EnergyDay, Meter, Tariff
from tests.jobs.capacity.helpers import job, list_jobs
from tests.support.node_polls import SETTINGS, at, node, see

MARCH = "from=2026-03-01&to=2026-03-05"


@pytest.fixture
def hpc(add_provider, monkeypatch):
    """Known from noon on 2 March. Its partition's name would be a formula, or markup."""
    monkeypatch.setattr(timezone, "now", lambda: at(100))
    provider = add_provider(SETTINGS, "hpc")
    for hour in (36, 100):
        see(provider, hour, node(partitions=("=<b>",)), node(name="n2", models=("h100",) * 4, partitions=("=<b>",)))
    list_jobs(provider, job(1, 0, 68, partition="=<b>", n1=4))
    return provider


def text_of(response):
    return " ".join(re.sub(r"<[^>]+>", "", response.text).split())


def rows_of(response):
    return list(csv.DictReader(io.StringIO(b"".join(response.streaming_content).decode("utf-8-sig"))))


def test_the_api_gives_what_its_schema_says_and_null_for_what_is_not_known(hpc, api_of):
    api = api_of("viewer")
    reply = api.get(f"capacity?{MARCH}&by=model")
    assert CapacityList.model_validate(reply).model_dump().keys() == reply.keys()
    assert CapacityList.model_validate(reply).model_dump()["items"] == reply["items"]
    assert {it["key"]: (it["installed_gpu_hours"], it["gpu_hours"]) for it in reply["items"]} == {
        "A100": (256, 272),
        "H100": (256, 0),
    }
    assert (reply["total"]["allocated_pct"], reply["nodes_known_since"]) == (approx(25), "2026-03-02T12:00:00Z")
    by_day = api.items(f"capacity?{MARCH}&by=day")
    assert [it["installed_gpu_hours"] for it in by_day] == [None, 96, 192, 192, 32]
    energy = api.get(f"capacity/energy?{MARCH}")
    assert EnergyList.model_validate(energy).model_dump()["total"] == energy["total"]
    assert energy["total"]["energy_kwh"] is None


def test_the_page_says_how_full_it_was_and_what_is_not_known_and_names_nobody(hpc, browse, settings):
    settings.PRIVATE_JOBS = True
    response = browse("viewer").get(f"/capacity/?{MARCH}&by=partition")
    text = text_of(response)
    assert "Jobs held 25% of the installed GPU time." in text
    assert "has known the nodes since 2 Mar 2026, 12:00" in text
    assert "Jobs held another 144" in text
    assert 'clip-path="url(#layer-unknown)"' in response.text
    assert not any(word in response.text for word in ("alice", "secret-plan", "=<b>"))


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ("from=2026-03-01&to=2026-03-01", 200, "How full it was is not known."),
        ("from=2026-02-01&to=2026-02-02", 200, "It has known the nodes since 2 Mar 2026."),
        ("from=2030-01-01", 200, "This period has not begun."),
        ("from=2000-01-01&to=2999-12-31", 200, "GPUs on average, each month"),
        ("model=T4&site=none", 200, "no such GPUs"),
        ("from=soon", 400, "is not a date"),
        ("from=2026-03-02&to=2026-03-01", 400, "ends before it begins"),
    ],
)
def test_other_periods(hpc, browse, query, status, words):
    response = browse("viewer").get(f"/capacity/?{query}")
    assert (response.status_code, words in text_of(response)) == (status, True)


def test_the_files_of_the_page_and_the_api_are_the_same_and_hold_no_formula(hpc, browse, api):
    [row] = rows_of(browse("viewer").get(f"/capacity/capacity.csv?{MARCH}&by=partition"))
    assert (row["partition"], row["installed_gpu_hours"], row["used_gpu_hours"]) == ("'=<b>", "512.0", "")
    assert rows_of(api.client.get(f"/api/v1/capacity.csv?{MARCH}&by=partition")) == [row]
    assert browse("viewer").get("/capacity/energy.csv?by=day").status_code == 400
    assert api.client.get("/api/v1/capacity?from=2026-03-02&to=2026-03-01").status_code == 422


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"site": "nowhere"}, "No provider is in such a site"),
        ({"pue": 0.9}, "between 1 and 5"),
        ({"pue": "NaN"}, "pue"),
        ({"per_kwh": -1, "currency": "EUR"}, "0 or more"),
        ({"per_kwh": 1}, "together"),
        ({"per_kwh": 1, "currency": "E\nR"}, "printable"),
        ({"co2_g_per_kwh": 2001}, "0 to 2,000"),
        ({"valid_from": "1999-01-01"}, "between 2000"),
    ],
)
def test_a_bad_tariff_is_refused(hpc, api_of, fields, words):
    response = api_of("admin").post("tariffs", {"site": "hpc"} | fields)
    assert (response.status_code, words in response.text, Tariff.objects.exists()) == (422, True, False)


def test_the_api_changes_a_past_days_tariff_only_when_told_to(hpc, api_of):
    admin, first = api_of("admin"), {"site": "hpc", "valid_from": "2026-01-01", "per_kwh": 0.2, "currency": "eur"}
    assert [admin.post("tariffs", first).status_code for _ in range(2)] == [201, 201]
    assert admin.post("tariffs", {"site": "hpc", "pue": 1.4}).json()["valid_from"] == "2026-03-05"
    assert admin.post("tariffs", first | {"per_kwh": 0.3}).status_code == 409
    assert admin.post("tariffs", first | {"valid_from": "2026-03-04"}).status_code == 409
    assert admin.post("tariffs", first | {"per_kwh": 0.3, "correct_past": True}).status_code == 201
    old, new = admin.items("tariffs")
    assert (old["per_kwh"], old["currency"], new["per_kwh"], new["pue"]) == (0.3, "EUR", None, 1.4)
    assert [admin.post(f"tariffs/{it['id']}/withdraw", {}).status_code for it in (old, new)] == [409, 200]


def test_the_page_asks_before_it_changes_a_past_days_tariff(hpc, browse):
    Tariff.objects.create(site="hpc", since="2026-01-01", pue=2)
    admin, fields = browse("admin"), {"site": "hpc", "valid_from": "2026-02-01", "pue": "1.25"}
    assert 'name="pue" value="2"' in admin.get("/tariffs/?site=hpc").text
    asked = admin.post("/tariffs/", fields)
    assert "This changes what reports say of the energy of hpc from 2026-02-01 on." in asked.text
    confirmed = {"confirmed": re.search(r'name="confirmed" value="([^"]+)"', asked.text)[1]}
    admin.post("/tariffs/", fields | confirmed | {"valid_from": "2026-01-15"})
    assert Tariff.objects.count() == 1
    admin.post("/tariffs/", fields | confirmed)
    assert [it.in_words for it in Tariff.objects.all()] == ["a PUE of 2", "a PUE of 1.25"]


def test_the_page_asks_no_more_as_the_fleet_grows(hpc, browse):
    viewer = browse("viewer")

    def count(numbers):
        see(hpc, 100, *(node(name=f"n{it}", partitions=(f"p{it}",)) for it in numbers))
        list_jobs(hpc, *(job(it, 40, 99, partition=f"p{it}", n1=1) for it in numbers))
        viewer.get(f"/capacity/?{MARCH}")  # adds up the past days
        ChangeCounter.bump("providers")
        with CaptureQueriesContext(connection) as queries:
            assert viewer.get(f"/capacity/?{MARCH}&by=partition").status_code == 200
        return len(queries)

    assert count(range(2, 4)) == count(range(2, 12))


def test_a_large_report_is_kept_through_polls_until_a_tariff_changes(hpc, api_of, monkeypatch):
    monkeypatch.setattr("jobs.capacity.report.LARGE_NODE_DAYS", 1)
    monkeypatch.setattr("fleet.cache.TTLCache", lambda *limits: {})  # whatever the machine's speed
    admin = api_of("admin")
    assert admin.get(f"capacity?{MARCH}")["total"]["gpu_hours"] == 272
    list_jobs(hpc, job(2, 70, 71, n1=1))
    assert admin.get(f"capacity?{MARCH}")["total"]["gpu_hours"] == 272
    admin.post("tariffs", {"site": "hpc", "pue": 2})
    assert admin.get(f"capacity?{MARCH}")["total"]["gpu_hours"] == 273


def test_the_mean_queue_weighs_today_by_its_hours(hpc, browse):
    waited = job(2, 100, 100, partition="=<b>", n1=7)
    waited.submitted_at = waited.eligible_at = at(96)
    list_jobs(hpc, waited)
    assert "asked for 1 more GPU on average" in text_of(browse("viewer").get("/capacity/?from=2026-03-04"))


def test_energy_that_is_added_up_only_for_a_part_of_a_past_period_says_so(hpc, browse):
    cards = msgspec.msgpack.encode([Cards((), "a100", [100.0] * 24, [1.0] * 24)])
    EnergyDay.objects.create(provider=hpc, start=at(48).timestamp(), cards=cards)
    Meter.objects.create(until=at(72).timestamp())
    texts = [text_of(browse("viewer").get(f"/capacity/?from=2026-03-03&to=2026-03-0{last}")) for last in (3, 4)]
    assert [bool(re.search(r"the cards drew in \S+ GPU-hours, up to", text)) for text in texts] == [False, True]
