"""The runs that left GPUs idle, and the GPU-hours of those that failed. The totals tell neither apart."""

from datetime import date
from typing import NamedTuple

from django.conf import settings
from django.db.models import F, FloatField, Q, QuerySet, Sum, Value
from django.db.models.functions import Greatest, Least

from fleet.projects import Reach
from jobs.models import Attempt
from jobs.permissions import EVERYONE, Visibility, named_in
from jobs.usage.figures import HOUR
from jobs.usage.models import UsageInterval, UsageRun
from jobs.usage.models.ledger import WASTEFUL
from jobs.usage.periods import midnight
from jobs.usage.runs import HELD

LEAST_IDLE = 60_000  # GPU-milliseconds, as in WASTEFUL


class IdleRun(NamedTuple):
    """The hours are those of the whole run, which may reach beyond the period."""

    job_id: int | None  # None once its job is pruned
    provider_id: int
    label: str
    name: str
    owner: str
    live: bool
    idle_gpu_hours: float
    measured_gpu_hours: float


def idlest_runs(
    reach: Reach, first: date, last: date, visibility: Visibility = EVERYONE, most: int = 5
) -> list[IdleRun]:
    """Of the runs in these projects during these days, the worst first."""
    runs = _runs(reach, last, visibility).filter(idle__gte=LEAST_IDLE).exclude(outcome="").order_by("-idle", "pk")
    parts = [runs.filter(WASTEFUL, last_day__gte=first.toordinal()), runs.filter(until=None)]
    worst = sorted((run for part in parts for run in part[:most]), key=lambda run: (-run.idle, run.pk))[:most]
    jobs = dict(Attempt.objects.filter(pk__in=[run.pk for run in worst]).values_list("pk", "job"))
    return [
        IdleRun(
            jobs.get(run.pk),
            run.provider_id,
            run.label,
            run.name,
            run.owner,
            run.until is None,
            run.idle / HOUR,
            run.measured / HOUR,
        )
        for run in worst
    ]


def failed_gpu_hours(reach: Reach, first: date, last: date, visibility: Visibility = EVERYONE) -> float:
    """What runs that then failed held during these days. A run of unknown size adds nothing."""
    start, end = (midnight(day, settings.TIME_ZONE) for day in (first.toordinal(), last.toordinal() + 1))
    failed = _runs(reach, last, visibility).filter(WASTEFUL, outcome="failed", last_day__gte=first.toordinal())
    held = UsageInterval.objects.filter(_visible(reach, visibility), run__in=failed.values("pk"), condition=HELD)
    within = Greatest(Least("until", Value(end)) - Greatest("since", Value(start)), Value(0))
    time: float | None = held.aggregate(time=Sum(within * F("gpus"), output_field=FloatField()))["time"]
    return (time or 0) / HOUR


def _runs(reach: Reach, last: date, visibility: Visibility) -> QuerySet[UsageRun]:
    return UsageRun.objects.filter(_visible(reach, visibility), first_day__lte=last.toordinal())


def _visible(reach: Reach, visibility: Visibility) -> Q:
    within = Q(project__among={name for _, name in reach})
    if visibility.own is None:
        return within
    return within & (named_in("project", visibility.led & reach) | named_in("owner", visibility.own))
