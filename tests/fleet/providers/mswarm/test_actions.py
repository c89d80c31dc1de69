"""Stop and rerun."""

import pytest

from fleet.actions import engine
from jobs.models import Job
from tests.standins.mswarm import error, job_request
from tests.support.web import press


@pytest.fixture
def feeds():
    return ("jobs",)


def test_stop_and_retry_through_the_pages(node, api, browse, work):
    operator, pk = browse("operator"), api.job("render")["id"]
    assert press(operator, "job", pk, "stop").state == "confirmed"
    assert api.job("render")["state"] == "stopped"
    assert press(operator, "job", pk, "rerun").state == "confirmed"
    assert (api.job("render")["state"], api.job("render")["restarts"]) == ("queued", 1)
    assert Job.objects.get(pk=pk).attempts.count() == 2
    assert [request.path.rpartition("/")[2] for request in node.writes] == ["cancel", "retry"]


@pytest.mark.parametrize(("ending", "state"), [("cancelled", "confirmed"), ("succeeded", "failed")])
def test_a_stop_waits_for_its_effect(ending, state, node, api, work):
    node.cancels_at_once = False
    action = work(api.ask("render", "stop"))
    assert action.state == "sent"
    node.finish("render", ending)
    engine.advance(action.pk)
    action.refresh_from_db()
    assert (action.state, len(node.writes)) == (state, 1)


def test_a_stop_does_not_hit_a_later_run(node, api, work):
    accepted = api.ask("render", "stop")
    node.jobs["render"]["job"]["retry"]["retry_count"] = 1
    assert (work(accepted).state, node.writes) == ("failed", [])


@pytest.fixture
def succeeded(node, poll):
    node.add("done", job_request(2, idempotency_key="once"))
    node.start("done")
    node.finish("done", "succeeded")
    poll("jobs")
    poll("jobs")


def test_a_succeeded_job_is_submitted_as_a_copy(node, succeeded, api, browse, work):
    action = press(browse("operator"), "job", api.job("done")["id"], "rerun")
    copy = f"gpudeck-{action.uuid}"
    assert (action.state, api.job(copy)["state"], api.job("done")["state"]) == ("confirmed", "queued", "succeeded")
    assert node.jobs[copy]["job"]["job"] == job_request(2)
    assert "PLANTED" not in str(vars(action))


def test_a_copy_whose_answer_is_lost_is_found_and_not_sent_again(node, succeeded, api, work):
    node.fault = lambda request: request.method == "POST" and node.answer(request) and (502, b"")
    assert (work(api.ask("done", "rerun")).state, len(node.writes)) == ("confirmed", 1)


def test_a_refusal_does_not_repeat_the_jobs_arguments(node, succeeded, api, work):
    node.fault = lambda request: request.method == "POST" and error(400, "validation_failed", "PLANTED-argument")
    action = work(api.ask("done", "rerun"))
    assert action.state == "failed" and "validation_failed" in action.message
    assert "PLANTED" not in str(vars(action))


def test_nothing_is_sent_for_a_job_that_the_node_forgot(node, succeeded, api, work):
    node.clear()
    action = work(api.ask("done", "rerun"))
    assert (action.state, node.writes) == ("failed", []) and "no longer has" in action.message
