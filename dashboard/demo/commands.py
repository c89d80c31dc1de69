"""The simulator's command, and the backfill's. They import what they need only when run."""

import contextlib
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Annotated

import typer

from dashboard.cli.startup import fail, start_django
from dashboard.demo.simulation.hardware import DEFAULT_GPUS, MAX_GPUS, MIN_GPUS, Scenario

Gpus = Annotated[int, typer.Option(min=MIN_GPUS, max=MAX_GPUS)]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]
EARLIEST_EPOCH = 7 * 86_400  # before now: the time since is simulated second by second


def simulate(
    file: Annotated[Path | None, typer.Argument(help="Gets the providers' settings. Default: standard output.")] = None,
    gpus: Gpus = DEFAULT_GPUS,
    seed: int = 1,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. Default: any free one.")] = 0,
    bulky: Annotated[bool, typer.Option("--bulky", help="Replies as large as real ones.")] = False,
    backlog: Annotated[int, typer.Option(min=0, max=100_000, help="Further Slurm jobs, which only wait.")] = 0,
    epoch: Annotated[int | None, typer.Option(help="When its past ends, in Unix time. Default: now.")] = None,
    inherited: Annotated[int | None, typer.Option("--socket", hidden=True)] = None,
    report_to: Annotated[str, typer.Option(hidden=True)] = "",
    supervised: Supervised = False,
) -> None:
    """Run only the demo's simulated providers, and give their settings for `gpudeck apply`."""
    from dashboard.demo.simulator import Simulator, as_toml, listen, provider_settings

    now = int(time.time())
    if epoch is not None and not supervised and not now - EARLIEST_EPOCH <= epoch <= now:
        fail("--epoch must lie within the last 7 days.")
    try:
        listener = listen(port) if inherited is None else socket.socket(fileno=inherited)
    except OSError as error:
        fail(f"cannot listen on 127.0.0.1:{port}: {(error.strerror or '').partition(' (')[0]}. See --port.")
    token = os.environ.get("GPUDECK_SIMULATOR_TOKEN") or secrets.token_urlsafe(24)
    with Simulator(Scenario(epoch or now, gpus, seed, backlog), listener, token, bulky=bulky) as simulator:
        if not supervised:
            _publish(as_toml(provider_settings(gpus, listener.getsockname()[1], token)), file)
        if report_to:
            import httpx

            from dashboard.demo.simulator import TrainingReporter

            headers = {"Authorization": f"Bearer {os.environ['GPUDECK_TOKEN']}", "Host": "localhost"}
            api = httpx.Client(base_url=f"{report_to}/api/v1/", headers=headers, trust_env=False, timeout=30)
            threading.Thread(target=TrainingReporter(simulator, api).run, daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            simulator.serve_forever()


def _publish(settings: str, file: Path | None) -> None:
    if file is None:
        typer.echo(settings)
        return
    try:
        file.touch(mode=0o600, exist_ok=False)  # it might be somebody's real providers
        file.write_text(settings)
    except OSError as error:
        fail(f"cannot create {file}: {error.strerror}.")
    typer.echo(f"The simulated providers are running. Their settings are in {file}.")


def backfill(
    epoch: Annotated[int, typer.Option()], gpus: Gpus = DEFAULT_GPUS, seed: int = 1, supervised: Supervised = False
) -> None:
    """Give a demo that has just started its past."""
    start_django(migrate=False)
    from django.conf import settings

    from dashboard.demo.backfill import Backfill, wait_for_first_polls

    if not settings.DEMO:
        fail(f"{settings.HOME} is not a demo's home, so it gets no simulated past.")
    work = Backfill(Scenario(epoch, gpus, seed))
    wait_for_first_polls()
    work.last_day()
    typer.echo("The demo's last day of history is in; the earlier ones follow.")
    work.earlier_days()
    typer.echo(f"The demo's {work.days} days of history are complete.")
