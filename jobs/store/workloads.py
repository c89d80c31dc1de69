"""Within a site a workload counts once: a hub's server and the pod or batch job that it runs as."""

from collections.abc import Sequence

from django.db.models import Q

from fleet.providers.reports import LIVE_STATES, JobKind
from fleet.rows import chunks
from jobs.models import Attempt, Job


def join_workloads(site: str) -> None:
    live = Job.objects.filter(provider__site=site, state__in=LIVE_STATES)
    servers = live.filter(kind=JobKind.SERVER).values_list("pk", "provider_id", "runs_as")
    fronts = {name: (pk, provider_id) for pk, provider_id, names in servers for name in names}
    if not fronts:
        return
    loose = live.filter(front=None, runs_as=[])
    groups = [loose.filter(~Q(aliases=[])), *(loose.filter(native_id__in=names) for names in chunks(list(fronts)))]
    for group in groups:
        for pk, provider_id, native_id, aliases in group.values_list("pk", "provider_id", "native_id", "aliases"):
            front, its_provider = next((fronts[name] for name in (native_id, *aliases) if name in fronts), (0, 0))
            if front and its_provider != provider_id:
                Job.objects.filter(pk=pk).update(front=front)
    backed = live.filter(front__isnull=False).values("front")
    Attempt.objects.filter(job__in=backed, ended_at=None, covered=False).update(covered=True)


def backing_jobs(jobs: Sequence[Job]) -> dict[int, Job]:
    """By id: the job that holds the GPUs of each one's latest attempt. That is itself, unless it is a front."""
    found = {job.pk: job for job in jobs}
    servers = {job.pk: job for job in jobs if job.kind == JobKind.SERVER}
    for job in Job.objects.filter(front__in=list(servers)).select_related("provider").order_by("pk"):
        server = servers[job.front_id or 0]
        if not (job.ended_at and server.queued_at and job.ended_at <= server.queued_at):
            found[server.pk] = job
    return found
