"""The adapter as a whole: older versions, lesser tokens, pages, incomplete replies and secrets."""

import logging
import re

import pytest
from django.apps import apps

from fleet import config
from fleet.providers.hydra import client
from fleet.providers.hydra.adapter import HydraAdapter
from fleet.providers.settings import SettingsError
from tests.fleet.providers.hydra.helpers import FAILED_PULL, RUNNING_PULL, feeds
from tests.standins.hydra import SERVING, STOPPED_SERVING, TOKEN
from tests.support.stored import everything
from tests.support.web import dialog, press, words

EMPTY, NOT_FOUND = (200, {}), (404, {"id": "USER-NOT_FOUND"})
FEEDS = ("jobs", "servings", "prepulls", "nodes", "quotas", "storages")


def findings(hydra, level, **settings):
    found = config.test_connection(HydraAdapter, hydra.settings(**settings))
    return " ".join(finding.text for finding in found if finding.level == level)


def ids(api):
    return {job["native_id"] for job in api.items("jobs")}


def test_v0_15_2(hydra, connect, api):
    hydra.old = True
    provider = connect()
    assert {(feed.status, *feed.notices) for feed in provider.feeds.all()} == {("current",)}
    assert ids(api) & {"ft-wait", SERVING, RUNNING_PULL, FAILED_PULL} == {"ft-wait", SERVING, RUNNING_PULL}
    assert api.node("gpu-a-01")["gpus"][0]["model"] == "A800-by-label"


def test_a_token_without_the_admin_routes(hydra, connect, api, work):
    hydra.admin = False
    hydra.prepulls[1]["status"] = {"phase": "FAILED"}
    provider = connect()
    absent = dict.fromkeys(("nodes", "metrics", "quotas"), "not offered")
    assert (
        feeds(provider) == dict.fromkeys(("jobs", "servings", "prepulls", "projects", "storages"), "current") | absent
    )
    assert not api.items("providers")[0]["stale"]
    assert work(api.ask(RUNNING_PULL, "rerun")).state == "confirmed"
    assert findings(hydra, "error") == ""
    assert "Quotas are not offered to this token" in findings(hydra, "warning")


def test_a_wrong_address_is_a_failure_and_not_a_lack_of_feeds(hydra, connect):
    hydra.fault = lambda request: (404, b"404 page not found")
    assert set(feeds(connect()).values()) == {"failing"}
    assert "Check that the address" in findings(hydra, "error")


def test_a_token_that_may_list_no_clusters_is_asked_to_name_them(hydra, connect, api, api_of):
    hydra.fault = lambda request: (403, {}) if request.path.endswith("/clusters") else None
    connect("jobs")
    assert "Name them" in api_of("admin").items("providers")[0]["error"]
    connect("jobs", clusters="gpu-a")
    assert api.job("ft-3c1e")["state"] == "running"


def test_a_closed_workspace_is_skipped_and_its_jobs_are_not_ended(hydra, connect, poll, api):
    provider = connect("jobs")
    hydra.closed, hydra.jobs[0]["status"] = {9}, "COMPLETED"
    poll("jobs")
    assert provider.feeds.get(name="jobs").notices[0].startswith("Skipped workspace 9")
    assert [api.job(name)["state"] for name in ("ft-3c1e", "ft-wait")] == ["succeeded", "queued"]
    assert provider.jobs.get(native_id="ft-wait", missing_since=None).last_seen_at


@pytest.mark.parametrize("hangs", [False, True])
def test_a_cluster_that_is_not_ready_holds_up_no_other(hydra, connect, poll, api, monkeypatch, hangs):
    provider = connect()
    hydra.clusters["gpu-b"], hydra.jobs[0]["status"] = "STATUS_NOT_READY", "COMPLETED"
    if hangs:
        monkeypatch.setattr(client, "UNREADY_SECONDS", 0.1)
        hydra.fault = lambda request: hydra.hang if "gpu-b" in request.path + request.param("cluster", "") else None
    poll("jobs", "nodes")
    assert provider.feeds.get(name="jobs").notices == ["Cluster gpu-b is not ready, and did not answer."]
    assert [api.job(name)["state"] for name in ("ft-3c1e", "ft-wait")] == ["succeeded", "queued"]
    assert "nodes of cluster gpu-b" in provider.feeds.get(name="nodes").error
    assert api.node("gpu-b-01")["stale"]


