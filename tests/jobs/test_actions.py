"""Which actions a job allows, and by how much it may be extended."""

import pytest

from tests.support.fake_slurm import boxed, job

pytestmark = pytest.mark.usefixtures("provider")


def test_an_extension_adds_to_the_limit_as_it_is_now(slurm, api, work):
    slurm.jobs = [job(1, limit=500)]
    work(api.ask(1, "extend", {"minutes": 10}))
    assert slurm.writes == [("POST slurm/job/1", {"time_limit": 510})]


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


def test_the_last_known_limits_bind_while_accounting_is_away(slurm, poll, api):
    slurm.qos = [{"name": "normal", "limits": {"max": {"wall_clock": {"per": {"job": boxed(130)}}}}}]
    poll("quotas")
    slurm.overrides["GET slurmdb/.*"] = (502, b"")
    poll("quotas")
    assert "QOS normal" in api.ask(1, "extend", {"minutes": 11}).json()["detail"]


@pytest.mark.parametrize(
    "body", ["", {}, {"minutes": 0}, {"minutes": -5}, {"minutes": 1.5}, {"minutes": True}, {"minutes": 10**30}]
)
def test_minutes_must_be_a_sensible_whole_number(body, api):
    assert api.ask(1, "extend", body).status_code == 422


def test_a_suspended_job_is_not_requeued_into_a_hold(slurm, poll, api):
    slurm.jobs = [job(1, "SUSPENDED")]
    poll("jobs")
    assert api.job(1)["actions"] == ["extend", "shorten", "stop"]
