"""Every chart, drawn as SVG on the server: readings over time, usage by day or month, and training curves.

static/js/charts.js adds the time axes, which depend on the reader's zone and screen, and reads out the values.
"""

import json
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from django.http import HttpRequest
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from dashboard.live import Context
from fleet.cache import shared
from fleet.gpus import by_index
from fleet.metrics.frames import FleetColumn, GpuColumn, HostColumn
from fleet.metrics.history import Line, Period, Window, averaged, summed
from fleet.models import Feed, Machine, Series
from fleet.providers.utils.text import duration, gpu_hours
from jobs.efficiency.attribution import GpuPeriods
from jobs.models import GpuSummary, Job
from jobs.usage.lines import Line as UsageLine
from jobs.usage.selections import Selection

RANGES = {"1h": 3600, "6h": 6 * 3600, "24h": 86_400, "7d": 7 * 86_400, "30d": 30 * 86_400, "1y": 365 * 86_400}
WHOLE_RUN = "run"
MAX_LINES = 8
MAX_JOB_NODES = 32
_GPU_CHARTS = (
    (GpuColumn.UTIL_PCT, "GPU use", "%"),
    (GpuColumn.MEMORY_GIB, "GPU memory", " GiB"),
    (GpuColumn.TEMP_C, "Temperature", " °C"),
    (GpuColumn.POWER_W, "Power", " W"),
)

MAX_CURRENCIES = 3
MIN_SLOTS = 7  # so that a single day is a column, and does not fill the chart


class Slot(NamedTuple):
    name: str
    line: UsageLine | None
    first_day: date
    each: str  # day or month


STEP_CHART_WIDTH = 1000
HOVER_POINTS = 150


@lru_cache(maxsize=1024)  # sparklines have whole percents
def _height(value: float, top: float) -> str:
    return f"{round(100 - 100 * min(value, top) / top, 1):g}"


def round_bound(value: float) -> float:
    """The nearest round end for an axis that runs from 0 to this."""
    if not 1e-300 < abs(value) < 1e300:
        return value
    power = math.floor(math.log10(abs(value)))
    bounds = (float(f"{leading}e{power}") for leading in (1, 2, 3, 4, 6, 8, 10))
    return math.copysign(next(bound for bound in bounds if bound >= abs(value)), value)


def svg_path(points: Sequence[float | None], top: float) -> str:
    """In a box of one unit for each point, and 100 high. Each run of known points starts anew, leaving gaps."""
    steps, drawing = [], False
    for position, value in enumerate(points):
        if value is not None:
            height = _height(value, top)
            steps.append(f"L{position} {height}" if drawing else f"M{position} {height}h0")
        drawing = value is not None
    return "".join(steps)


# Line charts of readings over time


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    window: Window
    lines: list[Line]

    @cached_property
    def top(self) -> float:
        highest = max((max(filter(None, line.means), default=0) for line in self.lines), default=0)
        return 100 if self.unit == "%" and highest <= 100.5 else round_bound(highest or 1)

    @property
    def levels(self) -> list[str]:
        return [f"{level:,g}{self.unit}" for level in (self.top, self.top / 2, 0)]

    @property
    def width(self) -> int:
        return max(1, self.window.count - 1)

    @cached_property
    def paths(self) -> SafeString:
        return SafeString("".join(_line_path(number, line) for number, line in enumerate(self.lines)))


def _line_path(number: int, line: Line) -> str:
    """In the readings' own unit, so that the browser reads the means from it. Each run of known points starts anew."""
    points = "".join([f"L{at} {mean:.3g}" if mean is not None else "|" for at, mean in enumerate(line.means)])
    runs = (run[1:].partition("L") for run in points.split("|") if run)
    shape = "".join(f"M{first}h0{more}{rest}" for first, more, rest in runs)
    pairs = zip(line.means, line.peaks, strict=True) if line.peaks != line.means else ()
    peaks = ",".join([f"{peak:.3g}" if peak and peak != mean else "" for mean, peak in pairs]).rstrip(",")
    path = '<path class="line-{}" d="{}" data-label="{}" data-peaks="{}"/>'
    return format_html(path, number, SafeString(shape), line.label, SafeString(peaks))


