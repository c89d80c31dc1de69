"""API versions that the lab's Slurm cannot serve, against the stand-in."""

import time

import pytest

from tests.support.fake_slurm import job, past_job


def array():
    tasks = [job(8 + task, array_job_id=7, array_task_id=task) for task in (0, 1)]
    return [job(7, "PENDING", array_job_id=7, array_task_string="2-4"), *tasks]


@pytest.fixture
def at_version(slurm, add_provider, poll):
    def connect(version, jobs=None):
        slurm.version, slurm.jobs = version, jobs or slurm.jobs
        provider = add_provider(slurm.settings())
        poll("nodes", "jobs")
        provider.refresh_from_db()
        return provider

    return connect


@pytest.mark.parametrize("version", range(37, 46))
def test_the_version_is_discovered_and_decides_the_buttons(version, at_version, api):
    assert at_version(version).facts["api"] == version
    assert ("rerun" in api.job(1)["actions"]) == (version >= 45)
    assert ("drain" in api.node("gpu01")["actions"]) == (version >= 39)
    if version < 45:
        assert "command_prefix" in api.job(1)["blocked_actions"]["rerun"]


def test_version_36_is_never_used(at_version, api):
    at_version(36)
    assert "v0.0.37 to v0.0.45" in api.items("providers")[0]["error"]


def test_an_upgrade_of_slurm_is_followed(at_version, slurm, poll, api):
    at_version(40)
    slurm.version, slurm.jobs = 44, [job(1), job(2)]
    poll("jobs")
    assert api.job(2)["state"] == "running"


def test_history_asks_for_requeues_and_true_times(provider, slurm):
    query = next(query for route, query in slurm.requests if route == "GET slurmdb/jobs")
    assert query["show_duplicates"] == query["disable_truncate_usage_time"] == ["true"]


@pytest.mark.parametrize("version", [39, 40, 41])
def test_versions_that_drop_a_task_id_are_never_sent_one(version, at_version, slurm, api, work):
    at_version(version, array())
    assert api.ask(7, "stop").status_code == 409
    assert work(api.ask(9, "stop")).state == "confirmed"
    assert [route for route, _ in slurm.writes] == ["DELETE slurm/job/9"]


def test_waiting_tasks_are_named_one_by_one_from_version_42(at_version, slurm, api, work):
    at_version(42, array())
    slurm.obeys = False
    work(api.ask(7, "stop"))
    assert [route for route, _ in slurm.writes] == [f"DELETE slurm/job/7_{task}" for task in (2, 3, 4)]


def test_a_task_list_that_slurm_cut_short_cannot_be_stopped_as_a_row(at_version, api):
    at_version(38, [job(7, "PENDING", array_job_id=7, array_task_string="1,3,4,9,1...")])
    assert (api.job(7)["tasks"], api.job(7)["actions"]) == (None, ["stop_array"])


def test_a_stop_for_waiting_tasks_does_not_hit_the_task_that_took_over_their_id(at_version, slurm, api, work):
    at_version(44, array())
    accepted = api.ask(7, "stop")
    slurm.jobs[0] = job(7, array_job_id=7, array_task_id=4)
    assert (work(accepted).state, slurm.writes) == ("failed", [])


@pytest.mark.parametrize(
    ("verb", "reply"),
    [
        ("stop", {"status": [{"error": {"code": 2002, "string": "Access/permission denied"}}]}),
        ("rerun", {"status": [[{"error_code": 2002, "error": "Access/permission denied"}]]}),
    ],
)
def test_an_error_inside_a_200_fails_the_action(verb, reply, provider, slurm, api, work):
    slurm.overrides["(DELETE|POST) .*"] = (200, {"errors": [], **reply})
    action = work(api.ask(1, verb))
    assert action.state == "failed" and "permission denied" in action.answer


@pytest.mark.parametrize(
    ("accounting", "said"),
    [
        ((200, {"users": []}), "The Slurm controller is not answering."),
        ((200, {"errors": [{"error_number": 1007}]}), "Slurm refused the token"),
        ((404, b""), "Slurm answered 'Unspecified error': either"),
    ],
)
def test_an_unspecified_error_is_told_apart_by_accounting(accounting, said, at_version, slurm, api):
    slurm.overrides["GET slurm/.*"] = (500, {"errors": [{"error_number": -1, "error": "Unspecified error"}]})
    slurm.overrides["GET slurmdb/.*"] = accounting
    at_version(38)
    assert api.items("providers")[0]["error"].startswith(said)


def test_a_whole_array_is_stopped_whatever_became_of_the_row(at_version, slurm, poll, api, work):
    at_version(44, array())
    slurm.jobs[1] = job(8, "COMPLETED", array_job_id=7, array_task_id=0)
    poll("jobs")
    assert "stop_array" in api.job(8)["actions"]
    accepted = api.ask(7, "stop_array")
    slurm.jobs[0] = job(7, array_job_id=7, array_task_id=4)
    assert (work(accepted).state, slurm.writes) == ("confirmed", [("DELETE slurm/job/7", {})])
    assert "already ended" in work(api.ask(9, "stop_array")).message


def test_a_whole_array_is_not_stopped_once_its_id_is_another_arrays(at_version, slurm, api, work):
    at_version(44, array())
    accepted = api.ask(7, "stop_array")
    slurm.jobs = [job(7, array_job_id=7, array_task_id=0, submit_time=2_000_000_000)]
    assert (work(accepted).state, slurm.writes) == ("failed", [])


def test_a_selection_stops_each_array_once(at_version, api, browse):
    at_version(44, array())
    page = browse("operator").get("/jobs/act/stop_array/", {"id": [item["id"] for item in api.items("jobs")]})
    assert page.text.count('name="target"') == 1


def test_a_task_inherits_the_allowance_that_its_waiting_row_spent(slurm, add_provider, poll, api_of, work):
    slurm.version, slurm.jobs, slurm.obeys = 38, array()[:1], False
    slurm.overrides |= {"GET slurmdb/qos": (200, {"QOS": []})}
    add_provider(slurm.settings(same_usernames=True))
    poll("jobs")
    alice = api_of("researcher", "alice")
    assert work(alice.ask(7, "extend", {"minutes": 240})).state == "sent"
    slurm.jobs.append(job(20, array_job_id=7, array_task_id=2, start_time=int(time.time())))
    poll("jobs")
    assert alice.ask(20, "extend", {"minutes": 1}).status_code == 403


def test_waiting_tasks_that_ran_unseen_become_their_last_task(at_version, slurm, poll, api):
    at_version(44, array()[:1])
    slurm.jobs, slurm.history = [], [past_job(7, array={"job_id": 7, "task_id": 4})]
    poll("jobs")
    assert [(item["label"], item["tasks"], item["state"]) for item in api.items("jobs")] == [("7_4", 1, "succeeded")]
