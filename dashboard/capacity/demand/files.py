"""The tables of demand as rows, for CSV files and the API alike. Unknown is None, and an empty cell."""

from collections.abc import Iterator
from typing import Any, Literal, get_args

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.views.decorators.http import require_safe

from dashboard.accounts.permissions import SignedInRequest
from dashboard.capacity.query import given_grouping, given_scope
from dashboard.exports import Cells, encoded
from jobs.capacity.demand.free_gpus import Why
from jobs.capacity.demand.free_report import FreeLine, free_report
from jobs.capacity.demand.memory import Spread
from jobs.capacity.demand.report import WaitLine, demand_report
from jobs.capacity.scope import Keys, Scope
from jobs.usage.reports import NotReady
from jobs.usage.selections import BadPeriod

Table = Literal["waits_by_size", "waits", "memory", "free_while_waiting"]
TABLES: tuple[str, ...] = get_args(Table)


def wait_figures(line: WaitLine) -> dict[str, Any]:
    queued = line.queued_gpu_hours
    return {
        **{name: getattr(line, name) for name in ("key", "jobs", "waiting", "wait_p50_seconds", "wait_p95_seconds")},
        "queued_gpu_hours": queued,
        **{f"{cause}_gpu_hours": None if queued is None else hours for cause, hours in line.hours.items()},
        "unknown_size_hours": line.unknown_size_hours,
        "undated_jobs": line.undated_jobs,
    }


def free_figures(line: FreeLine | None) -> dict[str, Any]:
    """No line stands for a period that was not watched."""
    return {
        "key": line.key if line else "",
        "free_gpu_hours": line and line.gpu_hours,
        **{f"{why}_gpu_hours": line and line.hours[why] for why in Why},
    }


@require_safe
def demand_file(request: SignedInRequest) -> HttpResponseBase:
    if (table := request.GET.get("table", TABLES[0])) not in TABLES:
        return HttpResponse(f"table: choose one of {', '.join(TABLES)}.", content_type="text/plain", status=400)
    try:
        return csv_response(table, given_scope(request), given_grouping(request))
    except (BadPeriod, NotReady) as error:
        return HttpResponse(str(error), content_type="text/plain", status=503 if isinstance(error, NotReady) else 400)


def csv_response(table: str, scope: Scope, by: str) -> StreamingHttpResponse:
    rows = list(_rows(table, Keys(scope), by))  # at once, so that a refusal comes before any of the file
    name = content_disposition_header(True, f"{table.replace('_', '-')}-{scope.first}-to-{scope.last}.csv")
    headers = {"Content-Disposition": str(name)}
    return StreamingHttpResponse(encoded(iter(rows)), content_type="text/csv; charset=utf-8", headers=headers)


def _rows(table: str, keys: Keys, by: str) -> Iterator[Cells]:
    if table == "free_while_waiting":
        free = free_report(keys, by)
        yield [by, *list(free_figures(None))[1:], "watched_pct"]
        yield from ([*free_figures(line).values(), free.watched_pct] for line in free.lines)
        return
    found = demand_report(keys, by)
    names = list(wait_figures(found.total))[1:]
    if table == "waits":
        yield [by, *names]
        yield from (list(wait_figures(line).values()) for line in found.lines)
    elif table == "waits_by_size":
        # Two numbers, since a spreadsheet would take "3-4" for a date.
        yield ["least_gpus", "most_gpus", *names[:-2]]
        for size, line in found.by_size.items():
            yield [size.least, size.most, *list(wait_figures(line).values())[1:-2]]
    else:
        yield ["model", "reading", "fits_gb", "jobs", "gpu_hours", "fitting_jobs_pct", "fitting_gpu_hours_pct"]
        yield from (row for spread in found.memory for row in _memory_rows(spread))


def _memory_rows(spread: Spread) -> Iterator[Cells]:
    for band in spread.bands:
        hours_pct, jobs_pct = spread.fitting(band.gb) if band.gb else (None, None)
        yield [spread.model, "measured", band.gb, band.jobs, band.gpu_hours, jobs_pct, hours_pct]
    yield [spread.model, "shared", None, spread.shared_jobs, spread.shared_gpu_hours, None, None]
    yield [spread.model, "unmeasured", None, spread.unmeasured_jobs, spread.unmeasured_gpu_hours, None, None]
