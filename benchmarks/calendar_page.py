"""How soon the calendar can be used in Chromium, and what that costs.

    .venv/bin/python -m benchmarks.calendar_page [--size small|medium|large] [--embedded]

Every step follows a change, so that nothing shared is left to reuse. Its time runs from the request or the press to the
first frame that shows the result. The server's CPU is that of the web server, the database and Redis together.
The browser's is that of all its processes, which paint without a GPU.
"""

import argparse
import os
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from benchmarks.services import family_cpu_seconds
from benchmarks.site import installation
from benchmarks.site.measuring import print_table
from tests.screenshots import SIZES
from tests.support.browser import launch

ROUNDS = 7
FRAME = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
OPENED = f"""async () => {{
  while (!document.querySelector("#axis span")) await {FRAME};
  await {FRAME};
  return [performance.now(), performance.getEntriesByType("navigation")[0].encodedBodySize];
}}"""
PRESSED = f"""async (control) => {{
  const began = performance.now();
  performance.clearResourceTimings();
  const settled = new Promise(done => document.addEventListener("htmx:after:settle", done, {{once: true}}));
  control.click();
  if (control.matches("button")) await settled;
  await {FRAME};
  return [performance.now() - began, performance.getEntriesByType("resource").at(-1)?.encodedBodySize ?? 0];
}}"""
NO_REFRESHES = """addEventListener("htmx:config:request", (event) => {
  if (event.detail.ctx.sourceEvent?.type === "every") event.preventDefault(); // it would be counted with a step
})"""
STEPS = {
    "Open the calendar": "/calendar/",
    "Open a rack": "[data-group][aria-expanded='false']",
    "Open all racks": ("#toggle-all", "[data-all='open']"),
    "Turn the page": "#next:not([aria-disabled])",
    "Move to later": "#later",
    "Open it by model, for a month": "/calendar/?group=model&span=month",
    "Select all the nodes of a model": ".pick-group",
}


def children():
    """Before the browser starts, they are the web server, the database and Redis."""
    return [int(pid) for listing in Path("/proc/self/task").glob("*/children") for pid in listing.read_text().split()]


def measure(page, url, servers):
    """By step: the milliseconds, the bytes of the reply, and the CPU seconds of the server and of the browser."""
    from benchmarks.site.seeding import as_if_polled

    session, found = page.context.browser.new_browser_cdp_session(), defaultdict(list)

    def server_seconds():
        return sum(map(family_cpu_seconds, servers))

    def browser_seconds():
        return sum(process["cpuTime"] for process in session.send("SystemInfo.getProcessInfo")["processInfo"])

    for _ in range(1 + ROUNDS):
        for title, step in STEPS.items():
            if isinstance(step, tuple):  # its first press is only to make ready
                page.locator(step[0]).evaluate(PRESSED)
                step = step[1]
            if not step.startswith("/") and not page.locator(step).count():  # a small fleet has only one page
                continue
            as_if_polled()
            server, browser = server_seconds(), browser_seconds()
            if step.startswith("/"):
                page.goto(url + step, wait_until="domcontentloaded")
            felt = page.evaluate(OPENED) if step.startswith("/") else page.locator(step).first.evaluate(PRESSED)
            found[title].append((*felt, server_seconds() - server, browser_seconds() - browser))
    return {title: samples[1:] for title, samples in found.items()}  # the first loads templates, scripts and fonts


def rows(port, servers):
    from benchmarks.site.seeding import signed_in

    url, (name, _, value) = f"http://127.0.0.1:{port}", signed_in("user011", "operator").partition("=")
    with sync_playwright() as playwright, closing(launch(playwright)) as browser:
        page = browser.new_page(viewport=dict(zip(("width", "height"), SIZES["laptop"], strict=True)))
        page.context.add_cookies([{"name": name, "value": value, "url": url}])
        page.add_init_script(NO_REFRESHES)
        for title, samples in measure(page, url, servers).items():
            ms, size, server, own = map(median, zip(*samples, strict=True))
            yield [title, *(f"{figure:,.0f}" for figure in (ms, size / 1000, 1000 * server, 1000 * own))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installation.add_options(parser)
    options = parser.parse_args()
    with installation.seeded(options), installation.serving("web") as port:
        from benchmarks.site.seeding import keep_current

        keep_current()
        os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"  # Playwright keeps an event loop running in this thread
        found = list(rows(port, children()))
    columns = [f"Median of {ROUNDS}", "Time, ms", "Reply, kB", "Server's CPU, ms", "Browser's CPU, ms"]
    print_table(installation.heading(options), found, columns)


if __name__ == "__main__":
    main()
