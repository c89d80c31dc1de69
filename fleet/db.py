"""Reading and writing many rows, and all that differs between SQLite and PostgreSQL."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from django.db import connection, models

# Helpers for writing many rows, and only those that changed.

T = TypeVar("T")
M = TypeVar("M", bound=models.Model)

CHUNK = 500


def fingerprint(report: Any) -> int:
    return int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(report), digest_size=8).digest(), signed=True)


def storable(value: Any) -> Any:
    """An adapter's own notes as a JSON column takes them: PostgreSQL has no NUL, NaN or infinity there."""
    if isinstance(value, str):
        return value.replace("\0", "")
    if isinstance(value, dict):
        return {storable(key): storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    return finite(value) if isinstance(value, float) else value


def as_json(value: Any) -> Any:
    """Equal to what a JSON column gives back, so that an unchanged value is seen to be so."""
    return msgspec.json.decode(msgspec.json.encode(value))


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))


def save_all(model: type[M], rows: Sequence[M]) -> None:
    """Inserts the new rows and rewrites the others. An upsert, because `bulk_update` is many times slower."""
    stored = [row for row in rows if row.pk is not None]
    fields = [field.name for field in model._meta.fields if not field.primary_key]
    model._default_manager.bulk_create([row for row in rows if row.pk is None], batch_size=CHUNK)
    model._default_manager.bulk_create(
        stored, batch_size=CHUNK, update_conflicts=True, update_fields=fields, unique_fields=["pk"]
    )


def delete_in_steps(rows: "models.QuerySet[M]") -> int:
    """In short transactions, so that pruning never holds up a poll."""
    total = 0
    while ids := list(rows.values_list("pk", flat=True)[:CHUNK]):
        rows.model._default_manager.filter(pk__in=ids).delete()
        total += len(ids)
    return total


# Rewriting thousands of rows at every poll, for a fraction of what the ORM spends on preparing each value.


def rewrite(model: type[models.Model], names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> None:
    """Each row is a primary key and then the values of the named fields. A JSON value may hold structs."""
    by_name = {field.name: field for field in model._meta.fields}
    table, fields = connection.ops.quote_name(model._meta.db_table), [by_name[name] for name in names]
    write = _on_postgresql if connection.vendor == "postgresql" else _on_sqlite
    for batch in chunks(rows):
        write(table, fields, batch)


def _on_postgresql(table: str, fields: "list[models.Field[Any, Any]]", rows: Sequence[tuple[Any, ...]]) -> None:
    """The rows travel as one JSON array."""
    changes = []
    for position, field in enumerate(fields, 1):
        value = f"(item ->> {position})::{field.db_type(connection)}"
        if isinstance(field, models.JSONField):
            value = f"NULLIF(item -> {position}, 'null')"
        elif isinstance(field, models.BinaryField):
            value = f"decode(item ->> {position}, 'base64')"
        changes.append(f'"{field.column}" = {value}')
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {table} SET {', '.join(changes)} FROM jsonb_array_elements(%s::jsonb) AS item "
            "WHERE id = (item ->> 0)::bigint AND id BETWEEN %s AND %s",
            [msgspec.json.encode(rows).decode(), min(row[0] for row in rows), max(row[0] for row in rows)],
        )


def _on_sqlite(table: str, fields: "list[models.Field[Any, Any]]", rows: Sequence[tuple[Any, ...]]) -> None:
    keys, *columns = zip(*rows, strict=True)
    for position, field in enumerate(fields):
        if isinstance(field, models.JSONField):
            columns[position] = tuple(map(_json, columns[position]))
        elif isinstance(field, models.DateTimeField):
            columns[position] = tuple(map(connection.ops.adapt_datetimefield_value, columns[position]))
    changes = ", ".join(f'"{field.column}" = %s' for field in fields)
    with connection.cursor() as cursor:
        cursor.executemany(f"UPDATE {table} SET {changes} WHERE id = %s", list(zip(*columns, keys, strict=True)))


def _json(value: Any) -> str | None:
    return None if value is None else msgspec.json.encode(value).decode()


@contextmanager
def snapshot() -> Iterator[None]:
    """Reads see one moment, or a job that ended between two of them would count twice or not at all.

    Not `atomic`, which on SQLite takes the write lock.
    """
    if connection.in_atomic_block:
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute("BEGIN" if connection.vendor == "sqlite" else "BEGIN ISOLATION LEVEL REPEATABLE READ")
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")
