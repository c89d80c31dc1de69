"""What is added up. All are whole numbers, so that taking an entry back leaves no rounding behind."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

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

decode_figures = msgspec.json.Decoder(Figures).decode


def summed(items: Sequence[Figures]) -> Figures:
    if len(items) <= 1:
        return items[0] if items else Figures()
    columns = list(zip(*map(msgspec.structs.astuple, items), strict=True))
    return Figures(*map(sum, columns[:-_MAPPINGS]), *map(merged, columns[-_MAPPINGS:]))  # type: ignore[arg-type]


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
