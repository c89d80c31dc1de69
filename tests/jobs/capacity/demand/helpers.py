from collections import Counter
from datetime import date

from fleet.providers.reports import WaitCause, Waiting
from jobs.capacity.demand.queued import queued_by_day
from jobs.capacity.scope import Scope
from jobs.models import Attempt, GpuUse
from jobs.usage.figures import HOUR
from tests.jobs.usage.helpers import past


def march(first=1, last=31, **names):
    return Scope(date(2024, 3, first), date(2024, 3, last), **names)


def queued(name="1", cause="resources", since="2024-03-10 09:00", wait=None, **fields):
    waiting = Waiting(cause=WaitCause(cause), **wait or {})
    return past(name, None, None, "queued", since, **{"listed": True, "waiting": waiting} | fields)


def queued_hours(by="day", scope=None):
    found = Counter()
    for row in queued_by_day(scope or march()):
        found[date.fromordinal(row.day).day if by == "day" else getattr(row, by)] += row.time / HOUR
    return {key: round(hours, 6) for key, hours in found.items() if hours}


def measure(name, *peaks, **fields):
    """Gives a stored job a GPU with each peak, in MiB, read for two hours."""
    usual = {"node": "n", "machine": 1, "seconds": 7200, "mem_total_mib": 81_559}
    gpus = [usual | {"index": index, "peak_mem_mib": peak} | fields for index, peak in enumerate(peaks)]
    GpuUse.objects.create(attempt=Attempt.objects.get(job__native_id=name), gpus=gpus)
