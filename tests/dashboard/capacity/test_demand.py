"""Demand on the capacity page, in the API and as files."""

import csv

import pytest

from fleet.models import Provider
from jobs.capacity.demand.free_gpus import Finding, Why
from jobs.capacity.demand.recording import add_findings
from jobs.usage.models import UsageRun
from jobs.usage.periods import milliseconds
from tests.jobs.capacity.demand.conftest import clock, listing, store
from tests.jobs.capacity.demand.helpers import measure, queued
from tests.jobs.usage.helpers import at, past
from tests.support.web import words

__all__ = ["clock", "listing", "store"]

DAY = "from=2024-03-10&to=2024-03-10"
HOSTILE = "=<b>x</b>"


@pytest.fixture
def day(store, listing):
    """4 GPU-hours were waited for a quota, 2 for hardware, and 2 for what no poll saw."""
    store(past("old", queued="2024-03-10 08:00", gpu_model="h100", project="secret"))
    measure("old", 20_000)
    jobs = queued("1", "quota", gpus=4, partition=HOSTILE), queued("2", gpus=2, project="secret", partition="gpu")
    listing("09:01", *jobs)
    listing("10:00", *jobs)
    since, until = (milliseconds(at(f"2024-03-10 {hour}:00")) for hour in ("09", "10"))
    findings = [Finding("a100", HOSTILE, Why.QUOTA, 3), Finding("t4", "small", Why.OTHER_MODEL, 2)]
    add_findings(Provider.objects.get().pk, [(since, until, findings)])


def test_the_page_says_what_it_found_and_names_nobody(day, browse):
    page = browse("viewer").get(f"/capacity/?{DAY}&by=partition")
    for sentence in (
        "25% was for hardware",
        "50% for a quota",
        "The cause of 25% is not known.",
        "stood free while jobs that could use them waited. That is in the 10% of this period that gpudeck watched",
        "100% of measured H100 hours peaked under 24 GB.",
    ):
        assert sentence in words(page)
    assert not any(text in page.text for text in (HOSTILE, "alice", "secret"))


def test_a_period_without_waits_or_readings_says_what_is_not_known(day, store, browse, api):
    store(past("long", "2024-02-28 10:00", "2024-03-01 10:00"))
    text = words(browse("viewer").get("/capacity/?from=2024-03-01&to=2024-03-02"))
    for sentence in ("knows of no job that", "watched no scheduler's queue", "no peak of GPU memory was measured"):
        assert sentence in text
    reply = api.get("capacity/free_while_waiting?from=2024-03-01&to=2024-03-02")
    assert (reply["items"], reply["total"]["free_gpu_hours"], reply["watched_pct"]) == ([], None, 0)


def test_the_api(day, api):
    waits = api.get(f"capacity/waits?{DAY}")
    causes = [waits["total"][f"{name}_gpu_hours"] for name in ("queued", "quota", "hardware", "unknown", "other")]
    assert (causes, [(it["key"], it["jobs"]) for it in waits["items"]]) == ([8, 4, 2, 2, 0], [("A100", 2), ("H100", 1)])
    sizes = [(it["key"], it["least_gpus"], it["most_gpus"], it["wait_p50_seconds"]) for it in waits["by_size"]]
    assert sizes == [("1", 1, 1, 7200), ("2", 2, 2, 3600), ("3-4", 3, 4, 3600)]
    [memory] = api.get(f"capacity/memory?{DAY}")["items"]
    band = {"fits_gb": 24, "jobs": 1, "gpu_hours": 2, "fitting_jobs_pct": 100, "fitting_gpu_hours_pct": 100}
    assert (memory["key"], memory["card_gb"], memory["bands"]) == ("H100", [80], [band])
    free = api.get(f"capacity/free_while_waiting?{DAY}&by=site")["total"]
    assert (free["free_gpu_hours"], free["quota_gpu_hours"], free["other_model_gpu_hours"]) == (3, 3, 2)


@pytest.mark.parametrize(
    ("table", "first"),
    [
        ("waits_by_size", {"least_gpus": "1", "most_gpus": "1", "unknown_gpu_hours": "2.0"}),
        ("waits", {"partition": f"'{HOSTILE}", "quota_gpu_hours": "4.0", "waiting": "1"}),
        ("memory", {"model": "H100", "reading": "measured", "fits_gb": "24", "gpu_hours": "2.0"}),
        ("free_while_waiting", {"partition": f"'{HOSTILE}", "free_gpu_hours": "3.0", "watched_pct": "10.0"}),
    ],
)
def test_a_file_is_the_same_from_the_page_and_the_api(day, browse, api, table, first):
    address = f"capacity/demand.csv?{DAY}&by=partition&table={table}"
    replies = browse("viewer").get(f"/{address}"), api.client.get(f"/api/v1/{address}")
    from_page, from_api = (reply.getvalue().decode("utf-8-sig") for reply in replies)
    assert from_page == from_api and first.items() <= next(csv.DictReader(from_page.splitlines())).items()


@pytest.mark.parametrize("query", ["table=all", "from=2024-03-10&to=2024-03-01", "from=1900-01-01"])
def test_bad_input_is_refused(browse, api, query):
    assert browse("viewer").get(f"/capacity/demand.csv?{query}").status_code == 400
    assert api.client.get(f"/api/v1/capacity/demand.csv?{query}").status_code == 422


def test_while_earlier_runs_are_added_up_no_figure_is_given(day, browse, api, monkeypatch):
    UsageRun.objects.update(tallied=None)
    monkeypatch.setattr("jobs.capacity.demand.queued.TALLY_SECONDS", -1)
    page = browse("viewer").get(f"/capacity/?{DAY}")
    assert page.status_code == 200 and "still being added up" in page.text and "was for hardware" not in page.text
    for reply in (api.client.get(f"/api/v1/capacity/waits?{DAY}"), browse("viewer").get("/capacity/demand.csv")):
        assert reply.status_code == 503