def readout_values(names: list[str], places: list[float], lines: list[tuple[str, str, list[str]]]) -> str:
    """To be read out: each point's name and place from 0 to 1, and each line's CSS class, label and figures."""
    return json.dumps({"names": names, "places": places, "lines": lines}, separators=(",", ":"))


def _chosen_range(request: HttpRequest, default: str) -> str:
    return request.GET["range"] if request.GET.get("range") in RANGES else default


def _window(series: Sequence[Series], start: float, end: float, sites: Sequence[str] | None = None) -> Window:
    intervals = (interval for site, interval in _reading_intervals() if not sites or site in sites)
    return Window(series, int(start), int(end) + 1, max(intervals, default=0))


@shared()
def _reading_intervals() -> list[tuple[str, int]]:
    feeds = Feed.objects.filter(name="metrics", provider__archived_at=None)
    return list(feeds.values_list("provider__site", "interval"))


def _panel(charts: list[Chart], chosen: str, *extra_ranges: str, note: str = "") -> Context:
    for chart in charts:
        chart.lines[:] = [line for line in chart.lines if line.means.count(None) < len(line.means)]
    drawn = [chart for chart in charts if chart.lines]
    return {"charts": drawn, "chosen": chosen, "ranges": [*extra_ranges, *RANGES], "note": note}


def _gpu_charts(window: Window, gpus: Mapping[tuple[Series, int, str], Period | None]) -> list[Chart]:
    charts = []
    for column, title, unit in _GPU_CHARTS:
        lines = [
            window.within(window.line(series, column.of(index), label), period)
            for (series, index, label), period in gpus.items()
        ]
        if len(lines) > MAX_LINES:
            lines = [averaged(f"Mean of {len(lines)} GPUs", lines)]
        charts.append(Chart(title, unit, window, lines))
    return charts


def fleet_charts(request: HttpRequest) -> Context | None:
    return _fleet_charts(_chosen_range(request, "24h"))


@shared("metrics", seconds=30)
def _fleet_charts(chosen: str) -> Context | None:
    series = list(Series.objects.filter(provider__isnull=False))
    if not series:
        return None
    now = time.time()
    window = _window(series, now - RANGES[chosen], now)
    lines = {column: [window.line(item, column) for item in series] for column in FleetColumn}
    use = averaged("Mean use", lines[FleetColumn.UTIL_PCT], lines[FleetColumn.MEASURED_GPUS])
    power = summed("Power", lines[FleetColumn.POWER_KW])
    charts = [Chart("Mean use of the measured GPUs", "%", window, [use]), Chart("Their power", " kW", window, [power])]
    return _panel(charts, chosen)


def node_charts(request: HttpRequest, machine: Machine) -> Context:
    now, series, chosen = time.time(), machine.series, _chosen_range(request, "6h")
    window = _window([series], now - RANGES[chosen], now, [machine.site])
    indices = {*by_index(machine.cards), *machine.faults.filter(ended_at=None).values_list("gpu_index", flat=True)}
    charts = _gpu_charts(window, {(series, index, f"GPU {index}"): None for index in sorted(indices)})
    together = {HostColumn.GPUS_UTIL_PCT: "Use", HostColumn.GPUS_MEMORY_PCT: "Memory"}
    charts.append(Chart("All its GPUs", "%", window, [window.line(series, *labelled) for labelled in together.items()]))
    labels = {HostColumn.CPU_PCT: "CPU", HostColumn.MEMORY_PCT: "Memory", HostColumn.DISK_PCT: "Fullest disk"}
    charts.append(Chart("Host", "%", window, [window.line(series, *labelled) for labelled in labels.items()]))
    return _panel(charts, chosen)


