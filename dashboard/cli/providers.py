"""`gpudeck apply`, `poll` and `provider`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dashboard.cli.startup import fail, start_django

if TYPE_CHECKING:
    from fleet.models import Feed, Provider

PROGRESS_EVERY = 2  # seconds

providers = typer.Typer(help="Rename or delete a provider.", no_args_is_help=True)


def apply(
    file: Annotated[Path, typer.Argument(help="A TOML file of [providers.NAME] tables.")],
    test: Annotated[bool, typer.Option("--test", help="Test each connection first; save only if all work.")] = False,
) -> None:
    """Create or update the providers in a file: all of them, or none. Others are left alone."""
    start_django()
    from fleet.config import FileError, already_connected, former_owners, read_provider_file, save_entries
    from fleet.models import Provider

    try:
        entries = read_provider_file(file)
        findings = [(entry.name, finding) for entry in entries for finding in entry.findings(connect=test)]
        for name, finding in findings:
            typer.echo(f"{name}: {finding.level}: {finding.text}", err=finding.level != "ok")
        if any(finding.level == "error" for _, finding in findings):
            fail("nothing was changed.")
        renamed = former_owners(entries)
        outcomes = save_entries(entries)
    except FileError as error:
        fail("\n".join([f"{file}: nothing was changed.", *(f"  {problem}" for problem in error.problems)]))
    for entry in entries:
        name, provider = entry.name, Provider.objects.get(name=entry.name)
        typer.echo(f"{name}: {outcomes[name]}")
        if name in renamed:
            typer.echo(f"{name}: warning: This is a new provider. The earlier {name} is now {renamed[name]}.", err=True)
        twins = list(Provider.objects.filter(cluster=provider.cluster, deleting=False).exclude(pk=provider.pk))
        for twin in twins or (already_connected(entry.adapter, entry.values, provider) if test else []):
            said = f"It is the same cluster as {twin}. What both report counts once."
            if twin.archived_at and outcomes[name] == "created":
                said += (
                    f" {twin} is archived: to restore it instead, delete {name} and call the table [providers.{twin}]."
                )
            typer.echo(f"{name}: note: {said}", err=True)


@providers.command()
def rename(name: str, new_name: str) -> None:
    """Give a provider another name. Its jobs, usage, links and site stay."""
    start_django()
    from fleet.config import rename_provider
    from fleet.providers.settings import SettingsError

    try:
        rename_provider(provider_named(name), new_name)
    except SettingsError as error:
        fail(f"nothing was changed. {error.problems['name']}")
    typer.echo(f"{name} is now called {new_name}. Change the name in your provider file too.")


@providers.command()
def delete(
    name: str, confirm: Annotated[str, typer.Option(help="Its name again. Without this, nothing is deleted.")] = ""
) -> None:
    """Show what goes with a provider, and delete it for good."""
    start_django()
    from dashboard.provider_deletion import losses_of
    from fleet.deletion import delete_provider

    provider = provider_named(name)
    losses = losses_of(provider)
    typer.echo("\n".join([*(f"{label}: {figure}" for label, figure in losses.lines()), *losses.notes()]))
    if confirm != name:
        fail(f"nothing was deleted. To delete all this for good, add: --confirm {name}")
    delete_provider(provider, seconds=float("inf"))
    typer.echo(f"{name} is deleted.")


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

    from fleet.polling import engine, rounds

    if provider.paused or provider.archived_at:
        typer.echo(f"{provider}: {'archived' if provider.archived_at else 'paused'}, so not polled")
        return True
    succeeded = True
    for feed, downloads in rounds.every_feed(provider):
        began = time.monotonic()
        finished = engine.poll(feed.pk, force=True, downloads=downloads, on_progress=_progress_printer(feed))
        took = time.monotonic() - began
        if not finished:
            succeeded = False
            typer.echo(f"{feed}: stopped: its provider was changed, or another poll took over", err=True)
            continue
        feed.refresh_from_db()
        if feed.failures:
            succeeded = False
            typer.echo(f"{feed}: failed: {feed.error}", err=True)
        else:
            typer.echo(f"{feed}: ok in {took:.2f} s" if feed.offered else f"{feed}: not offered")
            if feed.progress:
                typer.echo(f"{feed}: {feed.progress}. The next poll goes on.")
            for notice in feed.notices:
                typer.echo(f"{feed}: note: {notice}")
    connection.close()
    return succeeded


def _progress_printer(feed: "Feed") -> Callable[[object], None]:
    next_at = 0.0

    def show(progress: object) -> None:
        nonlocal next_at
        if time.monotonic() >= next_at:
            next_at = time.monotonic() + PROGRESS_EVERY
            typer.echo(f"{feed}: {progress}", err=True)

    return show


def provider_named(name: str) -> "Provider":
    from fleet.models import Provider
    from fleet.providers.settings import nearest

    by_name = {provider.name: provider for provider in Provider.objects.all()}
    if name not in by_name:
        fail(f"there is no provider '{name}'. {nearest(name, by_name) if by_name else 'See: gpudeck apply --help'}")
    return by_name[name]
