"""Asking for GPUs, and deciding on it."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.kinds import REQUESTS
from dashboard.alerts.models import Delivery, Phase, RequestState, format_time
from dashboard.alerts.notifications import Anonymous, Audience, Message
from dashboard.links import link
from dashboard.reservation_requests.models import TOPIC, ReservationRequest
from dashboard.reservation_requests.nodes import SHORTEST, Choice, gpus_by_node, propose_nodes
from fleet import audit, reservations
from fleet.actions.request import MAX_REASON
from fleet.actions.targets import Forbidden, Refusal
from fleet.models import Action, ChangeCounter, Reservation
from fleet.permissions import Actor
from fleet.providers.utils.text import clean
from fleet.reservations import BadValue, Wanted

MOST_A_DAY = 20  # by one person, since each one mails the operators


def _text(text: str, field: str) -> str:
    if len(text) > MAX_REASON:
        raise BadValue(field, f"A {field} is at most {MAX_REASON} characters.")
    return clean(text, MAX_REASON).strip()


@transaction.atomic
def ask(
    actor: Actor, choice: Choice, gpus: int, start: datetime, end: datetime, reason: str, project: str = ""
) -> ReservationRequest:
    """`choice` is one of the person's own."""
    now = timezone.now()
    start, end = reservations.exact_time(start, "starts_at"), reservations.exact_time(end, "ends_at")
    if not 1 <= gpus <= choice.gpus:
        raise BadValue("gpus", f"Ask for 1 to {choice.gpus:,} GPUs, which is all that there are of this kind.")
    if not now - reservations.JUST_NOW <= start <= now + reservations.LONGEST:
        raise BadValue("starts_at", f"The start must be from now to {reservations.LONGEST.days} days ahead.")
    if not SHORTEST <= end - start <= reservations.LONGEST:
        raise BadValue(
            "ends_at", f"The end must be from 15 minutes to {reservations.LONGEST.days} days after the start."
        )
    if project and project not in choice.projects:
        raise BadValue("project", f"You are not in the project {clean(project, 64)} on {choice.provider}.")
    if not (reason := _text(reason, "reason")):
        raise BadValue("reason", "Give a reason, such as the deadline that you work towards.")
    User.objects.select_for_update(no_key=True).get(pk=actor.user_id or 0)  # so that a double click asks once
    asked = {"provider": choice.provider, **choice.pool._asdict(), "gpus": gpus, "starts_at": start, "ends_at": end}
    theirs = ReservationRequest.objects.filter(user=actor.user_id)
    if same := theirs.filter(**asked, project=project, state=RequestState.PENDING).first():
        return same
    if theirs.filter(requested_at__gt=now - timedelta(days=1)).count() >= MOST_A_DAY:
        raise Refusal(f"You can make at most {MOST_A_DAY} requests in a day.")
    users = [] if project else sorted(actor.names_at(choice.provider))
    request = ReservationRequest.objects.create(
        **asked, users=users, project=project, user_id=actor.user_id, requester=actor.name, reason=reason
    )
    _record("ask", request, None, reason)
    notifications.post(_to_operators(request, Phase.OPEN), Audience().recipients(REQUESTS.name))
    ChangeCounter.bump(TOPIC)
    return request


def wanted_for(
    request: ReservationRequest, nodes: Sequence[str] = (), start: datetime | None = None, end: datetime | None = None
) -> Wanted:
    """The reservation that approving it would make. An operator may give other nodes, as host lists, and times."""
    now = timezone.now().replace(microsecond=0)
    start = reservations.exact_time(start, "starts_at") if start else max(request.starts_at, now)
    end = reservations.exact_time(end, "ends_at") if end else request.ends_at
    if end <= max(start, now):
        raise BadValue("ends_at", "The end must be after the start, and in the future.")
    if any(nodes):
        names, sizes = reservations.find_nodes(nodes, (), request.provider.name)[1], gpus_by_node(request)
        if others := [name for name in names if name not in sizes]:
            raise BadValue("nodes", f"These nodes do not have the GPUs that are asked for: {reservations.few(others)}.")
    else:
        names = propose_nodes(request, max(start, now), end)
    projects = [request.project] if request.project else []
    return Wanted(request.provider, request.reservation_name, names, start, end, False, request.users, projects)


