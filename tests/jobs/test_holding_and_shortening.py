"""Who may hold, unhold and shorten a job, and by how much, whatever its provider."""

import pytest

from fleet.models import Action
from fleet.providers import Ability, WaitCause, Waiting
from jobs.models import Job
from tests.support.scripted import ago, batch

HOUR = 3600


@pytest.fixture
def show(script, poll):
    script.abilities = dict.fromkeys(("extend", "shorten", "hold", "unhold"), Ability())

    def polled(*jobs):
        script.jobs = list(jobs)
        poll("jobs")

    return polled


def held(by):
    return batch(state="queued", time_limit=720, waiting=Waiting(cause=WaitCause.HELD, held_by=by))


@pytest.mark.parametrize(
    ("state", "hours_ago", "most"),
    [
        ("queued", {}, 719),
        ("running", {"started_at": 2}, 598),
        ("suspended", {"started_at": 2}, 598),
        ("running", {"started_at": 2, "deadline": -7}, 418),  # its wait counts too
        ("running", {"started_at": 30, "deadline": -7}, 418),  # the time that it was suspended does not
    ],
)
def test_the_limit_stays_above_the_time_used_even_for_an_operator(show, api, work, state, hours_ago, most):
    show(batch(state=state, time_limit=720, **{name: ago(hours * HOUR) for name, hours in hours_ago.items()}))
    refused = api.ask("b1", "shorten", {"minutes": most + 1})
    assert refused.status_code == 409 and "can be taken off" in refused.json()["detail"]
    assert work(api.ask("b1", "shorten", {"minutes": most})).state == "confirmed"


@pytest.mark.parametrize(
    ("fields", "why"),
    [({}, "no time limit"), ({"time_limit": 720, "started_at": None}, "not known how long")],
)
def test_nothing_is_taken_off_what_is_not_known(show, api, fields, why):
    show(batch(**fields))
    assert why in api.ask("b1", "shorten", {"minutes": 1}).json()["detail"]


@pytest.mark.parametrize(
    "body",
    [
        "",
        *({"minutes": value} for value in (0, -5, 1.5, True, "60", 10**30)),
        {"minutes": 5, "from_limit": 10**30},
        {"minutes": 5, "override": True},
    ],
)
def test_bad_amounts_change_nothing(show, api, body):
    show(batch(time_limit=720))
    assert api.ask("b1", "shorten", body).status_code == 422
    assert not Action.objects.exists()


def test_the_job_is_read_again_before_it_is_shortened(show, script, api, work):
    show(batch(time_limit=720))
    asked = api.ask("b1", "shorten", {"minutes": 700})
    script.jobs = [batch(time_limit=710)]
    assert "has used 14 min of its 11 h 50 min" in work(asked).message
    assert script.calls == []


def test_a_suggestion_takes_its_time_off_once(show, script, api, api_of, work):
    show(batch(state="queued", time_limit=720))
    alice, suggestion = api_of("researcher", "alice"), {"minutes": 60, "from_limit": 720}
    first, again, operators = (who.ask("b1", "shorten", suggestion) for who in (alice, alice, api))
    assert first.json()["id"] == again.json()["id"]
    assert work(first).state == "confirmed"
    script.jobs = [batch(state="queued", time_limit=660)]
    assert "has changed since you looked. It is now 11 h" in work(operators).message
    assert alice.ask("b1", "shorten", suggestion).status_code == 409
    assert len(script.calls) == 1


def test_shortening_adds_nothing_to_the_allowance(show, api_of, work):
    show(batch(time_limit=720))
    alice = api_of("researcher", "alice")
    assert work(alice.ask("b1", "shorten", {"minutes": 370})).state == "confirmed"
    assert alice.ask("b1", "extend", {"minutes": 370}).status_code == 403
    assert work(alice.ask("b1", "extend", {"minutes": 240})).state == "confirmed"
    assert "Only an operator can add" in alice.items("jobs/preview?verb=shorten&job=b1")[0]["consequence"]


@pytest.mark.parametrize("by", ["operator", ""])
@pytest.mark.parametrize("verb", ["hold", "unhold"])
def test_an_owner_neither_lifts_nor_replaces_a_hold_that_is_not_theirs(show, script, api, api_of, work, by, verb):
    show(held(by))
    script.abilities["hold"] = Ability("It is held already.")
    alice = api_of("researcher", "alice")
    refused = alice.ask("b1", verb)
    assert (refused.status_code, refused.json()["detail"]) == (403, alice.job("b1")["blocked_actions"][verb])
    assert work(api.ask("b1", "unhold")).state == "confirmed"


def test_an_owner_lifts_their_own_hold_unless_an_operators_has_replaced_it(show, script, api_of, work):
    show(held("owner"))
    alice = api_of("researcher", "alice")
    assert api_of("researcher", "bob").ask("b1", "unhold").status_code == 403
    assert "already held" in alice.job("b1")["blocked_actions"]["hold"]
    assert work(alice.ask("b1", "unhold")).state == "confirmed"
    asked = alice.ask("b1", "unhold")
    script.jobs = [held("operator")]
    assert work(asked).message.startswith("Only an operator")
    assert (len(script.calls), Job.objects.get().wait.held_by) == (1, "operator")
