"""Usage reports in the API, as JSON and CSV."""

from dataclasses import asdict
from datetime import date, datetime
from operator import attrgetter
from typing import Literal

import msgspec
from django.conf import settings
from django.http import HttpResponse, HttpResponseBase
from ninja import Field, Query, Router, Schema
from ninja.errors import HttpError

from dashboard.api.auth import ApiRequest
from dashboard.exports import csv_response
from jobs.permissions import visibility_of
from jobs.usage.lines import FIGURES, Line
from jobs.usage.people import MAX_KEY_LENGTH
from jobs.usage.reports import Report, report
from jobs.usage.selections import FILTERS, BadPeriod, Grouping, Selection

router = Router(tags=["usage"])
_values = attrgetter(*FIGURES)


class FiguresOut(Schema):
    gpu_hours: float | None = Field(description="Allocated. Null if no job's size and times are known")
    suspended_gpu_hours: float = Field(description="A part of `gpu_hours`, and not billed")
    uncertain_gpu_hours: float = Field(description="May have been held while no poll saw it. Not in `gpu_hours`")
    unknown_size_hours: float = Field(description="Run with an unknown GPU count, and so not in `gpu_hours`")
    used_gpu_hours: float | None = Field(description="Weighted by utilisation, over the measured hours")
    idle_gpu_hours: float | None
    measured_gpu_hours: float
    unmeasured_gpu_hours: float
    energy_kwh: float | None
    unmetered_gpu_hours: float
    cost: dict[str, float] = Field(description="By currency")
    unpriced_gpu_hours: float
    jobs: int = Field(description="The sum of the next six")
    succeeded: int
    failed: int
    stopped: int
    lost: int
    running: int
    waiting: int
    requeued: int
    never_started: int
    untimed: int
    misdated: int = Field(description="Runs whose provider dated their end in the future")
    wait_p50_seconds: int | None
    wait_p95_seconds: int | None


class UsageOut(FiguresOut):
    key: str


class OwnerOut(UsageOut):
    person: str | None = Field(description="Selects exactly this row as the filter `person`. Null if it is nobody's")


class BranchOut(UsageOut):
    parent: str | None = Field(description="A row includes those below it. Those with no parent add up to `total`")
    depth: int
    own_gpu_hours: float | None = Field(description="Without those below it")


class UsageList(Schema):
    items: list[OwnerOut | BranchOut | UsageOut] = Field(description="By owner, by tree, or by anything else")
    next: str | None
    total: FiguresOut = Field(description="Of all pages")
    first_day: date
    last_day: date
    time_zone: str
    as_of: datetime = Field(description="Live jobs are counted up to their provider's last good poll before this")


class SelectionQuery(Schema):
    first: date | None = Field(None, alias="from", description="Default: the first of the last day's month")
    last: date | None = Field(None, alias="to", description="Included. Default: today")
    provider: str = Field("", max_length=255)
    owner: str = Field("", max_length=255, description="A user name at any provider, or the key of a person")
    person: str = Field("", max_length=MAX_KEY_LENGTH, description="Exactly one row of `by=owner`")
    project: str = Field("", max_length=255, description="With its joined names and all below it")
    alone: bool = Field(False, description="Leaves out what is below `project`")
    cost_centre: str = Field("", max_length=255)
    model: str = Field("", max_length=255)
    partition: str = Field("", max_length=255)
    qos: str = Field("", max_length=255)
    mine: bool = False

    def selection(self) -> Selection:
        try:
            return Selection.of(self.first, self.last, **self.model_dump(include={*FILTERS, "alone"}))
        except BadPeriod as error:
            raise HttpError(422, str(error)) from None


class UsageQuery(SelectionQuery):
    by: Grouping = "owner"
    limit: int = Field(1000, ge=1, le=1000)
    cursor: str = Field(
        "", pattern=r"^(k([0-9a-f]{2})*)?$", max_length=8 * MAX_KEY_LENGTH + 1, description="`next` of the last reply"
    )


class FileQuery(SelectionQuery):
    by: Literal[Grouping, "run"] = "owner"


def _figures(line: Line) -> dict[str, object]:
    return dict(zip(FIGURES, _values(line), strict=True))


def _row(line: Line, by: str, found: Report, *, private: bool) -> dict[str, object]:
    row = {"key": line.key, **_figures(line)}
    if by == "owner":
        row["person"] = person.key_for(private=private) if (person := found.people.get(line.key)) else None
    return row | asdict(found.branches[line.key]) if by == "tree" else row


@router.get("/usage", response=UsageList)
def list_usage(request: ApiRequest, query: Query[UsageQuery]) -> HttpResponse:
    selection, private = query.selection(), not request.auth.sees_everyone
    found = report(selection, query.by, visibility=visibility_of(request.auth, mine=query.mine))
    # By key, so that figures which grow between requests never shift the rows.
    placed = {f"k{line.key.encode().hex()}": line for line in found.lines[query.by]}
    later = sorted(place for place in placed if place > query.cursor)
    reply = {
        "items": [_row(placed[place], query.by, found, private=private) for place in later[: query.limit]],
        "next": later[query.limit - 1] if len(later) > query.limit else None,
        "total": _figures(found.total),
        "first_day": selection.first,
        "last_day": selection.last,
        "time_zone": settings.TIME_ZONE,
        "as_of": found.as_of,
    }
    # Checking each row against the schema would take as long as the report does. A test does it instead.
    return HttpResponse(msgspec.json.encode(reply), content_type="application/json")


CSV_FILE = {"responses": {200: {"description": "OK", "content": {"text/csv": {"schema": {"type": "string"}}}}}}


@router.get("/usage.csv", openapi_extra=CSV_FILE)
def usage_as_csv(request: ApiRequest, query: Query[FileQuery]) -> HttpResponseBase:
    return csv_response(query.by, query.selection(), visibility_of(request.auth, mine=query.mine))
