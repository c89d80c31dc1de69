"""Query parameters, sorting and paging for the list pages, whose whole state is in the URL.

A page's cost must not grow with the table. So rows are counted only up to a limit, long lists are read along an
index, and the links to far pages name the row next to them (`after` or `before`), so that no rows are skipped over.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest

from fleet.models import Provider

M = TypeVar("M", bound=Model)

COUNT_LIMIT = 1000
MAX_PARAMETER = 200


@dataclass(frozen=True)
class Page(Generic[M]):
    rows: list[M]
    number: int
    size: int
    total: int
    capped: bool  # there are more than `total`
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
        return self.number + 1 if self.capped or self.last < self.total else None

    @property
    def before(self) -> int | None:
        return self.rows[0].pk if self.first - self.size > COUNT_LIMIT else None

    @property
    def after(self) -> int | None:
        return self.rows[-1].pk if self.last >= COUNT_LIMIT else None


def parameters(request: HttpRequest, *names: str) -> dict[str, str]:
    return {name: request.GET.get(name, "").strip()[:MAX_PARAMETER] for name in names}


def flag(request: HttpRequest, name: str) -> bool:
    return request.GET.get(name, "") not in ("", "0", "false")


def whole_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 15 else None


def provider_names() -> list[str]:
    """The choices of a list's provider filter."""
    return list(Provider.objects.values_list("name", flat=True))


def page_of(
    request: HttpRequest,
    rows: QuerySet[M],
    columns: Mapping[str, str],
    default: str,
    size: int,
    indexed: Collection[str] = (),
    ties: str = "pk",
) -> Page[M]:
    """`columns` maps the names that `?sort=` takes to fields. Unknown values sort last either way.

    `indexed` names the fields by which an index yields these rows in order, without passing over many others.
    `ties` orders equal rows, in a list with none of those.
    """
    sort = request.GET.get("sort", "")
    if sort.removeprefix("-") not in columns:
        sort = default
    order = _Order(columns[sort.removeprefix("-")], sort.startswith("-"), ties)
    number = whole_number(request.GET.get("page", "")) or 1
    ids = list(rows.values_list("pk", flat=True)[: COUNT_LIMIT + 1])  # in the order that `rows` came with, if any
    if len(ids) <= COUNT_LIMIT:
        number = min(number, _last_page(len(ids), size))  # a live list can shrink under its reader
        chosen = _take_ids([order.sorted(_by_ids(rows, ids))], (number - 1) * size, size)
        return Page(_load(rows, chosen), number, size, len(ids), False, sort)
    segments = order.along_index(rows) if order.column in indexed else [order.sorted(rows)]
    chosen = _keyset_page(request, rows, order, size) if order.column in indexed else []
    if not (chosen := chosen or _take_ids(segments, (number - 1) * size, size + 1)):
        number = _last_page(rows.count(), size)
        chosen = _take_ids(segments, (number - 1) * size, size + 1)
    last, more = (number - 1) * size + len(chosen[:size]), len(chosen) > size
    return Page(_load(rows, chosen[:size]), number, size, max(last, COUNT_LIMIT) if more else last, more, sort)


@dataclass(frozen=True)
class _Order:
    column: str
    descending: bool
    ties: str

    @property
    def _keys(self) -> list[str]:
        return [f"-{name}" if self.descending else name for name in dict.fromkeys((self.column, self.ties, "pk"))]

    @property
    def _unknown(self) -> Q:
        return Q(**{f"{self.column}__isnull": True})

    def sorted(self, rows: QuerySet[M]) -> QuerySet[M]:
        """No index gives this order, so the database finds the rows first, and then sorts them."""
        marked: QuerySet[M] = rows.alias(sorts_last=self._unknown)  # type: ignore[assignment]
        return marked.order_by("sorts_last", *self._keys)

    def along_index(self, rows: QuerySet[M]) -> list[QuerySet[M]]:
        """Known values, then unknown ones: databases differ on where an index has those."""
        ordered = rows.order_by(*self._keys)
        segments = [ordered.filter(**{f"{self.column}__isnull": False}), ordered.filter(self._unknown)]
        return segments if self._nullable(rows) else [ordered]

    def neighbours(self, rows: QuerySet[M], pk: int, value: Any, *, forward: bool) -> list[QuerySet[M]]:
        """The rows before or after the given one, nearest first."""
        known, *unknown = (part if forward else part.reverse() for part in self.along_index(rows))
        beyond = "lt" if forward == self.descending else "gt"
        if value is None:
            return [unknown[0].filter(**{f"pk__{beyond}": pk}), *([] if forward else [known])]
        ties = known.filter(**{self.column: value}).filter(**{f"pk__{beyond}": pk})
        return [ties, known.filter(**{f"{self.column}__{beyond}": value}), *(unknown if forward else [])]

    def _nullable(self, rows: QuerySet[M]) -> bool:
        return self.column != "pk" and bool(rows.model._meta.get_field(self.column).null)


def _keyset_page(request: HttpRequest, rows: QuerySet[M], order: _Order, size: int) -> list[int]:
    """The page that `after` or `before` names, and the row that follows it. Empty if it is no longer there."""
    after, before = (whole_number(request.GET.get(name, "")) for name in ("after", "before"))
    if not (pk := after or before):
        return []
    for value in rows.filter(pk=pk).values_list(order.column, flat=True):
        if after:
            return _take_ids(order.neighbours(rows, pk, value, forward=True), 0, size + 1)
        earlier = _take_ids(order.neighbours(rows, pk, value, forward=False), 0, size)
        return [*reversed(earlier), pk] if len(earlier) == size else []
    return []


def _take_ids(segments: list[QuerySet[M]], skipped: int, count: int) -> list[int]:
    ids: list[int] = []
    for rows in segments:
        found = list(rows.values_list("pk", flat=True)[skipped : skipped + count - len(ids)])
        ids += found
        if len(ids) == count or rows is segments[-1]:
            break
        skipped = skipped - rows[:skipped].count() if skipped and not found else 0
    return ids


def _load(rows: QuerySet[M], ids: list[int]) -> list[M]:
    """Only the rows in view are read whole."""
    found = {row.pk: row for row in _by_ids(rows, ids).order_by()}
    return [found[pk] for pk in ids if pk in found]


def _by_ids(rows: QuerySet[M], ids: list[int]) -> QuerySet[M]:
    """Without the filters of `rows`, which these ids have passed: a search would cost as much again."""
    unfiltered = rows.all()
    unfiltered.query.clear_where()
    return unfiltered.filter(pk__in=ids)


def _last_page(total: int, size: int) -> int:
    return max(1, -(-total // size))
