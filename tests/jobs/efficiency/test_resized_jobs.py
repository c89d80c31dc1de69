"""What the job page and the API say of a job that gave one of its two nodes back."""

import time
from datetime import timedelta

import pytest
from django.utils import timezone

from jobs.models import Allocation
from tests.support.fake_slurm import job, on_nodes
from tests.support.readings import card


@pytest.fixture
def shrink(provider, slurm, poll, measure):
    """It ran on two nodes for an hour, of which ten minutes were measured."""

    def run(kept, given_back):
        slurm.jobs = [job(5) | on_nodes(2) | {"submit_time": 1_700_000_000, "start_time": int(time.time()) - 3600}]
        poll("jobs")
        cards = {
            node: [card(index, util, uuid=f"{node}-{index}") for index in range(2)]
            for node, util in (("gpu01", kept), ("gpu02", given_back))
        }
        for minutes in range(10, -1, -1):
            measure(cards, ago=60 * minutes)
        slurm.jobs[0].update(on_nodes(1))
        poll("jobs")
        return cards

    return run


@pytest.mark.parametrize("read_since", [True, False])
@pytest.mark.parametrize(
    ("kept", "given_back", "said"),
    [
        (90, 0, "Its GPUs are at work: 90% on average."),
        (0, 90, "Both its GPUs are idle."),
        (10, 90, "Low use: 10% on average."),
    ],
)
def test_the_verdict_is_about_the_gpus_that_it_keeps(kept, given_back, said, read_since, shrink, measure, api, browse):
    cards = shrink(kept, given_back)
    if read_since:
        measure(cards)
    use = browse("viewer").get(f"/jobs/{api.job(5)['id']}/").context["use"]
    assert [remark.finding for remark in use["remarks"]] == [said]
    assert [(summary.node, current) for summary, current in use["gpus"]] == [("gpu01", True)] * 2 + [
        ("gpu02", False)
    ] * 2


@pytest.mark.parametrize("state", ["RUNNING", "COMPLETED"])
def test_its_hours_count_each_size_for_as_long_as_it_lasted(state, shrink, slurm, poll, api, browse):
    shrink(90, 90)
    if state == "COMPLETED":
        slurm.jobs[0].update(job_state=job(5, state)["job_state"], end_time=int(time.time()))
        poll("jobs")
    found = api.job(5)
    assert (found["gpus"], found["gpu_hours"]) == (2, pytest.approx(4, rel=0.02))
    assert found["gpu_use"]["measured_pct"] == pytest.approx(100 / 6, rel=0.1)
    page = browse("viewer").get(f"/jobs/{found['id']}/")
    assert page.context["use"]["totals"].measured_pct == pytest.approx(100 / 6, rel=0.1)
    assert ("<span>GPU-hours</span><b>4.0</b>" in page.text) == (state == "COMPLETED")


def test_charts_leave_out_what_a_node_did_after_it_was_given_back(shrink, api, browse):
    shrink(90, 40)
    Allocation.objects.filter(node="gpu02").update(ended_at=timezone.now() - timedelta(minutes=6))
    page = browse("viewer").get(f"/jobs/{api.job(5)['id']}/")
    lines = {line.label: line.means for line in page.context["use"]["history"]["charts"][0].lines}
    assert (set(lines["gpu01 0"][-4:]) - {None}, set(lines["gpu02 0"][-4:])) == ({90}, {None})
    assert 40 in lines["gpu02 0"]
    assert page.text.count("Given back") == 2
