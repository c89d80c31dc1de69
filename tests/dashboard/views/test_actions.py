"""The confirmation of an action, from a page and from Django admin."""

import re

import pytest
from django.urls import reverse

from fleet.models import Action, Node
from fleet.providers import Ability, Evidence
from jobs.models import Job
from tests.dashboard.pages import HTMX
from tests.support.fake_slurm import boxed, job
from tests.support.readings import card
from tests.support.scripted import ago, batch, server
from tests.support.web import dialog as open_dialog
from tests.support.web import form_values, press, words

pytestmark = pytest.mark.usefixtures("provider")


def fields_of(page):
    fields = {}
    for name, value in re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text):
        fields.setdefault(name, []).append(value)
    return fields


def test_a_blocked_action_is_shown_disabled_with_its_reason(browse):
    page = browse("researcher", "bob").get(f"/jobs/{Job.objects.get().pk}/").text
    assert page.count('aria-disabled="true" title="Only its owner or an operator') == 4


def test_a_selection_is_confirmed_and_a_double_click_acts_once(slurm, poll, browse):
    slurm.jobs += [job(2), job(3, "COMPLETED"), job(4, user_name="bob")]
    poll("jobs")
    client = browse("researcher", "alice")
    dialog = client.get("/jobs/act/extend/", {"id": list(Job.objects.values_list("pk", flat=True))}, headers=HTMX)
    assert all(text in dialog.text for text in ("Extend 2 jobs?", "already ended", "Only its owner"))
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
    assert all(text in log for text in ("operator", "through admin", "runaway", "1 train-1", "Requested"))


def test_the_dialog_never_offers_more_time_than_it_would_accept(slurm, poll, browse):
    alice, pk = browse("researcher", "alice"), Job.objects.get().pk
    press(alice, "job", pk, "extend", amount=220, unit=1)
    opened = open_dialog(alice, "job", pk, "extend")
    assert (form_values(opened)["amount"], " disabled>Extend" in opened.text) == ("20", False)
    opened = open_dialog(alice, "job", f"{pk}&minutes=21", "extend").text
    assert " disabled>Extend" in opened and re.search(r'class="button primary" href="[^"]+\?minutes=21"', opened)
    press(alice, "job", pk, "extend")
    assert " disabled>Extend" in open_dialog(alice, "job", pk, "extend").text
    slurm.jobs += [job(2), job(3)]
    poll("jobs")
    text = words(alice.get("/jobs/act/extend/", {"id": list(Job.objects.values_list("pk", flat=True))}))
    assert all(part in text for part in ("Extend 2 jobs?", "up to 4 h to all of them", "no more time to it. Ask an"))


@pytest.mark.parametrize(("amount", "said"), [(1, "it was not sent twice"), (2, "your change was not sent")])
def test_after_a_lost_reply_the_dialog_tells_what_became_of_the_first_request(amount, said, browse):
    alice = browse("researcher", "alice")
    fields = form_values(open_dialog(alice, "job", Job.objects.get().pk, "extend"))
    assert "first request" not in words(alice.post("/jobs/act/extend/", fields, headers=HTMX))
    text = words(alice.post("/jobs/act/extend/", fields | {"amount": amount}, headers=HTMX))
    assert f"Your first request had arrived, so {said}" in text and "by 1 h" in text and "idempotency" not in text
    assert Action.objects.get().params == {"minutes": 60}


def test_resume_shows_why_each_node_is_out_and_its_open_faults(measure, browse):
    olga, ids = browse("operator", "olga"), dict(Node.objects.values_list("name", "pk"))
    for name, pk in ids.items():
        press(olga, "node", pk, "drain", reason=f"fan of {name}")
    measure({"gpu01": [card(0, remap_failed=True)], "gpu02": [card(0)]})
    one, both = (words(olga.get("/nodes/act/resume/", {"id": pks})) for pks in ([ids["gpu01"]], list(ids.values())))
    for text in (one, both):
        assert "Reason: fan of gpu01 · set by olga" in text and text.count("Open fault on GPU 0") == 1
    assert "fan of gpu02" in both and "on 1 of these nodes" in both


def test_a_drain_is_its_askers_only_while_it_lasts(slurm, poll, api, browse):
    pk, record = Node.objects.get(name="gpu02").pk, slurm.nodes[1]
    record["reason_set_by_user"] = "gpudeck"
    press(browse("operator", "olga"), "node", pk, "drain", reason="fan")
    record["alloc_cpus"] = 1
    poll("nodes")
    assert "Reason: fan · set by olga" in words(browse("viewer").get(f"/nodes/{pk}/"))
    record.update(reason_set_by_user="root", reason_changed_at=boxed(record["reason_changed_at"]["number"] + 5))
    poll("nodes")
    assert (api.node("gpu02")["reason_by"], api.node("gpu02")["drain_reason"]) == ("root", None)


@pytest.mark.parametrize("owner", ["alice", "bob"])
def test_a_rerun_links_to_its_copy_for_those_who_may_see_that(owner, script, poll, browse, api_of, api, settings):
    settings.PRIVATE_JOBS = True
    script.jobs, script.abilities = [batch("first")], {"rerun": Ability()}
    script.evidence = lambda expect: Evidence(True, "Copied.", [batch("second", owner=owner)])
    poll("jobs")
    alice, first = browse("researcher", "alice"), api.job("first")["id"]
    action, copy = press(alice, "job", first, "rerun"), api.job("second")["id"]
    assert api.get(f"actions/{action.pk}")["new_job_id"] == copy
    assert api_of("researcher", "alice").items("actions")[0]["new_job_id"] == (copy if owner == "alice" else None)
    for path in (f"/jobs/{first}/", "/actions/", f"{reverse('outcome')}?id={action.pk}"):
        assert (f'href="/jobs/{copy}/"' in alice.get(path).text) == (owner == "alice")
    back = browse("researcher", owner).get(f"/jobs/{copy}/").text
    assert (f'href="/jobs/{first}/"' in back) == (owner == "alice")


def test_a_requeue_makes_no_new_job(api, work):
    action = work(api.ask(1, "rerun"))
    assert (action.state, action.new_job_id) == ("confirmed", None)


@pytest.mark.parametrize("dated", ["start", "ready", "both", "neither"])
def test_a_servers_timeline_has_each_state_once(dated, script, poll, api, browse):
    times = {"submitted_at": ago(90), "started_at": ago(60) if dated in ("start", "both") else None}
    script.jobs = [server(state="queued", submitted_at=times["submitted_at"])]
    poll("jobs")
    script.jobs = [server(**times)]
    poll("jobs")
    script.jobs = [server(state="running", ready_at=ago(0) if dated in ("ready", "both") else None, **times)]
    poll("jobs")
    page = browse("viewer").get(f"/jobs/{api.job('alice/')['id']}/").text
    timeline = page.partition('<ol class="timeline">')[2].partition("</ol>")[0]
    assert re.findall(r'class="badge \w+">(\w+)', timeline) == ["Queued", "Starting", "Running"]
