"""`gpudeck backup`, `restore`, `key` and `doctor`."""

import contextlib
import json
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dashboard.cli.startup import add_up_usage, fail, migrate_only_if_new, migration_lock, start_django

keys = typer.Typer(help="Manage the key that encrypts credentials.", no_args_is_help=True)

MAX_KEY_FILE = 2**20
COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write. It may replace an earlier backup.")],
    with_key: Annotated[
        bool, typer.Option("--with-key/--without-key", help="Put in the key that opens its credentials.")
    ] = False,
) -> None:
    """Write the whole database, as of one moment, to a file. gpudeck can keep running."""
    start_django(migrate=False)
    from dashboard.ops.backup.save import save
    from fleet import encryption

    with _reporting_errors(f"cannot back up to {file}"):
        migrate_only_if_new()
        saved = save(file, with_key=with_key)
    typer.echo(f"Backed up {_summary(saved.counts)} to {file} ({file.stat().st_size / 1e6:,.1f} MB).")
    if len(saved.header.keys) < len(saved.header.key_fingerprints):
        where = encryption.key_file() or "GPUDECK_ENCRYPTION_KEY"
        typer.echo(f"It does not hold the encryption key. To restore its credentials you will need {where}.")
        typer.echo("Keep a copy of that key, apart from the backups.")
    elif saved.header.keys:
        typer.echo("It holds credentials and the encryption key that opens them: keep it secret.")
    if saved.unreadable:
        typer.echo(f"gpudeck: no key here opens {saved.unreadable} of its credentials. See: gpudeck doctor", err=True)


def restore(
    file: Annotated[Path, typer.Argument(help="A file that 'gpudeck backup' wrote.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the data that is here.")] = False,
    key_file: Annotated[Path | None, typer.Option(help="Its encryption.key, if it does not hold the key.")] = None,
    without_key: Annotated[bool, typer.Option("--without-key", hidden=True)] = False,  # the default
) -> None:
    """Restore a backup from this or an earlier release, into SQLite or PostgreSQL: all of it, or nothing."""
    start_django(migrate=False)
    from dashboard.accounts.models import SetupLink
    from dashboard.ops.backup.restore import restore as restore_file
    from dashboard.ops.keys import unreadable

    more_keys = _read_keys(key_file) if key_file else None
    with _reporting_errors(f"cannot restore {file}", "\nNothing was changed."), migration_lock():
        done = restore_file(file, force=force, more_keys=more_keys)
    typer.echo(f"Restored {_summary(done.counts)}, as of {done.header.made_at:%Y-%m-%d %H:%M:%S} UTC.")
    if done.copy:
        typer.echo(f"The database that it replaced is kept as {done.copy}.")
    if done.closed_actions:
        typer.echo(f"Actions that were under way are marked unknown, and will not be sent: {done.closed_actions}.")
    if done.revoked:
        typer.echo("\n  ".join(["Access that was taken away since then stays away:", *done.revoked]))
    if SetupLink.needed():
        typer.echo("There is no admin. To add one: gpudeck user add NAME --role admin")
    if lost := unreadable():
        typer.echo(
            f"gpudeck: the encryption key is missing. Enter the credentials of: {', '.join(lost)}.\n"
            "Use their Edit pages, or 'gpudeck apply'. If you have the key, restore again with --force --key-file.",
            err=True,
        )
    add_up_usage()
    typer.echo("To test the providers from here: gpudeck doctor")


@keys.command("rotate")
def rotate_key() -> None:
    """Encrypt the stored credentials with a new key. gpudeck can keep running."""
    start_django()
    from dashboard.ops.keys import rotate
    from fleet import encryption
    from fleet.db import dialect

    with _reporting_errors("cannot rotate the key"):
        moved = rotate()
    typer.echo(f"Credentials encrypted with the new key: {moved}.")
    if path := encryption.key_file():
        typer.echo(f"It is the first line of {path}. The other lines are earlier keys, for older copies and backups.")
        if dialect().is_server:
            typer.echo("If gpudeck runs on other hosts too, copy that file to them now.")
    else:
        typer.echo("GPUDECK_OLD_ENCRYPTION_KEY is now needed only to restore older backups.")


def _summary(counts: Counter[str]) -> str:
    named = {"providers": "fleet_provider", "people": "accounts_user", "jobs": "jobs_job"}
    return f"{counts.total():,} rows ({', '.join(f'{name}: {counts[table]:,}' for name, table in named.items())})"


def _read_keys(path: Path) -> list[str]:
    from fleet.encryption import keys_in

    with _reporting_errors(f"cannot read {path}"), path.open(encoding="utf-8-sig", errors="replace") as file:
        return keys_in(file.read(MAX_KEY_FILE))


@contextlib.contextmanager
def _reporting_errors(what: str, outcome: str = "") -> Iterator[None]:
    from django.db import Error

    from dashboard.ops.files import OpsError

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that no draft is left behind
    try:
        yield
    except OpsError as error:
        fail(f"{what}: {error}{outcome}")
    except OSError as error:
        fail(f"{what}: {error.strerror}.{outcome}")
    except Error as error:
        fail(f"{what}: the database says: {' '.join(str(error).split())[:500]}{outcome}")


def doctor(as_json: Annotated[bool, typer.Option("--json", help="For scripts.")] = False) -> None:
    """Check the database, broker, beat, workers, clock, key and every provider. Exits 1 on an error."""
    start_django(migrate=False)
    from django.db import Error

    from dashboard.ops.doctor import run_checks

    with contextlib.suppress(Error):  # the first check says what is wrong with it
        migrate_only_if_new()
    checks = []
    for check in run_checks():
        checks.append(check)
        if not as_json:
            typer.echo(f"{typer.style(check.level.ljust(7), COLOURS[check.level])}  {check.subject}: {check.text}")
            if check.fix:
                typer.echo(f"{'':9}{check.fix}")
    if as_json:
        typer.echo(json.dumps([asdict(check) for check in checks], indent=2))
    if any(check.level == "error" for check in checks):
        raise typer.Exit(1)
