"""A process that nvidia-smi sees inside a scheduler's job is that job, and counts once."""

from collections import defaultdict
from collections.abc import Sequence

from django.db.models import Q

from fleet.models import Node
from fleet.providers.reports import JobKind
from fleet.rows import chunks
from jobs.models import Allocation


def inside_other_jobs(attempt_ids: Sequence[int]) -> set[int]:
    """The processes that began on a machine while another provider's job held GPUs there."""
    found = set()
    for ids in chunks(attempt_ids):
        own = Allocation.objects.filter(attempt__in=ids)
        views = Node.objects.filter(machine__in=Node.objects.filter(name__in=own.values("node")).values("machine"))
        machines = {(provider, name): pk for provider, name, pk in views.values_list("provider", "name", "machine")}
        places = list(own.values_list("attempt", "attempt__job__provider", "node", "started_at"))
        if not (machines and places):
            continue
        recent = Q(ended_at=None) | Q(ended_at__gt=min(start for *_, start in places))
        others = Allocation.objects.filter(recent, node__in=views.values("name"))
        others = others.exclude(gpus=0).exclude(attempt__job__kind=JobKind.PROCESS)
        held = defaultdict(set)
        for provider, node, start, end in others.values_list(
            "attempt__job__provider", "node", "started_at", "ended_at"
        ):
            if machine := machines.get((provider, node)):
                held[machine].add((start, end))
        for attempt, provider, node, at in places:
            if any(start <= at and (end is None or at < end) for start, end in held[machines.get((provider, node), 0)]):
                found.add(attempt)
    return found
