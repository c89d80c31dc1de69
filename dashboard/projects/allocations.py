"""What a project may spend, and whether that lasts: its budgets, and the providers' limits on GPU time."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cached_property
from typing import Any

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from dashboard.charts import round_bound
from dashboard.projects.access import Access
from dashboard.projects.figures import recent_report
from dashboard.views.quotas import BudgetRow, QuotaRow, budget_rows, quota_rows
from fleet.cache import shared
from fleet.clusters import once
from fleet.models import Quota
from fleet.models.quotas import SHORTEST_TRAIL
from fleet.polling.freshness import Freshness
from fleet.projects import TOPIC, Project
from jobs.filters import OF_THE_WHOLE, filter_quotas, quotas_above
from jobs.usage.budgets import BudgetStatus, filter_budgets, of_projects
from jobs.usage.lines import Line
from jobs.usage.models import Budget
from jobs.usage.periods import midnight, next_month
from jobs.usage.selections import Selection

MAX_DAILY_POINTS = 62  # a longer budget is drawn month by month
WIDTH = 1000
STATES = ("spent", "runs out", "unknown", "lasts")  # the most pressing first

Point = tuple[float, float]  # an epoch, and what is left then


@dataclass(frozen=True)
class Allocation:
    project: Project
    row: BudgetRow | QuotaRow
    title: str
    unit: str
    limit: float
    ends_at: datetime | None  # or is reset
    can_forecast: bool

    @property
    def is_budget(self) -> bool:
        return isinstance(self.row, BudgetRow)

    @property
    def id(self) -> int:
        return self.row.item.budget.pk if isinstance(self.row, BudgetRow) else self.row.item.pk

    @property
    def used(self) -> float | None:
        return self.row.item.used

    @property
    def left(self) -> float | None:
        return self.row.item.left

    @cached_property
    def runs_out_at(self) -> datetime | None:
        return self.row.item.runs_out_at if self.can_forecast else None

    @property
    def state(self) -> str:
        if self.left is not None and self.left <= 0:
            return "spent"
        return "runs out" if self.runs_out_at else "lasts" if self.can_forecast else "unknown"

    @property
    def urgency(self) -> tuple[int, float, float]:
        """The most pressing sorts first. One that is nearly spent and has no forecast may run out at any moment."""
        rank = 0 if self.state == "unknown" and self.row.tone == "nearly" else STATES.index(self.state)
        return rank, self.runs_out_at.timestamp() if self.runs_out_at else 0, -(self.row.item.share or 0)


def allocations_of(
    access: Access, projects: Collection[Project], sources: list[Freshness], *, recent: bool = False
) -> dict[Project, list[Allocation]]:
    """Those that are set on each, the most pressing first. With `recent`, the use of a budget may be a minute old."""
    found = defaultdict(list)
    for item in _allocations(access, projects, _set_on(projects), sources, recent):
        found[item.project].append(item)
    return dict(found)


def allocations_binding(access: Access, project: Project, sources: list[Freshness], recent: bool) -> list[Allocation]:
    """Its own, the most pressing first, and then those above it, which it also draws on."""
    line = list(project.line())
    found = _allocations(access, line, _set_on([project]) | quotas_above(project.sources), sources, recent)
    return sorted(found, key=lambda item: line.index(item.project) if item.project in line else len(line))


def _allocations(
    access: Access, with_budgets: Collection[Project], of_quotas: Q, sources: list[Freshness], recent: bool
) -> list[Allocation]:
    chosen, found = of_projects(filter_budgets(access.reader), with_budgets), []
    for row in _recent_budget_rows(tuple(chosen.values_list())) if recent else budget_rows(chosen):
        status, budget = row.item, row.item.budget
        if project := access.tree.get(budget.project):
            title = f"Budget until {budget.last_day:%-d %b %Y}" if budget.last_day else f"Budget {budget.window}"
            about = (budget.unit, budget.limit, status.period_end, status.forecast is not None)
            found.append(Allocation(project, row, title, *about))
    limits = _quotas(access, of_quotas).filter(OF_THE_WHOLE, accumulates=True, limit__isnull=False)
    for item in quota_rows(list(limits), sources):
        quota = item.item
        if project := access.tree.get(quota.project):
            watched = timezone.now().timestamp() - quota.trail[0][0] if quota.trail else 0
            known = not item.stale and quota.left is not None and watched >= SHORTEST_TRAIL
            title = f"{quota.title} on {quota.provider.name}"
            found.append(Allocation(project, item, title, quota.unit, quota.limit or 0, quota.resets_at, known))
    return sorted(found, key=lambda allocation: allocation.urgency)


def quotas_within(access: Access, project: Project) -> QuerySet[Quota]:
    """Its own and its members', and those that the accounts above it have as a whole."""
    return _quotas(access, _set_on([project]) | quotas_above(project.sources))


def _set_on(projects: Collection[Project]) -> Q:
    return Q(project__among={source.name for project in projects for source in project.sources})


