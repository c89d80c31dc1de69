"""Against a real Slurm's own accounting."""

import re
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from jobs.models import Job
from jobs.usage.reports import Selection, itemised
from tests.support.tools import wait_for


@pytest.fixture
def lab(each_lab):
    return each_lab


def wait_for_the_next_second():
    """Slurm dates everything in whole seconds, by a clock that a test cannot set."""
    now = int(time.time())
    wait_for(lambda: int(time.time()) > now, "the next second")


def sacct(lab, since, until):
    """GPU-seconds by user and account. Slurm itself cuts the runs to the period."""
    period = ["-S", f"{since:%Y-%m-%dT%H:%M:%S}", "-E", f"{until:%Y-%m-%dT%H:%M:%S}", "--truncate"]
    columns = ["--noheader", "--parsable2", "-o", "User,Account,ElapsedRaw,AllocTRES"]
    lines = lab.run("env", "TZ=UTC", "sacct", "--allusers", "--allocations", "--duplicates", *period, *columns)
    found = {"owner": Counter(), "project": Counter()}
    for user, account, seconds, tres in (line.split("|") for line in lines.splitlines()):
        if gpus := re.search(r"gres/gpu=(\d+)", tres):
            found["owner"][user] += int(gpus[1]) * int(seconds)
            found["project"][account] += int(gpus[1]) * int(seconds)
    return {by: +seconds for by, seconds in found.items()}


def test_the_report_agrees_with_sacct_to_the_second(lab, add_provider, poll, api, monkeypatch):
    def recorded(state):
        return lambda: lab.run("sacct", "-X", "-n", "-j", job_id).count(state)

    job_id = lab.submit("--gres=gpu:2", "-t", "10", "--requeue")
    add_provider(lab.rest)
    poll()
    wait_for(recorded("RUNNING"), "its first run to be recorded")  # requeued sooner, accounting loses its start
    lab.run("scontrol", "requeue", job_id)
    wait_for(lambda: not recorded("RUNNING")(), "the requeue to be recorded")
    lab.start_now(job_id)
    wait_for(recorded("RUNNING"), "its second run to be recorded")
    poll()
    wait_for_the_next_second()  # so that the second run has a length
    lab.cancel_submitted()
    wait_for(recorded("CANCELLED"), "its end to be recorded")
    wait_for_the_next_second()
    now = datetime.now(UTC).replace(microsecond=0)
    monkeypatch.setattr("django.utils.timezone.now", lambda: now)  # some jobs are still running
    poll()
    since = (now - timedelta(days=1)).replace(hour=0, minute=0, second=0)
    for by, wanted in sacct(lab, since, now).items():
        items = api.items(f"usage?from={since:%Y-%m-%d}&to={now:%Y-%m-%d}&by={by}")
        assert {item["key"]: 3600 * item["gpu_hours"] for item in items if item["gpu_hours"]} == pytest.approx(wanted)
        assert len(wanted) > 1 and sum(item["requeued"] for item in items)


def test_a_job_that_shrinks_counts_each_second_once(lab, add_provider, poll, api):
    def recorded(state):
        wait_for(lambda: state in lab.run("sacct", "-X", "-D", "-n", "-j", job_id), f"{state} to be recorded")

    lab.run("scontrol", "update", "nodename=gpu02", "state=resume")  # the only other node with a free GPU
    try:
        job_id = lab.submit("-N", "2", "--gpus-per-node=1", "-t", "10")
    finally:
        lab.run("scontrol", "update", "nodename=gpu02", "state=drain", "reason=ECC errors on GPU 3")
    add_provider(lab.rest)
    recorded("RUNNING")
    poll()
    wait_for_the_next_second()  # so that each part has a length
    lab.run("scontrol", "update", f"JobId={job_id}", "NumNodes=1")
    recorded("RESIZING")
    wait_for_the_next_second()
    poll()
    lab.cancel_submitted()
    recorded("CANCELLED")
    poll("jobs")
    poll("history")
    # Not by Elapsed, which can count the second part from the start of the first.
    parts = lab.run("sacct", "-X", "-D", "-n", "-P", "-j", job_id, "-o", "Start,End").split()
    (start, resized), (_, end) = (map(datetime.fromisoformat, part.split("|")) for part in parts)
    wanted = (2 * (resized - start) + (end - resized)).total_seconds()
    today = datetime.now(UTC).date()
    runs = itemised(Selection(today - timedelta(days=1), today))
    assert Job.objects.get(native_id=job_id).attempts.count() == 1
    assert 3600 * api.job(job_id)["gpu_hours"] == pytest.approx(wanted)
    assert sum(3600 * line.gpu_hours for run, *_, line in runs if run.native_id == job_id) == pytest.approx(wanted)
