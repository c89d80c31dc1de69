from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema, Status

from dashboard.api.alerts import REFUSALS, Body
from dashboard.api.auth import ApiRequest
from dashboard.api.responses import ListQuery, slice_of
from dashboard.reclaim import exemptions
from dashboard.reclaim.models import Exemption, visible_cases
from jobs.permissions import visible_jobs

# The tag and the operation ids are those of release 0.1.0, since generated clients take their names from them.
router = Router(tags=["alerts"])


class CaseOut(Schema):
    id: int
    job_id: int
    trial: bool
    stage: str
    gpus: int
    idle_since: datetime
    held_back: str = Field(description="Why it cannot go on")
    stop_at: datetime | None = Field(description="The earliest time of its stop")
    stopped_at: datetime | None = Field(description="When the stop was asked for, or in a trial would have been")
    action_id: int | None
    saved_gpu_hours: float | None
    closed_at: datetime | None
    outcome: str


class CaseList(Schema):
    items: list[CaseOut]
    next: str | None


class CaseQuery(ListQuery):
    open: bool = False


class KeepIn(Body):
    for_good: bool = Field(False, description="Exempt the job for as long as it lasts. Operators only")


class ReprieveOut(Schema):  # an exemption, under the name that the released OpenAPI document gives it
    job_id: int
    until: datetime | None
    granted_by: str


@router.get("/reclaim_cases", response=CaseList, operation_id="dashboard_api_alerts_list_cases")
def list_cases(request: ApiRequest, query: Query[CaseQuery]) -> dict[str, Any]:
    cases = visible_cases(request.auth).select_related("action", "first_warning", "second_warning")
    cases = cases.filter(closed_at=None) if query.open else cases
    cases = cases.filter(job__provider__name=query.provider) if query.provider else cases
    items, cursor = slice_of(cases, query, newest_first=True)
    return {"items": items, "next": cursor}


@router.post(
    "/jobs/{int:job_id}/keep", response={200: ReprieveOut, **REFUSALS}, operation_id="dashboard_api_alerts_keep"
)
def keep(request: ApiRequest, job_id: int, body: KeepIn | None = None) -> Exemption:
    job = get_object_or_404(visible_jobs(request.auth), pk=job_id)
    return exemptions.keep(request.auth, job, for_good=bool(body and body.for_good))


@router.post(
    "/jobs/{int:job_id}/release", response={204: None, **REFUSALS}, operation_id="dashboard_api_alerts_release"
)
def release(request: ApiRequest, job_id: int) -> Status[None]:
    exemptions.release(request.auth, get_object_or_404(visible_jobs(request.auth), pk=job_id))
    return Status(204, None)
