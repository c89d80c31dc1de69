"""The reliability report and a node's record in the API."""

from datetime import date, datetime
from typing import Any

import msgspec
from django.conf import settings
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404
from ninja import Field, Query, Router, Schema
from ninja.errors import HttpError

from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest
from dashboard.api.responses import Out
from dashboard.api.usage import CSV_FILE
from dashboard.reliability.files import Table, csv_response
from dashboard.reliability.ticket import ticket_text
from fleet.models import Condition, Node, Severity
from jobs.failures.kinds import Kind, Whose
from jobs.failures.reliability.job_sizes import FEWEST_FAILURES
from jobs.failures.reliability.node_record import MOST_ENTRIES, node_record
from jobs.failures.reliability.report import LONGEST_OUTAGES, Grouping, Line, report
from jobs.failures.suspects.models import current_suspects
from jobs.usage.selections import BadPeriod, Selection

router = Router(tags=["reliability"])


class ReliabilityFiguresOut(Out):
    nodes: int
    availability_pct: float | None = Field(description="`up_hours` as a share of itself and `down_hours`")
    outages: int = Field(description="That began in the period")
    nodes_with_outages: int
    earlier_outages: int = Field(description="That began before the period, and lasted into it")
    ongoing_outages: int = Field(description="Of both kinds, those that have not ended by now")
    repairs: int = Field(description="Of `outages`, those that gpudeck saw both begin and end")
    median_repair_hours: float | None
    mean_repair_hours: float | None
    up_hours: float = Field(description="Node-hours in service, reserved or not")
    down_hours: float = Field(description="Node-hours down or drained, other than for planned maintenance")
    planned_hours: float
    unknown_hours: float = Field(description="Node-hours whose condition gpudeck did not see")
    down_gpu_hours: float | None
    planned_gpu_hours: float
    unknown_gpu_hours: float
    lost_gpu_hours: float | None = Field(description="Held by attempts that failed. Null once their jobs are pruned")
    site_lost_gpu_hours: float | None = Field(description="The part of `lost_gpu_hours` whose causes are the site's")


class ReliabilityOut(ReliabilityFiguresOut):
    key: str = Field(description="The name of the node, rack or model. Empty for what has none")
    site: str | None
    node: str | None = Field(description="This and the rest are null or empty unless the report is by node")
    node_id: int | None
    provider: str | None
    rack: str | None
    models: list[str]
    suspect: bool | None = Field(description="Now, whatever the period")


class LossOut(Out):
    kind: Kind
    title: str
    whose: Whose | None
    failures: int = Field(description="Attempts that failed in the period")
    lost_gpu_hours: float


class JobSizeOut(Out):
    least_gpus: int
    most_gpus: int
    run_hours: float
    failures: int = Field(description="Node failures, GPU faults and network trouble")
    mttf_hours: float | None = Field(description=f"Null with under {FEWEST_FAILURES} failures: not enough history")
    low_hours: float = Field(description="This and the next are the ends of its 90% range")
    high_hours: float | None
    projected_hours: float | None = Field(description="From the failures per GPU-hour of all jobs of over 4 GPUs")


class OutageOut(Out):
    node: str
    started_at: datetime
    start_seen: bool = Field(description="False if it may have begun earlier")
    seen_until: datetime
    ended_at: datetime | None = Field(description="When the node was next seen in service or in maintenance")
    ongoing: bool
    hours: float = Field(description="How long it lasted at least")
    repair_hours: float | None
    went_down: bool = Field(description="False if the node was only drained")
    reasons: list[str]


class LongOutageOut(OutageOut):
    provider: str
    node_id: int | None


class ReliabilityList(Out):
    items: list[ReliabilityOut]
    next: str | None
    total: ReliabilityFiguresOut = Field(description="Of all pages, as are the next three")
    causes: list[LossOut]
    job_sizes: list[JobSizeOut]
    longest_outages: list[LongOutageOut] = Field(description=f"{LONGEST_OUTAGES} at most")
    unknown_size_hours: float = Field(description="Run by failed attempts whose GPU count is not known")
    jobs_since: datetime | None = Field(description="The figures of jobs begin here, since older jobs are pruned")
    first_day: date
    last_day: date
    time_zone: str
    as_of: datetime


class PeriodQuery(Schema):
    first: date | None = Field(None, alias="from", description="Default: the first of the last day's month")
    last: date | None = Field(None, alias="to", description="Included. Default: today")
    provider: str = Field("", max_length=255)

    def selection(self) -> Selection:
        try:
            return Selection.of(self.first, self.last, provider=self.provider)
        except BadPeriod as error:
            raise HttpError(422, str(error)) from None


