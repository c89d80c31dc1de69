import threading

import pytest

from fleet.actions import engine
from fleet.models import Identity
from jobs.models import Job
from tests.standins.lightning import ENV, USER_ID, error
from tests.support.web import dialog, words


@pytest.fixture(autouse=True)
def polled(cloud, poll):
    poll("jobs")


def test_a_stop_is_confirmed_only_once_it_is_final(cloud, api, work):
    cloud.ends_at_once = False
    action = work(api.ask("job_train", "stop"))
    assert (action.state, api.job("job_train")["state"]) == ("sent", "stopping")
    cloud.settle()
    engine.advance(action.pk)
    action.refresh_from_db()
    assert (action.state, api.job("job_train")["state"], len(cloud.writes)) == ("confirmed", "stopped", 1)


@pytest.mark.parametrize("state", ["complete", "fail", "completed", "hibernating"])
def test_a_stop_never_relabels_an_outcome(cloud, api, work, state):
    asked = [api.ask(job_id, "stop") for job_id in ("job_train", "mmt_big")]
    for job in cloud.jobs.values():
        job["state"] = state
    cloud.multi["mmt_big"]["state"] = "hibernating" if state == "hibernating" else "running"
    assert [work(response).state for response in asked] == ["failed", "failed"]
    assert cloud.writes == []


def test_a_job_that_finishes_first_was_not_stopped(cloud, api, work):
    cloud.ends_at_once = False
    action = work(api.ask("job_train", "stop"))
    cloud.jobs["job_train"]["state"] = "completed"
    engine.advance(action.pk)
    action.refresh_from_db()
    assert (action.state, action.message) == ("failed", "The job succeeded before the stop took effect.")


def test_a_multi_machine_job_stops_as_one(cloud, api, work):
    assert api.job("mmt_big")["actions"] == ["stop"]
    assert work(api.ask("mmt_big", "stop")).state == "confirmed"
    assert [request.path for request in cloud.writes] == ["/v1/projects/prj_01/multi-machine-jobs/mmt_big"]


def test_there_is_no_extend(api):
    response = api.ask("job_train", "extend", {"minutes": 10})
    assert (response.status_code, b"no time limit" in response.content) == (409, True)


def test_a_rerun_copies_the_spec_as_it_is_now(cloud, api, work):
    cloud.jobs["job_done"]["spec"] |= {"image": "newer", "maxRunAttempts": 3, "runId": None}
    action = work(api.ask("job_done", "rerun"))
    (sent,) = cloud.writes
    assert sent.json["name"] == f"done-rerun-{action.uuid.hex[:8]}" == api.job("job_new1")["name"]
    assert sent.json["spec"] == {
        "clusterId": "cl-1",
        "instanceName": "lit-l4-1",
        "image": "newer",
        "command": "KEY=PLANTED-in-a-command python fit.py",
        "env": ENV,
        "spot": True,
        "requestedRunDurationSeconds": "0",
        "maxRunAttempts": 3,
    }
    assert (action.state, api.job("job_done")["state"]) == ("confirmed", "succeeded")
    again = work(api.ask("job_new1", "rerun"))
    assert api.job("job_new2")["name"] == f"done-rerun-{again.uuid.hex[:8]}"


def test_a_rerun_keeps_where_the_job_runs_reads_and_saves(cloud, api, work):
    chosen = {
        "regions": ["europe-west4"],
        "dataPaths": [{"storedPath": "sets/coco", "targetPath": "/data"}],
        "artifactsSource": "/out",
        "artifactsDestination": "efs:data:results",
        "disableArtifactsPersistence": True,
    }
    cloud.jobs["job_done"]["spec"] |= chosen
    assert work(api.ask("job_done", "rerun")).state == "confirmed"
    assert cloud.writes[0].json["spec"].items() >= chosen.items()


def test_both_dialogs_say_that_the_machine_is_kept(cloud, poll, api, browse):
    def shown(job_id, verb):
        return words(dialog(browse("operator"), "job", api.job(job_id)["id"], verb))

    assert "keep its machine" not in shown("job_train", "stop") + shown("job_train", "rerun")
    for job in cloud.jobs.values():
        job["spec"] |= {"keepMachineAfterStop": True, "reserveMachinesTimeoutMinutes": 30}
    Job.objects.filter(native_id="job_done").update(ref={"project": "prj_01", "cost": 3.0, "stoppable": False})  # 0.1.0
    poll("jobs")
    assert "keep its machine for 30 min after it stops" in shown("job_train", "stop")
    assert "keep all its machines for 30 min after it stops" in shown("mmt_big", "stop")
    assert "keep its machine for 30 min after it stops" in shown("job_done", "rerun")


def test_a_copy_is_followed_under_the_name_that_it_was_given(cloud, api, work):
    renamed = {"name": "other-name", "createdAt": cloud.jobs["job_train"]["createdAt"]}
    cloud.fault = lambda request: request.method == "POST" and (200, cloud.add("job_x", "pending", **renamed))
    assert work(api.ask("job_done", "rerun")).message == "The new job is other-name."


@pytest.fixture
def time_out(monkeypatch):
    """Makes the time of the call under way run out now, by firing its timer early."""
    timers = []

    class Timer(threading.Timer):
        def start(self):
            timers.append(self)
            super().start()

    monkeypatch.setattr(threading, "Timer", Timer)
    return lambda: timers[-1].function()


@pytest.mark.parametrize(("created", "state"), [(True, "confirmed"), (False, "unknown")])
@pytest.mark.parametrize("failure", ["time-out", 499, 503])
def test_a_rerun_with_no_answer_is_looked_for_and_never_repeated(cloud, api, work, time_out, failure, created, state):
    def fault(request):
        if request.method != "POST":
            return None
        if created:
            cloud.answer(request)
        if failure == "time-out":
            time_out()
            return cloud.hang
        return error(failure, "gateway")

    cloud.fault = fault
    action = work(api.ask("job_done", "rerun"))
    engine.advance(action.pk)
    action.refresh_from_db()
    assert (action.state, len(cloud.writes)) == (state, 1)


def test_a_masked_environment_is_not_paid_for(cloud, api, work):
    cloud.jobs["job_done"]["spec"]["env"] = [{"name": "HF_TOKEN", "value": "********"}]
    action = work(api.ask("job_done", "rerun"))
    assert (action.state, cloud.writes) == ("failed", [])
    assert "hides the value of HF_TOKEN" in action.message


def test_only_operators_spend_unless_the_provider_says_so(cloud, api_of, person, add_provider):
    Identity.objects.create(user=person("researcher"), provider=cloud.provider, username=USER_ID)
    owner = api_of("researcher")
    assert owner.job("job_train")["actions"] == ["stop"]
    assert owner.ask("job_done", "rerun").status_code == 403
    add_provider(cloud.settings(researchers_may_spend=True), "lit", "lightning")
    assert owner.ask("job_done", "rerun").status_code == 202
