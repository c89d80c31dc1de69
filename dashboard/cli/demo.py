"""The demo's commands, and its own home and environment, in which it can neither see nor touch a real installation."""

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import httpx
import typer

from dashboard.cli.startup import Supervised, fail, start_django
from dashboard.demo.simulation.hardware import DEFAULT_GPUS, H100, MAX_GPUS, MIN_GPUS, Scenario

Gpus = Annotated[int, typer.Option(min=MIN_GPUS, max=MAX_GPUS)]
EARLIEST_EPOCH = 7 * 86_400  # before now: the time since is simulated second by second
MARKER = "demo"
# Celery takes its broker from its own variables before any setting.
_FOREIGN = ("GPUDECK_", "DATABASE_URL", "REDIS_URL", "EMAIL_", "CELERY_", "DJANGO_")
_HARMLESS = ("GPUDECK_TIME_ZONE",)
# The backfill writes each resolution only this far back, and a demo left running stays small.
_RETENTION = {"GPUDECK_METRICS_RAW_HOURS": "3", "GPUDECK_METRICS_5MIN_DAYS": "2", "GPUDECK_RETENTION_DAYS": "60"}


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
    from dashboard.demo.capacity import ready_capacity
    from dashboard.demo.statements import close_past_months

    if not settings.DEMO:
        fail(f"{settings.HOME} is not a demo's home, so it gets no simulated past.")
    work = Backfill(Scenario(epoch, gpus, seed))
    wait_for_first_polls()
    work.last_day()
    typer.echo("The demo's last day of history is in; the earlier ones follow.")
    work.earlier_days()
    close_past_months(work.jobs)
    ready_capacity()
    typer.echo(f"The demo's {work.days} days of history are complete.")
    from dashboard.demo.track_record import store_track_record  # it loads NumPy

    store_track_record(work.jobs, work.past.nodes.get(H100, []), epoch)


def forget_real_settings() -> None:
    for name in list(os.environ):
        if name.startswith(_FOREIGN) and name not in _HARMLESS:
            del os.environ[name]
    os.environ.update(_RETENTION)
    os.environ["no_proxy"] = ",".join(
        filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
    )


@contextlib.contextmanager
def fresh_home(port: int) -> Iterator[Path]:
    """One for each port, so that demos can run side by side. It is deleted afterwards."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gpudeck", f"demo-{port}").expanduser().absolute()
    with contextlib.ExitStack() as stack:
        try:
            home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(home.with_suffix(".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (home / MARKER).is_file() and not home.is_symlink():  # left by a demo that was killed
                shutil.rmtree(home)
            elif home.is_symlink() or (home.exists() and any(home.iterdir())):
                fail(f"{home} is not a demo's, so it is left alone. Move it, or choose another --port.")
            home.mkdir(mode=0o700, exist_ok=True)
            (home / MARKER).write_text("The data here is simulated, and is deleted when the demo stops.\n")
        except BlockingIOError:
            fail(f"another demo is running on port {port}. Stop it, or choose another --port.")
        except OSError as error:
            fail(f"cannot make the demo's folder {home}: {error.strerror}. XDG_CACHE_HOME moves it.")
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        os.environ["GPUDECK_HOME"] = str(home)
        yield home
