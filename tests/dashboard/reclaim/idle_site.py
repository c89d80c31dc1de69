"""A Slurm site whose one job is idle."""

import pytest
from django.utils import timezone

from fleet.models import Action, Provider
from tests.support.fake_slurm import boxed, job
from tests.support.readings import card, store_readings

WINDOWS = {"warn_after": 120, "warn_again_after": 240, "stop_after": 360}
LATER = {"later_warn_after": 720, "later_warn_again_after": 840, "later_stop_after": 960}


class Site:
    def __init__(self, slurm, wait, clock):
        self.slurm, self._wait, self.clock = slurm, wait, clock
        self.cards = {"gpu01": self.idle()}
        self.run(1)

    def idle(self, **fields):
        return [card(index, 0.0, **fields) for index in range(4)]

    def run(self, job_id, **fields):
        began = int(self.clock.now.timestamp())
        times = {"start_time": boxed(began), "end_time": boxed(began + 7200)}
        others = [item for item in self.slurm.jobs if item["job_id"] != job_id]
        self.slurm.jobs = [*others, job(job_id, **{"gpus": 4} | times | fields)]

    def measure(self):
        if self.cards is not None:
            store_readings(Provider.objects.get(name="gpus"), self.cards, timezone.now())

    def wait(self, minutes=1):
        self._wait(minutes, self.measure, ("jobs", "nodes"))

    def until_stop_is_requested(self):
        for minute in range(1, 30):
            self.wait()
            if stop := Action.objects.filter(state="requested").first():
                return stop, minute
        pytest.fail("no stop was requested")


def change(site, **values):
    vars(site.policy).update(values)
    site.policy.save()


def go_back_to_work(site):
    site.cards["gpu01"][3] = card(3)
    site.clock.advance(seconds=30)
    site.measure()
