"""The one picture of a capacity report: a stack of GPUs for each day or month, and the demand above it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from dashboard.charts import readout_values
from dashboard.templatetags.display import DASH
from jobs.capacity.report import Day, Stack

MOST_DAYS = 400  # beyond which a column is a month
MOST_ROOM = 2  # times the tallest stack, so that a long queue does not flatten the rest
_TOPS = (1, 1.2, 1.6, 2, 2.4, 3, 4, 5, 6, 8, 10)
_SLIVER = 0.002  # of the picture's height. A part that is never taller gets no key


class Column(NamedTuple):
    name: str
    first_day: date
    nodes_known: bool
    stack: Stack
    queued: float | None


class Layer(NamedTuple):
    css: str
    label: str
    path: str


def gpu_count(value: float | None) -> str:
    return DASH if value is None else f"{value:,.0f}" if value >= 99.95 else f"{value:,.1f}".removesuffix(".0")


def layer_labels(*, measured: bool, shared: bool) -> dict[str, str]:
    """By the field of `Stack`. `shared`: other partitions have these nodes too."""
    return {
        "used": "Really used",
        "idle": "Allocated, not used",
        "unmeasured": "Allocated, not measured" if measured else "Allocated",
        "free": "Free, or in other partitions' jobs" if shared else "Free",
        "reserved": "Reserved, not allocated",
        "out": "Down or in maintenance",
    }


@dataclass(frozen=True)
class Picture:
    days: Sequence[Day]
    labels: dict[str, str]

    @property
    def each(self) -> str:
        return "day" if len(self.days) <= MOST_DAYS else "month"

    @property
    def title(self) -> str:
        return f"GPUs on average, each {self.each}"

    @cached_property
    def columns(self) -> list[Column]:
        if self.each == "day":
            return [
                Column(f"{it.day.day} {it.day:%b %Y}", it.day, it.nodes_known, it.stack, it.queued) for it in self.days
            ]
        return [_month(first, list(days)) for first, days in groupby(self.days, lambda it: it.day.replace(day=1))]

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def scale(self) -> str:
        return f"{1 / self.width:.8f}"

    @cached_property
    def _demand(self) -> list[float | None]:
        return [None if it.queued is None else it.stack.allocated + it.queued for it in self.columns]

    @cached_property
    def highest_demand(self) -> float:
        return max(filter(None, self._demand), default=0)

    @cached_property
    def top(self) -> float:
        tallest = max(sum(it.stack) for it in self.columns)
        highest = max(1, 1.02 * tallest, min(self.highest_demand, MOST_ROOM * tallest or math.inf))
        scale = 10.0 ** math.floor(math.log10(highest))
        return next(step * scale for step in _TOPS if step * scale >= highest)

    @property
    def levels(self) -> list[str]:
        return [f"{self.top * quarters / 4:,g}" for quarters in range(4, -1, -1)]

    @cached_property
    def layers(self) -> list[Layer]:
        """Those that show, from the bottom up. Where no node is known, all above the jobs is not known."""
        edges = [[0, *accumulate(it.stack)] for it in self.columns]
        bands = {css: [(it[at], it[at + 1]) for it in edges] for at, css in enumerate(self.labels)}
        bands["unknown"] = [
            (own[len(self.labels)], own[-1] if column.nodes_known else self.top)
            for column, own in zip(self.columns, edges, strict=True)
        ]
        shown = {css: it for css, it in bands.items() if any(high - low > _SLIVER * self.top for low, high in it)}
        return [Layer(css, self.labels.get(css, "Not known"), self._band(it)) for css, it in shown.items()]

    @property
    def installed(self) -> str:
        """Nodes that were out of sight for a while were installed all the same."""
        return self._steps([sum(it.stack) if it.nodes_known else None for it in self.columns])

    @property
    def demand(self) -> str:
        return self._steps(self._demand) if any(it.queued for it in self.columns) else ""

    @property
    def readout(self) -> str:
        def line(css: str, label: str, values: Sequence[float | None]) -> tuple[str, str, list[str]]:
            return f"gpus-{css}", label, list(map(gpu_count, values))

        def part(column: Column, css: str) -> float | None:
            if css == "unknown":
                return column.stack.unwatched + column.stack.unseen if column.nodes_known else None
            value: float = getattr(column.stack, css)
            return value if value or column.nodes_known else None

        lines = [
            line("installed", "Installed", [sum(it.stack) if it.nodes_known else None for it in self.columns]),
            *(line(css, label, [part(it, css) for it in self.columns]) for css, label, _ in reversed(self.layers)),
            line("demand", "Queued", [it.queued for it in self.columns]),
        ]
        places = [round((place + 0.5) / self.width, 4) for place in range(self.width)]
        return readout_values([it.name for it in self.columns], places, lines)

    def _height(self, gpus: float) -> str:
        return f"{round(100 - 100 * min(1, gpus / self.top), 1):g}"

    def _band(self, edges: Sequence[tuple[float, float]]) -> str:
        """One outline, since neighbouring shapes would show seams."""
        upper = "".join(f"V{self._height(high)}h1" for _, high in edges)
        return f"M0 100{upper}{''.join(f'V{self._height(low)}h-1' for low, _ in reversed(edges))}z"

    def _steps(self, values: Sequence[float | None]) -> str:
        moves = (
            f"{f'M{place} ' if before is None else 'V'}{self._height(value)}h1"
            for place, (before, value) in enumerate(zip((None, *values), values, strict=False))
            if value is not None
        )
        return "".join(moves)


def _month(first: date, days: list[Day]) -> Column:
    """The mean of the days whose nodes are known, if there are any."""
    days = [it for it in days if it.nodes_known] or days
    queued = [it.queued for it in days if it.queued is not None]
    stack = Stack.summed((it.stack, 1 / len(days)) for it in days)
    return Column(f"{first:%b %Y}", first, days[0].nodes_known, stack, sum(queued) / len(queued) if queued else None)
