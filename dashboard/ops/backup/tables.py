"""Rows in and out of either database, without models.

A backup holds each value as Django stores it in SQLite: JSON, times in UTC and UUIDs as text. PostgreSQL reads those
same forms, so only its own output needs converting.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

from django.apps import apps
from django.db import OperationalError, connection, models, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.state import ProjectState

from dashboard.ops.files import OpsError
from dashboard.ops.upgrades import MigrationName
from fleet.db import dialect

BATCH = 500
LOCK_TRIES = 5
MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class Table:
    label: str
    name: str
    types: dict[str, str]  # by column
    serial: str | None  # the column whose values the database gives out

    def read(self) -> Iterator[list[Any]]:
        """The rows, in batches."""
        as_text, converters = database().read_as_text, database().converters
        columns = (f"CAST({quote(c)} AS TEXT)" if kind in as_text else quote(c) for c, kind in self.types.items())
        order = f" ORDER BY {quote(self.serial)}" if self.serial else ""
        with connection.chunked_cursor() as cursor:
            cursor.execute(f"SELECT {', '.join(columns)} FROM {quote(self.name)}{order}")
            while rows := cursor.fetchmany(BATCH):
                yield _converted(rows, [converters.get(kind) for kind in self.types.values()])

    def continue_after(self, last_id: int) -> None:
        """Gives out only higher ids from now on. That skips those of deleted rows, which actions still name."""
        highest = _execute(f"SELECT max({quote(str(self.serial))}) FROM {quote(self.name)}").fetchone()[0]
        if last_id := max(last_id, highest or 0):
            database().set_last_id(self, last_id)


class Database(ABC):
    """The steps of a backup or a restore that SQLite and PostgreSQL do differently. Ask `database()` for one."""

    read_as_text: ClassVar[set[str]]  # types of field that the driver would otherwise parse
    converters: ClassVar[dict[str, Callable[[Any], Any]]]  # to a backup's form, by type of field

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """All reads inside see one moment, and hold up no writer."""

    @abstractmethod
    def lock(self, names: Collection[str]) -> None:
        """Keeps other connections from writing to these tables until the transaction ends."""

    @abstractmethod
    def drop(self, names: Collection[str]) -> None: ...

    @abstractmethod
    def filling(self, names: Collection[str]) -> AbstractContextManager[None]:
        """Inside, these tables can be emptied and filled in any order."""

    @abstractmethod
    def insert(self, table: Table, columns: list[str], rows: list[Any]) -> None: ...

    @abstractmethod
    def last_id(self, table: Table) -> int:
        """The highest that was ever given out."""

    @abstractmethod
    def set_last_id(self, table: Table, last_id: int) -> None: ...


class SQLite(Database):
    read_as_text = {"DateTimeField", "DateField", "TimeField"}
    converters = {}

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        _execute("BEGIN DEFERRED")  # Django's own would take the write lock
        try:
            yield
        finally:
            connection.connection.rollback()

    def lock(self, names: Collection[str]) -> None:
        """The transaction has the write lock already."""

    def drop(self, names: Collection[str]) -> None:
        for name in names:
            _execute(f"DROP TABLE {quote(name)}")

    def filling(self, names: Collection[str]) -> AbstractContextManager[None]:
        return contextlib.nullcontext()  # its checks can only be turned off before the transaction, and they were

    def insert(self, table: Table, columns: list[str], rows: list[Any]) -> None:
        places = ", ".join(["%s"] * len(columns))
        with connection.cursor() as cursor:
            cursor.executemany(f"INSERT INTO {quote(table.name)} ({_listed(columns)}) VALUES ({places})", rows)

    def last_id(self, table: Table) -> int:
        return int(_execute("SELECT max(seq) FROM sqlite_sequence WHERE name = %s", table.name).fetchone()[0] or 0)

    def set_last_id(self, table: Table, last_id: int) -> None:
        _execute("DELETE FROM sqlite_sequence WHERE name = %s", table.name)
        _execute("INSERT INTO sqlite_sequence (name, seq) VALUES (%s, %s)", table.name, last_id)


class PostgreSQL(Database):
    read_as_text = {"JSONField"}
    converters = {
        "DateTimeField": lambda value: str(value.replace(tzinfo=None)),
        "DateField": str,
        "TimeField": str,
        "DecimalField": str,
        "GenericIPAddressField": str,
        "UUIDField": lambda value: value.hex,
        "DurationField": lambda value: value // MICROSECOND,
    }

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        with transaction.atomic():
            _execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield

    def lock(self, names: Collection[str]) -> None:
        """A running worker can deadlock with this, so it tries several times."""
        if not names:
            return
        _execute("SET LOCAL lock_timeout = '10s'")
        for _ in range(LOCK_TRIES):
            with contextlib.suppress(OperationalError), transaction.atomic():
                _execute(f"LOCK TABLE {_listed(names)}")
                return
        raise OpsError("other connections keep the database busy. Stop gpudeck, and any backup that is under way.")

    def drop(self, names: Collection[str]) -> None:
        """Tables that refer to each other go together. CASCADE would also drop other people's views of them."""
        if names:
            _execute(f"DROP TABLE {_listed(names)}")

    @contextlib.contextmanager
    def filling(self, names: Collection[str]) -> Iterator[None]:
        _execute("SET CONSTRAINTS ALL DEFERRED")  # a migration that adds a foreign key leaves its check immediate
        yield
        _execute("SET CONSTRAINTS ALL IMMEDIATE")  # migrations follow, and cannot alter a table with checks waiting
        for name in names:
            _execute(f"ANALYZE {quote(name)}")

    def insert(self, table: Table, columns: list[str], rows: list[Any]) -> None:
        durations = [MICROSECOND.__mul__ if table.types[name] == "DurationField" else None for name in columns]
        statement = f"COPY {quote(table.name)} ({_listed(columns)}) FROM STDIN"
        with connection.cursor() as cursor, connection.wrap_database_errors, cursor.copy(statement) as copy:
            for row in _converted(rows, durations):
                copy.write_row(row)

    def last_id(self, table: Table) -> int:
        query = "SELECT pg_sequence_last_value(pg_get_serial_sequence(%s, %s))"
        return int(_execute(query, quote(table.name), table.serial).fetchone()[0] or 0)

    def set_last_id(self, table: Table, last_id: int) -> None:
        _execute("SELECT setval(pg_get_serial_sequence(%s, %s), %s)", quote(table.name), table.serial, last_id)


