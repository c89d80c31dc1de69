"""How much of each budget is used. A budget counts what is billed at every provider, and stops nothing."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.models import ChangeCounter
from fleet.permissions import Actor, Leadership
from fleet.polling.freshness import freshness
from fleet.projects import Project, project_tree
from fleet.providers.reports import HOLDING_STATES
from jobs.models import Job
from jobs.permissions import RECENT, own_jobs
from jobs.usage.lines import Line
from jobs.usage.models import Budget, Period
from jobs.usage.people import Name, everyone
from jobs.usage.periods import midnight, moment_of, month_of, next_month
from jobs.usage.reports import NotReady, caught_up, spending
from jobs.usage.selections import keys_within

RECENT_DAYS, GRANT_DAYS = 3, 28  # up to today, whose rate a forecast carries on

Key = Name | str  # a provider's id with its name for someone, or a project's casefolded name


@dataclass
class BudgetStatus:
    """Amounts are in the budget's unit."""

    budget: Budget
    phase: str  # "not begun", "running" or "ended"
    period_start: datetime
    period_end: datetime
    linked: bool  # False for a person with no name at any provider
    stale: bool  # it has running jobs at a stale provider
    used: float | None = None  # None while the ledger cannot be read
    forecast: float | None = None  # what it will have used by the end, at the recent rate
    runs_out_at: datetime | None = None  # None if it lasts until then, or has run out
    project: Project | None = None
    not_counted: list[str] = field(default_factory=list)

    @property
    def share(self) -> float | None:
        return None if self.used is None else self.used / self.budget.limit

    @property
    def left(self) -> float | None:
        return None if self.used is None else max(0.0, self.budget.limit - self.used)

    @property
    def over(self) -> float:
        return max(0.0, (self.used or 0) - self.budget.limit)


def note_change(**signal: object) -> None:
    ChangeCounter.bump("quotas")


def running_budgets() -> QuerySet[Budget]:
    today = timezone.localdate()
    return Budget.objects.filter(Q(first_day=None) | Q(first_day__lte=today, last_day__gte=today)).order_by("pk")


def filter_budgets(
    actor: Actor, *, q: str = "", provider: str = "", mine: bool = False, running: bool = True
) -> QuerySet[Budget]:
    """Takes the filters of quotas. A budget belongs to no provider, so naming one leaves none."""
    budgets = Budget.objects.none() if provider else running_budgets() if running else Budget.objects.order_by("pk")
    if q:
        budgets = budgets.filter(Q(user__username__icontains=q) | Q(project__icontains=q))
    if mine or not actor.sees_everyone:
        names = set(budgets.filter(user=None).values_list("project", flat=True))
        budgets = budgets.filter(Q(user=actor.user_id) | Q(project__in=_theirs(actor, names) if names else ()))
    return budgets


def _theirs(actor: Actor, names: set[str]) -> set[str]:
    """The projects that they work in or lead."""
    tree = project_tree()
    jobs = own_jobs(actor).filter(Q(ended_at=None) | Q(ended_at__gt=timezone.now() - RECENT))
    worked = {tree.get(name) or name.casefold() for name in jobs.values_list("project", flat=True).distinct()}
    worked |= _led(actor)
    return {name for name in names if (tree.get(name) or name.casefold()) in worked}


def _led(actor: Actor) -> set[Project]:
    """Wholly, since a budget also counts the parts that a coordinator may not see."""
    return {it for top in actor.led_projects for it in top.subtree() if actor.leadership(it) is Leadership.WHOLE}


def led_budgets(actor: Actor) -> list[tuple[int, str]]:
    """The id and the project of each."""
    if not actor.reach:
        return []
    tree, rows = project_tree(), Budget.objects.filter(user=None).values_list("pk", "project")
    led = _led(actor)
    return [(pk, name) for pk, name in rows if tree.get(name) in led]


def of_projects(budgets: QuerySet[Budget], projects: Iterable[Project]) -> QuerySet[Budget]:
    """Those that are set on these very projects, under any of their names."""
    keys = {key for project in projects for key in project.keys}
    names = budgets.filter(user=None).values_list("project", flat=True)
    return budgets.filter(project__in={name for name in names if name.casefold() in keys})


