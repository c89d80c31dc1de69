"""What a node shows."""

from datetime import datetime, timedelta

import pytest
from django.core import serializers

from fleet import config
from fleet.models import Feed, Node, Quota
from fleet.providers.mswarm.adapter import MswarmAdapter
from jobs.logs import TAIL_BYTES, cached_tails
from jobs.models import Job
from tests.standins.mswarm import CONTROL, NODE, error, job_request
from tests.support.web import words


def log(api, job_id, part=""):
    cached_tails.clear()
    return api.client.get(f"/api/v1/jobs/{api.job(job_id)['id']}/log", {"part": part}).json()


def test_a_running_and_a_waiting_job(node, poll, api, browse):
    node.emit("render", "stdout", "warming up")
    for frame in (1, 2, 3):
        node.emit("render", "progress", f"frame {frame}", completed=frame, total=4)
    node.emit("render", "progress", "saving")
    poll("jobs")
    job, waiting = api.job("render"), api.job("next")
    assert (job["state"], job["gpus"], job["nodes"], job["progress"]) == ("running", 2, [NODE], 75)
    assert [event["message"] for event in job["events"]] == ["Started", "frame 3", "saving"]
    assert datetime.fromisoformat(job["deadline"]) - datetime.fromisoformat(job["started_at"]) == timedelta(hours=1)
    assert (job["actions"], waiting["state"], waiting["progress"], waiting["nodes"]) == (["stop"], "queued", None, [])
    assert "cannot change" in job["blocked_actions"]["extend"]
    assert "frame 3" in words(browse("operator").get(f"/jobs/{job['id']}/"))
    page = browse("viewer").get(f"/jobs/{waiting['id']}/")
    assert "Every job slot" in words(page) and "/quotas/?" in page.text
    assert not node.writes


@pytest.mark.parametrize(("seconds", "minutes"), [(90, 2), (7200, 60)])
def test_the_shorter_time_limit_binds(seconds, minutes, node, poll, api):
    node.add("a/b ü?", job_request(0, limits={"timeout_sec": seconds}))
    poll("jobs")
    assert (api.job("a/b ü?")["time_limit_minutes"], api.job("a/b ü?")["gpus"]) == (minutes, 0)


@pytest.mark.parametrize(
    ("native", "result", "state", "reason"),
    [
        ("succeeded", {"exit_code": 0}, "succeeded", None),
        ("failed", {"error": {"code": "timeout", "message": "timed out"}}, "failed", "Reached its time limit"),
        ("failed", {"exit_code": 3}, "failed", "Exit code 3"),
        ("blocked", {"error": {"message": "no CUDA"}}, "failed", "The node lacks what it needs: no CUDA"),
        ("expired", {}, "failed", "Expired"),
        ("cancelled", {}, "stopped", "Cancelled"),
    ],
)
def test_outcomes_are_read_once(native, result, state, reason, node, poll, api):
    node.finish("render", native, **result)
    poll("jobs")
    node.requests.clear()
    poll("jobs")
    job = api.job("render")
    assert (job["state"], job["reason"], job["exit_code"]) == (state, reason, result.get("exit_code"))
    assert [request.path.removeprefix(CONTROL) for request in node.requests] == ["/ops", "/jobs/next"]
    assert "rerun" in job["actions"]


def test_old_jobs_are_not_imported(node, poll, api):
    node.clock -= timedelta(days=31)
    node.add("old")
    node.finish("old", "blocked")
    poll("jobs")
    assert {job["native_id"] for job in api.items("jobs")} == {"render", "next"}


def test_artifacts_show_and_secrets_do_not(node, poll, api, browse):
    address = "https://key:PLANTED-password@store.example/out.png?signature=PLANTED-signature"
    node.finish("render", "succeeded", [{"uri": address, "name": "out.png", "size_bytes": 2048}])
    poll()
    page = words(browse("operator").get(f"/jobs/{api.job('render')['id']}/"))
    assert "out.png" in page and "2,048" in page and "https://store.example/out.png" in page
    assert "PLANTED" not in page + serializers.serialize("json", [*Job.objects.all(), *Quota.objects.all()])


def test_the_log_keeps_runs_apart_and_is_cut(node, poll, api, work, browse):
    node.emit("render", "stdout", "first try")
    node.emit("render", "stderr", "out of memory\n")
    node.emit("render", "progress", percent=40)
    node.extra["render"] = {"progress_percent": 40}
    node.finish("render", "failed")
    poll("jobs")
    assert (log(api, "render")["text"], api.job("render")["progress"]) == ("first try\nout of memory\n", 40)
    work(api.ask("render", "rerun"))
    node.start("render")
    node.emit("render", "stdout", "step\n" * TAIL_BYTES + "second try")
    poll("jobs")
    assert (api.job("render")["progress"], len(api.job("render")["events"])) == (None, 1)
    assert log(api, "render")["cut"] and log(api, "render")["parts"] == ["this run", "earlier runs"]
    assert log(api, "render", "earlier runs")["text"] == "first try\nout of memory\n"
    assert "second try" in words(browse("operator").get(f"/jobs/{api.job('render')['id']}/log/"))


