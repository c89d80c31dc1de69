"""Which requests are accepted: from whom, with which values, and how often."""

import pytest

from fleet.models import Action, Identity
from fleet.providers.base import Ability, Param
from tests.support.fake_slurm import NOW, boxed, job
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


def test_an_outdated_view_is_refused_at_once(provider, slurm, poll, api):
    seen = api.job(1)["attempt"]
    slurm.jobs = [job(1, restart_cnt=1, submit_time=boxed(NOW))]
    poll("jobs")
    assert api.ask(1, "stop", {"attempt": seen}).status_code == 409


@pytest.mark.both_databases
def test_an_idempotency_key_identifies_one_request(provider, api, work):
    key = {"Idempotency-Key": "k1"}
    first = work(api.ask(1, "extend", {"minutes": 5}, **key))
    repeated = api.ask(1, "extend", {"minutes": 5}, **key)
    assert (repeated.status_code, repeated.json()["id"], repeated.json()["state"]) == (202, first.pk, "confirmed")
    assert api.ask(1, "extend", {"minutes": 6}, **key).status_code == 409
    assert Action.objects.count() == 1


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


def test_a_read_only_provider(provider, slurm, add_provider, api):
    add_provider(slurm.settings(read_only=True))
    refused = api.ask(1, "stop")
    assert (refused.status_code, api.job(1)["actions"]) == (409, []) and "read only" in refused.json()["detail"]
