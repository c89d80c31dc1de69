"""Which processes are alive. A worker's heartbeat answers a message from beat, so it tests the path of real work."""

import socket
from dataclasses import dataclass
from datetime import timedelta

from celery import shared_task
from django.db.models.functions import Now
from django.utils import timezone

from dashboard.ops.models import Heartbeat
from fleet import broker

EVERY_SECONDS = 10
DEAD_AFTER = timedelta(seconds=30)
BEAT = "beat"
QUEUES = (broker.POLL_QUEUE, broker.ACTION_QUEUE)


def send() -> None:
    """Records beat's own heartbeat, and asks each queue for one."""
    _record(BEAT)
    for number, queue in enumerate(QUEUES):
        if not broker.enqueue("dashboard.ops.heartbeats.answer", queue, number):
            return


@shared_task
def answer(queue_number: int) -> None:
    _record(QUEUES[queue_number])


def _record(process: str) -> None:
    values = {"host": socket.gethostname()[:255], "at": Now(), "own_clock": timezone.now()}
    if not Heartbeat.objects.filter(process=process).update(**values):
        Heartbeat.objects.bulk_create([Heartbeat(process=process, **values)], ignore_conflicts=True)


@dataclass(frozen=True)
class Status:
    process: str
    alive: bool | None  # None for a silent worker while beat is silent too: nothing has asked it
    age: float | None = None  # seconds; None if it never had a heartbeat
    host: str = ""
    clock_ahead: float = 0  # seconds by which its host's clock is ahead of the database's

    @property
    def name(self) -> str:
        return BEAT if self.process == BEAT else f"worker for {self.process}"


def statuses() -> list[Status]:
    """Beat's, and then one for each queue."""
    rows = {row.process: row for row in Heartbeat.objects.annotate(now=Now())}
    found: list[Status] = []
    for process in (BEAT, *QUEUES):
        silent = False if process == BEAT or found[0].alive else None
        if row := rows.get(process):
            age, ahead = row.now - row.at, row.own_clock - row.at
            alive = abs(age) <= DEAD_AFTER or silent  # one from the future, after a clock was set back, proves nothing
            found.append(Status(process, alive, max(0, age.total_seconds()), row.host, ahead.total_seconds()))
        else:
            found.append(Status(process, silent))
    return found
