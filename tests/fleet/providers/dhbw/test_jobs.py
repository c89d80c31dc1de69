from datetime import datetime, timedelta

import pytest
from django.utils import timezone

from fleet.polling.engine import online_adapter
from fleet.providers.reports import Stage
from jobs.models import Job
from tests.fleet.providers.dhbw.helpers import stored
from tests.standins.dhbw import ADA, BOB, ago, problem

FEEDS = ("account", "servers", "jobs", "progress")


@pytest.fixture
def feeds():
    return FEEDS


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


def test_a_project_that_refuses_its_list_hides_no_other_jobs(cloud, connect, api):
    cloud.fault = lambda request: (403, {"code": "forbidden"}) if request.param("project") == "robots" else None
    feed = connect().feeds.get(name="jobs")
    assert api.job("j-queued")["state"] == "queued"
    assert [notice.partition(".")[0] for notice in feed.notices] == ["Other people's jobs in robots are not shown"]


def runs(name):
    return list(Job.objects.filter(native_id=name).order_by("pk"))


def test_a_running_server_and_the_default_one(cloud, connect, api):
    cloud.add_server("", "speech", "cpu", ready=True, url="https://jupyter.example.org/user/ada/?token=PLANTED-url")
    connect()
    server = api.job("vision-gpu")
    assert (server["kind"], server["state"], server["owner"], server["project"]) == ("server", "running", ADA, "vision")
    assert server["gpus"] is None
    assert server["blocked_actions"] == {"extend": "DHBW Cloud cannot extend a server."}
    assert runs("vision-gpu")[0].partition == "gpu"
    default = runs("-")[0]
    assert (default.name, default.gpus, default.url) == ("default", 0, "https://jupyter.example.org/user/ada/")


def test_a_start_is_followed_and_its_events_replaced(cloud, uni, poll):
    assert uni.feeds.get(name="progress").resting
    cloud.add_server("speech-gpu", "speech", "gpu")
    cloud.step("speech-gpu", 45, "Pulling image")
    poll("servers")
    assert not uni.feeds.get(name="progress").resting
    poll("progress")
    poll("progress")
    poll("servers")
    [job] = runs("speech-gpu")
    assert (job.state, job.progress, job.started_at) == ("starting", 45, None)
    assert [event.stage for event in job.provider_events] == [Stage.REQUESTED, Stage.PULLING]
    cloud.finish_start("speech-gpu")
    poll("progress")
    [job] = runs("speech-gpu")
    assert (job.state, len(job.provider_events), job.attempts.count()) == ("running", 3, 1)
    assert uni.feeds.get(name="progress").resting


@pytest.mark.parametrize("first", ["progress", "servers"])
def test_a_failed_start_keeps_its_reason(cloud, uni, poll, first):
    cloud.add_server("speech-gpu", "speech", "gpu")
    poll("servers")
    cloud.fail_start("speech-gpu", "Spawn failed: no GPU came free in time")
    poll(first)
    poll(*FEEDS)
    [job] = runs("speech-gpu")
    assert (job.state, job.reason) == ("failed", "Spawn failed: no GPU came free in time")
    assert [event.stage for event in job.provider_events] == [Stage.REQUESTED, Stage.FAILED]


def test_a_failed_start_that_is_still_listed_stays_failed(cloud, uni, poll):
    server = cloud.add_server("speech-gpu", "speech", "gpu")
    poll("servers")
    cloud.fail_start("speech-gpu", "No such image")
    cloud.servers["speech-gpu"] = server | {"pending": "stop"}
    poll("progress")
    poll("servers")
    assert [(job.state, job.reason) for job in runs("speech-gpu")] == [("failed", "No such image")]


def test_a_server_that_leaves_the_list_has_stopped_and_ends_no_batch_job(cloud, uni, poll, api):
    cloud.remove_server("vision-gpu")
    poll("servers")
    assert (api.job("vision-gpu")["state"], api.job("j-running")["state"]) == ("stopped", "running")


def test_a_name_reused_between_polls_is_another_job(cloud, uni, poll):
    cloud.add_server("vision-gpu", "vision", "gpu")
    poll(*FEEDS)
    poll(*FEEDS)
    assert [(job.state, job.attempts.count()) for job in runs("vision-gpu")] == [("stopped", 1), ("starting", 1)]


def test_a_run_stays_one_job_while_the_hub_has_no_start_time(cloud, uni, poll):
    server = cloud.add_server("speech-cpu", "speech", "cpu", started=None)
    poll("servers")
    server["started"] = ago()
    cloud.finish_start("speech-cpu")
    poll("servers")
    server |= {"started": "0001-01-01T00:00:00Z", "ready": False, "pending": "stop"}
    poll("servers")
    assert [(job.state, job.attempts.count()) for job in runs("speech-cpu")] == [("stopping", 1)]


def test_an_unreadable_server_is_left_alone_and_not_acted_on(cloud, uni, poll, api, work):
    cloud.servers["vision-gpu"]["ready"] = [1]
    poll(*FEEDS)
    assert api.job("vision-gpu")["state"] == "running"
    action = work(api.ask("vision-gpu", "stop"))
    assert (action.state, cloud.writes) == ("failed", [])
    assert "could not be read" in action.message


def test_servers_of_the_previous_token_owner_are_lost_not_stopped(cloud, uni, poll, api, work):
    cloud.email = BOB
    assert work(api.ask("vision-gpu", "stop")).state == "failed"
    poll(*FEEDS)
    assert (api.job("vision-gpu")["state"], cloud.writes) == ("lost", [])
