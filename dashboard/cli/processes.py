"""The long-running commands: each of gpudeck's processes alone, and `up` for all of them."""

import contextlib
import copy
import logging
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

from dashboard.cli.startup import Failure, fail, load_settings, start_django
from dashboard.demo.home import forget_real_settings, fresh_home
from dashboard.demo.simulation.hardware import DEFAULT_GPUS, MAX_GPUS, MIN_GPUS
from dashboard.runtime.processes import Record, describe, locked_record

# A long-running command says how it ended, for `up` and `doctor`.


@contextlib.contextmanager
def recorded(process: str) -> Iterator[Record]:
    from django.core.exceptions import ImproperlyConfigured

    from dashboard.runtime.environment import prepare_home

    try:
        home = prepare_home()  # not from the settings, since a wrong one is a reason to die
    except ImproperlyConfigured as error:
        fail(str(error))
    with locked_record(home, process) as record:
        try:
            yield record
        except Exception as error:
            record.failed(error.message if isinstance(error, Failure) else describe(error))
            raise
        except (SystemExit, KeyboardInterrupt) as end:
            if not getattr(end, "code", None):
                record.discard()
            raise
        record.discard()


@contextlib.contextmanager
def raising_fatal_error() -> Iterator[None]:
    """Celery's worker only logs the error that ends it, and would exit with status 0."""
    errors = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.CRITICAL and record.exc_info and (error := record.exc_info[1]):
            errors.append(describe(error))
        return True

    logging.getLogger("celery.worker").addFilter(note)  # a handler would also hear its children, which carry on
    yield
    if errors:
        raise Failure(errors[0])


Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]  # `up` has migrated already

WEB_THREADS = 8


class Queue(StrEnum):
    POLLS = "polls"
    ACTIONS = "actions"


def up(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    demo: Annotated[bool, typer.Option("--demo", help="Show a simulated fleet, apart from any real data.")] = False,
    demo_gpus: Annotated[
        int | None, typer.Option(min=MIN_GPUS, max=MAX_GPUS, help=f"Its size. Default: {DEFAULT_GPUS}.")
    ] = None,
    demo_seed: Annotated[int | None, typer.Option(help="Another number gives it other jobs. Default: 1.")] = None,
) -> None:
    """Migrate, then run the web server, beat and the workers until Ctrl-C."""
    if demo:
        _up_with_demo(host, port, demo_gpus or DEFAULT_GPUS, 1 if demo_seed is None else demo_seed)
        return
    if (demo_gpus, demo_seed) != (None, None):
        fail("--demo-gpus and --demo-seed need --demo.")
    with recorded("up") as record:
        address = _listen_on(host, port)
        start_django()
        from dashboard.runtime.supervisor import run_everything, welcome_owner

        record.ready()
        run_everything(address, port, lambda: welcome_owner(address, port))


def _up_with_demo(host: str, port: int, gpus: int, seed: int) -> None:
    forget_real_settings()
    address = _listen_on(host, port)
    with fresh_home(port):
        start_django()
        from dashboard.demo.launch import run_demo

        run_demo(address, port, gpus, seed)


def web(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    processes: Annotated[int | None, typer.Option(min=1, max=64, help="Default: GPUDECK_WEB_PROCESSES.")] = None,
    supervised: Supervised = False,
) -> None:
    """Run only the web server."""
    with recorded("web") as record:
        from django.conf import settings
        from granian.constants import Interfaces
        from granian.log import LogLevels
        from granian.server import Server

        if not supervised:
            host = _listen_on(host, port)
            start_django()
            from django.db import connection

            from dashboard.ops.settings_history import record_settings

            record_settings()
            connection.close()  # or the web processes would share it
        load_settings()
        Server(
            "dashboard.wsgi:application",
            address=host,
            port=port,
            interface=Interfaces.WSGI,
            workers=processes or settings.WEB_PROCESSES,
            blocking_threads=WEB_THREADS,
            backpressure=1024,  # it counts connections, and every open page keeps one
            websockets=False,
            log_level=LogLevels.error,
            log_dictconfig=copy.deepcopy(settings.LOGGING),
            respawn_failed_workers=not supervised,
            workers_kill_timeout=2,
        ).serve(target_loader=partial(_load_application, record), wrap_loader=False)


def _load_application(record: Record) -> Callable[..., Any]:
    """It runs in a child of the web server, which would only learn that the child has ended."""
    try:
        from dashboard.wsgi import application
    except Exception as error:
        record.failed(describe(error))
        raise
    record.ready()
    return application


def worker(
    queue: Annotated[Queue | None, typer.Option(help="Default: both queues.")] = None,
    supervised: Supervised = False,
) -> None:
    """Run only a Celery worker."""
    with recorded(queue or "worker") as record:
        start_django(migrate=not supervised)
        from celery.signals import worker_ready

        from dashboard.celery import app
        from fleet.actions.engine import ACTION_SLOTS
        from fleet.polling.engine import POLL_SLOTS

        slots = {Queue.POLLS: POLL_SLOTS, Queue.ACTIONS: ACTION_SLOTS}
        queues = [queue] if queue else list(Queue)
        warnings.filterwarnings("ignore", "You're running the worker with superuser")  # seven lines from each worker
        options = [f"--queues={','.join(queues)}", f"--concurrency={sum(slots[name] for name in queues)}"]
        options += [f"--hostname={queue or 'all'}-{os.getpid()}@%h"]
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        worker_ready.connect(lambda **signal: record.ready(), weak=False)  # once the broker has let it in
        with raising_fatal_error():
            app.start(["--quiet", "worker", "--pool=threads", *options, *quiet])


def beat(supervised: Supervised = False) -> None:
    """Run only Celery beat, which dispatches due feeds and actions."""
    with recorded("beat") as record:
        start_django(migrate=not supervised)
        from celery.signals import beat_init

        from dashboard.celery import app

        beat_init.connect(lambda **signal: record.ready(), weak=False)
        app.start(["--quiet", "beat"])


def _listen_on(host: str, port: int) -> str:
    """Checks the address, since the web server would silently share a port with another like it."""
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        socket.create_server(address, family=family).close()
    except OSError as error:
        fail(f"cannot listen on {host}:{port}: {(error.strerror or '').partition(' (')[0]}. See --host and --port.")
    # Whoever opens it to the network has not told us by which names it will be reached, unless these say.
    if not (os.environ.get("GPUDECK_URL") or os.environ.get("GPUDECK_ALLOWED_HOSTS")):
        local = str(address[0]).startswith(("127.", "::1"))
        os.environ["GPUDECK_ALLOWED_HOSTS"] = host if local else "*"
    return str(address[0])
