from celery import shared_task

from fleet.broker import POLL_QUEUE, enqueue
from jobs.capacity import days, metering

RUN_SECONDS = 10  # after which a task gives its thread back, and asks to be run again


@shared_task
def add_up_days() -> None:
    if not days.add_up_past(RUN_SECONDS):
        enqueue(add_up_days.name, POLL_QUEUE)


@shared_task
def add_up_energy() -> None:
    if not metering.catch_up(RUN_SECONDS):
        enqueue(add_up_energy.name, POLL_QUEUE)
