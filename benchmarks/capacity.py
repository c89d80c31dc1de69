"""Times the capacity report, with no worker running: `python -m benchmarks.capacity [--size S] [--embedded]`.

The jobs are those of the usage benchmark, and the nodes have the outages and gaps of the reliability benchmark.
"""

import random
import time
from datetime import timedelta
from functools import partial

from benchmarks import demand
from benchmarks.reliability_report import intervals
from benchmarks.table import print_table
from benchmarks.usage_report import TARGET_MS, filled, timed

REPEATS = 20
chance = random.Random(7)


def fill(size):
    from django.db import connection
    from django.utils import timezone

    from benchmarks.usage_ledger import MODELS
    from fleet.db import save_all
    from fleet.models import Feed, NodeInterval, Provider

    demand.fill(size)
    providers, now, rows = list(Provider.objects.all()), timezone.now(), []
    for number in range(size.nodes):
        model = MODELS[number // len(providers) % len(MODELS)]
        for row in intervals(providers[number % len(providers)], f"node{number}", model, now):
            row.partitions = [model]
            rows.append(row)
    save_all(NodeInterval, sorted(rows, key=lambda row: row.started_at))
    Feed.objects.bulk_create(
        Feed(provider=it, name="nodes", interval=3600, succeeded_at=now, due_at=now) for it in providers
    )
    add_readings(size.nodes, providers, MODELS)
    connection.cursor().execute("VACUUM ANALYZE" if connection.vendor == "postgresql" else "ANALYZE")


def add_readings(count, providers, models):
    """A year of energy sums, and each machine's readings of the last hours."""
    import msgspec

    from fleet.db import save_all
    from fleet.metrics.frames import HALF, pack
    from fleet.models import Chunk, Machine, Series
    from jobs.capacity.metering import DAY, HOUR, Cards
    from jobs.capacity.models import EnergyDay, Tariff

    now = int(time.time())
    cards = msgspec.msgpack.encode([Cards((it,), it, [400_000.0] * 24, [1300.0] * 24) for it in models])
    days = range(now - now % DAY - 366 * DAY, now, DAY)
    save_all(EnergyDay, [EnergyDay(provider=it, start=day, cards=cards) for it in providers for day in days])
    figures = {"since": "2000-01-01", "pue": 2, "per_kwh": 1, "currency": "EUR", "co2_g_per_kwh": 300}
    Tariff.objects.bulk_create(Tariff(site=it.site, **figures) for it in providers)
    read = {"site": providers[0].site, "gpus_provider": providers[0]}
    machines = Machine.objects.bulk_create(Machine(key=f"node{n}", name=f"node{n}", **read) for n in range(count))
    series = Series.objects.bulk_create(Series(machine=it) for it in machines)
    for hour in range(now - now % HOUR - 3 * HOUR, now, HOUR):
        data = pack({at: [chance.randrange(400) for _ in range(74)] for at in range(hour, hour + HOUR, 300)}, HALF)
        save_all(Chunk, [Chunk(series=it, step=300, start=hour, data=data) for it in series])


def measure():
    from django.test import Client
    from django.utils import timezone

    from dashboard.accounts.models import ApiToken, User
    from fleet.models import ChangeCounter
    from jobs.capacity import days, metering
    from jobs.capacity.scope import GROUPINGS

    user, _ = User.objects.get_or_create(username="bench", defaults={"role": "viewer"})
    client = Client(headers={"Authorization": f"Bearer {ApiToken.issue(user)}", "Host": "localhost"})
    client.force_login(user)
    today = timezone.localdate()

    def get(address, length=365, changed="providers"):
        """A change of the providers outdates all that is kept."""
        ChangeCounter.bump(changed)
        if (status := client.get(f"{address}&from={today - timedelta(days=length - 1)}").status_code) != 200:
            raise SystemExit(f"{address} answered {status}.")

    yield timed("An upgrade adds up a year", days.add_up_past, 1)
    yield timed("The hourly check of that year", days.add_up_past, 3)
    yield timed("Adding up an hour of power readings", metering.catch_up, 1)
    get("/capacity/?")  # loads the code and the templates
    yield timed("The page for 30 days", partial(get, "/capacity/?", 30), REPEATS, TARGET_MS)
    yield timed("The page for a year", partial(get, "/capacity/?"), REPEATS, TARGET_MS)
    yield timed("That page again, after a poll", partial(get, "/capacity/?", 365, "jobs"), REPEATS, TARGET_MS)
    for by in GROUPINGS:
        yield timed(f"The API for a year, by {by}", partial(get, f"/api/v1/capacity?by={by}"), REPEATS, TARGET_MS)


def main():
    with filled(__doc__, fill) as (size, name):
        print(f"\nCapacity on {name}: {size.nodes:,} nodes, {size.ended:,} jobs a year and {size.live:,} live ones\n")
        print_table(("Our CPU", "Median", "p95"), measure())


if __name__ == "__main__":
    main()
