"""DOM nodes and JavaScript heap of a wall, in Chromium, over refreshes that each bring a changed picture.

    .venv/bin/python -m benchmarks.wall_memory [REFRESHES] [GPUS]

It runs the real application on a database of its own, and exits with 1 if either figure grows.
"""

import os
import sys
from contextlib import closing

import django
from playwright.sync_api import sync_playwright

WARM_UP = 100
SAMPLES = 8
NODE_SLACK = 50
HEAP_SLACK = 300_000  # bytes: 150 leaked by each of 2,000 refreshes would pass it

# Each picture replaces the last, so each change of the frame's children is one changed refresh.
DRIVE = """(count) => new Promise((done) => {
  const ask = () => setTimeout(() => dispatchEvent(new Event("online")));
  const observer = new MutationObserver(() => (--count ? ask() : done(observer.disconnect())));
  observer.observe(document.getElementById("frame"), { childList: true });
  ask();
})"""


def changing_fleet(gpus):
    """Returns what changes it before each request: a job's name, and the GPUs that are free on one node."""
    from fleet.models import ChangeCounter, Node
    from jobs.models import Job
    from tests.dashboard.wall.fleets import make_fleet

    make_fleet(gpus).feeds.update(interval=86_400)
    node, job = Node.objects.earliest("pk"), Job.objects.filter(state="running").earliest("pk")
    numbers = iter(range(10**9))

    def change(environ):
        number = next(numbers)
        node.gpus = [gpu | {"state": "free" if number >> gpu["index"] & 1 else "allocated"} for gpu in node.gpus]
        node.save(update_fields=["gpus"])
        Job.objects.filter(pk=job.pk).update(name=f"run-{number}")
        ChangeCounter.bump("nodes")

    return change


def sample(tools):
    for _ in range(3):  # DOM nodes can take more than one collection to go
        tools.send("HeapProfiler.collectGarbage")
    counters = tools.send("Memory.getDOMCounters")
    return counters["nodes"], counters["jsEventListeners"], tools.send("Runtime.getHeapUsage")["usedSize"]


def run(refreshes, gpus):
    from dashboard.wall.models import Display
    from tests.support.browser import launch
    from tests.support.live_server import LiveServer

    change, path, samples = changing_fleet(gpus), Display.add("Benchmark", rotate_seconds=5), []
    with closing(LiveServer()) as server, sync_playwright() as playwright:
        server.intercept = change
        browser = launch(playwright)
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.goto(server.url + path)
        tools = page.context.new_cdp_session(page)
        print(f"Chromium {browser.version}, {gpus:,} GPUs, after {WARM_UP} refreshes to warm up")
        print("refreshes  DOM nodes  listeners  heap kB")
        for part, count in enumerate([WARM_UP] + [refreshes // SAMPLES] * SAMPLES):
            page.evaluate(DRIVE, count)
            nodes, listeners, heap = sample(tools)
            samples.append((nodes, heap))
            print(f"{part * count:9,}  {nodes:9,}  {listeners:9}  {heap / 1000:7,.0f}", flush=True)
    return samples[-1][0] - samples[0][0] <= NODE_SLACK and samples[-1][1] - samples[0][1] <= HEAP_SLACK


def main():
    os.environ.update(DJANGO_SETTINGS_MODULE="tests.settings", GPUDECK_TEST_DATABASE_URL="")
    django.setup()
    from django.db import connection

    given = [int(argument) for argument in sys.argv[1:]]
    refreshes, gpus = *given, *(2000, 400)[len(given) :]
    if refreshes < SAMPLES or gpus < 4:
        sys.exit(f"Give at least {SAMPLES} refreshes and 4 GPUs.")
    connection.creation.create_test_db(verbosity=0, autoclobber=True, serialize=False)
    if not run(refreshes, gpus):
        sys.exit("It grew.")


if __name__ == "__main__":
    main()
