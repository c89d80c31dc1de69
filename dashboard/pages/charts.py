"""The charts of the overview and of the node and job pages, drawn as SVG on the server."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache

from django.db.models import Max
from django.http import HttpRequest

from dashboard.pages.live import Context
from fleet.metrics.columns import FleetColumn, GpuColumn, HostColumn, by_index
from fleet.metrics.lines import Line, Period, Points, Window, averaged, summed
from fleet.models import Feed, Machine, Series
from fleet.summaries import shared
from jobs.gpu_use.periods import GpuPeriods
from jobs.gpu_use.tally import Tally
from jobs.models import Job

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


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    window: Window
    lines: list[Line]

    @cached_property
    def top(self) -> float:
        highest = max((value for line in self.lines for value in line.means if value), default=1)
        return 100 if self.unit == "%" else round_bound(highest)

    @property
    def levels(self) -> list[str]:
        return [f"{level:,g}{self.unit}" for level in (self.top, self.top / 2, 0)]

    @property
    def width(self) -> int:
        return max(1, self.window.count - 1)

    @property
    def times(self) -> list[datetime]:
        seconds = self.width * self.window.step
        return [datetime.fromtimestamp(self.window.start + seconds * part, UTC) for part in (0, 0.5, 1)]

    @cached_property
    def paths(self) -> list[str]:
        top = self.top
        return [svg_path(line.means, top) for line in self.lines]

    @cached_property
    def hover(self) -> str:
        lines = [[line.label, _rounded(line.means), _rounded(line.peaks)] for line in self.lines]
        data = {"start": self.window.start, "step": self.window.step, "unit": self.unit, "lines": lines}
        return json.dumps(data, separators=(",", ":"))


def _rounded(points: Points) -> Points:
    return [value and (round(value) if value >= 20 else round(value, 1)) for value in points]


def _chosen(request: HttpRequest, default: str) -> str:
    return request.GET["range"] if request.GET.get("range") in RANGES else default


def _window(series: Sequence[Series], start: float, end: float, sites: Sequence[str] | None = None) -> Window:
    feeds = Feed.objects.filter(name="metrics", provider__archived_at=None)
    interval = (feeds.filter(provider__site__in=sites) if sites else feeds).aggregate(most=Max("interval"))["most"]
    return Window(series, int(start), int(end) + 1, interval or 0)


def _panel(charts: list[Chart], chosen: str, *extra_ranges: str, note: str = "") -> Context:
    for chart in charts:
        chart.lines[:] = [line for line in chart.lines if any(value is not None for value in line.means)]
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
    return _fleet_charts(_chosen(request, "24h"))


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
    return _node_charts(machine, _chosen(request, "6h"))


@shared("metrics", seconds=30)
def _node_charts(machine: Machine, chosen: str) -> Context:
    now, series = time.time(), machine.series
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
    tallies: Sequence[Tally],
    own: Series | None,
    held: GpuPeriods | None = None,
) -> Context | None:
    """Only while it held each GPU: before and after, the readings are other jobs'."""
    if not ((tallies or own) and job.started_at):
        return None
    machines = list(dict.fromkeys(tally.machine for tally in tallies))
    series = {item.machine_id: item for item in Series.objects.filter(machine__in=machines[:MAX_JOB_NODES])}
    chosen, end = _chosen(request, WHOLE_RUN), job.ended_at.timestamp() if job.ended_at else time.time()
    start = min(end, max(job.started_at.timestamp(), end - RANGES.get(chosen, RANGES["1y"])))
    window = _window([own] if own else list(series.values()), start, end, [job.provider.site])
    gpus = {}
    for tally in tallies:
        if tally.machine in series:
            label = f"{tally.node if len(machines) > 1 else 'GPU'} {tally.index}"
            gpus[series[tally.machine], tally.index, label] = held.get((tally.node, tally.index)) if held else None
    note = f"The first {MAX_JOB_NODES} of its {len(machines)} nodes." if len(machines) > MAX_JOB_NODES else ""
    charts = _gpu_charts(window, gpus)
    if own:
        charts.append(Chart("CPU", "%", window, [window.line(own, HostColumn.CPU_PCT, "CPU")]))
        charts.append(Chart("Memory", "%", window, [window.line(own, HostColumn.MEMORY_PCT, "Memory")]))
    return _panel(charts, chosen, WHOLE_RUN, note=note)
