"""Draws the demand of a period into the capacity page."""

import math
from typing import Any
from urllib.parse import urlencode

from django import template

from jobs.capacity.demand.free_gpus import Why
from jobs.capacity.demand.free_report import FreeReport, free_report
from jobs.capacity.demand.memory import Spread
from jobs.capacity.demand.report import DemandReport, WaitLine, demand_report
from jobs.capacity.scope import GROUPINGS, Keys, Scope
from jobs.usage.causes import HARDWARE, OTHER, QUOTA, RESERVATION, UNKNOWN
from jobs.usage.reports import NotReady

Context = dict[str, Any]

register = template.Library()

BAR = 1000  # the width of a bar, in its own units
MOST_ROWS = 20  # of a table by model, partition or site. Its file has them all
MOST_FREE_COLUMNS = 6
CAUSE_TITLES = {HARDWARE: "Hardware", QUOTA: "Quota", RESERVATION: "Reserved", OTHER: "Other", UNKNOWN: "Not known"}
WHY_TITLES = {
    Why.QUOTA: "The jobs were at a quota",
    Why.RESERVED: "The GPUs were reserved, or soon would be",
    Why.SCATTERED: "Too few or too scattered, or kept for a larger job",
    Why.CPUS_OR_MEMORY: "Their nodes were short of CPUs or memory",
    Why.OTHER_PARTITION: "The jobs asked for another partition or node",
    Why.UNKNOWN: "Not known",
}
_GROUP_TITLES = {"model": "GPU model", "partition": "Partition", "site": "Site"}
_BLANKS = {"model": "Any or unknown model", "partition": "No partition", "site": "No site"}


@register.inclusion_tag("capacity/demand/parts.html")
def demand(scope: Scope, by: str) -> Context:
    keys, names = Keys(scope), {name: value for name in GROUPINGS if (value := getattr(scope, name))}
    context: Context = {"by": by, "group_title": _GROUP_TITLES[by], "blank": _BLANKS[by]}
    context["query"] = urlencode({"from": scope.first, "to": scope.last, "by": by, **names})
    context["free"] = _free(free_report(keys, by))
    try:
        found = demand_report(keys, by)
    except NotReady as error:
        return context | {"problem": str(error)}
    return context | {"waits": _waits(found), "memory": _memory(found.memory)}


@register.filter
def share(percent: float | None) -> str:
    """It reads 0% or 100% only where that is exact."""
    if percent is None:
        return "\N{EN DASH}"
    percent = round(percent, 9)
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def _waits(found: DemandReport) -> Context:
    hours, whole = found.total.hours, found.total.queued_gpu_hours
    return {
        "causes": CAUSE_TITLES,
        "shares": {cause: 100 * part / whole for cause, part in hours.items()} if whole else {},
        "has_causes": any(part for cause, part in hours.items() if cause != UNKNOWN),
        "total": _wait_row(found.total),
        "by_size": [_wait_row(line, line.key.replace("-", "\N{EN DASH}")) for line in found.by_size.values()],
        "lines": [_wait_row(line, line.key.replace(",", " or ")) for line in found.lines[:MOST_ROWS]],
        "left_out": len(found.lines[MOST_ROWS:]),
    }


def _wait_row(line: WaitLine, name: str = "") -> Context:
    whole, start, bar = line.queued_gpu_hours, 0.0, []
    for cause in CAUSE_TITLES:
        if whole and (width := BAR * line.hours[cause] / whole):
            bar.append((cause, f"{start:.1f}", f"{width:.1f}"))
            start += width
    shares = [100 * line.hours[cause] / whole if whole else None for cause in CAUSE_TITLES]
    return {"name": name, "line": line, "shares": shares, "bar": bar}


def _free(found: FreeReport) -> Context:
    if not found.total:
        return {}
    lines, hours, whole = found.lines[:MOST_FREE_COLUMNS], found.total.hours, found.total.gpu_hours
    most = max(hours[why] for why in WHY_TITLES) or 1

    def row(why: Why) -> Context:
        bar = round(BAR * hours[why] / most)
        cells = {"hours": hours[why], "parts": [line.hours[why] for line in lines], "bar": bar, "rest": BAR - bar}
        return cells | {"title": WHY_TITLES.get(why), "share": 100 * hours[why] / whole if whole else None}

    return {
        "total": found.total,
        "lines": lines,
        "left_out": len(found.lines) - len(lines),
        "rows": [row(why) for why in WHY_TITLES],
        "other_model": row(Why.OTHER_MODEL),
        "watched": math.floor(found.watched_pct) or found.watched_pct,
    }


def _memory(spreads: list[Spread]) -> Context:
    shown = spreads[:MOST_ROWS]
    sizes = sorted({gb for it in shown if it.bands for gb in it.smaller_sizes})
    return {"sizes": sizes, "rows": [_memory_row(it, sizes) for it in shown], "left_out": len(spreads) - len(shown)}


def _memory_row(spread: Spread, sizes: list[int]) -> Context:
    cells: list[Context | None] = []
    for gb in sizes:
        hours, jobs = spread.fitting(gb)
        cell = {"hours": hours, "jobs": jobs, "shade": math.ceil(round(hours or 0, 6) / 25)}
        cells.append(cell if spread.bands and gb in spread.smaller_sizes else None)
    size = spread.telling_size
    return {
        "spread": spread,
        "cards": " and ".join(f"{gb:g}" for gb in spread.card_gb),
        "cells": cells,
        "size": size,
        "fitting": size and spread.fitting(size)[0],
        "unmeasured": 100 * spread.unmeasured_gpu_hours / spread.gpu_hours,
        "shared": 100 * spread.shared_gpu_hours / spread.gpu_hours,
    }
