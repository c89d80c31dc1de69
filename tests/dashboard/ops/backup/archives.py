"""Backups other than those that this release writes."""

from msgspec.structs import replace

from dashboard.ops.backup import archive


def rewrite(path, batches=lambda rows: rows, **changes):
    with path.open("rb") as file:
        header, rows = archive.read(file)
        rows = batches(list(rows))
    with path.open("wb") as file:
        archive.write(file, replace(header, **{name: change(header) for name, change in changes.items()}), rows)


def as_from_release_0_1_0(path):
    """As far as access goes: that release recorded no revocations, and had its own backend for sessions."""
    table = "accounts_revocation"
    rewrite(
        path,
        lambda batches: [batch for batch in batches if batch.table != table],
        migrations=lambda header: [
            (app, name) for app, name in header.migrations if app != "accounts" or name < "0003"
        ],
        columns=lambda header: {name: columns for name, columns in header.columns.items() if name != table},
    )
