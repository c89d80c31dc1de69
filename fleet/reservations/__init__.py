"""Reservations and maintenance windows."""

from fleet.reservations.actions import (
    CORDON_SOURCE,
    ReservationTargets,
    ability_of,
    command_for,
    cordon_key,
    expired_rows,
    move,
    require_operator,
    reserve,
)
from fleet.reservations.checks import (
    JUST_NOW,
    LONGEST,
    MAX_NODES,
    BadValue,
    Wanted,
    check_new,
    exact_time,
    few,
    find_nodes,
    has_reservations,
    moved,
)
from fleet.reservations.orders import CANCEL, MOVE, RESERVE, times_asked, times_seen
from fleet.reservations.privacy import Shown, shown_to

__all__ = [
    "CANCEL",
    "CORDON_SOURCE",
    "JUST_NOW",
    "LONGEST",
    "MAX_NODES",
    "MOVE",
    "RESERVE",
    "BadValue",
    "ReservationTargets",
    "Shown",
    "Wanted",
    "ability_of",
    "check_new",
    "command_for",
    "cordon_key",
    "exact_time",
    "expired_rows",
    "few",
    "find_nodes",
    "has_reservations",
    "move",
    "moved",
    "require_operator",
    "reserve",
    "shown_to",
    "times_asked",
    "times_seen",
]
