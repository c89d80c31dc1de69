"""Older versions, lesser tokens, and clusters that are away."""

import pytest

from fleet import config
from fleet.providers.hydra import client
from fleet.providers.hydra.adapter import HydraAdapter
from fleet.providers.settings import SettingsError
from tests.fleet.providers.hydra.conftest import FAILED_PULL, RUNNING_PULL, feeds
from tests.standins.hydra import SERVING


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
    assert feeds(provider) == dict.fromkeys(("jobs", "servings", "prepulls", "storages"), "current") | absent
    assert not api.items("providers")[0]["stale"]
    assert work(api.ask(RUNNING_PULL, "rerun")).state == "confirmed"
    assert findings(hydra, "error") == ""
    assert "Quotas are not offered to this token" in findings(hydra, "warning")


def test_a_wrong_address_is_a_failure_and_not_a_lack_of_feeds(hydra, connect):
    hydra.fault = lambda request: (404, b"404 page not found")
    assert set(feeds(connect()).values()) == {"failing"}
    assert "Check that the address" in findings(hydra, "error")


def test_a_token_that_may_list_no_clusters_is_told_to_name_them(hydra, connect, api):
    hydra.fault = lambda request: (403, {}) if request.path.endswith("/clusters") else None
    connect("jobs")
    assert "Name them" in api.items("providers")[0]["error"]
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
def test_a_cluster_that_is_away_holds_up_no_other(hydra, connect, poll, api, monkeypatch, hangs):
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
