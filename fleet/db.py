"""Reading and writing many rows, and all that differs between SQLite and PostgreSQL."""

import hashlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from django.core.exceptions import EmptyResultSet
from django.db import InterfaceError, OperationalError, connection, models
from django.utils import timezone

T = TypeVar("T")
M = TypeVar("M", bound=models.Model)
Fields = Sequence["models.Field[Any, Any]"]
Rows = Sequence[tuple[Any, ...]]

CHUNK = 500
MIGRATION_LOCK = 0x67707564  # any number, as long as every gpudeck process uses the same
OUTAGE_RETRY_SECONDS = 30
FEW_PAGES = 20  # a table may grow by so many disk pages before its statistics count as out of date


class Dialect(ABC):
    """What SQLite and PostgreSQL do differently. Ask `dialect()` for the one in use."""

    is_server: ClassVar[bool]  # False for a database that is a file on this host
    has_trigram_indexes: ClassVar[bool]
    begin_snapshot: ClassVar[str]

    @abstractmethod
    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
        """Each row is a primary key and then the values of the fields."""

    @abstractmethod
    def fetch_binary(self, rows: "models.QuerySet[Any, Any]") -> list[Any]:
        """As `list(rows)`, for a `values_list` with large binary columns."""

    @abstractmethod
    def refresh_statistics(self, tables: Sequence[str]) -> None:
        """Updates what the query planner knows of those tables that have far outgrown it."""

    @abstractmethod
    def prepare_to_migrate(self) -> None:
        """The caller has locked out this host's other processes, and closes the connection when it is done."""

    @abstractmethod
    def check_health(self) -> None:
        """Raises a database error that says why it cannot be used, if it cannot."""

    @abstractmethod
    def clock(self) -> datetime:
        """The time on the database's host."""


class SQLite(Dialect):
    is_server = False
    has_trigram_indexes = False
    begin_snapshot = "BEGIN"

    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
        keys, *columns = zip(*rows, strict=True)
        for position, field in enumerate(fields):
            if isinstance(field, models.JSONField):
                columns[position] = tuple(map(_json_text, columns[position]))
            elif isinstance(field, models.DateTimeField):
                columns[position] = tuple(map(connection.ops.adapt_datetimefield_value, columns[position]))
        changes = ", ".join(f'"{field.column}" = %s' for field in fields)
        with connection.cursor() as cursor:
            cursor.executemany(f"UPDATE {table} SET {changes} WHERE id = %s", list(zip(*columns, keys, strict=True)))

    def fetch_binary(self, rows: "models.QuerySet[Any, Any]") -> list[Any]:
        return list(rows)

    def refresh_statistics(self, tables: Sequence[str]) -> None:
        """Nothing gathers statistics behind a transaction's back here, so none can mislead it."""

    def prepare_to_migrate(self) -> None:
        """Creates the file, for its owner alone. It holds password hashes, and its folder may be open to others."""
        Path(connection.settings_dict["NAME"]).touch(mode=0o600)

    def check_health(self) -> None:
        if (answer := _fetch_value("PRAGMA quick_check(1)")) != "ok":
            raise OperationalError(answer)

    def clock(self) -> datetime:
        return timezone.now()


class PostgreSQL(Dialect):
    is_server = True
    has_trigram_indexes = True
    begin_snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ"

    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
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

    def fetch_binary(self, rows: "models.QuerySet[Any, Any]") -> list[Any]:
        """Django has bytes sent as hexadecimal text, which takes most of the time of a year's usage report."""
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

    def refresh_statistics(self, tables: Sequence[str]) -> None:
        """Autovacuum cannot see a transaction's rows until it commits, and may even record their tables as empty.

        A join that is planned meanwhile compares every pair of rows, which takes minutes.
        """
        pages = "pg_relation_size(oid) / current_setting('block_size')::int"
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT relname FROM pg_class WHERE oid = ANY(%s::regclass[]) "
                f"AND ((reltuples = 0 AND relpages > 0) OR {pages} > 2 * relpages + %s)",
                [list(tables), FEW_PAGES],
            )
            for (table,) in cursor.fetchall():
                cursor.execute(f"ANALYZE (SKIP_LOCKED) {connection.ops.quote_name(table)}")

    def prepare_to_migrate(self) -> None:
        """Locks out other hosts too."""
        _fetch_value(f"SELECT pg_advisory_lock({MIGRATION_LOCK})")

    def check_health(self) -> None:
        if _fetch_value("SHOW transaction_read_only") != "off":
            raise OperationalError("it is read-only")

    def clock(self) -> datetime:
        return cast(datetime, _fetch_value("SELECT clock_timestamp()"))


_DIALECTS: dict[str, Dialect] = {"sqlite": SQLite(), "postgresql": PostgreSQL()}


def dialect() -> Dialect:
    return _DIALECTS[connection.vendor]


def release_connection() -> None:
    """Call it before a slow request: many waiting threads must not use up the server's connections."""
    if dialect().is_server and not connection.in_atomic_block:
        connection.close()


def retry_during_outage(step: Callable[[], T]) -> T:
    """Repeats a step while the database is down, so that its restart costs neither a result nor a wait for a lease."""
    give_up_at = time.monotonic() + OUTAGE_RETRY_SECONDS
    while True:
        try:
            return step()
        except (OperationalError, InterfaceError):
            if connection.in_atomic_block or time.monotonic() > give_up_at:
                raise
        connection.close()
        time.sleep(1)


@contextmanager
def snapshot() -> Iterator[None]:
    """All reads inside see one moment. Otherwise a job that ended between two would count twice or not at all.

    It is not `atomic`, which on SQLite takes the write lock.
    """
    if connection.in_atomic_block:
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute(dialect().begin_snapshot)
        try:
            yield
        finally:
            cursor.execute("ROLLBACK")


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


def rewrite(model: type[models.Model], names: Sequence[str], rows: Rows) -> None:
    """Updates thousands of rows for a fraction of what the ORM spends on preparing each value.

    Each row is a primary key and then the values of the named fields. A JSON value may hold structs.
    """
    by_name = {field.name: field for field in model._meta.fields}
    table, fields = connection.ops.quote_name(model._meta.db_table), [by_name[name] for name in names]
    for batch in chunks(rows):
        dialect().update_rows(table, fields, batch)


def delete_in_steps(rows: "models.QuerySet[M]") -> int:
    """In short transactions, so that pruning never holds up a poll."""
    total = 0
    while ids := list(rows.values_list("pk", flat=True)[:CHUNK]):
        rows.model._default_manager.filter(pk__in=ids).delete()
        total += len(ids)
    return total


def fingerprint(report: Any) -> int:
    """A hash that fits a BigIntegerField. A row keeps that of its report, so that only changed rows are written."""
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


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def as_json(value: Any) -> Any:
    """The value as a JSON column gives it back, so that it compares equal to a stored one."""
    return msgspec.json.decode(msgspec.json.encode(value))


def _json_text(value: Any) -> str | None:
    return None if value is None else msgspec.json.encode(value).decode()


def _fetch_value(query: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]
