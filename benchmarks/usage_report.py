"""Times usage reports, with no worker running: `python -m benchmarks.usage_report [--size S] [--embedded]`."""

import argparse
import contextlib
import gc
import os
import random
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from importlib import import_module
from itertools import product
from statistics import median

import django

from benchmarks import services
from benchmarks.site.installation import SIZES, add_options
from benchmarks.site.measuring import p95
from benchmarks.table import print_table
from dashboard.cli.startup import YOUNG_OBJECTS

TARGET_MS = 150
REPEATS = 40
chance = random.Random(7)


def live(number, now):
    """Two in five run, on two GPUs each."""
    from benchmarks.usage_ledger import MODELS, OWNERS, PROJECTS, QOS
    from fleet.providers.reports import Holding, JobReport, JobState

    owner = chance.randrange(OWNERS)
    job = JobReport(native_id=f"live{number}", state=JobState.QUEUED, gpus=2, gpu_model=chance.choice(MODELS))
    job.partition, job.qos = job.gpu_model, chance.choice(QOS)
    job.owner, job.project = f"user{owner}", f"project{owner % PROJECTS}"
    job.submitted_at = now - timedelta(seconds=chance.randrange(3600, 3 * 86_400))
    if number % 5 < 2:
        job.state, job.started_at = JobState.RUNNING, job.submitted_at + timedelta(minutes=30)
        job.holdings = tuple(Holding(f"node{number // 10}", 1, slot, job.gpu_model) for slot in (0, 1))
    return job


def plant(providers):
    """Departments with cost centres, and a lead of one. Two owners in three have an account."""
    from benchmarks.usage_ledger import DEPARTMENTS, OWNERS, PROJECTS
    from dashboard.accounts.models import User
    from fleet.models import Identity, ProjectLead, ProjectSettings
    from fleet.projects import rights_changed

    names = {f"department{n}": {"cost_centre": f"CC-{n}"} for n in range(DEPARTMENTS)}
    names |= {f"project{n}": {"parent": f"department{n % DEPARTMENTS}"} for n in range(PROJECTS)}
    stated = ProjectSettings.objects.bulk_create(ProjectSettings(key=it, name=it, **names[it]) for it in names)
    users = {n: User(username=f"user{n}", role="researcher") for n in range(OWNERS) if n % 3}
    User.objects.bulk_create(users.values())
    links = ((it, user) for n, user in users.items() for it in {providers[0], providers[n % len(providers)]})
    Identity.objects.bulk_create(Identity(provider=it, user=user, username=user.username) for it, user in links)
    ProjectLead.objects.create(project=stated[1], user=users[1])
    rights_changed()


def fill(size):
    from django.core.management import call_command
    from django.db import connection, transaction
    from django.utils import timezone

    from benchmarks.usage_ledger import MODELS, add_year
    from fleet.db import chunks
    from fleet.models import Feed, Provider
    from jobs.models import Attempt, GpuUse
    from jobs.sync.ingest import store_jobs
    from jobs.usage import ledger
    from jobs.usage.models import Price

    call_command("migrate", verbosity=0)
    providers = [Provider.objects.create(name=name, kind="slurm", site=name) for name in ("north", "south", "west")]
    Price.objects.bulk_create(Price(model=name, per_hour=n + 1, currency="EUR") for n, name in enumerate(MODELS))
    now = timezone.now()
    add_year(size.ended, [provider.pk for provider in providers], now.date())
    with transaction.atomic():
        store_jobs(providers[0], [live(number, now) for number in range(size.live)], now)
        summary = {"node": "n", "index": 0, "machine": 1, "seconds": 1500, "util_seconds": 90_000, "energy_wh": 99}
        running = list(Attempt.objects.exclude(started_at=None).values_list("pk", flat=True))
        GpuUse.objects.bulk_create((GpuUse(attempt_id=pk, gpus=[summary]) for pk in running), 1000)
        for some in chunks(running):
            ledger.meter(some)
    plant(providers)
    polled = {"succeeded_at": now, "due_at": now, "job_kinds": ["batch"]}
    Feed.objects.bulk_create(Feed(provider=provider, name="jobs", interval=3600, **polled) for provider in providers)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE" if connection.vendor == "postgresql" else "ANALYZE")


