"""The calendar in the API."""

from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone
from ninja import Field, Query, Router
from typing_extensions import TypedDict

from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest
from dashboard.api.nodes import BookingOut, NodeFilters, describe_booking
from dashboard.api.responses import ListQuery, Out
from fleet.actions.targets import Invalid
from fleet.filters import filter_nodes
from fleet.polling.freshness import current_providers
from fleet.providers.reports import NodeState
from fleet.upcoming import Upcoming
from jobs.queue.calendar import LONGEST_SPAN, Hold, calendar_nodes, check_start, holds_on
from jobs.queue.standing import reserved_slots
from jobs.spans import parse_moment

router = Router(tags=["nodes"])

USUAL_SPAN = timedelta(days=7)


class HoldOut(TypedDict):  # a list has thousands, and models take several times as long to make
    id: int | None
    label: str | None
    name: str | None
    owner: str | None
    gpus: int | None
    started_at: datetime | None
    deadline: datetime | None


class PeriodOut(TypedDict):
    starts_at: datetime
    ends_at: datetime | None


class CalendarReservationOut(BookingOut):
    occurrences: list[PeriodOut]


class CalendarNodeOut(Out):
    id: int
    name: str
    site: str
    provider: str
    rack: str | None
    model_name: str | None
    gpus_total: int | None
    state: NodeState
    out_of_service: bool = Field(description="Now, and with no known end")
    jobs: list[HoldOut] = Field(description="With their GPUs on this node. One with no `id` is other people's load")
    gpus_unlisted: int | None = Field(
        description="Allocated now to work that no provider lists. Null if the node does not say what is allocated"
    )
    reservation_ids: list[int]
    stale: bool


class CalendarOut(Out):
    since: datetime
    until: datetime
    items: list[CalendarNodeOut]
    reservations: list[CalendarReservationOut] = Field(description="Those of the nodes in `items`")
    next: str | None


class CalendarQuery(NodeFilters, ListQuery):
    since: str = Field("", max_length=200, description="A date or time. It is now by default, and never earlier")
    until: str = Field("", max_length=200, description="A week after `since` by default, and 31 days at most")


def _span(query: CalendarQuery) -> tuple[datetime, datetime]:
    now = timezone.now()
    check_start(since := max(parse_moment("since", query.since) or now, now))
    until = parse_moment("until", query.until) or since + USUAL_SPAN
    if until <= since:
        raise Invalid("“until” must be after “since”, and in the future.")
    if until - since > LONGEST_SPAN:
        raise Invalid(f"The span may be {LONGEST_SPAN.days} days at most. Give an earlier “until”.")
    return since, until


def _hold(hold: Hold) -> HoldOut:
    return {
        "id": hold.job,
        "label": hold.label or None,
        "name": hold.name or None,
        "owner": hold.owner or None,
        "gpus": hold.gpus,
        "started_at": hold.started_at,
        "deadline": hold.deadline,
    }


@router.get("/calendar", response={200: CalendarOut, 422: Problem})
def get_calendar(request: ApiRequest, query: Query[CalendarQuery]) -> dict[str, Any]:
    """Each node with the jobs that run on it now and last into the span, and its reservations in that span."""
    since, until = _span(query)
    filters = query.model_dump(exclude={"limit", "cursor", "since", "until"})
    matching = filter_nodes(reserved_slots(request.auth), **filters).filter(pk__gt=int(query.cursor or 0))
    found = calendar_nodes(matching.order_by("pk")[: query.limit + 1])
    nodes, upcoming, current = found[: query.limit], Upcoming(request.auth, since), current_providers()
    holds, from_now = holds_on(request.auth, nodes), since <= timezone.now()
    items, in_span = [], set[int]()
    for node in nodes:
        its = [it.row.pk for it in upcoming.on(node.provider, node.name) if it.starts_at < until]
        in_span.update(its)
        lasting = [hold for hold in holds[node.place] if from_now or not hold.deadline or hold.deadline > since]
        items.append(
            {
                "id": node.pk,
                "name": node.name,
                "site": node.provider.site,
                "provider": node.provider.name,
                "rack": node.rack or None,
                "model_name": node.models or None,
                "gpus_total": node.gpus,
                "state": node.state,
                "out_of_service": node.is_out(upcoming),
                "jobs": list(map(_hold, lasting)),
                "gpus_unlisted": None
                if node.allocated is None
                else node.unlisted([it.gpus for it in holds[node.place]]),
                "reservation_ids": its,
                "stale": node.provider.pk not in current,
            }
        )
    reservations = [
        describe_booking(it) | {"occurrences": [{"starts_at": a, "ends_at": b} for a, b in it.periods(since, until)]}
        for it in upcoming.bookings
        if it.row.pk in in_span
    ]
    cursor = str(nodes[-1].pk) if len(found) > query.limit else None
    return {"since": since, "until": until, "items": items, "reservations": reservations, "next": cursor}
