"""Reading and writing many rows, and all that differs between SQLite and PostgreSQL."""

import fcntl
import hashlib
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from django.core.exceptions import EmptyResultSet
from django.db import InterfaceError, OperationalError, connection, models, transaction
from django.db.models.base import ModelState
from django.db.models.functions import Cast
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
_OTHER_ESCAPE = re.compile(r'\\[^"\\]')
_in_snapshot = ContextVar("in_snapshot", default=False)


class JSONTextField(models.JSONField):
    """JSON that every poll rewrites whole. It is stored as text, since PostgreSQL is slow to convert `jsonb`."""

    def db_type(self, connection: Any) -> str:
        return "text"

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> str:
        return msgspec.json.encode(value).decode()

    def get_transform(self, name: str) -> Any:
        transform: Any = super().get_transform(name)
        return lambda text: transform(Cast(text, models.JSONField()))


class Dialect(ABC):
    """What SQLite and PostgreSQL do differently. Ask `dialect()` for the one in use."""

    is_server: ClassVar[bool]  # False for a database that is a file on this host
    has_trigram_indexes: ClassVar[bool]
    begin_snapshot: ClassVar[str]
    greatest: ClassVar[str]  # the names of three SQL functions
    least: ClassVar[str]
    json_list: ClassVar[str]
    joined_hex: ClassVar[str]  # an aggregate: the bytes of `{}` in all the rows, as hexadecimal text

    @abstractmethod
    def insert_rows(self, statement: str, fields: Fields, rows: Rows) -> list[int]:
        """`statement` has `{}` in place of the rows. Returns their keys, if the database gave those out."""

    @abstractmethod
    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
        """Each row is a primary key and then the values of the fields."""

    @abstractmethod
    def tune_for_rewrites(self, table: str, long_columns: Sequence[str], *, whole_table: bool) -> list[str]:
        """The SQL that makes it cheap to update these columns at every poll, in some rows or in the whole table."""

    @abstractmethod
    def leave_room(self, table: str, percent: int) -> list[str]:
        """The SQL that keeps so much of each page free for the next versions of its rows."""

    @abstractmethod
    def fetch_each(self, queries: Sequence[Query]) -> Generator[Rows, None, None]:
        """The rows of each of some large queries. Close it before the transaction ends."""

    @abstractmethod
    def refresh_statistics(self, tables: Sequence[str]) -> None:
        """Updates what the query planner knows of those tables that have far outgrown it."""

    @abstractmethod
    def writer_waits(self) -> bool:
        """Whether a writer is waiting that would lose its turn if this process began another transaction now."""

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
    greatest, least, json_list = "max", "min", "json_group_array"
    joined_hex = "group_concat(hex({}), '')"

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
                yield _json_texts(column)
            elif isinstance(field, models.DateTimeField):
                yield tuple(map(connection.ops.adapt_datetimefield_value, column))
            else:
                yield column

    def tune_for_rewrites(self, table: str, long_columns: Sequence[str], *, whole_table: bool) -> list[str]:
        return []

    def leave_room(self, table: str, percent: int) -> list[str]:
        return []

    def fetch_each(self, queries: Sequence[Query]) -> Generator[Rows, None, None]:
        with connection.cursor() as cursor:
            yield from (cursor.execute(*query).fetchall() for query in queries)

    def refresh_statistics(self, tables: Sequence[str]) -> None:
        """Nothing gathers statistics behind a transaction's back here, so none can mislead it."""

    def writer_waits(self) -> bool:
        try:
            with _folder_lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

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
    greatest, least, json_list = "greatest", "least", "json_agg"
    joined_hex = "encode(string_agg({}, ''), 'hex')"

    def insert_rows(self, statement: str, fields: Fields, rows: Rows) -> list[int]:
        """Each column travels as one array."""
        sources, arrays = zip(*map(self._spread, fields, zip(*rows, strict=True)), strict=True)
        select = f"SELECT {', '.join(sources)}"
        with connection.cursor() as cursor:
            cursor.execute(f"{statement.format(select)} RETURNING id", arrays)
            return [key for (key,) in cursor.fetchall()]

    def _spread(self, field: "models.Field[Any, Any]", column: Sequence[Any]) -> tuple[str, str]:
        """The SQL that gives each row its value, and that SQL's one parameter."""
        if isinstance(field, JSONTextField):
            column = _json_texts(column)
        elif isinstance(field, models.JSONField):
            return "NULLIF(jsonb_array_elements(%s::jsonb), 'null')", msgspec.json.encode(column).decode()
        elif isinstance(field, models.BinaryField):
            column = [None if item is None else f"\\x{item.hex()}" for item in column]
        return f"unnest(%s::{field.db_type(connection)}[])", _array(column)

    def update_rows(self, table: str, fields: Fields, rows: Rows) -> None:
        """Each column travels as one array. Those of long values are of bytes, which the server need not parse."""
        keys, *columns = zip(*rows, strict=True)
        sources, changes = ["unnest(%s::bigint[]) AS id"], []
        arrays: list[Any] = [_array(keys)]
        for field, column in zip(fields, columns, strict=True):
            name = f'"{field.column}"'
            source, value = "unnest(%b::bytea[])", f"given.{name}"
            if isinstance(field, JSONTextField):
                value = f"convert_from({value}, 'UTF8')"
                arrays.append([None if item is None else msgspec.json.encode(item) for item in column])
            elif isinstance(field, models.BinaryField):
                arrays.append([None if item is None else bytes(item) for item in column])
            else:
                source, array = self._spread(field, column)
                arrays.append(array)
            sources.append(f"{source} AS {name}")
            changes.append(f"{name} = {value}")
        with self._binary_cursor() as cursor:
            cursor.execute(
                f"UPDATE {table} AS stored SET {', '.join(changes)} FROM (SELECT {', '.join(sources)}) AS given "
                "WHERE stored.id = given.id AND stored.id BETWEEN %s AND %s",
                [*arrays, min(keys), max(keys)],
            )

    def tune_for_rewrites(self, table: str, long_columns: Sequence[str], *, whole_table: bool) -> list[str]:
        has_lz4 = _fetch_value("SELECT 'lz4' = ANY(enumvals) FROM pg_settings WHERE name = 'default_toast_compression'")
        changes = [f'ALTER "{column}" SET COMPRESSION lz4' for column in long_columns if has_lz4]
        changes += [f'ALTER "{column}" SET STATISTICS 0' for column in long_columns]  # no query filters by them
        return [f"ALTER TABLE {table} {change}" for change in changes] + self.leave_room(table, 60) * whole_table

    def leave_room(self, table: str, percent: int) -> list[str]:
        """With room on its page for its next version, a row needs neither new index entries nor a vacuum."""
        return [f"ALTER TABLE {table} SET (fillfactor = {100 - percent})"]

    def _binary_cursor(self) -> Any:
        """Django's own would have bytes sent as text. It is wrapped as those are, for errors and counts of queries."""
        connection.ensure_connection()
        import psycopg  # slow to import, and embedded mode has no use for it

        binary: Any = psycopg.Cursor(connection.connection)
        binary.format = psycopg.pq.Format.BINARY
        return (connection.make_debug_cursor if connection.queries_logged else connection.make_cursor)(binary)

    def fetch_each(self, queries: Sequence[Query]) -> Generator[Rows, None, None]:
        """The server works on each query while the caller reads the last."""
        with self._binary_cursor() as cursor:
            earlier: list[Rows] = []
            for query in queries:
                with connection.wrap_database_errors, connection.connection.pipeline():
                    cursor.execute(*query)
                    yield from earlier
                earlier = [cursor.fetchall()]
            yield from earlier

    def refresh_statistics(self, tables: Sequence[str]) -> None:
        """Autovacuum cannot see a transaction's rows until it commits, and may even record their tables as empty.

        A join that is planned meanwhile compares every pair of rows, which takes minutes. A small sample prevents that.
        With the columns named, autovacuum still takes its full sample later.
        """
        pages = "pg_relation_size(oid) / current_setting('block_size')::int"
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT oid::regclass::text, (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute "
                "WHERE attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped) "
                "FROM pg_class WHERE oid = ANY(%s::regclass[]) "
                f"AND ((reltuples = 0 AND relpages > 0) OR {pages} > 2 * relpages + %s)",
                [list(tables), FEW_PAGES],
            )
            for table, columns in cursor.fetchall():
                cursor.execute(f"SET LOCAL default_statistics_target = 5; ANALYZE (SKIP_LOCKED) {table} ({columns})")

    def writer_waits(self) -> bool:
        """The server wakes a waiting writer as soon as the lock is free."""
        return False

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


