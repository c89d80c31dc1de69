"""The confirmation of an action, from a page and from Django admin."""

import re

import pytest

from fleet.models import Action
from jobs.models import Job
from tests.dashboard.pages import HTMX
from tests.support.fake_slurm import job

pytestmark = pytest.mark.usefixtures("provider")


def fields_of(page):
    fields = {}
    for name, value in re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text):
        fields.setdefault(name, []).append(value)
    return fields


def test_a_blocked_action_is_shown_disabled_with_its_reason(browse):
    page = browse("researcher", "bob").get(f"/jobs/{Job.objects.get().pk}/").text
    assert page.count('aria-disabled="true" title="Only its owner or an operator') == 3


def test_a_selection_is_confirmed_and_a_double_click_acts_once(slurm, poll, browse):
    slurm.jobs += [job(2), job(3, "COMPLETED"), job(4, user_name="bob")]
    poll("jobs")
    client = browse("researcher", "alice")
    dialog = client.get("/jobs/act/extend/", {"id": list(Job.objects.values_list("pk", flat=True))}, headers=HTMX)
    assert all(words in dialog.text for words in ("Extend 2 jobs?", "already ended", "Only its owner"))
    assert not Action.objects.exists()
    for _ in range(2):
        reply = client.post("/jobs/act/extend/", {**fields_of(dialog), "amount": "1.5", "unit": 60}, headers=HTMX)
        assert reply.status_code == 200
    assert list(Action.objects.order_by("target_label").values_list("target_label", "params")) == [
        ("1 train-1", {"minutes": 90}),
        ("2 train-2", {"minutes": 90}),
    ]


def test_rerunning_a_running_job_warns_that_the_run_is_killed(browse):
    assert "current run is killed" in browse("operator").get(f"/jobs/act/rerun/?id={Job.objects.get().pk}").text


def test_django_admin_actions_use_the_same_confirmation_and_are_audited(browse):
    client = browse("operator")
    page = client.post("/admin/jobs/job/", {"action": "stop", "_selected_action": [Job.objects.get().pk]})
    assert "Stop job 1 train-1?" in page.text and not Action.objects.exists()
    client.post("/jobs/act/stop/", {**fields_of(page), "reason": "runaway"})
    log = browse("viewer").get("/actions/").text
    assert all(words in log for words in ("operator", "through admin", "runaway", "1 train-1", "Requested"))
