from datetime import timedelta

import pytest

from fleet.actions import engine
from jobs.models import Job
from tests.standins.nosana import OWNER, WRONG_STATE, operation
from tests.support.web import dialog, words


@pytest.fixture
def feeds():
    return ("jobs",)


def look_again(action):
    engine.advance(action.pk)
    action.refresh_from_db()
    return action


def on_write(nosana, reply):
    nosana.fault = lambda request: None if request.method == "GET" else reply(request)


def lose_the_answer(nosana):
    on_write(nosana, lambda request: nosana.answer(request) and (504, b"Gateway Timeout"))


def rerun(nosana, api, work):
    nosana.paid_posts_allowed = 1
    return work(api.ask("done", "rerun"))


def test_extend_adds_seconds_under_the_actions_key(nosana, api, work):
    action = work(api.ask("running", "extend", {"minutes": 30}))
    [request] = nosana.writes
    assert (request.json, request.headers["Idempotency-Key"]) == ({"seconds": 1800}, str(action.uuid))
    assert (action.state, action.answer) == ("confirmed", "Accepted, for $0.15.")
    assert api.job("running")["time_limit_minutes"] == 150


def test_extending_a_job_that_ends_meanwhile_is_no_success(nosana, api, work):
    on_write(nosana, lambda request: nosana.end("running", operation()))
    action = work(api.ask("running", "extend", {"minutes": 30}))
    assert action.state == "failed"
    assert "nothing was charged" in action.message


@pytest.mark.parametrize(("strategy", "state"), [("SIMPLE", "confirmed"), ("SIMPLE-EXTEND", "unknown")])
def test_an_extension_with_a_lost_answer_is_not_mistaken_for_a_renewal(nosana, poll, api, work, strategy, state):
    nosana.deployments["whisper"]["strategy"] = strategy
    poll("jobs")
    lose_the_answer(nosana)
    assert look_again(work(api.ask("running", "extend", {"minutes": 30}))).state == state
    assert len(nosana.writes) == 1


@pytest.mark.parametrize("name", ["running", "queued"])
def test_stop_a_job(nosana, poll, api, work, name):
    action = work(api.ask(name, "stop"))
    assert (action.state, nosana.writes[0].headers["Idempotency-Key"]) == ("confirmed", str(action.uuid))
    poll("jobs")
    assert (api.job(name)["state"], api.job(name)["actions"]) == ("stopped", ["rerun"])


def test_a_job_that_finished_first_was_not_stopped(nosana, api, work):
    on_write(nosana, lambda request: nosana.end("running", operation()))
    assert work(api.ask("running", "stop")).state == "failed"
    assert api.job("running")["state"] == "succeeded"


def test_what_would_only_cost_more_is_blocked(nosana, poll, api):
    nosana.deployments["whisper"]["strategy"] = "INFINITE"
    poll("jobs")
    refusals = {"stop": "Stop the deployment instead", "rerun": "second paid job", "extend": "never used"}
    for verb, why in refusals.items():
        response = api.ask("running", verb, {"minutes": 30} if verb == "extend" else "")
        assert response.status_code == 409
        assert why in response.content.decode()


def test_a_rerun_is_followed_to_its_end_outside_any_deployment(nosana, poll, api, work):
    action = rerun(nosana, api, work)
    [request] = nosana.writes
    assert request.json == {"ipfsHash": "QmDefinition", "market": "7AtiMarket", "timeout": 7200}
    assert (action.state, request.headers["Idempotency-Key"]) == ("confirmed", str(action.uuid))
    nosana.post("job3", started=5)
    poll("jobs")
    job = api.job("job3")
    assert (job["state"], job["parent"], job["owner"], job["details"]["Rerun of"]) == ("running", None, OWNER, "done")
    nosana.end("job3", operation(2))
    poll("jobs")
    nosana.requests.clear()
    poll("jobs")
    assert (api.job("job3")["state"], api.job("done")["state"]) == ("failed", "succeeded")
    assert "/jobs/job3" not in [request.path for request in nosana.requests]
    assert Job.objects.get(native_id="job3").attempts.count() == 1


def test_a_rerun_that_nosana_is_slow_to_show_is_kept(nosana, poll, api, work):
    nosana.unindexed.add("job3")
    action = rerun(nosana, api, work)
    poll("jobs")
    assert (action.state, api.job("job3")["state"]) == ("sent", "queued")
    nosana.unindexed.clear()
    assert look_again(action).state == "confirmed"
    assert work(api.ask("job3", "stop")).state == "confirmed"
    poll("jobs")
    assert api.job("job3")["state"] == "stopped"


def test_a_rerun_that_never_shows_is_lost_in_the_end(nosana, poll, api, work, monkeypatch):
    nosana.unindexed.add("job3")
    rerun(nosana, api, work)
    monkeypatch.setattr("fleet.providers.nosana.jobs.NEW_JOB_GRACE", timedelta(0))
    poll("jobs")
    assert api.job("job3")["state"] == "lost"


def test_a_paid_rerun_is_not_sent_twice_by_two_people_or_after_a_lost_answer(nosana, api, api_of, work):
    lose_the_answer(nosana)
    nosana.paid_posts_allowed = 1
    first = api.ask("done", "rerun")
    second = api_of("admin").ask("done", "rerun")
    assert (second.status_code, "by operator is under way" in second.json()["detail"]) == (409, True)
    assert work(first).state == "unknown"
    assert "may yet take effect" in api.ask("done", "rerun").json()["detail"]
    assert len(nosana.writes) == 1


