"""How long pages, refreshes and the API's lists take, over HTTP from the real web server with nothing else to do.

    .venv/bin/python -m benchmarks.pages [--size small|medium|large] [--embedded] [--save FILE] [--compare FILE]

Each address is opened by a researcher and by an operator. "First" is the request right after a change, which works out
whatever is then shared; "again" is the next one.
`--compare` takes what `--save` wrote at the medium size.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.site import installation
from benchmarks.site.measuring import Browser, against, p95, print_table, refreshing

PAGE_MS, CHANGED_MS, CHANGED_KB, UNCHANGED_MS, GROWTH = 150, 30, 50, 5, 2
LEAST_SAMPLES = 20  # of each group, so that its p95 is not just its slowest
REFRESHES = 40


def browsers(port, researcher="user007"):
    from benchmarks.site.seeding import signed_in
    from dashboard.accounts.models import ApiToken, User

    found = []
    for name, role in ((researcher, "researcher"), ("user011", "operator")):
        cookie = signed_in(name, role)
        token = ApiToken.issue(User.objects.get(username=name))
        found.append(Browser(port, Cookie=cookie, Authorization=f"Bearer {token}"))
    return found


def refreshes(people):
    """Between two refreshes with changes, a job that is in view is renamed."""
    from benchmarks.site.seeding import as_if_polled
    from jobs.models import Job

    changed, unchanged = [], []
    for browser in people:
        for path in ("/jobs/", "/jobs/?state=running"):
            reply = browser.get(path, refreshing(""))
            in_view = Job.objects.filter(pk=re.search(r'id="job-(\d+)"', reply.text)[1])
            for number in range(REFRESHES // 2):
                in_view.update(name=f"renamed-{len(changed)}")
                as_if_polled()
                reply = browser.get(path, refreshing(reply.headers["X-Live-Version"]))
                changed.append(reply)
                for _ in range(number % 2 * 5):  # each with the last reply's version, as a browser sends it
                    reply = browser.ask(path, refreshing(reply.headers["X-Live-Version"]))
                    unchanged.append(reply)
    unpacked = max(len(reply.text.encode()) for reply in changed) / 1000
    return [
        against("Refresh of the jobs list with changes, median", median(r.ms for r in changed), CHANGED_MS, "ms"),
        against(f"Its size ({unpacked:.0f} kB unpacked)", max(len(r.body) for r in changed) / 1000, CHANGED_KB, "kB"),
        against("Refresh with nothing changed, median", median(r.ms for r in unchanged), UNCHANGED_MS, "ms"),
        against("Its body, median", median(len(r.body) for r in unchanged), 0, "bytes"),
    ]


def page_times(people, groups):
    """By group: [first, again, address] for each sample."""
    from benchmarks.site.seeding import as_if_polled

    times = defaultdict(list)
    for group, paths in groups.items():
        people[0].get(paths[0])  # templates are compiled once in a process's life
        while len(times[group]) < min(LEAST_SAMPLES, 6 * len(paths)):
            for browser, path in ((browser, path) for browser in people for path in paths):
                as_if_polled()
                times[group].append([browser.get(path).ms, browser.get(path).ms, path])
    return times


def page_rows(times, smaller):
    for group, samples in times.items():
        first, again, _ = zip(*samples, strict=True)
        slowest = max(samples)
        row = [group, f"{p95(first):,.0f}", f"{p95(again):,.0f}", "yes" if p95(first) <= PAGE_MS else "NO"]
        if smaller:
            growth = median(first) / median(sample[0] for sample in smaller[group])
            row += [f"{growth:.1f}", "yes" if growth <= GROWTH else "NO"]
        yield [*row, f"{slowest[0]:,.0f} ms: `{slowest[2]}`"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installation.add_options(parser)
    parser.add_argument("--save", type=Path, metavar="FILE")
    parser.add_argument("--compare", type=Path, metavar="FILE")
    options = parser.parse_args()
    smaller = options.compare and json.loads(options.compare.read_text())
    with installation.seeded(options), installation.serving("web") as port:
        from benchmarks.site.addresses import addresses
        from benchmarks.site.seeding import keep_current

        keep_current()
        people = browsers(port)
        rows = refreshes(people)
        times = page_times(people, addresses(installation.SIZES[options.size]))
    every = [sample[0] for samples in times.values() for sample in samples]
    rows.append(against(f"All {len(every):,} first requests, p95", p95(every), PAGE_MS, "ms"))
    print_table(installation.heading(options), rows)
    growth = ["Median first, times medium's", f"At most {GROWTH}"] if smaller else []
    columns = ["", "First", "Again", f"At most {PAGE_MS}", *growth, "Slowest"]
    print_table("p95 in ms", list(page_rows(times, smaller)), columns)
    if options.save:
        options.save.write_text(json.dumps(times))


if __name__ == "__main__":
    main()
