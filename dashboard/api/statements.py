"""Monthly statements in the API, as JSON and CSV."""

from datetime import date, datetime
from itertools import islice
from typing import Any, Literal

from django.http import HttpResponseBase
from ninja import Field, Query, Router, Schema

from dashboard.api.alerts import REFUSALS
from dashboard.api.auth import ApiRequest
from dashboard.api.usage import CSV_FILE
from dashboard.statements import (
    csv_response,
    item_fields,
    job_ids,
    line_fields,
    parse_month,
    placed,
    seen_by,
    visible_lines,
)
from fleet.permissions import Actor
from jobs.usage import statements
from jobs.usage.models import Statement
from jobs.usage.statements import Subject

router = Router(tags=["statements"])


class StatementFigures(Schema):
    project: str = Field(description="Empty for jobs with no project")
    gpu_hours: float = Field(description="Billed. In an adjustment, the change")
    cost: float = Field(description="In an adjustment, the change")
    currency: str = Field(description="Empty for hours with no price, for which nothing is charged")
    adjusts: str | None = Field(description="The earlier month that this corrects, as YYYY-MM")
    suspended_gpu_hours: float = Field(description="Not billed, like the next two")
    uncertain_gpu_hours: float
    unknown_size_hours: float
    belongs_to: str = Field(description="The project that `project` is, or is joined to. Frozen at closing")
    cost_centre: str = Field(description="Frozen at closing. Both are empty where a closed month did not keep them")


class StatementLineOut(StatementFigures):
    unpriced_gpu_hours: float = Field(description="`gpu_hours` if the line has no currency, and otherwise 0")


class StatementOut(Schema):
    items: list[StatementLineOut]
    next: str | None
    month: str
    status: Literal["draft", "closed"]
    closed_at: datetime | None
    total_cost: dict[str, float] = Field(description="Of all pages, by currency")


class StatementJobOut(StatementFigures):
    job_id: int | None = Field(description="Null once the job is pruned")
    provider: str
    job: str
    name: str
    owner: str
    model: str
    started_at: datetime | None
    until: datetime | None
    gpu_hours_before: float = Field(description="What earlier statements billed for this run in that month")
    cost_before: float
    gpu_hours_after: float
    cost_after: float


class StatementJobList(Schema):
    items: list[StatementJobOut]
    next: str | None


class ProjectQuery(Schema):
    project: str | None = Field(None, max_length=255, description="In any case. Empty selects jobs with no project")
    tree: str = Field("", max_length=255, description="A project, with its joined names and all below it")
    cost_centre: str | None = Field(None, max_length=255, description="Empty selects the lines with none")

    def subject(self) -> Subject:
        return Subject(self.project, self.tree, self.cost_centre)


class StatementQuery(ProjectQuery):
    limit: int = Field(1000, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^[0-9]{0,9}$", description="`next` of the previous reply")

    @property
    def start(self) -> int:
        return int(self.cursor or 0)

    def page(self, rest: list[Any]) -> dict[str, Any]:
        return {"items": rest[: self.limit], "next": str(self.start + self.limit) if rest[self.limit :] else None}


def _statement(actor: Actor, month: date, query: StatementQuery) -> dict[str, Any]:
    closed, lines = Statement.objects.filter(month=month).first(), visible_lines(actor, month, query.subject())
    return query.page([line_fields(month, line) for line in lines[query.start :]]) | {
        "month": f"{month:%Y-%m}",
        "status": "closed" if closed else "draft",
        "closed_at": closed and closed.closed_at,
        "total_cost": statements.cost_of(lines),
    }


@router.get("/statements/{month}", response={200: StatementOut, 422: REFUSALS[422]})
def get_statement(request: ApiRequest, month: str, query: Query[StatementQuery]) -> dict[str, Any]:
    """`month` is YYYY-MM. Adjustments that no statement has taken yet are in the current month's draft."""
    return _statement(request.auth, parse_month(month), query)


@router.post("/statements/{month}/close", response={200: StatementOut, **REFUSALS})
def close_statement(request: ApiRequest, month: str) -> dict[str, Any]:
    """For admins. It freezes a month that has ended, with the waiting adjustments of all earlier months."""
    closed = statements.close(parse_month(month), request.auth)
    return _statement(request.auth, closed.month, StatementQuery.model_construct())


@router.get("/statements/{month}/jobs", response={200: StatementJobList, 422: REFUSALS[422]})
def list_statement_jobs(request: ApiRequest, month: str, query: Query[StatementQuery]) -> dict[str, Any]:
    first = parse_month(month)
    items = statements.items_of(first, seen_by(request.auth), query.subject())
    rest = list(islice(items, query.start, query.start + query.limit + 1))
    ids = job_ids(rest)
    rows = (item_fields(first, item) | {"job_id": ids.get(item.attempt)} for item in rest)
    return query.page(list(placed(first, rows, visible_lines(request.auth, first, query.subject()))))


@router.get("/statements/{month}/{part}.csv", openapi_extra=CSV_FILE)
def statement_as_csv(
    request: ApiRequest, month: str, part: Literal["lines", "jobs"], query: Query[ProjectQuery]
) -> HttpResponseBase:
    return csv_response(request.auth, parse_month(month), query.subject(), jobs=part == "jobs")
