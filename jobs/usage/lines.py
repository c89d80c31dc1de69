"""One line of a report, in the units that people read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jobs.usage.figures import COIN, HOUR, KWH, OUTCOMES, Figures, summed
from jobs.usage.prices import Prices
from jobs.usage.split import Part
from jobs.usage.waits import percentiles


@dataclass(frozen=True)
class Line:
    """None is not known. docs/usage.md describes each figure."""

    key: str
    gpu_hours: float | None
    unknown_size_hours: float
    used_gpu_hours: float | None
    idle_gpu_hours: float | None
    measured_gpu_hours: float
    unmeasured_gpu_hours: float
    energy_kwh: float | None
    unmetered_gpu_hours: float
    cost: dict[str, float]
    unpriced_gpu_hours: float
    jobs: int
    succeeded: int
    failed: int
    stopped: int
    lost: int
    running: int
    waiting: int
    requeued: int
    never_started: int
    untimed: int
    wait_p50_seconds: int | None
    wait_p95_seconds: int | None

    @property
    def use_pct(self) -> float | None:
        return None if self.used_gpu_hours is None else 100 * self.used_gpu_hours / self.measured_gpu_hours

    @property
    def outcomes(self) -> dict[str, int]:
        return {name: count for name in OUTCOMES if (count := getattr(self, name))}

    @property
    def empty(self) -> bool:
        counts = (self.gpu_hours, self.unknown_size_hours, self.cost, self.jobs, self.requeued)
        return not any(counts) and self.wait_p50_seconds is None


class Heap:
    """What a line is made from."""

    def __init__(self) -> None:
        self.figures: dict[int, list[Figures]] = defaultdict(list)  # by era of prices
        self.waits: list[Sequence[int]] = []  # each sorted

    @classmethod
    def of(cls, heaps: Iterable["Heap"]) -> "Heap":
        whole = cls()
        for heap in heaps:
            whole.waits += heap.waits
            for era, items in heap.figures.items():
                whole.figures[era] += items
        return whole

    def add(self, part: Part, prices: Prices) -> None:
        self.figures[prices.era(part.day)].append(part.figures)
        if part.wait is not None:
            self.waits.append((part.wait,))

    def line(self, key: str, prices: Prices) -> Line:
        eras = {era: summed(items) for era, items in self.figures.items()}
        whole = summed(list(eras.values()))
        cost: dict[str, int] = defaultdict(int)
        unpriced = 0
        for era, figures in eras.items():
            amounts, without = prices.cost(figures, era)
            unpriced += without
            for currency, amount in amounts.items():
                cost[currency] += amount
        p50, p95 = percentiles(self.waits, whole.array_waits, 50, 95)
        return Line(
            key=key,
            gpu_hours=None if (whole.unsized or whole.untimed) and not whole.held else whole.held / HOUR,
            unknown_size_hours=whole.unsized / HOUR,
            used_gpu_hours=whole.used / HOUR if whole.measured else None,
            idle_gpu_hours=whole.idle / HOUR if whole.measured else None,
            measured_gpu_hours=whole.measured / HOUR,
            unmeasured_gpu_hours=whole.unmeasured / HOUR,
            energy_kwh=whole.energy / KWH if whole.energy else None,
            unmetered_gpu_hours=max(0, whole.held - whole.metered) / HOUR,
            cost={currency: cost[currency] / COIN for currency in sorted(cost)},
            unpriced_gpu_hours=unpriced / HOUR,
            jobs=sum(getattr(whole, name) for name in OUTCOMES),
            **{name: getattr(whole, name) for name in (*OUTCOMES, "requeued", "never_started", "untimed")},
            wait_p50_seconds=p50,
            wait_p95_seconds=p95,
        )
