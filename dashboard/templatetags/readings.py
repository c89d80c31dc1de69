"""How GPU readings look: grid cells, sparklines and figures."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from dashboard.charts import svg_path
from dashboard.templatetags.display import DASH
from fleet import catalog
from fleet.gpus import Gpu
from fleet.metrics import history
from fleet.metrics.health import describe_fault
from fleet.models import Fault
from fleet.providers.reports import GpuReading, GpuState
from jobs.models import GpuUse

register = template.Library()


_PERCENT_STEPS = (1, 25, 50, 75)
# For each way to colour the grid by a reading: its unit, and where each further shade starts.
_SCALES = {"use": ("%", _PERCENT_STEPS), "memory": ("%", _PERCENT_STEPS), "temperature": (" °C", (45, 60, 75, 85))}
COLOURINGS = ("allocation", *_SCALES, "health")


@register.filter
def figure(value: float | None, unit: str = "") -> str:
    return f"{value:,.0f}{unit}" if isinstance(value, int | float) else DASH


@register.filter
def fine_gib(mebibytes: float | None) -> str:
    return f"{mebibytes / 1024:,.1f}" if isinstance(mebibytes, int | float) else DASH


@register.filter
def fault_title(fault: Fault) -> str:
    return describe_fault(fault.kind, fault.code).title


@register.filter
def gpu_state(state: str, current: bool) -> str:
    """What was free at the last poll is not known to be free once that poll is stale."""
    return state if current or state != GpuState.FREE else GpuState.UNKNOWN


@register.filter
def sparkline(stored: dict[str, Any] | None) -> str:
    values = history.sparkline_values(stored, timezone.now()) if stored else []
    if all(value is None for value in values):
        return ""
    frame = '<svg class="spark" viewBox="0 0 {} 100" preserveAspectRatio="none" aria-hidden="true"><path d="{}"/></svg>'
    return SafeString(frame.format(len(values) - 1, svg_path(values, 100)))


@register.simple_tag
def gpu_cells(gpus: Sequence[Gpu], colouring: str, numbered: bool) -> SafeString:
    """Not `numbered` where the provider says how many GPUs are taken, and not which."""
    cells, label = [], catalog.current().label
    for gpu in gpus:
        css, words = _cell_style(gpu, colouring)
        if gpu.faults and gpu.health == "fault" and colouring != "health" and numbered:
            css, words = f"{css} flagged", f"{words}, faulty"
        cells.append(_cell(css, gpu.index if numbered else None, label(gpu.model), words))
    return SafeString("".join(cells))


@lru_cache(maxsize=4096)
def _cell(css: str, index: int | None, model: str, words: str) -> SafeString:
    name = "One" if index is None else f"GPU {index}"
    return format_html('<i class="gpu {}" title="{} {}: {}"></i>', css, name, model or "GPU" * (index is None), words)


@register.simple_tag
def scale_legend(colouring: str) -> SafeString:
    if colouring == "health":
        entries = [("ok", "No fault"), ("warning", "Warning"), ("fault", "Fault")]
    else:
        unit, steps = _SCALES[colouring]
        labels = [f"under {steps[0]}{unit}", *(f"from {step}{unit}" for step in steps)]
        entries = [(f"{colouring} level-{level}", label) for level, label in enumerate(labels)]
    return format_html_join("", '<span><i class="gpu {}"></i>{}</span>', [*entries, ("unknown", "Not measured")])


def _cell_style(gpu: Gpu, colouring: str) -> tuple[str, str]:
    if colouring == "health":
        return gpu.health, "; ".join(map(fault_title, gpu.faults)) or gpu.health
    if colouring not in _SCALES:
        return gpu.state, gpu.state
    value = _value(gpu.reading, colouring) if gpu.reading else None
    if value is None:
        return "unknown", "not measured"
    unit, steps = _SCALES[colouring]
    return f"{colouring} level-{sum(value >= step for step in steps)}", figure(value, unit)


def _value(card: GpuReading, colouring: str) -> float | None:
    if colouring == "temperature":
        return card.temp_c
    if colouring == "memory":
        return (
            100 * card.mem_used_mib / card.mem_total_mib
            if card.mem_total_mib and card.mem_used_mib is not None
            else None
        )
    busiest_slice = max((part.util_pct for part in card.mig if part.util_pct is not None), default=None)
    return busiest_slice if card.mig else card.util_pct


@register.filter
def long_idle(use: GpuUse | None) -> bool:
    return bool(use and use.idle_gpus and use.current)
