"""The usage report's column charts, with a column for each day or month."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial

from django.utils import timezone
from django.utils.html import format_html_join
from django.utils.safestring import SafeString

from fleet.providers.text import duration
from jobs.usage.lines import Line
from jobs.usage.selection import Selection

MOST_CURRENCIES = 3
FEWEST_SLOTS = 7  # so that a single day is a column, and not a wall

Slot = tuple[str, Line | None]


@dataclass(frozen=True)
class Columns:
    title: str
    layers: dict[str, str]  # labels by CSS class, from the bottom up
    slots: Sequence[Slot]
    values: Callable[[Line], Sequence[float]]  # one for each layer
    words: Callable[[float], str] = "{:,.0f}".format
    unit: str = ""  # of the axis
    per_unit: float = 1
    stacked: bool = True  # otherwise each layer stands before the one below

    @property
    def width(self) -> int:
        return max(FEWEST_SLOTS, len(self.slots))

    @property
    def highest(self) -> float:
        return max(((sum if self.stacked else max)(self.values(line)) for _, line in self.slots if line), default=0)

    @property
    def top(self) -> float:
        highest = max(self.highest / self.per_unit, 0.01)
        scale = 10.0 ** math.floor(math.log10(highest))
        return self.per_unit * next((m * scale for m in (1, 2, 3, 4, 6, 8) if m * scale >= highest), 10 * scale)

    @property
    def levels(self) -> list[str]:
        top = self.top / self.per_unit
        scale, suffix = (1e6, "M") if top >= 2e6 else (1e3, "k") if top >= 2e4 else (1, "")
        return [f"{top / scale:,g}{suffix}{self.unit}", f"{top / scale / 2:,g}{suffix}{self.unit}", "0"]

    @property
    def moments(self) -> list[str]:
        names = [name for name, _ in self.slots]
        return names if len(names) == 1 else [names[0], names[-1]]

    @property
    def paths(self) -> dict[str, str]:
        top, shapes = self.top, dict.fromkeys(self.layers, "")
        for place, (_, line) in enumerate(self.slots):
            base, left = 100.0, (place + 0.5) * self.width / len(self.slots) - 0.4
            for css, value in zip(self.layers, self.values(line) if line else (), strict=False):
                if (height := 100 * value / top) > 0:
                    shapes[css] += f"M{left:.2f} {base:.2f}h.8v-{height:.2f}h-.8z"
                    base -= height if self.stacked else 0
        return shapes

    @property
    def tips(self) -> SafeString:
        step, tips = self.width / len(self.slots), []
        for place, (name, line) in enumerate(self.slots):
            figures = zip(self.layers.values(), self.values(line) if line else (), strict=False)
            text = "\n".join([name, *(f"{label}: {self.words(value)}" for label, value in figures if value)])
            tips.append((f"{place * step:.2f}", f"{step:.2f}", text))
        return format_html_join("", '<rect x="{}" width="{}" height="100"><title>{}</title></rect>', tips)


def charts_of(selection: Selection, step: str, lines: list[Line]) -> list[Columns]:
    """Those that have something to show."""
    if not lines:
        return []
    slots = _slots(selection, step, lines)
    uses = {"used": "Used", "spare": "Unused", "idle": "Idle", "unmeasured": "Not measured"}
    outcomes = {"succeeded": "Succeeded", "failed": "Failed", "stopped": "Stopped", "lost": "Lost"}
    charts = [
        Columns(f"GPU-hours allocated each {step}", uses, slots, _uses, "{:,.1f}".format),
        Columns("Jobs that ended", outcomes, slots, lambda line: [getattr(line, name) for name in outcomes]),
        _waits(slots, max(line.wait_p95_seconds or 0 for line in lines)),
        Columns("Energy in kWh", {"used": "kWh"}, slots, lambda line: [line.energy_kwh or 0], "{:,.1f}".format),
    ]
    for currency in sorted({name for line in lines for name in line.cost})[:MOST_CURRENCIES]:
        title = f"Cost in {currency or 'an unnamed unit'}"
        charts.append(Columns(title, {"used": "Cost"}, slots, partial(_cost, currency), "{:,.2f}".format))
    return [chart for chart in charts if chart.highest > 0]


def _uses(line: Line) -> list[float]:
    measured = (line.gpu_hours or 0) - line.unmeasured_gpu_hours
    used = min(measured, line.used_gpu_hours or 0)
    idle = min(measured - used, line.idle_gpu_hours or 0)
    return [used, measured - used - idle, idle, line.unmeasured_gpu_hours]


def _cost(currency: str, line: Line) -> list[float]:
    return [line.cost.get(currency, 0)]


def _waits(slots: list[Slot], longest: int) -> Columns:
    def waits(line: Line) -> list[float]:
        return [line.wait_p95_seconds or 0, line.wait_p50_seconds or 0]

    unit, seconds = (" h", 3600) if longest >= 7200 else (" min", 60) if longest >= 120 else (" s", 1)
    layers = {"spare": "95th percentile", "used": "Median"}
    return Columns("Wait in the queue", layers, slots, waits, duration, unit, seconds, stacked=False)


def _slots(selection: Selection, step: str, lines: list[Line]) -> list[Slot]:
    """Days that are still to come are left out, as are the months before the first and after the last with use."""
    by_key = {line.key: line for line in lines}
    if step == "day":
        last = min(selection.last, max(timezone.localdate(), date.fromisoformat(lines[-1].key)))
        days = [selection.first + timedelta(days=ahead) for ahead in range((last - selection.first).days + 1)]
        return [(f"{day.day} {day:%b %Y}", by_key.get(str(day))) for day in days]
    first, final = (12 * int(line.key[:4]) + int(line.key[5:]) - 1 for line in (lines[0], lines[-1]))
    months = [date(number // 12, number % 12 + 1, 1) for number in range(first, final + 1)]
    return [(f"{month:%b %Y}", by_key.get(f"{month:%Y-%m}")) for month in months]
