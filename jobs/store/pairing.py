"""Which run of a server a pod or batch job served, once either has ended.

A provider that was away tells of a run only afterwards, and either of the two can be the last to tell.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.models import Provider
from fleet.providers.reports import LIVE_STATES, JobKind
from fleet.rows import chunks
from jobs.models import Attempt, Job
from jobs.usage import ledger

CLOCK_SLACK = timedelta(seconds=30)
LATEST_POD = timedelta(minutes=5)  # after a start that we did not see, and so date at the server's request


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


_OF_SERVER = ("pk", "job", "queued_at", "started_at", "ended_at", "runs_as", "covered")
_OF_BACKING = ("job", "job__front", "queued_at", "ended_at", "job__native_id", "job__aliases")


def is_later_namesake(queued_at: datetime | None, server_started_at: datetime | None) -> bool:
    """All the pods of a server have one name. One that came when the server was long running is another run's."""
    return bool(queued_at and server_started_at and queued_at > server_started_at + LATEST_POD)


def join_ended(provider: Provider, changed: Sequence[tuple[Job, Attempt]]) -> None:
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
    last = max(run.ended_at or run.queued_at for run in backing) + CLOCK_SLACK
    lasted = Q(job__ended_at=None) | Q(job__ended_at__gte=first)
    rows = attempts.filter(lasted, job__kind=JobKind.SERVER, queued_at__lte=last).exclude(ended_at__lt=first)
    return map(_ServerRun._make, rows.values_list(*_OF_SERVER))


def _backing_runs_during(servers: list[_ServerRun], attempts: QuerySet[Attempt]) -> Iterable[_BackingRun]:
    first = min(run.asked_at for run in servers) - CLOCK_SLACK
    last = max(run.ended_at or timezone.now() for run in servers) + CLOCK_SLACK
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
        return abs(run.ended_at - server.asked_at) <= CLOCK_SLACK
    during = server.asked_at - CLOCK_SLACK <= run.queued_at <= (server.ended_at or run.queued_at)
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
