"""The GPU finder in the API."""

from typing import Any

from ninja import Field, Query, Router, Schema

from dashboard.api.auth import ApiRequest
from fleet.cache import one_version
from fleet.polling.freshness import current_providers
from jobs.queue.finder import MAX_GPUS, MAX_MEMORY_GB, Need, find, reserved_slots

router = Router(tags=["gpus"])


class NeedIn(Schema):
    gpus: int = Field(1, ge=1, le=MAX_GPUS)
    memory_gb: float = Field(0, ge=0, le=MAX_MEMORY_GB, description="Of each GPU, at least, as cards are sold")
    one_node: bool = False


class PlaceOut(Schema):
    provider: str = Field(alias="provider.name")
    partition: str
    model: str = Field(description="As the provider spells it")
    model_name: str = Field(alias="gpu.name", description="The card's name in the catalog")
    model_label: str = Field(alias="gpu.label", description="As pages show it, with its size or slice")
    memory_mib: float | None
    memory_gb: float | None = Field(description="As it is sold. This is what the request is compared with")
    fits_now: bool
    free: int | None
    free_on: dict[str, int] = Field(description="By node")
    free_in_reservations: dict[str, int] = Field(description="The part of `free` that is in each of your reservations")
    reservation: str = Field(description="The one that the job must name in order to fit now, if any")
    waiting_jobs: int
    typical_wait_seconds: float | None = Field(alias="typical_wait")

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
    return {"items": find(Need(**need.model_dump()), current_providers(), reserved_slots(request.auth))}
