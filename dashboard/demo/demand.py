"""Gives the demo's past what polls would have seen of its queues: why jobs waited, and the GPUs that stood free."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from django.db import transaction

from dashboard.demo.simulation.hardware import HOUR, Node, Outage, Platform, Pool
from dashboard.demo.simulation.workloads import Job
from fleet.models import Provider
from fleet.providers.reports import WaitCause
from jobs.capacity.demand.free_gpus import Finding, Why
from jobs.capacity.demand.models import DAY, FreeDay
from jobs.capacity.demand.recording import add_findings

STEP = HOUR // 4
QUOTA_ONE_IN, RESERVED_ONE_IN, SHORT_OF_MEMORY_ONE_IN = 5, 37, 4


def cause_of(job: Job) -> WaitCause:
    if job.submitted % QUOTA_ONE_IN == 0:
        return WaitCause.QUOTA
    reserved = job.platform is Platform.SLURM and job.submitted % RESERVED_ONE_IN == 0
    return WaitCause.NODES if reserved else WaitCause.RESOURCES


def _why_free(job: Job) -> Why:
    if (cause := cause_of(job)) is not WaitCause.RESOURCES:
        return Why.QUOTA if cause is WaitCause.QUOTA else Why.RESERVED
    return Why.CPUS_OR_MEMORY if job.gpus == 1 or job.submitted % SHORT_OF_MEMORY_ONE_IN == 0 else Why.SCATTERED


@transaction.atomic
def store_free_gpus(
    nodes: Iterable[Node], jobs: Sequence[Job], outages: Mapping[Node, Sequence[Outage]], start: int, end: int
) -> None:
    if FreeDay.objects.filter(day=1000 * start // DAY).exists():
        return
    times = range(start, end - STEP + 1, STEP)

    def during(since: int, until: int) -> range:
        return times[max(0, -((start - since) // STEP)) : max(0, -((start - until) // STEP))]

    installed, taken = Counter[Pool](), Counter[tuple[int, Pool]]()
    waiting: dict[tuple[int, Pool], Counter[Why]] = defaultdict(Counter)
    for node in nodes:
        installed[node.pool] += node.size
        out = [during(it.start, it.end) for it in outages.get(node, ())]
        for at in {at for some in (*out, during(node.drained_at or end, end)) for at in some}:
            taken[at, node.pool] += node.size
    for job in jobs:
        for at in during(job.started, job.ended or end):
            taken[at, job.pool] += job.gpus
        for at in during(job.submitted, job.started):
            waiting[at, job.pool][_why_free(job)] += job.gpus

    def findings(at: int, site: str) -> Iterator[Finding]:
        for pool in (pool for pool in installed if pool.platform == site):
            free = installed[pool] - taken[at, pool]
            for why, asked in waiting.get((at, pool), {}).items():
                if free > 0:
                    yield Finding(pool.listed_as, pool.partition, why, min(free, asked))
                free -= asked

    for provider in Provider.objects.filter(name__in=(Platform.SLURM, Platform.KUBERNETES)):
        provider.lock()
        add_findings(provider.pk, [(1000 * at, 1000 * (at + STEP), list(findings(at, provider.name))) for at in times])
