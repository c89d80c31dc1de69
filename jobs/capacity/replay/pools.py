"""The pools that GPUs can be added to. They are the forecast's: one model in partitions that share nodes."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from django.db.models import Sum
from django.utils import timezone

from fleet import catalog
from fleet.models import Feed, NodeInterval, Provider
from fleet.providers.reports import JobKind
from jobs.queue.shared_pools import SharedPool, SharedPools
from jobs.queue.snapshot import Host, Snapshot


class Equipment(NamedTuple):
    """What makes the GPUs of different nodes alike to a job."""

    partitions: tuple[str, ...]
    model: str  # in lower case


class Place(NamedTuple):
    """One of today's pools."""

    provider: Provider
    model: str  # in lower case
    partitions: tuple[str, ...]
    label: str
    gpus: int


def shared_pools(provider: Provider, gpus: Mapping[Equipment, int]) -> SharedPools:
    hosts = [Host(repr(it), it.partitions, {it.model: count}, {}, {}, True) for it, count in gpus.items()]
    return SharedPools(Snapshot(provider, timezone.now(), {host.name: host for host in hosts}, [], [], []))


def partitions_of(pool: SharedPool) -> tuple[str, ...]:
    return tuple(it.partition for it in pool.pools if it.partition)


def label_of(pool: SharedPool, spelling: str, models: catalog.Catalog) -> str:
    name, partitions = models.label(spelling) or "GPUs of no known model", partitions_of(pool)
    more = f" and {len(partitions) - 3} more" if len(partitions) > 3 else ""
    return f"{name} in {', '.join(partitions[:3])}{more}" if partitions else name


def places() -> list[Place]:
    """Of the providers that have a queue: a process on a workstation waits for nothing."""
    queues = {pk for pk, kinds in Feed.objects.values_list("provider", "job_kinds") if {*kinds} - {JobKind.PROCESS}}
    rows = NodeInterval.objects.filter(provider__in=queues, ended_at=None, duplicate=False, slots__gt=0)
    gpus: dict[int, dict[Equipment, int]] = defaultdict(lambda: defaultdict(int))
    spellings, models = {}, catalog.current()
    for pk, partitions, model, count in rows.values_list("provider", "partitions", "model").annotate(Sum("slots")):
        gpus[pk][Equipment(tuple(partitions), model.lower())] += count
        spellings[model.lower()] = model
    return [
        Place(provider, model, partitions_of(pool), label_of(pool, spellings[model], models), pool.installed)
        for provider in Provider.objects.filter(pk__in=gpus).defer("facts").order_by("name")
        for pool in sorted(shared_pools(provider, gpus[provider.pk]).all, key=lambda it: (it.key.model, it.key))
        for model in [pool.key.model]
    ]
