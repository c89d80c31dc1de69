from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.utils import timezone

from fleet import config
from fleet.actions import engine
from fleet.actions.engine import sweep_actions
from fleet.actions.request import request_action
from fleet.models import Action, Identity
from jobs.models import Job
from tests.support.fake_slurm import NOW, boxed, job, node
from tests.support.loopback import send
from tests.support.tools import wait_for

pytestmark = pytest.mark.usefixtures("provider")


def again(action):
    engine.advance(action.pk)
    action.refresh_from_db()
    return action


def age(minutes, field="requested_at"):
    Action.objects.update(**{field: timezone.now() - timedelta(minutes=minutes), "due_at": timezone.now()})


@pytest.mark.parametrize(
    ("verb", "body", "sent", "state"),
    [
        ("stop", "", ("DELETE slurm/job/1", {}), "stopped"),
        ("extend", {"minutes": 45}, ("POST slurm/job/1", {"time_limit": 165}), "running"),
        ("rerun", {"reason": "bad node"}, ("POST slurm/jobs/requeue", {"jobs": ["1"]}), "queued"),
    ],
)
def test_stored_first_then_sent_once_and_confirmed(verb, body, sent, state, slurm, api, work, enqueued):
    accepted = api.ask(1, verb, body)
    assert (accepted.json()["state"], slurm.writes, enqueued) == ("requested", [], [("actions", accepted.json()["id"])])
    action = again(work(accepted))
    assert (action.state, action.actor, slurm.writes, api.job(1)["state"]) == ("confirmed", "operator", [sent], state)


def test_drain_needs_a_reason_and_resume_undoes_it(slurm, api, work):
    assert api.ask_node("gpu02", "drain").status_code == 422
    assert api.ask_node("gpu02", "resume").status_code == 409
    assert work(api.ask_node("gpu02", "drain", {"reason": "fan"})).state == "confirmed"
    assert (api.node("gpu02")["state"], api.node("gpu02")["reason"]) == ("drained", "fan")
    assert work(api.ask_node("gpu02", "resume")).state == "confirmed"
    assert api.node("gpu02")["gpus_free"] == 4


def test_a_resume_does_not_undo_a_drain_that_was_not_seen(slurm, api, work):
    work(api.ask_node("gpu02", "drain", {"reason": "fan"}))
    accepted = api.ask_node("gpu02", "resume")
    slurm.nodes[1] = node("gpu02", "IDLE+DRAIN", reason="on fire", reason_changed_at=boxed(NOW + 9999))
    assert "on fire" in work(accepted).message and len(slurm.writes) == 1


@pytest.mark.parametrize("verb", ["stop", "rerun"])
@pytest.mark.parametrize(
    "now",
    [[job(1, restart_cnt=1, submit_time=boxed(NOW))], [job(1, "COMPLETED")], [job(1, submit_time=boxed(NOW))], []],
    ids=["requeued", "finished", "id reused", "gone"],
)
def test_it_is_bound_to_the_attempt_that_was_seen(verb, now, slurm, api, work):
    accepted = api.ask(1, verb)
    slurm.jobs = now
    action = work(accepted)
    assert (action.state, slurm.writes) == ("failed", []) and "Nothing was sent" in action.message


def test_an_outdated_view_is_refused_at_once(slurm, poll, api):
    seen = api.job(1)["attempt"]
    slurm.jobs = [job(1, restart_cnt=1, submit_time=boxed(NOW))]
    poll("jobs")
    assert api.ask(1, "stop", {"attempt": seen}).status_code == 409


def test_an_extension_adds_to_the_limit_as_it_is_now(slurm, api, work):
    slurm.jobs = [job(1, limit=500)]
    work(api.ask(1, "extend", {"minutes": 10}))
    assert slurm.writes == [("POST slurm/job/1", {"time_limit": 510})]


@pytest.mark.parametrize("by", ["worker", "beat"])
def test_after_five_minutes_it_is_dropped(by, slurm, api, work):
    accepted = api.ask(1, "stop")
    age(6)
    if by == "beat":
        sweep_actions()
        assert Action.objects.get().state == "failed"
    assert "five minutes" in work(accepted).message and slurm.writes == []


