"""A whole day of a real Slurm, against what sreport says of it."""

import pytest
from pytest import approx

from fleet.models import Feed, Node
from tests.support.past_lab import past_lab
from tests.support.tools import wait_for

LONG = "#!/bin/sh\nsleep 9000\n"


@pytest.fixture
def lab():
    with past_lab() as own:
        yield own


def test_a_day_agrees_with_sreport(lab, add_provider, poll, api):
    add_provider(lab.both)
    Feed.objects.update(interval=86_400)  # so that a jump of the clock is no gap
    took = []

    def at(hour, change, gpu02=None):
        """Slurm dates a change when it is made, and gpudeck when it sees it."""
        lab.jump_to(hour)
        began, result = lab.now(), change()
        wait_for(lambda: poll("nodes") or gpu02 in (None, Node.objects.get(name="gpu02").state), f"gpu02 {gpu02}")
        poll("jobs")
        took.append((lab.now() - began).total_seconds() + 1)
        return result

    def submit(*options):
        return lambda: lab.submit("-t", "1200", *options, script=LONG)

    def cancel(job):
        return lambda: (lab.run("scancel", job), wait_for(lambda: not lab.run("squeue", "-h", "-j", job), "its end"))

    def update(*fields):
        return lambda: lab.run("scontrol", "update", "nodename=gpu02", *fields)

    poll("nodes", "jobs")
    h100 = at(2, submit("--gres=gpu:h100:2"), "drained")
    at(4, update("state=resume"), "idle")
    a100 = at(6, submit("-wgpu02", "--gres=gpu:a100:3"), "mixed")
    at(9, update("state=drain", "reason=fan"), "draining")
    at(11, cancel(a100), "drained")
    at(12, cancel(h100))
    at(14, update("state=resume"), "idle")
    at(25, lab.settle)
    assert not Feed.objects.filter(failures__gt=0).exists()

    rows = lab.sreport("-T", "gres/gpu,gres/gpu:a100,gres/gpu:h100,gres/gpu:t4", "cluster", "Utilization")
    reply = api.get(f"capacity?from={lab.day.date()}&to={lab.day.date()}&by=model")
    ours = {f"gres/gpu:{item['key'].lower()}": item for item in reply["items"]} | {"gres/gpu": reply["total"]}
    assert sorted(row[1] for row in rows) == sorted(ours)
    slack = 4 * sum(took)  # GPU-seconds
    for _, name, allocated, down, _, _, _, reported in rows:
        own = {figure: 3600 * hours for figure, hours in ours[name].items() if figure.endswith("_hours") and hours}
        assert own["installed_gpu_hours"] == approx(int(reported))
        assert own.get("gpu_hours", 0) == approx(int(allocated), abs=10)  # a second at each end of a job
        # To Slurm a node is down only once it is drained. To gpudeck it is from when it takes no more jobs.
        draining = 4 * 2 * 3600 if name in ("gres/gpu", "gres/gpu:a100") else 0
        assert own.get("down_gpu_hours", 0) == approx(int(down) + draining, abs=slack)
    total = reply["total"]
    assert (total["gpu_hours"], total["draining_gpu_hours"]) == approx((35, 6), abs=slack / 3600)
    assert total["allocated_pct"] == approx(100 * total["gpu_hours"] / 288)
