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
from fleet.models import Action
from fleet.providers.base import Ability, Evidence, Plan
from fleet.providers.errors import Cause, ProviderError
from jobs.models import Job
from tests.support.fake_slurm import NOW, boxed, job, node
from tests.support.loopback import send
from tests.support.scripted import batch
from tests.support.tools import wait_for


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
@pytest.mark.both_databases
def test_stored_first_then_sent_once_and_confirmed(provider, verb, body, sent, state, slurm, api, work, enqueued):
    accepted = api.ask(1, verb, body)
    assert (accepted.json()["state"], slurm.writes, enqueued) == ("requested", [], [("actions", accepted.json()["id"])])
    action = again(work(accepted))
    assert (action.state, action.actor, slurm.writes, api.job(1)["state"]) == ("confirmed", "operator", [sent], state)


def test_drain_needs_a_reason_and_resume_undoes_it(provider, slurm, api, work):
    assert api.ask_node("gpu02", "drain").status_code == 422
    assert api.ask_node("gpu02", "resume").status_code == 409
    assert work(api.ask_node("gpu02", "drain", {"reason": "fan"})).state == "confirmed"
    assert (api.node("gpu02")["state"], api.node("gpu02")["reason"]) == ("drained", "fan")
    assert work(api.ask_node("gpu02", "resume")).state == "confirmed"
    assert api.node("gpu02")["gpus_free"] == 4


def test_a_resume_does_not_undo_a_drain_that_was_not_seen(provider, slurm, api, work):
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
def test_it_is_bound_to_the_attempt_that_was_seen(provider, verb, now, slurm, api, work):
    accepted = api.ask(1, verb)
    slurm.jobs = now
    action = work(accepted)
    assert (action.state, slurm.writes) == ("failed", []) and "Nothing was sent" in action.message


@pytest.mark.parametrize("by", ["worker", "beat"])
def test_after_five_minutes_it_is_dropped(provider, by, slurm, api, work):
    accepted = api.ask(1, "stop")
    age(6)
    if by == "beat":
        sweep_actions()
        assert Action.objects.get().state == "failed"
    assert "five minutes" in work(accepted).message and slurm.writes == []


def test_a_lost_message_is_made_up_for(provider, api, enqueued):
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


def test_acceptance_is_not_confirmation(provider, slurm, api, work):
    slurm.obeys = False
    action = work(api.ask(1, "stop"))
    assert again(action).state == "sent"
    age(10, "sent_at")
    assert (again(action).state, action.due_at, len(slurm.writes)) == ("unknown", None, 1)


def test_after_a_time_out_it_is_unknown_and_never_repeated(provider, slurm, api, work, monkeypatch):
    monkeypatch.setattr(engine, "CALL_SECONDS", 1)
    slurm.overrides["POST .*"] = slurm.hang
    action = again(work(api.ask(1, "rerun")))
    assert (action.state, len(slurm.writes)) == ("unknown", 1) and "not sent again" in action.message
    slurm.act(*slurm.writes[0])
    assert (again(action).state, len(slurm.writes)) == ("confirmed", 1)


def test_an_error_beside_a_real_effect_is_a_success(provider, slurm, api, work):
    def obey_and_complain(handler):
        slurm.act(*slurm.writes[0])
        send(handler, 500, {"errors": [{"description": "job array update failed"}]})

    slurm.overrides["POST .*"] = obey_and_complain
    assert work(api.ask(1, "extend", {"minutes": 5})).state == "confirmed"


def test_a_worker_that_dies_while_sending_is_not_made_up_for_by_sending_again(provider, slurm, api, work, monkeypatch):
    def die(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fleet.providers.slurm.client.rest.Rest.requeue", die)
        work(api.ask(1, "rerun"))
    action = again(Action.objects.get())
    assert (action.state, slurm.writes) == ("unknown", []) and "worker stopped" in action.message


def test_an_unreachable_provider_fails_the_action_plainly(provider, slurm, api, work):
    accepted = api.ask(1, "stop")
    slurm.close()
    assert "unreachable" in work(accepted).message


def test_two_extensions_with_their_own_keys_go_in_order(provider, slurm, api, work):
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
@pytest.mark.both_databases
def test_simultaneous_clicks_and_workers_act_once(provider, slurm, person):
    actor, target = person("operator").as_actor(), Job.objects.get()
    asked = together(lambda _: request_action(actor, target, "extend", source="web", params={"minutes": 5}).pk)
    assert set(asked) == {Action.objects.get().pk}
    assert together(lambda _: engine.advance(asked[0])) == [None] * 6
    assert (Action.objects.get().state, len(slurm.writes)) == ("confirmed", 1)


@pytest.mark.django_db(transaction=True)
@pytest.mark.both_databases
def test_simultaneous_requests_cannot_pass_the_allowance(provider, person):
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


# An action with two steps.


@pytest.fixture
def restart(script, poll, api, work):
    """An action whose first step is sent, and whose second becomes due once the script says `stopped`."""
    script.jobs, script.abilities, script.stopped = [batch()], {"rerun": Ability(label="Restart")}, False
    script.second = lambda: script.calls.append("start")

    def evidence(expect):
        due = script.stopped and not expect.get("started")
        return Evidence(("start" in script.calls) or None, then=Plan(script.second, {"started": True}) if due else None)

    script.evidence = evidence
    poll()
    action = work(api.ask("b1", "rerun"))
    assert (action.state, action.verb_label, len(script.calls)) == ("sent", "Restart", 1)
    script.stopped = True
    return action


def advance(action):
    engine.advance(action.pk)
    action.refresh_from_db()
    return action.state


def test_the_second_step_is_sent_once(script, restart):
    assert [advance(restart), advance(restart)] == ["confirmed", "confirmed"]
    assert script.calls[1:] == ["start"]


def test_a_second_step_that_timed_out_is_not_repeated(script, restart):
    def time_out():
        script.calls.append("lost")
        raise ProviderError(Cause.TIMEOUT, "No answer.")

    script.second = time_out
    assert [advance(restart), advance(restart)] == ["unknown", "unknown"]
    assert script.calls[1:] == ["lost"]


def test_a_second_step_is_never_sent_late(script, restart):
    Action.objects.update(requested_at=timezone.now() - timedelta(minutes=6))
    assert advance(restart) == "failed"
    assert "first step was carried out" in restart.message
    assert len(script.calls) == 1
