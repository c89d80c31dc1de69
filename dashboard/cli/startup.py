"""What commands do first: load the settings, set up Django and migrate. Also how they end with an error."""

import contextlib
import fcntl
import gc
import logging
import os
from collections.abc import Iterator
from typing import Annotated, NoReturn

import typer

YOUNG_OBJECTS = 20_000  # between collections; at Python's 700, a large poll sets off hundreds
PROGRESS_SECONDS = 15

Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]  # `up` has prepared the database already


class Failure(typer.Exit):
    """Ends a command whose error has been shown."""

    def __init__(self, message: str) -> None:
        super().__init__(1)
        self.message = message


def fail(message: str) -> NoReturn:
    typer.echo(f"gpudeck: {message}", err=True)
    raise Failure(message)


def load_settings() -> None:
    from django.conf import settings
    from django.core.exceptions import ImproperlyConfigured

    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy starts an idle thread for each core
    try:
        os.environ["GPUDECK_HOME"] = str(settings.HOME)  # absolute, for child processes
    except ImproperlyConfigured as error:
        fail(str(error))
    logging.captureWarnings(True)  # so that a library's warning is one line too


def start_django(*, migrate: bool = True, short_lived: bool = False) -> None:
    import django
    from django.db import DatabaseError

    load_settings()
    with without_garbage_collection():
        django.setup()
    try:
        if migrate:
            _migrate(short_lived)
    except DatabaseError as error:
        where = "DATABASE_URL" if os.environ.get("DATABASE_URL") else "the database in GPUDECK_HOME"
        fail(f"cannot use {where}: {' '.join(str(error).split())}")


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Nothing that is made inside is ever searched by the collector. That suits imports, which stay for good."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        gc.enable()


def migrate_only_if_new() -> None:
    """For commands that must find a database as it is: a backup before an upgrade must not be the upgrade."""
    from dashboard.ops.upgrades import applied_migrations

    with migration_lock():
        new = not applied_migrations()
    if new:
        _migrate()


def _migrate(short_lived: bool = False) -> None:
    from django.conf import settings
    from django.core.management import call_command
    from django.db import connection
    from django.db.migrations.executor import MigrationExecutor

    from dashboard.ops.files import OpsError
    from dashboard.ops.upgrades import (
        applied_migrations,
        copy_embedded_database,
        create_embedded_database,
        from_later_releases,
        remove_old_copies,
    )
    from fleet.config import sync_feeds
    from fleet.models import Provider

    with migration_lock():
        if later := from_later_releases(applied := applied_migrations()):
            fail(
                f"a newer release of gpudeck has migrated the database ({later[0]}). "
                "Upgrade gpudeck, or restore a backup from before that upgrade."
            )
        executor = MigrationExecutor(connection)
        if plan := executor.migration_plan(executor.loader.graph.leaf_nodes()):
            # Copies of an upgrade that was cut short would soon displace the one from before it.
            begun = settings.HOME / "upgrade-begun"
            resumed = begun.exists() and begun.read_text() != str(len(applied))
            try:
                if not resumed and (copy := copy_embedded_database("upgrade")):
                    begun.write_text(str(len(applied)))
                    typer.echo(f"gpudeck: upgrading the database. As it was, it is kept as {copy}.", err=True)
                    remove_old_copies("upgrade")
                elif applied:
                    typer.echo("gpudeck: upgrading the database.", err=True)
            except OpsError as error:
                fail(f"{error} It was not upgraded.")
            # Making a new database leaves 100 MB of garbage, and collecting it would take a fifth of the time.
            with without_garbage_collection() if short_lived and not applied else contextlib.nullcontext():
                create_embedded_database(migration for migration, _ in plan)
                call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            begun.unlink(missing_ok=True)
            add_up_usage()
        for provider in Provider.objects.all():
            sync_feeds(provider)


def add_up_usage() -> None:
    """After a migration. If this is cut short, a worker or the next report goes on with it."""
    from dashboard.ops.backup.tables import Table, database
    from jobs.usage import ledger
    from jobs.usage.models import UsageRun

    # A run keeps the id of its pruned attempt, which SQLite would give out again after remaking that table.
    attempts, newest = Table("", "jobs_attempt", {}, "id"), UsageRun.objects.order_by("pk").last()
    if newest and newest.pk > database().last_id(attempts):
        attempts.continue_after(newest.pk)
    while not ledger.catch_up(PROGRESS_SECONDS):
        left = UsageRun.objects.filter(zone="").count()
        typer.echo(f"gpudeck: adding up usage, with {left:,} runs to go.", err=True)


@contextlib.contextmanager
def migration_lock() -> Iterator[None]:
    """Only one process at a time, on any host, may migrate or restore."""
    from django.conf import settings
    from django.db import connection

    from fleet.db import dialect

    with (settings.HOME / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        dialect().prepare_to_migrate()
        try:
            yield
        finally:
            connection.close()  # which releases PostgreSQL's lock
