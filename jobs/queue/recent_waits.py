"""How long requests of about one size have lately had to wait. It needs far less history than a forecast."""

from collections import defaultdict
from datetime import timedelta
from statistics import median
from typing import NamedTuple

from django.db.models import Case, F, Q, When
from django.utils import timezone

from fleet.cache import shared
from jobs.models import Job
from jobs.queue.snapshot import Pool

RECENT = timedelta(days=14)
MAX_STARTS = 1000
ENOUGH_STARTS = 3


class TypicalWait(NamedTuple):
    seconds: float | None  # the median, unless there are too few starts
    starts: int


@shared()  # a minute's starts hardly move the median of two weeks
def _waits(gpus: int, one_node: bool) -> dict[tuple[int, str, str], list[float]]:
    """Of requests for up to twice as many, by provider id, partitions and model."""
    wanted = Q(started_at__gte=F("queued_at"), gpus__gte=gpus, gpus__lt=2 * gpus)
    if one_node:
        wanted &= Q(nodes__1__isnull=True)
    # As one condition, so that the database reads from the newest job back and stops once it has enough.
    alike = Job.objects.filter(Case(When(wanted, then=True), default=False), submitted_at__gt=timezone.now() - RECENT)
    rows = alike.order_by("-submitted_at").values_list("provider", "partition", "gpu_model", "queued_at", "started_at")
    waits = defaultdict(list)
    for provider_id, partitions, model, queued_at, started_at in rows[:MAX_STARTS]:
        assert started_at and queued_at
        waits[provider_id, partitions, model.lower()].append((started_at - queued_at).total_seconds())
    return waits


def typical_wait(provider_id: int, pool: Pool, gpus: int, one_node: bool) -> TypicalWait:
    seen = [
        wait
        for (its_provider, partitions, model), waits in _waits(gpus, one_node).items()
        if its_provider == provider_id and model in ("", pool.model) and pool.partition in ("", *partitions.split(","))
        for wait in waits
    ]
    return TypicalWait(median(seen) if len(seen) >= ENOUGH_STARTS else None, len(seen))
