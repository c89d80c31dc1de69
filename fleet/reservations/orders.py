"""How an action records the reservation that it asks for, and the times that its person saw."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from django.db.models import QuerySet

from fleet.models import Action, Reservation
from fleet.providers.reports import ReservationReport
from fleet.providers.utils import hostlist

TARGET_TYPE = "reservation"
RESERVE, MOVE, CANCEL = "reserve", "move_reservation", "cancel_reservation"


def pending_actions() -> QuerySet[Action]:
    return Action.objects.filter(target_type=TARGET_TYPE, due_at__isnull=False)


def as_params(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in given.items()}


def times_asked(params: Mapping[str, Any]) -> tuple[datetime | None, datetime | None]:
    start, end = (params.get(name) for name in ("starts_at", "ends_at"))
    return start and datetime.fromisoformat(start), end and datetime.fromisoformat(end)


def times_seen(row: Reservation) -> str:
    """A move or a cancellation is bound to the times that the person saw, as a job's action is to an attempt."""
    if row.floating:
        return "floating"
    return f"{int(row.starts_at.timestamp())}-{int(row.ends_at.timestamp()) if row.ends_at else ''}"


def epochs_seen(action: Action) -> list[int | None]:
    return [int(part) if part.isdigit() else None for part in action.attempt.partition("-")[::2]]


def wanted_by(action: Action, row: Reservation) -> ReservationReport:
    """From the action itself, since a poll can change the row while the action is under way."""
    if action.verb == CANCEL:
        return row.as_report()
    seen = [datetime.fromtimestamp(epoch, UTC) if epoch else None for epoch in epochs_seen(action)]
    start, end = (asked or was for asked, was in zip(times_asked(action.params), seen, strict=True))
    assert start
    if action.verb == MOVE:
        return msgspec.structs.replace(row.as_report(), starts_at=start, ends_at=end)
    params = action.params
    users, accounts = (list(filter(None, params.get(name, "").split(","))) for name in ("users", "projects"))
    nodes = hostlist.expand(params["nodes"])
    return ReservationReport(params["name"], start, end, nodes, params["maintenance"], users, accounts)
