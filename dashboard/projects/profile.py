"""All that one reader is told about one project over some days, on its page and in the API."""

from datetime import date, timedelta
from functools import cached_property
from typing import NamedTuple

from dashboard.projects.access import Access
from dashboard.projects.allocations import Allocation, allocations_binding
from dashboard.projects.figures import Loads, loads_for, recent_report
from dashboard.statements import seen_by
from fleet.cache import shared
from fleet.polling.freshness import Freshness
from fleet.projects import TOPIC, Project
from jobs.usage import statements, waste
from jobs.usage.lines import Line
from jobs.usage.models import Statement, StatementLine
from jobs.usage.people import Person
from jobs.usage.reports import Report, report
from jobs.usage.selections import Selection

MAX_DAILY_BARS = 92
MONTHS_SHOWN = 6

_recent_lines = shared(TOPIC)(statements.lines_by_month)


class Member(NamedTuple):
    label: str
    person: Person | None  # None for jobs with no owner
    line: Line | None  # None if nothing of theirs ran or waited in these days
    is_member: bool  # False for someone who only has usage in it


class Waste(NamedTuple):
    idle_gpu_hours: float | None  # None if nothing was measured
    idle_cost: dict[str, float]
    failed_gpu_hours: float
    idlest: list[waste.IdleRun]


class Month(NamedTuple):
    first_day: date
    closed: bool
    lines: list[StatementLine]

    @property
    def gpu_hours(self) -> float:
        return float(sum(line.gpu_hours for line in self.lines))

    @property
    def cost(self) -> dict[str, float]:
        return {currency: float(cost) for currency, cost in statements.cost_of(self.lines).items()}


class Profile:
    def __init__(
        self, access: Access, project: Project, days: Selection, sources: list[Freshness], *, recent: bool = False
    ) -> None:
        """With `recent`, what is added up from the ledger may be a minute old."""
        self.access, self.project, self.sources, self.recent = access, project, sources, recent
        self.days = Selection(days.first, days.last, project=project.name)
        self.step = "day" if (days.last - days.first).days < MAX_DAILY_BARS else "month"

    @cached_property
    def usage(self) -> Report:
        """It can raise NotReady."""
        groupings = ("owner", "model", self.step, *(["project"] if self.project.children else []))
        return (recent_report if self.recent else report)(self.days, *groupings, visibility=self.access.visibility)

    @cached_property
    def loads(self) -> dict[Project, Loads]:
        return loads_for(self.access)

    def members(self) -> list[Member]:
        """With everyone else who has usage in it, the most GPU-hours first."""
        usage, members = self.usage, self.access.members(self.project)
        used = [(usage.people.get(line.key), line) for line in usage.lines["owner"]]
        labels = self.access.labels(members.union(usage.people.values()))
        rest = sorted(members.difference(usage.people.values()), key=lambda person: labels[person].casefold())
        return [
            *(Member(labels[person] if person else line.key, person, line, person in members) for person, line in used),
            *(Member(labels[person], person, None, True) for person in rest),
        ]

    def waste(self) -> Waste:
        """Idle hours cost what the project paid on average for an hour of their model."""
        cost: dict[str, float] = {}
        for line in self.usage.lines["model"]:
            if line.idle_gpu_hours and (billed := line.billed_gpu_hours):
                for currency, paid in line.cost.items():
                    cost[currency] = cost.get(currency, 0) + paid * min(1, line.idle_gpu_hours / billed)
        total = self.usage.total
        scope = (self.project.reach, self.days.first, self.days.last, self.access.visibility)
        idlest = waste.idlest_runs(*scope) if total.idle_gpu_hours else []
        return Waste(total.idle_gpu_hours, cost, waste.failed_gpu_hours(*scope), idlest)

    @cached_property
    def allocations(self) -> list[Allocation]:
        return allocations_binding(self.access, self.project, self.sources, self.recent)

    @property
    def most_pressing(self) -> Allocation | None:
        return min(self.allocations, key=lambda allocation: allocation.urgency, default=None)

    def statements(self) -> list[Month]:
        """The latest first, without the months in which it has no line."""
        months = [statements.open_month()]
        while len(months) < MONTHS_SHOWN:
            months.append((months[-1] - timedelta(days=1)).replace(day=1))
        closed = set(Statement.objects.filter(month__in=months).values_list("month", flat=True))
        read = _recent_lines if self.recent else statements.lines_by_month
        lines = read(self.project, tuple(months), seen_by(self.access.reader))
        return [Month(month, month in closed, lines[month]) for month in months if lines.get(month)]