def _quotas(access: Access, which: Q) -> QuerySet[Quota]:
    quotas = filter_quotas(access.reader).filter(which, unlimited=False)
    return once(quotas, "key").prefetch_related("provider").order_by("pk")


@shared(TOPIC)
def _recent_budget_rows(stored: tuple[tuple[Any, ...], ...]) -> list[BudgetRow]:
    """`stored` is the budgets' values, each with its id first, so that a change to one shows at once."""
    return budget_rows(Budget.objects.filter(pk__among={values[0] for values in stored}).order_by("pk"))


@dataclass(frozen=True)
class BurnDown:
    """What was left of an allocation over time, and where the recent rate leads."""

    allocation: Allocation
    past: Sequence[Point]
    ahead: Point | None
    end: float
    even: bool  # it has a period, over which an even pace can be drawn

    @property
    def title(self) -> str:
        return f"{self.allocation.unit} left"

    @property
    def start(self) -> int:
        return int(self.past[0][0])

    @property
    def span(self) -> int:
        return max(1, int(self.end) - self.start)

    @cached_property
    def top(self) -> float:
        return round_bound(max(self.allocation.limit, *(left for _, left in self.past), 1))

    @property
    def levels(self) -> list[str]:
        scale, suffix = (1e6, "M") if self.top >= 2e6 else (1e3, "k") if self.top >= 2e4 else (1, "")
        return [f"{self.top / scale:,g}{suffix}", f"{self.top / scale / 2:,g}{suffix}", "0"]

    @property
    def paths(self) -> dict[str, str]:
        """By CSS class."""
        lines = {
            "even": [(self.start, self.allocation.limit), (self.end, 0)] if self.even else [],
            "ahead": [self.past[-1], self.ahead] if self.ahead else [],
            "past": self.past,
        }
        return {f"burn-{css}": "M" + "L".join(map(self._place, points)) for css, points in lines.items() if points}

    def _place(self, point: Point) -> str:
        return f"{WIDTH * (point[0] - self.start) / self.span:.1f} {100 - 100 * max(0, point[1]) / self.top:.1f}"

    @property
    def readout(self) -> str:
        """For static/js/charts.js."""
        points, zone = [*self.past, *filter(None, [self.ahead])], timezone.get_current_timezone()
        names = [f"{datetime.fromtimestamp(at, zone):%-d %b %Y, %H:%M %Z}" for at, _ in points]
        names[-1] += ", at the recent rate" if self.ahead else ""
        places = [round((at - self.start) / self.span, 4) for at, _ in points]
        lines = [["burn-past", self.title, [f"{max(0, left):,.1f}" for _, left in points]]]
        return json.dumps({"names": names, "places": places, "lines": lines}, separators=(",", ":"))


def burn_down(allocation: Allocation) -> BurnDown | None:
    """None if too little is known. It shows everyone's use, so it is for those who see the whole project."""
    if allocation.left is None or not allocation.limit:
        return None
    item = allocation.row.item
    chart = _of_budget(allocation, item) if isinstance(item, BudgetStatus) else _of_quota(allocation, item)
    if chart and allocation.runs_out_at:
        at = allocation.runs_out_at.timestamp()
        return replace(chart, ahead=(at, 0), end=max(chart.end, at))
    return chart


def _of_budget(allocation: Allocation, status: BudgetStatus) -> BurnDown:
    now, first, today = timezone.now().timestamp(), timezone.localdate(status.period_start), timezone.localdate()
    step = "day" if today - first < timedelta(days=MAX_DAILY_POINTS) else "month"
    lines = recent_report(Selection(first, today, project=allocation.project.name), step).lines[step]
    spent = {line.key: _amount(line, status.budget.currency) for line in lines}
    day, left, past = first.toordinal(), allocation.limit, []
    while (at := midnight(day, settings.TIME_ZONE) / 1000) < now:
        past.append((at, left))
        left -= spent.get(str(date.fromordinal(day))[: 10 if step == "day" else 7], 0)
        day = day + 1 if step == "day" else next_month(day)
    past.append((now, allocation.limit - (status.used or 0)))
    end = status.period_end.timestamp()
    ahead = (end, allocation.limit - status.forecast) if status.forecast is not None and status.left else None
    return BurnDown(allocation, past, ahead, end, even=True)


def _amount(line: Line, currency: str) -> float:
    if not currency:
        return line.billed_gpu_hours
    return sum(cost for name, cost in line.cost.items() if name.casefold() == currency.casefold())


def _of_quota(allocation: Allocation, quota: Quota) -> BurnDown | None:
    """A provider gives no history, so this has only the last few days that were watched."""
    if not allocation.can_forecast or quota.left is None or quota.spent is None:
        return None
    now = timezone.now().timestamp()
    past = [(at, quota.left + quota.spent - spent) for at, spent in quota.trail if at < now]
    return BurnDown(allocation, [*past, (now, quota.left)], None, now, even=False)
