"""Statements through the API, the pages and the CSV files. Unless a test says otherwise, it is 15 June 2024."""

import csv
import html
import io
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from threading import Barrier, get_ident

import pytest
from django.db import connection
from msgspec.structs import replace

from dashboard.tasks import prune
from fleet.actions.targets import Refusal
from fleet.models import AuditEntry, Feed, Provider
from jobs.models import Job
from jobs.usage import statements
from jobs.usage.models import ItemBatch, Price, Statement
from tests.jobs.usage.helpers import past, running
from tests.support.web import form_values, words

MARCH = date(2024, 3, 1)


def price(per_hour, model="a100", currency="EUR"):
    Price.objects.create(model=model, per_hour=Decimal(per_hour), currency=currency, since=date(2000, 1, 1))


def job(name="1", start="2024-03-10 10:00", end="2024-03-10 12:00", project="speech", **fields):
    return past(name, start, end, project=project, **fields)


@pytest.fixture(autouse=True)
def june(clock, script):
    clock("2024-06-15 12:00")
    price("2")


@pytest.fixture
def admin(june, api_of):
    return api_of("admin")


@pytest.fixture
def lines(admin):
    def read(month, api=admin):
        items = api.items(f"statements/{month}")
        return [(item["project"], item["gpu_hours"], item["cost"], item["currency"], item["adjusts"]) for item in items]

    return read


@pytest.fixture
def close(admin):
    def run(month):
        reply = admin.post(f"statements/{month}/close")
        assert reply.status_code == 200, reply.content
        return reply.json()

    return run


def rows(response):
    return list(csv.DictReader(io.StringIO(response.getvalue().decode("utf-8-sig"))))


def links(page):
    return [html.unescape(link) for link in re.findall(r'href="(/statements/[^"]*/project/[^"#]*)', page.text)]


def test_a_line_for_each_project_and_currency(store, lines, admin):
    price("3", "h100", "USD")
    store(job(), job("2", project="Speech"), job("3", project="tts", gpu_model="h100"), job("4", gpu_model="v100"))
    store(job("5", project=""), running("6", "2024-03-31 23:00", project="vision"), job("7", gpus=None, project="x"))
    assert [(name.lower(), *rest) for name, *rest in lines("2024-03")] == [
        ("", 2, 4, "EUR", None),
        ("speech", 4, 8, "EUR", None),
        ("speech", 2, 0, "", None),
        ("tts", 2, 6, "USD", None),
        ("vision", 1, 2, "EUR", None),
        ("x", 0, 0, "", None),
    ]
    first = admin.get("statements/2024-03?limit=4")
    assert (first["status"], first["total_cost"]) == ("draft", {"EUR": 14, "USD": 6})
    assert [item["unknown_size_hours"] for item in admin.items(f"statements/2024-03?cursor={first['next']}")] == [0, 2]


def test_a_project_in_two_currencies_has_two_amounts(store, lines):
    store(job(), job("2", cost=1.255, currency="USD"))
    assert lines("2024-03") == [("speech", 2, 4, "EUR", None), ("speech", 2, 1.26, "USD", None)]


def test_suspended_and_uncertain_hours_are_frozen_apart_until_a_record_settles_them(
    script, poll, store, clock, admin, lines, close, browse
):
    store(job("paused", suspended_seconds=3600, accounted=True))
    for now, script.jobs in (("11:00", [running("unseen", project="speech")]), ("16:00", [])):
        clock(f"2024-03-10 {now}")
        poll("jobs")
    clock("2024-06-15 12:00")
    assert "5.00 GPU-hours are uncertain" in words(browse("admin").get("/statements/2024-03/close/"))
    close("2024-03")
    [line] = admin.items("statements/2024-03")
    assert [line[name] for name in ("gpu_hours", "cost", "suspended_gpu_hours", "uncertain_gpu_hours")] == [2, 4, 1, 5]
    assert lines("2024-06") == []
    store(job("unseen", end="2024-03-10 14:00", accounted=True))
    assert (admin.items("statements/2024-03"), lines("2024-06")) == ([line], [("speech", 3, 6, "EUR", "2024-03")])
    [item] = admin.items("statements/2024-06/jobs")
    assert (item["job"], item["cost_before"], item["cost_after"]) == ("unseen", 2, 8)


