"""Why one job waits, with the names that its reader may see."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q
from django.utils import timezone

from fleet.cache import shared
from fleet.models import Provider, Quota
from fleet.permissions import Actor
from fleet.providers.reports import HOLDING_STATES, Dependency, JobState, Waiting
from fleet.reservations import Shown, shown_to
from jobs.models import Job
from jobs.permissions import visible_jobs
from jobs.queue.blockers import Blocker, BlockerKind, stated_blocker
from jobs.queue.charges import Charge
from jobs.queue.outlook import Forecast, JobOutlook, outlook_of, scheduler_forecast
from jobs.queue.placement import Placement, Scope
from jobs.queue.snapshot import Host, hosts_of, node_slots

MAX_DEPENDENCIES_SHOWN = 20


class QuotaUser(NamedTuple):
    owner: str  # empty for all those whom the reader may not see
    gpus: int
    jobs: int


@dataclass
class Explanation:
    blocker: Blocker
    forecast: Forecast | None
    name: str = ""  # of the blocker, as this reader may know it
    reservation: Shown | None = None
    quota: Quota | None = None
    quota_users: list[QuotaUser] = field(default_factory=list)  # the largest first
    quota_free_by: datetime | None = None  # when the limits of the jobs that use it leave room for this one
    dependencies: list[tuple[Dependency, Job | None]] = field(default_factory=list)
    out_of_service: list[str] = field(default_factory=list)  # nodes that it could use
    too_large: tuple[int, int] | None = None  # the GPUs that it could use in all, and the most on one node


def current_outlook(job: Job) -> JobOutlook | None:
    """None unless it waits. A hold, or its end, counts at once, although the worker takes a moment to see it."""
    if job.state != JobState.QUEUED or job.missing_since:
        return None
    stated, found = stated_blocker(job.wait or Waiting(), job.waits_on), outlook_of(job)
    if found and stated.in_line and (found.blocker.in_line or found.blocker.is_inferred):
        return found
    return JobOutlook(job.attempt, stated, scheduler_forecast(job.estimated_start, stated, timezone.now()))


def scope_of(job: Job) -> Scope:
    return Scope.of(tuple(filter(None, job.partition.split(","))), job.gpu_model.lower(), job.wait or Waiting())


def placement_of(job: Job) -> Placement:
    hosts = _slots_on(job.provider_id) if job.gpus == 0 else hosts_on(job.provider_id)
    return Placement(hosts, [row.as_report() for row in job.provider.reservations.filter(listed=True)])


@shared("nodes")
def _slots_on(provider_id: int) -> dict[str, Host]:
    return node_slots(Provider(pk=provider_id))


@shared("nodes")
def hosts_on(provider_id: int) -> dict[str, Host]:
    return hosts_of(Provider(pk=provider_id))


def explain(actor: Actor, job: Job) -> Explanation | None:
    if (outlook := current_outlook(job)) is None:
        return None
    blocker = outlook.blocker
    found = Explanation(blocker, outlook.forecast, blocker.name)
    if blocker.kind is BlockerKind.RESERVATION:
        rows = job.provider.reservations.filter(name=blocker.name)
        found.reservation = next(iter(shown_to(actor, list(rows))), None)
        found.name = blocker.name if blocker.own else found.reservation.name if found.reservation else ""
    elif blocker.kind is BlockerKind.QUOTA:
        quota = job.provider.quotas.filter(key=blocker.name).first()
        found.name = str(quota or "")
        if quota:
            using = _jobs_using(quota, job.provider)
            found.quota, found.quota_users = quota.as_shown(), _quota_users(actor, job.provider, using)
            found.quota_free_by = _quota_free_by(quota, using, job.gpus)
    elif blocker.kind is BlockerKind.NODES or blocker.too_large:
        placement, scope = placement_of(job), scope_of(job)
        groups = placement.groups(scope)
        found.out_of_service = sorted(name for name in placement.nodes(scope) if not placement.hosts[name].in_service)
        if blocker.too_large:
            found.too_large = sum(it.gpus * it.nodes for it in groups), max((it.gpus for it in groups), default=0)
        else:
            found.name = ",".join(found.out_of_service[:MAX_DEPENDENCIES_SHOWN])
    elif blocker.kind is BlockerKind.PRIORITY and (ahead := (blocker.place or 1) - 1):
        found.name = "1 job ahead" if ahead == 1 else f"{ahead:,} jobs ahead"
    if job.wait:
        found.dependencies = [(it, _job_named(actor, job, it)) for it in job.wait.dependencies[:MAX_DEPENDENCIES_SHOWN]]
    return found


def _job_named(actor: Actor, job: Job, dependency: Dependency) -> Job | None:
    """The newest, since ids come round again. An array's waiting tasks, or else its last, have the array's id."""
    label = dependency.label.removesuffix("_*")
    named = visible_jobs(actor).filter(Q(label=label) | Q(native_id=label), provider=job.provider)
    return named.exclude(pk=job.pk).only("label", "name", "state").order_by("-listed", "-pk").first()


class _Use(NamedTuple):
    owner: str
    project: str
    gpus: int
    deadline: datetime | None


def _jobs_using(quota: Quota, provider: Provider) -> list[_Use]:
    if quota.used is None:  # a limit on single jobs, which nobody else uses up
        return []
    adapter, report = provider.offline_adapter(), quota.as_report()
    running = provider.jobs.filter(listed=True, state__in=HOLDING_STATES, gpus__gt=0)
    charges = map(Charge._make, running.order_by().values_list(*Charge._fields).distinct())
    covered = {charge for charge in charges if charge.counts_against(report, adapter)}
    rows = running.filter(project__in={it.project for it in covered}).values_list(*Charge._fields, "gpus", "deadline")
    return [_Use(row[0], Charge._make(row[:-2]).project, *row[-2:]) for row in rows if row[:-2] in covered]


def _quota_users(actor: Actor, provider: Provider, using: list[_Use]) -> list[QuotaUser]:
    own, led = actor.names_at(provider), set() if actor.sees_everyone else actor.projects_at(provider)
    gpus: Counter[str] = Counter()
    jobs: Counter[str] = Counter()
    for use in using:
        owner = use.owner if actor.sees_everyone or use.owner in own or use.project in led else ""
        gpus[owner] += use.gpus
        jobs[owner] += 1
    return [QuotaUser(owner, held, jobs[owner]) for owner, held in gpus.most_common()]


def _quota_free_by(quota: Quota, using: list[_Use], gpus: int | None) -> datetime | None:
    if quota.unit != "GPUs" or quota.limit is None or not gpus:
        return None
    over = sum(use.gpus for use in using) + gpus - quota.limit
    for deadline, held in sorted((use.deadline, use.gpus) for use in using if use.deadline):
        if 0 < over <= held:
            return deadline
        over -= held
    return None
