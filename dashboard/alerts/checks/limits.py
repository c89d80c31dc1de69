"""Quotas and budgets. One alert for each, which grows graver as it fills."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property

from django.db.models import Q

from dashboard.alerts.checks.findings import Finding, Findings, Standing, Unknown
from dashboard.alerts.models import Alert, Severity
from dashboard.alerts.rules import Setting
from dashboard.alerts.scene import Scene
from dashboard.links import link
from fleet.models import Quota
from fleet.providers.reports import LIVE_STATES
from jobs.models import Job
from jobs.usage.budgets import budget_statuses

MARGIN = 0.95  # of a threshold: an alert that has reached it stays until use falls below this
ACTIVE_WITHIN = timedelta(days=7)


def _severity(share: float, setting: Setting, alert: Alert | None, *, runs_out: bool = True) -> Severity | None:
    """A limit on what is held at once does not run out: to reach it is to use what one was given."""
    percent, now = round(100 * share, 6), alert.severity if alert else ""
    if runs_out and percent >= setting.values["full_at"] * (MARGIN if now == Severity.CRITICAL else 1):
        return Severity.CRITICAL
    return Severity.WARNING if percent >= setting.values["warn_at"] * (MARGIN if now else 1) else None


def _percent(share: float) -> str:
    return f"{int(round(100 * share, 6)):,}%"  # rounded down, so that 99.6% is not called full


class _Members:
    """Who works in which project."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    @cached_property
    def _by_project(self) -> dict[str, set[tuple[int, str]]]:
        found = defaultdict(set)
        for active in (Q(state__in=LIVE_STATES), Q(ended_at__gt=self.scene.now - ACTIVE_WITHIN)):
            rows = Job.objects.filter(active).values_list("project", "provider", "owner").distinct()
            for project, provider_id, owner in rows:
                found[project].add((provider_id, owner))
        return found

    def people(self, names: Iterable[tuple[int, str]]) -> list[int]:
        scene = self.scene
        users = (scene.audience.owner(scene.provider(pk), name) for pk, name in names if pk in scene.sources)
        return sorted({user.pk for user in users if user})

    def of(self, project: str, provider_id: int | None = None) -> list[int]:
        return self.people(item for item in self._by_project[project] if provider_id in (None, item[0]))


def _is_news(severity: Severity, alert: Alert | None) -> bool:
    """Its people are looked up only then, since that reads a week of jobs."""
    return alert is None or alert.untold or alert.raised_at is None or alert.severity != severity


def full_quotas(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    members = _Members(scene)
    for quota in Quota.objects.filter(provider__in=scene.current, unlimited=False).defer("trail", "details", "ref"):
        key, share, runs_out = str(quota.pk), quota.share, quota.accumulates or bool(quota.window)
        if share is None or (quota.provider_id, quota.feed) not in scene.feeds:
            yield Unknown(key)
        elif severity := _severity(share, setting, standing.get(key), runs_out=runs_out):
            name = scene.provider(quota.provider_id).name
            people = members.people((quota.provider_id, member) for member in quota.members)
            if quota.project and not quota.members and _is_news(severity, standing.get(key)):
                people = members.of(quota.project, quota.provider_id)
            taken = (quota.used or 0) + (quota.reserved or 0)
            detail = f"{_figure(taken)} of {_figure(quota.limit or 0)} {quota.unit}".strip() + " used or reserved."
            yield Finding(
                key=key,
                severity=severity,
                title=f"Quota at {_percent(share)}: {quota} on {name}",
                anonymous_title=f"A quota on {name} is at {_percent(share)}",
                detail=detail,
                anonymous_detail=detail,
                path=link("quotas", provider=name, q=quota.key),
                provider_id=quota.provider_id,
                people=people,
            )


def spent_budgets(scene: Scene, setting: Setting, standing: Standing) -> Findings:
    members = _Members(scene)
    for budget in budget_statuses():
        # Each period starts afresh, and so does a budget that is given to someone else.
        key = f"{budget.pk} {budget.period_start:%Y-%m-%d} {budget.period} {budget.scope} "
        key = f"{key}{budget.user_id or budget.subject}"[:255]
        if severity := _severity(budget.share, setting, standing.get(key)):
            people = [budget.user_id] if budget.user_id else []
            if not people and _is_news(severity, standing.get(key)):
                people = members.of(budget.subject)
            detail = f"{_figure(budget.used)} of {_figure(budget.limit)} GPU-hours used. A budget stops nothing."
            yield Finding(
                key=key,
                severity=severity,
                title=f"Budget at {_percent(budget.share)}: {budget.scope} {budget.subject}, this {budget.period}",
                anonymous_title=f"A budget is at {_percent(budget.share)}",
                detail=detail,
                anonymous_detail=detail,
                path=link("quotas", q=budget.subject),
                people=people,
            )
        elif budget.stale:  # what it has used is at least this much
            yield Unknown(key)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:,.2f}".rstrip("0").rstrip(".")
