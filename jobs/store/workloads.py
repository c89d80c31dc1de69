"""Within a site a workload counts once: a hub's server and the pod or batch job that it runs as."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q
from django.utils import timezone

from fleet.models import Feed
from fleet.providers.reports import LIVE_STATES, JobKind
from fleet.rows import chunks
from jobs.models import Attempt, Job
from jobs.store.pairing import CLOCK_SLACK, is_later_namesake

WINDING_DOWN = timedelta(minutes=2)  # a job that outlives its server by more is listed by itself again
_OF_JOB = ("pk", "provider_id", "kind", "native_id", "aliases", "front_id", "queued_at", "observed_at", "last_seen_at")


def join_workloads(site: str) -> None:
    live = Job.objects.filter(provider__site=site, state__in=LIVE_STATES)
    live.filter(front__isnull=False, front__ended_at__lt=timezone.now() - WINDING_DOWN).update(front=None)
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
    left_over = older and (job.front_id or last_listed(job, feeds) < server.queued_at)
    later = job.native_id not in server.runs_as and is_later_namesake(job.queued_at, server.started_at)
    return job.provider_id != server.provider_id and not (left_over or later)


def last_listed(job: Job, feeds: Iterable[Feed]) -> datetime:
    """When a job that is listed was last known to be so."""
    polls = (feed.succeeded_at for feed in feeds if feed.provider_id == job.provider_id and job.kind in feed.job_kinds)
    return job.last_seen_at or max([job.observed_at, *filter(None, polls)])


def credit_time_seen_by_hubs(missing: Sequence[int], found_gone_at: datetime) -> None:
    """A job that went while its provider was away lasted as long as its hub saw the server run."""
    backing = Job.objects.filter(pk__in=missing, front__isnull=False, missing_since=found_gone_at)
    for job in backing.select_related("front"):
        if not (job.front and job.queued_at and job.last_seen_at):
            continue
        runs = job.front.attempts.filter(covered=True, queued_at__lte=job.queued_at + CLOCK_SLACK)
        if run := runs.order_by("-queued_at").first():
            feeds = Feed.objects.filter(provider=job.front.provider_id)
            until = min(run.ended_at or last_listed(job.front, feeds), found_gone_at)
            Job.objects.filter(pk=job.pk, last_seen_at__lt=until).update(last_seen_at=until)


def backing_jobs(jobs: Sequence[Job]) -> dict[int, Job]:
    """By id: the job that holds the GPUs of each one's latest attempt. That is itself, unless it is a front."""
    found = {job.pk: job for job in jobs}
    servers = {job.pk: job for job in jobs if job.kind == JobKind.SERVER}
    for job in Job.objects.filter(front__in=list(servers)).select_related("provider").order_by("pk"):
        server = servers[job.front_id or 0]
        if not (job.ended_at and server.queued_at and job.ended_at <= server.queued_at):
            found[server.pk] = job
    return found
