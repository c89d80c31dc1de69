from datetime import datetime
from typing import Annotated, Any, Literal

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Status

from dashboard.api.actions import ACTION_REPLIES, ActionIn, Problem, Verbs, act, verbs_of_each
from dashboard.api.alerts import REFUSALS, Body
from dashboard.api.auth import ApiRequest
from dashboard.api.responses import ListQuery, Out, slice_of
from dashboard.history import shown_to
from dashboard.reservations.effect import Preview, preview
from dashboard.reservations.forms import MAX_HOST_LIST
from dashboard.reservations.views import status_of, visible_reservations
from fleet import reservations
from fleet.models import Action, Reservation
from fleet.permissions import Actor
from fleet.reservations import CANCEL, MAX_NODES, MOVE, RESERVE, Wanted
from jobs.usage.reserved import ReservedUse, reserved_use

router = Router(tags=["reservations"])

JOBS_LISTED = 1000
Text = Annotated[str, Field(max_length=MAX_HOST_LIST)]


class ReservationOut(Verbs):
    id: int
    provider: str
    name: str | None = Field(description="Null if privacy hides it from you")
    nodes: list[str]
    starts_at: datetime
    ends_at: datetime | None
    maintenance: bool
    projects: list[str]
    users: list[str]
    groups: list[str]
    reason: str
    planned_by: str | None
    state: str = Field(
        description="coming, under way, over or cancelled; until it is made: asked for, not made, not known"
    )
    ended_at: datetime | None = Field(description="When it ended or was cancelled")
    repeats: str | None
    whole_nodes: bool
    listed: bool = Field(description="False for a window that only gpudeck knows, and the scheduler does not heed")
    cordon_at: datetime | None
    gpu_hours: float | None = Field(description="That it has kept for people so far, on nodes that were in service")
    unused_gpu_hours: float | None = Field(description="The part of those that no job held")
    attempt: str = Field(description="Send it with a move or a cancellation, to act only on the times that you saw")


class ReservationList(Out):
    items: list[ReservationOut]
    next: str | None


class ReservationQuery(ListQuery):
    ended: bool = Field(False, description="Also those that are over or cancelled")


class ReservationIn(Body):
    name: str
    nodes: list[Text] | Text = Field([], description="Names or host lists, such as gpu[01-04]")
    racks: list[Text] = Field([], max_length=MAX_NODES, description="Adds all their nodes")
    provider: str = Field("", description="Needed only if several have such nodes")
    starts_at: datetime | None = Field(None, description="Default: now. With no offset, a time is in the site's zone")
    ends_at: datetime
    maintenance: bool = False
    projects: list[str] = []
    users: list[str] = []
    reason: str = ""
    cordon_minutes: int | None = Field(None, description="Where there are no reservations: cordon so long ahead")

    def wanted(self) -> Wanted:
        host_lists = [self.nodes] if isinstance(self.nodes, str) else self.nodes
        provider, nodes = reservations.find_nodes(host_lists, set(self.racks), self.provider)
        given = self.model_dump(exclude={"nodes", "racks", "provider", "reason"})
        return Wanted(provider=provider, nodes=nodes, **given)


class MoveIn(ActionIn):
    starts_at: datetime | None = Field(None, description="Default: as it is")
    ends_at: datetime | None = Field(None, description="Default: as it is")


class ChangeIn(Body):
    verb: Literal["move", "cancel"] = "move"
    starts_at: datetime | None = None
    ends_at: datetime | None = None


class HitOut(Out):
    id: int
    label: str
    name: str
    owner: str
    project: str
    gpus: int | None
    deadline: datetime | None
    time_limit: int | None = Field(description="Minutes, of one that waits")
    nowhere_else: bool = Field(description="It waits, and no other node of its partitions has its kind of GPU")


class ReservationPreview(Out):
    provider: str
    name: str
    nodes: list[str]
    starts_at: datetime
    ends_at: datetime | None
    attempt: str | None = Field(description="Of the reservation as it is now")
    gpus: int | None
    gpu_hours: float | None
    people: list[str] = Field(description="The owners of the running jobs")
    running_count: int
    running: list[HitOut] = Field(description=f"At most {JOBS_LISTED}")
    waiting_count: int
    waiting: list[HitOut] = Field(description=f"At most {JOBS_LISTED}")
    consequences: list[str]
    blocked: str = Field(description="Why gpudeck cannot do it. Empty if it can")
    command: str = Field(description="What to type on the cluster instead")


