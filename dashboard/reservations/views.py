"""The list of reservations, the page of one, and planning, moving and cancelling one, each with a look before it."""

import uuid
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.alerts.models import format_time
from dashboard.history import actions_on
from dashboard.live import Context, Fragment, live_view
from dashboard.pagination import MAX_SELECTION, whole_number
from dashboard.reservations.cordons import TAKEN_OUT, still_cordoned
from dashboard.reservations.effect import Effect, Preview, effect_of, preview
from dashboard.reservations.forms import CancelForm, MoveForm, PlanForm, RequestForm, read_time, wall_clock
from dashboard.reservations.models import Announcement
from fleet import reservations
from fleet.actions.request import request_action
from fleet.actions.targets import KeyReused, Refusal
from fleet.db import chunks
from fleet.models import Action, ActionState, Node, Provider, Reservation
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness, freshness
from fleet.providers.utils import hostlist
from fleet.reservations import CANCEL, MOVE, RESERVE, Shown, shown_to
from jobs.models import LIVE
from jobs.permissions import visible_jobs
from jobs.usage.reserved import reserved_use

COMING_SHOWN, PAST_SHOWN = 500, 30
JOBS_SHOWN = 50
_NOT_CONFIRMED: dict[str, str] = {ActionState.FAILED: "not made", ActionState.UNKNOWN: "not known"}
_STATUS_TONES = {"coming": "wait", "under way": "warn", "asked for": "busy", "not made": "bad", "not known": "warn"}


def visible_reservations(actor: Actor) -> QuerySet[Reservation]:
    """For looking up by id. One that was only asked for is for operators."""
    rows = Reservation.records.filter(provider__archived_at=None)
    return rows if actor.is_operator else rows.filter(confirmed=True)


def status_of(row: Reservation) -> str:
    if not row.confirmed:
        asked = Action.objects.filter(target_type="reservation", target_id=row.pk).first() if row.pk else None
        return _NOT_CONFIRMED.get(asked.state if asked else "", "asked for")
    if row.stands:
        return "under way" if row.has_begun else "coming"
    return "over" if row.has_begun else "cancelled"


def _described(shown: Shown) -> Context:
    row, status = shown.row, status_of(shown.row)
    end = row.ended_at if status == "over" and row.ended_at else row.ends_at
    return {
        "shown": shown,
        "row": row,
        "status": status,
        "tone": _STATUS_TONES.get(status, "plain"),
        "start": format_time(row.starts_at),
        "end": end and format_time(end),
        "seconds": end and (end - row.starts_at).total_seconds(),
        "hosts": hostlist.compress(row.nodes),
    }


@require_safe
def reservation_list(request: SignedInRequest) -> HttpResponse:
    def content(actor: Actor, sources: list[Freshness]) -> Context:
        coming = Reservation.objects.filter(provider__archived_at=None).order_by("starts_at", "pk")
        over = Q(ended_at__isnull=False) | Q(ends_at__lte=timezone.now(), repeats="")
        past = visible_reservations(actor).filter(over, confirmed=True).order_by("-starts_at", "-pk")
        coming_rows, past_rows = (
            list(map(_described, shown_to(actor, rows.prefetch_related("provider"))))
            for rows in (coming[:COMING_SHOWN], past[:PAST_SHOWN])
        )
        use = reserved_use(item["row"] for item in (*coming_rows, *past_rows))
        for item in (*coming_rows, *past_rows):
            item["use"] = use.get(item["row"].pk)
        return {
            "any_use": bool(use),
            "coming": coming_rows,
            "past": past_rows,
            "more": len(coming_rows) == COMING_SHOWN,
        }

    return live_view(request, "reservations/list", Fragment(["nodes"], content))


@require_safe
def reservation_page(request: SignedInRequest, pk: int) -> HttpResponse:
    reader = request.user.as_actor()
    found = get_object_or_404(visible_reservations(reader), pk=pk)

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        row = get_object_or_404(visible_reservations(actor), pk=pk)
        context = _described(shown_to(actor, [row])[0]) | {"cordon_time": row.cordon_at and format_time(row.cordon_at)}
        context["use"] = reserved_use([row]).get(row.pk)
        if actor.sees_everyone:
            context["actions"] = actions = actions_on(actor, row)
            context["latest"] = next((item for item in actions[:1] if item.state != ActionState.CONFIRMED), None)
        if actor.is_operator:
            context |= _cordons(row) | {"told": Announcement.objects.filter(reservation=row).first()}
        return context

    def frame() -> Context:
        """What it hits takes a pass over the whole queue, so it is not part of each refresh."""
        title = {"title": shown_to(reader, [found])[0].title}
        if not (found.stands or status_of(found) == "asked for"):
            return title
        return title | effect_context(reader, found, effect_of(found)) | {"worked_out_at": timezone.now()}

    fragment = Fragment(["nodes", "actions", "reservations"], content)
    return live_view(request, "reservations/reservation", fragment, frame, site=found.provider.site)


