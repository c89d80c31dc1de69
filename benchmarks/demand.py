"""Times a year of waits, free GPUs and peak memory: `python -m benchmarks.demand [--size S] [--embedded]`."""

import random
from datetime import timedelta

from benchmarks import usage_report
from benchmarks.table import print_table
from benchmarks.usage_report import TARGET_MS, filled, timed

OLDER_RUNS = 20_000
chance = random.Random(7)


def fill(size):
    from django.db import transaction
    from django.utils import timezone

    from benchmarks.usage_ledger import DAYS, MODELS
    from fleet.models import Provider
    from jobs.capacity.demand.free_gpus import Finding, Why
    from jobs.capacity.demand.models import DAY
    from jobs.capacity.demand.recording import add_findings
    from jobs.usage.periods import milliseconds

    usage_report.fill(size)
    now, findings = milliseconds(timezone.now()), [Finding(it, it, why, 3) for it in MODELS for why in list(Why)[:3]]
    with transaction.atomic():
        for pk in Provider.objects.values_list("pk", flat=True):
            add_findings(pk, [(now - DAYS * DAY, now, findings)])


def measure():
    from django.db import transaction
    from django.template import Context, Template
    from django.utils import timezone

    from benchmarks.usage_ledger import DAYS
    from jobs.capacity.demand.queued import queued_by_day
    from jobs.capacity.scope import GROUPINGS, Scope
    from jobs.usage.models import UsageRun
    from jobs.usage.requests import tally_older_runs

    today, parts = timezone.localdate(), Template("{% load demand %}{% demand scope by %}")

    def year():
        return Scope(today - timedelta(days=DAYS - 1 - chance.randrange(31)), today)

    parts.render(Context({"scope": year(), "by": "model"}))  # loads the code and the templates
    for by in GROUPINGS:
        draw = lambda by=by: parts.render(Context({"scope": year(), "by": by}))  # noqa: E731
        yield timed(f"The page's three parts, by {by}", draw, target=TARGET_MS)
    yield timed("Queued GPU time by day", lambda: queued_by_day(year()), target=TARGET_MS)
    with transaction.atomic():
        UsageRun.objects.filter(pk__in=UsageRun.objects.order_by("-pk").values("pk")[:OLDER_RUNS]).update(tallied=None)
        yield timed(f"An upgrade adds up {OLDER_RUNS:,} older runs", tally_older_runs, 1)
        transaction.set_rollback(True)


def main():
    with filled(__doc__, fill) as (size, name):
        print(f"\nA year of demand on {name}: {size.ended:,} ended jobs a year and {size.live:,} live ones\n")
        print_table(("Our CPU", "Median", "p95"), measure())


if __name__ == "__main__":
    main()