def _described(actor: Actor, rows: list[Reservation]) -> list[dict[str, Any]]:
    public = ("nodes", "starts_at", "ends_at", "maintenance", "ended_at", "whole_nodes", "listed", "cordon_at")
    use = {pk: item._asdict() for pk, item in reserved_use(rows).items()}
    return [
        {name: getattr(shown.row, name) for name in public}
        | use.get(shown.row.pk, dict.fromkeys(ReservedUse._fields))
        | verbs
        | {
            "id": shown.row.pk,
            "provider": shown.row.provider.name,
            "name": shown.name or None,
            "projects": shown.accounts,
            "users": shown.users,
            "groups": shown.groups,
            "reason": shown.reason,
            "planned_by": shown.planned_by or None,
            "state": status_of(shown.row),
            "repeats": shown.row.repeats or None,
            "attempt": reservations.times_seen(shown.row),
        }
        for shown, verbs in zip(reservations.shown_to(actor, rows), verbs_of_each(actor, rows), strict=True)
    ]


def describe_preview(found: Preview, attempt: str | None = None) -> dict[str, Any]:
    row, effect = found.row, found.effect
    return {name: getattr(row, name) for name in ("name", "nodes", "starts_at", "ends_at")} | {
        "provider": row.provider.name,
        "attempt": attempt,
        "gpus": effect.gpus,
        "gpu_hours": effect.gpu_hours,
        "people": [name for name, _ in effect.people],
        "running_count": len(effect.running),
        "running": [job._asdict() for job in effect.running[:JOBS_LISTED]],
        "waiting_count": len(effect.waiting),
        "waiting": [job._asdict() for job in effect.waiting[:JOBS_LISTED]],
        "consequences": found.consequences,
        "blocked": found.blocked,
        "command": found.command,
    }


def _to_change(request: ApiRequest, pk: int) -> Reservation:
    reservations.require_operator(request.auth)
    return get_object_or_404(visible_reservations(request.auth), pk=pk)


def _how(request: ApiRequest, reason: str) -> dict[str, Any]:
    return {"source": "api", "reason": reason, "key": request.headers.get("Idempotency-Key", "")}


@router.get("/reservations", response=ReservationList)
def list_reservations(request: ApiRequest, query: Query[ReservationQuery]) -> dict[str, Any]:
    """Those that are coming or under way."""
    rows = (Reservation.records if query.ended else Reservation.objects).filter(
        confirmed=True, provider__archived_at=None
    )
    rows = rows.filter(provider__name=query.provider) if query.provider else rows
    items, cursor = slice_of(rows.prefetch_related("provider"), query, newest_first=False)
    return {"items": _described(request.auth, items), "next": cursor}


@router.post("/reservations", response=ACTION_REPLIES)
def reserve(request: ApiRequest, body: ReservationIn) -> Status[Action]:
    """The action's `target_id` is the reservation's `id`. It is listed once the provider shows it."""
    reservations.require_operator(request.auth)
    action = reservations.reserve(request.auth, body.wanted(), **_how(request, body.reason))
    return Status(202, shown_to(request.auth, [action])[0])


@router.post("/reservations/preview", response={200: ReservationPreview, **REFUSALS})
def preview_reservation(request: ApiRequest, body: ReservationIn) -> dict[str, Any]:
    """What it would hit. Nothing changes."""
    reservations.require_operator(request.auth)
    reservations.check_new(row := body.wanted().as_row())
    return describe_preview(preview(request.auth, row, RESERVE))


@router.get("/reservations/{int:reservation_id}", response={200: ReservationOut, 404: Problem})
def get_reservation(request: ApiRequest, reservation_id: int) -> dict[str, Any]:
    return _described(request.auth, [get_object_or_404(visible_reservations(request.auth), pk=reservation_id)])[0]


@router.post("/reservations/{int:reservation_id}/preview", response={200: ReservationPreview, **REFUSALS})
def preview_change(request: ApiRequest, reservation_id: int, body: ChangeIn) -> dict[str, Any]:
    """What a move or a cancellation would do. Nothing changes."""
    row = _to_change(request, reservation_id)
    new, verb = (reservations.moved(row, body.starts_at, body.ends_at), MOVE) if body.verb == "move" else (row, CANCEL)
    return describe_preview(preview(request.auth, new, verb), reservations.times_seen(row))


@router.post("/reservations/{int:reservation_id}/move", response=ACTION_REPLIES)
def move_reservation(request: ApiRequest, reservation_id: int, body: MoveIn) -> Status[Action]:
    row, how = _to_change(request, reservation_id), _how(request, body.reason)
    action = reservations.move(request.auth, row, body.starts_at, body.ends_at, attempt=body.attempt, **how)
    return Status(202, shown_to(request.auth, [action])[0])


@router.post("/reservations/{int:reservation_id}/cancel", response=ACTION_REPLIES)
def cancel_reservation(request: ApiRequest, reservation_id: int, body: ActionIn | None = None) -> Status[Action]:
    return act(request, _to_change(request, reservation_id), CANCEL, body)
