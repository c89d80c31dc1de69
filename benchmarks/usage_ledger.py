"""A year of ended jobs in the usage ledger. Needs Django.

The ledger's own code would take a quarter of an hour over a million. So it splits one week, and that week repeats.
The totals are what the ledger would have written. The entries, whose contents no timed report reads, are copies.
"""

import random
from collections import defaultdict
from datetime import date

import msgspec
from django.db import connection, transaction

from fleet.db import fingerprint
from jobs.usage.ledger import CUTS, repack, split, summed
from jobs.usage.models import Entry, Total
from jobs.usage.periods import midnight, month_of
from jobs.usage.runs import Readings, Run, Span

DAYS, WEEK = 365, 7
OWNERS, PROJECTS, MODELS = 500, 40, 4
FIRST_ID = 10**9  # above those of real attempts
ZONE = "UTC"
chance = random.Random(7)


def ended(number, end, providers):
    owner, model, gpus = chance.randrange(OWNERS), f"model{chance.randrange(MODELS)}", chance.choice([1, 1, 2, 4, 8])
    seconds, wait = int(chance.expovariate(1 / 7200)) + 1, int(chance.expovariate(1 / 1800))
    start, read = end - 1000 * seconds, gpus * seconds
    names = (str(number), str(number), "train", f"user{owner}", f"project{owner % PROJECTS}", model)
    provider = providers[owner % len(providers)]
    run = Run(FIRST_ID + number, provider, *names, "succeeded", 1, start - 1000 * wait, start, end, wait, [])
    run.spans, run.readings = [Span(start, end, model, gpus)], Readings(read, read / 2, read / 9, read, read / 12)
    return run


@transaction.atomic
def add_year(count, providers, today):
    """At least `count` jobs, up to the end of `today`."""
    first, weekly = today.toordinal() - DAYS + 1, WEEK * -(-count // DAYS)
    begin, length = midnight(first, ZONE), WEEK * 86_400_000
    runs = [ended(number, begin + length * number // weekly, providers) for number in range(weekly)]
    week = [(run, split(run, ZONE)) for run in runs]
    columns = ("key", "cut", "monthly", "start", "provider_id", "owner", "project", "model", "figures", "waits")
    _insert(Total, columns, _totals(week, first))
    columns = ("id", "provider_id", "identity", "run", "zone", "parts", "first_day", "last_day", "written_at")
    _insert(Entry, columns, _entries(week, first, weekly // WEEK * DAYS))


def _totals(week, first):
    alike = [defaultdict(list) for _ in range(WEEK)]
    for run, parts in week:
        for part in parts:
            names = {"owner": run.owner, "project": run.project, "model": part.model}
            for cut, apart in CUTS.items():
                key = (cut, run.provider, *(value * (name in apart) for name, value in names.items()))
                alike[(part.day - first) % WEEK][key].append(part)
    weekdays = [{key: _sum_of(parts) for key, parts in found.items()} for found in alike]
    month = defaultdict(lambda: ([], []))
    for day in range(first, first + DAYS):
        stretch = chance.uniform(0.7, 1.3)  # so that the same waits do not come back each week
        for key, (figures, waits) in weekdays[(day - first) % WEEK].items():
            stretched = [int(wait * stretch) for wait in waits]
            month[key][0].append(figures)
            month[key][1].extend(stretched)
            yield _total(key, 0, day, figures, stretched)
        if month_of(day + 1) != month_of(day) or day + 1 == first + DAYS:
            yield from (_total(key, 1, month_of(day), summed(items), waits) for key, (items, waits) in month.items())
            month.clear()


def _sum_of(parts):
    return summed([part.figures for part in parts]), [part.wait for part in parts if part.wait is not None]


def _total(key, monthly, start, figures, waits):
    whole = (key[0], monthly, start, *key[1:])
    return fingerprint(whole), *whole, msgspec.json.encode(figures), repack(b"", waits, ())


def _entries(week, first, count):
    encoded = [(run.provider, msgspec.json.encode(run), msgspec.json.encode(parts)) for run, parts in week]
    days = [str(date.fromordinal(first + day)) for day in range(DAYS)]
    for number in range(count):
        (provider, run, parts), day = encoded[number % len(week)], days[DAYS * number // count]
        yield FIRST_ID + number, provider, number, run, ZONE, parts, day, day, f"{day} 00:00:00"


def _insert(model, columns, rows):
    into = f"{model._meta.db_table} ({', '.join(map(connection.ops.quote_name, columns))})"
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.executemany(f"INSERT INTO {into} VALUES ({', '.join(['%s'] * len(columns))})", rows)
            return
        cursor.execute("SET LOCAL session_replication_role = replica")  # no check of each row's provider
        with cursor.copy(f"COPY {into} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
