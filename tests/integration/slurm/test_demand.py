"""Why jobs waited, on a real Slurm."""

from datetime import timedelta

import pytest
from django.utils import timezone

from jobs.queue.worker import update_outlook
from tests.support.lab import empty_lab
from tests.support.tools import wait_for


@pytest.fixture
def idle_lab():
    with empty_lab() as lab:
        yield lab


def test_a_job_at_a_limit_and_one_that_waits_for_gpus_are_told_apart(idle_lab, add_provider, poll, api):
    lab = idle_lab
    lab.submit("--gres=gpu:h100:2")
    lab.submit("--gres=gpu:a100:2", user="bob")  # all that his account may have
    reasons = {
        lab.submit("--gres=gpu:a100:1", user="bob", until=None): "AssocGrpGRES",
        lab.submit("--gres=gpu:h100:2", user="carol", until=None): "Resources",
    }
    lab.submit("--gres=gpu:a100:4", "--hold", until="PENDING")
    wait_for(lambda: all(lab.show(job)["Reason"] == reason for job, reason in reasons.items()), "their reasons")
    provider = add_provider(lab.both)
    for _ in range(2):
        poll("nodes", "jobs")
        update_outlook(provider)

    period = f"from={timezone.localdate() - timedelta(days=1)}"
    sizes = {it["key"]: it for it in api.get(f"capacity/waits?{period}")["by_size"]}
    assert {size: it["waiting"] for size, it in sizes.items() if it["waiting"]} == {"1": 1, "2": 1}
    assert sizes["1"]["quota_gpu_hours"] > 0 == sizes["1"]["hardware_gpu_hours"]
    assert sizes["2"]["hardware_gpu_hours"] > 0 == sizes["2"]["quota_gpu_hours"]
    free = api.get(f"capacity/free_while_waiting?{period}")
    assert [it["key"] for it in free["items"] if it["free_gpu_hours"]] == ["A100"]
    total = free["total"]
    assert total["free_gpu_hours"] == total["quota_gpu_hours"] == pytest.approx(total["other_model_gpu_hours"] / 2)
