"""Choosing among sweeps."""

from collections.abc import Mapping
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.lookups import IsNull

from fleet.clusters import once
from fleet.models import Feed
from fleet.permissions import Actor
from fleet.providers.reports import LIVE_STATES
from jobs.filters import STATE_GROUPS, filter_jobs, in_project, of_person, whose
from jobs.models import Job, Sweep, SweepKind
from jobs.search import may_hold_match, of_model
from jobs.spans import parse_moment
from jobs.sync.sweeps.membership import BURST_GAP

FEW = 1000  # jobs
_ALIKE_IN_ALL_TASKS = ("provider", "owner", "person", "mine")


def distinct_sweeps(sweeps: QuerySet[Sweep]) -> QuerySet[Sweep]:
    """One that two providers of a cluster have comes once, although each may know only a part of it."""
    overlaps = Q(submitted_at__lte=OuterRef("last_submitted_at"), last_submitted_at__gte=OuterRef("submitted_at"))
    return once(sweeps, "key", "kind", "owner", "project", alike=overlaps)


def filter_sweeps(
    actor: Actor,
    *,
    provider: str = "",
    owner: str = "",
    person: str = "",
    project: str = "",
    state: str = "",
    mine: bool = False,
) -> QuerySet[Sweep]:
    """`state` is that of the whole sweep. Twins' copies are still in."""
    exact = {"provider__name": provider, "owner": owner}
    sweeps = Sweep.objects.filter(whose(actor, mine=mine), of_person(actor, person), in_project(project))
    sweeps = sweeps.filter(**{column: value for column, value in exact.items() if value})
    if state in ("active", "ended"):
        return sweeps.filter(ended_at__isnull=state == "active")
    return sweeps.filter(state=state) if state and state != "all" else sweeps


def folded(actor: Actor, filters: Mapping[str, Any]) -> tuple[QuerySet[Job], QuerySet[Sweep]]:
    """Of the jobs that `filter_jobs` finds: those that are in no sweep, and the sweeps that the others are in."""
    jobs, state = filter_jobs(actor, **filters), filters["state"]
    only_live = STATE_GROUPS.get(state, {state}) <= LIVE_STATES
    alike = {name: filters[name] for name in _ALIKE_IN_ALL_TASKS}
    sweeps = filter_sweeps(actor, state="active" if only_live else "all", **alike)
    if is_selective(filters):
        # Few matches can take long to find, so they are looked for only once.
        newest_first = only_live or filters["since"]  # or all the older ones would be passed first
        found = list((jobs.order_by("-submitted_at") if newest_first else jobs).values_list("pk", "sweep")[: FEW + 1])
        if len(found) <= FEW:
            jobs = Job.objects.filter(pk__in=[pk for pk, sweep in found if sweep is None])
            sweeps = Sweep.objects.filter(pk__in={sweep for _, sweep in found if sweep})
        else:
            sweeps = with_task_in(jobs, sweeps, _may_match(filters))
    return jobs.filter(sweep=None), sweeps if filters["provider"] else distinct_sweeps(sweeps)


def with_task_in(jobs: QuerySet[Job], sweeps: QuerySet[Sweep], likely: Q) -> QuerySet[Sweep]:
    """`likely` must hold for every such sweep. It spares reading the tasks of the others."""
    tasks = jobs.filter(sweep=OuterRef("pk"))
    if not likely:
        return sweeps.filter(Exists(tasks))
    # For EXISTS, PostgreSQL would gather all the matching tasks first.
    return sweeps.filter(likely, IsNull(Subquery(tasks.values("pk")[:1]), False))


def _may_match(filters: Mapping[str, Any]) -> Q:
    found = may_hold_match(filters["q"]) & in_project(filters["project"])
    if filters["model"]:
        found &= of_model(filters["model"]) | Q(gpu_model="")
    if since := parse_moment("since", filters["since"]):
        found &= Q(ended_at=None) | Q(ended_at__gte=since)
    if until := parse_moment("until", filters["until"]):
        found &= Q(submitted_at__lt=until)
    return found


def is_selective(filters: Mapping[str, Any]) -> bool:
    """Whether these filters of jobs can tell one task of a sweep from another, other than as live or not."""
    others = (value for name, value in filters.items() if name not in (*_ALIKE_IN_ALL_TASKS, "state"))
    return filters["state"] not in ("active", "all") or any(others)


def settled(sweeps: QuerySet[Sweep]) -> QuerySet[Sweep]:
    """Those that have ended for sure. A poll stores its jobs in batches, and a burst can still gain one."""
    polled = Feed.objects.filter(provider=OuterRef("provider"), name="jobs", succeeded_at__gte=OuterRef("changed_at"))
    closed = polled.filter(succeeded_at__gt=OuterRef("last_submitted_at") + BURST_GAP)
    ended = sweeps.filter(Exists(polled), ended_at__isnull=False, outdated=False)
    return ended.filter(~Q(kind=SweepKind.BURST) | Exists(closed))
