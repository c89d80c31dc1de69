import pytest

from fleet.providers.reports import Stage
from jobs.models import Job
from tests.standins.dhbw import ADA, BOB, ago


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
    poll()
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
    poll()
    poll()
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
    poll()
    assert api.job("vision-gpu")["state"] == "running"
    action = work(api.ask("vision-gpu", "stop"))
    assert (action.state, cloud.writes) == ("failed", [])
    assert "could not be read" in action.message


def test_servers_of_the_previous_token_owner_are_lost_not_stopped(cloud, uni, poll, api, work):
    cloud.email = BOB
    assert work(api.ask("vision-gpu", "stop")).state == "failed"
    poll()
    assert (api.job("vision-gpu")["state"], cloud.writes) == ("lost", [])