def _cordons(row: Reservation) -> Context:
    if row.cordon_at is None:
        return {}
    cordons = list(row.cordons.filter(due_at=row.cordon_at).select_related("action").order_by("pk"))
    failed = [item for item in cordons if item.problem] if row.stands else []
    in_service = row.provider.nodes.filter(retired_at=None).exclude(state__in=TAKEN_OUT)
    to_drain = in_service.filter(name__in=[item.node for item in failed[:MAX_SELECTION]])
    left = still_cordoned(row)
    due = row.stands and row.cordon_at is not None and row.cordon_at <= timezone.now()
    settled = sum(not (item.action and item.action.is_open) for item in cordons)
    return {
        "cordons": {
            "tried": len(cordons),
            "done": sum(bool(item.action and item.action.state == ActionState.CONFIRMED) for item in cordons),
            "needless": sum(item.needless for item in cordons),
            "failed": len(failed),
            "problems": failed[:JOBS_SHOWN],
            "to_drain": list(to_drain.values_list("pk", flat=True)),
            "left": [node.name for node in left],
            "to_resume": [node.pk for node in left[:MAX_SELECTION]],
            "due": due,
            "open": len(row.nodes) - settled if due else 0,
        }
    }


def effect_context(actor: Actor, row: Reservation, effect: Effect) -> Context:
    lists, led = [], set[int]()
    if not actor.sees_everyone and actor.reach:  # by id: a server is listed with its backing job's project
        led = set(visible_jobs(actor).filter(LIVE).values_list("pk", flat=True))
    for jobs in (effect.running, effect.waiting):
        seen = [job for job in jobs if actor.sees_everyone or actor.owns(job) or job.id in led]
        lists.append({"count": len(jobs), "jobs": seen[:JOBS_SHOWN], "more": len(jobs) - len(seen[:JOBS_SHOWN])})
    return {
        "effect": effect,
        "running": lists[0],
        "waiting": lists[1],
        "people": [f"{name} ({count})" for name, count in effect.people] if actor.sees_everyone else [],
        "heeded": row.listed,
        "begun": row.has_begun,
    }


def sources_of(actor: Actor, provider: Provider) -> list[Freshness]:
    """For the warning that an effect was worked out from stale data."""
    return [item.shown_to(admin=actor.is_admin) for item in freshness() if item.provider.pk == provider.pk]


def _operator(request: SignedInRequest) -> Actor:
    actor = request.user.as_actor()
    if forbidden := actor.why_forbidden(None):
        raise PermissionDenied(forbidden)
    return actor


@require_http_methods(["GET", "POST"])
def plan(request: SignedInRequest) -> HttpResponse:
    actor, step = _operator(request), request.POST.get("step")
    if step not in ("review", "confirm"):
        initial = _typed(request.POST) if step == "edit" else _preselected(request.POST or request.GET)
        return render(request, "reservations/plan.html", {"form": PlanForm(initial=initial)})
    form = PlanForm(request.POST)
    if form.is_valid():
        try:
            wanted = form.wanted()
            if step == "confirm":
                return redirect("reservation", reservations.reserve(actor, wanted, **form.how()).target_id)
            reservations.check_new(row := wanted.as_row())
            row.reason = form.cleaned_data["reason"]
            # The racks are gone from what is confirmed, so that it takes exactly the nodes that were shown.
            exact = {"provider": row.provider.name, "nodes": hostlist.compress(row.nodes)}
            return _review(request, preview(actor, row, RESERVE), _typed(request.POST) | exact)
        except KeyReused as refusal:
            return _overtaken(request, refusal)
        except Refusal as refusal:
            form.refuse(refusal)
    return render(request, "reservations/plan.html", {"form": form}, status=422)