def test_only_an_admin_closes_an_ended_month_and_only_once(store, admin, api, clock):
    store(job())
    assert api.post("statements/2024-03/close").status_code == 403
    months = ("2024-06", "2025-01", "2024-13", "0000-01", "2024-3", "2024-03", "2024-03")
    assert [admin.post(f"statements/{month}/close").status_code for month in months] == [
        409,
        409,
        422,
        422,
        422,
        200,
        409,
    ]
    [entry] = AuditEntry.objects.filter(target_type="statement")
    assert (entry.actor, entry.target_label, entry.changes) == ("admin", "March 2024", [["cost", None, ["4.00 EUR"]]])
    clock("2024-07-01 00:00")
    assert admin.post("statements/2024-06/close").json()["status"] == "closed"


def test_an_adjustment_waits_in_the_current_month_for_the_next_later_closing(store, lines, close):
    store(job())
    draft = lines("2024-03")
    close("2024-03")
    store(job("late", end="2024-03-10 11:00"))
    adjustment = [("speech", 1, 2, "EUR", "2024-03")]
    close("2024-02")
    assert [lines(f"2024-0{month}") for month in range(2, 8)] == [[], draft, [], [], adjustment, []]
    close("2024-05")
    close("2024-04")
    assert [lines(f"2024-0{month}") for month in range(2, 8)] == [[], draft, [], adjustment, [], []]


def test_an_adjustment_leads_to_the_jobs_that_changed(store, admin, close, browse):
    def changes(month):
        items = admin.items(f"statements/{month}/jobs")
        return [(item["job"], item["cost_before"], item["cost"], item["cost_after"]) for item in items]

    store(job("same"), job("fixed"))
    close("2024-03")
    store(job("fixed", end="2024-03-10 11:00"))
    assert changes("2024-06") == [("fixed", 4, -2, 2)]
    close("2024-04")
    store(job("fixed", end="2024-03-10 15:00"))
    assert (changes("2024-04"), changes("2024-06")) == ([("fixed", 4, -2, 2)], [("fixed", 2, 8, 10)])
    browser = browse("viewer")
    [link] = links(browser.get("/statements/2024-04/"))
    page = words(browser.get(link))
    assert "Jobs that changed in March 2024" in page and "-2.00 EUR" in page and "same" not in page


def test_a_move_to_another_project_and_a_late_price(store, lines, close):
    store(job(), job("2", gpu_model="v100", project="vision"))
    close("2024-03")
    store(job(project="robotics", accounted=True))
    price("0.5", "v100")
    assert lines("2024-06") == [
        ("robotics", 2, 4, "EUR", "2024-03"),
        ("speech", -2, -4, "EUR", "2024-03"),
        ("vision", 2, 1, "EUR", "2024-03"),
        ("vision", -2, 0, "", "2024-03"),
    ]


def test_a_change_of_time_zone_moves_hours_between_months(store, lines, close, settings):
    store(job(start="2024-03-31 21:00", end="2024-03-31 23:00"))
    close("2024-03")
    settings.TIME_ZONE = "Europe/Berlin"
    assert lines("2024-04") == [("speech", 1, 2, "EUR", None)]
    assert lines("2024-06") == [("speech", -1, -2, "EUR", "2024-03")]


def test_closed_jobs_outlive_pruning_renaming_and_deletion(store, admin, lines, close, browse):
    store(job("train"))
    close("2024-03")
    browser, page = browse("viewer"), "/statements/2024-03/project/?project=SPEECH"
    link = f'href="/jobs/{Job.objects.get().pk}/"'
    assert link in browser.get(page).text
    Job.objects.all().delete()
    Provider.objects.update(name="renamed")
    assert lines("2024-06") == []
    Provider.objects.all().delete()
    assert "cloud · train" in browser.get(page).text and link not in browser.get(page).text
    assert lines("2024-06") == [("speech", -2, -4, "EUR", "2024-03")]
    assert [(item["job"], item["job_id"], item["cost"]) for item in admin.items("statements/2024-06/jobs")] == [
        ("train", None, -4)
    ]


