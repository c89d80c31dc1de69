"""A job whose GPUs change within one node, as when one of its pods ends or is replaced."""

import time

import pytest

from tests.support.fake_slurm import job
from tests.support.readings import card

OWN, OTHERS = 90, 40


@pytest.fixture
def read(add_provider, slurm, poll, measure):
    """Job 5 has held two GPUs of gpu01 for an hour. Labels say which."""
    slurm.jobs = [job(5, submit_time=1_700_000_000, start_time=int(time.time()) - 3600)]
    add_provider(slurm.settings())
    poll()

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
    return {line.label: set(line.means) - {None} for line in page.context["use"]["history"]["charts"][0].lines}


def named_by_the_fault(api, browse):
    [fault] = browse("operator").get(f"/nodes/{api.node('gpu01')['id']}/").context["faults"]
    return [row.item.native_id for row in fault["rows"]]


def test_each_gpu_is_charted_only_while_it_was_the_jobs(read, job_page):
    read(range(30, 24, -1), {0, 1})
    read(range(20, -1, -1), {0, 2})
    page = job_page()
    assert charted(page) == {"GPU 0": {OWN}, "GPU 1": {OWN}, "GPU 2": {OWN}}
    assert page.context["use"]["given_back"] == {"GPU 1 of gpu01"} and page.text.count("Given back") == 1


def test_a_gpu_that_it_got_again_was_not_its_own_in_between(read, job_page, api, browse):
    for minutes in range(30, -1, -1):
        read([minutes], {0, 2} if 8 <= minutes <= 22 else {0, 1}, faulty=1 if minutes <= 15 else None)
    assert charted(job_page()) == {"GPU 0": {OWN}, "GPU 1": {OWN}, "GPU 2": {OWN}}
    assert named_by_the_fault(api, browse) == []


def test_a_gpu_given_back_without_another_in_its_place(read, slurm, poll, job_page):
    read(range(30, 19, -1), {0, 1})
    slurm.jobs[0].update(gres_detail=["gpu:a100:1(IDX:0)"], tres_alloc_str="gres/gpu=1")
    poll("jobs")
    read([10, 9, 0], {0})
    assert charted(job_page()) == {"GPU 0": {OWN}, "GPU 1": {OWN}}


def test_the_verdict_counts_no_gpu_that_was_replaced(read, measure, job_page):
    read(range(30, 19, -1), {0, 1})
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
    for minutes in range(30, -1, -1):
        read([minutes], {0, 1} if minutes >= 20 else {0, 2}, faulty=faulty if minutes <= minutes_ago else None)
    assert named_by_the_fault(api, browse) == named
    assert [its_own for _, _, its_own in job_page().context["use"]["faults"]] == [own]


@pytest.mark.parametrize("ended", [False, True])
def test_a_gpu_that_lost_its_label_is_not_taken_for_given_back(ended, read, slurm, poll, job_page, api, browse):
    read(range(30, 19, -1), {0, 1})
    read(range(19, 10, -1), {0})
    read(range(10, -1, -1), {0}, gone=1)
    if ended:  # and before the last readings, as is often learnt late
        slurm.jobs[0].update(job_state=["FAILED"], end_time=int(time.time()) - 120)
        poll("jobs")
    page = job_page()
    assert "Given back" not in page.text and "This job held that GPU." in page.text
    assert named_by_the_fault(api, browse) == ["5"]


def test_labels_that_turn_up_late_hide_no_earlier_reading(read, measure, job_page):
    for minutes in range(30, 19, -1):
        measure({"gpu01": [card(index, 70) for index in range(4)]}, ago=60 * minutes)
    read(range(10, -1, -1), {2, 3})
    assert charted(job_page()) == {"GPU 2": {70, OWN}, "GPU 3": {70, OWN}}
