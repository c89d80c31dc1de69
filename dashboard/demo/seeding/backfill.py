"""Giving the running demo a past, newest first. Doing it twice changes nothing."""

import math
import time

from django.db import transaction

from dashboard.demo.seeding.jobs import moment, store_ended, summarise_running
from dashboard.demo.seeding.metrics import store_readings
from dashboard.demo.simulation.scenario import DAY, HISTORY_DAYS, HOUR, Scenario
from dashboard.demo.simulation.world import World
from fleet.metrics.history import FIVE_MINUTES, HOURLY, RAW
from fleet.models import Fault, Feed

FULL_HISTORY_UP_TO = 1000  # GPUs


def history_days(gpus: int) -> int:
    """Fewer for a large fleet, whose month would take gigabytes."""
    return min(HISTORY_DAYS, math.ceil(HISTORY_DAYS * FULL_HISTORY_UP_TO / gpus))


def wait_for_first_polls() -> None:
    while Feed.objects.filter(essential=True, succeeded_at=None, due_at__isnull=False).exists():
        time.sleep(0.2)


class Backfill:
    def __init__(self, scenario: Scenario) -> None:
        self.world, self.now = World(scenario), scenario.epoch
        self.past, self.days = self.world.past, history_days(scenario.gpus)
        self.hour = self.now - self.now % HOUR
        self.raw_from = self.hour - RAW.kept

    def last_day(self) -> None:
        """What the first pages show."""
        summarise_running(self.world.running.values())
        self._date_faults()
        store_readings(self.past, self.hour - DAY, self.raw_from, FIVE_MINUTES)
        store_readings(self.past, self.raw_from, self.now, RAW)
        store_ended(self.past.ended(self.now - DAY, self.now))

    def earlier_days(self) -> None:
        for day in range(1, self.days):
            end = self.hour - day * DAY
            store_readings(self.past, end - DAY, end, FIVE_MINUTES if day * DAY <= FIVE_MINUTES.kept else HOURLY)
            store_ended(self.past.ended(self.now - (day + 1) * DAY, self.now - day * DAY))

    @transaction.atomic
    def _date_faults(self) -> None:
        for node in self.world.nodes.values():
            if node.xids and node.drained_at:
                Fault.objects.filter(machine__name=node.name).update(seen_at=moment(node.drained_at - 20))
