"""The spread of peak GPU memory on each model, against the sizes in which cards are sold."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fleet.catalog import GpuModel, sold_gb
from jobs.usage.demand import CARD_SIZES, PEAK_JOBS, PEAK_TIME, SHARED, UNMEASURED
from jobs.usage.figures import HOUR


class Band(NamedTuple):
    """The jobs whose fullest GPU needed a card of this size, and no smaller one."""

    gb: float | None  # None above the largest size that is listed, on a card whose own size was not read
    jobs: int
    gpu_hours: float


class Spread(NamedTuple):
    model: str
    card_gb: list[float]  # the sizes of the cards that were measured
    bands: list[Band]  # the smallest first
    unmeasured_jobs: int
    unmeasured_gpu_hours: float
    shared_jobs: int  # on a slice or a shared card, or on several models. Their peaks are left out
    shared_gpu_hours: float

    @property
    def measured_jobs(self) -> int:
        return sum(band.jobs for band in self.bands)

    @property
    def measured_gpu_hours(self) -> float:
        return sum(band.gpu_hours for band in self.bands)

    @property
    def gpu_hours(self) -> float:
        return self.measured_gpu_hours + self.unmeasured_gpu_hours + self.shared_gpu_hours

    @property
    def smaller_sizes(self) -> list[int]:
        return [gb for gb in CARD_SIZES if gb < max(self.card_gb, default=CARD_SIZES[-1] + 1)]

    def fitting(self, gb: float) -> tuple[float | None, float | None]:
        """The percentages of the measured GPU-hours and of the measured jobs that a card of this size would hold."""
        bands = [band for band in self.bands if band.gb and band.gb <= gb]
        hours, jobs = self.measured_gpu_hours, self.measured_jobs
        return (
            100 * sum(band.gpu_hours for band in bands) / hours if hours else None,
            100 * sum(band.jobs for band in bands) / jobs if jobs else None,
        )

    @property
    def telling_size(self) -> int | None:
        """The smallest card that would hold half of the hours, or else the largest that is smaller than its own."""
        sizes = self.smaller_sizes if self.measured_gpu_hours else []
        return next((gb for gb in sizes if (self.fitting(gb)[0] or 0) >= 50), max(sizes, default=None))


def spread_of(model: GpuModel, figures: Mapping[str, int]) -> Spread:
    """`figures` are those of the ledger's sums."""
    sizes: set[float] = set()
    found: dict[str, Counter[float | None]] = {PEAK_JOBS: Counter(), PEAK_TIME: Counter()}
    for key, amount in figures.items():
        kind, *band = key.split()
        if kind in found and len(band) == 2 and amount:
            card_mib, needed = map(int, band)
            own = [sold_gb(card_mib, model)] if card_mib else []
            sizes.update(own)
            found[kind][min(filter(None, (needed, *own)), default=None)] += amount
    in_order = sorted({*found[PEAK_JOBS], *found[PEAK_TIME]}, key=lambda gb: (gb is None, gb))
    return Spread(
        model.name,
        sorted(sizes),
        [Band(gb, found[PEAK_JOBS][gb], found[PEAK_TIME][gb] / HOUR) for gb in in_order],
        figures.get(f"{PEAK_JOBS} {UNMEASURED}", 0),
        figures.get(f"{PEAK_TIME} {UNMEASURED}", 0) / HOUR,
        figures.get(f"{PEAK_JOBS} {SHARED}", 0),
        figures.get(f"{PEAK_TIME} {SHARED}", 0) / HOUR,
    )
