"""How much of each budget is used. A budget counts allocated GPU-hours at every provider, and stops nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.db import snapshot
from fleet.models import ChangeCounter, Identity, Provider
from fleet.permissions import Actor
from fleet.polling.freshness import freshness
from jobs.filters import RECENT
from jobs.models import Job
from jobs.permissions import owned_by
from jobs.usage.ledger import HOUR, DaySum, Figures, Ongoing, decode_figures, summed
from jobs.usage.models import Budget, Period, Total
from jobs.usage.periods import day_of, midnight, milliseconds, moment_of, month_of, next_month

RECENT_DAYS = 3  # today and the two before, for the forecast

Name = tuple[int, str]  # a provider's id, and its name for someone


@dataclass(frozen=True)
class BudgetStatus:
    pk: int
    subject: str
    scope: str  # "person" or "project"
    user_id: int | None
    period: str
    limit: float
    used: float
    period_start: datetime
    resets_at: datetime
    forecast: float  # what it will have used by then, at the recent rate
    runs_out_at: datetime | None  # None if it lasts until then, or has run out
    unknown_size_hours: float  # run with a GPU count that is not known, and so not in `used`
    linked: bool  # False for a person with no name at any provider
    stale: bool  # it has running jobs at a stale provider

    @property
    def share(self) -> float:
        return self.used / self.limit

    @property
    def left(self) -> float:
        return max(0.0, self.limit - self.used)

    @property
    def over(self) -> float:
        return max(0.0, self.used - self.limit)


def note_change(**signal: object) -> None:
    ChangeCounter.bump("quotas")


def filter_budgets(actor: Actor, *, q: str = "", provider: str = "", mine: bool = False) -> QuerySet[Budget]:
    """Takes the filters of quotas. A budget belongs to no provider, so naming one leaves none."""
    budgets = Budget.objects.none() if provider else Budget.objects.order_by("pk")
    if q:
        budgets = budgets.filter(Q(user__username__icontains=q) | Q(project__icontains=q))
    if mine or not actor.sees_everyone:
        theirs = Q(user=actor.user_id)
        if budgets.filter(user=None).exists():
            recent = Q(ended_at=None) | Q(ended_at__gt=timezone.now() - RECENT)
            jobs = Job.objects.filter(owned_by(actor, Provider.objects.defer("facts")), recent)
            theirs |= Q(user=None, project__in=jobs.values("project"))
        budgets = budgets.filter(theirs)
    return budgets


def budget_statuses(budgets: QuerySet[Budget] | None = None) -> list[BudgetStatus]:
    chosen = list((Budget.objects.order_by("pk") if budgets is None else budgets).select_related("user"))
    if not chosen:
        return []
    now, zone = timezone.now(), settings.TIME_ZONE
    today = day_of(milliseconds(now), zone)
    since = min(today - RECENT_DAYS + 1, *(_days(budget.period, today)[0] for budget in chosen))
    names = _names(chosen)
    owners = {name for found in names.values() for _, name in found}
    projects = {budget.project for budget in chosen} - {""}
    days: dict[Name | str, list[tuple[int, Figures]]] = defaultdict(list)
    with snapshot():
        totals = Total.objects.filter(monthly=0, start__range=(since, today))
        of_owners = totals.filter(cut="owner", owner__in=owners)
        for provider, owner, day, figures in of_owners.values_list("provider", "owner", "start", "figures"):
            days[provider, owner].append((day, decode_figures(figures)))
        of_projects = totals.filter(cut="project", project__in=projects)
        for project, day, figures in of_projects.values_list("project", "start", "figures"):
            days[project].append((day, decode_figures(figures)))
        theirs = Q(job__owner__in=owners) | Q(job__project__in=projects)
        ongoing = Ongoing(theirs & Q(started_at__isnull=False), now, readings=False)
        live: list[tuple[Name | str, DaySum]] = []
        live += [((item.provider, item.owner), item) for item in ongoing.sums("owner")] if owners else []
        live += [(item.project, item) for item in ongoing.sums("project")] if projects else []
    stale_providers = {source.provider.pk for source in freshness() if source.stale}
    stale: set[Name | str] = set()
    for key, item in live:
        days[key].append((item.day, item.figures))
        if item.provider in stale_providers and item.figures.running > 0:
            stale.add(key)
    found = []
    for budget in chosen:
        keys: Sequence[Name | str] = names[budget.user_id] if budget.user_id else [budget.project]
        spent = [item for key in keys for item in days[key]]
        found.append(_status(budget, spent, now, linked=bool(keys), stale=not stale.isdisjoint(keys)))
    return found


def _status(
    budget: Budget, spent: list[tuple[int, Figures]], now: datetime, *, linked: bool, stale: bool
) -> BudgetStatus:
    zone, at = settings.TIME_ZONE, milliseconds(now)
    today = day_of(at, zone)
    first, after = _days(budget.period, today)
    within = summed([figures for day, figures in spent if day >= first])
    recent_from = today - RECENT_DAYS + 1
    gpus = sum(figures.held for day, figures in spent if day >= recent_from) / (at - midnight(recent_from, zone))
    used = within.held / HOUR
    forecast = used + gpus * (midnight(after, zone) - at) / HOUR
    runs_out_at = None
    if used < budget.gpu_hours < forecast:
        runs_out_at = (now + timedelta(hours=(budget.gpu_hours - used) / gpus)).replace(second=0, microsecond=0)
    return BudgetStatus(
        pk=budget.pk,
        subject=budget.subject,
        scope=budget.scope,
        user_id=budget.user_id,
        period=budget.period,
        limit=budget.gpu_hours,
        used=used,
        period_start=moment_of(midnight(first, zone)),
        resets_at=moment_of(midnight(after, zone)),
        forecast=forecast,
        runs_out_at=runs_out_at,
        unknown_size_hours=within.unsized / HOUR,
        linked=linked,
        stale=stale,
    )


def _days(period: str, today: int) -> tuple[int, int]:
    """The first day of the current period, and of the next."""
    if period == Period.MONTH:
        return month_of(today), next_month(today)
    monday = today - date.fromordinal(today).weekday()
    return (monday, monday + 7) if period == Period.WEEK else (today, today + 1)


def _names(budgets: Sequence[Budget]) -> dict[int, list[Name]]:
    """What `Actor.names_at` says, for many people at once."""
    links = {(link.provider_id, link.username): link.user_id for link in Identity.objects.all()}
    alike = [provider.pk for provider in Provider.objects.defer("facts") if provider.settings.get("same_usernames")]
    people = {budget.user_id: budget.subject for budget in budgets if budget.user_id}
    owners = {(provider, name): pk for pk, name in people.items() for provider in alike} | links
    found: dict[int, list[Name]] = {pk: [] for pk in people}
    for name, pk in owners.items():
        if pk in found:
            found[pk].append(name)
    return found
