"""The ledger's sums, by day and by month, and in several cuts, so that a report reads few rows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from django.core.exceptions import EmptyResultSet
from django.db import connection
from django.db.models import QuerySet

from fleet.rows import chunks, fingerprint, save_all
from jobs.usage.days import month_of
from jobs.usage.figures import Figures, decode_figures, negated, summed
from jobs.usage.models import Total
from jobs.usage.runs import Run
from jobs.usage.split import Part
from jobs.usage.waits import repack

Key = tuple[str, int, int, int, str, str, str]
_KEY = ("cut", "monthly", "start", "provider_id", "owner", "project", "model")
_NOTHING = Figures()
CUTS: dict[str, tuple[str, ...]] = {  # with the names that each tells apart
    "provider": (),
    "owner": ("owner",),
    "project": ("project",),
    "model": ("model",),
    "all": ("owner", "project", "model"),
}


def cut_for(names: Collection[str]) -> str:
    """The cut with the fewest rows that tells these apart. Each tells providers and days apart."""
    needed = {"owner", "project", "model"}.intersection(names)
    return "all" if len(needed) > 1 else needed.pop() if needed else "provider"


def grouped(totals: QuerySet[Total], names: Sequence[str]) -> Iterator[tuple[Any, Sequence[bytes], Sequence[bytes]]]:
    """The values of these columns, with the figures and the waits of the totals that have them."""
    alike = defaultdict(list)
    for row in _fetch(totals.values_list("figures", "waits", *names)):
        alike[row[2:]].append(row)
    for values, rows in alike.items():
        figures, waits, *_ = zip(*rows, strict=True)
        yield values, figures, waits


def _fetch(rows: QuerySet[Total, Any]) -> list[Any]:
    """Django has PostgreSQL send bytes as hexadecimal text, which for a year's waits takes longer than the rest."""
    if connection.vendor == "sqlite":
        return list(rows)
    try:
        sql, values = rows.query.sql_with_params()
    except EmptyResultSet:
        return []
    connection.ensure_connection()
    import psycopg  # slow to import, and embedded mode has no use for it

    binary: Any = psycopg.Cursor(connection.connection)
    binary.format = psycopg.pq.Format.BINARY
    # Wrapped as Django's own cursors are, for its errors and its count of queries.
    with (connection.make_debug_cursor if connection.queries_logged else connection.make_cursor)(binary) as cursor:
        cursor.execute(sql, values)
        return list(cursor.fetchall())


class Changes:
    """Collects parts to add and to take back. The caller holds the lock of their providers' sites."""

    def __init__(self) -> None:
        self._parts: dict[Key, tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))

    def add(self, run: Run, parts: Iterable[Part], *, take_back: bool = False) -> None:
        for part in parts:
            for when in ((0, part.day, run.provider), (1, month_of(part.day), run.provider)):
                for key in (
                    ("provider", *when, "", "", ""),
                    ("owner", *when, run.owner, "", ""),
                    ("project", *when, "", run.project, ""),
                    ("model", *when, "", "", part.model),
                    ("all", *when, run.owner, run.project, part.model),
                ):
                    self._parts[key][take_back].append(part)

    def save(self) -> None:
        for keys in chunks(sorted(self._parts)):
            hashed = {fingerprint(key): key for key in keys}
            stored = {total.key: total for total in Total.objects.filter(key__in=list(hashed))}
            kept, emptied = [], []
            for digest, key in hashed.items():
                total = stored.get(digest) or Total(key=digest, **dict(zip(_KEY, key, strict=True)))
                added, removed = self._parts[key]
                items = [part.figures for part in added] + [negated(part.figures) for part in removed]
                figures = summed([decode_figures(total.figures), *items] if total.pk else items)
                total.figures = msgspec.json.encode(figures)
                total.waits = repack(bytes(total.waits), _waits(added), _waits(removed))
                if total.waits or figures != _NOTHING:
                    kept.append(total)
                elif total.pk:
                    emptied.append(total.pk)
            save_all(Total, kept)
            Total.objects.filter(pk__in=emptied).delete()


def _waits(parts: list[Part]) -> list[int]:
    return [part.wait for part in parts if part.wait is not None]
