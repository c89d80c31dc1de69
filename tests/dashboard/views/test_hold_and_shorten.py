"""The buttons and dialogs that hold, unhold and shorten jobs."""

import re

import pytest

from fleet.models import Action
from fleet.providers import Ability, WaitCause, Waiting
from jobs.models import Job
from tests.dashboard.pages import HTMX
from tests.support.scripted import batch
from tests.support.web import form_values, words

SHORTEN = "/jobs/act/shorten/"


@pytest.fixture
def show(script, poll):
    """Returns the jobs' ids."""
    script.abilities = dict.fromkeys(("extend", "shorten"), Ability())

    def polled(*jobs):
        script.jobs = list(jobs)
        poll("jobs")
        return [Job.objects.get(native_id=job.native_id).pk for job in jobs]

    return polled


@pytest.mark.parametrize(
    ("state", "held_by", "buttons"),
    [
        ("running", "", {"shorten"}),
        ("queued", "", {"shorten", "hold"}),
        ("queued", "operator", {"shorten", "unhold"}),
        ("failed", "", set()),
    ],
)
def test_a_blocked_button_is_shown_only_where_it_applies(show, script, browse, state, held_by, buttons):
    script.abilities = dict.fromkeys(("shorten", "hold", "unhold"), Ability("Not now."))
    [pk] = show(batch(state=state, waiting=Waiting(cause=WaitCause.HELD, held_by=held_by) if held_by else None))
    client = browse("researcher", "alice")
    page = client.get(f"/jobs/{pk}/").text
    assert set(re.findall(r'id="job_act-(\w+)-', page)) == buttons
    assert ('title="Only an operator can lift' in page) == bool(held_by)
    assert set(re.findall(r">(Shorten|Hold|Unhold)<", client.get(f"/jobs/{pk}/menu/").text)) == set(
        map(str.title, buttons)
    )


def test_a_suggestions_link_fills_the_dialog_in_and_works_once(show, browse):
    [pk] = show(batch(state="queued", time_limit=720))
    client, link = browse("researcher", "alice"), f"{SHORTEN}?id={pk}&minutes=130&from_limit=720"
    one, another = (client.get(link, headers=HTMX) for _ in range(2))
    assert "is ended at its new limit" in words(one) and "You can add back up to 4 h" in words(one)
    assert client.post(SHORTEN, form_values(one), headers=HTMX).status_code == 200
    assert Action.objects.get().params == {"minutes": 130, "from_limit": 720}
    assert "Shorten by 2 h 10 min" in words(client.get("/actions/"))
    Action.objects.update(state="confirmed")
    show(batch(state="queued", time_limit=590))
    assert "has changed since this was suggested, and is now 9 h 50 min" in words(client.get(link, headers=HTMX))
    assert client.post(SHORTEN, form_values(another), headers=HTMX).status_code == 409
    assert Action.objects.count() == 1


def test_too_much_cannot_be_sent(show, browse):
    [pk] = show(batch(time_limit=60))
    page = browse("operator").get(f"{SHORTEN}?id={pk}&minutes=46")
    assert "has used 14 min of its 1 h, so at most 45 min" in words(page)
    assert "disabled>Shorten<" in page.text


def test_in_bulk_each_job_is_bound_to_its_own_limit(show, browse):
    ids = show(
        batch("long", time_limit=720), batch("short", time_limit=120), batch("spent", time_limit=10), batch("endless")
    )
    client = browse("operator")
    page = client.post("/admin/jobs/job/", {"action": "shorten", "_selected_action": ids})
    assert all(text in words(page) for text in ("Shorten 2 jobs?", "be 1 h 45 min at", "nothing can", "no time limit"))
    sent = form_values(page) | {"target": re.findall(r'name="target" value="([^"]*)"', page.text), "amount": 30}
    client.post(SHORTEN, sent | {"unit": 1})
    assert list(Action.objects.order_by("target_label").values_list("params", flat=True)) == [
        {"minutes": 30, "from_limit": limit} for limit in (720, 120)
    ]
