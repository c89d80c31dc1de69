"""Providers that leave times out, or whose times for one event differ. Times are in hours ago."""

import pytest

from fleet.providers.reports import JobReport, JobState
from tests.jobs.usage.helpers import HOUR, slurm_job, start_server, usage
from tests.support import kube_objects as make


def bare(state="running", **times):
    """As the plug-in in CONTRIBUTING.md reports a job, with whichever times are given."""
    dated = {name: make.ago(hours * HOUR) for name, hours in times.items()}
    return JobReport(native_id="1", owner="alice", state=JobState(state), gpus=2, **dated)


@pytest.mark.parametrize(
    ("order", "since", "queued"), [("hub hpc", 5, 5.5), ("hpc hub", 5.02, 5.04), ("hub hpc", 4.5, 5)]
)
def test_a_hub_in_another_site_dates_its_server_roughly(jupyterhub, slurm, add_provider, look_at, order, since, queued):
    add_provider(slurm.settings())
    add_provider(jupyterhub.settings(), "hub", "jupyterhub")
    start_server(jupyterhub, 5, job_id="77")
    slurm.jobs = [slurm_job(77, since, queued)]
    look_at(4, order)
    assert {key: (line.gpu_hours, line.jobs) for key, line in usage("project").items()} == {
        "speech": (pytest.approx(2 * (since - 4)), 1)
    }
