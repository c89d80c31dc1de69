from datetime import datetime, timedelta

import pytest
from django.utils import timezone

from fleet.polling.engine import online_adapter
from jobs.models import Job
from tests.standins.dhbw import BOB, ago, problem


def stored(job_id):
    return Job.objects.get(native_id=job_id)


def about(one, other):
    return abs(one - other) < timedelta(seconds=20)


def test_states_reasons_and_times(cloud, uni, api):
    queued, failed, running = api.job("j-queued"), api.job("j-failed"), stored("j-running")
    assert (queued["state"], queued["owner"], queued["reason"]) == ("queued", BOB, "Position 2 in its queue")
    assert (failed["state"], failed["reason"]) == ("failed", "It reached its time limit")
    assert running.started_at == datetime.fromisoformat(cloud.jobs["j-running"]["started"])
    assert (running.deadline - running.started_at, running.time_limit) == (timedelta(hours=4), 240)
    assert (running.gpus, running.partition, stored("j-failed").exit_code) == (1, "general-medium", 143)


def test_an_eviction_ends_an_attempt_and_the_limit_counts_across_them(cloud, uni, poll):
    job = cloud.jobs["j-running"]
    job |= {"state": "queued", "evictions": 1, "gpu_hours": 0.5, "position": 1}
    poll("jobs")
    poll("jobs")
    first, second = stored("j-running").attempts.order_by("queued_at")
    assert (first.outcome, first.reason, first.ended_at - first.started_at) == (
        "stopped",
        "Evicted",
        timedelta(minutes=30),
    )
    assert (second.queued_at, second.started_at) == (first.ended_at, None)
    assert stored("j-running").reason == "Position 1 in its queue (next). It was evicted, and will start over"
    job |= {"state": "running", "gpu_hours": 0.75}
    poll("jobs")
    again = stored("j-running")
    assert about(again.started_at, timezone.now() - timedelta(minutes=15))
    assert again.deadline - again.started_at == timedelta(hours=3.5)
    job |= {"state": "succeeded", "ended": ago(), "gpu_hours": 0.76}
    poll("jobs")
    done = stored("j-running")
    assert (done.state, done.started_at, done.attempts.count()) == ("succeeded", again.started_at, 2)


def test_an_eviction_between_two_polls(cloud, connect, poll):
    job = cloud.jobs["j-running"]
    job["gpu_hours"] = 0.5
    connect()
    job |= {"evictions": 1, "gpu_hours": 0.75}
    poll("jobs")
    first, second = stored("j-running").attempts.order_by("queued_at")
    assert first.ended_at - first.started_at == timedelta(minutes=30)
    assert about(second.started_at, timezone.now() - timedelta(minutes=15))


def test_an_eviction_before_it_ran_or_counted_late_adds_no_attempt(cloud, uni, poll):
    cloud.jobs["j-queued"]["evictions"] = 1
    cloud.jobs["j-running"]["state"] = "queued"
    poll("jobs")
    cloud.jobs["j-running"]["evictions"] = 1
    poll("jobs")
    assert (stored("j-queued").attempts.count(), stored("j-running").attempts.count()) == (1, 2)


def test_a_job_first_seen_after_evictions_has_the_right_deadline(cloud, connect):
    cloud.jobs["j-running"] |= {"evictions": 2, "gpu_hours": 0.25}
    connect()
    assert about(stored("j-running").deadline, timezone.now() + timedelta(hours=3.75))


def test_a_lagging_list_undoes_nothing(cloud, uni, poll, api, work):
    cloud.let_list_lag()
    cloud.jobs["j-queued"] |= {"state": "running", "started": ago()}
    cloud.fault = lambda request: problem(409, "refused", "No.") if request.method == "DELETE" else None
    work(api.ask("j-queued", "stop"))
    cloud.fault = None
    assert work(api.ask("j-running", "stop")).state == "confirmed"
    poll("jobs")
    assert (stored("j-running").state, stored("j-queued").state) == ("stopped", "running")
    assert stored("j-queued").attempts.count() == 1


def test_old_jobs_are_neither_imported_nor_read_again(cloud, connect, poll):
    for number in range(600):
        cloud.add_job(f"j-old{number}", state="succeeded", submitted=ago(days=400), ended=ago(days=399))
    cloud.add_job("j-patient", submitted=ago(days=500))
    connect()
    assert Job.objects.filter(kind="batch").count() == 4
    cloud.jobs["j-patient"] |= {"state": "cancelled", "ended": ago()}
    poll("jobs")
    assert stored("j-patient").state == "stopped"
    cloud.requests.clear()
    poll("jobs")
    assert not any(cloud.is_later_page(request) or "/jobs/" in request.path for request in cloud.requests)


def test_a_live_job_that_a_list_skips_stays_live(cloud, uni, poll):
    cloud.let_list_lag()
    del cloud.listed_jobs["j-running"]
    poll("jobs")
    assert (stored("j-running").state, stored("j-running").missing_since) == ("running", None)


