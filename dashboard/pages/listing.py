"""Sorting and paging on the server, with their state in the URL."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from django.db.models import F, Model, QuerySet
from django.http import HttpRequest

from fleet.models import Provider

M = TypeVar("M", bound=Model)

COUNT_LIMIT = 10_000  # beyond the page in view, counting stops here
MAX_PARAMETER = 200


@dataclass(frozen=True)
class Page(Generic[M]):
    rows: list[M]
    number: int
    size: int
    total: int
    capped: bool
    sort: str

    @property
    def first(self) -> int:
        return (self.number - 1) * self.size + 1

    @property
    def last(self) -> int:
        return self.first + len(self.rows) - 1

    @property
    def previous(self) -> int | None:
        return self.number - 1 or None

    @property
    def next(self) -> int | None:
        return self.number + 1 if self.last < self.total else None


def parameters(request: HttpRequest, *names: str) -> dict[str, str]:
    return {name: request.GET.get(name, "").strip()[:MAX_PARAMETER] for name in names}


def whole_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 15 else None


def page_of(request: HttpRequest, rows: QuerySet[M], columns: Mapping[str, str], default: str, size: int) -> Page[M]:
    """`columns` maps the names that `?sort=` takes to fields. Unknown values sort last either way."""
    sort = request.GET.get("sort", "")
    if sort.removeprefix("-") not in columns:
        sort = default
    column = F(columns[sort.removeprefix("-")])
    order = (column.desc(nulls_last=True), "-pk") if sort.startswith("-") else (column.asc(nulls_last=True), "pk")
    number = whole_number(request.GET.get("page", "")) or 1
    limit = (number - 1) * size + COUNT_LIMIT
    total = rows.order_by().values("pk")[:limit].count()
    number = min(number, max(1, -(-total // size)))  # a live list can shrink under its reader
    found = list(rows.order_by(*order)[(number - 1) * size : number * size])
    return Page(found, number, size, total, total == limit, sort)


def provider_names() -> list[str]:
    return list(Provider.objects.values_list("name", flat=True))
