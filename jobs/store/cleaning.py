"""A job report made safe to store and show, and cut to size."""

import msgspec

from fleet.providers.reports import Event, Holding, JobReport, Panel
from fleet.providers.text import clean, clean_details, web_address
from fleet.rows import finite, storable

MAX_EVENTS = 100  # the newest
MAX_PANEL_ROWS = 100
MAX_ALIASES = 2000
_TEXTS = (
    "native_id",
    "label",
    "attempt",
    "group",
    "name",
    "owner",
    "project",
    "partition",
    "native_state",
    "native_reason",
    "gpu_model",
    "parent",
    "waits_on",
)


def storable_report(report: JobReport) -> JobReport:
    progress = finite(report.progress)
    return msgspec.structs.replace(
        report,
        **{name: clean(getattr(report, name)) for name in _TEXTS},
        reason=clean(report.reason, 1000).removesuffix("."),
        holdings=tuple(Holding(clean(item.node), item.gpus, item.index, clean(item.model)) for item in report.holdings),
        progress=progress if progress is not None and 0 <= progress <= 100 else None,
        events=report.events and tuple(map(_event, report.events[-MAX_EVENTS:])),
        training=(),
        cost=finite(report.cost),
        url=report.url and web_address(report.url),
        aliases=tuple(map(clean, report.aliases[:MAX_ALIASES])),
        runs_as=tuple(map(clean, report.runs_as[:MAX_ALIASES])),
        panels=tuple(map(_panel, report.panels)),
        details=clean_details(report.details),
        ref=storable(report.ref),
    )


def _event(event: Event) -> Event:
    return msgspec.structs.replace(event, message=clean(event.message, 1000))


def _panel(panel: Panel) -> Panel:
    rows = tuple(tuple(clean(cell, 2000) for cell in row) for row in panel.rows[:MAX_PANEL_ROWS])
    cut = f" (the first {MAX_PANEL_ROWS} of {len(panel.rows):,})" if len(panel.rows) > MAX_PANEL_ROWS else ""
    return Panel(clean(panel.title) + cut, tuple(map(clean, panel.columns)), rows)
