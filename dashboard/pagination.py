"""Query parameters, sorting and paging for the list pages, whose whole state is in the URL.

A page's cost must not grow with the table. So rows are counted only up to a limit, long lists are read along an
index, and the links to far pages name the row next to them (`after` or `before`), so that no rows are skipped over.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Generic, TypeVar

from django.db import connection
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
    keys: Sequence[int] = ()  # of its rows, in a list that can be long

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
        return self.keys[0] if self.keys and self.first - self.size > COUNT_LIMIT else None

    @property
    def after(self) -> int | None:
        return self.keys[-1] if self.keys and self.last >= COUNT_LIMIT else None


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


@dataclass(frozen=True)
class Table:
    """Rows for a list. `columns` maps the names that `?sort=` takes to fields or sorts."""

    rows: QuerySet[Any]
    columns: Mapping[str, str | Sort]
    key: str = "pk"  # a whole number that no other row of the list has

    def among(self, keys: list[int]) -> "Table":
        """Without the filters of `rows`, which these have passed: a search would cost as much again."""
        unfiltered = self.rows.all()
        unfiltered.query.clear_where()
        return replace(self, rows=unfiltered.filter(**{f"{self.key}__in": keys}))


def page_of(
    request: HttpRequest,
    rows: QuerySet[M],
    columns: Mapping[str, str | Sort],
    default: str,
    size: int,
    indexed: Collection[str] = (),
    ties: str = "pk",
) -> Page[M]:
    """Unknown values sort last either way.

    `indexed` has the names for which an index yields these rows in order, without passing over many others.
    `ties` orders equal rows, in a list with none of those.
    """
    return merged_page(request, [Table(rows, columns)], default, size, indexed, ties)


def page_of_list(request: HttpRequest, rows: list[Any], size: int, sort: str = "") -> Page[Any]:
    """Of rows that are all at hand, and in order."""
    number = min(whole_number(request.GET.get("page", "")) or 1, _last_page(len(rows), size))
    return Page(rows[(number - 1) * size : number * size], number, size, len(rows), False, sort)


def merged_page(
    request: HttpRequest,
    tables: Sequence[Table],
    default: str,
    size: int,
    indexed: Collection[str] = (),
    ties: str = "pk",
) -> Page[Any]:
    """As `page_of`, for one list of the rows of several tables. The largest comes last. Equal rows go by their keys."""
    sort = request.GET.get("sort", "")
    if sort.removeprefix("-") not in tables[-1].columns:
        sort = default
    name, number = sort.removeprefix("-"), whole_number(request.GET.get("page", "")) or 1
    orders, total = [], 0
    for table in tables:
        keys = list(table.rows.values_list(table.key, flat=True)[: COUNT_LIMIT + 1])  # in the order that it came with
        few, total = len(keys) <= COUNT_LIMIT, total + len(keys)
        orders += [_Order(table.among(keys) if few else table, name, sort != name, ties, few)] if keys else []
    if total <= COUNT_LIMIT:
        number = min(number, _last_page(total, size))  # a live list can shrink under its reader
        chosen = _take_keys(_merged([order.sorted()] for order in orders), (number - 1) * size, size)
        rows = _load(orders, chosen)
        return Page(list(rows.values()), number, size, total, False, sort, list(rows))
    segments = _merged(order.along_index() if name in indexed else [order.sorted()] for order in orders)
    chosen = _keyset_page(request, orders, size) if name in indexed else []
    if not (chosen := chosen or _take_keys(segments, (number - 1) * size, size + 1)):
        number = _last_page(sum(order.table.rows.count() for order in orders), size)
        chosen = _take_keys(segments, (number - 1) * size, size + 1)
    last, more = (number - 1) * size + len(chosen[:size]), len(chosen) > size
    rows = _load(orders, chosen[:size])
    return Page(list(rows.values()), number, size, max(last, COUNT_LIMIT) if more else last, more, sort, list(rows))


@dataclass(frozen=True)
class _Segment:
    """A stretch of a list: one query, or several in the same order whose rows are merged, the largest last."""

    parts: list[QuerySet[Any]]
    descending: bool
    valued: bool  # its rows have a `sort_value`, besides their `row_key`

    def where(self, **conditions: Any) -> "_Segment":
        return replace(self, parts=[part.filter(**conditions) for part in self.parts])

    def reversed(self) -> "_Segment":
        return replace(self, parts=[part.reverse() for part in self.parts], descending=not self.descending)

    def count(self, most: int) -> int:
        return sum(part.order_by().values("pk")[:most].count() for part in self.parts)

    def keys(self, skipped: int, count: int) -> list[int]:
        """The database merges the parts, since only it knows its order of texts."""
        end = skipped + count
        if len(self.parts) <= 1:
            return [key for part in self.parts for key in part.values_list("row_key", flat=True)[skipped:end]]
        *small, largest = self.parts
        # So many of the largest part's rows are skipped, wherever the others belong.
        start = max(0, skipped - replace(self, parts=small).count(end)) if skipped > COUNT_LIMIT else 0
        columns = ("sort_value", "row_key") if self.valued else ("row_key",)
        sliced = [*(part.values(*columns)[:end] for part in small), largest.values(*columns)[start:end]]
        queries, values = zip(*(part.query.sql_with_params() for part in sliced), strict=True)
        union = " UNION ALL ".join(f"SELECT * FROM ({query}) AS part" for query in queries)
        order = ", ".join(f"{column} {'DESC' if self.descending else 'ASC'} NULLS LAST" for column in columns)
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT row_key FROM ({union}) AS parts ORDER BY {order} LIMIT {count:d} OFFSET {skipped - start:d}",
                list(chain.from_iterable(values)),
            )
            return [key for (key,) in cursor.fetchall()]


def _merged(of_tables: Iterable[list[_Segment]]) -> list[_Segment]:
    stretches = zip(*of_tables, strict=True)
    return [replace(same[0], parts=[part for segment in same for part in segment.parts]) for same in stretches]


@dataclass(frozen=True)
class _Order:
    table: Table
    column: str
    descending: bool
    ties: str
    is_short: bool  # its rows are named by their keys

    @property
    def _sort(self) -> Sort:
        column = self.table.columns[self.column]
        return Sort(F(column)) if isinstance(column, str) else column

    @property
    def _rows(self) -> QuerySet[Any]:
        rows: QuerySet[Any] = self.table.rows.annotate(row_key=F(self.table.key))
        return rows

    def _by(self, rows: QuerySet[Any], *names: str) -> QuerySet[Any]:
        return rows.order_by(*(f"-{name}" if self.descending else name for name in names))

    def values_at(self, key: int) -> list[Any]:
        return list(self._rows.filter(row_key=key).values_list(self._sort.of_any_row, flat=True))

    def _unindexed(self) -> Case:
        """A value that no index gives, so that the database finds the rows first, and then sorts them."""
        return Case(When(Q(pk__isnull=False), then=self._sort.of_any_row))

    def sorted(self) -> _Segment:
        ties = (OrderBy(F(name), self.descending) for name in (self.ties, "row_key") if name != "pk")
        rows = self._rows.annotate(sort_value=self._unindexed())
        order = OrderBy(F("sort_value"), self.descending, nulls_last=True)
        return _Segment([rows.order_by(order, *ties)], self.descending, True)

    def along_index(self) -> list[_Segment]:
        """Known values, then unknown ones: databases differ on where an index has those."""
        sort, rows, known, unknown = self._sort, self._rows, [], []
        if self.is_short or sort.few is not None:
            few = rows if self.is_short else rows.filter(sort.few)
            valued = few.annotate(sort_value=self._unindexed() if self.is_short else sort.value_of_few)
            known.append(self._by(valued.filter(sort_value__isnull=False), "sort_value", "row_key"))
            # Not by the bare key, along which the database would search all the others for these few.
            unknown.append(self._by(valued.filter(sort_value__isnull=True).alias(number=F("row_key") + 0), "number"))
        if not self.is_short:
            rows = rows if sort.few is None else rows.exclude(sort.few)
            if sort.value is None:
                unknown.append(self._by(rows, "row_key"))
            else:
                ordered = self._by(rows.annotate(sort_value=sort.value), "sort_value", "row_key")
                known.append(ordered.filter(sort_value__isnull=False))
                unknown.append(ordered.filter(sort_value__isnull=True))
        return [_Segment(known, self.descending, True), _Segment(unknown, self.descending, False)]

    def neighbours(self, key: int, value: Any, *, forward: bool) -> list[_Segment]:
        """The rows before or after the given one, nearest first."""
        known, unknown = (part if forward else part.reversed() for part in self.along_index())
        beyond = "lt" if forward == self.descending else "gt"
        if value is None:
            return [unknown.where(**{f"row_key__{beyond}": key}), *([] if forward else [known])]
        ties = known.where(sort_value=value, **{f"row_key__{beyond}": key})
        return [ties, known.where(**{f"sort_value__{beyond}": value}), *([unknown] if forward else [])]


def _keyset_page(request: HttpRequest, orders: Sequence[_Order], size: int) -> list[int]:
    """The page that `after` or `before` names, and the row that follows it. Empty if it is no longer there."""
    after, before = (whole_number(request.GET.get(name, "")) for name in ("after", "before"))
    if not (key := after or before):
        return []
    for value in (value for order in orders for value in order.values_at(key)):
        segments = _merged(order.neighbours(key, value, forward=bool(after)) for order in orders)
        if after:
            return _take_keys(segments, 0, size + 1)
        earlier = _take_keys(segments, 0, size)
        return [*reversed(earlier), key] if len(earlier) == size else []
    return []


def _take_keys(segments: list[_Segment], skipped: int, count: int) -> list[int]:
    keys: list[int] = []
    for segment in segments:
        found = segment.keys(skipped, count - len(keys))
        keys += found
        if len(keys) == count or segment is segments[-1]:
            break
        skipped = skipped - segment.count(skipped) if skipped and not found else 0
    return keys


def _load(orders: Sequence[_Order], keys: list[int]) -> dict[int, Any]:
    """Only the rows in view are read whole."""
    found: dict[int, Any] = {}
    for table in (order.table for order in orders):
        rows = table.among([key for key in keys if key not in found]).rows.order_by()
        found |= {getattr(row, table.key): row for row in rows}
    return {key: found[key] for key in keys if key in found}


def _last_page(total: int, size: int) -> int:
    return max(1, -(-total // size))
