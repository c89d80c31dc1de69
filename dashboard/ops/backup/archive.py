"""The backup file: in gzip, a line that names the format, then MessagePack frames, each after its length.

The frames are a `Header`, the `Rows` of each table in turn, and an `End`. Later releases must keep reading this.
"""

import gzip
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from dashboard.ops.files import OpsError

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
