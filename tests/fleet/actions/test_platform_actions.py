"""What actions on hosted platforms add: money, values to ask for, and a second step."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.actions import engine
from fleet.models import Action
from fleet.providers.base import Ability, Evidence, Param, Plan
from fleet.providers.errors import Cause, ProviderError
from tests.support.scripted import batch
from tests.support.web import dialog, press, submit, words


@pytest.mark.parametrize("allowed", [False, True])
def test_spending_is_for_operators_unless_the_provider_allows_it(add_script, poll, api_of, browse, allowed):
    script = add_script("cloud", researchers_may_spend=allowed)
    script.jobs = [batch()]
    script.abilities = {"stop": Ability(), "rerun": Ability(consequence="0.29 USD an hour.", spends=True)}
    poll()
    alice = api_of("researcher", "alice")
    assert alice.job("b1")["actions"] == ["rerun", "stop"][not allowed :]
    assert alice.ask("b1", "rerun").status_code == (202 if allowed else 403)
    assert api_of("researcher", "bob").ask("b1", "rerun").status_code == 403
    assert "This spends money. 0.29 USD an hour." in words(
        dialog(browse("operator"), "job", alice.job("b1")["id"], "rerun")
    )


def test_a_typed_name_guards_the_page_the_api_and_a_selection(script, poll, api, browse):
    script.jobs = [batch("b1"), batch("b2")]
    script.abilities = {"delete": Ability(params=(Param("name", "typed", "Its name", expected="b1"),))}
    poll()
    operator, ids = browse("operator"), [api.job(name)["id"] for name in ("b1", "b2")]
    for params in ({}, {"name": "B1"}, {"name": "b1", "force": True}):
        assert api.ask("b1", "delete", {"params": params}).status_code == 422
    assert submit(operator, "job", ids[0], "delete", param_name="b").status_code == 422
    assert "do it alone" in words(dialog(operator, "job", f"{ids[0]}&id={ids[1]}", "delete"))
    assert not Action.objects.exists()
    assert press(operator, "job", ids[0], "delete", param_name="b1").state == "confirmed"
    assert [order.params for order in script.calls] == [{"name": "b1"}]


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
