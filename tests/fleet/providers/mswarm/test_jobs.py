from datetime import datetime, timedelta

import pytest
from django.core import serializers

from fleet.models import Feed, Quota
from fleet.providers.mswarm.jobs import without_arguments
from jobs.logs import TAIL_BYTES, cached_tails
from jobs.models import Attempt, Job
from tests.standins.mswarm import COMMANDS, CONTROL, NODE, job_request
from tests.support.web import dialog, words


@pytest.fixture
def feeds():
    return ("jobs",)


def log(api, job_id, part=""):
    cached_tails.clear()
    return api.client.get(f"/api/v1/jobs/{api.job(job_id)['id']}/log", {"part": part}).json()


def test_a_running_and_a_waiting_job(node, poll, api, browse):
    node.emit("render", "stdout", "warming up")
    for frame in (1, 2, 3):
        node.emit("render", "progress", f"frame {frame}", completed=frame, total=4)
    node.emit("render", "progress", "saving")
    poll()
    job, waiting = api.job("render"), api.job("next")
    assert (job["state"], job["gpus"], job["nodes"], job["progress"]) == ("running", 2, [NODE], 75)
    assert [event["message"] for event in job["events"]] == ["Started", "frame 3", "saving"]
    assert datetime.fromisoformat(job["deadline"]) - datetime.fromisoformat(job["started_at"]) == timedelta(hours=1)
    assert (job["actions"], waiting["state"], waiting["progress"], waiting["nodes"]) == (["stop"], "queued", None, [])
    assert "cannot change" in job["blocked_actions"]["extend"]
    assert "frame 3" in words(browse("operator").get(f"/jobs/{job['id']}/"))
    page = browse("viewer").get(f"/jobs/{waiting['id']}/")
    assert "1 of 1 jobs are used" in words(page) and "/quotas/?" in page.text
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


@pytest.fixture(params=COMMANDS)
def command(request, node, poll):
    """Running, with a limit of 3 hours on a node that allows 4."""
    node.timeout_ms = 4 * 3_600_000
    node.add("work", job_request(job_type=request.param, limits={"timeout_sec": 3 * 3600}))
    node.start("work")
    poll("jobs")


def test_it_is_killed_after_an_hour_whatever_its_limit(node, command, poll, api):
    assert api.job("work")["time_limit_minutes"] == 60
    node.end_command("work", None)
    poll("jobs")
    assert (api.job("work")["reason"], api.job("work")["exit_code"]) == ("Reached its time limit", None)


def test_a_failure_keeps_its_code_and_the_end_of_stderr_and_no_arguments(node, command, poll, api, browse):
    node.end_command("work", 3, stderr="first warning\n" + "a warning\n" * 500 + "CUDA error: out of memory\n")
    poll("jobs")
    job = api.job("work")
    assert job["exit_code"] == 3
    assert job["reason"].startswith("Exit code 3: …") and job["reason"].endswith("CUDA error: out of memory")
    assert job["events"][-1]["message"] == job["reason"]
    text = log(api, "work")["text"]
    assert text.startswith("first warning\n")
    assert "PLANTED" not in text + serializers.serialize("json", [*Job.objects.all(), *Attempt.objects.all()])
    assert "deletes the earlier run's files" in words(dialog(browse("operator"), "job", job["id"], "rerun"))


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("command failed (2): tar -xOf [job-input] my manifest.json tar: not found", "Exit code 2"),
        ("command failed (2): tar -tzf [job-input] gzip: not in gzip format", "Exit code 2: gzip: not in gzip format"),
        ("command failed (1): blender -b a --render-format PNG --render-frame 12", "Exit code 1"),
        ("Blender is not available on this node.", "Blender is not available on this node."),
    ],
)
def test_stderr_is_shown_only_where_the_arguments_have_a_known_end(message, shown):
    assert without_arguments(message) == shown


def test_the_log_says_what_it_lacks(node, command, poll, api):
    assert "only after it has succeeded" in log(api, "work")["text"]
    node.end_command("work", stdout="sample\n" * 300, stderr="one warning")
    poll("jobs")
    *lines, note = log(api, "work")["text"].splitlines()
    assert (len(lines), note) == (201, "[mswarm keeps only the first 200 lines of stdout.]")


def test_a_job_that_the_list_lacks_is_asked_for(node, poll, api):
    node.fault = lambda request: request.path == f"{CONTROL}/ops" and (200, {"queue": {"jobs": []}})
    poll("jobs")
    assert (api.job("render")["state"], api.job("next")["state"]) == ("running", "queued")
    node.finish("render", "succeeded")
    node.finish("next", "cancelled")
    poll("jobs")
    assert (api.job("render")["state"], api.job("next")["state"]) == ("succeeded", "stopped")
