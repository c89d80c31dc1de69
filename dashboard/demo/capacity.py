"""Readies the demo's capacity report, once its past is in."""

from contextlib import suppress

from dashboard.accounts.models import User
from dashboard.demo.simulation.workloads import ADMIN
from fleet.actions.targets import Refusal
from jobs.capacity import days, metering
from jobs.capacity.replay.questions import ask


def ready_capacity() -> None:
    metering.rewind(0)  # its readings went straight into their chunks
    metering.catch_up()
    days.add_up_past()
    with suppress(Refusal):  # a small fleet may have no H100
        ask(User.objects.get(username=ADMIN).as_actor(), None, None, add_gpus=16, model="h100")
