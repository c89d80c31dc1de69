from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from dashboard.api.actions import ACTION_REPLIES, ParamsIn, Verbs, act, verbs
from dashboard.api.auth import ApiRequest
from dashboard.api.paging import ListQuery, slice_of
from fleet.freshness import current_feeds
from fleet.models import Action, Quota
from jobs.quotas import filter_quotas

router = Router(tags=["quotas"])


class QuotaOut(Verbs):
    id: int
    provider: str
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
    quotas = filter_quotas(request.auth, **query.model_dump(exclude={"limit", "cursor"}))
    items, cursor = slice_of(quotas.prefetch_related("provider"), query, newest_first=False)
    current = current_feeds()
    described = []
    for quota in items:
        stale = (quota.provider_id, quota.feed) not in current
        described.append(
            {
                **vars(quota),
                **verbs(request.auth, quota),
                "provider": quota.provider.name,
                "unit": quota.unit or None,
                "window": quota.window or None,
                "remaining": quota.left,
                "runs_out_at": None if stale else quota.runs_out_at,
                "stale": stale,
            }
        )
    return {"items": described, "next": cursor}


@router.post("/quotas/{int:quota_id}/set_quota", response=ACTION_REPLIES)
def set_quota(request: ApiRequest, quota_id: int, body: ParamsIn) -> Status[Action]:
    return act(request, get_object_or_404(Quota, pk=quota_id), "set_quota", body)


@router.post("/quotas/{int:quota_id}/set_cycle", response=ACTION_REPLIES)
def set_cycle(request: ApiRequest, quota_id: int, body: ParamsIn) -> Status[Action]:
    return act(request, get_object_or_404(Quota, pk=quota_id), "set_cycle", body)
