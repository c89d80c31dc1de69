"""A workload counts once: a hub's server and the pod or batch job that it runs as.

The server is that job's `front`, and the job is its backing job. The job's scheduler is the billing source, and the hub
adds only names. A provider that was unreachable reports a run only afterwards, so either can be the last to report.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet, Value
from django.db.models.functions import Coalesce
from django.utils import timezone

from fleet.db import chunks
from fleet.models import Feed, Provider
from fleet.providers import registry
from fleet.providers.reports import LIVE_STATES, JobKind, JobState
from jobs.models import RUN_ID, Attempt, Job
from jobs.sync.batch import last_listed
from jobs.sync.processes import cover_processes
from jobs.usage import ledger
from jobs.usage.periods import EPOCH, milliseconds
from jobs.usage.runs import Run

HUB_CLOCK_SKEW = timedelta(seconds=30)  # by how much a hub's clock may differ from its scheduler's
# How long after its server's start a pod can be made: a start that we did not see is dated at the server's request.
LATEST_POD = timedelta(minutes=5)
WINDING_DOWN = timedelta(minutes=2)  # how far apart the ends of a server and its job can be

_NAMING_SERVERS = Attempt.objects.filter(job__kind=JobKind.SERVER).exclude(runs_as=[])


class _Side(NamedTuple):
    """An attempt of a server, or of a job that may back one."""

    pk: int
    run: int
    job: int
    queued_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    runs_as: list[str]
    covered: bool
    native_id: str
    aliases: list[str]
    front: int | None
    state: str
    owner: str
    provider: int
    site: str
    cluster: str


def _sides(attempts: QuerySet[Attempt]) -> list[_Side]:
    if not attempts.exists():  # as on every site without a hub. Django takes longer to build the query below
        return []
    of_job = [f"job__{name}" for name in (*_Side._fields[8:-2], "provider__site", "provider__cluster")]
    rows = attempts.values_list("pk", RUN_ID, "job", Coalesce("queued_at", Value(EPOCH)), *_Side._fields[4:8], *of_job)
    return list(map(_Side._make, rows))


def link_runs(provider: Provider, changed: Sequence[tuple[Job, Attempt]]) -> None:
    """Finds which run of a server each pod or batch job served, once either has ended, and what covers a process."""
    if starts := [run.started_at for _, run in changed if run.started_at]:
        cover_processes(provider.site, Q(until=None), Q(until__gt=milliseconds(min(starts))))
    _link_servers(provider, changed)


def _link_servers(provider: Provider, changed: Sequence[tuple[Job, Attempt]]) -> None:
    if backing := [run for _, run in changed if run.queued_at and not run.runs_as]:
        times = [at for run in backing for at in (run.queued_at, run.ended_at) if at]
        others = _NAMING_SERVERS.exclude(job__provider=provider)
        around = others.filter(Q(job__ended_at=None) | Q(job__ended_at__gte=min(times)))
        around = around.filter(queued_at__lte=max(times) + HUB_CLOCK_SKEW).exclude(ended_at__lt=min(times))
        if servers := _sides(around):
            _link(servers, _sides(Attempt.objects.filter(pk__in=[run.pk for run in backing])))
    uncovered = [run.pk for _, run in changed if run.queued_at and run.runs_as and not run.covered]
    if uncovered and (servers := _sides(Attempt.objects.filter(pk__in=uncovered))):
        first = min(run.queued_at for run in servers) - HUB_CLOCK_SKEW
        elsewhere = Attempt.objects.exclude(job__provider=provider)
        then = elsewhere.filter(queued_at__lte=max(run.ended_at or timezone.now() for run in servers) + HUB_CLOCK_SKEW)
        live = Q(job__state__in=LIVE_STATES if any(run.ended_at for run in servers) else ())
        _link(servers, _named_by(servers, then, Q(job__ended_at__gte=first), live))


def link_live_jobs(stored: Sequence[Job] | None = None) -> bool:
    """Links each live pod or batch job to the live server that runs as it. True if it found any pair.

    `stored`: the only jobs that have changed.
    """
    if not (servers := _sides(_NAMING_SERVERS.filter(ended_at=None, job__state__in=LIVE_STATES))):
        return False
    live = Attempt.objects.filter(ended_at=None, job__state__in=LIVE_STATES)
    # A new server's pod that was seen before the hub reported it may have joined the server before it.
    waiting = live.filter(job__kind=JobKind.SERVER, covered=False).values("job")
    loose = live.filter(~Q(job__front__state__in=LIVE_STATES) | Q(job__front__in=waiting))
    if stored is not None and not any(job.kind == JobKind.SERVER for job in stored):
        loose = loose.filter(job__in=[job.pk for job in stored])
    return _link(servers, _named_by(servers, loose, Q()), both_live=True)


def _named_by(servers: list[_Side], attempts: QuerySet[Attempt], *with_aliases: Q) -> Iterator[_Side]:
    attempts = attempts.filter(runs_as=[])
    for among in with_aliases:
        yield from _sides(attempts.filter(among).exclude(job__aliases=[]))
    for names in chunks(list({name for run in servers for name in run.runs_as})):
        yield from _sides(attempts.filter(job__native_id__in=names))


def _link(servers: Iterable[_Side], backing: Iterable[_Side], *, both_live: bool = False) -> bool:
    by_name = defaultdict(list)
    for server in servers:
        for name in server.runs_as:
            by_name[name].append(server)
    fits = _serves if both_live else _served
    named = ((run, name) for run in backing for name in (run.native_id, *run.aliases))
    pairs = [
        (run, it) for run, name in named for it in by_name.get(name, ()) if _may_name(it, name, run) and fits(run, it)
    ]
    pairs.sort(key=lambda pair: (pair[0].site != pair[1].site, abs(pair[0].queued_at - pair[1].queued_at)))
    clusters = _clusters_of([server for run, server in pairs if run.site != server.site])
    covered, served_by, linked = [], {}, set()
    for run, server in pairs:
        elsewhere = run.site != server.site
        if run.pk in linked or (elsewhere and clusters.setdefault(server.job, run.cluster) != run.cluster):
            continue
        if run.front != server.job and (both_live or run.state not in LIVE_STATES):  # or it outlives its server
            Job.objects.filter(pk=run.job).update(front=server.job)
        covered += [] if server.covered else [server]
        served_by[run.run] = server.run
        linked.add(run.pk)
    for some in chunks(covered):
        Attempt.objects.filter(pk__in=[server.pk for server in some]).update(covered=True)
    ledger.cover({server.run: 0 for server in covered})
    ledger.name_after_servers(served_by)
    return bool(linked)


def _clusters_of(servers: list[_Side]) -> dict[int, str]:
    """By job: the one cluster on which each server runs. That is none elsewhere if its own site has a scheduler."""
    found: dict[int, str] = {}
    for some in chunks(servers):
        found.update(Job.objects.filter(front__in={it.job for it in some}).values_list("front", "provider__cluster"))
    others = Provider.objects.filter(site__in={server.site for server in servers}, feeds__name="jobs", archived_at=None)
    others = others.exclude(kind__in=[kind for kind, adapter in registry.kinds().items() if adapter.fronts_jobs])
    others = others.exclude(cluster__in={server.cluster for server in servers}).exclude(nodes__scheduled=False)
    scheduled = set(others.values_list("site", flat=True))
    return found | {server.job: "" for server in servers if server.site in scheduled}


def _may_name(server: _Side, name: str, run: _Side) -> bool:
    """Every cluster has a job 7, and every hub an alice. Outside its own site, a hub's name for a job needs more."""
    if server.site == run.site or name not in (run.native_id, f"jupyterhub:{server.native_id}"):
        return server.provider != run.provider
    near = any(abs(at - server.queued_at) <= LATEST_POD for at in (run.queued_at, run.started_at) if at)
    in_time = near or (name != run.native_id and run.queued_at > server.queued_at)
    return run.owner == server.owner and (in_time or run.front == server.job)


