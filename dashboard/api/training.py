from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema
from pydantic import BaseModel, model_validator

from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest, ReportTokenAuth
from dashboard.api.jobs import job_or_404
from fleet.actions.targets import Forbidden
from fleet.freshness import current_providers
from fleet.providers.reports import TrainingPoint
from jobs.models import OLDEST_FIRST, Job, Training
from jobs.training.finding import reporting_job
from jobs.training.outlook import outlook
from jobs.training.store import MAX_STEP, report_training

router = Router(tags=["training"])

MAX_POINTS = 1000


class PointIn(Schema):
    model_config = {"extra": "forbid"}

    step: int = Field(ge=0, le=MAX_STEP)
    total_steps: int | None = Field(None, ge=1, le=MAX_STEP)
    epoch: float | None = None
    loss: float | None = Field(None, description='NaN may be given bare, or as "NaN"')
    eval_loss: float | None = None
    learning_rate: float | None = None
    accuracy: float | None = None
    reward: float | None = None
    grad_norm: float | None = None
    elapsed_seconds: float | None = None
    remaining_seconds: float | None = None


class ReportIn(BaseModel):
    """A lone point may be sent in its place."""

    model_config = {"extra": "forbid"}

    points: list[PointIn] = Field(min_length=1, max_length=MAX_POINTS)

    @model_validator(mode="before")
    @classmethod
    def lone_point(cls, given: Any) -> Any:
        return {"points": [given]} if isinstance(given, dict) and "step" in given else given


class Receipt(Schema):
    job_id: int
    step: int | None


class TrainingOut(Schema):
    step: int | None
    total_steps: int | None
    percent: float | None
    last_loss: float | None
    loss_points: int = Field(description="As stored: a curve is thinned to about 2,000 points")
    has_nan: bool
    stalled_since: datetime | None
    finishes_at: datetime | None = Field(description="An estimate")
    shortfall_minutes: int | None = Field(description="By how much that passes the job's deadline")
    curves: dict[str, list[tuple[int, float | None]]] = Field(description="Step and value; null stands for NaN")


class JobName(Schema):
    native_id: str = Field(min_length=1, max_length=255, description="Or its label, or NAMESPACE/POD")
    provider: str = Field("", max_length=64, description="Needed where the id alone fits several jobs")


REPLIES = {200: Receipt, 403: Problem, 404: Problem, 409: Problem, 422: Problem, 429: Problem}


def _take(request: ApiRequest, job: Job, body: ReportIn) -> dict[str, Any]:
    if not (request.auth.can_act and request.auth.may_see_inside(job.provider, job.owner)):
        raise Forbidden("Only the job's owner or an operator can report for it.")
    training = report_training(job, [TrainingPoint(**point.model_dump()) for point in body.points])
    return {"job_id": job.pk, "step": training.step}


@router.post("/jobs/{int:job_id}/metrics", response=REPLIES, auth=ReportTokenAuth())
def report(request: ApiRequest, job_id: int, body: ReportIn) -> dict[str, Any]:
    """Repeats are harmless. At most 1,000 points a request, and 60 requests a minute for one job."""
    return _take(request, job_or_404(request, job_id), body)


@router.post("/jobs/metrics", response=REPLIES, auth=ReportTokenAuth())
def report_by_name(request: ApiRequest, name: Query[JobName], body: ReportIn) -> dict[str, Any]:
    """For a job that knows only its provider's id for it."""
    return _take(request, reporting_job(request.auth, name.provider, name.native_id), body)


@router.get("/jobs/{int:job_id}/metrics", response={200: TrainingOut, 404: Problem})
def get_training(request: ApiRequest, job_id: int) -> dict[str, Any]:
    job = job_or_404(request, job_id)
    training = get_object_or_404(Training, attempt=job.attempts.order_by(*OLDEST_FIRST).last())
    view = outlook(job, training, current=job.provider_id in current_providers())
    return {**vars(view), "has_nan": view.has_nan, "curves": training.curves}