def test_what_the_ledger_forgets_is_not_refunded(store, lines, close, clock, api_of):
    store(job())
    close("2024-03")
    for month in ("2034-02", "2034-03", "2034-04", "2034-05"):
        clock(f"{month}-20 12:00")
        prune()
        assert lines(month, api_of("admin")) == []
    assert not ItemBatch.objects.exists()
    assert lines("2024-03", api_of("admin")) == [("speech", 2, 4, "EUR", None)]


def test_noise_around_half_a_cent_is_no_adjustment(store, lines, close, monkeypatch):
    price("0.45", "v100")
    store(job(end="2024-03-10 10:30", gpu_model="v100"))
    assert close("2024-03")["total_cost"] == {"EUR": 0.23}
    [total] = statements._totals(MARCH)
    monkeypatch.setattr(statements, "_totals", lambda month: [replace(total, cost=0.224999)] * (month == MARCH))
    assert lines("2024-06") == []


def test_statements_add_up_to_the_truth_whatever_arrives_late(store, admin, lines, close):
    """An hour costs 1.3333, so nearly every line is rounded."""
    price("1.3333", "l4")
    chance, truth, months = random.Random(15), {}, [f"2024-0{number}" for number in range(1, 7)]
    for closing in chance.sample(months[:5], 5):
        for name in map(str, chance.sample(range(15), 6)):
            month, minutes = months[int(name) % 5], chance.randrange(1, 60)
            truth[name] = (month, "ab"[int(name) % 2], minutes)
            store(job(name, f"{month}-10 10:00", f"{month}-10 10:{minutes:02}", truth[name][1], gpu_model="l4"))
        close(closing)
        billed, due = Counter(), Counter()
        for month in months:
            for project, _, cost, _, adjusts in lines(month):
                billed[adjusts or month, project] += Decimal(str(cost))
        for month, project, minutes in truth.values():
            due[month, project] += minutes * Decimal("1.3333") / 60
        assert all(abs(billed[key] - due[key]) <= Decimal("0.005") for key in {*billed, *due})
        jobs = rows(admin.client.get(f"/api/v1/statements/{closing}/jobs.csv"))
        assert sum(Decimal(row["cost"]) for row in jobs) == sum(Decimal(str(line[2])) for line in lines(closing))


def test_a_fact_that_arrives_during_closing_is_in_both_lines_and_jobs(store, admin, close, monkeypatch):
    def interrupted(*arguments):
        store(*arriving[-1:])
        del arriving[-1:]
        return real(*arguments)

    store(job())
    real, arriving = statements.itemised, [job(str(number)) for number in range(2, 6)]
    monkeypatch.setattr(statements, "itemised", interrupted)
    assert "still changing" in admin.post("statements/2024-03/close").json()["detail"]
    assert not Statement.objects.exists()
    assert close("2024-03")["total_cost"] == {"EUR": 20}
    assert len(admin.items("statements/2024-03/jobs")) == 5


@pytest.mark.both_databases
@pytest.mark.django_db(transaction=True)
def test_closing_at_once_takes_an_adjustment_once(store, person, lines, close, monkeypatch):
    def together(month):
        """Each has read the adjustment twice before any writes."""
        found = real(month)
        reads[get_ident()] += 1
        if reads[get_ident()] == 2:
            barrier.wait(20)
        return found

    def run(month):
        try:
            return statements.close(date(2024, month, 1), actor).month.month
        except Refusal:
            return 0
        finally:
            connection.close()

    store(job())
    close("2024-03")
    store(job("late"))
    real, reads, barrier, actor = statements.lines_to_close, Counter(), Barrier(3), person("admin").as_actor()
    with monkeypatch.context() as patch, ThreadPoolExecutor(3) as pool:
        patch.setattr(statements, "lines_to_close", together)
        assert sorted(pool.map(run, (4, 4, 5))) == [0, 4, 5]
    assert lines("2024-04") + lines("2024-05") + lines("2024-06") == [("speech", 2, 4, "EUR", "2024-03")]
    assert Statement._base_manager.count() == 3


