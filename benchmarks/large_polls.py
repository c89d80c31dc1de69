"""Stops and pages while `gpudeck up` stores very large polls.

    .venv/bin/python -m benchmarks.large_polls [--size medium] [--embedded] [--ended 100000] [--tasks 50000]

Ended jobs are imported from one reply. Then the tasks of an array all start, and then they all end. Meanwhile an
operator stops a job every two seconds, pages and /healthz are asked for in turn, and a writer takes the lock that
polls take. How long that writer waits shows the longest transaction.
"""

import argparse
import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.site import installation
from benchmarks.site.measuring import Browser, against, print_table

STOP_MS, STOP_EVERY = 1000, 2
PAGES = ("/", "/jobs/", "/providers/", "/nodes/")
GIVE_UP_AFTER = 1800  # seconds


def ask(browser, path, body=None):
    """The status, or 0 without an answer, and the ms that it took."""
    began = time.monotonic()
    try:
        status = browser.ask(path, body=body).status
    except (OSError, http.client.HTTPException):
        browser.link.close()
        status = 0
    return status, 1000 * (time.monotonic() - began)


def keep_asking(browser, paths, over):
    answers = []
    while not over.wait(0.25):
        answers.append(ask(browser, paths[len(answers) % len(paths)]))
    return answers


def keep_locking(over):
    from django.db import connection, transaction

    from fleet.models import Provider

    waits = []
    while not over.wait(0.25):
        began = time.monotonic()
        with transaction.atomic():
            Provider.lock_all()
            waits.append(1000 * (time.monotonic() - began))
    connection.close()
    return waits


def keep_stopping(browser, jobs, over):
    """By job id: when its stop was asked for, and the status of the answer."""
    clicks = {}
    while not over.wait(STOP_EVERY) and jobs:
        pk, name = jobs.pop()
        clicks[name] = time.time(), ask(browser, f"/api/v1/jobs/{pk}/stop", "{}")[0]
    return clicks


def measure(title, is_done, port, slurm, cookie, token, jobs):
    from fleet.models import Feed

    over, began, shown = threading.Event(), time.monotonic(), set()
    operator = Browser(port, Authorization=f"Bearer {token}", **{"Content-Type": "application/json"})
    with ThreadPoolExecutor(4) as pool:
        watchers = [
            pool.submit(keep_asking, Browser(port, Cookie=cookie), PAGES, over),
            pool.submit(keep_asking, Browser(port, Cookie=cookie), ["/healthz"], over),
            pool.submit(keep_locking, over),
            pool.submit(keep_stopping, operator, jobs, over),
        ]
        try:
            while time.monotonic() < began + 2 * STOP_EVERY or not is_done():
                feeds = list(Feed.objects.filter(provider__name="hpc"))
                shown |= {feed.progress.stored for feed in feeds if feed.progress}
                if (
                    errors := [feed.error for feed in feeds if feed.failures]
                ) or time.monotonic() > began + GIVE_UP_AFTER:
                    raise SystemExit(f"{title}: it did not finish. {' '.join(errors)}")
                time.sleep(1)
        finally:
            over.set()
    took, (pages, health, waits, clicks) = time.monotonic() - began, (each.result() for each in watchers)
    until = time.monotonic() + 30
    while not clicks.keys() <= (arrived := slurm.stops()).keys() and time.monotonic() < until:
        time.sleep(0.5)
    stops = [1000 * (arrived.get(name, float("inf")) - at) for name, (at, _) in clicks.items()]
    refused = sum(status != 202 for _, status in clicks.values()) + sum(status != 200 for status, _ in pages + health)

    def slowest(name, times):
        return f"{name}, slowest of {len(times)} (median {median(times):,.0f} ms)"

    rows = [
        ("Stored after", f"{took:.0f} s, with progress shown at {len(shown)} points", "", ""),
        against(slowest("Stop to Slurm", stops), max(stops), STOP_MS, "ms"),
        against("Stops and pages that were refused", refused, 0, "errors"),
    ]
    for name, times in (("Page", [ms for _, ms in pages]), ("/healthz", [ms for _, ms in health]), ("Lock", waits)):
        rows.append((slowest(name, times), f"{max(times):,.0f} ms", "", ""))
    print_table(title, rows)


def run(port, slurm, options):
    from django.utils import timezone

    from benchmarks.site.seeding import signed_in
    from dashboard.accounts.models import ApiToken, User
    from fleet.models import Provider
    from jobs.models import Job

    provider, cookie = Provider.objects.get(name="hpc"), signed_in("operator", "operator")
    jobs = list(Job.objects.filter(state__in=("running", "queued")).order_by("state").values_list("pk", "native_id"))
    given = (port, slurm, cookie, ApiToken.issue(User.objects.get(username="operator")), jobs)
    for path in PAGES:  # the first time loads their code
        Browser(port, Cookie=cookie).get(path)
    while Browser(port).ask("/readyz").status != 200:
        time.sleep(0.5)

    def stored(feed, count, **filters):
        """A feed has a good poll only once all of it is stored. Counting the jobs at each look would be a load."""
        since, feeds = timezone.now(), provider.feeds.filter(name=feed)
        feeds.update(due_at=since, lease="", leased_until=None)
        done, rows = feeds.filter(succeeded_at__gte=since), provider.jobs.filter(**filters)
        return lambda: done.exists() and rows.count() >= count

    slurm.add_history(options.ended)
    provider.feeds.filter(name="history").update(lease="", due_at=None)  # so that no poll moves its position again
    Provider.objects.filter(pk=provider.pk).update(facts=provider.facts | {"history_until": None})
    measure(f"Importing {options.ended:,} ended jobs", stored("history", options.ended, name="past"), *given)
    for state, verb in (("running", "start"), ("succeeded", "end")):
        slurm.set_array(options.tasks, ended=verb == "end")
        is_done = stored("jobs", options.tasks, name="array", state=state)
        measure(f"{options.tasks:,} array tasks {verb} at once", is_done, *given)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installation.add_options(parser)
    parser.set_defaults(size="medium")
    parser.add_argument("--ended", type=int, default=100_000)
    parser.add_argument("--tasks", type=int, default=50_000)
    options = parser.parse_args()
    with installation.seeded(options) as slurm:
        from fleet.models import Feed

        slurm.set_churn(0)  # or a job could end just before its stop
        Feed.objects.exclude(provider__name="hpc").update(due_at=None)  # the seeded exporters do not exist
        with installation.serving("up") as port:
            print(installation.heading(options))
            run(port, slurm, options)


if __name__ == "__main__":
    main()
