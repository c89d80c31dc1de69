"""The backup file: in gzip, a line that names the format, then MessagePack frames, each after its length.

The frames are a `Header`, the `Rows` of each table in turn, and an `End`. Later releases must keep reading this.
"""

import gzip
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from django.apps import apps
from django.db import connection, models
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.state import ProjectState

from dashboard.ops.files import OpsError
from dashboard.ops.schema import MigrationName

NAME = b"gpudeck backup, format "
FORMAT = 1
MAX_FRAME = 2**30
DAMAGED = "it is damaged or cut short. Use another copy of it."


class Header(msgspec.Struct, tag="header"):
    release: str
    made_at: datetime
    migrations: list[tuple[str, str]]
    columns: dict[str, list[str]]  # by table
    last_ids: dict[str, int]  # by table: the highest that was ever given out
    encrypted: dict[str, str]  # by table: the column
    key_fingerprints: list[str]  # of the keys that open those
    keys: list[str]  # those of them that the backup holds
    demo: bool


class Rows(msgspec.Struct, tag="rows"):
    table: str
    rows: list[Any]


class End(msgspec.Struct, tag="end"):
    counts: dict[str, int]


_decode = msgspec.msgpack.Decoder(Header | Rows | End).decode


def write(file: BinaryIO, header: Header, batches: Iterable[Rows]) -> Counter[str]:
    counts: Counter[str] = Counter()
    with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as packed:

        def put(frame: Header | Rows | End) -> None:
            data = msgspec.msgpack.encode(frame)
            if len(data) > MAX_FRAME:
                raise OpsError("some rows are too large for a backup: over 1 GiB together.")
            packed.write(len(data).to_bytes(4) + data)

        packed.write(b"%s%d\n" % (NAME, FORMAT))
        put(header)
        for batch in batches:
            counts[batch.table] += len(batch.rows)
            put(batch)
        put(End(dict(counts)))
    return counts


def is_backup(path: Path) -> bool:
    try:
        with gzip.open(path) as packed:
            return packed.read(len(NAME)) == NAME
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False


def read(file: BinaryIO) -> tuple[Header, Iterator[Rows]]:
    """From the file's start. Only when the rows have run out is it known to be whole."""
    file.seek(0)
    frames = _frames(file)
    header = next(frames, None)
    if not isinstance(header, Header):
        raise OpsError(DAMAGED)
    return header, _checked(header, frames)


def _checked(header: Header, frames: Iterator[Header | Rows | End]) -> Iterator[Rows]:
    counts: Counter[str] = Counter()
    while isinstance(frame := next(frames, None), Rows):
        width = len(header.columns.get(frame.table, ()))
        if not width or any(type(row) is not list or len(row) != width for row in frame.rows):
            raise OpsError(DAMAGED)
        counts[frame.table] += len(frame.rows)
        yield frame
    # Reading past the end is what makes gzip compare its checksum.
    if frame != End(dict(counts)) or next(frames, None):
        raise OpsError(DAMAGED)


def _frames(file: BinaryIO) -> Iterator[Header | Rows | End]:
    start = file.read(16)
    file.seek(0)
    if start.startswith(b"SQLite format 3"):
        raise OpsError("it is a SQLite database. To use it, put it in a GPUDECK_HOME as gpudeck.sqlite3.")
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as packed:
            line = packed.readline(len(NAME) + 8) if start.startswith(b"\x1f\x8b") else b""
            if not line.startswith(NAME):
                raise OpsError("it is not a file that 'gpudeck backup' made.")
            if line != b"%s%d\n" % (NAME, FORMAT):
                raise OpsError("a newer release of gpudeck made it. Upgrade gpudeck first.")
            while length := packed.read(4):
                if int.from_bytes(length) > MAX_FRAME:
                    raise OpsError(DAMAGED)
                yield _decode(packed.read(int.from_bytes(length)))
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError, UnicodeDecodeError):
        raise OpsError(DAMAGED) from None


