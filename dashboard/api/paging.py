from typing import TypeVar

from django.db.models import Model, QuerySet
from ninja import Field, Schema

M = TypeVar("M", bound=Model)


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