def budget_statuses(budgets: QuerySet[Budget] | None = None) -> list[BudgetStatus]:
    chosen = list((running_budgets() if budgets is None else budgets).select_related("user"))
    if not chosen:
        return []
    now, today = timezone.now(), timezone.localdate().toordinal()
    people, tree, stale = everyone().by_user, project_tree(), _stale_keys()
    found, wanted = [], dict[tuple[int, int], set[Key]]()
    for budget in chosen:
        keys: Sequence[Key]
        project = tree.get(budget.project)
        if budget.user_id:
            keys = people[budget.user_id].counted if budget.user_id in people else []
        else:
            keys = sorted(keys_within(project)) if project else [budget.project.casefold()]
        first, after = _days(budget, today)
        phase = "not begun" if today < first else "running" if today < after else "ended"
        recent = min(today - RECENT_DAYS + 1, max(first, today - GRANT_DAYS + 1) if budget.first_day else today)
        spans = {"running": [(first, today), (recent, today)], "ended": [(first, after - 1)]}.get(phase, [])
        for span in spans:
            wanted.setdefault(span, set()).update(keys)
        behind = phase == "running" and not stale.isdisjoint(keys)
        found.append(
            (
                BudgetStatus(budget, phase, _start(first), _start(after), bool(keys), behind, project=project),
                keys,
                spans,
            )
        )
    try:
        with caught_up() if wanted else nullcontext():
            spent = {span: _spending(*span, keys) for span, keys in wanted.items()}
    except NotReady:
        return [status for status, *_ in found]
    for status, keys, spans in found:
        lines = [[spent[span][key] for key in keys if key in spent[span]] for span in spans] or [[]]
        used = status.used = _amount(status.budget, lines[0])
        status.not_counted = _not_counted(status.budget, lines[0])
        if status.phase == "running" and not status.stale:
            rate = _amount(status.budget, lines[1]) / (now - _start(spans[1][0])).total_seconds()
            status.forecast = used + rate * (status.period_end - now).total_seconds()
            if used < status.budget.limit < status.forecast:
                left = timedelta(seconds=(status.budget.limit - used) / rate)
                status.runs_out_at = (now + left).replace(second=0, microsecond=0)
    return [status for status, *_ in found]


def _spending(first: int, last: int, keys: set[Key]) -> dict[Key, Line]:
    owners, projects = {key[1] for key in keys if isinstance(key, tuple)}, {key for key in keys if isinstance(key, str)}
    return spending(date.fromordinal(first), date.fromordinal(last), owners=owners, projects=projects, jobs=False)


def _amount(budget: Budget, lines: list[Line]) -> float:
    if not budget.currency:
        return sum(line.billed_gpu_hours for line in lines)
    return sum(
        cost for line in lines for name, cost in line.cost.items() if name.casefold() == budget.currency.casefold()
    )


def _not_counted(budget: Budget, lines: list[Line]) -> list[str]:
    amounts = {
        "hours on an unknown number of GPUs": sum(line.unknown_size_hours for line in lines),
        "uncertain GPU-hours": sum(line.uncertain_gpu_hours for line in lines),
    }
    if budget.currency:
        amounts["GPU-hours that have no price"] = sum(line.billed.get("", 0) for line in lines)
        others = {name for line in lines for name in line.cost if name.casefold() != budget.currency.casefold()}
        for name in sorted(others):
            amounts[f"{name}, which is another currency"] = sum(line.cost.get(name, 0) for line in lines)
    return [f"{amount:,.1f} {what}" for what, amount in amounts.items() if amount >= 0.05]


def _start(day: int) -> datetime:
    return moment_of(midnight(day, settings.TIME_ZONE))


def _days(budget: Budget, today: int) -> tuple[int, int]:
    """The first day of its current period, and the day after the last."""
    if budget.first_day and budget.last_day:
        return budget.first_day.toordinal(), budget.last_day.toordinal() + 1
    if budget.period == Period.MONTH:
        return month_of(today), next_month(today)
    monday = today - date.fromordinal(today).weekday()
    return (monday, monday + 7) if budget.period == Period.WEEK else (today, today + 1)


def _stale_keys() -> set[Key]:
    providers = [source.provider.pk for source in freshness() if source.stale]
    jobs = Job.objects.filter(provider__in=providers, listed=True, state__in=HOLDING_STATES)
    rows = list(jobs.values_list("provider", "owner", "project").distinct())
    return {(provider, owner) for provider, owner, _ in rows} | {project.casefold() for *_, project in rows}