# Rows in and out of either database, without models.
#
# A backup holds each value as Django stores it in SQLite: JSON, times in UTC and UUIDs as text. PostgreSQL reads those
# same forms, so only its own output needs converting.

BATCH = 500
MICROSECOND = timedelta(microseconds=1)

_FROM_POSTGRESQL: dict[str, Callable[[Any], Any]] = {
    "DateTimeField": lambda value: str(value.replace(tzinfo=None)),
    "DateField": str,
    "TimeField": str,
    "DecimalField": str,
    "GenericIPAddressField": str,
    "UUIDField": lambda value: value.hex,
    "DurationField": lambda value: value // MICROSECOND,
}
# Cast, or the driver would parse them.
_AS_TEXT = {"sqlite": {"DateTimeField", "DateField", "TimeField"}, "postgresql": {"JSONField"}}


@dataclass(frozen=True)
class Table:
    label: str
    name: str
    types: dict[str, str]  # by column
    serial: str | None  # the column whose values the database gives out

    def read(self) -> Iterator[list[Any]]:
        quote, as_text = connection.ops.quote_name, _AS_TEXT[connection.vendor]
        columns = (f"CAST({quote(c)} AS TEXT)" if kind in as_text else quote(c) for c, kind in self.types.items())
        order = f" ORDER BY {quote(self.serial)}" if self.serial else ""
        converters = _FROM_POSTGRESQL if connection.vendor == "postgresql" else {}
        with connection.chunked_cursor() as cursor:
            cursor.execute(f"SELECT {', '.join(columns)} FROM {quote(self.name)}{order}")
            while rows := cursor.fetchmany(BATCH):
                yield _converted(rows, [converters.get(kind) for kind in self.types.values()])

    def insert(self, columns: list[str], rows: list[Any]) -> None:
        quote = connection.ops.quote_name
        target = f"{quote(self.name)} ({', '.join(map(quote, columns))})"
        with connection.cursor() as cursor, connection.wrap_database_errors:
            if connection.vendor == "sqlite":
                cursor.executemany(f"INSERT INTO {target} VALUES ({', '.join(['%s'] * len(columns))})", rows)
                return
            durations = [MICROSECOND.__mul__ if self.types[name] == "DurationField" else None for name in columns]
            with cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in _converted(rows, durations):
                    copy.write_row(row)

    def last_id(self) -> int:
        with connection.cursor() as cursor:
            if connection.vendor == "sqlite":
                cursor.execute("SELECT max(seq) FROM sqlite_sequence WHERE name = %s", [self.name])
            else:
                cursor.execute("SELECT pg_sequence_last_value(pg_get_serial_sequence(%s, %s))", self._sequence)
            return int(cursor.fetchone()[0] or 0)

    def continue_after(self, last_id: int) -> None:
        """Past deleted rows too, since actions still name those by id."""
        quote = connection.ops.quote_name
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT max({quote(str(self.serial))}) FROM {quote(self.name)}")
            if not (last_id := max(last_id, cursor.fetchone()[0] or 0)):
                return
            if connection.vendor == "sqlite":
                cursor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [self.name])
                cursor.execute("INSERT INTO sqlite_sequence (name, seq) VALUES (%s, %s)", [self.name, last_id])
            else:
                cursor.execute("SELECT setval(pg_get_serial_sequence(%s, %s), %s)", [*self._sequence, last_id])

    @property
    def _sequence(self) -> list[str]:
        return [connection.ops.quote_name(self.name), str(self.serial)]


def _converted(rows: list[Any], converters: list[Callable[[Any], Any] | None]) -> list[Any]:
    if not (needed := [(at, convert) for at, convert in enumerate(converters) if convert]):
        return rows
    rows = [list(row) for row in rows]
    for row in rows:
        for at, convert in needed:
            if row[at] is not None:
                row[at] = convert(row[at])
    return rows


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


def _type_of(field: Any) -> str:
    return _type_of(field.target_field) if field.is_relation else str(field.get_internal_type())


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
