"""A process that nvidia-smi sees inside a scheduler's job is that job, and counts once."""

from collections import defaultdict
from collections.abc import Sequence

from django.db.models import Q, QuerySet

from fleet.models import Node
from fleet.providers.reports import JobKind
from fleet.rows import chunks
from jobs.models import Allocation
from jobs.usage.models import Entry


def inside_other_jobs(attempt_ids: Sequence[int]) -> set[int]:
    """The processes that began on a machine while another provider's job held GPUs there."""
    found = set()
    for ids in chunks(attempt_ids):
        own = Allocation.objects.filter(attempt__in=ids)
        views = _views(own)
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


def miscounted_processes(job_ids: Sequence[int]) -> list[int]:
    """The ended processes that were judged before we heard of these jobs, or of their ends, and judged wrongly."""
    held = Allocation.objects.filter(attempt__job__in=job_ids).exclude(attempt__job__kind=JobKind.PROCESS)
    since = held.order_by("started_at").values_list("started_at", flat=True).first()
    if since is None:
        return []
    there = Allocation.objects.filter(node__in=_views(held).values("name"), ended_at__gte=since)
    processes = there.filter(attempt__job__kind=JobKind.PROCESS, attempt__ended_at__isnull=False)
    jobs = dict(processes.values_list("attempt", "attempt__job"))
    inside = inside_other_jobs(list(jobs))
    counted = {pk for ids in chunks(list(jobs)) for pk in Entry.objects.filter(pk__in=ids).values_list("pk", flat=True)}
    return sorted({job for attempt, job in jobs.items() if (attempt in inside) == (attempt in counted)})


def _views(allocations: QuerySet[Allocation]) -> QuerySet[Node]:
    """Every provider's node for the machines that these are on."""
    machines = Node.objects.filter(name__in=allocations.values("node")).values("machine")
    return Node.objects.filter(machine__in=machines)