def test_a_cluster_that_never_answered_makes_nothing_stale(hydra, connect, api):
    hydra.clusters["gpu-b"] = "STATUS_NOT_READY"
    assert set(feeds(connect()).values()) == {"current"}
    assert [node["name"] for node in api.items("nodes")] == ["gpu-a-01"]


def test_choosing_workspaces_and_clusters(hydra, connect, api):
    connect()
    hydra.requests.clear()
    connect(workspaces="9", clusters="gpu-b")
    assert [job["native_id"] for job in api.items("jobs?state=queued") + api.items("jobs?state=running")] == ["ft-wait"]
    assert [quota["key"] for quota in api.items("quotas")] == ["workspace/9"]
    assert not any("/7/" in request.path or "gpu-a" in str(request.query) for request in hydra.requests)
    assert findings(hydra, "error", workspaces="7, 8") == "The token does not see these workspaces: 8."
    with pytest.raises(SettingsError, match="Example: 7, 12"):
        connect(workspaces="nlp")


def test_what_is_reported_shows(connect, api, browse):
    connect()
    client = browse("operator")
    expected = {
        f"/jobs/{api.job('ft-3c1e')['id']}/": ["qwen-sft", "25%", "nvidia-gpu", "Delete", "only way to end it"],
        f"/jobs/{api.job(STOPPED_SERVING)['id']}/": ["embedder", "Qwen", "Replicas", "Start"],
        f"/jobs/{api.job(FAILED_PULL)['id']}/": ["SyncFailed", "Started: Loading", "files.example.org"],
        f"/jobs/{api.job(RUNNING_PULL)['id']}/": ["Progress 43%", "datasets"],
        f"/jobs/{api.job(RUNNING_PULL)['id']}/log/": ["copied 12 files", "corpus-pod/sidecar"],
        f"/nodes/{api.node('gpu-a-01')['id']}/": ["A800", "Cordon", "71%", "64%", "38%", "640 GiB"],
        "/quotas/": ["nlp", "5,000,000", "each month", "models on gpu-a", "2,048", "Bound"],
        f"/quotas/{api.quota('workspace/7')['id']}/menu/": ["Set quota", "Set cycle"],
    }
    for path, wanted in expected.items():
        page = words(client.get(path))
        assert [text for text in wanted if text not in page] == [], page


def test_each_action_works_through_its_dialog(hydra, connect, api, browse):
    connect()
    client, quota, node = browse("operator"), api.quota("workspace/7")["id"], api.node("gpu-a-01")["id"]
    assert "costs money" in words(dialog(client, "job", api.job(STOPPED_SERVING)["id"], "rerun"))
    actions = [
        press(client, "job", api.job(FAILED_PULL)["id"], "rerun"),
        press(client, "job", api.job(SERVING)["id"], "stop"),
        press(client, "job", api.job(STOPPED_SERVING)["id"], "rerun"),
        press(client, "job", api.job("ft-3c1e")["id"], "delete", param_name="qwen-sft"),
        press(client, "node", node, "drain", reason="fan"),
        press(client, "node", node, "resume"),
        press(client, "quota", quota, "set_quota", param_quota="7000000"),
        press(client, "quota", quota, "set_cycle", param_cycle="day"),
    ]
    labels = ["Rerun", "Stop", "Start", "Delete", "Cordon", "Uncordon", "Set quota", "Set cycle"]
    assert [(action.verb_label, action.state) for action in actions] == [(label, "confirmed") for label in labels]
    assert (hydra.quotas[0]["quota"], hydra.quotas[0]["refreshCycle"]) == ("7000000", "REFRESH_CYCLE_DAY")


