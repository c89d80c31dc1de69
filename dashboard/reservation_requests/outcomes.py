"""What becomes of a request without anyone's word: its reservation is made, refused, moved or ended, or it lapses."""

from collections.abc import Callable
from datetime import datetime
from functools import partial

from dashboard.alerts.context import EvaluationContext, EvaluationLease
from dashboard.alerts.models import RequestState
from dashboard.reservation_requests.decisions import close, span, tell
from dashboard.reservation_requests.models import TOPIC, ReservationRequest
from dashboard.reservations.notices import has_moved, was_cut_short
from fleet.models import Action, ActionState, Reservation
from fleet.providers.utils import hostlist
from fleet.providers.utils.text import clean


def follow_up(lease: EvaluationLease, context: EvaluationContext) -> None:
    followed = ReservationRequest.objects.filter(state__in=(RequestState.PENDING, RequestState.APPROVED), over=False)
    for request in followed.select_related("provider", "action", "user", "reservation"):
        if _next_step(request, context.now):
            with lease.writing(TOPIC):
                # An operator may have decided meanwhile.
                locked = followed.select_for_update(no_key=True).filter(pk=request.pk).first()
                if locked and (step := _next_step(locked, context.now)):
                    step()
                    locked.save()


def _next_step(request: ReservationRequest, now: datetime) -> Callable[[], None] | None:
    if request.told_starts_at:
        row = request.reservation
        if row is None or not row.stands:
            return partial(_ended, request, now)
        return (
            partial(_kept, request, row) if has_moved(row, request.told_starts_at, request.told_ends_at, now) else None
        )
    # The action is read first: once it is confirmed, its reservation is stored.
    under_way = request.action and request.action.due_at
    # By name, so that one counts too which an operator had to make on the cluster.
    if made := request.provider.reservations.filter(name=request.reservation_name).first():
        return partial(_kept, request, made)
    if request.state == RequestState.APPROVED:
        if under_way:
            return None
        if request.action and request.action.state != ActionState.CONFIRMED:
            return partial(_reopen, request, request.action)
        return partial(_ended, request, now)
    if request.ends_at <= now:
        return partial(_lapse, request, "Its time has passed, and no reservation was made.")
    if not (request.user and request.user.is_active):
        return partial(_lapse, request, "The account that asked has been removed or switched off.")
    return None


def _kept(request: ReservationRequest, row: Reservation) -> None:
    outcome = "Moved" if request.told_starts_at else "Approved"
    request.reservation, request.failure = row, ""
    request.told_starts_at, request.told_ends_at = row.starts_at, row.ends_at
    if request.state == RequestState.PENDING:
        close(request, RequestState.APPROVED)
    nodes = f"{clean(hostlist.compress(row.nodes), 200)} {'is' if len(row.nodes) == 1 else 'are'}"
    how = f"A job gets the GPUs by naming the reservation {row.name}. Your quotas still apply."
    tell(request, outcome, f"{nodes} kept for you {span(row)}.\n{how}")


def _ended(request: ReservationRequest, now: datetime) -> None:
    request.over = True
    if request.reservation and was_cut_short(request.reservation, now):
        tell(request, "Cancelled", f"Its reservation, {span(request.reservation)}, has been cancelled.")


def _reopen(request: ReservationRequest, action: Action) -> None:
    outcome = "Not reserved" if action.state == ActionState.FAILED else "Not known to be reserved"
    tell(request, outcome, f"{action.message}\nThe request is waiting again.", operator=action.actor)
    request.state, request.failure, request.reservation = RequestState.PENDING, action.message, None
    request.decided_by, request.decided_at = "", None


def _lapse(request: ReservationRequest, why: str) -> None:
    request.note = why
    close(request, RequestState.LAPSED)
    tell(request, "Lapsed", why)
