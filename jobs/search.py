"""The job filters that the pages and the API share."""

from collections.abc import Iterable

from django.db.models import Q, QuerySet

from fleet.models import Provider
from fleet.people import Actor
from fleet.providers.reports import ENDED_STATES, LIVE_STATES, JobKind, JobState
from jobs.models import Allocation, Job

STATE_GROUPS = {"active": LIVE_STATES, "ended": ENDED_STATES, "all": frozenset(JobState)}
STATE_CHOICES = (*STATE_GROUPS, *JobState)
MAX_TERMS = 8


def owned_by(actor: Actor, providers: Iterable[Provider]) -> Q:
    mine = Q(pk__in=[])
    for provider in providers:
        mine |= Q(provider=provider, owner__in=actor.names_at(provider))
    return mine


def workloads(live: QuerySet[Job]) -> QuerySet[Job]:
    """Each once, for totals: a server counts as the job that it runs as, and a deployment by its jobs."""
    backed = Job.objects.filter(front__isnull=False, state__in=LIVE_STATES).values("front")
    return live.exclude(pk__in=backed).exclude(kind=JobKind.SERVICE, gpus=0)


def filter_jobs(
    actor: Actor,
    *,
    q: str = "",
    state: str = "",
    provider: str = "",
    owner: str = "",
    project: str = "",
    partition: str = "",
    kind: str = "",
    node: str = "",
    mine: bool = False,
    gpu: bool = False,
) -> QuerySet[Job]:
    exact = {"provider__name": provider, "owner": owner, "project": project, "partition": partition, "kind": kind}
    jobs = Job.objects.filter(**{column: value for column, value in exact.items() if value})
    if not provider:
        jobs = jobs.filter(front=None)
    if state and state != "all":
        jobs = jobs.filter(state__in=sorted(STATE_GROUPS.get(state, {state})))
    if node:
        jobs = jobs.filter(_ran_on(node))
    if mine:
        jobs = jobs.filter(owned_by(actor, Provider.objects.defer("facts")))
    if gpu:
        jobs = jobs.filter(gpus__gt=0)
    for term in q.split()[:MAX_TERMS]:
        words = Q(name__icontains=term) | Q(owner__icontains=term) | Q(project__icontains=term)
        ids = Q(native_id=term) | Q(label=term) | Q(label__startswith=f"{term}_")
        jobs = jobs.filter(words | ids | Q(gpu_model__icontains=term) | _ran_on(term))
    return jobs


def _ran_on(node: str) -> Q:
    there = Allocation.objects.filter(node=node)
    return Q(pk__in=there.values("attempt__job_id")) | Q(pk__in=there.values("attempt__job__front_id"))
