"""Tells sums of past days that the history of nodes has changed under them."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

from django.utils import timezone

from jobs.capacity.models import Correction


def note(provider_id: int, since: datetime, **signal: Any) -> None:
    """The provider's site is locked, so its corrections get their ids in order. A later one stands for those after."""
    if (day := timezone.localdate(since)) < timezone.localdate():
        Correction.objects.filter(provider=provider_id, day__gte=day.toordinal()).delete()
        Correction.objects.create(provider_id=provider_id, day=day.toordinal())


def latest(provider_ids: Collection[int]) -> Callable[[int], int]:
    """Gives a function of a day. Its value changes whenever that day is corrected."""
    rows = list(Correction.objects.filter(provider__in=provider_ids).values_list("pk", "day"))
    return lambda day: max((pk for pk, since in rows if since <= day), default=0)