def _is_later_namesake(run: _Side, server: _Side) -> bool:
    """All the pods of a server have one name. One that came when the server was long running is another run's."""
    began = server.started_at
    return run.native_id not in server.runs_as and began is not None and run.queued_at > began + LATEST_POD


def _served(run: _Side, server: _Side) -> bool:
    if run.front not in (None, server.job) or not (run.ended_at or server.ended_at):
        return False
    if server.queued_at == server.ended_at and run.ended_at and abs(run.ended_at - server.queued_at) <= HUB_CLOCK_SKEW:
        return True  # the hub knows only when it ended
    during = server.queued_at - HUB_CLOCK_SKEW <= run.queued_at <= (server.ended_at or run.queued_at)
    return during and not _is_later_namesake(run, server)


def _serves(run: _Side, server: _Side) -> bool:
    """Whether it is of the server's present run. One of the two providers may not have reported a restart yet."""
    if run.queued_at >= server.queued_at - HUB_CLOCK_SKEW:
        return not _is_later_namesake(run, server)
    if run.front or run.state == JobState.STOPPING:
        return False
    return last_listed(Job.objects.get(pk=run.job), Feed.objects.filter(provider=run.provider)) >= server.queued_at


def link_checked(runs: Sequence[Run], **signal: Any) -> None:
    """Release 0.1.0 linked only within a site, and billed some processes on a scheduler's machines."""
    ids = [run.attempt for run in runs if run.kind in (JobKind.SERVER, JobKind.PROCESS) and not run.covered]
    by_provider = defaultdict(list)
    for attempt in Attempt.objects.filter(pk__in=ids).select_related("job__provider"):
        by_provider[attempt.job.provider].append((attempt.job, attempt))
    for provider, changed in by_provider.items():
        cover_processes(provider.site, Q(pk__in=ids))
        _link_servers(provider, [(job, attempt) for job, attempt in changed if job.kind == JobKind.SERVER])
    if any(run.kind == JobKind.SERVER and run.until is None for run in runs):
        link_live_jobs()


def list_orphans(provider: Provider, kinds: Sequence[str], listed_at: datetime) -> bool:
    """A job that outlives its server still holds its GPUs. Only a listing that has just shown it can tell."""
    seen = provider.jobs.filter(front__isnull=False, state__in=LIVE_STATES, kind__in=kinds, last_seen_at=None)
    ids = list(seen.filter(front__ended_at__lt=listed_at - WINDING_DOWN).values_list("pk", flat=True))
    return bool(ids and Job.objects.filter(pk__in=ids).update(front=None))


def backing_jobs(jobs: Sequence[Job]) -> dict[int, Job]:
    """By id: the job that holds the GPUs of each one's latest attempt. That is itself, unless it runs as another."""
    found = {job.pk: job for job in jobs}
    servers = {job.pk: job for job in jobs if job.kind == JobKind.SERVER}
    for job in Job.objects.filter(front__in=list(servers)).select_related("provider").order_by("pk"):
        server = servers[job.front_id or 0]
        if not (job.ended_at and server.queued_at and job.ended_at <= server.queued_at):
            found[server.pk] = job
    return found
