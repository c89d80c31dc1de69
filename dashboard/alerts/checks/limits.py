"""Quotas and budgets. One alert for each, whose severity rises as it fills."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import cache, cached_property

from django.db.models import Count, Q

from dashboard.alerts.checks.findings import (
    Detail,
    Finding,
    Findings,
    Unknown,
    Unresolved,
)
from dashboard.alerts.context import EvaluationContext
from dashboard.alerts.models import Alert, RuleSettings, Severity
from dashboard.links import link
from fleet.clusters import once
from fleet.models import Quota
from fleet.permissions import Leadership
from fleet.projects import Project
from fleet.providers.reports import LIVE_STATES, JobState
from jobs.models import Job
from jobs.usage.budgets import budget_statuses

LIMIT_MARGIN = 0.95  # of a threshold: an alert that has reached it stays until use falls below this
ACTIVE_WITHIN = timedelta(days=7)


def _limit_severity(share: float, rule: RuleSettings, alert: Alert | None, *, runs_out: bool = True) -> Severity | None:
    """A limit on what is held at once does not run out: to reach it is to use what one was given."""
    percent, now = round(100 * share, 6), alert.severity if alert else ""
    if runs_out and percent >= rule.values["full_at"] * (LIMIT_MARGIN if now == Severity.CRITICAL else 1):
        return Severity.CRITICAL
    return Severity.WARNING if percent >= rule.values["warn_at"] * (LIMIT_MARGIN if now else 1) else None


def _percent(share: float) -> str:
    return f"{int(round(100 * share, 6)):,}%"  # rounded down, so that 99.6% is not called full


class _Members:
    """Who works in which project."""

    def __init__(self, context: EvaluationContext) -> None:
        self.context = context

    @cached_property
    def _by_project(self) -> dict[str, set[tuple[int, str]]]:
        found = defaultdict(set)
        for active in (Q(state__in=LIVE_STATES), Q(ended_at__gt=self.context.now - ACTIVE_WITHIN)):
            rows = Job.objects.filter(active).values_list("project", "provider", "owner").distinct()
            for project, provider_id, owner in rows:
                found[project].add((provider_id, owner))
        return found

    def people(self, names: Iterable[tuple[int, str]]) -> list[int]:
        context = self.context
        users = (context.audience.owner(context.provider(pk), name) for pk, name in names if pk in context.sources)
        return sorted({user.pk for user in users if user})

    def of(self, project: str, provider_id: int | None = None) -> list[int]:
        return self.people(item for item in self._by_project[project] if provider_id in (None, item[0]))

    def of_joined(self, name: str, project: Project | None) -> list[int]:
        """Under any of its names. Those who work only below it may not see its budget."""
        keys = project.keys if project else {name.casefold()}
        return self.people(item for its, names in self._by_project.items() if its.casefold() in keys for item in names)

    def leads(self, project: Project) -> list[int]:
        line, users = list(project.line()), self.context.audience.users
        ids = {pk for above in line for pk in above.named_leads | above.group_leads}
        sources = (source for above in line for source in above.sources)
        ids.update(self.people((source.provider_id, name) for source in sources for name in source.coordinators))
        admitted = (users[pk] for pk in ids if pk in users and not users[pk].sso_refused)
        return [user.pk for user in admitted if user.as_actor().leadership(project) is Leadership.WHOLE]


def _will_notify(severity: Severity, alert: Alert | None) -> bool:
    """A project's members are looked up only for a notification, since that reads a week of jobs."""
    return alert is None or alert.untold or alert.raised_at is None or alert.severity != severity


def _gpus_held_back() -> Mapping[tuple[int, str], int | None]:
    """By provider and quota: what the jobs that wait for it ask for."""
    found: dict[tuple[int, str], int | None] = defaultdict(int)
    waiting = Job.objects.filter(state=JobState.QUEUED).exclude(waits_on="")
    sizes = waiting.values_list("provider", "waits_on", "gpus", "tasks").annotate(Count("pk"))
    for provider_id, key, gpus, tasks, rows in sizes:
        so_far = found[provider_id, key]
        found[provider_id, key] = (
            None if so_far is None or gpus is None or tasks is None else so_far + gpus * tasks * rows
        )
    return found


def full_quotas(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    members, held_back = _Members(context), cache(_gpus_held_back)
    quotas = once(Quota.objects.filter(provider__in=context.current, unlimited=False), "key")
    for quota in quotas.defer("trail", "details", "ref"):
        key, share, runs_out = str(quota.pk), quota.share, quota.accumulates or bool(quota.window)
        if share is None or (quota.provider_id, quota.feed) not in context.feeds:
            yield Unknown(key)
        elif severity := _limit_severity(share, rule, unresolved.get(key), runs_out=runs_out):
            name = context.provider(quota.provider_id).name
            people = members.people((quota.provider_id, member) for member in quota.members)
            if quota.project and not quota.members and _will_notify(severity, unresolved.get(key)):
                people = members.of(quota.project, quota.provider_id)
            shown = quota.as_shown()
            taken = (shown.used or 0) + (shown.reserved or 0)
            detail = f"{_figure(taken)} of {_figure(shown.limit or 0)} {shown.unit}".strip() + " used or reserved."
            yield Finding(
                key=key,
                severity=severity,
                title=f"Quota at {_percent(share)}: {quota} on {name}",
                anonymous_title=f"A quota on {name} is at {_percent(share)}",
                detail=Detail(detail),
                anonymous_detail=detail,
                path=link("quotas", provider=name, q=quota.key),
                provider_id=quota.provider_id,
                gpus=held_back()[quota.provider_id, quota.key],
                people=people,
            )


def spent_budgets(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    members = _Members(context)
    for status in budget_statuses():
        budget, share = status.budget, status.share
        # Each period starts afresh, and so does a budget that is given to someone else or gets another unit.
        key = f"{budget.pk} {status.period_start:%Y-%m-%d} {budget.period}{budget.currency} {budget.scope} "
        key = f"{key}{budget.user_id or budget.subject}"[:255]
        if share is not None and (severity := _limit_severity(share, rule, unresolved.get(key))):
            people, leads = [budget.user_id] if budget.user_id else [], []
            if not people and _will_notify(severity, unresolved.get(key)):
                people = members.of_joined(budget.subject, status.project)
                leads = members.leads(status.project) if status.project else []
            amounts = (status.used or 0, budget.limit)
            used, limit = (f"{value:,.2f}" if budget.currency else _figure(value) for value in amounts)
            detail = (
                f"{used} of {limit} {budget.unit} {'spent' if budget.currency else 'used'}. A budget stops nothing."
            )
            period = budget.window if budget.last_day else f"this {budget.period}"
            yield Finding(
                key=key,
                severity=severity,
                title=f"Budget at {_percent(share)}: {budget.scope} {budget.subject}, {period}",
                anonymous_title=f"A budget is at {_percent(share)}",
                detail=Detail(detail),
                anonymous_detail=detail,
                path=link("quotas", q=budget.subject),
                gpus=0,  # it stops nothing
                people=people,
                leads=leads,
            )
        elif status.stale or share is None:  # what it has used is at least this much
            yield Unknown(key)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:,.2f}".rstrip("0").rstrip(".")