@transaction.atomic
def approve(
    actor: Actor,
    request: ReservationRequest,
    nodes: Sequence[str] = (),
    start: datetime | None = None,
    end: datetime | None = None,
    *,
    source: str,
) -> Action:
    reservations.require_operator(actor)
    request = _pending(request)
    wanted = wanted_for(request, nodes, start, end)
    # Not the requester's own words, which others may read in a reservation.
    action = reservations.reserve(actor, wanted, source=source, reason=f"Asked for by {request.requester}.")
    request.action, request.reservation_id, request.failure = action, action.target_id, ""
    close(request, RequestState.APPROVED, actor.name)
    _record("approve", request, RequestState.PENDING)
    return action


@transaction.atomic
def decline(actor: Actor, request: ReservationRequest, note: str = "") -> ReservationRequest:
    reservations.require_operator(actor)
    request = _pending(request)
    request.note = _text(note, "note")
    close(request, RequestState.DECLINED, actor.name)
    _record("decline", request, RequestState.PENDING, request.note)
    tell(request, "Declined", f"{actor.name} declined it. {request.note}".strip())
    return request


@transaction.atomic
def withdraw(actor: Actor, request: ReservationRequest) -> ReservationRequest:
    if actor.user_id != request.user_id and not actor.is_operator:
        raise Forbidden("Only whoever asked can withdraw a request.")
    request = _pending(request)
    close(request, RequestState.WITHDRAWN, actor.name)
    _record("withdraw", request, RequestState.PENDING)
    return request


def _pending(request: ReservationRequest) -> ReservationRequest:
    """The lock makes two operators decide one after the other."""
    request = ReservationRequest.objects.select_for_update(no_key=True).get(pk=request.pk)
    require_pending(request)
    return request


def require_pending(request: ReservationRequest) -> None:
    if request.state != RequestState.PENDING:
        by = f" by {request.decided_by}" if request.decided_by else ""
        raise Refusal(f"This request is no longer waiting: it is {request.state}{by}.")


def close(request: ReservationRequest, state: RequestState, by: str = "") -> None:
    request.state, request.decided_by, request.decided_at = state, by, timezone.now()
    request.save()
    end = _to_operators(request, Phase.RESOLVED)
    notifications.drop(Delivery.objects.filter(key=end.key), f"The request was no longer waiting: it is {state}.")
    notifications.post(end, notifications.notified_receivers([end.key]).get(end.key, ()))
    ChangeCounter.bump(TOPIC)


def _record(verb: str, request: ReservationRequest, was: RequestState | None, reason: str = "") -> None:
    states = {"state": was}, {"state": request.state}
    audit.record(verb, "gpu_request", request, *states, concerns=request.user_id, reason=reason)


def span(row: ReservationRequest | Reservation) -> str:
    return f"from {format_time(row.starts_at)}" + (f" to {format_time(row.ends_at)}" if row.ends_at else "")


def _to_operators(request: ReservationRequest, phase: Phase) -> Message:
    asks, path = f"asks for {request} on {request.provider}", link("reservation_request", request.pk)
    prefix, label, anonymous = "", "See its effect", f"They are wanted {span(request)}."
    body = f"{anonymous}\nReason: {request.reason}"
    if phase == Phase.RESOLVED:
        prefix, label = "Resolved: ", ""
        body = anonymous = f"The request is no longer waiting: it is {request.state}."
    return Message(
        REQUESTS.name,
        f"{prefix}{request.requester} {asks}",
        body,
        path,
        label,
        key=notifications.key_of("gpu-request", request.pk, request.requested_at),
        phase=phase,
        anonymous=Anonymous(f"{prefix}Someone {asks}", anonymous, path),
    )


def tell(request: ReservationRequest, outcome: str, body: str, *, operator: str = "") -> None:
    """Whoever asked, or else only the operator of that name."""
    subject, path = f"{outcome}: {request} on {request.provider}", link("reservation_request", request.pk)
    people = User.objects.filter(username=operator) if operator else User.objects.filter(pk=request.user_id or 0)
    notifications.post(Message("decisions", subject, body, path), people)
