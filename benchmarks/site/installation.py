"""A seeded gpudeck in a throw-away home, and its real processes."""

import contextlib
import http.client
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import django

from benchmarks import services
from benchmarks.simulated_slurm import SimulatedSlurm


class Size(NamedTuple):
    nodes: int
    live: int
    ended: int


SIZES = {"small": Size(20, 200, 10_000), "medium": Size(200, 2000, 100_000), "large": Size(2000, 20_000, 1_000_000)}


def add_options(parser):
    parser.add_argument("--size", choices=SIZES, default="large")
    parser.add_argument("--embedded", action="store_true", help="on SQLite, in place of PostgreSQL and Redis")


def heading(options):
    size, stack = SIZES[options.size], "SQLite" if options.embedded else "PostgreSQL and Redis"
    counts = f"{size.nodes:,} nodes, {size.live:,} live and {size.ended:,} ended jobs"
    return f"{options.size.capitalize()}, on {stack}: {counts}"


@contextlib.contextmanager
def seeded(options, people=0):
    """Sets Django up in this process too, so it works once. Gives the simulated Slurm.

    With `people`, the site has so many accounts in a tree of projects, and every ended job is in the ledger.
    """
    size, began = SIZES[options.size], time.monotonic()
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpudeck-bench-"))
        Path(home, "started").touch()  # or a machine with a GPU would add itself
        urls = []
        if not options.embedded:
            database = stack.enter_context(services.postgres(shared_buffers="2GB", max_wal_size="8GB"))
            urls = [database.url, stack.enter_context(services.redis_server()).url]
        environment = services.environment(home, *urls)
        os.environ.clear()
        os.environ.update(environment)
        django.setup()
        from django.core.management import call_command

        from benchmarks.site.seeding import seed

        call_command("migrate", verbosity=0)
        slurm = stack.enter_context(SimulatedSlurm(size.live, size.nodes, people=people))
        seed(size, slurm, people)
        print(f"Seeded in {time.monotonic() - began:.0f} s.", file=sys.stderr)
        yield slurm


@contextlib.contextmanager
def serving(command):
    """Runs `gpudeck web` or `gpudeck up`, and gives its port once it answers."""
    port = services.free_port()
    arguments = [sys.executable, "-c", "from dashboard.cli.main import app; app()", command, "--port", str(port)]
    with subprocess.Popen(arguments, stdout=sys.stderr) as process:
        try:
            while not _answers(port):
                if process.poll() is not None:
                    raise SystemExit(f"gpudeck {command} ended with status {process.returncode}.")
                time.sleep(0.2)
            yield port
        finally:
            process.send_signal(signal.SIGINT)


def _answers(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 60)) as link:
        link.request("GET", "/healthz")
        return link.getresponse().status == 200
    return False
