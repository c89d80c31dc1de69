"""Giving the running demo a past, newest first. Doing it twice changes nothing."""

import math
import time

from django.db import transaction

from dashboard.alerts.evaluation import evaluate
from dashboard.demo.seeding.jobs import moment, store_ended, summarise_running
from dashboard.demo.seeding.metrics import store_readings
from dashboard.demo.simulation.scenario import DAY, HISTORY_DAYS, HOUR, Scenario
from dashboard.demo.simulation.world import World
from fleet.metrics.history import FIVE_MINUTES, HOURLY, RAW, Tier
from fleet.models import Fault, Feed

FULL_HISTORY_UP_TO = 1000  # GPUs


def history_days(gpus: int) -> int:
    """Fewer for a large fleet, whose month would take gigabytes."""
    return min(HISTORY_DAYS, math.ceil(HISTORY_DAYS * FULL_HISTORY_UP_TO / gpus))


def wait_for_first_polls() -> None:
    while Feed.objects.filter(essential=True, succeeded_at=None, due_at__isnull=False).exists():
        time.sleep(0.1)


class Backfill:
    def __init__(self, scenario: Scenario) -> None:
        self.world, self.now = World(scenario), scenario.epoch
        self.past, self.days = self.world.past, history_days(scenario.gpus)
        hour = self.now - self.now % HOUR
        self.start = hour - self.days * DAY
        self.five_minutes_from, self.raw_from = max(self.start, hour - FIVE_MINUTES.kept), hour - RAW.kept
        self.jobs = [job for lane in self.past.lanes for job in self.past.on(lane, self.start, self.now)]

    def last_day(self) -> None:
        """What the first pages show."""
        summarise_running(self.world.running.values())
        self._date_faults()
        self._readings(self.five_minutes_from, self.raw_from, FIVE_MINUTES)
        self._readings(self.raw_from, self.now, RAW)
        self._ended(self.now - DAY, self.now)
        evaluate(everything=True)  # or the idle holder's alert would wait up to half a minute for its turn

    def earlier_days(self) -> None:
        self._readings(self.start, self.five_minutes_from, HOURLY)
        self._ended(self.now - self.days * DAY, self.now - DAY)

    def _readings(self, start: int, end: int, finest: Tier) -> None:
        if start < end:
            store_readings(list(self.world.nodes.values()), self.jobs, start, end, finest)

    def _ended(self, start: int, end: int) -> None:
        store_ended(job for job in self.jobs if start <= job.ended < end)

    @transaction.atomic
    def _date_faults(self) -> None:
        for node in self.world.nodes.values():
            if node.xids and node.drained_at:
                Fault.objects.filter(machine__name=node.name).update(seen_at=moment(node.drained_at - 20))
