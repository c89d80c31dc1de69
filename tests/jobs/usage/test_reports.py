"""The page, the API and the CSV files."""

import csv
import io
import json
from collections import Counter
from datetime import date
from itertools import combinations

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dashboard.api.usage import UsageList
from jobs.usage.models import Budget, Price
from jobs.usage.periods import stretches
from jobs.usage.selections import GROUPINGS
from tests.jobs.usage.helpers import past
from tests.support.web import words

MARCH = "from=2024-03-01&to=2024-03-31"


def table(response):
    assert response.status_code == 200, response.content
    content = b"".join(response.streaming_content)
    assert content.startswith(b"\xef\xbb\xbf") and content.endswith(b"\r\n")
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


@pytest.fixture
def month(store):
    Price.objects.create(model="a100", per_hour=2, currency="EUR")
    store(
        past("1", "2024-03-10 22:00", "2024-03-11 02:00", queued="2024-03-10 21:50", gpus=2, project="vision"),
        past("2", state="failed", owner="bob", project="secret", cost=3, currency="USD", gpu_model="h100"),
        past("3", None, "2024-03-12 10:00", "stopped", "2024-03-12 08:00", project="vision"),
        past("4", owner="carol", gpus=None),
    )


@pytest.mark.both_databases
def test_the_api_by_every_grouping_with_both_days_included(month, api, settings):
    def hours(query):
        return {item["key"]: item["gpu_hours"] for item in api.items(f"usage?{query}")}

    assert hours(MARCH) == {"alice": 8, "bob": 2, "carol": None}
    assert hours(f"{MARCH}&by=project") == {"vision": 8, "secret": 2, "": None}
    assert hours(f"{MARCH}&by=model&owner=bob") == {"H100": 2}
    assert hours(f"{MARCH}&by=provider") == {"cloud": 10} and hours(f"{MARCH}&provider=other") == {}
    assert hours(f"{MARCH}&by=month") == {"2024-03": 10}
    assert hours("from=2024-03-11&to=2024-03-11&by=day") == {"2024-03-11": 4}
    total = api.get(f"usage?{MARCH}")["total"]
    assert (total["cost"], total["never_started"], total["wait_p95_seconds"]) == ({"EUR": 16, "USD": 3}, 1, 7200)
    settings.TIME_ZONE = "Europe/Berlin"
    assert hours("from=2024-03-11&to=2024-03-11&by=day") == {"2024-03-11": 6}


def test_partitions_and_qos_have_their_own_prices(store, api):
    for per_hour, scope in ((2, {}), (1, {"partition": "Dev"}), (5, {"qos": "urgent"})):
        Price.objects.create(model="A100", per_hour=per_hour, currency="EUR", **scope)
    scopes = [("main", "normal"), ("dev", "normal"), ("dev", "urgent")]
    store(*(past(str(number), partition=partition, qos=qos) for number, (partition, qos) in enumerate(scopes)))

    def costs(query):
        return {item["key"]: item["cost"]["EUR"] for item in api.items(f"usage?{MARCH}&{query}")}

    assert (costs("by=partition"), costs("by=qos")) == ({"main": 4, "dev": 12}, {"normal": 6, "urgent": 10})
    assert (costs("by=owner"), costs("by=qos&partition=DEV")) == ({"alice": 16}, {"normal": 2, "urgent": 10})
    assert [item["cost"] for item in api.items("statements/2024-03")] == [16]


def test_a_project_has_one_row_whatever_its_case(store, api):
    store(past("1", project="Robotics"), past("2", project="robotics"))
    assert [(item["key"], item["gpu_hours"]) for item in api.items(f"usage?{MARCH}&by=project")] == [("robotics", 4)]


def test_the_api_s_reply_is_what_its_schema_says(month, api):
    reply = api.get(f"usage?{MARCH}")
    assert UsageList.model_validate(reply).model_dump(mode="json") == reply


def test_the_api_pages_through_every_key(month, api):
    keys, cursor = [], ""
    while cursor is not None:
        reply = api.get(f"usage?{MARCH}&by=project&limit=1&cursor={cursor}")
        keys, cursor = keys + [item["key"] for item in reply["items"]], reply["next"]
    assert keys == ["", "secret", "vision"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [("from=2024-03-02&to=2024-03-01", "ends before"), ("to=0001-01-01", "lies between"), ("from=soon", "date")],
)
def test_a_bad_period_is_refused_with_its_cause(api, browse, query, cause):
    replies = [api.client.get(f"/api/v1/{route}?{query}") for route in ("usage", "usage.csv")]
    replies += [browse("viewer").get(f"/usage/{file}?{query}") for file in ("", "usage.csv")]
    assert [(reply.status_code, cause in reply.text) for reply in replies] == [(422, True)] * 2 + [(400, True)] * 2


def test_the_page_adds_up_sorts_and_narrows(month, browse):
    viewer = browse("viewer")
    page = viewer.get(f"/usage/?{MARCH}")
    for text in ("GPU-hours allocated 10.0 Without 2.0 hours", "16 EUR 3 USD", "No GPU was measured"):
        assert text in words(page)
    assert [row.hours for row in page.context["page"].rows] == ["8.0", "2.0", "\N{EN DASH}"]
    chart = page.context["charts"][0]
    assert (len(chart.slots), chart.top, chart.paths["unmeasured"].count("M")) == (31, 6, 2)
    narrowed = viewer.get("/usage/" + page.context["page"].rows[1].link)
    assert [(row.name, row.hours) for row in narrowed.context["page"].rows] == [("H100", "2.0")]
    least_first = viewer.get(f"/usage/?{MARCH}&sort=gpu_hours&page=9")
    assert [row.name for row in least_first.context["page"].rows] == ["bob", "alice", "carol"]
    by_month = json.loads(viewer.get("/usage/?from=2000-01-01&to=2999-12-31&by=month").context["charts"][0].readout)
    assert (by_month["names"], by_month["lines"][-1][1:]) == (["Mar 2024"], ["Not measured", ["10.0"]])
    assert "No job ran or waited" in words(viewer.get("/usage/"))


