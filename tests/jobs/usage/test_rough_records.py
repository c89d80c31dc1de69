"""Providers that leave times out, or whose times for one event differ. Times are in hours ago."""

import pytest
from msgspec.structs import replace

from fleet import clusters
from fleet.models import Provider
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from tests.jobs.usage.helpers import HOUR, epoch, past, slurm_job, slurm_record, start_server, total, usage
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make


def bare(state="running", **times):
    """As the plug-in in CONTRIBUTING.md reports a job, with whichever times are given."""
    dated = {name: make.ago(hours * HOUR) for name, hours in times.items()}
    return JobReport(native_id="1", owner="alice", state=JobState(state), gpus=2, **dated)


@pytest.mark.parametrize(("order", "since", "queued"), [("hub hpc", 5, 5.5), ("hpc hub", 5.02, 5.04)])
def test_a_hub_in_another_site_dates_its_server_roughly(jupyterhub, slurm, add_provider, look_at, order, since, queued):
    add_provider(slurm.settings())
    add_provider(jupyterhub.settings(), "hub", "jupyterhub")
    start_server(jupyterhub, 5, job_id="77")
    slurm.jobs = [slurm_job(77, since, queued)]
    look_at(4, order)
    assert {key: (line.gpu_hours, line.jobs) for key, line in usage("project").items()} == {
        "speech": (pytest.approx(2 * (since - 4)), 1)
    }


@pytest.mark.parametrize("shift", [-0.01, 0.01])
@pytest.mark.parametrize("end", [{}, {"ended_at": 3}], ids=["running", "ended"])
def test_a_job_whose_times_shift_holds_its_gpus_once(script, look, shift, end):
    for when, by in ((3, 0), (2.999, shift), (2.998, 2 * shift)):
        script.jobs = [bare("succeeded" if end else "running", submitted_at=6 + by, started_at=5 + by, **end)]
        look(when)
    assert total().gpu_hours == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize("order", [("jobs", "history"), ("history", "jobs")], ids="-".join)
@pytest.mark.parametrize(("queued", "watched"), [(5.9, False), (6.1, True)])
def test_accounting_and_the_controller_differ_on_the_submission(slurm, add_provider, look, order, queued, watched):
    add_provider(slurm.settings())
    if watched:
        slurm.jobs = [slurm_job(1, 5, queued=6)]
        look(4, *order)
    slurm.jobs = [slurm_job(1, 5, queued=6, state="COMPLETED", end_time=fake.boxed(epoch(3)))]
    slurm.history = [slurm_record(1, 5, 3, queued=queued)]
    look(3, *order)
    slurm.jobs = []
    look(2, *order)
    assert total().gpu_hours == 4


def test_a_job_with_no_times_is_one_run(script, look):
    for when, state in ((3.01, "queued"), (3, "running"), (2.99, "running"), (2.98, "succeeded")):
        script.jobs = [bare(state)]
        look(when)
    assert (total().outcomes, total().requeued, total().untimed) == ({"succeeded": 1}, 0, 0)
    assert total().gpu_hours == pytest.approx(0.02)


@pytest.mark.parametrize("first", ["queued", "running"])
@pytest.mark.parametrize("joined", [3.02, 2.99], ids=["at once", "later"])
def test_a_job_with_no_times_counts_once_through_two_providers(add_script, look, first, joined):
    scripts = [add_script("a"), add_script("b")]
    for when, state in ((3.02, first), (3.01, "running"), (3, "running"), (2.99, "running")):
        if when == joined:
            clusters.join(*Provider.objects.all())
        for script in scripts:
            script.jobs = [bare(state)]
        look(when)
    [line] = usage("owner").values()
    assert (line.gpu_hours, line.jobs) == (pytest.approx(0.04 if first == "queued" else 0.06), 1)


@pytest.mark.both_databases
def test_a_node_s_name_that_cannot_be_stored(store):
    store(past(gpu_model="", holdings=(Holding("gpu\0", 1),)))
    assert total().gpu_hours == 2


def test_processes_that_name_only_their_card_s_index_share_it(script, look):
    process = replace(bare(started_at=3), kind=JobKind.PROCESS, gpus=1, holdings=(Holding("box", index=0),))
    script.jobs = [replace(process, native_id=pid) for pid in "1234"]
    look(1)
    assert total().gpu_hours == 2
