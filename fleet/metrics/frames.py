"""The stored form of readings over time.

A frame is the row of values that a machine, or a provider's fleet, had at one time. The enums below name its columns.

A chunk is a header (format version, number type, frames, columns) and then, compressed, the seconds between its frames
and their values column by column. A machine's values are 16-bit floats, good to three digits. NaN stands for unknown.
The even bytes come before the odd ones, which keeps like with like and compresses better.

The newest frames are kept uncompressed, so that each poll only appends: the header, then each frame's seconds since
the first and its values.
"""

import math
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, chain, pairwise, zip_longest

from fleet.gpus import MAX_CARDS, by_index
from fleet.providers.reports import GpuReading, HostReading

Frames = dict[int, Sequence[float]]  # by epoch second

UNKNOWN = math.nan
HALF, SINGLE, DOUBLE = "e", "f", "d"  # number types, as `struct` spells them

_PACKED, _APPENDABLE = 1, 2
_HEADER = struct.Struct("<BcHHq")


# Stored data depends on the order of these columns: only ever append to it.
class HostColumn(IntEnum):
    CPU_PCT = 0
    MEMORY_PCT = 1
    DISK_PCT = 2
    GPUS_UTIL_PCT = 3
    GPUS_MEMORY_PCT = 4


class GpuColumn(IntEnum):
    """After the host's columns, these repeat for each GPU index."""

    UTIL_PCT = 0
    MEMORY_GIB = 1
    TEMP_C = 2
    POWER_W = 3

    def of(self, index: int) -> int:
        return len(HostColumn) + index * len(GpuColumn) + self


_FIRST_COLUMNS = [GpuColumn.UTIL_PCT.of(index) for index in range(MAX_CARDS)]


class FleetColumn(IntEnum):
    MEASURED_GPUS = 0
    UTIL_PCT = 1
    POWER_KW = 2


def used_pct(available: float | None, total: float | None) -> float | None:
    return min(100.0, max(0.0, 100 - 100 * available / total)) if total and available is not None else None


def _rounded(value: float | None) -> float | None:
    """For figures whose decimals are noise, which does not compress."""
    return value and round(value)


def machine_frame(cards: Sequence[GpuReading], host: HostReading | None) -> list[float]:
    values: list[float | None] = [None] * len(HostColumn)
    if host:
        memory = used_pct(host.mem_available_mib, host.mem_total_mib)
        disk = used_pct(host.disk_available_mib, host.disk_total_mib)
        values = [*map(_rounded, (host.cpu_pct, memory, disk, host.gpus_util_pct, host.gpus_mem_pct))]
    for index, card in by_index(cards).items():
        values += [None] * (_FIRST_COLUMNS[index] - len(values))
        values += [card.util_pct, card.mem_used_mib and card.mem_used_mib / 1024, card.temp_c, _rounded(card.power_w)]
    return [UNKNOWN if value is None else value for value in values]


def fleet_frame(cards: Sequence[GpuReading]) -> list[float]:
    use = [card.util_pct for card in cards if card.util_pct is not None]
    power = [card.power_w for card in cards if card.power_w is not None]
    return [len(use), mean(use), sum(power) / 1000 if power else UNKNOWN]


def pack(frames: Frames, number: str) -> bytes:
    if not frames:
        return b""
    times = sorted(frames)
    columns = list(zip_longest(*(frames[at] for at in times), fillvalue=UNKNOWN))
    layout = f"<{len(times)}I{len(times) * len(columns)}{number}"
    body = struct.pack(layout, 0, *(b - a for a, b in pairwise(times)), *chain.from_iterable(columns))
    body = body[::2] + body[1::2]
    return _HEADER.pack(_PACKED, number.encode(), len(times), len(columns), times[0]) + zlib.compress(body, 1)


def pack_appendable(frames: Frames, number: str) -> bytes:
    first, width = min(frames), max(map(len, frames.values()))
    rows = (_appendable_row(at - first, frames[at], number, width) for at in sorted(frames))
    return _HEADER.pack(_APPENDABLE, number.encode(), len(frames), width, first) + b"".join(rows)


