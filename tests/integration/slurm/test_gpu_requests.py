"""A request for GPUs on each real Slurm, from the asking to the hours that it left unused."""

import html
import re
import shlex
from datetime import datetime

import pytest

from dashboard.alerts.evaluation import evaluate
from jobs.models import Job
from tests.dashboard.reservation_requests.helpers import page_of, wish
from tests.dashboard.reservations.helpers import at
from tests.support.tools import wait_for


@pytest.mark.parametrize("project", ["", "vision"])
def test_the_askers_job_runs_in_the_reservation(each_lab, add_provider, poll, api, api_of, browse, finish, project):
    add_provider(each_lab.both | {"same_usernames": True})
    poll()
    alice = api_of("researcher", "alice")
    body = wish(gpus=2, start=0, end=0.5, model="h100", project=project)
    route = f"reservation_requests/{alice.post('reservation_requests', body).json()['id']}"

    def act(route, body=""):
        action = finish(api.post(route, body))
        poll("nodes", "jobs")
        evaluate(everything=True)
        return action

    # gpudeck has not seen this job yet, so it is Slurm that refuses.
    in_the_way = each_lab.submit("-t120", "-wgpu03", "--mem=10", user="bob")
    assert "may still be running" in act(f"{route}/approve", {}).message
    assert alice.get(route)["state"] == "pending"
    assert "None of these GPUs" in api.post(f"{route}/approve", {}).json()["detail"]
    each_lab.cancel_submitted()
    poll("jobs", "nodes")
    assert Job.objects.get(native_id=in_the_way).ended

    action = act(f"{route}/approve", {})
    assert action.state == "confirmed", action.message
    reservation = f"reservations/{action.target_id}"
    try:
        line = re.search(r">sbatch (.*) job.sh<", browse("researcher", "alice").get(page_of(route)).text)[1]
        options = [*shlex.split(html.unescape(line)), "--mem=10"]
        other = each_lab.submit("--gres=gpu:h100:1", "--mem=10", user="bob", until="PENDING")
        hers = each_lab.submit(*options, script="#!/bin/sh\nsleep 4\n", until="COMPLETED")
        assert each_lab.show(hers)["Reservation"] == alice.get(route)["reservation_name"]
        assert each_lab.show(other)["JobState"] == "PENDING"
        assert act(f"{reservation}/move", {"ends_at": at(2).isoformat()}).state == "confirmed"
        wait_for(lambda: poll("jobs") or Job.objects.get(native_id=hers).ended, "her job's end")
    finally:
        each_lab.cancel_submitted()
        assert act(f"{reservation}/cancel").state == "confirmed"

    start, end = (datetime.fromisoformat(each_lab.show(hers)[name]) for name in ("StartTime", "EndTime"))
    shown, over = alice.get(route), api.get(reservation)
    lasted = datetime.fromisoformat(over["ended_at"]) - datetime.fromisoformat(over["starts_at"])
    assert shown["gpu_hours"] * 3600 == pytest.approx(4 * lasted.total_seconds(), abs=0.1)  # gpu03 has two T4s too
    assert (shown["gpu_hours"] - shown["unused_gpu_hours"]) * 3600 == pytest.approx(2 * (end - start).seconds)
