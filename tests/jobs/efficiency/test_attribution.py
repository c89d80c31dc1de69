"""A job whose GPUs change during its run: within one node, as when a pod is replaced, or by giving a node back."""

import time
from datetime import timedelta

import pytest
from django.utils import timezone

from jobs.models import Allocation
from tests.support.fake_slurm import job, on_nodes
from tests.support.readings import card

OWN, OTHERS = 90, 40


@pytest.fixture
def read(add_provider, slurm, poll, measure):
    """Job 5 has held two GPUs of gpu01 for an hour. Labels say which."""
    slurm.jobs = [job(5, submit_time=1_700_000_000, start_time=int(time.time()) - 3600)]
    add_provider(slurm.settings())
    poll("nodes", "jobs")

    def run(minutes_ago, own, *, faulty=None, gone=None):
        cards = [
            card(index, OWN if index in own else OTHERS, workloads=("5",) * (index in own), xid=79 * (index == faulty))
            for index in range(4)
            if index != gone
        ]
        for minutes in minutes_ago:
            measure({"gpu01": cards}, ago=60 * minutes)

    return run


@pytest.fixture
def job_page(api, browse):
    return lambda: browse("viewer").get(f"/jobs/{api.job(5)['id']}/")


def charted(page):
    return {line.label: set(line.means) - {None} for line in page.context["history"]["charts"][0].lines}


def named_by_the_fault(api, browse):
    [fault] = browse("operator").get(f"/nodes/{api.node('gpu01')['id']}/").context["faults"]
    return [row.item.native_id for row in fault["rows"]]


def test_each_gpu_is_charted_only_while_it_was_the_jobs(read, job_page):
    read([27, 26, 25], {0, 1})
    read([20, 19, 18, 1, 0], {0, 2})
    page = job_page()
    assert charted(page) == {"GPU 0": {OWN}, "GPU 1": {OWN}, "GPU 2": {OWN}}
    assert page.context["use"]["given_back"] == {"GPU 1 of gpu01"} and page.text.count("Given back") == 1


def test_a_gpu_that_it_got_again_was_not_its_own_in_between(read, job_page, api, browse):
    for minutes in (30, 24, 23, 22, 21, 16, 15, 14, 9, 8, 7, 6, 0):  # around each change
        read([minutes], {0, 2} if 8 <= minutes <= 22 else {0, 1}, faulty=1 if minutes <= 15 else None)
    assert charted(job_page()) == {"GPU 0": {OWN}, "GPU 1": {OWN}, "GPU 2": {OWN}}
    assert named_by_the_fault(api, browse) == []


def test_a_gpu_given_back_without_another_in_its_place(read, slurm, poll, job_page):
    read([22, 21, 20], {0, 1})
    slurm.jobs[0].update(gres_detail=["gpu:a100:1(IDX:0)"], tres_alloc_str="gres/gpu=1")
    poll("jobs")
    read([10, 9, 0], {0})
    assert charted(job_page()) == {"GPU 0": {OWN}, "GPU 1": {OWN}}


def test_the_verdict_counts_no_gpu_that_was_replaced(read, measure, job_page):
    read([22, 21, 20], {0, 1})
    for minutes in range(19, -1, -1):
        cards = [card(index, 0, workloads=("5",) * (index in (0, 2))) for index in range(4)]
        measure({"gpu01": cards}, ago=60 * minutes)
    assert [remark.finding for remark in job_page().context["use"]["remarks"]] == ["Both its GPUs are idle."]


@pytest.mark.parametrize(
    ("faulty", "minutes_ago", "named", "own"),
    [(1, 19, ["5"], True), (1, 10, [], False), (2, 25, [], True), (2, 10, ["5"], True), (0, 10, ["5"], True)],
    ids=["as it left", "after it left", "before it came, and still open", "after it came", "on the one it kept"],
)
def test_a_fault_is_the_jobs_only_while_the_gpu_is(faulty, minutes_ago, named, own, read, job_page, api, browse):
    for minutes in (30, 26, 25, 21, 20, 19, 18, 11, 10, 0):  # around each change
        read([minutes], {0, 1} if minutes >= 20 else {0, 2}, faulty=faulty if minutes <= minutes_ago else None)
    assert named_by_the_fault(api, browse) == named
    assert [its_own for _, _, its_own in job_page().context["use"]["faults"]] == [own]


@pytest.mark.parametrize("ended", [False, True])
def test_a_gpu_that_lost_its_label_is_not_taken_for_given_back(ended, read, slurm, poll, job_page, api, browse):
    read([22, 21, 20], {0, 1})
    read([19, 12, 11], {0})
    read([10, 9, 8, 7, 3, 2, 1, 0], {0}, gone=1)
    if ended:  # and before the last readings, as is often learnt late
        slurm.jobs[0].update(job_state=["FAILED"], end_time=int(time.time()) - 120)
        poll("jobs")
    page = job_page()
    assert "Given back" not in page.text and "This job held that GPU." in page.text
    assert named_by_the_fault(api, browse) == ["5"]


def test_labels_that_turn_up_late_hide_no_earlier_reading(read, measure, job_page):
    for minutes in (22, 21, 20):
        measure({"gpu01": [card(index, 70) for index in range(4)]}, ago=60 * minutes)
    read([10, 9, 1, 0], {2, 3})
    assert charted(job_page()) == {"GPU 2": {70, OWN}, "GPU 3": {70, OWN}}


# A job that gives one of its two nodes back.


@pytest.fixture
def shrink(provider, slurm, poll, measure):
    """It ran on two nodes for an hour, of which the last minutes were measured."""

    def run(kept, given_back, measured=10):
        slurm.jobs = [job(5) | on_nodes(2) | {"submit_time": 1_700_000_000, "start_time": int(time.time()) - 3600}]
        poll("jobs")
        cards = {
            node: [card(index, util, uuid=f"{node}-{index}") for index in range(2)]
            for node, util in (("gpu01", kept), ("gpu02", given_back))
        }
        for minutes in range(measured, -1, -1):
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
@pytest.mark.usefixtures("two_samples_suffice")
def test_the_verdict_is_about_the_gpus_that_it_keeps(kept, given_back, said, read_since, shrink, measure, api, browse):
    cards = shrink(kept, given_back, measured=1)
    if read_since:
        measure(cards)
    use = browse("viewer").get(f"/jobs/{api.job(5)['id']}/").context["use"]
    assert [remark.finding for remark in use["remarks"]] == [said]
    kept_first = [("gpu01", True)] * 2 + [("gpu02", False)] * 2
    assert [(summary.node, current) for summary, current in use["gpus"]] == kept_first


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
    lines = {line.label: line.means for line in page.context["history"]["charts"][0].lines}
    assert (set(lines["gpu01 0"][-4:]) - {None}, set(lines["gpu02 0"][-4:])) == ({90}, {None})
    assert 40 in lines["gpu02 0"]
    assert page.text.count("Given back") == 2