def job_charts(
    request: HttpRequest,
    job: Job,
    summaries: Sequence[GpuSummary],
    own: Series | None,
    held: GpuPeriods | None = None,
) -> Context | None:
    """Shows each GPU only while the job held it: before and after, the readings belong to other jobs."""
    if not ((summaries or own) and job.started_at):
        return None
    machines = list(dict.fromkeys(summary.machine for summary in summaries))
    series = {item.machine_id: item for item in Series.objects.filter(machine__in=machines[:MAX_JOB_NODES])}
    chosen, end = _chosen_range(request, WHOLE_RUN), job.ended_at.timestamp() if job.ended_at else time.time()
    start = min(end, max(job.started_at.timestamp(), end - RANGES.get(chosen, RANGES["1y"])))
    window = _window([own] if own else list(series.values()), start, end, [job.provider.site])
    gpus = {}
    for summary in summaries:
        if summary.machine in series:
            label = f"{summary.node if len(machines) > 1 else 'GPU'} {summary.index}"
            gpus[series[summary.machine], summary.index, label] = (
                held.get((summary.node, summary.index)) if held else None
            )
    note = f"The first {MAX_JOB_NODES} of its {len(machines)} nodes." if len(machines) > MAX_JOB_NODES else ""
    charts = _gpu_charts(window, gpus)
    if own:
        charts.append(Chart("CPU", "%", window, [window.line(own, HostColumn.CPU_PCT, "CPU")]))
        charts.append(Chart("Memory", "%", window, [window.line(own, HostColumn.MEMORY_PCT, "Memory")]))
    return _panel(charts, chosen, WHOLE_RUN, note=note)


# Column charts of the usage report, with a column for each day or month


@dataclass(frozen=True)
class ColumnChart:
    title: str
    layers: dict[str, str]  # labels by CSS class, from the bottom up
    slots: Sequence[Slot]
    values: Callable[[UsageLine], Sequence[float | None]]  # one for each layer
    format_value: Callable[[float], str] = "{:,.0f}".format
    unit: str = ""  # of the axis
    per_unit: float = 1
    stacked: bool = True  # otherwise each layer is drawn in front of the one before

    @property
    def width(self) -> int:
        return max(MIN_SLOTS, len(self.slots))

    @cached_property
    def _columns(self) -> list[Sequence[float | None]]:
        return [self.values(slot.line) if slot.line else [None] * len(self.layers) for slot in self.slots]

    @cached_property
    def highest(self) -> float:
        return max(
            ((sum if self.stacked else max)(value or 0 for value in column) for column in self._columns), default=0
        )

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
    def paths(self) -> dict[str, str]:
        top, shapes = self.top, dict.fromkeys(self.layers, "")
        for place, column in enumerate(self._columns):
            base, left = 100.0, (place + 0.5) * self.width / len(self.slots) - 0.4
            for css, value in zip(self.layers, column, strict=True):
                if (height := 100 * (value or 0) / top) > 0:
                    shapes[css] += f"M{left:.2f} {base:.2f}h.8v-{height:.2f}h-.8z"
                    base -= height if self.stacked else 0
        return shapes

    @property
    def readout(self) -> str:
        places = [round((place + 0.5) / len(self.slots), 4) for place in range(len(self.slots))]
        lines = [
            (f"layer-{css}", label, ["\N{EN DASH}" if value is None else self.format_value(value) for value in values])
            for (css, label), values in zip(self.layers.items(), zip(*self._columns, strict=True), strict=True)
        ]
        return readout_values([slot.name for slot in self.slots], places, lines)


def usage_charts(selection: Selection, step: str, lines: list[UsageLine]) -> list[ColumnChart]:
    """Leaves out the charts that would be empty."""
    if not lines:
        return []
    slots = _slots(selection, step, lines)
    uses = {"used": "Used", "spare": "Unused", "idle": "Idle", "unmeasured": "Not measured"}
    outcomes = {"succeeded": "Succeeded", "failed": "Failed", "stopped": "Stopped", "lost": "Lost"}
    charts = [
        ColumnChart(f"GPU-hours allocated each {step}", uses, slots, _hours_by_use, gpu_hours),
        ColumnChart("Jobs that ended", outcomes, slots, lambda line: [getattr(line, name) for name in outcomes]),
        _wait_chart(slots, max(line.wait_p95_seconds or 0 for line in lines)),
        ColumnChart("Energy in kWh", {"used": "kWh"}, slots, lambda line: [line.energy_kwh], "{:,.1f}".format),
    ]
    for currency in sorted({name for line in lines for name in line.cost})[:MAX_CURRENCIES]:
        title = f"Cost in {currency or 'an unnamed unit'}"
        charts.append(ColumnChart(title, {"used": "Cost"}, slots, partial(_cost, currency), "{:,.2f}".format))
    return [chart for chart in charts if chart.highest > 0]


