"""A provider's past waits, by pool."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet, Value
from django.db.models.fields.json import KT

from fleet.db import SecondsBetween
from fleet.providers.reports import JobKind
from jobs.models import Job
from jobs.queue.shared_pools import SharedPool, SharedPools

LEARNED_FROM = timedelta(days=365)
MAX_ATTEMPTS = 60_000  # of all the provider's pools together
_EPOCH = datetime.fromtimestamp(0, UTC)


class Past(NamedTuple):
    """One attempt. Times are in Unix seconds."""

    gpus: int
    time_limit: int | None  # minutes
    eligible: float | None
    start: float | None
    end: float | None
    owner: str
    partition: str


def latest_attempts(pools: SharedPools, only: SharedPool) -> list[Past]:
    """The newest first, with those that still wait or run."""
    recent = _jobs(pools).filter(submitted_at__gt=pools.snapshot.now - LEARNED_FROM)
    return _by_pool(pools, recent.order_by("-submitted_at"), MAX_ATTEMPTS, only)[only]


def latest_starts(pools: SharedPools, most: int) -> dict[SharedPool, list[Past]]:
    recent = _jobs(pools).filter(started_at__gt=pools.snapshot.now - LEARNED_FROM)
    return _by_pool(pools, recent.order_by("-started_at"), most)


def has_history(pools: SharedPools) -> bool:
    return _jobs(pools).exists()


def _jobs(pools: SharedPools) -> QuerySet[Job]:
    """A process is simply started, and so says nothing about waits."""
    return Job.objects.filter(provider=pools.snapshot.provider).exclude(kind=JobKind.PROCESS)


def _by_pool(
    pools: SharedPools, jobs: QuerySet[Job], most: int, only: SharedPool | None = None
) -> dict[SharedPool, list[Past]]:
    # As numbers: making a datetime of each would take longer than all the rest.
    times = [SecondsBetween(Value(_EPOCH), f"attempts__{name}_at") for name in ("eligible", "started", "ended")]
    columns: tuple[Any, ...] = (
        "attempts__gpus",
        "time_limit",
        *times,
        "owner",
        "partition",
        "pk",
        "gpu_model",
        KT("nodes__0"),
    )
    found = defaultdict(list)
    for *row, pk, model, node in jobs.values_list(*columns)[:most].iterator():
        shared = pools.home_of(pk, row[-1], model.lower(), node and str(node)) if row[0] else None
        if shared and only in (None, shared):
            found[shared].append(Past(*row))
    return found