def test_a_restart_loses_jobs_and_a_reused_id_is_another_job(node, poll, api):
    node.finish("render", "failed")
    poll("jobs")
    first = api.job("render")["id"]
    node.clear()
    node.add("render")
    poll("jobs")
    assert sorted(Job.objects.values_list("native_id", "state")) == [
        ("next", "lost"),
        ("render", "failed"),
        ("render", "queued"),
    ]
    assert api.job("next")["actions"] == []
    assert "no longer has" in api.client.get(f"/api/v1/jobs/{first}/log").json()["detail"]


def test_the_list_alone_shows_a_job_and_the_rest_follows(node, poll, api):
    node.add("unread", job_request(3))
    node.start("unread")
    node.fault = lambda request: (404, {"statusCode": 404}) if "/jobs/" in request.path else None
    poll()
    job = api.job("unread")
    assert (job["state"], job["gpus"], job["nodes"], job["deadline"]) == ("running", None, [NODE], None)
    assert (api.node(NODE)["gpus_allocated"], api.node(NODE)["gpus_free"]) == (None, 0)
    assert not api.items("providers")[0]["stale"]
    node.finish("unread", "failed", exit_code=3)
    poll("jobs")
    assert (api.job("unread")["state"], api.job("unread")["reason"]) == ("failed", None)
    node.fault = lambda request: None
    poll("jobs")
    assert api.job("unread")["reason"] == "Exit code 3"


def test_a_job_with_an_unreadable_snapshot_keeps_its_gpus_and_can_be_stopped(node, poll, api, work):
    node.jobs["render"]["job"]["job"]["limits"] = "many"
    node.finish("next", "cancelled")
    poll("jobs")
    assert (api.job("render")["state"], api.job("next")["state"]) == ("running", "stopped")
    assert Feed.objects.get(name="jobs").notices[0].startswith("Job render is shown without its details")
    assert api.job("render")["gpus"] == 2 and api.job("render")["deadline"]
    assert (work(api.ask("render", "stop")).state, api.job("render")["state"]) == ("confirmed", "stopped")


def test_gpus_are_free_only_while_a_slot_is(node, poll, api, browse):
    def shown():
        poll("nodes")
        return [api.node(NODE)[name] for name in ("state", "gpus_total", "gpus_allocated", "gpus_free")]

    assert shown() == ["allocated", 4, 2, 0]
    node.slots = 3
    node.add("new")
    node.start("new")
    assert shown() == ["mixed", 4, 3, 1]
    page = words(browse("viewer").get(f"/nodes/{api.node(NODE)['id']}/"))
    assert "1 of 3" in page and "16 to 31 GB" in page
    node.corrupt()
    shown()
    assert {gpu["state"] for gpu in Node.objects.get().gpus} == {"unknown"}


def test_slots_and_usage_are_quotas(node, poll, api, browse):
    assert (api.quota("slots")["limit"], api.quota("slots")["used"]) == (1, 1)
    node.clock = datetime.fromisoformat(node.jobs["render"]["job"]["started_at"]) + timedelta(seconds=29)
    node.finish("render", "failed")
    poll("quotas")
    assert (api.quota("gpu_seconds")["used"], api.quota("gpu_seconds")["unlimited"]) == (60, True)
    assert (api.quota("slots")["used"], api.quota("jobs")["details"]) == (0, {"Failed": "1"})
    assert "GPU time since the node started" in words(browse("viewer").get("/quotas/"))


@pytest.mark.parametrize(
    ("settings", "reply", "said"),
    [
        ({"node_id": "other"}, None, f"has the node_id '{NODE}'"),
        ({}, error(403, "owner_local_required", ""), "listens on loopback"),
        ({}, error(404, "feature_disabled", ""), "GENERIC_JOBS_ENABLED"),
        ({}, error(503, "missing_config", ""), "no signing secret"),
        ({}, (404, {"statusCode": 404}), "Check the address"),
    ],
)
def test_the_connection_test_names_the_cause(settings, reply, said, node):
    node.fault = lambda request: reply
    [finding] = config.test_connection(MswarmAdapter, node.settings(**settings))
    assert finding.level == "error" and said in finding.text