def _typed(data: QueryDict) -> dict[str, Any]:
    names = {*PlanForm.base_fields, *MoveForm.base_fields} - {"key", "racks"}
    return {name: data[name] for name in sorted(names) if name in data}


def _preselected(given: QueryDict) -> dict[str, Any]:
    if row := Reservation.records.filter(pk=whole_number(given.get("again", "")) or 0).first():
        return {
            "provider": row.provider.name,
            "nodes": hostlist.compress(row.nodes),
            "starts_at": None if row.has_begun else wall_clock(row.starts_at),
            "ends_at": row.ends_at and wall_clock(row.ends_at),
            "maintenance": "yes" if row.maintenance else "no",
            "projects": ", ".join(row.accounts),
            "users": ", ".join(row.users),
            "name": row.name,
            "reason": row.reason,
        }
    selected = ",".join(given.getlist("id")).split(",")  # joined, since a request may have only 1,000 fields
    ids = [pk for pk in map(whole_number, selected[: reservations.MAX_NODES]) if pk]
    picked = [
        node for some in chunks(ids) for node in Node.objects.filter(pk__in=some).values_list("provider__name", "name")
    ]
    providers = {provider for provider, _ in picked}
    nodes = [*given.getlist("nodes"), hostlist.compress([name for _, name in picked])]
    start, end = (read_time(given.get(name, "")[:40]) for name in ("start", "end"))
    return {
        "provider": providers.pop() if len(providers) == 1 else given.get("provider", ""),
        "nodes": ",".join(filter(None, nodes)),
        "racks": given.getlist("rack"),
        "starts_at": start and wall_clock(start),
        "ends_at": end and wall_clock(end),
    }


@require_http_methods(["GET", "POST"])
def move(request: SignedInRequest, pk: int) -> HttpResponse:
    actor, step = _operator(request), request.POST.get("step")
    row = get_object_or_404(visible_reservations(actor), pk=pk)
    form = MoveForm(row, request.POST) if step in ("review", "confirm") else MoveForm(row, initial=_typed(request.POST))
    if form.is_valid():
        try:
            if step == "confirm":
                reservations.move(actor, row, *form.times(), **form.how())
                return redirect("reservation", pk)
            seen = {"attempt": reservations.times_seen(row)}  # the review shows these as the old times
            found = preview(actor, reservations.moved(row, *form.times()), MOVE)
            return _review(request, found, _typed(request.POST) | seen, was=_described(Shown(row)))
        except KeyReused as refusal:
            return _overtaken(request, refusal)
        except Refusal as refusal:
            form.refuse(refusal)
    context = _described(shown_to(actor, [row])[0]) | {"form": form}
    return render(request, "reservations/move.html", context, status=422 if form.is_bound else 200)


@require_http_methods(["GET", "POST"])
def cancel(request: SignedInRequest, pk: int) -> HttpResponse:
    actor = _operator(request)
    row = get_object_or_404(visible_reservations(actor), pk=pk)
    form = CancelForm(row, request.POST if request.method == "POST" else None)
    if form.is_valid():
        try:
            request_action(actor, row, CANCEL, **form.how())
            return redirect("reservation", pk)
        except Refusal as refusal:
            form.refuse(refusal)
    context = _described(shown_to(actor, [row])[0]) | {"preview": preview(actor, row, CANCEL)}
    context |= {"form": CancelForm(row), "errors": _errors(form)}  # a new form, for the times that are shown now
    return render(request, "reservations/cancel.html", context, status=422 if form.is_bound else 200)


def _errors(form: RequestForm) -> list[str]:
    return [str(error) for errors in form.errors.values() for error in errors]


def _review(request: SignedInRequest, found: Preview, values: dict[str, Any], **more: Any) -> HttpResponse:
    actor, row = request.user.as_actor(), found.row
    context = _described(shown_to(actor, [row])[0]) | effect_context(actor, row, found.effect) | more
    context |= {"preview": found, "values": values | {"key": uuid.uuid4()}, "sources": sources_of(actor, row.provider)}
    return render(request, "reservations/review.html", context)


def _overtaken(request: SignedInRequest, refusal: KeyReused) -> HttpResponse:
    messages.info(request, "Your first request had arrived, so it was not sent again.")
    return (
        redirect("reservation", refusal.earlier.target_id)
        if refusal.earlier.target_type == "reservation"
        else redirect("actions")
    )
