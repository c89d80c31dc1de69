"""The adapter's own rules, which hold whatever the layers above have checked."""

import time

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.base import Order
from fleet.providers.errors import ProviderError
from fleet.providers.reports import JobReport, JobState
from tests.support.fake_slurm import boxed, job, partition

ADMIN_HOLD = {"state_reason": "JobHeldAdmin", "priority": boxed(0)}


@pytest.fixture
def plan(at_version):
    def make(record, verb, version=45, privileged=False, **params):
        adapter = online_adapter(at_version(version, [record]), 10)
        fresh = adapter.read_job(JobReport(native_id="1", state=JobState.QUEUED))
        assert not adapter.job_abilities(fresh)[verb].blocked or not privileged
        return adapter.plan_job(Order(verb, params, "", privileged), fresh)

    return make


def running_for(seconds, state="RUNNING", **fields):
    start = int(time.time()) - seconds
    return job(1, state, start_time=boxed(start), end_time=boxed(start + 7200), **fields)


@pytest.mark.parametrize("verb", ["hold", "unhold"])
def test_an_owner_cannot_touch_an_operators_hold(verb, plan):
    with pytest.raises(ProviderError, match="Only an operator"):
        plan(job(1, "PENDING", **ADMIN_HOLD), verb)


@pytest.mark.parametrize(("privileged", "body"), [(False, {"hold": True, "user_id": "alice"}), (True, {"hold": True})])
def test_a_hold_is_placed_in_the_askers_name(privileged, body, plan, slurm):
    plan(job(1, "PENDING"), "hold", privileged=privileged).send()
    assert slurm.writes == [("POST slurm/job/1", body)]


def test_an_owners_hold_is_never_sent_as_an_operators(plan):
    with pytest.raises(ProviderError, match="Use scontrol hold"):
        plan(job(1, "PENDING"), "hold", version=38)


def test_a_token_that_may_not_act_for_the_owner(plan, slurm):
    slurm.overrides["POST .*"] = (500, {"errors": [{"error_number": 2010, "error": "Invalid user id"}]})
    with pytest.raises(ProviderError, match="AdminLevel=Admin") as refusal:
        plan(job(1, "PENDING"), "hold").send()
    assert not refusal.value.may_have_acted and "AdminLevel" not in refusal.value.explanation


def test_a_hold_that_reaches_a_job_as_it_starts_is_taken_back(at_version, slurm, api, finish, monkeypatch):
    at_version(45, [job(1, "PENDING")])
    act = slurm.act

    def start_first(route, body):
        slurm.jobs[0] |= {name: value for name, value in job(1).items() if name != "state_reason"}
        return act(route, body)

    monkeypatch.setattr(slurm, "act", start_first)
    action = finish(api.ask(1, "hold"))
    assert (action.state, action.message) == ("failed", "The job started before it could be held, and runs on.")
    assert [body for _, body in slurm.writes] == [{"hold": True}, {"hold": False}]


def test_an_owners_late_hold_takes_back_no_operators(at_version):
    adapter = online_adapter(at_version(45, [job(1, **ADMIN_HOLD)]), 10)
    evidence = adapter.check_job(Order("hold", {}, "", False), JobReport(native_id="1", state=JobState.QUEUED), {})
    assert (evidence.done, evidence.then) == (False, None)


@pytest.mark.parametrize(
    ("record", "most"),
    [
        (lambda: job(1, "PENDING"), 119),
        (lambda: running_for(630), 108),
        (lambda: running_for(630, "RUNNING+STOPPED"), 108),
        (lambda: running_for(6000, "SUSPENDED"), 109),  # ten minutes of it running
    ],
    ids=["waiting", "running", "sent SIGSTOP", "suspended"],
)
@pytest.mark.parametrize("more", [0, 1, 500])
def test_even_an_operator_must_leave_a_minute(record, most, more, plan, slurm):
    if more:
        with pytest.raises(ProviderError, match="must keep a minute"):
            plan(record(), "shorten", privileged=True, minutes=most + more)
    else:
        plan(record(), "shorten", privileged=True, minutes=most).send()
    assert [body for _, body in slurm.writes] == ([] if more else [{"time_limit": 120 - most}])


@pytest.mark.parametrize("minutes", [0, -5, True, 1.5, "5", None])
def test_shortening_never_adds_time(minutes, plan):
    with pytest.raises(ProviderError, match="whole number"):
        plan(job(1), "shorten", minutes=minutes)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"partition": "gpu,short"}, "partition short is 30 min in all, so take off at least 1 h 30 min"),
        ({"partition": "hidden"}, "cannot be checked"),
    ],
)
def test_shortening_takes_no_waiting_job_past_a_wall_limit(fields, why, plan, slurm):
    slurm.partitions.append(partition("short", 30))
    with pytest.raises(ProviderError, match=why):
        plan(job(1, "PENDING", **fields), "shorten", minutes=1)
