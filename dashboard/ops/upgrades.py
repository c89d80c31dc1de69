"""Which release a database belongs to, and the copies of it that are made before an upgrade or a restore."""

import contextlib
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.db import connection
from django.db.migrations import Migration
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from dashboard.ops.files import OpsError, replacing
from fleet.db import dialect

COPIES_KEPT = 3  # for each occasion

MigrationName = tuple[str, str]


def release() -> str:
    try:
        return metadata.version("gpudeck")
    except metadata.PackageNotFoundError:  # a checkout that was never installed
        return "unknown"


def applied_migrations() -> list[MigrationName]:
    return sorted(MigrationRecorder(connection).applied_migrations())


def from_later_releases(migrations: Collection[MigrationName]) -> list[str]:
    known = MigrationLoader(None, replace_migrations=False).graph.nodes
    return [f"{app}.{name}" for app, name in migrations if (app, name) not in known]


def create_embedded_database(migrations: Iterable[Migration]) -> None:
    """Gives an empty file today's tables at once. SQLite would take seconds to remake them for each migration in turn.

    PostgreSQL is left to the migrations, some of which tune its tables.
    """
    if dialect().is_server or connection.introspection.table_names():
        return
    recorder = MigrationRecorder(connection)
    with connection.schema_editor() as editor:  # one transaction
        editor.create_model(recorder.migration_qs.model)
        for model in apps.get_models():
            if model._meta.can_migrate(connection):
                editor.create_model(model)
        for migration in migrations:
            recorder.migration_qs.create(app=migration.app_label, name=migration.name)


def copy_embedded_database(occasion: str) -> Path | None:
    """None on PostgreSQL, and for a database that has no tables yet."""
    if dialect().is_server or not applied_migrations():
        return None
    with new_copy(occasion, "sqlite3") as (path, draft), contextlib.closing(sqlite3.connect(draft)) as copy:
        connection.connection.backup(copy)
    return path


@contextlib.contextmanager
def new_copy(occasion: str, extension: str) -> Iterator[tuple[Path, Path]]:
    """Where it will be, and the draft to write it to."""
    folder: Path = settings.HOME / "copies"
    path = folder / f"before-{occasion}-{timezone.now():%Y%m%dT%H%M%S.%f}Z.{extension}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        with replacing(path) as draft:
            yield path, draft
    except (OSError, sqlite3.Error) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise OpsError(f"cannot copy the database to {folder} before the {occasion}: {why}.") from None


def remove_old_copies(occasion: str) -> None:
    copies = settings.HOME.glob(f"copies/before-{occasion}-*")
    for old in sorted(path for path in copies if path.suffix in (".sqlite3", ".backup"))[:-COPIES_KEPT]:
        old.unlink()
