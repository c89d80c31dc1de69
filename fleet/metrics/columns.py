"""Which reading stands in which column of a frame. Stored data depends on this order: only ever append to it."""

from collections.abc import Sequence
from enum import IntEnum

from fleet.metrics.frames import UNKNOWN, mean
from fleet.providers.readings import GpuReading, HostReading

MAX_CARDS = 256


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


def by_index(cards: Sequence[GpuReading]) -> dict[int, GpuReading]:
    """By the source's own indices, or by position where it gives none that can be used."""
    indexed = {card.index: card for card in cards if card.index is not None and 0 <= card.index < MAX_CARDS}
    return dict(sorted(indexed.items())) if len(indexed) == len(cards) else dict(enumerate(cards[:MAX_CARDS]))


def used_pct(available: float | None, total: float | None) -> float | None:
    return min(100.0, max(0.0, 100 - 100 * available / total)) if total and available is not None else None


def _whole(value: float | None) -> float | None:
    """Its decimals are noise, which does not compress."""
    return value and round(value)


def machine_frame(cards: Sequence[GpuReading], host: HostReading | None) -> list[float]:
    values: list[float | None] = [None] * len(HostColumn)
    if host:
        memory = used_pct(host.mem_available_mib, host.mem_total_mib)
        disk = used_pct(host.disk_available_mib, host.disk_total_mib)
        values = [*map(_whole, (host.cpu_pct, memory, disk, host.gpus_util_pct, host.gpus_mem_pct))]
    for index, card in by_index(cards).items():
        values += [None] * (_FIRST_COLUMNS[index] - len(values))
        values += [card.util_pct, card.mem_used_mib and card.mem_used_mib / 1024, card.temp_c, _whole(card.power_w)]
    return [UNKNOWN if value is None else value for value in values]


def fleet_frame(cards: Sequence[GpuReading]) -> list[float]:
    use = [card.util_pct for card in cards if card.util_pct is not None]
    power = [card.power_w for card in cards if card.power_w is not None]
    return [len(use), mean(use), sum(power) / 1000 if power else UNKNOWN]
