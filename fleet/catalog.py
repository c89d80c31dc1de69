"""GPU models: one name, memory and slice size for each spelling."""

from typing import NamedTuple


class GpuModel(NamedTuple):
    name: str
    memory_gib: int | None = None
    share: float = 1  # of a card, for a slice


class Catalog:
    def model(self, spelling: str) -> GpuModel:
        return GpuModel(spelling)

    def matches(self, wanted: str, spelling: str) -> bool:
        return wanted.casefold() == spelling.casefold()


def current() -> Catalog:
    return Catalog()
