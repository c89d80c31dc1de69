"""Rewriting thousands of rows at every poll, for a fraction of what the ORM spends on preparing each value."""

from collections.abc import Sequence
from typing import Any

import msgspec
from django.db import connection, models

from fleet.rows import chunks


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
