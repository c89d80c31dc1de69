"""`gpudeck apply` and `poll`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dashboard.cli.startup import fail, start_django

if TYPE_CHECKING:
    from fleet.models import Provider


def apply(
    file: Annotated[Path, typer.Argument(help="A TOML file of [providers.NAME] tables.")],
    test: Annotated[bool, typer.Option("--test", help="Test each connection first; save only if all work.")] = False,
) -> None:
    """Create or update the providers in a file: all of them, or none. Others are left alone."""
    start_django()
    from fleet.config import FileError, read_provider_file, save_entries

    try:
        entries = read_provider_file(file)
        findings = [(entry.name, finding) for entry in entries for finding in entry.findings(connect=test)]
        for name, finding in findings:
            typer.echo(f"{name}: {finding.level}: {finding.text}", err=finding.level != "ok")
        if any(finding.level == "error" for _, finding in findings):
            fail("nothing was changed.")
        outcomes = save_entries(entries)
    except FileError as error:
        fail("\n".join([f"{file}: nothing was changed.", *(f"  {problem}" for problem in error.problems)]))
    for name, outcome in outcomes.items():
        typer.echo(f"{name}: {outcome}")


def poll(provider: Annotated[str | None, typer.Argument(help="Default: all of them.")] = None) -> None:
    """Poll every feed once, now, in this process. Exits 1 if one failed."""
    start_django()
    from concurrent.futures import ThreadPoolExecutor

    from fleet.models import Provider

    chosen = [provider_named(provider)] if provider else list(Provider.objects.filter(archived_at=None))
    if not chosen:
        typer.echo("There is no provider yet. See: gpudeck apply --help")
    with ThreadPoolExecutor(16) as pool:
        if not all(list(pool.map(_poll_provider, chosen))):
            raise typer.Exit(1)


def _poll_provider(provider: "Provider") -> bool:
    from django.db import connection

    from fleet.polling import engine

    if provider.paused or provider.archived_at:
        typer.echo(f"{provider}: {'archived' if provider.archived_at else 'paused'}, so not polled")
        return True
    succeeded = True
    for feed in provider.feeds.all():
        engine.poll(feed.pk, force=True)
        feed.refresh_from_db()
        if feed.failures:
            succeeded = False
            typer.echo(f"{feed}: failed: {feed.error}", err=True)
        else:
            typer.echo(f"{feed}: ok in {feed.duration or 0:.2f} s" if feed.offered else f"{feed}: not offered")
            for notice in feed.notices:
                typer.echo(f"{feed}: note: {notice}")
    connection.close()
    return succeeded


def provider_named(name: str) -> "Provider":
    from fleet.models import Provider
    from fleet.providers.settings import nearest

    providers = {provider.name: provider for provider in Provider.objects.all()}
    if name not in providers:
        fail(f"there is no provider '{name}'. {nearest(name, providers) if providers else 'See: gpudeck apply --help'}")
    return providers[name]
