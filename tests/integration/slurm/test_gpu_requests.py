"""A request for GPUs on each real Slurm, from the asking to the hours that it left unused."""

import re
import shlex
from datetime import datetime

import pytest

from dashboard.alerts.evaluation import evaluate
from tests.dashboard.reservation_requests.helpers import page_of, wish
from tests.dashboard.reservations.helpers import at
from tests.integration.slurm.test_queue import idle_lab  # noqa: F401
from tests.support.web import words


def test_the_askers_job_runs_in_the_reservation(idle_lab, add_provider, poll, api, api_of, browse, finish):  # noqa: F811
    lab, alice = idle_lab, api_of("researcher", "alice")
    add_provider(lab.both | {"same_usernames": True})
    poll()

    def ask(**what):
        return f"reservation_requests/{alice.post('reservation_requests', wish(2, 0, 0.5, **what)).json()['id']}"

    def act(route, body=""):
        action = finish(api.post(route, body))
        poll("nodes", "jobs")
        evaluate(everything=True)
        return action

    def run_line_of(route, user):
        line = re.search(r"sbatch (.*) job.sh", words(browse("researcher", "alice").get(page_of(route))))[1]
        options = shlex.split(line)
        job = lab.show(lab.submit(*options, "--mem=10", user=user, script="#!/bin/sh\nsleep 3\n", until="COMPLETED"))
        assert job["Reservation"] == alice.get(route)["reservation_name"]
        return job

    # gpudeck has not seen this job yet, so it is Slurm that refuses.
    own, _ = ask(model="h100"), lab.submit("-t120", "-wgpu03", "--mem=10", user="bob")
    assert "may still be running" in act(f"{own}/approve", {}).message
    assert alice.get(own)["state"] == "pending"
    assert "None of these GPUs" in api.post(f"{own}/approve", {}).json()["detail"]
    lab.cancel_submitted()
    poll("jobs", "nodes")

    action = act(f"{own}/approve", {})
    assert action.state == "confirmed", action.message
    reservation = f"reservations/{action.target_id}"
    other = lab.submit("--gres=gpu:h100:1", "--mem=10", user="bob", until="PENDING")
    hers = run_line_of(own, "alice")
    assert lab.show(other)["JobState"] == "PENDING"
    lab.cancel_submitted()
    assert act(f"{reservation}/move", {"ends_at": at(2).isoformat()}).state == "confirmed"
    assert act(f"{reservation}/cancel").state == "confirmed"

    shown, over = alice.get(own), api.get(reservation)
    ran = datetime.fromisoformat(hers["EndTime"]) - datetime.fromisoformat(hers["StartTime"])
    lasted = datetime.fromisoformat(over["ended_at"]) - datetime.fromisoformat(over["starts_at"])
    assert shown["gpu_hours"] * 3600 == pytest.approx(4 * lasted.total_seconds(), abs=0.1)  # gpu03 has two T4s too
    assert (shown["gpu_hours"] - shown["unused_gpu_hours"]) * 3600 == pytest.approx(2 * ran.total_seconds())

    for_project = ask(model="a100", project="vision")
    assert act(f"{for_project}/approve", {}).state == "confirmed"
    assert run_line_of(for_project, "carol")["NodeList"] == "gpu01"
