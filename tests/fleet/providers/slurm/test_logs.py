"""Which file is a job's log, and when none is offered."""

import json

import pytest

from fleet.providers.reports import JobReport, JobState
from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.slurm.jobs.log_paths import expand_filename_pattern
from jobs.models import Job
from tests.support.fake_slurm import job, past_job

LOGS = {"ssh": "deck@127.0.0.1", "read_logs_as": ["sudo", "-n", "-u", "{owner}"]}


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("/logs/%N/%5j.%r", "/logs/gpu01/00012.1"),
        ("%A_%a", "/home/100%j/12_4294967294"),
        ("%x.out", "/home/100%j//etc.out"),
        ("%99j%%j%z", "/home/100%j/0000000012%j%z"),
        (r"/a\%j-%j", "/a%j-%j"),
        ("%S.out", ""),
    ],
)
def test_patterns(pattern, path):
    report = JobReport(native_id="12", state=JobState.RUNNING, name="/etc", restarts=1)
    assert expand_filename_pattern(pattern, "/home/100%j", "gpu01", report) == path


def test_the_path_outlives_the_controllers_record_or_comes_from_accounting(slurm, add_provider, poll):
    slurm.jobs = [job(1, standard_output="", current_working_directory="/home/alice")]
    add_provider(slurm.settings())
    poll("jobs")
    slurm.jobs, slurm.history = [], [past_job(1), past_job(2, stdout_expanded="/logs/2"), past_job(3)]
    poll("jobs", "history")
    paths = {row.native_id: row.ref.get("stdout") for row in Job.objects.filter(state="succeeded")}
    assert paths == {"1": "/home/alice/slurm-1.out", "2": "/logs/2", "3": None}


def test_real_records_give_their_paths(samples, slurm, add_provider, poll):
    names = ("23.11-v0.0.40-jobs-array", "25.11-v0.0.44-job-gpus-running")
    slurm.jobs = [
        record for name in names for record in json.loads((samples / f"slurm/{name}.json").read_text())["jobs"]
    ]
    add_provider(slurm.settings())
    poll("jobs")
    paths = [row.ref["stdout"] for row in Job.objects.filter(state="running")]
    assert len(paths) >= 2 and all(path.endswith(".out") and "%" not in path for path in paths)


@pytest.mark.parametrize(
    ("settings", "fields", "why"),
    [
        ({}, {}, "ask an admin"),
        (LOGS, {"user_name": "root"}, "never read with the rights of root"),
        (LOGS, {"user_name": "deck"}, "gpudeck's own account"),
        (LOGS, {"user_name": "-s"}, "no name"),
        (LOGS, {"user_name": "", "user_id": 0}, "no name"),
        (LOGS, {"batch_flag": False}, "interactive"),
        (LOGS, {"standard_output": "relative.out"}, "does not say where"),
    ],
)
def test_why_there_is_no_log(settings, fields, why, slurm, add_provider, poll):
    slurm.jobs = [job(1, standard_output="/logs/1") | fields]
    provider = add_provider(slurm.settings(**settings))
    poll("jobs")
    assert why in provider.offline_adapter().why_no_log(Job.objects.get().as_report())


@pytest.mark.parametrize("given", [LOGS | {"read_logs_as": ["sudo"]}, {"read_logs_as": LOGS["read_logs_as"]}])
def test_the_prefix_needs_commands_and_the_owner(given):
    assert "{owner}" in SlurmAdapter.settings_problems(given)["read_logs_as"]
