"""Query parameters, sorting and paging for the list pages, whose whole state is in the URL.

A page's cost must not grow with the table. So rows are counted only up to a limit, long lists are read along an
index, and the links to far pages name the row next to them (`after` or `before`), so that no rows are skipped over.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from django.db.models import Case, F, Model, OrderBy, Q, QuerySet, When
from django.http import HttpRequest

from fleet.actions.targets import Invalid
from fleet.models import Provider
from fleet.sorting import Sort

M = TypeVar("M", bound=Model)

COUNT_LIMIT = 1000
MAX_PARAMETER = 200
MAX_SELECTION = 500  # rows that one dialog acts on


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


def checked(model: type[M], find: Callable[[], QuerySet[M]]) -> tuple[QuerySet[M], str]:
    """The rows that a filter finds, or else none and what is wrong with the filter."""
    try:
        return find(), ""
    except Invalid as problem:
        return model._default_manager.none(), str(problem)


def page_of(
    request: HttpRequest,
    rows: QuerySet[M],
    columns: Mapping[str, str | Sort],
    default: str,
    size: int,
    indexed: Collection[str] = (),
    ties: str = "pk",
) -> Page[M]:
    """`columns` maps the names that `?sort=` takes to fields or sorts. Unknown values sort last either way.

    `indexed` has the names for which an index yields these rows in order, without passing over many others.
    `ties` orders equal rows, in a list with none of those.
    """
    sort = request.GET.get("sort", "")
    if sort.removeprefix("-") not in columns:
        sort = default
    column, along_index = columns[sort.removeprefix("-")], sort.removeprefix("-") in indexed
    order = _Order(Sort(F(column)) if isinstance(column, str) else column, sort.startswith("-"), ties)
    number = whole_number(request.GET.get("page", "")) or 1
    ids = list(rows.values_list("pk", flat=True)[: COUNT_LIMIT + 1])  # in the order that `rows` came with, if any
    if len(ids) <= COUNT_LIMIT:
        number = min(number, _last_page(len(ids), size))  # a live list can shrink under its reader
        chosen = _take_ids([order.sorted(_by_ids(rows, ids))], (number - 1) * size, size) if ids else []
        return Page(_load(rows, chosen), number, size, len(ids), False, sort)
    segments = order.along_index(rows) if along_index else [order.sorted(rows)]
    chosen = _keyset_page(request, rows, order, size) if along_index else []
    if not (chosen := chosen or _take_ids(segments, (number - 1) * size, size + 1)):
        number = _last_page(rows.count(), size)
        chosen = _take_ids(segments, (number - 1) * size, size + 1)
    last, more = (number - 1) * size + len(chosen[:size]), len(chosen) > size
    return Page(_load(rows, chosen[:size]), number, size, max(last, COUNT_LIMIT) if more else last, more, sort)


@dataclass(frozen=True)
class _Segment:
    """A stretch of a list: one query, or two in the same order whose rows are merged, the one with few rows first."""

    parts: list[QuerySet[Any]]
    descending: bool
    key: tuple[str, ...] = ("pk",)

    def where(self, **conditions: Any) -> "_Segment":
        return replace(self, parts=[part.filter(**conditions) for part in self.parts])

    def reversed(self) -> "_Segment":
        return replace(self, parts=[part.reverse() for part in self.parts], descending=not self.descending)

    def count(self, most: int) -> int:
        return sum(part.order_by().values("pk")[:most].count() for part in self.parts)

    def ids(self, skipped: int, count: int) -> list[int]:
        end = skipped + count
        if len(self.parts) == 1:
            return list(self.parts[0].values_list("pk", flat=True)[skipped:end])
        few = list(self.parts[0].values_list(*self.key)[:end])
        start = max(0, skipped - len(few))  # so many of the others are skipped, wherever the few belong
        merged = sorted([*few, *self.parts[1].values_list(*self.key)[start:end]], reverse=self.descending)
        return [row[-1] for row in merged[skipped - start : end - start]]


@dataclass(frozen=True)
class _Order:
    sort: Sort
    descending: bool
    ties: str

    def _by(self, rows: QuerySet[Any], *names: str) -> QuerySet[Any]:
        return rows.order_by(*(f"-{name}" if self.descending else name for name in names))

    def valued(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        valued: QuerySet[Any] = rows.annotate(sort_value=self.sort.of_any_row)
        return valued

    def sorted(self, rows: QuerySet[Any]) -> _Segment:
        """In a way that no index gives, so that the database finds the rows first, and then sorts them."""
        value = Case(When(Q(pk__isnull=False), then=self.sort.of_any_row))
        ties = (OrderBy(F(name), self.descending) for name in dict.fromkeys((self.ties, "pk")))
        return _Segment([rows.order_by(OrderBy(value, self.descending, nulls_last=True), *ties)], self.descending)

    def along_index(self, rows: QuerySet[Any]) -> list[_Segment]:
        """Known values, then unknown ones: databases differ on where an index has those."""
        known, unknown = [], []
        if (few := self.sort.few) is not None:
            valued = rows.filter(few).annotate(sort_value=self.sort.value_of_few)
            known.append(self._by(valued.filter(sort_value__isnull=False), "sort_value", "pk"))
            # Not by the bare key, along which the database would search all the others for these few.
            unknown.append(self._by(valued.filter(sort_value__isnull=True).alias(number=F("pk") + 0), "number"))
            rows = rows.exclude(few)
        if self.sort.value is None:
            unknown.append(self._by(rows, "pk"))
        else:
            ordered = self._by(rows.annotate(sort_value=self.sort.value), "sort_value", "pk")
            known.append(ordered.filter(sort_value__isnull=False))
            unknown.append(ordered.filter(sort_value__isnull=True))
        return [_Segment(known, self.descending, ("sort_value", "pk")), _Segment(unknown, self.descending)]

    def neighbours(self, rows: QuerySet[Any], pk: int, value: Any, *, forward: bool) -> list[_Segment]:
        """The rows before or after the given one, nearest first."""
        known, unknown = (part if forward else part.reversed() for part in self.along_index(rows))
        beyond = "lt" if forward == self.descending else "gt"
        if value is None:
            return [unknown.where(**{f"pk__{beyond}": pk}), *([] if forward else [known])]
        ties = known.where(sort_value=value, **{f"pk__{beyond}": pk})
        return [ties, known.where(**{f"sort_value__{beyond}": value}), *([unknown] if forward else [])]


def _keyset_page(request: HttpRequest, rows: QuerySet[M], order: _Order, size: int) -> list[int]:
    """The page that `after` or `before` names, and the row that follows it. Empty if it is no longer there."""
    after, before = (whole_number(request.GET.get(name, "")) for name in ("after", "before"))
    if not (pk := after or before):
        return []
    for value in order.valued(rows.filter(pk=pk)).values_list("sort_value", flat=True):
        if after:
            return _take_ids(order.neighbours(rows, pk, value, forward=True), 0, size + 1)
        earlier = _take_ids(order.neighbours(rows, pk, value, forward=False), 0, size)
        return [*reversed(earlier), pk] if len(earlier) == size else []
    return []


def _take_ids(segments: list[_Segment], skipped: int, count: int) -> list[int]:
    ids: list[int] = []
    for segment in segments:
        found = segment.ids(skipped, count - len(ids))
        ids += found
        if len(ids) == count or segment is segments[-1]:
            break
        skipped = skipped - segment.count(skipped) if skipped and not found else 0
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