def database() -> Database:
    return PostgreSQL() if dialect().is_server else SQLite()


def tables_after(migrations: Collection[MigrationName]) -> dict[str, Table]:
    """The tables of every app as these migrations leave them, which is not always as today's models are."""
    state: ProjectState = MigrationLoader(None, replace_migrations=False).project_state(list(migrations))
    found = {}
    for model in state.apps.get_models(include_auto_created=True):
        meta = model._meta
        if meta.managed and not meta.proxy:
            types = {str(field.column): _type_of(field) for field in meta.local_concrete_fields if not field.generated}
            serial = meta.pk.column if isinstance(meta.pk, models.AutoField) else None
            found[meta.db_table] = Table(meta.label, meta.db_table, types, serial)
    return dict(sorted(found.items()))


def tables_as_found(names: Iterable[str]) -> dict[str, Table]:
    """As the database describes them, for one that a later release has migrated."""
    labels = {model._meta.db_table: model._meta.label for model in apps.get_models()}
    found = {}
    with connection.cursor() as cursor:
        for name in sorted(set(names) - {"django_migrations"}):
            columns = connection.introspection.get_table_description(cursor, name)
            types = {
                column.name: connection.introspection.get_field_type(column.type_code, column) for column in columns
            }
            serial = next((column for column, kind in types.items() if kind.endswith("AutoField")), None)
            found[name] = Table(labels.get(name, ""), name, types, serial)
    return found


def quote(name: str) -> str:
    return connection.ops.quote_name(name)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def _execute(statement: str, *values: Any) -> Any:
    cursor = connection.cursor()
    cursor.execute(statement, values or None)
    return cursor


def _converted(rows: list[Any], converters: list[Callable[[Any], Any] | None]) -> list[Any]:
    if not (needed := [(at, convert) for at, convert in enumerate(converters) if convert]):
        return rows
    rows = [list(row) for row in rows]
    for row in rows:
        for at, convert in needed:
            if row[at] is not None:
                row[at] = convert(row[at])
    return rows


def _type_of(field: Any) -> str:
    return _type_of(field.target_field) if field.is_relation else str(field.get_internal_type())
