"""Within a site a workload counts once: a hub's server and the pod or batch job that it runs as."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Q, QuerySet

from fleet.models import Provider
from fleet.providers.reports import LIVE_STATES, JobKind
from fleet.rows import chunks
from jobs.models import Attempt, Job
from jobs.store.record import Record
from jobs.usage import ledger

CLOCK_SLACK = timedelta(seconds=30)


class _ServerRun(NamedTuple):
    attempt: int
    job: int
    asked_at: datetime
    ended_at: datetime | None
    names: list[str]
    covered: bool


class _BackingRun(NamedTuple):
    job: int
    front: int | None
    queued_at: datetime
    native_id: str
    aliases: list[str]


def join_workloads(site: str) -> None:
    live = Job.objects.filter(provider__site=site, state__in=LIVE_STATES)
    servers = live.filter(kind=JobKind.SERVER).values_list("pk", "provider_id", "queued_at", "runs_as")
    fronts = {name: (pk, provider_id, asked_at) for pk, provider_id, asked_at, names in servers for name in names}
    if not fronts:
        return
    uncovered = Attempt.objects.filter(ended_at=None, covered=False)
    waiting = uncovered.filter(job__in=servers.values("pk")).values("job")
    # A new server's pod that was seen before the hub's news of it has joined the server before it.
    loose = live.filter(~Q(front__state__in=LIVE_STATES) | Q(front__in=waiting), runs_as=[])
    groups = [loose.filter(~Q(aliases=[])), *(loose.filter(native_id__in=names) for names in chunks(list(fronts)))]
    for group in groups:
        for job in group.values_list("pk", "provider_id", "native_id", "aliases", "front_id", "queued_at", named=True):
            names = (name for name in (job.native_id, *job.aliases) if name in fronts)
            front, its_provider, asked_at = fronts.get(next(names, ""), (0, 0, None))
            left_over = job.front_id and asked_at and job.queued_at and job.queued_at < asked_at - CLOCK_SLACK
            if front and its_provider != job.provider_id and not left_over:
                Job.objects.filter(pk=job.pk).exclude(front=front).update(front=front)
                uncovered.filter(job=front).update(covered=True)


def join_ended(provider: Provider, records: Sequence[Record]) -> None:
    """A provider that was away for all of a run tells of it only afterwards. Either of the two can be the last to."""
    servers, backing = [], []
    for job, run in ((record.job, run.attempt) for record in records for run in record.runs):
        if run.queued_at and run.ended_at and run.runs_as:
            servers.append(_ServerRun(run.pk, job.pk, run.queued_at, run.ended_at, run.runs_as, run.covered))
        elif run.queued_at and run.ended_at:
            backing.append(_BackingRun(job.pk, job.front_id, run.queued_at, job.native_id, job.aliases))
    others = Provider.objects.filter(site=provider.site).exclude(pk=provider.pk)
    elsewhere = Attempt.objects.filter(job__provider__in=others).exclude(queued_at=None)
    if backing:
        _pair(_servers_around([run.queued_at for run in backing], elsewhere), backing)
    if (uncovered := [run for run in servers if not run.covered]) and others.exists():
        _pair(servers, _backing_runs_during(uncovered, elsewhere))


def _servers_around(moments: list[datetime], attempts: QuerySet[Attempt]) -> Iterable[_ServerRun]:
    lasted = Q(job__ended_at=None) | Q(job__ended_at__gte=min(moments))
    then = attempts.filter(lasted, job__kind=JobKind.SERVER, queued_at__lte=max(moments) + CLOCK_SLACK)
    rows = then.exclude(ended_at__lt=min(moments))
    return map(_ServerRun._make, rows.values_list("pk", "job", "queued_at", "ended_at", "runs_as", "covered"))


def _backing_runs_during(servers: list[_ServerRun], attempts: QuerySet[Attempt]) -> Iterable[_BackingRun]:
    """One that ends later than its server is joined when it does."""
    first = min(run.asked_at for run in servers) - CLOCK_SLACK
    last = max(run.ended_at or run.asked_at for run in servers) + CLOCK_SLACK
    then = attempts.filter(queued_at__range=(first, last), runs_as=[])
    by_alias = then.exclude(job__aliases=[])
    names = list({name for run in servers for name in run.names})
    for group in (
        by_alias.filter(job__ended_at__range=(first, last)),
        by_alias.filter(job__state__in=LIVE_STATES),
        *(then.filter(job__native_id__in=some) for some in chunks(names)),
    ):
        yield from map(
            _BackingRun._make, group.values_list("job", "job__front", "queued_at", "job__native_id", "job__aliases")
        )


def _pair(servers: Iterable[_ServerRun], backing: Iterable[_BackingRun]) -> None:
    by_name = defaultdict(list)
    for server in servers:
        for name in server.names:
            by_name[name].append(server)
    for run in backing:
        named = (server for name in (run.native_id, *run.aliases) for server in by_name.get(name, ()))
        then = [it for it in named if it.asked_at - CLOCK_SLACK <= run.queued_at <= (it.ended_at or run.queued_at)]
        if not then:
            continue
        server = min(then, key=lambda it: abs(it.asked_at - run.queued_at))  # each of a server's pods has one name
        if run.front is None:
            Job.objects.filter(pk=run.job).update(front=server.job)
        if not server.covered:
            Attempt.objects.filter(pk=server.attempt).update(covered=True)
            ledger.record([server.job])


def backing_jobs(jobs: Sequence[Job]) -> dict[int, Job]:
    """By id: the job that holds the GPUs of each one's latest attempt. That is itself, unless it is a front."""
    found = {job.pk: job for job in jobs}
    servers = {job.pk: job for job in jobs if job.kind == JobKind.SERVER}
    for job in Job.objects.filter(front__in=list(servers)).select_related("provider").order_by("pk"):
        server = servers[job.front_id or 0]
        if not (job.ended_at and server.queued_at and job.ended_at <= server.queued_at):
            found[server.pk] = job
    return found
