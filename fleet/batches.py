"""Long work as many short transactions, each of which lets actions and other writers go first."""

import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from django.db import connection, transaction
from django.db.models import QuerySet
from django.utils import timezone

from fleet.db import CHUNK, dialect
from fleet.models import Action, ActionState

T = TypeVar("T")

SECONDS = 0.2  # that one transaction should take
FIRST, SMALLEST, LARGEST = 250, 100, CHUNK  # items in one. With fewer, its fixed costs would be most of the work
LIGHT_CHUNKS = 5
IDS_AT_ONCE = 50_000
GIVE_WAY = timedelta(seconds=1)  # at most, before each batch, so that the work ends however busy the others are
LOOK_EVERY = 0.01  # seconds


def in_batches(
    items: Sequence[T],
    store: Callable[[Sequence[T]], object],
    lock: Callable[[], object] = lambda: None,
    stop_at: float = math.inf,
    first: int = FIRST,
    light: bool = False,
) -> bool:
    """Calls `lock` and then `store` in each transaction. False if `time.monotonic` passed `stop_at` before the end.

    `light`: an item takes so little time that several chunks of them may share a transaction.
    """
    largest = LARGEST * (LIGHT_CHUNKS if light else 1)
    done, size = 0, min(first, largest)
    while done < len(items):
        if time.monotonic() > stop_at:
            return False
        give_way(to_actions=done > 0)
        with transaction.atomic():
            lock()
            began = time.monotonic()
            store(items[done : done + size])
        done += size
        fitting = int(size * SECONDS / max(time.monotonic() - began, 1e-3))
        size = min(largest, 2 * size, max(min(first, SMALLEST), fitting))
    return True


def work_off(
    rows: "QuerySet[Any]",
    store: Callable[[Sequence[Any]], object],
    lock: Callable[[], object] = lambda: None,
    stop_at: float = math.inf,
) -> bool:
    """As `in_batches`, with the keys of the rows, until the query finds none. `store` must take them out of it."""
    while ids := list(rows.values_list("pk", flat=True)[:IDS_AT_ONCE]):
        if not in_batches(ids, store, lock, stop_at):
            return False
    return True


def delete_in_steps(rows: "QuerySet[Any]") -> None:
    """Each batch asks the query again: its keys can be minutes old, and a poll may have brought a row back into use."""
    work_off(rows, lambda ids: rows.filter(pk__in=ids).delete())


def give_way(*, to_actions: bool = True) -> None:
    """An action writes several times before it is sent, and would otherwise wait for a batch each time."""
    if connection.in_atomic_block:
        return
    unsent = Action.objects.filter(state=ActionState.REQUESTED, due_at__isnull=False)
    new = unsent.filter(requested_at__gt=timezone.now() - GIVE_WAY)
    until = time.monotonic() + GIVE_WAY.total_seconds()
    while (dialect().writer_waits() or (to_actions and new.exists())) and time.monotonic() < until:
        time.sleep(LOOK_EVERY)