@pytest.mark.both_databases  # it stores a NaN in JSON
def test_training_shows_and_outlasts_the_job(hydra, connect, poll, api, browse):
    connect("jobs")
    client, path = browse("viewer"), f"/jobs/{api.job('ft-3c1e')['id']}/"
    page = words(client.get(path))
    assert [text for text in ("120 of 480", "Last loss 0.91", "Eval loss", "Learning rate") if text not in page] == []
    assert "Reward" not in page
    hydra.jobs[0]["metrics"].append({"currentSteps": 130, "loss": "NaN"})
    hydra.jobs[0]["status"] = "FAILED"
    poll("jobs")
    poll("jobs")
    assert "NaN from step 130" in words(client.get(path))


@pytest.mark.parametrize(
    ("route", "reply"),
    [
        ("/workspaces$", EMPTY),
        ("/clusters$", EMPTY),
        ("/clusters$", (200, {"items": [{"name": "gpu-b"}]})),
        ("/(jobs|model-serving|prepulls|nodes|workspace-quotas)$", EMPTY),
        ("/(jobs|model-serving|filesstorages|nodes)$", (200, {"id": "SYSTEM-ERROR", "message": "no database"})),
        ("/workspaces/7/", NOT_FOUND),
        ("/gpu-b/nodes$", (403, {"code": 7})),
    ],
)
def test_nothing_is_taken_for_gone(hydra, connect, poll, route, reply):
    connect(*FEEDS)
    before = everything()
    hydra.fault = lambda request: re.search(route, request.path) and reply
    # Nothing tells a storage that a list of clusters hides from one that was deleted.
    poll(*(FEEDS[:-1] if "items" in reply[1] else FEEDS))
    assert everything() == before


def test_a_later_page_with_nothing_on_it(hydra, connect, poll):
    hydra.largest_page = 1
    hydra.add_node("gpu-a", "gpu-a-02")
    connect("nodes")
    before = everything()
    hydra.fault = lambda request: request.param("page") == "2" and EMPTY
    poll("nodes")
    assert everything() == before


def test_a_cluster_that_was_removed_takes_its_nodes_with_it(hydra, connect, poll, api):
    provider = connect("nodes")
    del hydra.clusters["gpu-b"]
    poll("nodes")
    assert [node["name"] for node in api.items("nodes")] == ["gpu-a-01"]
    assert provider.feeds.get(name="nodes").status == "current"


def test_a_record_that_names_an_unknown_cluster_is_unreadable_and_not_gone(hydra, connect, poll):
    provider = connect("prepulls", "storages")
    before = everything()
    odd = (200, {"items": [{"name": "datasets", "cluster": "no such"}]})
    hydra.fault = lambda request: request.path.endswith("/7/filesstorages") and odd
    poll("prepulls", "storages")
    assert everything() == before
    assert "Skipped a record" in provider.feeds.get(name="prepulls").notices[0]


def test_no_secret_reaches_the_database_a_log_or_a_page(hydra, connect, poll, api, work, browse, caplog):
    caplog.set_level(logging.DEBUG)
    connect()
    client = browse("admin")
    paths = ["/", "/jobs/?state=all", "/nodes/", "/quotas/", "/providers/", "/actions/"]
    paths += [f"/jobs/{job['id']}/" for job in api.items("jobs")]
    paths += [f"/nodes/{node['id']}/" for node in api.items("nodes")]
    paths += [f"/jobs/{api.job(pull)['id']}/log/" for pull in (FAILED_PULL, RUNNING_PULL)]

    def everything():
        pages = [client.get(path) for path in paths]
        assert {page.status_code for page in pages} == {200}
        rows = [list(model.objects.values()) for model in apps.get_models()]
        return f"{[page.content for page in pages]} {api.items('jobs')} {rows} {caplog.text}"

    seen = everything()
    assert "copied 12 files" in seen
    assert work(api.ask(FAILED_PULL, "rerun")).state == "confirmed"
    hydra.fault = lambda request: hydra.servings[0].update(status="STOPPED") if request.body else None
    assert "USER-INVALID_ARGUMENT" in work(api.ask(SERVING, "stop")).message
    hydra.revoke()
    poll()
    seen += everything()
    assert "PLANTED-in-an-error" in str(hydra.exchanges)
    assert "PLANTED" not in seen
    assert TOKEN not in seen
