"""Restoring a backup. One transaction rebuilds the tables as they then were, fills them, and migrates them forward."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.models import F, Q
from django.utils import timezone

from dashboard.alerts import notifications
from dashboard.alerts.models import Alert, Delivery, DeliveryState, Phase, Watched
from dashboard.digests.sending import skip_due_digests
from dashboard.ops import upgrades
from dashboard.ops.backup import archive, revocations, save
from dashboard.ops.backup.tables import Table, database, quote, tables_after, tables_as_found
from dashboard.ops.files import OpsError
from dashboard.ops.keys import fingerprint
from dashboard.ops.models import Heartbeat
from dashboard.reclaim.evaluation import close_case
from dashboard.reclaim.models import Case
from dashboard.reservations.cordons import skip_due_cordons
from fleet import audit, encryption
from fleet.config import sync_feeds
from fleet.db import dialect
from fleet.models import Action, ActionState, ChangeCounter, Feed, Provider

WAS_PENDING = (
    "It was under way when the backup was made, so its outcome is not known. "
    "It is not sent again: check before you repeat it."
)
# What gpudeck writes by itself in a new home. A row in any other table is somebody's data.
BOOKKEEPING = {
    "accounts_revocation",
    "accounts_setuplink",
    "accounts_signinattempt",
    "alerts_evaluator",
    "auth_permission",
    "digests_progress",
    "django_content_type",
    "django_migrations",
    "django_session",
    "fleet_auditentry",
    "fleet_changecounter",
    "ops_heartbeat",
    "suspects_review",
    "usage_checkpoint",  # in a database of release 0.1.0, which a restore does not migrate first
}


@dataclass(frozen=True)
class Restored:
    header: archive.Header
    counts: Counter[str]
    closed_actions: int
    copy: Path | None  # of what it replaced
    revoked: list[str]  # what differs from the backup, since it had been revoked


def restore(path: Path, *, force: bool = False, more_keys: Sequence[str] | None = None) -> Restored:
    if path.exists() and not path.is_file():
        raise OpsError("it is not a plain file.")
    with path.open("rb") as file:
        header, batches = archive.read(file)
        counts: Counter[str] = Counter()
        for batch in batches:
            counts[batch.table] += len(batch.rows)
        tables = _tables_of(header)
        if more_keys is not None and header.key_fingerprints and not _opens_any(header, more_keys):
            raise OpsError("the file that --key-file names holds no key of this backup. Give another, or none.")
        keys = [*header.keys, *(more_keys or ()), *encryption.keys()]
        if settings.DEMO and not header.demo:
            raise OpsError("this GPUDECK_HOME is the demo's, whose data is thrown away. Use another.")
        copy = upgrades.copy_embedded_database("restore") if _holds_data(force) else None
        with _one_transaction():
            database().lock(_our_tables())
            if _holds_data(force) and dialect().is_server:  # asked again, now that nobody else can write
                copy = _copy_as_backup()
            versions, access = _page_versions(), revocations.read()
            last_ids = _last_ids(header, tables)
            _rebuild(header)
            _fill(file, tables, keys)
            _continue_ids(tables, last_ids)
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            _continue_ids(tables, last_ids)  # SQLite forgets them when a migration remakes a table
            closed = make_safe_to_run(versions)
            revoked = revocations.carry_over(access, tables)
            _upgrade_sessions()
            facts = {"made": header.made_at, "release": header.release, "copy kept": copy, "still revoked": revoked}
            audit.record("restore", "backup", path.name, after=facts)
            connection.check_constraints()
    upgrades.remove_old_copies("restore")  # only now: a restore that fails removes nothing
    (settings.HOME / "started").touch()  # or `up` would add this machine as a provider
    if header.demo:
        (settings.HOME / "demo").touch()
    return Restored(header, counts, closed, copy, revoked)


def _tables_of(header: archive.Header) -> dict[str, Table]:
    theirs, ours = _numbers(header.release), _numbers(upgrades.release())
    if upgrades.from_later_releases(header.migrations) or (ours and theirs > ours):
        raise OpsError(
            f"a newer release of gpudeck made it ({header.release}; this is {upgrades.release()}). "
            "Upgrade gpudeck first."
        )
    tables = tables_after(header.migrations)
    expected = {name: set(table.types) for name, table in tables.items()}
    found = {name: set(columns) for name, columns in header.columns.items()}
    if odd := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        raise OpsError(f"its table {odd[0]} is not as its migrations say. Restore it with the gpudeck that made it.")
    return tables


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,9}", release)[:3])


def _opens_any(header: archive.Header, keys: Sequence[str]) -> bool:
    return any(fingerprint(key) in header.key_fingerprints for key in keys)


def _copy_as_backup() -> Path:
    migrations = upgrades.applied_migrations()
    tables = tables_as_found(_our_tables()) if upgrades.from_later_releases(migrations) else tables_after(migrations)
    with upgrades.new_copy("restore", "backup") as (path, draft), draft.open("wb") as file:
        save.write(file, tables.values())
    return path


def _our_tables() -> list[str]:
    """Also those of a newer release, but not another program's in the same database."""
    labels = {app for app, _ in upgrades.applied_migrations()}
    if not labels:
        return []
    prefixes = tuple(f"{label}_" for label in {*labels, "django"})
    named = {model._meta.db_table for model in apps.get_models(include_auto_created=True)}
    return sorted(name for name in connection.introspection.table_names() if name in named or name.startswith(prefixes))


