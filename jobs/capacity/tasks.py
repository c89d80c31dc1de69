from celery import shared_task
from django.db.models import Min
from django.utils import timezone

from fleet.broker import POLL_QUEUE, enqueue
from fleet.models import NodeInterval, Provider
from jobs.capacity import days, metering
from jobs.usage.reports import NotReady

RUN_SECONDS = 10  # after which a task gives its thread back, and asks to be run again


@shared_task
def add_up_days() -> None:
    """So that a report finds the past days ready."""
    if first := NodeInterval.objects.aggregate(at=Min("started_at"))["at"]:
        past = range(timezone.localdate(first).toordinal(), timezone.localdate().toordinal())
        try:
            days.read(past, Provider.objects.defer("facts"), RUN_SECONDS)
        except NotReady:
            enqueue(add_up_days.name, POLL_QUEUE)


@shared_task
def add_up_energy() -> None:
    if not metering.catch_up(RUN_SECONDS):
        enqueue(add_up_energy.name, POLL_QUEUE)
