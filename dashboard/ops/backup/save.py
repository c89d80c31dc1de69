"""Making a backup, while everything else goes on writing."""

import contextlib
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from django.conf import settings
from django.db import connection
from django.utils import timezone

from dashboard.ops import upgrades
from dashboard.ops.backup import archive
from dashboard.ops.backup.tables import Table, database, quote, tables_after
from dashboard.ops.files import OpsError, replacing
from dashboard.ops.keys import ENCRYPTED_FIELDS, fingerprint
from fleet import encryption

SIGNS_OF_USE = ("accounts_user", "fleet_provider")
SESSIONS = "django_session"  # never written: each row's key is the cookie of someone who is signed in


@dataclass(frozen=True)
class Saved:
    header: archive.Header
    counts: Counter[str]
    unreadable: int  # credentials that no key here opens


def save(path: Path, *, with_key: bool = False) -> Saved:
    path = path.resolve()
    if path.exists() and not (path.is_file() and (not path.stat().st_size or archive.is_backup(path))):
        raise OpsError("it exists, and is not a gpudeck backup. Give another file name.")
    with replacing(path) as draft, draft.open("wb") as file, database().snapshot():
        migrations = upgrades.applied_migrations()
        if later := upgrades.from_later_releases(migrations):
            raise OpsError(f"a newer release of gpudeck has migrated the database ({later[0]}). Use that release.")
        tables = tables_after(migrations).values()
        if path.exists() and path.stat().st_size and _is_unused(tables) and _holds_data(path):
            raise OpsError(
                "the database here has no person and no provider, and that earlier backup has. "
                "Check GPUDECK_HOME and DATABASE_URL, or give another file name."
            )
        return write(file, tables, with_key=with_key)


def write(file: BinaryIO, tables: Collection[Table], *, with_key: bool = False) -> Saved:
    """The caller keeps the tables from changing meanwhile."""
    encrypted = {t.name: field for t in tables if (field := ENCRYPTED_FIELDS.get(t.label, "")) in t.types}
    keys_used = [encryption.key_of(value, encryption.keys()) for value in _values(encrypted)]
    needed = sorted({key for key in keys_used if key})
    header = archive.Header(
        release=upgrades.release(),
        made_at=timezone.now(),
        migrations=upgrades.applied_migrations(),
        columns={table.name: list(table.types) for table in tables},
        last_ids={table.name: database().last_id(table) for table in tables if table.serial},
        encrypted=encrypted,
        key_fingerprints=[fingerprint(key) for key in needed],
        keys=needed if with_key else [],
        demo=settings.DEMO,
    )
    with contextlib.closing(_batches([table for table in tables if table.name != SESSIONS])) as batches:
        return Saved(header, archive.write(file, header, batches), keys_used.count(None))


def _is_unused(tables: Iterable[Table]) -> bool:
    return not any(list(table.read()) for table in tables if table.name in SIGNS_OF_USE)


def _holds_data(backup: Path) -> bool:
    with backup.open("rb") as file:
        try:
            return any(batch.table in SIGNS_OF_USE for batch in archive.read(file)[1])
        except OpsError:  # a newer release's, for all we know
            return True


def _batches(tables: list[Table]) -> Generator[archive.Rows, None, None]:
    for table in tables:
        for rows in table.read():
            yield archive.Rows(table.name, rows)


def _values(columns: dict[str, str]) -> Iterator[str]:
    for table, column in columns.items():
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT {quote(column)} FROM {quote(table)}")
            yield from [value for (value,) in cursor.fetchall() if value]