def test_a_cost_is_marked_where_a_job_of_unknown_size_is_missing_from_it(month, browse):
    (row,) = browse("viewer").get(f"/usage/?{MARCH}&by=model&model=a100").context["page"].rows
    assert (row.hours, row.cells[4]) == ("8.0+", "16.00 EUR+")


def test_csv_keeps_currencies_apart_and_unknown_empty(month, browse, api):
    rows = table(browse("viewer").get(f"/usage/usage.csv?{MARCH}"))
    assert [(row["owner"], row["gpu_hours"], row["cost EUR"], row["cost USD"]) for row in rows] == [
        ("alice", "8.0", "16.0", ""),
        ("bob", "2.0", "", "3.0"),
        ("carol", "", "", ""),
    ]
    assert table(api.client.get(f"/api/v1/usage.csv?{MARCH}")) == rows
    (run,) = table(api.client.get("/api/v1/usage.csv?from=2024-03-11&to=2024-03-11&by=run"))
    assert (run["job"], run["started_at"], run["gpu_hours"], run["cost"]) == ("1", "2024-03-10 22:00:00", "4.0", "8.0")


def test_a_name_like_a_formula_stays_text(store, api):
    formulas, plain = ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1"], ['a,"b";=c', "Zoë"]
    store(*(past(str(number), owner=name) for number, name in enumerate(formulas + plain)))
    store(*(past(name) for name in formulas))
    wanted = {f"'{name}" for name in formulas}
    assert {row["owner"] for row in table(api.client.get(f"/api/v1/usage.csv?{MARCH}"))} == {*wanted, *plain, "alice"}
    runs = table(api.client.get(f"/api/v1/usage.csv?{MARCH}&by=run&owner=alice"))
    assert {row["name"] for row in runs} == {row["job"] for row in runs} == wanted


def test_mine_is_one_s_own_names(month, api_of):
    reply = api_of("researcher", "bob").get(f"usage?{MARCH}&by=provider&mine=true")
    assert [(item["key"], item["gpu_hours"]) for item in reply["items"]] == [("cloud", 2)]


@pytest.mark.both_databases
def test_a_restricted_viewer_sees_others_only_as_nameless_load(month, script, poll, api_of, browse, settings):
    script.jobs = [past("5", "2024-03-31 23:00", None, "running", listed=True, owner="bob", project="secret")]
    poll()
    Budget.objects.create(project="secret", gpu_hours=5)
    settings.PRIVATE_JOBS = True
    api, alice = api_of("researcher", "alice"), browse("researcher", "alice")
    for by, own in (("owner", "alice"), ("project", "vision")):
        assert {item["key"]: item["gpu_hours"] for item in api.items(f"usage?{MARCH}&by={by}")} == {
            own: 8,
            "(others)": 3,
        }
    for probe in ("owner=bob", "project=secret"):
        assert api.get(f"usage?{MARCH}&by=day&{probe}")["total"]["gpu_hours"] == 0
    shown = [alice.get(f"/usage/?{MARCH}&by={by}").text for by in GROUPINGS]
    shown += [str(table(alice.get(f"/usage/usage.csv?{MARCH}&by={by}"))) for by in (*GROUPINGS, "run")]
    shown += [alice.get("/quotas/").text, str(api.items("quotas"))]
    assert [name for name in ("bob", "carol", "secret", "vision") if name in "".join(shown)] == ["vision"]


def test_queries_do_not_grow_with_jobs_owners_days_or_budgets(script, poll, store, browse, api, person):
    def queries(numbers):
        for number in numbers:
            names, day = (
                {"owner": f"u{number}", "project": f"p{number}"},
                f"2024-{number % 12 + 1:02}-{number % 28 + 1:02}",
            )
            store(past(str(number), f"{day} 10:00", f"{day} 12:00", **names))
            script.jobs.append(past(f"live{number}", "2024-12-30 10:00", None, "running", listed=True, **names))
            Budget.objects.create(project=f"p{number}", gpu_hours=5)
            Budget.objects.create(user=people.create(username=f"u{number}"), gpu_hours=5)
        poll()
        with CaptureQueriesContext(connection) as captured:
            for by in ("owner", "day"):
                words(viewer.get(f"/usage/?{year}&by={by}"))
                api.get(f"usage?{year}&by={by}")
            words(viewer.get("/quotas/"))
        return len(captured)

    viewer, people, year = browse("viewer"), type(person("viewer")).objects, "from=2024-01-05&to=2024-12-31"
    api.get("usage")  # a token's first use is noted
    assert queries(range(1)) >= queries(range(1, 15))  # the first also fills caches


def test_stretches_cover_each_day_of_a_period_once():
    today = date(2024, 3, 10).toordinal()
    for first, after in combinations(range(today - 75, today + 60), 2):
        times = Counter()
        for stretch in stretches(first, after, today):
            assert not stretch.monthly or all(date.fromordinal(day).day == 1 for day in stretch[:2])
            (times.subtract if stretch.take_back else times.update)(range(stretch.first, stretch.after))
        assert {day: count for day, count in times.items() if count} == dict.fromkeys(range(first, after), 1)
