"""Viewers and walls refreshing, and an operator stopping jobs, while `gpudeck up` polls Slurm and the exporters.

    .venv/bin/python -m benchmarks.load [--size small|medium|large] [--embedded] [--viewers 200] [--seconds 60]

Each viewer has an account and a connection of their own, and asks every 1.5 seconds, as a browser does. The lag is from
the commit of a change until a viewer's page shows it. Each change is made at the worst moment, right after the readings
are stored, and alters every open page. Before those changes begin, only the polls make any, for as long again.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import random
import re
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from urllib.parse import urlencode

from benchmarks.cycle import targets
from benchmarks.site import installation
from benchmarks.site.measuring import Browser, against, p95, print_table
from benchmarks.site.viewers import TIMEOUT, WALL_EVERY, commit_change, crowd, overwritten

REFRESH_MS, STOP_MS = 250, 1000
FEW, FEW_LAG, MANY_LAG = 200, 3, 6  # seconds, for up to so many viewers and for more
ARRIVING = 15  # viewers a second
STOPS = 10


@contextlib.contextmanager
def exporters(nodes):
    """Takes the place of the seeded readings."""
    from fleet import config
    from fleet.models import Machine

    processes = multiprocessing.get_context("spawn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cycle, pages = processes.Value("q"), processes.Value("q")
        server = processes.Process(target=targets.serve, args=(listener, nodes + 1, cycle, pages))
        server.start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/gpu[0001-{nodes:04}]/dcgm/metrics"
            Machine.objects.update(gpus=[], gpus_until=None, health_memory={})  # or its cards would count as missing
            values = {"targets": [address], "site": "hpc"}
            config.save_provider("gpus", config.adapter_for("exporter"), values)
            yield cycle
        finally:
            server.kill()


def watch_polls(seconds, cycle):
    """By feed: the polls that succeeded meanwhile. And the errors of those that did not."""
    from fleet.models import Feed

    seen, errors, until = set(), set(), time.monotonic() + seconds
    before = set(Feed.objects.values_list("name", "succeeded_at"))
    while time.monotonic() < until:
        time.sleep(1)
        cycle.value = int(time.time()) // targets.INTERVAL
        for name, succeeded_at, error in Feed.objects.values_list("name", "succeeded_at", "error"):
            seen.add((name, succeeded_at))
            errors |= {error} - {""}
    return Counter(name for name, _ in seen - before), errors


def stop_jobs(port, slurm):
    """Ms from each click on the dialog's button to the request's arrival. The clicks span a whole round of polls."""
    from benchmarks.site.seeding import signed_in
    from jobs.models import Job

    token = "a" * 32
    browser, clicks = Browser(port, Cookie=f"{signed_in('operator', 'operator')}; csrftoken={token}"), {}
    headers = {"HX-Request": "true", "X-CSRFToken": token, "Content-Type": "application/x-www-form-urlencoded"}
    for _ in range(STOPS):
        job = Job.objects.filter(state="running").exclude(native_id__in=clicks).first()
        dialog = browser.get(f"/jobs/act/stop/?id={job.pk}", headers).text
        fields = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', dialog)
        clicks[job.native_id] = time.time()
        browser.ask("/jobs/act/stop/", headers, urlencode([*fields, ("reason", "benchmark")]))
        time.sleep(targets.INTERVAL / STOPS)
    until = time.monotonic() + 30
    while len(slurm.stops()) < STOPS and time.monotonic() < until:
        time.sleep(0.5)
    arrived = slurm.stops()
    too_late = set(Job.objects.filter(native_id__in=clicks, state="succeeded").values_list("native_id", flat=True))
    return [1000 * (arrived.get(name, float("inf")) - at) for name, at in clicks.items() if name not in too_late]


def make_changes(viewers, over):
    """By number: when each change was committed, and whom it may never have reached."""
    from django.db import connection

    from fleet.models import ChangeCounter

    commits, excused, stored = [], [], ChangeCounter.current().get("metrics")
    with contextlib.closing(connection):
        while not over.wait(0.05):
            if stored != (stored := ChangeCounter.current().get("metrics")) and not _just_made(commits):
                excused += [overwritten(len(excused), viewers)] if commits else []
                commits.append(commit_change(len(commits), viewers))
        time.sleep(max(0, commits[-1] + TIMEOUT - time.monotonic()))
        return list(zip(commits, [*excused, overwritten(len(excused), viewers)], strict=True))


def _just_made(commits):
    """One cycle of readings can take several commits."""
    return commits and time.monotonic() - commits[-1] < targets.INTERVAL / 2


def open_pages(port, over):
    """Ms for each page that someone opens meanwhile, one a second."""
    from django.db import connection

    from benchmarks.site.seeding import signed_in

    with contextlib.closing(connection):
        browser, times = Browser(port, Cookie=signed_in("user001", "researcher")), []
    for path in itertools.cycle(("/", "/jobs/", "/jobs/?mine=1", "/nodes/", "/find/", "/quotas/")):
        times.append(browser.get(path).ms)
        if over.wait(1):
            break
    return times


async def watch(port, viewers, arriving, over):
    tasks = [asyncio.create_task(viewer.watch(port, random.uniform(0, arriving))) for viewer in viewers]
    await asyncio.to_thread(over.wait)
    for task in tasks:
        if task.done():
            task.result()


def lag_rows(viewers, changes):
    lags = defaultdict(list)
    for number, (committed, excused) in enumerate(changes):
        for viewer in viewers:
            lag = viewer.arrivals.get(number, float("inf")) - committed
            if viewer.marks and (viewer not in excused or lag < TIMEOUT / 2):
                lags[re.sub(r"/\d+/|(?<=^/wall)/.*", "/…/", viewer.path)].append(lag)
    every = [lag for found in lags.values() for lag in found]
    title = f"Commit to viewer, p95 of {len(every):,} arrivals of {len(changes)} changes (median {median(every):.1f} s)"
    yield against(title, p95(every), FEW_LAG if len(viewers) <= FEW else MANY_LAG, "s")
    for view, found in sorted(lags.items()):
        yield f"At `{view}`: p95, and the slowest", f"{p95(found):.1f} s, {max(found):.1f} s", "", ""


def timed(what, times, viewers):
    title = f"{what}, p95 (median {median(times):.0f} ms)"
    return against(title, p95(times), REFRESH_MS, "ms") if viewers <= FEW else (title, f"{p95(times):,.0f} ms", "", "")


def measure(port, slurm, cycle, options):
    from fleet.models import Feed

    viewers, arriving = list(crowd(options.viewers)), max(10, options.viewers / ARRIVING)
    measured, over = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        try:
            watching = pool.submit(asyncio.run, watch(port, viewers, arriving, over))
            watch_polls(arriving + 5, cycle)
            began, asked_before = time.monotonic(), Counter(slurm.requests())
            opening = pool.submit(open_pages, port, measured)
            polls, poll_errors = watch_polls(options.seconds, cycle)
            changed_from, changing = time.monotonic(), pool.submit(make_changes, viewers, measured)
            more_polls, more_errors = watch_polls(options.seconds, cycle)
            asked, ended = Counter(slurm.requests()) - asked_before, time.monotonic()
            measured.set()
            changes, opened = changing.result(), opening.result()
            stops = stop_jobs(port, slurm)  # apart, since each makes a poll, and at each the simulated cluster moves on
        finally:
            measured.set()
            over.set()
    watching.result()
    every = [sample for viewer in viewers for sample in viewer.samples]
    statuses = [sample.status for sample in every if began <= sample.began <= ended]
    by_polls = [sample.ms for sample in every if began <= sample.began < changed_from]
    by_changes = [sample.ms for sample in every if changed_from <= sample.began <= ended]
    polls, poll_errors = polls + more_polls, poll_errors | more_errors
    outcomes = asked.pop("GET slurmdb/job", 0)  # polls ask this once for each job that leaves the listing
    # No poll asks for another route twice, and none comes more often than that of the jobs.
    due = {feed.name: int((ended - began) // feed.interval) + 1 for feed in Feed.objects.filter(provider__name="hpc")}
    asked["GET slurm/partitions"] -= due["quotas"]  # the one route that two feeds read
    beyond = {route: count - due["jobs"] for route, count in asked.items() if count > due["jobs"]}
    errors = sum(status not in (200, 204) for _, _, status in every)
    done = ", ".join(f"{count} of {name}" for name, count in sorted(polls.items())) or "none"
    return [
        *lag_rows(viewers, changes),
        against(f"Errors in {len(every):,} requests", errors, 0, "errors"),
        ("The slowest refresh", f"{max(sample.ms for sample in every):,.0f} ms", "", ""),
        timed("Opening a page", opened, len(viewers)),
        timed("Refresh during polls", by_polls, len(viewers)),
        ("Refresh while every page is changed as well, p95", f"{p95(by_changes):,.0f} ms", "", ""),
        ("Refreshes with a body", f"{statuses.count(200):,} of {len(statuses):,}", "", ""),
        against(f"Requests to Slurm beyond its schedule {' '.join(beyond)}".strip(), sum(beyond.values()), 0, "more"),
        ("Polls meanwhile", f"{done}; they asked for the outcomes of {outcomes} jobs", "", ""),
        against(f"Failed polls {' '.join(poll_errors)}".strip(), len(poll_errors), 0, "errors"),
        against(f"Stop to Slurm, slowest of {len(stops)} (median {median(stops):,.0f} ms)", max(stops), STOP_MS, "ms"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installation.add_options(parser)
    parser.add_argument("--viewers", type=int, default=200, help=f"one in {WALL_EVERY} is a wall")
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    nodes = installation.SIZES[options.size].nodes
    with installation.seeded(options) as slurm, exporters(nodes) as cycle, installation.serving("up") as port:
        rows = measure(port, slurm, cycle, options)
    print_table(f"{installation.heading(options)}; {options.viewers} viewers and walls", rows)


if __name__ == "__main__":
    main()