def _hours_by_use(line: UsageLine) -> list[float]:
    measured = (line.gpu_hours or 0) - line.unmeasured_gpu_hours
    used = min(measured, line.used_gpu_hours or 0)
    idle = min(measured - used, line.idle_gpu_hours or 0)
    return [used, measured - used - idle, idle, line.unmeasured_gpu_hours]


def _cost(currency: str, line: UsageLine) -> list[float | None]:
    return [line.cost.get(currency)]


def _wait_chart(slots: list[Slot], longest: int) -> ColumnChart:
    def waits(line: UsageLine) -> list[float | None]:
        return [line.wait_p95_seconds, line.wait_p50_seconds]

    unit, seconds = (" h", 3600) if longest >= 7200 else (" min", 60) if longest >= 120 else (" s", 1)
    layers = {"spare": "95th percentile", "used": "Median"}
    return ColumnChart("Wait in the queue", layers, slots, waits, duration, unit, seconds, stacked=False)


def _slots(selection: Selection, step: str, lines: list[UsageLine]) -> list[Slot]:
    """Days that are still to come are left out, as are the months before the first and after the last with use."""
    by_key = {line.key: line for line in lines}
    if step == "day":
        last = min(selection.last, max(timezone.localdate(), date.fromisoformat(lines[-1].key)))
        days = [selection.first + timedelta(days=ahead) for ahead in range((last - selection.first).days + 1)]
        return [Slot(f"{day.day} {day:%b %Y}", by_key.get(str(day)), day, step) for day in days]
    first, final = (12 * int(line.key[:4]) + int(line.key[5:]) - 1 for line in (lines[0], lines[-1]))
    months = [date(number // 12, number % 12 + 1, 1) for number in range(first, final + 1)]
    return [Slot(f"{month:%b %Y}", by_key.get(f"{month:%Y-%m}"), month, step) for month in months]


# Line charts over the steps of a training run


@dataclass(frozen=True)
class StepChart:
    """One curve of a training run."""

    title: str
    points: list[tuple[int, float | None]]
    last_step: int

    @property
    def _bounds(self) -> tuple[float, float]:
        values = [value for _, value in self.points if value is not None]
        low, high = round_bound(min(0.0, *values)), round_bound(max(0.0, *values))
        return low, high if high > low else 1.0

    @property
    def levels(self) -> list[str]:
        low, high = self._bounds
        return [f"{level:.3g}" for level in (high, low / 2 + high / 2, low)]

    @property
    def steps(self) -> list[int]:
        return [0, self.last_step // 2, self.last_step]

    @property
    def path(self) -> str:
        (low, high), moves, drawing = self._bounds, [], False
        for step, value in self.points:
            if value is not None:
                height = 100 * ((high / 2 - value / 2) / (high / 2 - low / 2))  # halved, or they could overflow
                spot = f"{STEP_CHART_WIDTH * step / self.last_step:.0f} {height:.1f}"
                moves.append(f"L{spot}" if drawing else f"M{spot}h0")
            drawing = value is not None
        return "".join(moves)

    @property
    def readout(self) -> str:
        steps = [step for step, _ in self.points]
        spots = (self.last_step * position / (HOVER_POINTS - 1) for position in range(HOVER_POINTS))
        near = dict(self.points[min(bisect_left(steps, spot), len(steps) - 1)] for spot in spots).items()
        values = ["NaN" if value is None else f"{value:.4g}" for _, value in near]
        places = [round(step / self.last_step, 4) for step, _ in near]
        return readout_values([f"Step {step:,}" for step, _ in near], places, [("line-0", self.title, values)])
