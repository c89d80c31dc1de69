"""How much of what was reserved for a request went unused."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from dashboard.reservation_requests.models import ReservationRequest
from fleet.models import Reservation
from jobs.usage.reserved import ReservedUse, reserved_use

EARLIER_COUNTED = 20


def use_by_request(requests: Iterable[ReservationRequest]) -> dict[int, ReservedUse]:
    """By id. It goes by name, since a scheduler can date a reservation anew, which leaves a row for each stretch."""
    ids = {(item.provider_id, item.reservation_name): item.pk for item in requests if item.reservation_id}
    rows = Reservation.records.filter(name__in=[name for _, name in ids]).order_by("pk")
    uses, found = reserved_use(rows), defaultdict(list)
    for row in rows:
        if row.pk in uses and (pk := ids.get((row.provider_id, row.name))):
            found[pk].append(uses[row.pk])
    return {pk: _total(parts) for pk, parts in found.items()}


def earlier_use(request: ReservationRequest) -> ReservedUse | None:
    """Of the same person's latest reservations."""
    theirs = ReservationRequest.objects.filter(user=request.user_id or 0).exclude(reservation=None)
    uses = use_by_request(theirs.order_by("-pk")[:EARLIER_COUNTED]).values()
    return _total(uses) if uses else None


def _total(uses: Collection[ReservedUse]) -> ReservedUse:
    return ReservedUse(sum(use.gpu_hours for use in uses), sum(use.unused_gpu_hours for use in uses))
