from typing import Any

from django.db.models import Q, QuerySet

from fleet.models import Provider
from jobs.capacity.models import ClusterDay, EnergyDay
from jobs.usage.ledger import first_kept_day
from jobs.usage.periods import midnight


def expired_rows() -> list[QuerySet[Any]]:
    """The sums last as long as the ledger. A provider has at most one correction for each of its days."""
    day, gone = first_kept_day(), ~Q(cluster__in=Provider.objects.values("cluster"))
    return [
        ClusterDay.objects.filter(Q(day__lt=day) | gone),
        EnergyDay.objects.filter(start__lt=midnight(day - 1, "UTC") // 1000),
    ]
