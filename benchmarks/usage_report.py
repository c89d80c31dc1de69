"""Times one-year usage reports, from request to reply: `python -m benchmarks.usage_report [ENDED_JOBS]`.

It fills the empty database that GPUDECK_HOME or DATABASE_URL names, and reuses it when run again.
There is one live job for every 50 ended ones.
"""

import os
import random
import sys
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from statistics import median

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "dashboard.settings"
django.setup()

from django.core.management import call_command  # noqa: E402
from django.db import connection, transaction  # noqa: E402
from django.test import Client  # noqa: E402
from django.utils import timezone  # noqa: E402

from dashboard.accounts.models import ApiToken, User  # noqa: E402
from fleet.models import Provider  # noqa: E402
from fleet.providers.reports import Holding, JobReport, JobState  # noqa: E402
from jobs.models import Job  # noqa: E402
from jobs.store.feeds import store_jobs  # noqa: E402
from jobs.usage import ledger  # noqa: E402
from jobs.usage.days import milliseconds  # noqa: E402
from jobs.usage.holding import Span  # noqa: E402
from jobs.usage.models import Checkpoint, Entry  # noqa: E402
from jobs.usage.ongoing import renew_checkpoint  # noqa: E402
from jobs.usage.report import GROUPINGS  # noqa: E402
from jobs.usage.runs import Readings, Run  # noqa: E402

YEAR = 365 * 86_400_000
BATCH = 20_000
OWNERS, PROJECTS, MODELS = 500, 40, 4
PROVIDERS = ["bench-a", "bench-b", "bench-c"]
REPEATS = 20
chance = random.Random(7)


def ended(number: int, end: int, providers: list[int]) -> Run:
    owner, model, gpus = chance.randrange(OWNERS), f"model{chance.randrange(MODELS)}", chance.choice([1, 1, 2, 4, 8])
    seconds, wait = int(chance.expovariate(1 / 7200)) + 1, int(chance.expovariate(1 / 1800))
    start, read = end - 1000 * seconds, gpus * seconds
    names = (str(number), str(number), "train", f"user{owner}", f"project{owner % PROJECTS}", model)
    run = Run(10**9 + number, providers[owner % 3], *names, "succeeded", 1, start - 1000 * wait, start, end, wait, [])
    run.spans, run.readings = [Span(start, end, model, gpus)], Readings(read, read / 2, read / 9, read, read / 12)
    return run


def live(number: int, now: datetime) -> JobReport:
    """Two in five run, on two GPUs each."""
    owner = 3 * chance.randrange(OWNERS // 3)
    job = JobReport(native_id=f"live{number}", state=JobState.QUEUED, gpus=2, gpu_model=f"model{number % MODELS}")
    job.owner, job.project = f"user{owner}", f"project{owner % PROJECTS}"
    job.submitted_at = now - timedelta(seconds=chance.randrange(3600, 86_400))
    if number % 5 < 2:
        job.state, job.started_at = JobState.RUNNING, job.submitted_at + timedelta(minutes=30)
        job.holdings = tuple(Holding(f"node{number // 10}", 1, slot, job.gpu_model) for slot in (0, 1))
    return job


def fill(count: int) -> None:
    """The ended jobs go straight into the ledger, as if they had been pruned since."""
    providers = [Provider.objects.create(name=name, kind="slurm", site=name) for name in PROVIDERS]
    now, ids = timezone.now(), [provider.pk for provider in providers]
    first = milliseconds(now) - YEAR
    for begin in range(0, count, BATCH):
        numbers = range(begin, min(count, begin + BATCH))
        with transaction.atomic():
            ledger.replace([], [ended(number, first + YEAR * number // count, ids) for number in numbers])
    with transaction.atomic():
        store_jobs(providers[0], [live(number, now) for number in range(count // 50)], now)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")


def account_for_a_poll() -> None:
    """The ledger's writes for 100 jobs that end at once, which are then undone."""
    providers, now = list(Provider.objects.values_list("pk", flat=True)), milliseconds(timezone.now())
    with transaction.atomic():
        ledger.replace([], [ended(10**9 + number, now, providers) for number in range(100)])
        transaction.set_rollback(True)


def measure(title: str, work: Callable[[], object], repeats: int = REPEATS) -> None:
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        walls.append(1000 * (time.perf_counter() - wall))
        cpus.append(1000 * (time.process_time() - cpu))
    rank = -(-95 * repeats // 100) - 1
    figures = (median(walls), sorted(walls)[rank], median(cpus), sorted(cpus)[rank])
    print(f"{title:<48}" + "".join(f"{figure:>8.0f}" for figure in figures), flush=True)


def main() -> None:
    call_command("migrate", verbosity=0)
    if not Provider.objects.exists():
        fill(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
    elif Provider.objects.exclude(name__in=PROVIDERS).exists():
        sys.exit("This database is in use. Point GPUDECK_HOME or DATABASE_URL at an empty one.")
    user, _ = User.objects.get_or_create(username="bench", defaults={"role": "viewer"})
    client = Client(headers={"Authorization": f"Bearer {ApiToken.issue(user)}", "Host": "localhost"})
    client.force_login(user)
    today = timezone.localdate()
    year = f"from={today - timedelta(days=364)}&to={today}"

    def get(path: str, query: str) -> None:
        reply = client.get(f"{path}?{year}&{query}")
        assert reply.status_code == 200, reply.content

    def checkpoint() -> None:
        Checkpoint.objects.all().delete()
        renew_checkpoint()

    print(f"{connection.vendor}: {Entry.objects.count():,} ended jobs, {Job.objects.count():,} live")
    print(f"{'milliseconds':<48}{'median':>8}{'p95':>8}{'our CPU':>8}{'p95':>8}")
    measure("a worker renews the checkpoint", checkpoint, 2)
    measure("the totals take in 100 ended jobs", account_for_a_poll, 3)
    get("/usage/", "")  # loads the templates
    queries = [*(f"by={by}" for by in GROUPINGS), "by=owner&project=project1", "by=owner&model=model1"]
    for path, query in [*(("/api/v1/usage", query) for query in queries), ("/usage/", "by=owner")]:
        renew_checkpoint()
        measure(f"{path}?{query}", partial(get, path, query))
    Checkpoint.objects.all().delete()
    measure("/api/v1/usage?by=owner, with no worker", partial(get, "/api/v1/usage", "by=owner"), 2)


if __name__ == "__main__":
    main()
