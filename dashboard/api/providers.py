"""Providers and their feeds in the API."""

from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Query, Router, Schema, Status

from dashboard.api.actions import ACTION_REPLIES, ParamsIn, Verbs, act, verbs_of_each
from dashboard.api.auth import ApiRequest
from dashboard.api.responses import ListQuery, slice_of
from fleet.models import Action, Provider
from fleet.polling.freshness import Freshness

router = Router(tags=["providers"])


class FeedOut(Schema):
    name: str
    interval: int
    offered: bool
    stale: bool
    succeeded_at: datetime | None
    duration: float | None
    error: str | None
    notices: list[str]


class ProviderOut(Verbs):
    id: int
    name: str
    kind: str
    site: str
    stale: bool
    error: str | None
    paused: bool
    archived: bool
    token_expires_at: datetime | None
    feeds: list[FeedOut]


class ProviderList(Schema):
    items: list[ProviderOut]
    next: str | None


def _describe(request: ApiRequest, provider: Provider) -> dict[str, Any]:
    fresh = Freshness(provider, list(provider.feeds.all())).shown_to(request.auth.sees_everyone)
    private: dict[str, list[str]] = {} if request.auth.sees_everyone else {"notices": []}  # they name jobs
    return {
        **{name: getattr(provider, name) for name in ("id", "name", "kind", "site", "paused", "token_expires_at")},
        **verbs_of_each(request.auth, [provider])[0],
        "stale": fresh.stale,
        "error": fresh.error or None,
        "archived": provider.archived_at is not None,
        "feeds": [{**vars(feed), "stale": feed.stale, "error": feed.error or None, **private} for feed in fresh.feeds],
    }


@router.get("/providers", response=ProviderList)
def list_providers(request: ApiRequest, query: Query[ListQuery]) -> dict[str, Any]:
    providers = Provider.objects.filter(name=query.provider) if query.provider else Provider.objects.all()
    items, cursor = slice_of(providers.prefetch_related("feeds"), query, newest_first=False)
    return {"items": [_describe(request, provider) for provider in items], "next": cursor}


@router.post("/providers/{int:provider_id}/start_server", response=ACTION_REPLIES)
def start_server(request: ApiRequest, provider_id: int, body: ParamsIn) -> Status[Action]:
    return act(request, get_object_or_404(Provider, pk=provider_id), "start_server", body)
