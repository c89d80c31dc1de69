"""A line of a usage report, and the sums that it is made from."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from jobs.usage.figures import COIN, COUNTS, HOUR, KWH, OUTCOMES, Figures, add, new_figures
from jobs.usage.prices import Prices
from jobs.usage.totals import Part, joined
from jobs.usage.waits import Waits, repack


class Line(msgspec.Struct, frozen=True):
    """One line of a report, in the units that people read. None is not known. See docs/reference/usage.md."""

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
    misdated: int
    suspended_gpu_hours: float
    uncertain_gpu_hours: float
    waits: Waits
    billed: dict[str, float]  # the billed GPU-hours by currency; "" is those with no price

    @property
    def billed_gpu_hours(self) -> float:
        return sum(self.billed.values())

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
        counts = (
            self.gpu_hours,
            self.uncertain_gpu_hours,
            self.unknown_size_hours,
            self.cost,
            self.jobs,
            self.requeued,
        )
        return not any(counts) and not self.waits


FIGURES = (*Line.__struct_fields__[1:-2], "wait_p50_seconds", "wait_p95_seconds")


class Accumulator:
    """What a line is made from. The figures are kept by era: the days between two changes of price."""

    def __init__(self) -> None:
        self.figures: dict[int, Figures] = defaultdict(new_figures)
        self.waits = Waits()

    @classmethod
    def of(cls, accumulators: Iterable["Accumulator"]) -> "Accumulator":
        whole = cls()
        for accumulator in accumulators:
            whole.waits.packed += accumulator.waits.packed
            whole.waits.taken_back += accumulator.waits.taken_back
            for era, figures in accumulator.figures.items():
                add(whole.figures[era], figures)
        return whole

    def add(self, era: int, part: Part) -> None:
        add(self.figures[era], part.figures)
        self.waits.packed.append(repack(b"", part.waits))

    def line(self, key: str, prices: Prices) -> Line:
        whole = joined([Part(figures) for figures in self.figures.values()]).figures
        cost, billed, unpriced, repeated = defaultdict[str, float](float), new_figures(), 0, new_figures()
        for era, figures in self.figures.items():
            for name, amount in [item for item in figures.items() if item[1] and type(item[0]) is not str]:
                if isinstance(name, int):
                    repeated[name] += amount
                elif name[0] == "cost":
                    cost[name[1]] += amount / COIN
                elif name[0] == "costed":
                    billed[name[1]] += amount
                elif price := prices.rate(*name[1:], era):
                    billed[price[0]] += amount
                    cost[price[0]] += float(price[1]) * amount / HOUR
                else:
                    billed[""] += amount
                    unpriced += amount
        self.waits.repeated = repeated
        return Line(
            key=key,
            gpu_hours=None if (whole["unsized"] or whole["untimed"]) and not whole["held"] else whole["held"] / HOUR,
            suspended_gpu_hours=whole["suspended"] / HOUR,
            uncertain_gpu_hours=whole["uncertain"] / HOUR,
            unknown_size_hours=whole["unsized"] / HOUR,
            used_gpu_hours=whole["used"] / HOUR if whole["measured"] else None,
            idle_gpu_hours=whole["idle"] / HOUR if whole["measured"] else None,
            measured_gpu_hours=whole["measured"] / HOUR,
            unmeasured_gpu_hours=whole["unmeasured"] / HOUR,
            energy_kwh=whole["energy"] / KWH if whole["energy"] else None,
            unmetered_gpu_hours=max(0, whole["held"] - whole["metered"]) / HOUR,
            cost={currency: round(cost[currency], 9) for currency in sorted(cost)},
            billed={currency: time / HOUR for currency, time in billed.items()},
            unpriced_gpu_hours=unpriced / HOUR,
            jobs=sum(map(whole.__getitem__, OUTCOMES)),
            **{name: whole[name] for name in COUNTS},
            waits=self.waits,
        )
