"""One metrics cycle, fetched and stored, against Debian's Prometheus on the same targets.

    .venv/bin/python -m benchmarks.metrics_cycle [--nodes 2000] [--medium 200]

It starts its own PostgreSQL, targets and Prometheus on loopback. Each node has a 44 kB page, eight GPUs and four jobs.
gpudeck's clock is moved on by 30 s for each cycle, and its figure is the mean of ten minutes of cycles, of which one
closes the hour's chunks. Prometheus scrapes meanwhile. Neither side's first two cycles count.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import datetime
from unittest.mock import patch

from benchmarks import services
from benchmarks.cycle import prometheus, targets
from benchmarks.cycle.targets import INTERVAL
from dashboard.cli.startup import start_django

WARM_UP, CYCLES = 2, 20
MOST_CPU, MOST_MEMORY, MOST_GROWTH = 1.5, 0.5, 12
MOST_DATABASE_CPU = 0.5  # seconds, for 2,000 pages

_processes = multiprocessing.get_context("spawn")


def _start_django(database, home):
    environment = services.environment(home, database)
    os.environ.clear()
    os.environ.update(environment)
    start_django(migrate=False)


def _poll(feed_id, epoch):
    """In the process that is measured: one poll as a worker runs it, at that time. Gives its CPU seconds."""
    import dashboard.celery  # noqa: F401  a worker holds this in memory too
    from fleet.models import Feed
    from fleet.polling import engine

    shift = epoch - time.time()

    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(time.time() + shift, tz)

    with patch("django.utils.timezone.datetime", Clock), patch("fleet.providers.exporter.metrics.datetime", Clock):
        began = time.process_time()
        engine.poll(feed_id, force=True)
        took = time.process_time() - began
    feed = Feed.objects.get(pk=feed_id)
    if feed.error or feed.notices:
        raise RuntimeError(f"The poll failed: {feed.error or feed.notices}")
    return took


def _measure(nodes, compare):
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpudeck-bench-"))
        database = stack.enter_context(services.postgres())
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port, cycle, their_pages = listener.getsockname()[1], _processes.Value("q"), _processes.Value("q")
        server = _processes.Process(target=targets.serve, args=(listener, nodes, cycle, their_pages))
        server.start()
        stack.callback(server.kill)
        if compare:
            theirs = stack.enter_context(ThreadPoolExecutor(1)).submit(prometheus.measure, port, nodes, their_pages)

        _start_django(database.url, home)
        from django.core.management import call_command

        from benchmarks.cycle.site import Site

        call_command("migrate", verbosity=0)
        start = int(time.time()) // 3600 * 3600 - (WARM_UP + CYCLES - 2) * INTERVAL
        site = Site(nodes, port, start)
        worker = stack.enter_context(ProcessPoolExecutor(1, _processes, _start_django, (database.url, home)))
        ours, databases = [], []
        for number in range(WARM_UP + CYCLES):
            cycle.value = number
            site.schedule(number)
            before = services.family_cpu_seconds(database.pid)
            ours.append(worker.submit(_poll, site.feed, start + number * INTERVAL).result())
            databases.append(services.family_cpu_seconds(database.pid) - before)
            if number == 0:
                site.add_past()
        if problems := site.problems(WARM_UP + CYCLES):
            raise SystemExit(f"What was stored differs from the pages: {', '.join(problems)}.")
        figures = {
            "cpu": statistics.mean(ours[WARM_UP:]),
            "median": statistics.median(ours[WARM_UP:]),
            "most": max(ours[WARM_UP:]),
            "first": ours[0],
            "mb": services.peak_mb(worker.submit(os.getpid).result()),
            "database": statistics.mean(databases[WARM_UP:]),
        }
        if compare:
            figures["their_cpu"], figures["their_mb"] = theirs.result()
        return figures


def measure(nodes, compare):
    """In a process of its own, since it sets Django up for its own database."""
    with ProcessPoolExecutor(1, _processes) as process:
        return process.submit(_measure, nodes, compare).result()


def _row(what, ours, other, unit, most):
    met = "" if most is None else "yes" if ours <= most * other else "NO"
    target = "" if most is None else f"at most {most:g} times"
    places = 0 if unit == "MB" else 2
    figure = f"{ours:,.{places}f} {unit} against {other:,.{places}f}: {ours / other:.2f} times"
    print(f"| {what} | {figure} | {target} | {met} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--medium", type=int, help="the size to compare growth with: a tenth unless given, 0 for none")
    options = parser.parse_args()
    nodes, fewer = options.nodes, options.nodes // 10 if options.medium is None else options.medium
    if not 0 <= fewer < nodes <= 5000:
        parser.error("--nodes must be from 1 to 5,000, and --medium less than that")
    medium = measure(fewer, compare=False) if fewer else None
    large = measure(nodes, compare=True)
    print(f"| One cycle of {nodes:,} exporter pages | Figure | Target | Met |\n|---|---|---|---|")
    _row("CPU, against Prometheus", large["cpu"], large["their_cpu"], "s", MOST_CPU)
    _row("Peak memory, against Prometheus", large["mb"], large["their_mb"], "MB", MOST_MEMORY)
    met = "yes" if large["database"] <= MOST_DATABASE_CPU else "NO"
    print(f"| PostgreSQL's CPU beside ours | {large['database']:.2f} s | at most {MOST_DATABASE_CPU} s | {met} |")
    if medium:
        most = MOST_GROWTH * nodes / fewer / 10
        _row(f"CPU, against {fewer:,} pages", large["cpu"], medium["cpu"], "s", most)
        _row(f"Peak memory, against {fewer:,} pages", large["mb"], medium["mb"], "MB", most)
        _row(f"PostgreSQL's CPU, against {fewer:,} pages", large["database"], medium["database"], "s", most)
    print("\nCPU s of a cycle: {median:.2f} at the median, {most:.2f} at most, {first:.2f} the first.".format(**large))


if __name__ == "__main__":
    main()