def _holds_data(force: bool) -> bool:
    with connection.cursor() as cursor:
        for name in _our_tables():
            cursor.execute(f"SELECT 1 FROM {quote(name)} LIMIT 1")
            if cursor.fetchall() and name not in BOOKKEEPING:
                if force:
                    return True
                raise OpsError(f"the database already holds data (in {name}). To replace all of it, add --force.")
    return False


@contextlib.contextmanager
def _one_transaction() -> Iterator[None]:
    connection.disable_constraint_checking()  # SQLite changes tables in a transaction only if this came before it
    try:
        with transaction.atomic():
            yield
    finally:
        connection.enable_constraint_checking()


def _last_ids(header: archive.Header, tables: dict[str, Table]) -> dict[str, int]:
    """Also those given out here since the backup: a script or an open dialog may still ask to stop such a job."""
    here = {table.name: database().last_id(table) for table in _numbered(tables)}
    return {name: max(header.last_ids.get(name, 0), here.get(name, 0)) for name in tables}


def _continue_ids(tables: dict[str, Table], last_ids: dict[str, int]) -> None:
    for table in _numbered(tables):
        table.continue_after(last_ids[table.name])


def _numbered(tables: dict[str, Table]) -> list[Table]:
    """Those that the database has now, and whose ids it gives out."""
    return [table for name in connection.introspection.table_names() if (table := tables.get(name)) and table.serial]


def _rebuild(header: archive.Header) -> None:
    """Replaces our tables with empty ones, as they were when the backup was made."""
    database().drop(_our_tables())
    executor = MigrationExecutor(connection)
    executor.loader = MigrationLoader(connection, replace_migrations=False)
    everything = executor.migration_plan(executor.loader.graph.leaf_nodes(), clean_start=True)
    executor.migrate(None, [step for step in everything if (step[0].app_label, step[0].name) in header.migrations])


def _fill(file: BinaryIO, tables: dict[str, Table], keys: list[str]) -> None:
    with database().filling(tables):
        for name in tables:  # migrations add some rows, and the backup has those of them that were kept
            connection.cursor().execute(f"DELETE FROM {quote(name)}")
        header, batches = archive.read(file)
        for batch in batches:
            columns = header.columns[batch.table]
            if batch.table in header.encrypted:
                at = columns.index(header.encrypted[batch.table])
                for row in batch.rows:
                    row[at] = row[at] and encryption.reencrypt(row[at], keys)
            database().insert(tables[batch.table], columns, batch.rows)


def _upgrade_sessions() -> None:
    """Those that were carried over missed the migrations, and the database that held them may have been older."""
    import_module("dashboard.accounts.migrations.0004_stock_session_backend").use_stock_backend(apps, None)


def _page_versions() -> dict[str, int]:
    if ChangeCounter._meta.db_table not in connection.introspection.table_names():
        return {}
    return dict(ChangeCounter.objects.values_list("topic", "value"))


def make_safe_to_run(versions_before: dict[str, int]) -> int:
    """Ends the work that was under way at the time of the backup, and returns how many actions that closed."""
    # Not `failed`: the original may have sent it after the backup. Checking its outcome could send a second step.
    closed = Action.objects.filter(state__in=Action.OPEN_STATES).update(
        state=ActionState.UNKNOWN, message=WAS_PENDING, finished_at=timezone.now()
    )
    Action.objects.exclude(due_at=None, lease="").update(due_at=None, lease="", leased_until=None)
    for case in Case.objects.filter(closed_at=None):  # its owner may have answered since, so they are warned anew
        close_case(case, "A backup was restored.")
    skip_due_cordons("A backup was restored, and the maintenance may have been cancelled or done since it was made.")
    _drop_waiting_messages()
    skip_due_digests()
    Watched.objects.update(minutes=[])  # the time since the backup was no outage: the original may have notified people
    Feed.objects.update(lease="", leased_until=None, dispatched_at=None)
    Heartbeat.objects.all().delete()
    for provider in Provider.objects.all():
        sync_feeds(provider)
    for topic, value in versions_before.items():  # an open page must not take the restored data for what it shows
        ChangeCounter.objects.get_or_create(topic=topic)
        ChangeCounter.objects.filter(topic=topic).update(value=F("value") + value + 1)
    return closed


def _drop_waiting_messages() -> None:
    """An alert that is still open is sent again. Resolutions for programs stay: they need each, and ignore repeats."""
    Alert.objects.open().filter(deliveries__state=DeliveryState.WAITING).update(untold=True)
    old = Delivery.objects.filter(notifications.TO_PEOPLE | ~Q(phase=Phase.RESOLVED))
    notifications.drop(old, "It was waiting when the backup was made, and may have been sent since.")