@models.Field.register_lookup
class Among(models.Lookup):
    """As `in`, for a set of hundreds of plain numbers or texts, each of which Django would prepare by itself."""

    lookup_name, prepare_rhs = "among", False

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        if not self.rhs:
            raise EmptyResultSet
        column, values = self.process_lhs(compiler, connection)
        if connection.vendor == "postgresql":
            return f"{column} = ANY(%s)", [*values, _array(list(self.rhs))]
        return f"{column} IN ({', '.join(['%s'] * len(self.rhs))})", [*values, *self.rhs]


def announce_writes(connection: Any, **signal: Any) -> None:
    """SQLite has no queue: a waiting writer tries now and then, and would never hit the moment between two batches.

    So each holds a shared lock on the database's folder while it waits, which `writer_waits` looks for.
    """
    if connection.vendor == "sqlite" and _announced not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _announced)  # Django's own `execute_wrapper` pops the last


def _announced(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    if context["connection"].in_atomic_block or not sql.startswith(("BEGIN IMMEDIATE", "INSERT", "UPDATE", "DELETE")):
        return execute(sql, params, many, context)
    with _folder_lock(fcntl.LOCK_SH):
        return execute(sql, params, many, context)


@contextmanager
def _folder_lock(kind: int) -> Iterator[None]:
    """Not on the database itself: closing that would drop this process's own locks on it."""
    folder = os.open(Path(connection.settings_dict["NAME"]).parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, kind)
        yield
    finally:
        os.close(folder)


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

    It is not `atomic`, which on SQLite takes the write lock. One inside another is a part of it.
    """
    if connection.in_atomic_block or _in_snapshot.get():
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute(dialect().begin_snapshot)
        token = _in_snapshot.set(True)
        try:
            yield
        finally:
            _in_snapshot.reset(token)
            cursor.execute("ROLLBACK")


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))


def new_row(model: type[M], **values: Any) -> M:
    """As `model(**values)`, in a fifth of the time. It sends no signal."""
    fixed, made, keys = _defaults(model)
    row = model.__new__(model)
    row.__dict__ = own = fixed | values
    state = own["_state"] = ModelState()
    for name, column in keys:
        if name in own:
            target = own.pop(name)
            state.fields_cache[name], own[column] = target, target.id
    for name, make in made:
        if name not in values:
            own[name] = make()
    return row


@cache
def _defaults(model: type[models.Model]) -> tuple[dict[str, Any], list[tuple[str, Any]], list[tuple[str, str]]]:
    """The defaults that rows can share, the functions that make the others, and the columns of its foreign keys."""
    fields = model._meta.fields
    made = [(field.attname, field.default) for field in fields if field.has_default() and callable(field.default)]
    keys = [(field.name, field.attname) for field in fields if field.is_relation]
    return {field.attname: field.get_default() for field in fields}, made, keys


def save_all(model: type[M], rows: Sequence[M]) -> None:
    """Inserts the new rows and rewrites the others, in a fraction of the time that `bulk_create` takes.

    It reads their `vars`, which is several times quicker than their attributes, so no field may be deferred.
    """
    key, *fields = model._meta.fields
    for field in fields:
        if isinstance(field, models.ForeignKey) and not field.null:  # its target may have been saved since
            for row in rows:
                if (own := vars(row))[field.attname] is None:
                    own[field.attname] = row._state.fields_cache[field.name].id
    names, values = [field.name for field in fields], itemgetter(*(field.attname for field in fields))
    stored = [(own["id"], *values(own)) for own in map(vars, rows) if own["id"] is not None]
    write_rows(model, [key.name, *names], stored)
    new, alias = [own for own in map(vars, rows) if own["id"] is None], connection.alias
    for own, pk in zip(new, write_rows(model, names, list(map(values, new))), strict=True):
        own["id"], own["_state"].adding, own["_state"].db = pk, False, alias


def write_rows(model: type[models.Model], names: Sequence[str], rows: Rows, *, new: bool = False) -> list[int]:
    """Inserts rows of these fields' values, and returns their new keys. Rows that have an `id` replace any stored.

    `new` promises that none is, which is quicker.
    """
    if not rows:
        return []
    by_name = {field.name: field for field in model._meta.fields}
    columns = [f'"{by_name[name].column}"' for name in names]
    statement = f"INSERT INTO {connection.ops.quote_name(model._meta.db_table)} ({', '.join(columns)}) {{}}"
    if "id" in names and not new:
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
    if isinstance(value, (list, tuple)):
        return [storable(item) for item in value]
    return finite(value) if isinstance(value, float) else value


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def as_json(value: Any) -> Any:
    """The value as a JSON column gives it back, so that it compares equal to a stored one."""
    return msgspec.json.decode(msgspec.json.encode(value))


def _array(values: Sequence[Any]) -> str:
    """PostgreSQL's literal. It is a JSON list but for its brackets, unless that has to escape a control character."""
    items = msgspec.json.encode(values).decode()[1:-1]
    if _OTHER_ESCAPE.search(items):
        escaped = (item and item.replace("\\", "\\\\").replace('"', '\\"') for item in values)
        items = ",".join("null" if item is None else f'"{item}"' for item in escaped)
    return f"{{{items}}}"


def _json_texts(values: Sequence[Any]) -> list[str | None]:
    encode = msgspec.json.encode
    return [None if value is None else encode(value).decode() for value in values]


def _fetch_value(query: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]
