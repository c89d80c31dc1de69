"""A Slurm job that shrinks has a record in accounting for each size, and is still one run."""

from types import SimpleNamespace

import pytest
from django.utils import timezone

from tests.jobs.usage.conftest import total
from tests.support import fake_slurm as fake
from tests.support.readings import card, store_readings

pytestmark = pytest.mark.usefixtures("clock", "mail")


@pytest.fixture
def shrunk(slurm, add_provider, wait, clock, monkeypatch):
    """Runs 5 min on two nodes and 40 min on one, with readings, and fails. History has yet to be read."""

    def now():
        return int(clock.now.timestamp())

    def record(state, count, since):
        tres = {"allocated": [{"type": "gres", "name": "gpu", "count": 2 * count}]}
        return fake.past_job(1, state, submitted=since, start=since, end=now(), nodes=f"gpu[01-{count:02}]", tres=tres)

    def measure():
        cards = {name: [card(index, uuid=f"{name}-{index}") for index in range(4)] for name in ("gpu01", "gpu02")}
        store_readings(exporter, cards, timezone.now())

    monkeypatch.setattr("fleet.providers.slurm.history.time", SimpleNamespace(time=now))
    began, feeds = now(), ("jobs", "nodes", "history")
    slurm.jobs = [fake.job(1, submit_time=fake.boxed(began), start_time=fake.boxed(began), **fake.on_nodes(2))]
    add_provider(slurm.settings(same_usernames=True))
    exporter = add_provider({"targets": ["http://127.0.0.1:1/metrics"], "site": "hpc"}, "gpus", "exporter")
    wait(5, measure, feeds)
    resized = now()
    slurm.history = [record("RESIZING", 2, began)]
    slurm.jobs[0].update(fake.on_nodes(1))
    wait(40, measure, feeds)
    slurm.history += [record("FAILED", 1, resized)]
    slurm.jobs[0].update(job_state=["FAILED"], end_time=fake.boxed(now()), gres_detail=[])
    wait(1, feeds=("jobs", "nodes"))
    return feeds


def test_the_failure_of_a_resized_job_is_told_once(shrunk, wait, mail):
    wait(2, feeds=shrunk)
    assert [subject for subject in mail.subjects("alice") if "failed" in subject] == ["Job 1 train-1 failed"]


def test_a_resized_job_keeps_its_measured_use(shrunk, wait):
    def figures():
        line = total()
        return line.gpu_hours, line.measured_gpu_hours, line.used_gpu_hours

    before = figures()
    assert before == pytest.approx((1.67, 1.6, 1.44), abs=0.1)
    wait(2, feeds=shrunk)
    assert figures() == pytest.approx(before, abs=0.1)
