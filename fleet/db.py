"""Reading and writing many rows, and all that differs between SQLite and PostgreSQL."""

import hashlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from django.db import InterfaceError, OperationalError, connection, models, transaction
from django.utils import timezone

T = TypeVar("T")
M = TypeVar("M", bound=models.Model)
Fields = Sequence["models.Field[Any, Any]"]
Rows = Sequence[tuple[Any, ...]]
Query = tuple[str, Sequence[Any]]  # SQL and its values

CHUNK = 500
MIGRATION_LOCK = 0x67707564  # any number, as long as every gpudeck process uses the same
OUTAGE_RETRY_SECONDS = 30
FEW_PAGES = 20  # a table may grow by so many disk pages before its statistics count as out of date


class Dialect(ABC):
    """What SQLite and PostgreSQL do differently. Ask `dialect()` for the one in use."""

    is_server: ClassVar[bool]  # False for a database that is a file on this host
    has_trigram_indexes: ClassVar[bool]
    begin_snapshot: ClassVar[str]
    greatest: ClassVar[str]  # the names of two SQL functions
    json_list: ClassVar[str]

    @abstractmethod
    def insert_rows(self, statement: str, fields: Fields, rows: Rows) -> list[int]:
        """`statement` has `{}` in place of the rows. Returns their keys, if the database gave those out."""

    @abstractmethod
    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
        """Each row is a primary key and then the values of the fields."""

    @abstractmethod
    def fetch_each(self, queries: Sequence[Query]) -> Generator[Rows, None, None]:
        """The rows of each of some large queries. Close it before the transaction ends."""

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
    greatest, json_list = "max", "json_group_array"

    def insert_rows(self, statement: str, fields: Fields, rows: Rows) -> list[int]:
        """With one writer at a time, the new keys follow each other."""
        values = list(zip(*self._adapted(fields, list(zip(*rows, strict=True))), strict=True))
        with transaction.atomic(savepoint=False), connection.cursor() as cursor:
            cursor.executemany(statement.format(f"VALUES ({', '.join(['%s'] * len(fields))})"), values)
            last = _fetch_value("SELECT last_insert_rowid()")
        return list(range(last - len(rows) + 1, last + 1))

    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
        keys, *columns = zip(*rows, strict=True)
        changes = ", ".join(f'"{field.column}" = %s' for field in fields)
        values = list(zip(*self._adapted(fields, columns), keys, strict=True))
        with connection.cursor() as cursor:
            cursor.executemany(f"UPDATE {table} SET {changes} WHERE id = %s", values)

    def _adapted(self, fields: Fields, columns: Sequence[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        for field, column in zip(fields, columns, strict=True):
            if isinstance(field, models.JSONField):
                yield tuple(map(_json_text, column))
            elif isinstance(field, models.DateTimeField):
                yield tuple(map(connection.ops.adapt_datetimefield_value, column))
            else:
                yield column

    def fetch_each(self, queries: Sequence[Query]) -> Generator[Rows, None, None]:
        with connection.cursor() as cursor:
            yield from (cursor.execute(*query).fetchall() for query in queries)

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
    begin_snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL work_mem = '32MB'"  # to group without sorting
    greatest, json_list = "greatest", "json_agg"

    def insert_rows(self, statement: str, fields: Fields, rows: Rows) -> list[int]:
        values = ", ".join(self._value(field, position) for position, field in enumerate(fields))
        with connection.cursor() as cursor:
            select = f"SELECT {values} FROM jsonb_array_elements(%s::jsonb) AS item"
            cursor.execute(f"{statement.format(select)} RETURNING id", [msgspec.json.encode(rows).decode()])
            return [key for (key,) in cursor.fetchall()]

    def _value(self, field: "models.Field[Any, Any]", position: int) -> str:
        """Rows travel as one JSON array."""
        if isinstance(field, models.JSONField):
            return f"NULLIF(item -> {position}, 'null')"
        if isinstance(field, models.BinaryField):
            return f"decode(item ->> {position}, 'base64')"
        return f"(item ->> {position})::{field.db_type(connection)}"

    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
        changes = [f'"{field.column}" = {self._value(field, position)}' for position, field in enumerate(fields, 1)]
        with connection.cursor() as cursor:
            cursor.execute(
                f"UPDATE {table} SET {', '.join(changes)} FROM jsonb_array_elements(%s::jsonb) AS item "
                "WHERE id = (item ->> 0)::bigint AND id BETWEEN %s AND %s",
                [msgspec.json.encode(rows).decode(), min(row[0] for row in rows), max(row[0] for row in rows)],
            )

    def fetch_each(self, queries: Sequence[Query]) -> Generator[Rows, None, None]:
        """The server works on each query while the caller reads the last. Django would have bytes sent as text."""
        connection.ensure_connection()
        import psycopg  # slow to import, and embedded mode has no use for it

        binary: Any = psycopg.Cursor(connection.connection)
        binary.format = psycopg.pq.Format.BINARY
        # Wrapped as Django's own cursors are, for its errors and its count of queries.
        with (connection.make_debug_cursor if connection.queries_logged else connection.make_cursor)(binary) as cursor:
            earlier: list[Rows] = []
            for query in queries:
                with connection.wrap_database_errors, connection.connection.pipeline():
                    cursor.execute(*query)
                    yield from earlier
                earlier = [cursor.fetchall()]
            yield from earlier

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
    """Inserts the new rows and rewrites the others, in a fraction of the time that `bulk_create` takes."""
    key, *fields = model._meta.fields
    for field in fields:
        if isinstance(field, models.ForeignKey) and not field.null:  # its target may have been saved since
            for row in rows:
                if getattr(row, field.attname) is None:
                    setattr(row, field.name, getattr(row, field.name))
    names, values = [field.name for field in fields], attrgetter(*(field.attname for field in fields))
    write_rows(model, [key.name, *names], [(row.pk, *values(row)) for row in rows if row.pk is not None])
    new = [row for row in rows if row.pk is None]
    for row, pk in zip(new, write_rows(model, names, list(map(values, new))), strict=True):
        row.pk, row._state.adding, row._state.db = pk, False, connection.alias


def write_rows(model: type[models.Model], names: Sequence[str], rows: Rows) -> list[int]:
    """Inserts rows of these fields' values, and returns their new keys. Rows that have an `id` replace any stored."""
    by_name = {field.name: field for field in model._meta.fields}
    columns = [f'"{by_name[name].column}"' for name in names]
    statement = f"INSERT INTO {connection.ops.quote_name(model._meta.db_table)} ({', '.join(columns)}) {{}}"
    if "id" in names:
        changes = ", ".join(f"{column} = excluded.{column}" for column in columns if column != '"id"')
        statement += f" ON CONFLICT (id) DO UPDATE SET {changes}"
    fields = [by_name[name] for name in names]
    return [key for batch in chunks(rows) for key in dialect().insert_rows(statement, fields, batch)]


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


class SecondsBetween(models.Func):
    """From one time to another. An index holds it, so its name and place are fixed.

    On SQLite, Django would subtract with a Python function, without which no other program could check that index.
    """

    arity = 2
    output_field = models.FloatField()

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        days = "round((julianday(%(expressions)s)) * -86400, 3)"
        return self.as_sql(compiler, connection, template=days, arg_joiner=") - julianday(", **extra)

    def as_postgresql(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        seconds = "(-date_part('epoch', %(expressions)s))"
        return self.as_sql(compiler, connection, template=seconds, arg_joiner=" - ", **extra)


def turn_off_jit(connection: Any, **signal: Any) -> None:
    """PostgreSQL would spend half a second compiling a list's query that runs in a tenth of that."""
    if connection.vendor == "postgresql":
        connection.connection.execute("SET jit = off")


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