def append_frame(data: bytes | memoryview, at: int, values: Sequence[float], span: int) -> bytes | None:
    """None unless the frame is newer than those in `data`, no wider, and within the same `span` seconds."""
    if not data or data[0] != _APPENDABLE:
        return None
    _, number, count, width, first = _HEADER.unpack_from(data)
    (last,) = struct.unpack_from("<I", data, len(data) - (len(data) - _HEADER.size) // count)
    if at <= first + last or at // span != first // span or len(values) > width:
        return None
    header = _HEADER.pack(_APPENDABLE, number, count + 1, width, first)
    return b"".join((header, data[_HEADER.size :], _appendable_row(at - first, values, number.decode(), width)))


def _appendable_row(offset: int, values: Sequence[float], number: str, width: int) -> bytes:
    return struct.pack(f"<I{width}{number}", offset, *values, *[UNKNOWN] * (width - len(values)))


def unpack(data: bytes | memoryview) -> Frames:
    if not data:
        return {}
    form, number, count, width, first = _HEADER.unpack_from(data)
    if form == _APPENDABLE:
        rows = struct.iter_unpack(f"<I{width}{number.decode()}", data[_HEADER.size :])
        return {first + row[0]: row[1:] for row in rows}
    flat = struct.unpack(f"<{count}I{count * width}{number.decode()}", _body(data))
    return {first + offset: flat[count + row :: count] for row, offset in enumerate(accumulate(flat[:count]))}


def _body(packed: bytes | memoryview) -> bytearray:
    body = bytearray(zlib.decompress(packed[_HEADER.size :]))
    body[::2], body[1::2] = body[: len(body) // 2], body[len(body) // 2 :]
    return body


class Table:
    """Packed chunks, oldest first, read by column as they are stored. For a long stretch, frames take far longer."""

    def __init__(self, chunks: Iterable[bytes | memoryview]) -> None:
        self.times: list[int] = []
        self._parts: list[tuple[bytearray, struct.Struct, int, int]] = []
        for data in filter(None, chunks):
            _, number, count, width, first = _HEADER.unpack_from(data)
            body = _body(data)
            self.times += (first + offset for offset in accumulate(struct.unpack_from(f"<{count}I", body)))
            self._parts.append((body, struct.Struct(f"<{count}{number.decode()}"), count, width))

    @cached_property
    def width(self) -> int:
        return max((width for *_, width in self._parts), default=0)

    def column(self, index: int) -> list[float]:
        values: list[float] = []
        for body, layout, count, width in self._parts:
            values += layout.unpack_from(body, 4 * count + index * layout.size) if index < width else [UNKNOWN] * count
        return values


def roll_up(frames: Frames, step: int, *, raw: bool) -> Frames:
    """One frame for each `step` seconds. A rolled-up frame has two values for each reading: its mean and its peak."""
    groups = defaultdict(list)
    for at, values in frames.items():
        groups[at - at % step].append(values)
    rolled: Frames = {}
    for at, rows in groups.items():
        whole = zip_longest(*rows, fillvalue=UNKNOWN)
        columns = [known(column) if math.isnan(sum(column)) else column for column in whole]
        pairs = zip(columns, columns, strict=True) if raw else zip(columns[::2], columns[1::2], strict=True)
        frame: list[float] = []
        for means, peaks in pairs:
            frame += (mean(means), max(peaks) if peaks else UNKNOWN)
        rolled[at] = frame
    return rolled


def merge_frames(first: Frames, second: Frames, *, raw: bool) -> Frames:
    """At a time that both have, `second` only fills in unknown values and raises peaks."""
    frames = {**second, **first}
    for at in first.keys() & second.keys():
        pairs = [known(pair) or [UNKNOWN] for pair in zip_longest(first[at], second[at], fillvalue=UNKNOWN)]
        frames[at] = [max(pair) if column % 2 and not raw else pair[0] for column, pair in enumerate(pairs)]
    return frames


def known(values: Iterable[float]) -> list[float]:
    return [value for value in values if value == value]  # NaN alone differs from itself


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else UNKNOWN
