"""What a person's digest holds. It is read with their own rights, so it has nothing that their pages would not."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import NamedTuple

from django.conf import settings
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from dashboard.links import link
from fleet.cache import one_version
from fleet.clusters import once
from fleet.models import Provider, Quota
from fleet.permissions import Actor, Leadership
from fleet.polling.freshness import freshness
from fleet.projects import Project
from jobs.failures.kinds import Kind
from jobs.failures.models import Failure
from jobs.filters import filter_quotas, quotas_above
from jobs.models import Job
from jobs.permissions import Visibility, named_in, owned_by, visibility_of
from jobs.usage.budgets import budget_statuses, filter_budgets, of_projects
from jobs.usage.lines import Line
from jobs.usage.models import Budget
from jobs.usage.periods import midnight, moment_of
from jobs.usage.reports import caught_up, report
from jobs.usage.selections import Selection

WEEK, SOON = timedelta(days=7), timedelta(days=14)
NEARLY_USED = 0.9  # from here on a limit is named whatever its forecast
MOST_PROJECTS, MOST_NAMED, MOST_LIMITS = 10, 3, 8


class Limit(NamedTuple):
    """A budget or a quota that is used up, or soon will be."""

    of: Budget | Quota
    name: str
    left: float
    unit: str
    runs_out_at: datetime | None  # None if it is used up, or if that cannot be told
    ends: bool = False  # what is left lapses then, as a grant's does


@dataclass
class Part:
    project: str | None  # None for their own work
    path: str
    week: Line
    week_before: Line
    people: list[Line]  # with the most GPU-hours first
    causes: list[str]  # the commonest first
    limits: list[Limit]
    only_at: list[str]  # the providers, where they coordinate only a part of the project

    @property
    def empty(self) -> bool:
        return self.week.empty and not self.limits


@dataclass
class Digest:
    first: date
    last: date
    parts: list[Part]
    more_projects: int  # that had too little use to be among the parts
    stale: list[str]  # providers


def last_week() -> date:
    """The Monday of the last whole week."""
    today = timezone.localdate()
    return today - timedelta(days=today.weekday()) - WEEK


def digest_for(actor: Actor, monday: date) -> Digest:
    """Raises `NotReady` while usage is being added up again."""
    with caught_up(), one_version():
        led = [part for project in actor.led_projects if not (part := _of_project(actor, project, monday)).empty]
        led.sort(key=lambda part: (not part.limits, -(part.week.gpu_hours or 0)))
        own = _of_person(actor, monday, named={limit.of for part in led[:MOST_PROJECTS] for limit in part.limits})
    stale = [source.provider.name for source in freshness() if source.stale and not source.provider.paused]
    parts = [*led[:MOST_PROJECTS], *([] if own.empty else [own])]
    return Digest(monday, monday + timedelta(days=6), parts, len(led[MOST_PROJECTS:]), stale)


def _of_project(actor: Actor, project: Project, monday: date) -> Part:
    reach = project.reach & actor.reach
    seen = Visibility(frozenset(), only_own=True, led=reach)
    week, before = _weeks(monday, project.name)
    found = report(week, "owner", visibility=seen)
    whole = [below for below in project.subtree() if actor.leadership(below) is Leadership.WHOLE]
    budgets = of_projects(filter_budgets(actor), [*whole, *(project.line() if project in whole else ())])
    sources = (source for source in project.sources if (source.provider_id, source.name) in reach)
    quotas = filter_quotas(actor).filter(named_in("project", reach) | quotas_above(sources))
    providers = Provider.objects.filter(pk__in={pk for pk, _ in reach}).values_list("name", flat=True)
    return Part(
        project.name,
        link("project", project.name),
        found.total,
        report(before, visibility=seen).total,
        found.lines["owner"],
        _causes(named_in("project", reach), monday),
        _limits(budgets, quotas),
        [] if project in whole else list(providers),
    )


def _of_person(actor: Actor, monday: date, named: set[Budget | Quota]) -> Part:
    """Without the limits that the parts before it have `named`."""
    week, before = (report(days, visibility=visibility_of(actor, mine=True)).total for days in _weeks(monday))
    causes = _causes(owned_by(actor, Provider.objects.defer("facts")), monday)
    limits = _limits(filter_budgets(actor, mine=True), filter_quotas(actor, mine=True))
    path = link("usage", mine=1, **{"from": monday, "to": monday + timedelta(days=6)})
    return Part(None, path, week, before, [], causes, [limit for limit in limits if limit.of not in named], [])


def _weeks(monday: date, project: str = "") -> list[Selection]:
    return [Selection(first, first + timedelta(days=6), project=project) for first in (monday, monday - WEEK)]


def _causes(of_jobs: Q, monday: date) -> list[str]:
    start, end = (moment_of(midnight(day.toordinal(), settings.TIME_ZONE)) for day in (monday, monday + WEEK))
    failures = Failure.objects.filter(ended_at__gte=start, ended_at__lt=end, job__in=Job.objects.filter(of_jobs))
    counts = failures.exclude(kind=Kind.UNKNOWN).values_list("kind").annotate(count=Count("pk"))
    return [str(Kind(kind).label) for kind, _ in counts.order_by("-count", "kind")[:MOST_NAMED]]


def _limits(budgets: QuerySet[Budget], quotas: QuerySet[Quota]) -> list[Limit]:
    """Those with no date first, and then by when they run out."""
    soon, found = timezone.now() + SOON, []
    for status in budget_statuses(budgets):
        name, unit = str(status.budget), status.budget.unit
        if _is_short(status.left, status.share, status.runs_out_at, soon):
            found.append(Limit(status.budget, name, status.left or 0, unit, status.runs_out_at))
        elif status.left and status.budget.last_day and status.period_end <= soon:
            last_moment = status.period_end - timedelta(seconds=1)
            found.append(Limit(status.budget, name, status.left, unit, last_moment, ends=True))
    for quota in (row.as_shown() for row in once(quotas.filter(accumulates=True), "key").select_related("provider")):
        if _is_short(quota.left, quota.share, quota.runs_out_at, soon):
            name = f"the quota of {quota.subject} at {quota.provider.name} ({quota.title})"
            found.append(Limit(quota, name, quota.left or 0, quota.unit, quota.runs_out_at))
    return sorted(found, key=lambda limit: (limit.runs_out_at.timestamp() if limit.runs_out_at else 0, limit.name))


def _is_short(left: float | None, share: float | None, runs_out_at: datetime | None, soon: datetime) -> bool:
    return left == 0 or (share or 0) >= NEARLY_USED or (runs_out_at is not None and runs_out_at <= soon)
