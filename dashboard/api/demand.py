"""Waits by size and cause, peak memory, and the GPUs that stood free while jobs waited."""

from datetime import date
from typing import Any

from django.conf import settings
from django.http import HttpResponseBase
from ninja import Field, Query, Router

from dashboard.api.auth import ApiRequest
from dashboard.api.capacity import CapacityScope, GroupedQuery
from dashboard.api.responses import Out
from dashboard.api.usage import CSV_FILE
from dashboard.capacity.demand.files import Table, csv_response, free_figures, wait_figures
from jobs.capacity.demand.free_report import free_report
from jobs.capacity.demand.memory import Spread
from jobs.capacity.demand.report import demand_report
from jobs.capacity.scope import Keys, Scope

router = Router(tags=["capacity"])


class DemandFileQuery(GroupedQuery):
    table: Table = "waits_by_size"


class DemandPeriodOut(Out):
    first_day: date
    last_day: date
    time_zone: str


class WaitFiguresOut(Out):
    key: str
    jobs: int = Field(description="Submitted in the period, with a wait that is known. Each task of an array counts")
    waiting: int = Field(description="Of those, the ones that still wait. Their waits count so far")
    wait_p50_seconds: int | None
    wait_p95_seconds: int | None
    queued_gpu_hours: float | None = Field(description="The sum of the next five")
    quota_gpu_hours: float | None
    hardware_gpu_hours: float | None = Field(description="For free GPUs, or behind other jobs")
    reservation_gpu_hours: float | None = Field(description="For a reservation, or for nodes that are out of service")
    other_gpu_hours: float | None
    unknown_gpu_hours: float | None = Field(description="No poll saw a cause, as in imported history")


class WaitsOut(WaitFiguresOut):
    unknown_size_hours: float = Field(description="Waited by jobs whose GPU count is not known, and in no other figure")
    undated_jobs: int = Field(description="Jobs that ran, and whose wait is not known")


class WaitsOfSizeOut(WaitFiguresOut):
    least_gpus: int
    most_gpus: int | None


class WaitsList(DemandPeriodOut):
    items: list[WaitsOut]
    by_size: list[WaitsOfSizeOut]
    total: WaitsOut


class MemoryBandOut(Out):
    fits_gb: float | None = Field(description="The smallest card that holds these peaks. Null if none that is listed")
    jobs: int
    gpu_hours: float
    fitting_jobs_pct: float | None = Field(description="This and the next include the smaller bands")
    fitting_gpu_hours_pct: float | None


class MemoryOut(Out):
    key: str = Field(description="The model")
    card_gb: list[float] = Field(description="The sizes of the cards that were measured")
    bands: list[MemoryBandOut]
    measured_jobs: int
    measured_gpu_hours: float
    unmeasured_jobs: int
    unmeasured_gpu_hours: float
    shared_jobs: int = Field(description="On slices, shared cards or several models, and so in no band")
    shared_gpu_hours: float


class MemoryList(DemandPeriodOut):
    items: list[MemoryOut]


class FreeWhileWaitingOut(Out):
    key: str
    free_gpu_hours: float | None = Field(description="The sum of the next six. Null if no time was watched")
    quota_gpu_hours: float | None
    reserved_gpu_hours: float | None
    scattered_gpu_hours: float | None = Field(description="Too few for the job, or kept for a larger one")
    cpus_or_memory_gpu_hours: float | None
    other_partition_gpu_hours: float | None
    unknown_gpu_hours: float | None
    other_model_gpu_hours: float | None = Field(description="Of models that the waiting jobs did not ask for")


class FreeWhileWaitingList(DemandPeriodOut):
    items: list[FreeWhileWaitingOut] = Field(description="A node in several partitions is in the item of each")
    total: FreeWhileWaitingOut
    watched_pct: float = Field(description="The part of the period so far that the figures cover")


def _period(scope: Scope) -> dict[str, Any]:
    return {"first_day": scope.first, "last_day": scope.last, "time_zone": settings.TIME_ZONE}


@router.get("/capacity/waits", response=WaitsList)
def get_waits(request: ApiRequest, query: Query[GroupedQuery]) -> dict[str, Any]:
    found = demand_report(Keys(scope := query.scope()), query.by)
    sizes = [wait_figures(line) | {"least_gpus": it.least, "most_gpus": it.most} for it, line in found.by_size.items()]
    items = list(map(wait_figures, found.lines))
    return {"items": items, "by_size": sizes, "total": wait_figures(found.total), **_period(scope)}


@router.get("/capacity/memory", response=MemoryList)
def get_peak_memory(request: ApiRequest, query: Query[CapacityScope]) -> dict[str, Any]:
    """Of the jobs that have ended."""
    found = demand_report(Keys(scope := query.scope()), "model")
    return {"items": list(map(_memory, found.memory)), **_period(scope)}


def _memory(spread: Spread) -> dict[str, Any]:
    bands = []
    for band in spread.bands:
        hours, jobs = spread.fitting(band.gb) if band.gb else (None, None)
        bands.append(band._asdict() | {"fits_gb": band.gb, "fitting_jobs_pct": jobs, "fitting_gpu_hours_pct": hours})
    measured = {"measured_jobs": spread.measured_jobs, "measured_gpu_hours": spread.measured_gpu_hours}
    return spread._asdict() | measured | {"key": spread.model, "bands": bands}


@router.get("/capacity/free_while_waiting", response=FreeWhileWaitingList)
def get_free_while_waiting(request: ApiRequest, query: Query[GroupedQuery]) -> dict[str, Any]:
    found = free_report(Keys(scope := query.scope()), query.by)
    items = list(map(free_figures, found.lines))
    return {"items": items, "total": free_figures(found.total), "watched_pct": found.watched_pct, **_period(scope)}


@router.get("/capacity/demand.csv", openapi_extra=CSV_FILE)
def demand_as_csv(request: ApiRequest, query: Query[DemandFileQuery]) -> HttpResponseBase:
    return csv_response(query.table, query.scope(), query.by)
