from django.http import HttpResponse

from dashboard.accounts.access import SignedInRequest
from dashboard.pages.listing import page_of, parameters, provider_names, whole_number
from dashboard.pages.live import Context, live_view
from fleet.freshness import Freshness
from fleet.models import ActionState
from fleet.search import filter_actions
from jobs.privacy import visible_actions

PAGE_SIZE = 50


def action_list(request: SignedInRequest) -> HttpResponse:
    given = parameters(request, "q", "state", "provider", "verb", "actor")

    def content(sources: list[Freshness]) -> Context:
        actions = filter_actions(visible_actions(request.user.as_actor()), **given).prefetch_related("provider")
        return {"page": page_of(request, actions, {"requested": "pk"}, "-requested", PAGE_SIZE, indexed=["pk"])}

    def frame() -> Context:
        extra = {name: given[name] for name in ("verb", "actor") if given[name]}
        return {"given": given, "states": ActionState.values, "providers": provider_names(), "extra": extra}

    return live_view(request, "actions/list", ["actions"], content, frame)


def outcome(request: SignedInRequest) -> HttpResponse:
    """The live part of what follows a confirmation."""
    ids = [pk for pk in map(whole_number, request.GET.getlist("id")) if pk]

    def content(sources: list[Freshness]) -> Context:
        return {"actions": visible_actions(request.user.as_actor()).filter(pk__in=ids).order_by("pk")}

    return live_view(request, "actions/outcome", ["actions"], content, urgent=True)
