"""What one reader may know of one person, for their page and the API."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

from django.conf import settings
from django.db.models import Count, F, QuerySet, Sum

from dashboard.accounts.models import User
from dashboard.directory import Directory
from fleet.clusters import once
from fleet.models import Provider, Quota
from fleet.permissions import Actor, Role
from fleet.projects import Project, project_tree
from fleet.providers.reports import JobState
from jobs.failures.kinds import Kind
from jobs.failures.models import Failure
from jobs.filters import filter_jobs, filter_quotas
from jobs.models import Job
from jobs.permissions import named_in
from jobs.usage.budgets import filter_budgets
from jobs.usage.lines import Line
from jobs.usage.models import Budget
from jobs.usage.people import Name, Person
from jobs.usage.periods import midnight, moment_of
from jobs.usage.reports import Report, report
from jobs.usage.selections import Selection

LEAD, COORDINATOR, MEMBER = "lead", "coordinator", "member"


@dataclass
class Involvement:
    name: str  # the project's
    role: str = ""  # empty for someone who has only worked in it
    line: Line | None = None


@dataclass
class _Owner(Actor):
    """Stands for someone who may have no account, to find what counts as theirs."""

    names: list[Name] = field(default_factory=list)

    def names_at(self, provider: Provider) -> set[str]:
        return {name for pk, name in self.names if pk == provider.pk}


class Profile:
    """A lead under privacy gets only what lies in the projects that they lead."""

    def __init__(self, directory: Directory, person: Person, days: Selection) -> None:
        self.directory, self.person, self.days = directory, person, days
        self.reader, self.led = directory.reader, directory.visibility.led
        self.whole, self.names = directory.sees_all_of(person), directory.names_of(person)
        self._owner = _Owner(person.user_id or 0, person.name, Role.RESEARCHER, self.names)
        self._by_state: dict[str, QuerySet[Job]] = {}

    @cached_property
    def account(self) -> User | None:
        return User.objects.filter(pk=self.person.user_id).first() if self.person.user_id else None

    def usage(self, *groupings: str) -> Report:
        selection = replace(self.days, person=self.directory.key_of(self.person))
        return report(selection, "project", *groupings, visibility=self.directory.visibility)

    def involvements(self, usage: Report) -> list[Involvement]:
        """The projects with the most hours first."""
        tree, found = project_tree(), dict[str, Involvement]()
        for project in tree.projects:
            if role := self._role_in(project):
                found[project.key] = Involvement(project.name, role)
        for line in usage.lines["project"]:
            if known := tree.get(line.key):
                found.setdefault(known.key, Involvement(known.name)).line = line
        return sorted(found.values(), key=lambda item: -((item.line and item.line.gpu_hours) or 0))

    def _role_in(self, project: Project) -> str:
        sources = [item for item in project.sources if self.whole or (item.provider_id, item.name) in self.led]
        user_id = self.person.user_id
        if (self.whole or sources) and (user_id in project.named_leads or user_id in project.group_leads):
            return LEAD
        theirs = [(item, name) for item in sources for pk, name in self.names if pk == item.provider_id]
        if any(name in item.coordinators for item, name in theirs):
            return COORDINATOR
        return MEMBER if any(name in item.members for item, name in theirs) else ""

    def _jobs(self, state: str) -> QuerySet[Job]:
        if state not in self._by_state:  # for a lead, making the filter takes a query
            self._by_state[state] = filter_jobs(self.reader, state=state).filter(named_in("owner", self.names))
        return self._by_state[state].all()

    def live_jobs(self) -> QuerySet[Job]:
        return self._jobs("active")

    def live_counts(self) -> dict[str, int]:
        """A row of an array can stand for many waiting tasks."""
        counts = Counter({"running": 0, "waiting": 0})
        for state, tasks in self.live_jobs().values_list("state").annotate(Sum("tasks")):
            counts["waiting" if state == JobState.QUEUED else "running"] += tasks or 0
        return dict(counts)

    def failed_jobs(self) -> QuerySet[Job]:
        edges = (self.days.first.toordinal(), self.days.last.toordinal() + 1)
        since, until = (moment_of(midnight(day, settings.TIME_ZONE)) for day in edges)
        return self._jobs(JobState.FAILED).filter(ended_at__gte=since, ended_at__lt=until)

    def causes(self) -> list[tuple[Kind, int]]:
        """Of their failed jobs, the most frequent first."""
        last = Failure.objects.filter(job__in=self.failed_jobs().values("pk"), ended_at=F("job__ended_at"))
        counted = last.values_list("kind").annotate(count=Count("pk")).order_by("-count", "kind")
        return [(Kind(kind), count) for kind, count in counted]

    def quotas(self) -> list[Quota]:
        """Those that limit something, the fullest first."""
        theirs = filter_quotas(self._owner, mine=True).filter(pk__in=filter_quotas(self.reader).values("pk"))
        quotas = once(theirs, "key").filter(unlimited=False).prefetch_related("provider")
        shown = (quota for quota in quotas if self.whole or (quota.provider_id, quota.project) in self.led)
        return sorted(shown, key=lambda quota: (-(quota.share or 0), quota.pk))

    def budgets(self) -> QuerySet[Budget]:
        """A person's own budget counts all their work, so a lead does not get it."""
        theirs = filter_budgets(self._owner, mine=True).filter(pk__in=filter_budgets(self.reader).values("pk"))
        if self.whole:
            return theirs
        led = {name.casefold() for _, name in self.led}
        return theirs.filter(pk__in=[item.pk for item in theirs if not item.user_id and item.project.casefold() in led])
