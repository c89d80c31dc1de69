"""The GPU catalog in the API."""

from typing import Any

from ninja import Field, Router, Schema, Status

from dashboard.api.actions import Problem
from dashboard.api.auth import ApiRequest
from fleet import catalog
from fleet.catalog import GpuModel
from jobs import spellings

router = Router(tags=["gpus"])

REFUSALS = dict.fromkeys((403, 422), Problem)


class SpellingIn(Schema):
    spelling: str = Field(description="As a provider writes it. Case does not matter")


class MappingIn(SpellingIn):
    name: str = Field(description="The model. For a slice, the card that it is a part of")
    memory_gib: int | None = Field(None, description="Of one GPU or slice. Null: as the name implies")
    share: float | None = Field(None, description="Of a card. Null: whole, or as a MIG profile in the spelling implies")


class ModelOut(Schema):
    spelling: str
    name: str = Field(description="The card's. An unknown spelling is its own name")
    label: str = Field(description="As pages show it")
    memory_gib: int | None
    share: float = Field(description="Of a card")
    known: bool
    mapped: bool = Field(description="By an admin")


class SeenOut(ModelOut):
    gpus: int = Field(description="In nodes now")
    cards: int = Field(description="In readings")
    jobs: int = Field(description="Of those that are stored")


class SeenList(Schema):
    items: list[SeenOut]
    next: None = None


def _describe(spelling: str, model: GpuModel, *, mapped: bool) -> dict[str, Any]:
    return {**model._asdict(), "spelling": spelling, "label": model.label, "mapped": mapped}


@router.get("/gpu_models", response={200: SeenList, 403: Problem})
def list_spellings(request: ApiRequest) -> dict[str, Any]:
    """Every spelling that was seen or mapped, with the unknown ones first. For admins."""
    spellings.require_admin(request.auth)
    return {"items": [vars(it) | _describe(it.spelling, it.model, mapped=bool(it.mapping)) for it in spellings.seen()]}


@router.post("/gpu_models", response={200: ModelOut, **REFUSALS})
def map_spelling(request: ApiRequest, body: MappingIn) -> dict[str, Any]:
    """Says what a spelling means, in place of any earlier mapping of it. For admins."""
    row = spellings.save_mapping(request.auth, **body.model_dump())
    return _describe(body.spelling, catalog.current().model(row.spelling), mapped=True)


@router.post("/gpu_models/remove", response={204: None, **REFUSALS})
def remove_mapping(request: ApiRequest, body: SpellingIn) -> Status[None]:
    spellings.remove_mapping(request.auth, body.spelling)
    return Status(204, None)
