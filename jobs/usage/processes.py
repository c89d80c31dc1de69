"""A process that nvidia-smi sees inside a scheduler's job is that job, and counts once."""

from collections import defaultdict
from collections.abc import Sequence

from django.db.models import Q, QuerySet

from fleet.models import Node
from fleet.providers.reports import JobKind
from fleet.rows import chunks
from jobs.models import Allocation
from jobs.usage.models import Entry

Views = dict[tuple[int, str], int]  # the machine, by provider and node name


def inside_other_jobs(attempt_ids: Sequence[int]) -> set[int]:
    """The processes that began on a machine while another provider's job held GPUs there."""
    found = set()
    for ids in chunks(attempt_ids):
        own = Allocation.objects.filter(attempt__in=ids)
        places = list(own.values_list("attempt", "attempt__job__provider", "node", "started_at"))
        machines = _views({node for _, _, node, _ in places})
        if not machines:
            continue
        recent = Q(ended_at=None) | Q(ended_at__gt=min(start for *_, start in places))
        others = Allocation.objects.filter(recent).exclude(gpus=0).exclude(attempt__job__kind=JobKind.PROCESS)
        held = defaultdict(set)
        for there in _on(machines, others):
            for provider, node, start, end in there.values_list(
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
    places = list(held.values_list("node", "started_at"))
    if not places:
        return []
    processes = Allocation.objects.filter(
        attempt__job__kind=JobKind.PROCESS,
        attempt__ended_at__isnull=False,
        ended_at__gte=min(start for _, start in places),
    )
    jobs: dict[int, int] = {}
    for there in _on(_views({node for node, _ in places}), processes):
        jobs.update(there.values_list("attempt", "attempt__job"))
    inside = inside_other_jobs(list(jobs))
    counted = {pk for ids in chunks(list(jobs)) for pk in Entry.objects.filter(pk__in=ids).values_list("pk", flat=True)}
    return sorted({job for attempt, job in jobs.items() if (attempt in inside) == (attempt in counted)})


def _views(names: set[str]) -> Views:
    """Every provider's node for the machines of these nodes.

    Read step by step: as subqueries, PostgreSQL repeats them for each row while its statistics are out of date.
    """
    views = {}
    for some in chunks(sorted(names)):
        machines = set(Node.objects.filter(name__in=some).values_list("machine", flat=True))
        for provider, name, pk in Node.objects.filter(machine__in=machines).values_list("provider", "name", "machine"):
            views[provider, name] = pk
    return views


def _on(views: Views, allocations: QuerySet[Allocation]) -> list[QuerySet[Allocation]]:
    return [allocations.filter(node__in=names) for names in chunks(sorted({name for _, name in views}))]
