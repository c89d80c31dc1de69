"""Quotas and budgets in the API, as one list."""

from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from dashboard.api.actions import ACTION_REPLIES, ParamsIn, Verbs, act, verbs_of_each
from dashboard.api.auth import ApiRequest
from dashboard.api.responses import ListQuery, slice_of
from fleet.clusters import once
from fleet.models import Action
from fleet.polling.freshness import current_feeds
from jobs.filters import filter_quotas
from jobs.usage.budgets import BudgetStatus, budget_statuses, filter_budgets

router = Router(tags=["quotas"])

BUDGETS_FROM = 10**17  # budgets follow the quotas, and a cursor among them is this plus an id


class QuotaOut(Verbs):
    id: int | None = Field(description="Null for a budget")
    provider: str | None = Field(description="Null for a budget, which spans providers")
    key: str
    subject: str
    scope: str
    title: str
    unit: str | None = Field(description="Null where the provider does not publish it")
    limit: float | None = Field(description="Null if it is `unlimited`, or not known")
    unlimited: bool
    used: float | None
    reserved: float | None
    remaining: float | None
    window: str | None
    resets_at: datetime | None
    runs_out_at: datetime | None = Field(description="At the recent rate; null if not known, or not before the reset")
    forecast: float | None = Field(None, description="A budget's use by its reset or end, at the recent rate")
    fair_share: float | None
    details: dict[str, str]
    stale: bool


class QuotaList(Schema):
    items: list[QuotaOut]
    next: str | None


class QuotaQuery(ListQuery):
    q: str = Field("", max_length=200)
    mine: bool = False


@router.get("/quotas", response=QuotaList)
def list_quotas(request: ApiRequest, query: Query[QuotaQuery]) -> dict[str, Any]:
    filters = query.model_dump(exclude={"limit", "cursor"})
    quotas = once(filter_quotas(request.auth, **filters), "key")
    items, cursor = slice_of(quotas.prefetch_related("provider"), query, newest_first=False)
    current = current_feeds()
    described = []
    for quota, verbs in zip(items, verbs_of_each(request.auth, items), strict=True):
        stale = (quota.provider_id, quota.feed) not in current
        described.append(
            {
                **vars(quota),
                **verbs,
                "provider": quota.provider.name,
                "unit": quota.unit or None,
                "window": quota.window or None,
                "remaining": quota.left,
                "runs_out_at": None if stale else quota.runs_out_at,
                "details": quota.details if request.auth.sees_everyone else {},  # they can name its other members
                "stale": stale,
            }
        )
    if cursor is None:
        after, room = max(0, int(query.cursor or 0) - BUDGETS_FROM), query.limit - len(items)
        budgets = budget_statuses(filter_budgets(request.auth, **filters).filter(pk__gt=after)[: room + 1])
        described += map(_as_quota, budgets[:room])
        if len(budgets) > room:
            cursor = str(BUDGETS_FROM + (budgets[room - 1].budget.pk if room else 0))
    return {"items": described, "next": cursor}


def _as_quota(status: BudgetStatus) -> dict[str, Any]:
    budget = status.budget
    return {
        **dict.fromkeys(("id", "provider", "reserved", "fair_share")),
        "actions": [],
        "blocked_actions": {},
        "action_params": {},
        **{name: getattr(budget, name) for name in ("subject", "scope", "limit", "unit")},
        **{name: getattr(status, name) for name in ("used", "stale", "runs_out_at", "forecast")},
        "key": f"budget/{budget.pk}",
        "title": "Budget",
        "unlimited": False,
        "remaining": status.left,
        "window": budget.window if budget.last_day else f"each {budget.period}",
        "resets_at": None if budget.last_day else status.period_end,
        "details": {"Not counted": "; ".join(status.not_counted)} if status.not_counted else {},
    }


@router.post("/quotas/{int:quota_id}/set_quota", response=ACTION_REPLIES)
def set_quota(request: ApiRequest, quota_id: int, body: ParamsIn) -> Status[Action]:
    return act(request, get_object_or_404(filter_quotas(request.auth), pk=quota_id), "set_quota", body)


@router.post("/quotas/{int:quota_id}/set_cycle", response=ACTION_REPLIES)
def set_cycle(request: ApiRequest, quota_id: int, body: ParamsIn) -> Status[Action]:
    return act(request, get_object_or_404(filter_quotas(request.auth), pk=quota_id), "set_cycle", body)
