"""Asking for GPUs, the list of such requests, and the page on which an operator decides."""

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts.models import RequestState, format_time
from dashboard.live import Context, Fragment, live_view
from dashboard.reservation_requests import decisions
from dashboard.reservation_requests.forms import AskForm, DecisionForm
from dashboard.reservation_requests.models import TOPIC, ReservationRequest, visible_requests
from dashboard.reservation_requests.nodes import TooFew, choices_for, gpus_by_node, snippet_for
from dashboard.reservation_requests.use import earlier_use, use_by_request
from dashboard.reservations.effect import preview
from dashboard.reservations.forms import wall_clock
from dashboard.reservations.views import effect_context, sources_of
from fleet import reservations
from fleet.actions.targets import Forbidden, Refusal
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.utils import hostlist

PENDING_SHOWN, EARLIER_SHOWN = 200, 50
TOPICS = (TOPIC, "actions", "nodes")


@require_safe
def request_list(request: SignedInRequest) -> HttpResponse:
    def content(actor: Actor, sources: list[Freshness]) -> Context:
        rows = visible_requests(actor).prefetch_related("provider", "reservation")
        earlier = list(rows.exclude(state=RequestState.PENDING).order_by("-decided_at", "-pk")[:EARLIER_SHOWN])
        use = use_by_request(earlier)
        return {
            "pending": rows.filter(state=RequestState.PENDING).order_by("starts_at", "pk")[:PENDING_SHOWN],
            "earlier": [(item, use.get(item.pk)) for item in earlier],
        }

    return live_view(request, "reservation_requests/list", Fragment(TOPICS, content))


@require_http_methods(["GET", "POST"])
def ask(request: SignedInRequest) -> HttpResponse:
    actor = request.user.as_actor()
    if not actor.can_act:
        raise PermissionDenied("Viewers cannot ask for GPUs.")
    form = AskForm(choices_for(actor), request.POST if request.method == "POST" else None)
    if form.is_valid():
        given = form.cleaned_data
        asked = (given[name] for name in ("gpus", "starts_at", "ends_at", "reason", "project"))
        try:
            return redirect("reservation_request", decisions.ask(actor, form.choices[given["kind"]], *asked).pk)
        except Refusal as refusal:
            form.refuse(refusal)
    return render(request, "reservation_requests/ask.html", {"form": form}, status=422 if form.is_bound else 200)


@require_safe
def request_page(request: SignedInRequest, pk: int) -> HttpResponse:
    get_object_or_404(visible_requests(request.user.as_actor()), pk=pk)

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        item = get_object_or_404(visible_requests(actor), pk=pk)
        row = item.reservation if item.reservation and item.reservation.confirmed else None
        return _described(item) | {
            "row": row,
            "kept": row and decisions.span(row),
            "use": use_by_request([item]).get(pk),
            "snippet": snippet_for(item, row) if row and row.stands else None,
        }

    return live_view(request, "reservation_requests/request", Fragment(TOPICS, content))


def _described(item: ReservationRequest) -> Context:
    return {"item": item, "start": format_time(item.starts_at), "end": format_time(item.ends_at)}


@require_http_methods(["GET", "POST"])
def review(request: SignedInRequest, pk: int) -> HttpResponse:
    """Shows the effect. Approving takes exactly the nodes and times whose effect was shown."""
    actor = request.user.as_actor()
    if forbidden := actor.why_forbidden(None):
        raise PermissionDenied(forbidden)
    item = get_object_or_404(visible_requests(actor), pk=pk)
    if item.state != RequestState.PENDING:
        return redirect("reservation_request", pk)
    asked = {"starts_at": wall_clock(item.starts_at), "ends_at": wall_clock(item.ends_at)}
    form = DecisionForm(request.POST or asked)
    context = _described(item) | {"earlier_use": earlier_use(item), "sources": sources_of(actor, item.provider)}
    if form.is_valid():
        given = form.cleaned_data
        # A time that is as it was asked for keeps its seconds, and its side of a change of clocks.
        times = [None if given[name] and wall_clock(given[name]) == asked[name] else given[name] for name in asked]
        try:
            if request.POST.get("step") == "approve":
                decisions.approve(actor, item, [given["nodes"]], *times, source="web")
                return redirect("reservation_request", pk)
            reservations.check_new(row := decisions.wanted_for(item, [given["nodes"]], *times).as_row())
            found, sizes = preview(actor, row, reservations.RESERVE), gpus_by_node(item)
            context |= effect_context(actor, row, found.effect) | {
                "preview": found,
                "given": sum(sizes[name] for name in row.nodes),
                "shown": {name: form[name].value() or "" for name in asked} | {"nodes": hostlist.compress(row.nodes)},
                "kept": decisions.span(row),
            }
        except TooFew as refusal:
            context |= {"too_few": refusal, "later": refusal.enough_from and wall_clock(refusal.enough_from)}
        except Refusal as refusal:
            form.refuse(refusal)
    status = 422 if "preview" not in context and request.method == "POST" else 200
    return render(request, "reservation_requests/review.html", context | {"form": form}, status=status)


@require_POST
def close(request: SignedInRequest, pk: int, verb: str) -> HttpResponse:
    actor = request.user.as_actor()
    item = get_object_or_404(visible_requests(actor), pk=pk)
    try:
        if verb == "decline":
            decisions.decline(actor, item, request.POST.get("note", ""))
        else:
            decisions.withdraw(actor, item)
    except Forbidden as refusal:
        raise PermissionDenied(str(refusal)) from None
    except Refusal as refusal:
        messages.error(request, str(refusal))
    return redirect("reservation_request", pk)
