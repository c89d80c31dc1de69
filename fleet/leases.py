"""Expiring claims on feeds and actions. Every write after a claim checks that the claim is still held."""

import uuid
from datetime import timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone


def unleased() -> Q:
    return Q(leased_until=None) | Q(leased_until__lte=timezone.now())


def claim(rows: "QuerySet[Any]", seconds: float) -> str | None:
    lease = uuid.uuid4().hex
    return lease if rows.update(lease=lease, leased_until=timezone.now() + timedelta(seconds=seconds)) else None


def renew(leased: "QuerySet[Any]", seconds: float, **values: Any) -> bool:
    """False if the claim is lost. Inside a transaction, nobody can then take it before the commit."""
    return bool(leased.update(leased_until=timezone.now() + timedelta(seconds=seconds), **values))
