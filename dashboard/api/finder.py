"""The GPU finder in the API."""

from datetime import datetime
from typing import Any, Literal

from ninja import Field, Query, Router, Schema

from dashboard.api.auth import ApiRequest
from fleet.cache import one_version
from fleet.polling.freshness import current_providers
from jobs.queue.finder import MAX_GPUS, MAX_MEMORY_GB, MAX_MINUTES, Answer, Need, find
from jobs.queue.standing import names_of, standing_of

router = Router(tags=["gpus"])


class NeedIn(Schema):
    gpus: int = Field(1, ge=1, le=MAX_GPUS)
    memory_gb: float = Field(0, ge=0, le=MAX_MEMORY_GB, description="Of each GPU, at least, as cards are sold")
    one_node: bool = False
    minutes: int | None = Field(None, ge=1, le=MAX_MINUTES, description="The job's time limit")


class ExpectedStartOut(Schema):
    start_p50: datetime = Field(description="Probably by then")
    start_p90: datetime | None = Field(description="Nine times in ten by then. The scheduler's estimate has none")
    source: Literal["history", "scheduler"]


class SnippetOut(Schema):
    title: str
    text: str


class PlaceOut(Schema):
    provider: str = Field(alias="provider.name")
    partition: str
    model: str = Field(description="As the provider spells it")
    model_name: str = Field(alias="gpu.name", description="The card's name in the catalog")
    model_label: str = Field(alias="gpu.label", description="As pages show it, with its size or slice")
    memory_mib: float | None
    memory_gb: float | None = Field(description="As it is sold. This is what the request is compared with")
    fits_now: bool
    answer: Answer
    reason: str = Field(description="Why it does not fit now, or else why only for `for_minutes`")
    for_minutes: int | None = Field(
        description="The longest time limit that fits now. Null: no known end, or none fits"
    )
    doubts: list[str] = Field(description="What could not be checked")
    limits_checked: bool = Field(description="False where the provider has quotas, and yours are not known")
    project: str = Field(alias="access.project", description="The account or namespace that the answer is for")
    qos: str = Field(alias="access.qos", description="The one that the job must name, if any")
    free: int | None
    free_on: dict[str, int] = Field(description="By node")
    free_in_reservations: dict[str, int] = Field(description="The part of `free` that is in each of your reservations")
    reservation: str = Field(description="The one that the job must name in order to fit now, if any")
    waiting_jobs: int = Field(description="Without those that are held, wait for another job or can never start")
    not_before: datetime | None = Field(description="The earliest start that reservations allow, if that is not now")
    opens_at: datetime | None = Field(description="When reservations leave the free GPUs to it. Others may come sooner")
    forecast: ExpectedStartOut | None
    typical_wait_seconds: float | None = Field(
        alias="typical_wait.seconds", description="The median of the last 14 days' requests of about this size"
    )
    snippet: SnippetOut | None = Field(description="The sbatch line or the Kubernetes resources")

    @staticmethod
    def resolve_free_on(place: Any) -> dict[str, int]:
        return {node.name: free for node, free in place.nodes}


class PlaceList(Schema):
    items: list[PlaceOut]
    next: None = None


@router.get("/free", response=PlaceList)
@one_version()
def find_gpus(request: ApiRequest, need: Query[NeedIn]) -> dict[str, Any]:
    """Every place that is large enough for the request, with those where it fits now first."""
    standing, named = standing_of(names_of(request.auth)), request.auth.sees_everyone
    return {"items": find(Need(**need.model_dump()), current_providers(), standing, named=named)}
