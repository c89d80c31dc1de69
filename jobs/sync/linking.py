"""Within a site a workload counts once: a hub's server and the pod or batch job that it runs as.

The server is that job's `front`, and the job is its backing job. A provider that was unreachable reports a run only
afterwards, and either of the two can be the last to report. A job is known to have lasted as long as its provider
listed it, or as long as its hub listed the server.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from fleet.db import chunks
from fleet.models import Feed, Provider
from fleet.polling.engine import Poll
from fleet.providers.reports import LIVE_STATES, JobKind, JobListing, JobState
from jobs.models import Attempt, Job, Loss
from jobs.sync.merge import Batch, Record, extend_lost
from jobs.usage import ledger

HUB_CLOCK_SKEW = timedelta(seconds=30)  # by how much a hub's clock may differ from its scheduler's
# How long after its server's start a pod can be made: a start that we did not see is dated at the server's request.
LATEST_POD = timedelta(minutes=5)


WINDING_DOWN = timedelta(minutes=2)  # how far apart the ends of a server and its job can be
FOLLOWED_EVERY = timedelta(minutes=10)  # each time rewrites the job's usage, which for 2,000 takes seconds

_OF_SERVER = ("pk", "job", "queued_at", "started_at", "ended_at", "runs_as", "covered")
_OF_BACKING = ("job", "job__front", "queued_at", "ended_at", "job__native_id", "job__aliases")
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


class _ServerRun(NamedTuple):
    attempt: int
    job: int
    asked_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    names: list[str]
    covered: bool


class _BackingRun(NamedTuple):
    job: int
    front: int | None
    queued_at: datetime
    ended_at: datetime | None
    native_id: str
    aliases: list[str]


def is_later_namesake(queued_at: datetime | None, server_started_at: datetime | None) -> bool:
    """All the pods of a server have one name. One that came when the server was long running is another run's."""
    return bool(queued_at and server_started_at and queued_at > server_started_at + LATEST_POD)


def join_ended(provider: Provider, changed: Sequence[tuple[Job, Attempt]]) -> None:
    """Finds which run of a server each pod or batch job served, once either has ended."""
    servers, backing = [], []
    for job, run in changed:
        if run.queued_at and not run.runs_as:
            backing.append(_BackingRun(job.pk, job.front_id, run.queued_at, run.ended_at, job.native_id, job.aliases))
        elif run.queued_at and not run.covered:
            servers.append(_ServerRun(run.pk, job.pk, run.queued_at, run.started_at, run.ended_at, run.runs_as, False))
    others = Provider.objects.filter(site=provider.site).exclude(pk=provider.pk)
    elsewhere = Attempt.objects.filter(job__provider__in=others).exclude(queued_at=None)
    if backing:
        _pair(_servers_around(backing, elsewhere), backing)
    if servers and others.exists():
        _pair(servers, _backing_runs_during(servers, elsewhere))


def _servers_around(backing: list[_BackingRun], attempts: QuerySet[Attempt]) -> Iterable[_ServerRun]:
    first = min(run.queued_at for run in backing)
    last = max(run.ended_at or run.queued_at for run in backing) + HUB_CLOCK_SKEW
    lasted = Q(job__ended_at=None) | Q(job__ended_at__gte=first)
    rows = attempts.filter(lasted, job__kind=JobKind.SERVER, queued_at__lte=last).exclude(ended_at__lt=first)
    return map(_ServerRun._make, rows.values_list(*_OF_SERVER))


def _backing_runs_during(servers: list[_ServerRun], attempts: QuerySet[Attempt]) -> Iterable[_BackingRun]:
    first = min(run.asked_at for run in servers) - HUB_CLOCK_SKEW
    last = max(run.ended_at or timezone.now() for run in servers) + HUB_CLOCK_SKEW
    then = attempts.filter(queued_at__lte=last, runs_as=[])
    by_alias = then.exclude(job__aliases=[])
    names = list({name for run in servers for name in run.names})
    for group in (
        by_alias.filter(job__ended_at__gte=first),
        by_alias.filter(job__state__in=LIVE_STATES if any(run.ended_at for run in servers) else ()),
        *(then.filter(job__native_id__in=some) for some in chunks(names)),
    ):
        yield from map(_BackingRun._make, group.values_list(*_OF_BACKING))


def _served(run: _BackingRun, server: _ServerRun) -> bool:
    if run.front not in (None, server.job) or not (run.ended_at or server.ended_at):
        return False
    if server.asked_at == server.ended_at and run.ended_at:  # the hub knows only when it ended
        return abs(run.ended_at - server.asked_at) <= HUB_CLOCK_SKEW
    during = server.asked_at - HUB_CLOCK_SKEW <= run.queued_at <= (server.ended_at or run.queued_at)
    return during and (run.native_id in server.names or not is_later_namesake(run.queued_at, server.started_at))


def _pair(servers: Iterable[_ServerRun], backing: Iterable[_BackingRun]) -> None:
    by_name = defaultdict(list)
    for server in servers:
        for name in server.names:
            by_name[name].append(server)
    for run in backing:
        named = (server for name in (run.native_id, *run.aliases) for server in by_name.get(name, ()))
        if not (served := [server for server in named if _served(run, server)]):
            continue
        server = min(served, key=lambda it: abs(it.asked_at - run.queued_at))
        if run.front is None:  # one that outlives its server stays in the lists
            Job.objects.filter(pk=run.job).exclude(state__in=LIVE_STATES).update(front=server.job)
        if not server.covered:
            Attempt.objects.filter(pk=server.attempt).update(covered=True)
            ledger.record([server.job])


