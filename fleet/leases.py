"""Expiring claims on feeds and actions. Every write after a claim checks that the claim still stands."""

import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from django.db import InterfaceError, OperationalError, connection
from django.db.models import Q, QuerySet
from django.utils import timezone

T = TypeVar("T")

PATIENCE_SECONDS = 30


def unleased() -> Q:
    return Q(leased_until=None) | Q(leased_until__lte=timezone.now())


def claim(rows: "QuerySet[Any]", seconds: float) -> str | None:
    lease = uuid.uuid4().hex
    return lease if rows.update(lease=lease, leased_until=timezone.now() + timedelta(seconds=seconds)) else None


def patiently(step: Callable[[], T]) -> T:
    """Repeats a step while the database is away, so that a restart costs neither a result nor a wait for the lease."""
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return step()
        except (OperationalError, InterfaceError):
            if connection.in_atomic_block or time.monotonic() > give_up_at:
                raise
        connection.close()
        time.sleep(1)


def release_connection() -> None:
    """Before a slow call: many waiting threads must not use up the database's connections."""
    if connection.vendor != "sqlite" and not connection.in_atomic_block:
        connection.close()