def test_a_lost_message_is_made_up_for(api, enqueued):
    api.ask(1, "stop")
    enqueued.clear()
    age(1)
    sweep_actions()
    sweep_actions()
    assert enqueued == [("actions", Action.objects.get().pk)]


def test_pausing_the_provider_holds_back_what_was_requested(provider, slurm, api, work):
    accepted = api.ask(1, "stop")
    config.set_paused(provider, True)
    assert (work(accepted).state, slurm.writes) == ("failed", [])


def test_acceptance_is_not_confirmation(slurm, api, work):
    slurm.obeys = False
    action = work(api.ask(1, "stop"))
    assert again(action).state == "sent"
    age(10, "sent_at")
    assert (again(action).state, action.due_at, len(slurm.writes)) == ("unknown", None, 1)


def test_after_a_time_out_it_is_unknown_and_never_repeated(slurm, api, work, monkeypatch):
    monkeypatch.setattr(engine, "CALL_SECONDS", 1)
    slurm.overrides["POST .*"] = slurm.hang
    action = again(work(api.ask(1, "rerun")))
    assert (action.state, len(slurm.writes)) == ("unknown", 1) and "not sent again" in action.message
    slurm.act(*slurm.writes[0])
    assert (again(action).state, len(slurm.writes)) == ("confirmed", 1)


def test_an_error_beside_a_real_effect_is_a_success(slurm, api, work):
    def obey_and_complain(handler):
        slurm.act(*slurm.writes[0])
        send(handler, 500, {"errors": [{"description": "job array update failed"}]})

    slurm.overrides["POST .*"] = obey_and_complain
    assert work(api.ask(1, "extend", {"minutes": 5})).state == "confirmed"


