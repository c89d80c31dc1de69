from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Status

from dashboard.alerts.models import RequestState
from dashboard.api.actions import ACTION_REPLIES, Problem
from dashboard.api.alerts import REFUSALS, Body, DeclineIn
from dashboard.api.auth import ApiRequest
from dashboard.api.reservations import ReservationPreview, Text, describe_preview
from dashboard.api.responses import ListQuery, Out, slice_of
from dashboard.history import shown_to
from dashboard.reservation_requests import decisions
from dashboard.reservation_requests.models import ReservationRequest, visible_requests
from dashboard.reservation_requests.nodes import choices_for
from dashboard.reservation_requests.use import use_by_request
from dashboard.reservations.effect import preview
from fleet import reservations
from fleet.actions.targets import Forbidden, Invalid
from fleet.models import Action
from jobs.usage.reserved import ReservedUse

router = Router(tags=["reservations"])


class GpuRequestOut(Out):
    id: int
    provider: str
    partition: str
    model: str
    gpus: int
    starts_at: datetime
    ends_at: datetime
    project: str | None
    requester: str
    reason: str
    requested_at: datetime
    state: RequestState
    decided_by: str | None
    note: str
    failure: str | None = Field(description="For operators: why the last approval led to no reservation")
    action_id: int | None = Field(description="For operators")
    reservation_id: int | None = Field(description="Once the provider shows it")
    reservation_name: str | None = Field(description="For a job to ask for")
    gpu_hours: float | None = Field(description="That the reservation has kept so far")
    unused_gpu_hours: float | None = Field(description="The part of those that no job held")


class GpuRequestList(Out):
    items: list[GpuRequestOut]
    next: str | None


class GpuRequestQuery(ListQuery):
    state: RequestState | None = None


class GpuRequestIn(Body):
    gpus: int = Field(strict=True)
    model: str = Field("", description="As the provider spells it. Needed only if there are several")
    partition: str = ""
    provider: str = ""
    starts_at: datetime
    ends_at: datetime
    project: str = Field("", description="One of yours, to have them kept for all in it")
    reason: str


class GpuApprovalIn(Body):
    nodes: list[Text] = Field(default=[], description="Names or host lists. Default: gpudeck chooses")
    starts_at: datetime | None = Field(default=None, description="Default: as asked for")
    ends_at: datetime | None = None


def _described(request: ApiRequest, items: list[ReservationRequest]) -> list[dict[str, Any]]:
    is_operator, found = request.auth.is_operator, []
    uses = {pk: use._asdict() for pk, use in use_by_request(items).items()}
    for item in items:
        row = item.reservation if item.reservation and item.reservation.confirmed else None
        shown = {
            "provider": item.provider.name,
            "project": item.project or None,
            "decided_by": item.decided_by or None,
            "failure": (is_operator and item.failure) or None,
            "action_id": item.action_id if is_operator else None,
            "reservation_id": row and row.pk,
            "reservation_name": row and row.name,
        }
        found.append(vars(item) | shown | uses.get(item.pk, dict.fromkeys(ReservedUse._fields)))
    return found


def _request(request: ApiRequest, pk: int) -> ReservationRequest:
    return get_object_or_404(visible_requests(request.auth), pk=pk)


@router.get("/reservation_requests", response=GpuRequestList)
def list_requests(request: ApiRequest, query: Query[GpuRequestQuery]) -> dict[str, Any]:
    """Your own, or everyone's for an operator."""
    rows = visible_requests(request.auth).prefetch_related("provider", "reservation")
    wanted = {"state": query.state, "provider__name": query.provider}
    items, cursor = slice_of(rows.filter(**{name: it for name, it in wanted.items() if it}), query, newest_first=True)
    return {"items": _described(request, items), "next": cursor}


@router.post("/reservation_requests", response={201: GpuRequestOut, **REFUSALS})
def ask_for_gpus(request: ApiRequest, body: GpuRequestIn) -> Status[dict[str, Any]]:
    if not request.auth.can_act:
        raise Forbidden("Viewers cannot ask for GPUs.")
    every, wanted = choices_for(request.auth), (body.provider, body.partition, body.model.lower())
    fitting = [
        it for it in every if all(a in ("", b) for a, b in zip(wanted, (it.provider.name, *it.pool), strict=True))
    ]
    if len(fitting) != 1:
        names = [f"{it.provider}/{it.pool.partition}/{it.pool.model}" for it in fitting or every]
        choose = f"Give the provider, partition and model of one of: {reservations.few(names, 20)}."
        raise Invalid(
            choose if every else "No cluster that takes reservations knows you. Ask an admin to link your user name."
        )
    item = decisions.ask(request.auth, fitting[0], body.gpus, body.starts_at, body.ends_at, body.reason, body.project)
    return Status(201, _described(request, [item])[0])


@router.get("/reservation_requests/{int:request_id}", response={200: GpuRequestOut, 404: Problem})
def get_request(request: ApiRequest, request_id: int) -> dict[str, Any]:
    return _described(request, [_request(request, request_id)])[0]


@router.post("/reservation_requests/{int:request_id}/preview", response={200: ReservationPreview, **REFUSALS})
def preview_approval(request: ApiRequest, request_id: int, body: GpuApprovalIn | None = None) -> dict[str, Any]:
    """The nodes that approving would take, and what that would hit. Nothing changes."""
    reservations.require_operator(request.auth)
    given, item = body or GpuApprovalIn(), _request(request, request_id)
    decisions.require_pending(item)
    row = decisions.wanted_for(item, given.nodes, given.starts_at, given.ends_at).as_row()
    reservations.check_new(row)
    return describe_preview(preview(request.auth, row, reservations.RESERVE))


@router.post("/reservation_requests/{int:request_id}/approve", response=ACTION_REPLIES)
def approve(request: ApiRequest, request_id: int, body: GpuApprovalIn | None = None) -> Status[Action]:
    """Answers with the action that makes the reservation. If that fails, the request is pending again."""
    reservations.require_operator(request.auth)
    given, item = body or GpuApprovalIn(), _request(request, request_id)
    action = decisions.approve(request.auth, item, given.nodes, given.starts_at, given.ends_at, source="api")
    return Status(202, shown_to(request.auth, [action])[0])


@router.post("/reservation_requests/{int:request_id}/decline", response={200: GpuRequestOut, **REFUSALS})
def decline(request: ApiRequest, request_id: int, body: DeclineIn | None = None) -> dict[str, Any]:
    reservations.require_operator(request.auth)
    item = decisions.decline(request.auth, _request(request, request_id), body.note if body else "")
    return _described(request, [item])[0]


@router.post("/reservation_requests/{int:request_id}/withdraw", response={200: GpuRequestOut, **REFUSALS})
def withdraw(request: ApiRequest, request_id: int) -> dict[str, Any]:
    return _described(request, [decisions.withdraw(request.auth, _request(request, request_id))])[0]
