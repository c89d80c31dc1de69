"""One line of a report, in the units that people read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

import msgspec

from jobs.usage.figures import COIN, HOUR, KWH, OUTCOMES, Figures, negated, summed
from jobs.usage.prices import Prices
from jobs.usage.split import Part
from jobs.usage.waits import Waits

_outcomes = attrgetter(*OUTCOMES)


class Line(msgspec.Struct, frozen=True):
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
    waits: Waits

    @property
    def wait_p50_seconds(self) -> int | None:
        return self.waits.percentiles[0]

    @property
    def wait_p95_seconds(self) -> int | None:
        return self.waits.percentiles[1]

    @property
    def use_pct(self) -> float | None:
        return None if self.used_gpu_hours is None else 100 * self.used_gpu_hours / self.measured_gpu_hours

    @property
    def outcomes(self) -> dict[str, int]:
        return {name: count for name in OUTCOMES if (count := getattr(self, name))}

    @property
    def empty(self) -> bool:
        counts = (self.gpu_hours, self.unknown_size_hours, self.cost, self.jobs, self.requeued)
        return not any(counts) and not self.waits


_FIELDS = tuple(name for name in Line.__struct_fields__ if name not in ("key", "waits"))
FIGURES = (*_FIELDS, "wait_p50_seconds", "wait_p95_seconds")


class Heap:
    """What a line is made from. The figures are kept by era of prices."""

    def __init__(self) -> None:
        self.figures: dict[int, list[Figures]] = defaultdict(list)
        self.stored: dict[int, list[bytes]] = defaultdict(list)
        self.waits = Waits()

    @classmethod
    def of(cls, heaps: Iterable["Heap"]) -> "Heap":
        whole = cls()
        for heap in heaps:
            whole.waits.packed += heap.waits.packed
            whole.waits.loose += heap.waits.loose
            whole.waits.taken_back += heap.waits.taken_back
            for era, items in heap.figures.items():
                whole.figures[era] += items
            for era, stored in heap.stored.items():
                whole.stored[era] += stored
        return whole

    def add(self, part: Part, prices: Prices) -> None:
        self.figures[prices.era(part.day)].append(part.figures)
        if part.wait is not None:
            self.waits.loose.append(part.wait)

    def add_totals(self, era: int, figures: Sequence[bytes], waits: Sequence[bytes], *, take_back: bool) -> None:
        if take_back:
            self.figures[era].append(negated(summed((), figures)))
            self.waits.taken_back += waits
        else:
            self.stored[era] += figures
            self.waits.packed += waits

    def line(self, key: str, prices: Prices) -> Line:
        eras = {era: summed(self.figures[era], self.stored[era]) for era in {*self.figures, *self.stored}}
        whole = summed(list(eras.values()))
        cost: dict[str, int] = {}
        unpriced = 0
        for era, figures in eras.items():
            amounts, without = prices.cost(figures, era)
            unpriced += without
            for currency, amount in amounts.items():
                cost[currency] = cost.get(currency, 0) + amount
        self.waits.repeated = whole.array_waits
        outcomes = _outcomes(whole)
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
            jobs=sum(outcomes),
            **dict(zip(OUTCOMES, outcomes, strict=True)),
            requeued=whole.requeued,
            never_started=whole.never_started,
            untimed=whole.untimed,
            waits=self.waits,
        )