def last_listed(job: Job, feeds: Iterable[Feed]) -> datetime:
    """When a job that is listed was last known to be so."""
    polls = (feed.succeeded_at for feed in feeds if feed.provider_id == job.provider_id and job.kind in feed.job_kinds)
    return job.last_seen_at or max([job.observed_at, *filter(None, polls)])


def follow_given_up(poll: Poll, listing: JobListing) -> bool:
    """The jobs of an archived scheduler last while their hub shows them, or until the scheduler is back."""
    given_up = Loss.objects.filter(gone_by=None)
    ours = given_up.filter(attempt__job__provider=poll.provider, attempt__job__kind__in=listing.kinds)
    if listing.complete and ours.exists():
        ours.update(gone_by=poll.observed_at)
    if not any(report.runs_as for report in listing.jobs):
        return False
    served = given_up.filter(attempt__job__front__provider=poll.provider, attempt__job__front__state__in=LIVE_STATES)
    behind = served.filter(attempt__ended_at__lte=poll.observed_at - FOLLOWED_EVERY)
    return credit_time_seen_by_hubs(Job.objects.filter(pk__in=behind.values("attempt__job")), poll.observed_at)


def credit_time_seen_by_hubs(jobs: QuerySet[Job], given_up_at: datetime) -> bool:
    """A job that was lost while its provider was unreachable lasted as long as its hub saw the server run."""
    again = Job.objects.filter(front=OuterRef("front"), native_id=OuterRef("native_id"))
    taken_over = Exists(again.exclude(provider=OuterRef("provider")))  # its scheduler is back under another name
    lost = jobs.filter(~taken_over, front__isnull=False, state=JobState.LOST).values_list("pk", flat=True)
    written = False
    for ids in chunks(list(lost)):
        batch = Batch(Job.objects.filter(pk__in=ids))
        bounds = dict(Loss.objects.filter(attempt__job__in=ids).values_list("attempt", "gone_by"))
        runs_of: dict[int | None, list[Attempt]] = {record.job.front_id: [] for record in batch.records}
        for run in (
            Attempt.objects.filter(job__in=list(runs_of), covered=True).select_related("job").order_by("queued_at")
        ):
            runs_of[run.job_id].append(run)
        feeds = list(Feed.objects.filter(provider__in={runs[0].job.provider_id for runs in runs_of.values() if runs}))
        for record in batch.records:
            own = record.runs[-1].attempt
            if own.pk in bounds and (served := _asked_for_by(own.queued_at, runs_of[record.job.front_id])):
                seen_until = served.ended_at or last_listed(served.job, feeds)
                _extend(record, served, min(seen_until, given_up_at), bounds[own.pk])
        written |= batch.save()
    return written


def _asked_for_by(moment: datetime | None, runs: list[Attempt]) -> Attempt | None:
    asked = (run for run in reversed(runs) if moment and run.queued_at and run.queued_at <= moment + HUB_CLOCK_SKEW)
    return next(asked, None)


def _extend(record: Record, served: Attempt, until: datetime, gone_by: datetime | None) -> None:
    own = record.runs[-1].attempt
    if gone_by and served.ended_at and served.ended_at > gone_by + WINDING_DOWN:
        return  # a hub keeps only its last end, and this one is a later run's
    until = min(until, gone_by or until)
    if own.ended_at and until > own.ended_at:
        began = served.started_at and max(served.started_at, own.ended_at)
        record.job.gpu_model = own.gpu_model = own.gpu_model or served.gpu_model
        extend_lost(record, own.started_at or (began if began and began <= until else None), until)


def join_workloads(site: str) -> None:
    """Links each live pod or batch job to the live server that runs as it."""
    live = Job.objects.filter(provider__site=site, state__in=LIVE_STATES)
    servers = live.filter(kind=JobKind.SERVER)
    rows = servers.values_list("pk", "provider_id", "queued_at", "started_at", "runs_as", named=True)
    by_name = {name: server for server in rows for name in server.runs_as}
    if not by_name:
        return
    uncovered = Attempt.objects.filter(ended_at=None, covered=False)
    waiting = uncovered.filter(job__in=servers.values("pk")).values("job")
    # A new server's pod that was seen before the hub reported it may have joined the server before it.
    loose = live.filter(~Q(front__state__in=LIVE_STATES) | Q(front__in=waiting), runs_as=[])
    groups = [loose.filter(~Q(aliases=[])), *(loose.filter(native_id__in=names) for names in chunks(list(by_name)))]
    feeds = Feed.objects.filter(provider__site=site)
    for group in groups:
        for job in group.values_list(*_OF_JOB, named=True):
            server = next((by_name[name] for name in (job.native_id, *job.aliases) if name in by_name), None)
            if server and _serves(job, server, feeds):
                Job.objects.filter(pk=job.pk).exclude(front=server.pk).update(front=server.pk)
                uncovered.filter(job=server.pk).update(covered=True)


def _serves(job: Any, server: Any, feeds: Iterable[Feed]) -> bool:
    """Whether it is of the server's present run. One of the two providers may not have reported a restart yet."""
    older = job.queued_at and server.queued_at and job.queued_at < server.queued_at - HUB_CLOCK_SKEW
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
    """By id: the job that holds the GPUs of each one's latest attempt. That is itself, unless it runs as another."""
    found = {job.pk: job for job in jobs}
    servers = {job.pk: job for job in jobs if job.kind == JobKind.SERVER}
    for job in Job.objects.filter(front__in=list(servers)).select_related("provider").order_by("pk"):
        server = servers[job.front_id or 0]
        if not (job.ended_at and server.queued_at and job.ended_at <= server.queued_at):
            found[server.pk] = job
    return found
