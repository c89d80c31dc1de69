"""The list of quotas and budgets, and their rows on the overview and the wall."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.db.models import F, QuerySet
from django.http import HttpResponse

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context, Fragment, live_view
from dashboard.pagination import flag, page_of, parameters, provider_names
from dashboard.project_links import project_link
from dashboard.tables import Row, list_rows
from fleet.clusters import once
from fleet.models import Feed, Quota
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.sorting import Sort, alphabetical
from jobs.filters import filter_quotas
from jobs.usage.budgets import BudgetStatus, budget_statuses, filter_budgets
from jobs.usage.models import Budget

PAGE_SIZE = 100
OWN_SHOWN = 6
BUDGETS_SHOWN = 10
NEARLY_SPENT = 0.8
SORTS = {name: Sort(alphabetical(name)) for name in ("subject", "title")} | {"provider": Sort(F("provider__name"))}


class Bar(NamedTuple):
    """It fills as the limit is used up. Its parts are in thousandths."""

    used: int
    reserved: int
    left: int
    percent: int  # that is filled, for its label: 100 only when all is spent, and more when overspent

    @property
    def filled_with(self) -> str:
        return "used or reserved" if self.reserved else "used"


@dataclass(frozen=True)
class QuotaRow(Row):
    item: Quota
    feed: Feed | None
    tone: str
    bar: Bar | None

    @property
    def stale(self) -> bool:
        return self.feed is None or self.feed.stale or not self.feed.offered


@dataclass(frozen=True)
class BudgetRow:
    item: BudgetStatus
    tone: str
    bar: Bar | None
    is_budget = True


def budget_rows(budgets: QuerySet[Budget]) -> list[BudgetRow]:
    """The fullest first."""
    found = sorted(budget_statuses(budgets), key=lambda item: -(item.share or 0))
    return [BudgetRow(item, *_bar(item, item.budget.limit)) for item in found]


def quota_rows(quotas: Sequence[Quota], sources: list[Freshness]) -> list[QuotaRow]:
    feeds = {(feed.provider_id, feed.name): feed for source in sources for feed in source.feeds}
    return [
        QuotaRow(quota.as_shown(), row.under_way, feeds.get((quota.provider_id, quota.feed)), *_bar(quota, quota.limit))
        for quota, row in zip(quotas, list_rows(quotas), strict=True)
    ]


def _bar(quota: Quota | BudgetStatus, limit: float | None) -> tuple[str, Bar | None]:
    if quota.share is None or not limit:
        return "", None
    used = max(0, min(1000, round(1000 * (quota.used or 0) / limit)))
    taken = max(used, min(1000, round(1000 * quota.share)))
    tone = "spent" if quota.share >= 1 else "nearly" if quota.share >= NEARLY_SPENT else "used"
    return tone, Bar(used, taken - used, 1000 - taken, int(min(999, 100 * quota.share + 1e-9)))


def own_quotas(actor: Actor, sources: list[Freshness]) -> list[BudgetRow | QuotaRow]:
    """Their budgets, and the fullest of the quotas that limit something."""
    quotas = once(filter_quotas(actor, mine=True), "key").filter(unlimited=False).prefetch_related("provider")
    fullest = sorted(quotas, key=lambda quota: (-(quota.share or 0), quota.pk))[:OWN_SHOWN]
    return [*budget_rows(filter_budgets(actor, mine=True))[:OWN_SHOWN], *quota_rows(fullest, sources)]


def _link_to_project(actor: Actor, quota: Quota) -> str:
    """Only where the quota is the project's own, and not one member's in it."""
    known = actor.sees_everyone or (quota.provider_id, quota.project) in actor.reach
    return project_link(quota.project, known=known) if quota.subject == quota.project else ""


def quota_list(request: SignedInRequest) -> HttpResponse:
    given = parameters(request, "q", "provider")
    flags = {"mine": flag(request, "mine")}

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        quotas = once(filter_quotas(actor, q=given["q"], provider=given["provider"], mine=flags["mine"]), "key")
        page = page_of(request, quotas.prefetch_related("provider"), SORTS, "provider", PAGE_SIZE)
        rows = quota_rows(page.rows, sources)
        budgets = budget_rows(filter_budgets(actor, q=given["q"], provider=given["provider"], mine=flags["mine"]))
        return {
            "budgets": budgets if request.GET.get("budgets") == "all" else budgets[:BUDGETS_SHOWN],
            "budget_count": len(budgets),
            "page": page,
            "rows": rows,
            "rows_with_links": [(row, _link_to_project(actor, row.item)) for row in rows],
            "filtered": any(given.values()) or flags["mine"],
            "fair_shares": any(quota.fair_share is not None for quota in page.rows),
            "failing_feeds": [
                feed for item in sources for feed in item.feeds if feed.name == "quotas" and feed.failures
            ],
        }

    def frame() -> Context:
        return {"given": given, "flags": flags, "providers": provider_names()}

    common = request.user.sees_everyone and not flags["mine"]
    return live_view(request, "quotas/list", Fragment(["quotas", "actions"], content, common), frame)
