"""A workload waits once, however many providers report it."""

import pytest

from fleet.deletion import delete_provider
from fleet.models import Provider
from fleet.providers.reports import JobKind
from jobs.capacity.demand.free_report import free_report
from jobs.capacity.demand.report import demand_report
from jobs.capacity.scope import Keys
from jobs.queue.worker import update_outlook
from tests.jobs.capacity.demand.helpers import march, queued, queued_hours
from tests.jobs.usage.helpers import at
from tests.support import fake_slurm as fake


def test_a_server_and_the_job_that_it_waits_as(listing, add_script):
    add_script("hub").jobs = [queued("alice/lab", kind=JobKind.SERVER, runs_as=("pod",), gpus=2)]
    listing("09:01", queued("pod", gpus=2))
    listing("10:00", queued("pod", gpus=2))
    total = demand_report(Keys(march()), "site").total
    assert (queued_hours(), total.jobs, total.hours["hardware"]) == ({10: 2}, 1, 2)


@pytest.mark.both_databases
def test_two_providers_of_a_cluster_and_the_one_that_is_left(slurm, add_provider, poll, clock):
    since = fake.boxed(int(at("2024-03-10 12:00").timestamp()))
    slurm.nodes = [fake.node("gpu01")]
    slurm.jobs = [fake.job(1, "PENDING", gpus=3, state_reason="AssocGrpGRES", submit_time=since, eligible_time=since)]
    first, _ = (add_provider(slurm.settings(), name) for name in ("a", "b"))

    def minutes_after(*times):
        for time in times:
            clock(f"2024-03-10 {time}")
            poll()
            for provider in Provider.objects.all():
                update_outlook(provider)
        keys = Keys(march())
        waits, free = demand_report(keys, "model").total, free_report(keys, "model").total
        return waits.jobs, round(60 * waits.queued_gpu_hours, 6), round(60 * free.hours["quota"], 6)

    assert minutes_after("12:01", "12:02") == (1, 6, 3)
    delete_provider(first)
    assert minutes_after("12:03", "12:04") == (1, 12, 6)
