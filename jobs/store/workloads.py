"""Within a site a workload counts once: a hub's server and the pod or batch job that it runs as."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from django.db.models import Q

from fleet.models import Feed, Provider
from fleet.providers.reports import LIVE_STATES, JobKind, JobState
from fleet.rows import chunks
from jobs.models import Attempt, Job
from jobs.store.pairing import CLOCK_SLACK, is_later_namesake, join_ended
from jobs.store.record import Batch
from jobs.store.sightings import WINDING_DOWN, credit_time_seen_by_hubs, last_listed

_OF_JOB = (
    "pk",
    "provider_id",
    "kind",
    "state",
    "native_id",
    "aliases",
    "front_id",
    "queued_at",
    "observed_at",
    "last_seen_at",
)


def join_workloads(site: str) -> None:
    live = Job.objects.filter(provider__site=site, state__in=LIVE_STATES)
    servers = live.filter(kind=JobKind.SERVER)
    rows = servers.values_list("pk", "provider_id", "queued_at", "started_at", "runs_as", named=True)
    fronts = {name: server for server in rows for name in server.runs_as}
    if not fronts:
        return
    uncovered = Attempt.objects.filter(ended_at=None, covered=False)
    waiting = uncovered.filter(job__in=servers.values("pk")).values("job")
    # A new server's pod that was seen before the hub's news of it may have joined the server before it.
    loose = live.filter(~Q(front__state__in=LIVE_STATES) | Q(front__in=waiting), runs_as=[])
    groups = [loose.filter(~Q(aliases=[])), *(loose.filter(native_id__in=names) for names in chunks(list(fronts)))]
    feeds = Feed.objects.filter(provider__site=site)
    for group in groups:
        for job in group.values_list(*_OF_JOB, named=True):
            server = next((fronts[name] for name in (job.native_id, *job.aliases) if name in fronts), None)
            if server and _serves(job, server, feeds):
                Job.objects.filter(pk=job.pk).exclude(front=server.pk).update(front=server.pk)
                uncovered.filter(job=server.pk).update(covered=True)


def _serves(job: Any, server: Any, feeds: Iterable[Feed]) -> bool:
    """Whether it is of the server's present run. One of the two providers may not have told of a restart yet."""
    older = job.queued_at and server.queued_at and job.queued_at < server.queued_at - CLOCK_SLACK
    left_over = older and (job.front_id or job.state == JobState.STOPPING or last_listed(job, feeds) < server.queued_at)
    later = job.native_id not in server.runs_as and is_later_namesake(job.queued_at, server.started_at)
    return job.provider_id != server.provider_id and not (left_over or later)


def list_orphans(provider: Provider, kinds: Sequence[str], listed_at: datetime) -> bool:
    """A job that outlives its server still holds its GPUs. Only a listing that has just shown it can tell."""
    seen = provider.jobs.filter(front__isnull=False, state__in=LIVE_STATES, kind__in=kinds, last_seen_at=None)
    ids = list(seen.filter(front__ended_at__lt=listed_at - WINDING_DOWN).values_list("pk", flat=True))
    return bool(ids and Job.objects.filter(pk__in=ids).update(front=None))


def save_and_join(provider: Provider, batch: Batch, at: datetime) -> bool:
    if not batch.save():
        return False
    join_ended(provider, batch.changed_runs)
    if ids := list({job.pk for job, run in batch.changed_runs if run.runs_as or run.outcome == JobState.LOST}):
        credit_time_seen_by_hubs(Job.objects.filter(Q(pk__in=ids) | Q(front__in=ids)), at)
    return True


def backing_jobs(jobs: Sequence[Job]) -> dict[int, Job]:
    """By id: the job that holds the GPUs of each one's latest attempt. That is itself, unless it is a front."""
    found = {job.pk: job for job in jobs}
    servers = {job.pk: job for job in jobs if job.kind == JobKind.SERVER}
    for job in Job.objects.filter(front__in=list(servers)).select_related("provider").order_by("pk"):
        server = servers[job.front_id or 0]
        if not (job.ended_at and server.queued_at and job.ended_at <= server.queued_at):
            found[server.pk] = job
    return found
