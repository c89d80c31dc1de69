"""Providers and their feeds in the API."""

from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from dashboard.api.actions import ACTION_REPLIES, ParamsIn, Problem, Verbs, act, verbs_of_each
from dashboard.api.auth import ApiRequest, require_admin
from dashboard.api.responses import ListQuery, slice_of
from dashboard.provider_deletion import Losses, losses_of
from fleet import clusters, config, deletion
from fleet.actions.targets import Invalid, Refusal
from fleet.models import Action, Provider
from fleet.polling.freshness import Freshness
from fleet.providers.settings import SettingsError

router = Router(tags=["providers"])


class ProgressOut(Schema):
    stored: int
    total: int = Field(description="The records that have been read so far")
    more: bool = Field(description="Whether more are left to read")


class FeedOut(Schema):
    name: str
    interval: int
    offered: bool
    stale: bool
    succeeded_at: datetime | None
    duration: float | None
    error: str | None
    notices: list[str] = Field(description="Empty except for admins")
    progress: ProgressOut | None = Field(description="While a large poll is being stored")


class ProviderOut(Verbs):
    id: int
    name: str
    kind: str
    site: str
    stale: bool
    error: str | None
    paused: bool
    archived: bool
    same_cluster_as: list[str] = Field(description="The other providers of its cluster or account")
    token_expires_at: datetime | None
    feeds: list[FeedOut]


class ProviderList(Schema):
    items: list[ProviderOut]
    next: str | None


class NameIn(Schema):
    name: str


class DeletionOut(Schema):
    finished: bool = Field(description="If not, a worker does the rest")


def _describe(request: ApiRequest, provider: Provider, every: list[Provider]) -> dict[str, Any]:
    fresh = Freshness(provider, list(provider.feeds.all())).shown_to(admin=request.auth.is_admin)
    return {
        **{name: getattr(provider, name) for name in ("id", "name", "kind", "site", "paused", "token_expires_at")},
        **verbs_of_each(request.auth, [provider])[0],
        "stale": fresh.stale,
        "error": fresh.error or None,
        "archived": provider.archived_at is not None,
        "same_cluster_as": [twin.name for twin in clusters.twins_of(provider, every)],
        "feeds": [
            {**vars(feed), "stale": feed.stale, "error": feed.error or None, "progress": feed.progress}
            for feed in fresh.feeds
        ],
    }


@router.get("/providers", response=ProviderList)
def list_providers(request: ApiRequest, query: Query[ListQuery]) -> dict[str, Any]:
    providers = Provider.objects.filter(name=query.provider) if query.provider else Provider.objects.all()
    items, cursor = slice_of(providers.prefetch_related("feeds"), query, newest_first=False)
    every = list(Provider.objects.only("name", "cluster"))
    return {"items": [_describe(request, provider, every) for provider in items], "next": cursor}


@router.post("/providers/{int:provider_id}/start_server", response=ACTION_REPLIES)
def start_server(request: ApiRequest, provider_id: int, body: ParamsIn) -> Status[Action]:
    return act(request, get_object_or_404(Provider, pk=provider_id), "start_server", body)


def _for_admin(request: ApiRequest, provider_id: int) -> Provider:
    require_admin(request)
    return get_object_or_404(Provider, pk=provider_id)


@router.post("/providers/{int:provider_id}/rename", response={200: ProviderOut, 403: Problem, 422: Problem})
def rename_provider(request: ApiRequest, provider_id: int, body: NameIn) -> dict[str, Any]:
    provider = _for_admin(request, provider_id)
    try:
        config.rename_provider(provider, body.name)
    except SettingsError as error:
        raise Invalid(str(error)) from None
    return _describe(request, provider, list(Provider.objects.only("name", "cluster")))


@router.get("/providers/{int:provider_id}/deletion", response={200: Losses, 403: Problem})
def preview_deletion(request: ApiRequest, provider_id: int) -> Losses:
    """What would go with the provider."""
    return losses_of(_for_admin(request, provider_id))


@router.post("/providers/{int:provider_id}/delete", response={200: DeletionOut, 403: Problem, 409: Problem})
def delete_provider(request: ApiRequest, provider_id: int, body: NameIn) -> dict[str, Any]:
    """For good. Give the provider's name to confirm."""
    provider = _for_admin(request, provider_id)
    if body.name != provider.name:
        raise Refusal("That is not its name, so nothing was deleted.")
    return {"finished": deletion.delete_provider(provider)}