def test_a_worker_that_dies_while_sending_is_not_made_up_for_by_sending_again(slurm, api, work, monkeypatch):
    def die(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fleet.providers.slurm.client.rest.Rest.requeue", die)
        work(api.ask(1, "rerun"))
    action = again(Action.objects.get())
    assert (action.state, slurm.writes) == ("unknown", []) and "worker stopped" in action.message


def test_an_unreachable_provider_fails_the_action_plainly(slurm, api, work):
    accepted = api.ask(1, "stop")
    slurm.close()
    assert "unreachable" in work(accepted).message


def test_an_idempotency_key_stands_for_one_request(slurm, api, work):
    key = {"Idempotency-Key": "k1"}
    first = work(api.ask(1, "extend", {"minutes": 5}, **key))
    repeated = api.ask(1, "extend", {"minutes": 5}, **key)
    assert (repeated.status_code, repeated.json()["id"], repeated.json()["state"]) == (202, first.pk, "confirmed")
    assert api.ask(1, "extend", {"minutes": 6}, **key).status_code == 409
    assert Action.objects.count() == 1


def test_two_extensions_with_their_own_keys_go_in_order(slurm, api, work):
    first, second = (api.ask(1, "extend", {"minutes": 5}, **{"Idempotency-Key": key}) for key in "ab")
    assert work(second).state == "requested"
    work(first), work(second)
    assert [body["time_limit"] for _, body in slurm.writes] == [125, 130]


def together(task, count=6):
    def run(number):
        try:
            return task(number)
        except Exception as error:
            return error
        finally:
            connection.close()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.django_db(transaction=True)
def test_simultaneous_clicks_and_workers_act_once(slurm, person):
    actor, target = person("operator").as_actor(), Job.objects.get()
    asked = together(lambda _: request_action(actor, target, "extend", source="web", params={"minutes": 5}).pk)
    assert set(asked) == {Action.objects.get().pk}
    assert together(lambda _: engine.advance(asked[0])) == [None] * 6
    assert (Action.objects.get().state, len(slurm.writes)) == ("confirmed", 1)


@pytest.mark.django_db(transaction=True)
def test_simultaneous_requests_cannot_pass_the_allowance(person):
    actor, target = person("researcher", "alice").as_actor(), Job.objects.get()
    together(lambda n: request_action(actor, target, "extend", source="api", params={"minutes": 100}, key=str(n)))
    assert Action.objects.count() == 2


@pytest.mark.scaled  # SQLite has one writer at a time
@pytest.mark.django_db(transaction=True)
def test_a_stop_is_sent_while_a_poll_of_its_site_is_being_stored(slurm, provider, person):
    def click_and_work():
        with closing(connection):
            engine.advance(request_action(actor, target, "stop", source="web").pk)

    actor, target = person("operator").as_actor(), Job.objects.get()
    with ThreadPoolExecutor(1) as worker, transaction.atomic():
        provider.lock()
        done = worker.submit(click_and_work)
        wait_for(lambda: slurm.writes, "the stop to reach Slurm")
    done.result()
    assert Action.objects.get().state == "confirmed"


def test_a_researchers_allowance_is_a_total_for_the_job(api, api_of, work):
    alice = api_of("researcher", "alice")
    assert work(api.ask(1, "extend", {"minutes": 500})).state == "confirmed"
    assert work(alice.ask(1, "extend", {"minutes": 200})).state == "confirmed"
    refused = alice.ask(1, "extend", {"minutes": 41})
    assert refused.status_code == 403 and "40 min" in refused.json()["detail"]
    assert alice.ask(1, "extend", {"minutes": 1, "override": True}).status_code == 403
    assert work(alice.ask(1, "extend", {"minutes": 40})).state == "confirmed"


def test_a_researcher_is_refused_while_the_limits_cannot_be_read(slurm, api, api_of, work):
    slurm.overrides["GET slurmdb/qos"] = (502, b"")
    assert "cannot be checked" in work(api_of("researcher", "alice").ask(1, "extend", {"minutes": 5})).message
    assert work(api.ask(1, "extend", {"minutes": 5})).state == "confirmed"


def test_the_partitions_limit_holds_unless_an_operator_overrides(api, work):
    refused = api.ask(1, "extend", {"minutes": 2761})
    assert refused.status_code == 409 and "at most 1 d 22 h can be added" in refused.json()["detail"]
    assert work(api.ask(1, "extend", {"minutes": 2761, "override": True})).state == "confirmed"


@pytest.mark.parametrize(
    "body", ["", {}, {"minutes": 0}, {"minutes": -5}, {"minutes": 1.5}, {"minutes": True}, {"minutes": 10**30}]
)
def test_minutes_must_be_a_sensible_whole_number(body, api):
    assert api.ask(1, "extend", body).status_code == 422


def test_who_owns_a_job(provider, slurm, add_provider, person, api_of):
    def may_stop(role, name):
        client = api_of(role, name)
        status = client.ask(1, "stop").status_code
        assert ("stop" in client.job(1)["actions"]) == (status == 202)
        return status

    assert (may_stop("researcher", "alice"), may_stop("researcher", "Alice")) == (202, 403)
    link = Identity.objects.create(provider=provider, username="alice", user=person("researcher", "a.smith"))
    assert (may_stop("researcher", "a.smith"), may_stop("researcher", "alice")) == (202, 403)
    link.user = person("viewer")
    link.save()
    assert may_stop("viewer", "viewer") == 403
    link.delete()
    add_provider(slurm.settings())
    assert may_stop("researcher", "alice") == 403


def test_a_read_only_provider(slurm, add_provider, api):
    add_provider(slurm.settings(read_only=True))
    refused = api.ask(1, "stop")
    assert (refused.status_code, api.job(1)["actions"]) == (409, []) and "read only" in refused.json()["detail"]


def test_the_last_known_limits_bind_while_accounting_is_away(slurm, poll, api):
    slurm.qos = [{"name": "normal", "limits": {"max": {"wall_clock": {"per": {"job": boxed(130)}}}}}]
    poll("quotas")
    slurm.overrides["GET slurmdb/.*"] = (502, b"")
    poll("quotas")
    assert "QOS normal" in api.ask(1, "extend", {"minutes": 11}).json()["detail"]


def test_a_suspended_job_is_not_requeued_into_a_hold(slurm, poll, api):
    slurm.jobs = [job(1, "SUSPENDED")]
    poll("jobs")
    assert api.job(1)["actions"] == ["extend", "stop"]
