"""The amounts that reports add up, and how a total stores them.

All are whole numbers, so taking a run back leaves no rounding. Times are milliseconds, or GPU-milliseconds.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import msgspec

from jobs.usage.runs import SUSPENDED, UNCERTAIN

HOUR = 3_600_000
KWH = 1_000_000_000  # energy is microwatt-hours
COIN = 1_000_000  # money is millionths
OUTCOMES = ("succeeded", "failed", "stopped", "lost", "running", "waiting")
COUNTS = (*OUTCOMES, "requeued", "never_started", "untimed", "misdated")
READINGS = ("measured", "used", "idle", "metered", "energy")  # `metered` is the time with a power reading
# Stored by position. `suspended` is a part of `held`, and `unsized` is time run with a GPU count that is not known.
PLAIN = ("held", "suspended", "uncertain", "unsized", "unmeasured", *READINGS, *COUNTS)

# Besides those, a figure's key can be:
#   ("cost", currency), ("costed", currency)   a provider's own cost, and the billed time that it is for
#   ("to_price", model, partition, qos)        the other billed time
#   a number of seconds                        how many tasks of arrays waited so long. Single waits are kept apart
Figures = defaultdict[Any, int]
new_figures: Callable[..., Figures] = partial(defaultdict, int)

_decode_keys = msgspec.json.Decoder(tuple[list[tuple[str, ...]], dict[int, int]]).decode


def add(figures: Figures, more: Figures, sign: int = 1) -> None:
    for key, amount in more.items():
        figures[key] += sign * amount


def add_time(
    figures: Figures, condition: str, what: Sequence[str], currency: str | None, time: int, amounts: Sequence[int]
) -> None:
    """`what` is a model, partition and QOS. `amounts` are the readings and the cost, if there is a `currency`."""
    if condition == UNCERTAIN:
        figures["uncertain"] += time
        return
    figures["held"] += time
    figures["unmeasured"] += max(0, time - amounts[0])
    for name, amount in zip(READINGS, amounts, strict=False):
        figures[name] += amount
    billed_as = ("to_price", *what) if currency is None else ("costed", currency)
    figures["suspended" if condition == SUSPENDED else billed_as] += time
    if currency is not None:
        figures["cost", currency] += amounts[-1]


def packed(figures: Figures) -> tuple[bytes, bytes]:
    """The keys that are not plain, and the amounts. One that overflows comes right again when its run is taken back."""
    keys = sorted(key for key, amount in figures.items() if amount and isinstance(key, tuple))
    waits = {key: tasks for key, tasks in figures.items() if tasks and isinstance(key, int)}
    amounts = [figures.get(key, 0) % 2**64 for key in (*PLAIN, *keys)]
    return msgspec.json.encode((keys, waits)), struct.pack(f"<{len(amounts)}Q", *amounts)


def unpacked(keys: bytes, amounts: bytes) -> Figures:
    named, waits = _decode_keys(keys)
    values = struct.unpack(f"<{len(amounts) // 8}q", amounts)
    return new_figures([*zip((*PLAIN, *named), values, strict=True), *waits.items()])


def held_in(hexadecimal: str) -> int:
    """Adds up the first eight bytes of some packed amounts."""
    return sum(struct.unpack(f"<{len(hexadecimal) // 16}q", bytes.fromhex(hexadecimal)))


def sums_of(groups: list[int], signs: list[int], keys: list[bytes], amounts: list[bytes]) -> list[Figures]:
    """Adds up packed figures by the number of their group. A year by owner has too many to unpack one by one."""
    import numpy as np  # 17 MB, which workers and commands have no use for

    decoded = {text: _decode_keys(text) for text in set(keys)}
    columns = [*PLAIN, *{key for named, _ in decoded.values() for key in named}]
    place = {key: number for number, key in enumerate(columns)}
    layouts = {text: np.array([place[key] for key in (*PLAIN, *it[0])], "i8").tobytes() for text, it in decoded.items()}
    lengths = np.fromiter(map(len, amounts), "i8") // 8
    cells = np.repeat(groups, lengths) * len(columns) + np.frombuffer(b"".join(map(layouts.__getitem__, keys)), "i8")
    table = np.zeros((max(groups) + 1, len(columns)), "i8")
    np.add.at(table.ravel(), cells, np.frombuffer(b"".join(amounts), "<i8") * np.repeat(signs, lengths))
    found = [new_figures(compress(zip(columns, row, strict=True), row)) for row in table.tolist()]
    if with_waits := {text: new_figures(waits) for text, (_, waits) in decoded.items() if waits}:
        for group, sign, text in compress(zip(groups, signs, keys, strict=True), map(with_waits.get, keys)):
            add(found[group], with_waits[text], sign)
    return found
