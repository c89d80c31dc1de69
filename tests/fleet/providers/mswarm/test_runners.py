"""Blender and CUDA jobs, and the probe of the node's GPUs."""

import pytest
from django.core import serializers

from fleet.providers.mswarm.jobs import without_arguments
from jobs.models import Attempt, Job
from tests.fleet.providers.mswarm.test_reading import log
from tests.standins.mswarm import COMMANDS, CONTROL, NODE, job_request
from tests.support.web import dialog, words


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


def test_a_slow_probe_leaves_the_gpus_unknown(node, poll, api):
    node.slow_probe = True
    poll("nodes")
    shown = api.node(NODE)
    assert [shown[name] for name in ("gpus_total", "gpus_allocated", "gpus_free")] == [None] * 3
    assert "CUDA" not in shown["details"]
    node.slow_probe = False
    poll("nodes")
    assert api.node(NODE)["gpus_total"] == 4


def test_a_job_that_the_list_lacks_is_asked_for(node, poll, api):
    node.fault = lambda request: request.path == f"{CONTROL}/ops" and (200, {"queue": {"jobs": []}})
    poll("jobs")
    assert (api.job("render")["state"], api.job("next")["state"]) == ("running", "queued")
    node.finish("render", "succeeded")
    node.finish("next", "cancelled")
    poll("jobs")
    assert (api.job("render")["state"], api.job("next")["state"]) == ("succeeded", "stopped")
