"""The queue in the API."""

from datetime import datetime
from typing import Any

from ninja import Field, Query, Router, Schema

from dashboard.api.auth import ApiRequest
from dashboard.api.finder import ExpectedStartOut
from dashboard.pagination import MAX_PARAMETER
from fleet.cache import one_version
from fleet.polling.freshness import freshness
from jobs.queue.blockers import BlockerKind
from jobs.queue.board import PoolRow, Waiter, next_in_line, own_waiters, queues
from jobs.queue.pools import NEXT_JOBS

router = Router(tags=["jobs"])


class QueueFilters(Schema):
    provider: str = Field("", max_length=MAX_PARAMETER)
    partition: str = Field("", max_length=MAX_PARAMETER)
    model: str = Field("", max_length=MAX_PARAMETER, description="As the provider spells it, in any case")


class QueueBlockerOut(Schema):
    kind: BlockerKind
    name: str


class WaiterOut(Schema):
    id: int | None = Field(None, alias="job.pk", description="Null, like the name and owner, if the job is private")
    name: str | None = Field(None, alias="job.name")
    owner: str | None = Field(None, alias="job.owner")
    gpus: int | None = Field(description="For each task")
    tasks: int | None
    place: int | None = Field(alias="blocker.place")
    blocker: QueueBlockerOut
    forecast: ExpectedStartOut | None


class LoadOut(Schema):
    waiting_jobs: int = Field(alias="jobs", description="In line. An array counts as one")
    asked_gpus: int = Field(alias="asked", description="By those of them whose size is known")
    unsized_jobs: int = Field(alias="unsized")
    held_jobs: int = Field(description="Held, waiting for another job or a set time, or unable ever to start")
    held_gpus: int


class ReleaseOut(Schema):
    at: datetime
    gpus: int = Field(description="In all, that running jobs' time limits have left to others by then")


class FreeLaterOut(Schema):
    at: datetime
    gpus: int = Field(description="Free from then on, if no job starts or ends early")


class BookingOut(Schema):
    name: str = Field(description="Empty if it is private")
    maintenance: bool
    starts_at: datetime
    ends_at: datetime | None
    gpus: int


class QueuePoolOut(Schema):
    partition: str
    model: str = Field(description="The provider's spelling in lower case")
    model_label: str
    gpus: int | None
    free: int | None
    demand: LoadOut
    shared_gpus: int = Field(description="The part of `asked_gpus` that other pools could serve, and list too")
    next: list[WaiterOut]
    own: WaiterOut | None = Field(description="Your job that is nearest to the front")
    releases: list[ReleaseOut]
    free_later: list[FreeLaterOut] = Field(description="The changes of the next 24 hours, with reservations")
    reservations: list[BookingOut] = Field(description="Under way, or within a week")


class ComparisonOut(Schema):
    jobs: int = Field(description="That had both a forecast and the scheduler's estimate")
    error_seconds: float = Field(alias="error")
    scheduler_error_seconds: float = Field(alias="scheduler_error")
    p90_held: float
    scheduler_held: float


class TrackRecordOut(Schema):
    days: int
    forecasts: int
    p50_held: float | None = Field(description="From 0 to 1. Null while there is not enough history")
    p90_held: float | None
    error_seconds: float | None = Field(alias="error", description="The median distance of a start from `start_p50`")
    scheduler: ComparisonOut | None


class QueueOut(Schema):
    provider: str
    as_of: datetime
    free: int | None
    demand: LoadOut = Field(description="Of all the provider's pools, with each job once")
    pools: list[QueuePoolOut]
    track_record: TrackRecordOut | None


class QueueList(Schema):
    items: list[QueueOut]
    next: None = None


@router.get("/queue", response=QueueList)
@one_version()
def list_queues(request: ApiRequest, filters: Query[QueueFilters]) -> dict[str, Any]:
    """Each provider's queue, by partition and model."""
    actor = request.auth
    own = own_waiters(actor)
    return {
        "items": [
            {
                "provider": queue.provider.name,
                "as_of": queue.made_at,
                "free": queue.free,
                "demand": queue.total,
                "pools": [
                    _pool(row, waiters, own)
                    for row, waiters in zip(queue.pools, next_in_line(actor, queue.pools, NEXT_JOBS), strict=True)
                ],
                "track_record": queue.record,
            }
            for queue in queues(actor, freshness(), **filters.model_dump())
        ]
    }


def _pool(row: PoolRow, waiters: list[Waiter], own: list[Waiter]) -> dict[str, Any]:
    pool = row.outlook
    return {
        "partition": pool.partition,
        "model": pool.model,
        "model_label": row.label,
        "gpus": pool.load.gpus or None,
        "free": row.free,
        "demand": pool.load,
        "shared_gpus": pool.shared,
        "next": waiters,
        "own": next((item for item in own if item.job and row.could_run(item.job)), None),
        "releases": [{"at": at, "gpus": gpus} for at, gpus in pool.releases],
        "free_later": [{"at": at, "gpus": gpus} for at, gpus in pool.free_later if row.free is not None],
        "reservations": row.bookings,
    }
