"""Against the real hub. LAB_JUPYTERHUB=5.5.4 runs them on that release."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet import config
from fleet.actions import engine
from fleet.models import ProjectSource
from fleet.providers.jupyterhub.adapter import JupyterHubAdapter
from jobs.models import Attempt, Job
from tests.support.tools import wait_for


@pytest.fixture
def connect(hub_lab, add_provider, poll):
    def add(token="TOKEN"):
        provider = add_provider(hub_lab.settings(token, profiles="h100-2=2:h100"), "hub", "jupyterhub")
        poll("jobs")
        return provider

    return add


@pytest.fixture
def act(api, work):
    def run(native_id, verb):
        action = work(api.ask(native_id, verb))

        def finished():
            engine.advance(action.pk)
            action.refresh_from_db()
            return action.due_at is None

        wait_for(finished, f"{verb} to finish")
        return action

    return run


def test_the_seeded_servers_over_several_pages(hub_lab, connect, poll, api, monkeypatch):
    monkeypatch.setattr("fleet.providers.jupyterhub.client.PAGE_SIZE", 1)
    connect()
    poll("progress")
    assert {job["native_id"]: (job["state"], job["gpus"]) for job in api.items("jobs")} == {
        "alice/": ("running", 1),
        "bob/train": ("running", 2),
        "carol/slow": ("queued", 4),
        "dave/broken": ("failed", 8),
    }
    assert api.job("dave/broken")["reason"] == "no node has 8 free GPUs"
    assert [event["stage"] for event in api.job("carol/slow")["events"]] == ["requested", "waiting"]
    assert api.job("carol/slow")["progress"] == 20
    bob = api.job("bob/train")
    assert (bob["url"], bob["gpu_model"], bob["project"]) == (f"{hub_lab.url}/user/bob/train/", "h100", "nlp")


@pytest.mark.parametrize("name", ["", "named"])
def test_restart_stop_and_start_again_keep_the_options(hub_lab, connect, act, api, name):
    user = "frank@example.org"
    before = hub_lab.spawn(user, name, "ready", gpus=3, password="PLANTED-option")
    connect()
    assert act(f"{user}/{name}", "rerun").state == "confirmed"
    after = hub_lab.wait(user, name, "ready")
    assert after["started"] > before["started"]
    assert after["user_options"] == before["user_options"]

    assert act(f"{user}/{name}", "stop").state == "confirmed"
    assert hub_lab.show(user, name)["stopped"]
    assert act(f"{user}/{name}", "rerun").state == "confirmed"
    assert hub_lab.wait(user, name, "ready")["user_options"] == before["user_options"]
    attempts = Job.objects.get(owner=user).attempts.order_by("queued_at")
    assert list(attempts.values_list("outcome", "gpus")) == [("stopped", 3), ("stopped", 3), ("", 3)]
    assert "PLANTED" not in str(list(Job.objects.values()))


def test_a_failed_server_starts_again_and_fails_again(hub_lab, connect, act, poll, api):
    hub_lab.spawn("grace", "big", "stopped", delay=1, fail="no room")
    connect()
    act("grace/big", "rerun")
    hub_lab.wait("grace", "big", "stopped")
    poll()
    attempts = Attempt.objects.filter(job__owner="grace")
    assert list(attempts.values_list("outcome", "reason")) == [("failed", "no room")] * 2


def test_a_cancelled_start_is_neither_ready_nor_failed(hub_lab, connect, poll, api):
    hub_lab.spawn("heidi", "slow", delay=600)
    connect()
    with ThreadPoolExecutor() as pool:
        pool.submit(hub_lab.call, "DELETE", "/users/heidi/servers/slow")
        wait_for(lambda: hub_lab.show("heidi", "slow")["pending"] != "spawn", "the start to be cancelled")
        poll("jobs")
    poll("jobs")
    assert list(Attempt.objects.filter(job__owner="heidi").values_list("outcome", "ready_at")) == [("stopped", None)]


@pytest.mark.parametrize(
    ("token", "allowed"),
    [("READ_TOKEN", [[], [], []]), ("VISION_TOKEN", [["rerun", "stop"], ["stop"], []])],
)
def test_buttons_follow_the_tokens_scopes(connect, api, token, allowed):
    connect(token)
    assert [sorted(api.job(name)["actions"]) for name in ("alice/", "bob/train", "dave/broken")] == allowed


def test_the_connection_test(hub_lab):
    good = hub_lab.settings()
    assert [found.level for found in config.test_connection(JupyterHubAdapter, good)] == ["ok"]
    [refused] = config.test_connection(JupyterHubAdapter, good | {"token": "wrong"})
    assert "refused the token" in refused.text


@pytest.mark.parametrize("token", ["TOKEN", "READ_TOKEN"])
def test_the_groups_are_projects(connect, poll, monkeypatch, token):
    monkeypatch.setattr("fleet.providers.jupyterhub.client.PAGE_SIZE", 2)
    connect(token)
    poll("projects")
    listed = ProjectSource.objects.filter(listed=True, kind="group")
    assert dict(listed.values_list("name", "members")) == {"vision": ["alice", "carol"], "nlp": ["bob"]}
