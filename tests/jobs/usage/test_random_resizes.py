"""Slurm jobs that shrink and are requeued, polled at any moments, against the sum of what they held."""

import os
import random
from typing import NamedTuple

import pytest
from django.utils import timezone

from fleet.models import Provider
from jobs.models import Attempt
from tests.jobs.usage.helpers import HOUR, total
from tests.support import fake_slurm as fake

SPAN = 40  # hours


class Part(NamedTuple):
    """Its times are hours from the beginning of the test."""

    restarts: int
    queued: int
    began: int  # its run
    start: int
    end: int
    nodes: int
    state: str


def random_parts(chance):
    parts, now, runs = [], 0, chance.randint(1, 3)
    for restarts in range(runs):
        queued, began = now, (now := now + 1)
        sizes = [3, *chance.choice([(), (1,), (2,), (2, 1)])]
        for nodes in sizes:
            state = "RESIZING" if nodes != sizes[-1] else "REQUEUED" if restarts < runs - 1 else "COMPLETED"
            parts.append(Part(restarts, queued, began, now, now := now + chance.randint(1, 3), nodes, state))
    return parts


def show(slurm, parts, now, zero, with_restarts):
    def record(part):
        tres = {"allocated": [{"type": "gres", "name": "gpu", "count": 2 * part.nodes}]}
        submitted = part.queued if part.start == part.began else part.start
        times = {"submitted": submitted, "start": part.start, "end": part.end}
        more = {"restart_cnt": part.restarts} if with_restarts else {}
        more |= {name: zero + HOUR * at for name, at in times.items()}
        return fake.past_job(1, part.state, nodes=f"gpu[01-{part.nodes:02}]", tres=tres, **more)

    slurm.history = [record(part) for part in parts if part.end <= now]
    part = next((part for part in parts if now < part.end), parts[-1])
    live = {"limit": 9000, "restart_cnt": part.restarts, "submit_time": fake.boxed(zero + HOUR * part.queued)}
    if now < part.began:
        slurm.jobs = [fake.job(1, "PENDING", **live)]
        return
    slurm.jobs = [fake.job(1, **live, start_time=fake.boxed(zero + HOUR * part.began), **fake.on_nodes(part.nodes))]
    if now > part.end + 1:
        slurm.jobs = []
    elif now > part.end:
        slurm.jobs[0].update(job_state=["COMPLETED"], end_time=fake.boxed(zero + HOUR * part.end), gres_detail=[])


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESIZE_SEEDS", 32))))
def test_each_run_is_one_attempt_with_the_hours_that_it_held(slurm, add_provider, hours_ago, look, api, seed):
    chance = random.Random(seed)
    parts, with_restarts, attention = random_parts(chance), chance.random() < 0.5, chance.choice([0.1, 0.4, 0.9])
    hours_ago(SPAN)
    zero = int(timezone.now().timestamp())
    add_provider(slurm.settings(history_days=7))
    for now in (hour + 0.5 for hour in range(parts[-1].end + 2)):
        if chance.random() < attention:
            show(slurm, parts, now, zero, with_restarts)
            look(SPAN - now, "nodes", *chance.sample(["jobs", "history"], chance.choice([1, 2, 2])))
    show(slurm, parts, SPAN, zero, with_restarts)
    runs, held = parts[-1].restarts + 1, sum(2 * part.nodes * (part.end - part.start) for part in parts)
    in_last_run = sum(2 * part.nodes * (part.end - part.start) for part in parts if part.restarts == runs - 1)
    for when in (1, 0):
        look(when, *chance.sample(["jobs", "history"], 2))
        line = total()
        assert (line.gpu_hours, line.outcomes, Attempt.objects.count()) == (held, {"succeeded": 1}, runs), parts
        assert api.job(1)["gpu_hours"] == in_last_run, parts
        Provider.objects.update(facts={})  # so all of history is read again
