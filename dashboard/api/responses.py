"""Cursor paging and fast rendering for the API's lists.

For a thousand items, ninja's own schema and renderer take several times as long.
"""

from typing import Any, TypeVar

import msgspec
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from ninja import Field, Schema
from ninja.renderers import JSONRenderer
from pydantic import BaseModel

M = TypeVar("M", bound=Model)


class Out(BaseModel, from_attributes=True):
    """Like ninja's Schema, without its reading of each field through Python."""


class Renderer(JSONRenderer):
    def render(self, request: HttpRequest, data: Any, *, response_status: int) -> Any:
        try:
            return msgspec.json.encode(data)
        except (TypeError, UnicodeEncodeError):  # a type of Django's own, or an error that quotes half a surrogate pair
            return super().render(request, data, response_status=response_status)


class ListQuery(Schema):
    limit: int = Field(100, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^[0-9]{0,18}$", description="`next` of the previous reply")
    provider: str = ""


def slice_of(rows: QuerySet[M], query: ListQuery, *, newest_first: bool) -> tuple[list[M], str | None]:
    """By id, so that rows which come and go between requests never shift the others."""
    if query.cursor:
        rows = rows.filter(pk__lt=query.cursor) if newest_first else rows.filter(pk__gt=query.cursor)
    found = list(rows.order_by("-pk" if newest_first else "pk")[: query.limit + 1])
    return found[: query.limit], str(found[query.limit - 1].pk) if len(found) > query.limit else None