def test_logs(cloud, uni):
    adapter, job = online_adapter(uni, 5), stored("j-running").as_report()
    assert (adapter.why_no_log(job), adapter.read_log(job, "", 1000).cut) == ("", False)
    tail = adapter.read_log(job, "", 18)
    assert (tail.text, tail.cut) == ("epoch 2: loss 0.7\n", True)
    cloud.logs["j-running"] = "x\n" * 6000
    assert adapter.read_log(job, "", 10**6).cut
    assert "has not run" in adapter.why_no_log(stored("j-queued").as_report())
    assert "no logs of servers" in adapter.why_no_log(stored("vision-gpu").as_report())


def test_stop_is_bound_to_the_attempt(cloud, uni, api, work):
    cloud.jobs["j-running"] |= {"state": "queued", "evictions": 1}
    assert (work(api.ask("j-running", "stop")).state, cloud.writes) == ("failed", [])
    assert work(api.ask("j-running", "stop")).state == "confirmed"
    assert (stored("j-running").state, stored("j-running").started_at) == ("stopped", None)


def test_a_stop_that_deletes_the_record_of_an_ended_job_says_so(cloud, uni, api, work, poll):
    def fault(request):
        if request.method == "DELETE":
            cloud.jobs["j-running"] |= {"state": "succeeded", "ended": ago()}

    cloud.fault = fault
    action = work(api.ask("j-running", "stop"))
    assert action.state == "failed" and "deleted its record" in action.message
    poll("jobs")
    job = stored("j-running")
    assert (job.state, job.details["GPU class"]) == ("lost", "general-medium") and "deleted its record" in job.reason


def test_an_admitted_job_is_starting_until_its_pod_is_ready(cloud, uni, poll, api):
    job = cloud.jobs["j-queued"]
    job |= {"admitted": ago(minutes=2), "position": 0}
    poll("jobs")
    assert (api.job("j-queued")["state"], stored("j-queued").started_at) == ("starting", None)
    assert "pod is not ready" in api.job("j-queued")["reason"]
    job |= {"evictions": 1, "position": 1}  # `admitted` stays
    poll("jobs")
    assert api.job("j-queued")["state"] == "queued"
    job |= {"state": "running", "started": ago(), "position": 0}
    poll("jobs")
    assert (api.job("j-queued")["state"], stored("j-queued").attempts.count()) == ("running", 1)


def test_rerun_submits_the_same_work(cloud, connect, api, work, poll):
    more = {"command": "", "notebook": "fit.ipynb", "working_dir": "lab", "llm_project": "speech", "guaranteed": True}
    cloud.add_job("j-nameless", name="j-nameless", state="succeeded", ended=ago(), max_hours=0.5, **more)
    connect()
    poll("jobs")
    assert [work(api.ask(job_id, "rerun")).state for job_id in ("j-failed", "j-nameless")] == ["confirmed"] * 2
    common = {"project": "vision", "gpu_class": "general-medium"}
    command = cloud.jobs["j-failed"]["command"]
    assert [request.json for request in cloud.writes] == [
        common | {"name": "failed", "command": command, "max_hours": 4, "llm_project": "none", "preemptible": True},
        common | {"notebook": "fit.ipynb", "working_dir": "lab", "max_hours": 0.5, "llm_project": "speech"},
    ]
    assert sorted(Job.objects.filter(name="failed").values_list("state", flat=True)) == ["failed", "queued"]


def test_only_the_token_owners_ended_jobs_can_be_rerun(cloud, uni, api, work):
    assert work(api.ask("j-queued", "stop")).state == "confirmed"
    assert "only their own" in api.job("j-queued")["blocked_actions"]["rerun"]
    assert "Stop it first" in api.job("j-running")["blocked_actions"]["rerun"]
    cloud.email = BOB
    assert (work(api.ask("j-failed", "rerun")).state, len(cloud.writes)) == ("failed", 1)


@pytest.mark.parametrize(("carried_out", "state"), [(True, "confirmed"), (False, "unknown")])
def test_a_rerun_with_no_answer_is_never_repeated(cloud, uni, api, work, lose_answers, look_again, carried_out, state):
    cloud.add_job("j-earlier-copy", name="failed")
    lose_answers("POST", carried_out)
    action = work(api.ask("j-failed", "rerun"))
    cloud.add_job("j-unrelated")
    assert (look_again(action).state, len(cloud.writes)) == (state, 1)


def test_a_project_that_refuses_its_list_hides_no_other_jobs(cloud, connect, api):
    cloud.fault = lambda request: (403, {"code": "forbidden"}) if request.param("project") == "robots" else None
    feed = connect().feeds.get(name="jobs")
    assert api.job("j-queued")["state"] == "queued"
    assert [notice.partition(".")[0] for notice in feed.notices] == ["Other people's jobs in robots are not shown"]


def test_a_rerun_warns_that_it_writes_to_the_same_folder(uni):
    rerun = uni.offline_adapter().job_abilities(stored("j-failed").as_report())["rerun"]
    assert "may overwrite the output and checkpoints in ~/jobs/failed" in rerun.consequence