class ReliabilityQuery(PeriodQuery):
    by: Grouping = "node"
    limit: int = Field(1000, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^(k([0-9a-f]{2})*)?$", max_length=2700, description="`next` of the last reply")


class ReliabilityFileQuery(PeriodQuery):
    by: Table = "node"


@router.get("/reliability", response=ReliabilityList)
def get_reliability(request: ApiRequest, query: Query[ReliabilityQuery]) -> HttpResponse:
    selection, suspects = query.selection(), current_suspects()
    found, of_nodes = report(selection), query.by == "node"

    def item(line: Line) -> dict[str, Any]:
        about = {name: getattr(line, name) or None for name in ("site", "node_id", "provider", "rack")}
        about |= {"node": line.key or None if of_nodes else None, "models": list(filter(None, line.models))}
        about["suspect"] = line.node_id in suspects if of_nodes else None
        return {"key": line.key, **about, **msgspec.structs.asdict(line.figures)}

    # By name, so that figures which grow between requests never shift the rows.
    placed = {f"k{line.key.encode().hex()}00{line.site.encode().hex()}": line for line in found.lines[query.by]}
    later = sorted(place for place in placed if place > query.cursor)
    reply = {
        "items": [item(placed[place]) for place in later[: query.limit]],
        "next": later[query.limit - 1] if len(later) > query.limit else None,
        "total": found.total,
        "causes": [it._asdict() | {"title": it.title, "whose": it.whose or None} for it in found.causes],
        "job_sizes": [it._asdict() for it in found.job_sizes],
        "longest_outages": [
            OutageOut.model_validate(it.outage).model_dump() | {"provider": it.provider, "node_id": it.node_id}
            for it in found.longest_outages
        ],
        "unknown_size_hours": found.unknown_size_hours,
        "jobs_since": found.jobs_since,
        "first_day": selection.first,
        "last_day": selection.last,
        "time_zone": settings.TIME_ZONE,
        "as_of": found.as_of,
    }
    # As for usage, a test checks the reply against its schema.
    return HttpResponse(msgspec.json.encode(reply), content_type="application/json")


@router.get("/reliability.csv", openapi_extra=CSV_FILE)
def reliability_as_csv(request: ApiRequest, query: Query[ReliabilityFileQuery]) -> HttpResponseBase:
    return csv_response(query.by, query.selection())


class CardOut(Out):
    gpu_index: int
    model: str | None
    uuid: str | None


class MaintenanceOut(Out):
    started_at: datetime
    until: datetime
    condition: Condition
    reason: str


class DrainOut(Out):
    at: datetime
    verb: str
    reason: str


class CardFaultOut(Out):
    seen_at: datetime
    ended_at: datetime | None
    gpu_index: int
    uuid: str | None
    kind: str
    code: int | None = Field(description="The XID, or the count that raised it")
    severity: Severity
    meaning: str


class SwapOut(Out):
    seen_at: datetime
    gpu_index: int
    removed: str | None
    added: str | None


class FailedJobsOut(Out):
    kind: Kind
    whose: Whose | None
    jobs: int


class HardwareFailureOut(Out):
    ended_at: datetime
    kind: Kind
    traced_here: bool


class NodeRecordOut(Out):
    node: str
    as_of: datetime
    since: datetime | None = Field(description="When gpudeck first saw the node")
    cards: list[CardOut]
    cards_read_at: datetime | None
    outages: list[OutageOut]
    maintenance: list[MaintenanceOut]
    drains: list[DrainOut] = Field(description="The drains and resumes that were asked for here")
    faults: list[CardFaultOut]
    swaps: list[SwapOut]
    jobs: int = Field(description="Attempts that have ended on it")
    failed_jobs: list[FailedJobsOut] = Field(description="Without those that were traced to another node")
    hardware_failures: list[HardwareFailureOut]
    cut: list[str] = Field(description=f"The lists that have only their latest {MOST_ENTRIES} entries")
    text: str = Field(description="All of it as plain text for a vendor's ticket")


@router.get("/nodes/{int:node_id}/record", response={200: NodeRecordOut, 404: Problem})
def get_node_record(request: ApiRequest, node_id: int) -> dict[str, Any]:
    """It names no person or job."""
    record = node_record(get_object_or_404(Node.objects.select_related("provider", "machine"), pk=node_id))
    failed = [it._asdict() | {"whose": it.whose or None} for it in record.failed_jobs]
    return {**vars(record), "node": record.node.name, "failed_jobs": failed, "text": ticket_text(record)}
