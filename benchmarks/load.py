"""Viewers and walls refreshing, and an operator stopping jobs, while `gpudeck up` polls Slurm and the exporters.

    .venv/bin/python -m benchmarks.load [--size small|medium|large] [--embedded] [--viewers 200] [--seconds 60]

Each viewer has an account and a connection of their own, and asks every two seconds, as a browser does.
"""

import argparse
import contextlib
import http.client
import multiprocessing
import random
import re
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from urllib.parse import urlencode

from benchmarks.cycle import targets
from benchmarks.site import installation
from benchmarks.site.measuring import Browser, against, p95, print_table, refreshing

REFRESH_MS, STOP_MS = 250, 1000
EVERY = 2  # seconds
SETTLING = 15  # seconds in which the viewers arrive
STOPS = 10
WALL_EVERY, OPERATOR_EVERY = 10, 7
VIEWS = ("/", "/jobs/", "/jobs/?mine=1", "/", "/jobs/?state=running", "/nodes/", "job", "/", "/jobs/", "node", "/find/")


class Viewer:
    def __init__(self, port, path, cookie=None):
        """A wall has no cookie."""
        self.browser, self.path, self.is_wall = Browser(port, Cookie=cookie or ""), path, cookie is None
        self.samples = []  # (when, ms, status, seconds since its picture was last known to be current)

    def watch(self, delay, over):
        due, version, current_at = time.monotonic() + delay, None, None
        while not over.wait(max(0, due - time.monotonic())):
            began = time.monotonic()
            due = began + EVERY
            headers = {"X-Wall-Version": version} if self.is_wall else refreshing(version)
            try:
                reply = self.browser.ask(self.path, version and headers)
            except (OSError, http.client.HTTPException):
                self.browser.link.close()
                self.samples.append((began, 1000 * (time.monotonic() - began), 0, 0))
                continue
            if reply.status not in (200, 204):
                self.samples.append((began, reply.ms, reply.status, 0))
                continue
            before = version
            if self.is_wall:
                version = reply.headers["X-Wall-Version"]
            else:
                version = reply.headers["X-Live-Version"] or re.search(r'data-version="([^"]+)"', reply.text)[1]
            if self.is_wall or version != before:  # a deferred refresh gets its own version back
                current_at = began
            self.samples.append((began, reply.ms, reply.status, began - current_at))


def viewers(port, count):
    from benchmarks.site.seeding import signed_in
    from dashboard.wall.models import Display
    from fleet.models import Node
    from jobs.models import Job

    jobs = list(Job.objects.filter(state="running").values_list("pk", flat=True)[:count])
    nodes = list(Node.objects.current().values_list("pk", flat=True))
    for number in range(count):
        if number % WALL_EVERY == 0:
            yield Viewer(port, Display.add(f"wall {number}"))
            continue
        own = {"job": f"/jobs/{jobs[number % len(jobs)]}/", "node": f"/nodes/{nodes[number % len(nodes)]}/"}
        view, role = VIEWS[number % len(VIEWS)], "researcher" if number % OPERATOR_EVERY else "operator"
        yield Viewer(port, own.get(view, view), signed_in(f"user{number:03}", role))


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
    return [1000 * (arrived.get(name, float("inf")) - at) for name, at in clicks.items()]


def measure(port, slurm, cycle, options):
    from fleet.models import Feed

    crowd, over = list(viewers(port, options.viewers)), threading.Event()
    with ThreadPoolExecutor(len(crowd)) as pool:
        try:
            watching = [pool.submit(viewer.watch, random.uniform(0, SETTLING - EVERY), over) for viewer in crowd]
            time.sleep(SETTLING)
            began, asked_before = time.monotonic(), Counter(slurm.requests())
            polls, poll_errors = watch_polls(options.seconds, cycle)
            asked, ended = Counter(slurm.requests()) - asked_before, time.monotonic()
            stops = stop_jobs(port, slurm)
        finally:
            over.set()
    for each in watching:
        each.result()
    every = [sample for viewer in crowd for sample in viewer.samples]
    _, times, statuses, behind = zip(*(sample for sample in every if began <= sample[0] <= ended), strict=True)
    outcomes = asked.pop("GET slurmdb/job", 0)  # polls ask this once for each job that leaves the listing
    # No poll asks for another route twice, and none comes more often than that of the jobs.
    scheduled = int((ended - began) // Feed.objects.get(name="jobs").interval) + 1
    errors = sum(status not in (200, 204) for _, _, status, _ in every)
    done = ", ".join(f"{count} of {name}" for name, count in sorted(polls.items())) or "none"
    return [
        against(f"Errors in {len(every):,} requests", errors, 0, "errors"),
        against(f"Refresh, p95 (median {median(times):.0f} ms)", p95(times), REFRESH_MS, "ms"),
        ("Refreshes with a body", f"{statuses.count(200):,} of {len(times):,}", "", ""),
        ("Refreshes deferred", f"{sum(map(bool, behind)):,}; a page lagged by {max(behind):.0f} s at most", "", ""),
        against("Requests to Slurm beyond its schedule", sum(max(0, n - scheduled) for n in asked.values()), 0, "more"),
        ("Polls meanwhile", f"{done}; they asked for the outcomes of {outcomes} jobs", "", ""),
        against(f"Failed polls {' '.join(poll_errors)}".strip(), len(poll_errors), 0, "errors"),
        against(f"Stop to Slurm, slowest of {STOPS} (median {median(stops):,.0f} ms)", max(stops), STOP_MS, "ms"),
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
