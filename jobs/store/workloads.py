"""Within a site a workload counts once: a hub's server and the pod or batch job that it runs as."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from django.db.models import Q

from fleet.models import Provider
from fleet.providers.reports import LIVE_STATES, JobKind
from fleet.rows import chunks
from jobs.models import Attempt, Job
from jobs.usage import ledger

CLOCK_SLACK = timedelta(seconds=30)


def join_workloads(site: str) -> None:
    live = Job.objects.filter(provider__site=site, state__in=LIVE_STATES)
    servers = live.filter(kind=JobKind.SERVER).values_list("pk", "provider_id", "queued_at", "runs_as")
    fronts = {name: (pk, provider_id, asked_at) for pk, provider_id, asked_at, names in servers for name in names}
    if not fronts:
        return
    # A new server's pod that was seen before the hub's news of it has joined the server before it.
    loose = live.filter(~Q(front__state__in=LIVE_STATES), runs_as=[])
    groups = [loose.filter(~Q(aliases=[])), *(loose.filter(native_id__in=names) for names in chunks(list(fronts)))]
    for group in groups:
        for job in group.values_list("pk", "provider_id", "native_id", "aliases", "front_id", "queued_at", named=True):
            names = (name for name in (job.native_id, *job.aliases) if name in fronts)
            front, its_provider, asked_at = fronts.get(next(names, ""), (0, 0, None))
            left_over = job.front_id and asked_at and job.queued_at and job.queued_at < asked_at - CLOCK_SLACK
            if front and its_provider != job.provider_id and not left_over:
                Job.objects.filter(pk=job.pk).update(front=front)
    backed = live.filter(front__isnull=False).values("front")
    Attempt.objects.filter(job__in=backed, ended_at=None, covered=False).update(covered=True)


def join_ended(provider: Provider, jobs: Sequence[Job]) -> None:
    """A provider that was away for all of a server's life tells of its job only afterwards."""
    loose = [(job, job.queued_at) for job in jobs if job.ended and job.queued_at and not (job.front_id or job.runs_as)]
    if not loose:
        return
    others = Provider.objects.filter(site=provider.site).exclude(pk=provider.pk)
    moments = [queued_at for _, queued_at in loose]
    then = Q(ended_at=None) | Q(ended_at__gte=min(moments), queued_at__lte=max(moments) + CLOCK_SLACK)
    servers = Job.objects.filter(then, kind=JobKind.SERVER, provider__in=others)
    fronts = defaultdict(list)
    for front, asked_at, ended_at, names in servers.values_list("pk", "queued_at", "ended_at", "runs_as"):
        for name in names:
            fronts[name].append((front, asked_at, ended_at))
    for job, queued_at in loose:
        for front, asked_at, ended_at in (found for name in (job.native_id, *job.aliases) for found in fronts[name]):
            if asked_at and asked_at - CLOCK_SLACK <= queued_at <= (ended_at or queued_at):
                Job.objects.filter(pk=job.pk).update(front=front)
                Attempt.objects.filter(job=front, queued_at=asked_at).update(covered=True)
                ledger.record([front])
                break


def backing_jobs(jobs: Sequence[Job]) -> dict[int, Job]:
    """By id: the job that holds the GPUs of each one's latest attempt. That is itself, unless it is a front."""
    found = {job.pk: job for job in jobs}
    servers = {job.pk: job for job in jobs if job.kind == JobKind.SERVER}
    for job in Job.objects.filter(front__in=list(servers)).select_related("provider").order_by("pk"):
        server = servers[job.front_id or 0]
        if not (job.ended_at and server.queued_at and job.ended_at <= server.queued_at):
            found[server.pk] = job
    return found
