"""What is added up. All are whole numbers, so that taking an entry back leaves no rounding behind."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeVar

import msgspec

K = TypeVar("K")

HOUR = 3_600_000  # times are milliseconds, or GPU-milliseconds
KWH = 1_000_000_000  # energy is microwatt-hours
COIN = 1_000_000_000  # money is billionths
OUTCOMES = ("succeeded", "failed", "stopped", "lost", "running", "waiting")


class Figures(msgspec.Struct, array_like=True, gc=False):
    """Stored by position."""

    held: int = 0
    unsized: int = 0  # time run with a GPU count that is not known
    measured: int = 0
    unmeasured: int = 0
    used: int = 0
    idle: int = 0
    metered: int = 0  # with a power reading
    energy: int = 0
    succeeded: int = 0
    failed: int = 0
    stopped: int = 0
    lost: int = 0
    running: int = 0
    waiting: int = 0
    requeued: int = 0
    never_started: int = 0
    untimed: int = 0  # runs with no known start, or with times that cannot be true
    cost: dict[str, int] = {}  # the providers' own, by currency
    unbilled: dict[str, int] = {}  # held time for which they give none, by GPU model
    array_waits: dict[int, int] = {}  # tasks by seconds waited; single waits are kept apart, packed


_MAPPINGS = 3  # the last fields
_FEW_NAMES = 8

decode_figures = msgspec.json.Decoder(Figures).decode
_Row: Any = tuple[*(field.type for field in msgspec.structs.fields(Figures))]  # type: ignore[misc]
_decode_rows = msgspec.json.Decoder(list[_Row]).decode


def summed(items: Sequence[Figures], stored: Sequence[bytes] = ()) -> Figures:
    """`stored` are more of them, still encoded: decoding those together is several times quicker."""
    if len(items) <= 1 and not stored:
        return items[0] if items else Figures()
    rows = _decode_rows(b"[%b]" % b",".join(stored)) if stored else []
    *numbers, cost, unbilled, array_waits = zip(*rows, *map(msgspec.structs.astuple, items), strict=True)
    values: list[Any] = [*map(sum, numbers), _by_name(cost), _by_name(unbilled), merged(array_waits)]
    return Figures(*values)


def _by_name(mappings: Sequence[dict[str, int]]) -> dict[str, int]:
    """As `merged`, and quicker where all have the same few keys."""
    if not any(mappings):
        return {}
    if len(names := set().union(*mappings)) > _FEW_NAMES:
        return merged(mappings)
    sums = {name: sum(map(dict.get, mappings, repeat(name), repeat(0))) for name in names}
    return {name: amount for name, amount in sums.items() if amount}


def negated(figures: Figures) -> Figures:
    values = msgspec.structs.astuple(figures)
    mappings = ({key: -amount for key, amount in mapping.items()} for mapping in values[-_MAPPINGS:])
    return Figures(*(-value for value in values[:-_MAPPINGS]), *mappings)


def merged(mappings: Iterable[Mapping[K, int]]) -> dict[K, int]:
    found: dict[K, int] = {}
    for mapping in filter(None, mappings):
        for key, amount in mapping.items():
            found[key] = found.get(key, 0) + amount
    return {key: amount for key, amount in found.items() if amount}
