import contextlib
import json
from dataclasses import asdict
from typing import Annotated

import typer

from dashboard.cli.startup import migrate_only_if_new, start_django

COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def doctor(as_json: Annotated[bool, typer.Option("--json", help="For scripts.")] = False) -> None:
    """Check the database, broker, beat, workers, clock, key and every provider. Exits 1 on an error."""
    start_django(migrate=False)
    from django.db import Error

    from dashboard.ops.doctor import examine

    with contextlib.suppress(Error):  # the first check says what is wrong with it
        migrate_only_if_new()
    checks = []
    for check in examine():
        checks.append(check)
        if not as_json:
            typer.echo(f"{typer.style(check.level.ljust(7), COLOURS[check.level])}  {check.subject}: {check.text}")
            if check.fix:
                typer.echo(f"{'':9}{check.fix}")
    if as_json:
        typer.echo(json.dumps([asdict(check) for check in checks], indent=2))
    if any(check.level == "error" for check in checks):
        raise typer.Exit(1)