def test_a_rerun_with_a_lost_answer_is_unknown_and_posts_once(nosana, api, work):
    lose_the_answer(nosana)
    nosana.jobs["done"]["jobResult"] = None
    assert look_again(rerun(nosana, api, work)).state == "unknown"
    assert (len(nosana.writes), len(nosana.jobs)) == (1, 4)
    assert (api.job("done")["state"], api.job("done")["exit_code"]) == ("succeeded", 0)


@pytest.mark.parametrize(
    ("name", "reply", "state", "why"),
    [
        ("running", (402, {"message": "No"}), "failed", "out of credits"),
        ("running", (403, {"code": "INSUFFICIENT_SCOPE"}), "failed", "lacks a scope"),
        ("running", (409, {"code": "IDEMPOTENCY_KEY_IN_PROGRESS"}), "unknown", "still working"),
        ("whisper", WRONG_STATE, "failed", "incorrect state"),
        ("whisper", (500, {"error": "Something went wrong"}), "unknown", "not sent again"),
    ],
)
def test_refusals_and_open_outcomes(nosana, api, work, name, reply, state, why):
    on_write(nosana, lambda request: reply)
    action = look_again(work(api.ask(name, "stop")))
    assert (action.state, len(nosana.writes)) == (state, 1)
    assert why in action.message


def test_stop_and_start_a_deployment(nosana, poll, api, work):
    action = work(api.ask("whisper", "stop"))
    assert (action.state, api.job("whisper")["state"]) == ("sent", "stopping")
    nosana.settle()
    assert look_again(action).state == "confirmed"
    poll("jobs")
    assert {api.job(name)["state"] for name in ("whisper", "running", "queued")} == {"stopped"}
    action = work(api.ask("whisper", "rerun"))
    assert (action.state, action.verb_label) == ("confirmed", "Start")
    nosana.settle()
    poll("jobs")
    assert (api.job("whisper")["state"], api.job("job3")["parent"]) == ("running", "whisper")
    attempts = Job.objects.get(native_id="whisper").attempts.order_by("queued_at")
    assert [attempt.outcome for attempt in attempts] == ["stopped", ""]


def test_a_start_that_falls_back_at_once_has_failed(nosana, poll, api, work):
    def start_and_fail(request):
        reply = nosana.answer(request)
        nosana.deployments["broken"]["status"] = "ERROR"
        return reply

    nosana.deploy("broken", "ERROR")
    poll("jobs")
    on_write(nosana, start_and_fail)
    assert work(api.ask("broken", "rerun")).state == "failed"


def test_a_new_revision_is_not_what_the_person_saw(nosana, api, work):
    nosana.deployments["whisper"]["active_revision"] = 2
    assert (work(api.ask("whisper", "stop")).state, nosana.writes) == ("failed", [])


def test_the_time_limit_is_a_total_in_minutes(nosana, poll, api, work):
    assert api.ask("whisper", "set_limit", {"params": {"minutes": 59}}).status_code in (400, 422)
    assert "already 2 h" in work(api.ask("whisper", "set_limit", {"params": {"minutes": 120}})).message
    assert work(api.ask("whisper", "set_limit", {"params": {"minutes": 180}})).state == "confirmed"
    assert [request.json for request in nosana.writes] == [{"timeout": 180}]
    poll("jobs")
    assert api.job("running")["time_limit_minutes"] == 180


def test_owners_spend_only_where_allowed(nosana, add_provider, api_of, work):
    owner = api_of("researcher", OWNER)
    add_provider(nosana.settings(same_usernames=True), "market", "nosana")
    assert [owner.job(name)["actions"] for name in ("running", "done", "whisper")] == [["stop"], [], ["stop"]]
    assert owner.ask("done", "rerun").status_code == 403
    add_provider(nosana.settings(same_usernames=True, researchers_may_spend=True), "market", "nosana")
    assert work(owner.ask("running", "extend", {"minutes": 5})).state == "confirmed"
    limits = [work(owner.ask("whisper", "set_limit", {"params": {"minutes": total}})) for total in (9000, 60)]
    assert [action.state for action in limits] == ["failed", "confirmed"]


def test_a_deployment_that_waits_for_credits_is_not_started_a_second_time(nosana, poll, api, work):
    nosana.deploy("poor", "STOPPED")
    poll("jobs")
    asked = api.ask("poor", "rerun")
    nosana.deploy("poor", "INSUFFICIENT_FUNDS")
    assert (work(asked).state, nosana.writes) == ("failed", [])
    assert "double the bill" in api.ask("poor", "rerun").json()["detail"]
    nosana.settle()
    poll("jobs")
    assert (api.job("poor")["state"], Job.objects.filter(parent="poor").count()) == ("running", 1)


@pytest.mark.parametrize(
    ("status", "promise", "minutes"),
    [("RUNNING", "Running jobs are lengthened", 180), ("INSUFFICIENT_FUNDS", "later jobs only", 120)],
)
def test_a_new_time_limit_does_what_its_dialog_says(nosana, poll, api, work, browse, status, promise, minutes):
    nosana.deployments["whisper"]["status"] = status
    poll("jobs")
    assert promise in words(dialog(browse("operator"), "job", api.job("whisper")["id"], "set_limit"))
    work(api.ask("whisper", "set_limit", {"params": {"minutes": 180}}))
    poll("jobs")
    assert api.job("running")["time_limit_minutes"] == minutes


def test_a_proxys_404_does_not_end_a_job_that_no_list_has(nosana, poll, api, work):
    rerun(nosana, api, work)
    nosana.fault = lambda request: (404, b"default backend - 404") if request.path.startswith("/jobs/") else None
    poll("jobs")
    assert (api.job("job3")["state"], api.job("job3")["stale"]) == ("queued", True)