def timed(title, work, repeats=REPEATS, target=None):
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        walls.append(1000 * (time.perf_counter() - wall))
        cpus.append(1000 * (time.process_time() - cpu))
    figures = (f"{figure:,.0f} ms" for figure in (median(cpus), median(walls), p95(walls)))
    return title, *figures, f"p95 {target} ms" if target else "", target and p95(walls) <= target


def measure():
    from django.db import transaction
    from django.test import Client, override_settings
    from django.utils import timezone

    from benchmarks.usage_ledger import YEAR, any_ended
    from dashboard.accounts.models import ApiToken, User
    from fleet.models import Provider
    from jobs.usage import ledger
    from jobs.usage.periods import milliseconds
    from jobs.usage.selections import GROUPINGS

    def client_of(name):
        user, _ = User.objects.get_or_create(username=name, defaults={"role": "viewer"})
        client = Client(headers={"Authorization": f"Bearer {ApiToken.issue(user)}", "Host": "localhost"})
        client.force_login(user)
        return client

    today, providers = timezone.localdate(), list(Provider.objects.values_list("pk", flat=True))

    def get(client, address, days):
        """So many days or a little more up to today, from any day of a month: odd days cost more than whole months."""
        first = today - timedelta(days=days - 1 + chance.randrange(31))
        reply = client.get(f"{address}&from={first}&to={today}")
        if reply.status_code != 200:
            raise SystemExit(f"{address} answered {reply.status_code}.")

    @transaction.atomic
    def account():
        now = milliseconds(timezone.now())
        ledger.save({}, [any_ended(10**9 + number, now, providers) for number in range(100)])
        transaction.set_rollback(True)

    def times(who, client, addresses):
        for address, (period, days) in product(addresses, {"a month": 1, "a year": YEAR}.items()):
            (work := partial(get, client, address, days))()  # loads the code and the templates
            yield timed(f"`{address}`, {period}{who}", work, target=TARGET_MS)

    pages = [f"/usage/?by={by}" for by in ("owner", "tree", "day")]
    queries = [*(f"by={by}" for by in GROUPINGS), "by=owner&project=department1", "by=owner&model=H100"]
    yield from times("", client_of("bench"), [*pages, *(f"/api/v1/usage?{query}" for query in queries)])
    with override_settings(PRIVATE_JOBS=True):
        yield from times(", as a lead under privacy", client_of("user1"), pages)
    yield timed("The totals take in 100 ended jobs", account, 3)


@contextlib.contextmanager
def filled(description, fill):
    """Sets Django up on the database that the command line asks for. Gives the size and that database's name."""
    parser = argparse.ArgumentParser(description=description)
    add_options(parser)
    options, began = parser.parse_args(), time.monotonic()
    size = SIZES[options.size]
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpudeck-bench-"))
        urls = []
        if not options.embedded:
            database = stack.enter_context(services.postgres(shared_buffers="2GB", max_wal_size="8GB"))
            urls = [database.url, stack.enter_context(services.redis_server()).url]
        environment = services.environment(home, *urls)
        os.environ.clear()
        os.environ.update(environment)
        django.setup()
        fill(size)
        import_module("dashboard.urls")
        gc.freeze()  # as the web server does
        gc.set_threshold(YOUNG_OBJECTS)
        print(f"Filled in {time.monotonic() - began:.0f} s.", file=sys.stderr)
        yield size, "SQLite" if options.embedded else "PostgreSQL"


def main():
    with filled(__doc__, fill) as (size, name):
        jobs = f"{size.ended:,} ended jobs a year and {size.live:,} live ones, of 5,000 people in 500 projects"
        print(f"\nUsage reports on {name}: {jobs}\n")
        print_table(("Our CPU", "Median", "p95"), measure())


if __name__ == "__main__":
    main()
