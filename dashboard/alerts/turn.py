"""One worker evaluates at a time, and writes only while its lease stands."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from dashboard.alerts.models import TOPIC, Evaluator
from fleet import leases
from fleet.models import ChangeCounter

LEASE_SECONDS = 90


class TurnLost(Exception):
    """Another worker has taken over, so what this one found may be out of date."""


class Turn:
    def __init__(self, lease: str) -> None:
        self.ours = Evaluator.objects.filter(lease=lease)

    @classmethod
    def take(cls) -> "Turn | None":
        lease = leases.claim(Evaluator.objects.filter(leases.unleased()), LEASE_SECONDS)
        return cls(lease) if lease else None

    @contextmanager
    def writing(self) -> Iterator[None]:
        with transaction.atomic():
            if not self.ours.update(leased_until=timezone.now() + timedelta(seconds=LEASE_SECONDS)):
                raise TurnLost
            yield
            ChangeCounter.bump(TOPIC)

    def end(self, **values: Any) -> None:
        self.ours.update(lease="", leased_until=None, **values)