@pytest.mark.parametrize("project", ["", "=a/b?c&d #<i>模型"])
def test_any_name_leads_to_its_jobs_and_stays_text(project, store, close, browse, monkeypatch):
    monkeypatch.setattr("dashboard.views.statements.PAGE_SIZE", 1)
    store(job("dear", project=project, gpus=2), job("cheap", project=project), job("other"))
    browser = browse("viewer")
    for status in ("draft", "closed"):
        link = links(browser.get("/statements/2024-03/"))[0]
        first, second = browser.get(link), browser.get(f"{link}&page=2")
        assert "dear" in first.text and "cheap" not in first.text and "cheap" in second.text
        assert "<i>模型" not in first.text
        file = browser.get(link.replace("project/", "lines.csv"))
        assert [(row["status"], row["project"], row["cost"]) for row in rows(file)] == [
            (status, project and f"'{project}", "12.00")
        ]
        assert {row["job"] for row in rows(browser.get(link.replace("project/", "jobs.csv")))} == {"dear", "cheap"}
        assert status == "closed" or close("2024-03")


def test_the_review_says_what_is_doubtful_and_then_closes(store, browse, clock):
    store(job(gpu_model="v100"), job("2", gpus=None))
    browser, review = browse("admin"), "/statements/2024-03/close/"
    assert review in browser.get("/statements/").text
    page = words(browser.get(review))
    assert all(text in page for text in ("2.00 GPU-hours have no price", "2.00 hours ran on an unk", "cloud is stale"))
    Feed.objects.update(essential=False)
    Feed.objects.create(provider=Provider.objects.get(), name="history", interval=60, essential=False)
    assert "history of cloud is not yet imported" in words(browser.get(review))
    assert "March 2024 is closed" in words(browser.post(review, follow=True))
    again = browser.post(review)
    assert again.status_code == 409 and "already closed" in again.text
    assert browser.get("/statements/March/").status_code == 404


def test_with_privacy_a_researcher_gets_only_their_own_share(store, lines, close, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    store(job(), job("z1", owner="zelda", gpus=7), job("z2", owner="zelda", project="zelda-lab"))
    alice, browser = api_of("researcher", "alice"), browse("researcher", "alice")
    assert lines("2024-03", alice) == [("speech", 2, 4, "EUR", None)]
    close("2024-03")
    store(job("z3", owner="zelda", gpus=7), job("2", end="2024-03-10 11:00"))
    assert lines("2024-06", alice) == [("speech", 1, 2, "EUR", "2024-03")]
    close("2024-04")
    assert lines("2024-03", alice) == [("speech", 2, 4, "EUR", None)]
    assert lines("2024-04", alice) == [("speech", 1, 2, "EUR", "2024-03")]
    assert lines("2024-03", api_of("viewer")) == []
    pages = ("", "project/?project=speech", "lines.csv", "jobs.csv")
    for path in ("", *(f"2024-0{month}/{page}" for month in (3, 4) for page in pages)):
        assert not re.search(rb"zelda|\b(28|30|32|36)\.00", browser.get(f"/statements/{path}").getvalue()), path


def test_jobs_have_the_catalogs_names_for_their_models(store, admin, close):
    store(job(), job("2", gpu_model="NVIDIA-A100-SXM4-80GB"), job("3", gpu_model="a100_1g.5gb"))
    close("2024-03")
    assert [item["model"] for item in admin.items("statements/2024-03/jobs")] == ["A100", "A100 80 GB", "A100 1g.5gb"]


def test_the_api_says_to_try_again_while_usage_is_added_up(admin, monkeypatch):
    monkeypatch.setattr("jobs.usage.ledger.catch_up", lambda seconds: False)
    old_price = {"model": "a100", "per_hour": 1, "currency": "EUR", "valid_from": "2024-03-01"}
    replies = [admin.post("statements/2024-03/close"), admin.post("prices", old_price)]
    assert [(reply.status_code, "Try again" in reply.json()["detail"]) for reply in replies] == [(503, True)] * 2


def test_lines_that_changed_since_the_review_are_shown_again(store, browse):
    store(job())
    admin, path = browse("admin"), "/statements/2024-03/close/"
    reviewed = form_values(admin.get(path))
    store(job("late"))
    again = admin.post(path, reviewed)
    assert "Not closed yet" in words(again) and "8.00 EUR" in words(again) and not Statement.objects.exists()
    assert admin.post(path, form_values(again)).status_code == 302 and Statement.objects.exists()
