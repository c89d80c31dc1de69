"""The capacity report, its energy and the sites' tariffs in the API."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any

import msgspec
from django.conf import settings
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status
from ninja.errors import HttpError

from dashboard.api.alerts import REFUSALS, Body
from dashboard.api.auth import ApiRequest, require_admin
from dashboard.api.usage import CSV_FILE
from dashboard.capacity import files
from dashboard.capacity.tariffs import TariffForm
from fleet.actions.targets import Invalid, Refusal
from fleet.cache import one_version
from jobs.capacity.models import Tariff
from jobs.capacity.report import Report, report
from jobs.capacity.scope import Grouping, Scope
from jobs.capacity.tariffs import ChangesThePast, set_tariff, withdraw_tariff
from jobs.usage.selections import BadPeriod

router = Router(tags=["capacity"])


class CapacityFigures(Schema):
    installed_gpu_hours: float | None = Field(description="For the time in which the nodes were seen. Null if never")
    down_gpu_hours: float | None = Field(description="In outages, as `GET reliability` counts them")
    planned_gpu_hours: float | None = Field(description="In maintenance")
    reserved_gpu_hours: float | None = Field(description="On reserved nodes, allocated or not")
    gpu_hours: float | None = Field(description="Allocated, as `GET usage` counts them, wherever the jobs ran")
    used_gpu_hours: float | None = Field(description="Weighted by utilisation, over `measured_gpu_hours`")
    measured_gpu_hours: float
    queued_gpu_hours: float | None = Field(description="The GPUs that eligible jobs asked for, times their waits")
    allocated_pct: float | None = Field(description="`compared_gpu_hours` of `compared_installed_gpu_hours`")
    use_pct: float | None = Field(description="`used_gpu_hours` of `measured_gpu_hours`")
    compared_installed_gpu_hours: float = Field(description="The installed hours whose jobs are known too")
    compared_gpu_hours: float = Field(description="The part of `gpu_hours` that was on those nodes at those times")
    draining_gpu_hours: float | None = Field(description="Both allocated and down or in maintenance")
    reserved_allocated_gpu_hours: float | None = Field(description="Both allocated and reserved")
    unknown_gpu_hours: float = Field(description="Of known nodes that were out of sight. Not in the installed hours")
    uncertain_gpu_hours: float = Field(description="May have been held while no poll saw it. Not in `gpu_hours`")
    unknown_size_hours: float = Field(description="Run with an unknown GPU count, and so not in `gpu_hours`")


class CapacityOut(CapacityFigures):
    key: str


class Covered(Schema):
    next: None = Field(description="The list is always whole")
    first_day: date
    last_day: date
    time_zone: str
    as_of: datetime


class CapacityList(Covered):
    items: list[CapacityOut]
    total: CapacityFigures = Field(description="A node of several partitions counts once here")
    nodes_known_since: datetime | None
    unnamed_gpu_hours: float = Field(description="Held on these clusters by jobs that name no one model")


class EnergyFigures(Schema):
    energy_kwh: float | None = Field(description="What the cards drew in `metered_gpu_hours`, idle ones included")
    job_kwh: float | None = Field(description="This and the next two add up to `energy_kwh`")
    idle_kwh: float | None = Field(description="Also has the cards of `unmetered_job_gpu_hours`, if they were read")
    undivided_kwh: float
    metered_gpu_hours: float
    unmetered_gpu_hours: float = Field(description="Of known nodes, with no power reading. They add nothing")
    unmetered_job_gpu_hours: float
    facility_kwh: float | None = Field(description="Times the PUE, for the days and sites that have one")
    kwh_without_pue: float
    co2_kg: float | None
    kwh_without_co2: float
    unpriced_kwh: float
    cost: dict[str, float] = Field(description="By currency")


class EnergyOut(EnergyFigures):
    key: str


class EnergyList(Covered):
    items: list[EnergyOut]
    total: EnergyFigures
    metered_until: datetime | None = Field(description="Up to when the power readings are added up")


class TariffOut(Schema):
    id: int
    site: str
    valid_from: date
    pue: float | None
    per_kwh: float | None
    currency: str | None
    co2_g_per_kwh: float | None


class TariffList(Schema):
    items: list[TariffOut]
    next: None = Field(description="The list is always whole")


class CorrectionIn(Body):
    correct_past: bool = Field(False, description="Needed to change the figures that a past day has")


class TariffIn(CorrectionIn):
    site: str = Field(max_length=64)
    valid_from: date | None = Field(None, description="Today by default")
    pue: Decimal | None = Field(None, description="What is left out is not set from that day on")
    per_kwh: Decimal | None = None
    currency: str | None = Field(None, max_length=16)
    co2_g_per_kwh: Decimal | None = None


class CapacityScope(Schema):
    first: date | None = Field(None, alias="from", description="Default: 29 days before the last")
    last: date | None = Field(None, alias="to", description="Included. Default: today")
    model: str = Field("", max_length=255)
    partition: str = Field("", max_length=255)
    site: str = Field("", max_length=255)

    def scope(self) -> Scope:
        try:
            return Scope.of(self.first, self.last, self.model, self.partition, self.site)
        except BadPeriod as error:
            raise HttpError(422, str(error)) from None


class CapacityQuery(CapacityScope):
    by: files.Table = "model"


class GroupedQuery(CapacityScope):
    by: Grouping = "model"


def _reply(scope: Scope, found: Report, rows: list[tuple[str, Any]], **more: Any) -> HttpResponse:
    """A test checks it against the schema, which for each request would take as long as the report does."""
    items = [{"key": key, **msgspec.structs.asdict(figures)} for key, figures in rows]
    about = {"first_day": scope.first, "last_day": scope.last, "time_zone": settings.TIME_ZONE, "as_of": found.as_of}
    reply = {"items": items, "next": None, **more, **about}
    return HttpResponse(msgspec.json.encode(reply), content_type="application/json")


@router.get("/capacity", response=CapacityList)
def list_capacity(request: ApiRequest, query: Query[CapacityQuery]) -> HttpResponse:
    with one_version():
        found = files.report_for(query.by, scope := query.scope())
    more = {"nodes_known_since": found.nodes_known_since, "unnamed_gpu_hours": found.unnamed_gpu_hours}
    return _reply(scope, found, files.rows_by(query.by, found), total=found.total.figures, **more)


@router.get("/capacity.csv", openapi_extra=CSV_FILE)
def capacity_as_csv(request: ApiRequest, query: Query[CapacityQuery]) -> HttpResponseBase:
    return files.capacity_csv(query.by, query.scope())


@router.get("/capacity/energy", response=EnergyList)
def list_energy(request: ApiRequest, query: Query[GroupedQuery]) -> HttpResponse:
    with one_version():
        found = report(scope := query.scope(), query.by)
    return _reply(scope, found, [*found.energy.lines], total=found.energy.total, metered_until=found.energy.until)


@router.get("/capacity/energy.csv", openapi_extra=CSV_FILE)
def energy_as_csv(request: ApiRequest, query: Query[GroupedQuery]) -> HttpResponseBase:
    return files.energy_csv(query.by, query.scope())


@router.get("/tariffs", response=TariffList)
def list_tariffs(request: ApiRequest) -> dict[str, Any]:
    return {"items": [_tariff(it) for it in Tariff.objects.all()], "next": None}


@router.post("/tariffs", response={201: TariffOut, **REFUSALS})
def add_tariff(request: ApiRequest, body: TariffIn) -> Status[dict[str, Any]]:
    require_admin(request)
    if not (form := TariffForm(body.model_dump())).is_valid():
        raise Invalid(" ".join(f"{name}: {' '.join(map(str, errors))}" for name, errors in form.errors.items()))
    try:
        return Status(201, _tariff(set_tariff(form.tariff(), correct_past=body.correct_past)))
    except ChangesThePast as error:
        raise Refusal(f"{error} Send correct_past to do so.") from None


@router.post("/tariffs/{int:tariff_id}/withdraw", response={200: TariffOut, **REFUSALS})
def remove_tariff(request: ApiRequest, tariff_id: int, body: CorrectionIn) -> dict[str, Any]:
    require_admin(request)
    tariff = get_object_or_404(Tariff, pk=tariff_id)
    try:
        withdraw_tariff(tariff, correct_past=body.correct_past)
    except ChangesThePast as error:
        raise Refusal(f"{error} Send correct_past to do so.") from None
    return _tariff(tariff)


def _tariff(tariff: Tariff) -> dict[str, Any]:
    figures = {name: getattr(tariff, name) for name in ("id", "site", "pue", "per_kwh", "co2_g_per_kwh")}
    return figures | {"valid_from": tariff.since, "currency": tariff.currency or None}
