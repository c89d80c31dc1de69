"""A year of ended jobs in the usage ledger. Needs Django.

The ledger's own code would take some minutes over a million. So it splits one week, and that week repeats. The totals
are what the ledger would have written. The runs and their intervals are copies of that week's, moved in time.
"""

import random
from collections import defaultdict

from django.db import connection, transaction

from fleet.db import fingerprint
from jobs.usage import ledger
from jobs.usage.causes import HARDWARE, QUOTA, RESERVATION, change_cause
from jobs.usage.demand import DemandChanges
from jobs.usage.figures import packed
from jobs.usage.models import DemandTotal, Total, UsageInterval, UsageRun
from jobs.usage.periods import midnight, month_of
from jobs.usage.runs import HELD, RECORD, Interval, Run
from jobs.usage.totals import NAMES, Part, joined, split
from jobs.usage.waits import repack

YEAR, WEEK = 365, 7
DAYS = YEAR + 30  # so that a whole year can begin on any day of a month
OWNERS, PROJECTS, DEPARTMENTS = 5000, 500, 10
MODELS = ("a100", "h100", "l40s", "t4")  # each has a partition of its own
CARD_MIB = {"a100": 81_920, "h100": 81_559, "l40s": 46_068, "t4": 15_360}
QOS = ("normal", "normal", "normal", "long")
CUTS = {"provider": (), "owner": NAMES[:1], "project": NAMES[1:2], "model": NAMES[2:], "all": NAMES}
FIRST_ID = 10**9  # above those of real attempts
ZONE = "UTC"
chance = random.Random(7)


def ended(number, end, provider, owner, project, model):
    gpus, qos = chance.choice([1, 1, 2, 4, 8]), chance.choice(QOS)
    length, wait = 1000 * (int(chance.expovariate(1 / 7200)) + 1), 1000 * int(chance.expovariate(1 / 1800))
    start, read, name = end - length, gpus * length, str(number)
    run = Run(FIRST_ID + number, provider, fingerprint(name), name, "batch", name, "train", owner, project)
    run.partition, run.qos, run.model, run.outcome = model, qos, model, "succeeded"
    run.queued = run.eligible = start - wait
    run.started, run.until, run.seen = start, end, end
    run.measured, run.used, run.idle, run.metered, run.energy = read, read // 2, read // 9, read, 83 * read
    run.intervals = [Interval(start, end, HELD, RECORD, owner, project, model, qos, model, gpus, gpus)]
    change_cause(run, chance.choice([HARDWARE, HARDWARE, HARDWARE, QUOTA, RESERVATION]), run.eligible)
    run.nodes, run.time_limit = 1, 60 * (length // 3_600_000 + chance.choice([1, 1, 4, 12]))
    run.card_mib = CARD_MIB[model]
    run.peak_mib, run.peak_shared = round(run.card_mib * chance.random()), False
    return run


def usual_names(person):
    return f"user{person}", f"project{person % PROJECTS}"


def any_ended(number, end, providers, names=usual_names):
    person = chance.randrange(OWNERS)
    return ended(number, end, providers[person % len(providers)], *names(person), chance.choice(MODELS))


@transaction.atomic
def add_year(count, providers, today, names=usual_names):
    """At least `count` jobs in each year, up to the end of `today`. `names` gives a person's owner and project."""
    first, weekly = today.toordinal() - DAYS + 1, WEEK * -(-count // YEAR)
    begin, length = midnight(first, ZONE), WEEK * 86_400_000
    runs = [any_ended(number, begin + length * number // weekly, providers, names) for number in range(weekly)]
    ledger.save({}, runs)
    Total.objects.all().delete()
    if connection.vendor == "postgresql":
        connection.cursor().execute("SET LOCAL session_replication_role = replica")  # no check of each row's keys
    columns = ("key", "cut", "monthly", "start", "provider_id", *NAMES, "keys", "figures", "waits")
    _insert(Total, columns, _totals([(run, split(run, ZONE)) for run in runs], first))
    _repeat_demand(runs, first)
    for model, key in ((UsageRun, "id"), (UsageInterval, "run_id")):
        _repeat_weekly(model, key, weekly, weekly // WEEK * DAYS)


def _repeat_weekly(model, key, weekly, count):
    steps = dict.fromkeys(("queued", "eligible", "started", "since", "until", "seen", "cause_since"), WEEK * 86_400_000)
    steps |= dict.fromkeys(("day", "first_day", "last_day"), WEEK) | {key: weekly, "identity": -1}
    names = [field.column for field in model._meta.fields if field.column == key or not field.primary_key]
    values = ", ".join(f'"{name}" + %(week)s * {steps[name]}' if name in steps else f'"{name}"' for name in names)
    columns, table = ", ".join(f'"{name}"' for name in names), model._meta.db_table
    with connection.cursor() as cursor:
        for week in range(1, -(-count // weekly)):
            last = FIRST_ID + min(weekly, count - week * weekly)
            copies = f"SELECT {values} FROM {table} WHERE {key} < {last}" % {"week": f"CAST({week} AS bigint)"}
            cursor.execute(f"INSERT INTO {table} ({columns}) {copies}")


def _repeat_demand(runs, first):
    week, year = DemandChanges(), DemandChanges()
    for run in runs:
        week.replace(None, run)
    for (provider, day, *names), part in week.sums.items():
        for later in range(first + (day - first) % WEEK, first + DAYS, WEEK):
            whole = year.sums[provider, later, *names]
            whole.waits += part.waits
            for key, amount in part.figures.items():
                whole.figures[key] += amount
    DemandTotal.objects.all().delete()
    year.save()


def _totals(week, first):
    alike = [defaultdict(list) for _ in range(WEEK)]
    for run, parts in week:
        for place, part in parts.items():
            for cut, apart in CUTS.items():
                key = (cut, run.provider, *(getattr(place, name) * (name in apart) for name in NAMES))
                alike[(place.day - first) % WEEK][key].append(part)
    weekdays = [{key: joined(parts) for key, parts in found.items()} for found in alike]
    month = defaultdict(list)
    for day in range(first, first + DAYS):
        stretch = chance.uniform(0.7, 1.3)  # so that the same waits do not come back each week
        for key, part in weekdays[(day - first) % WEEK].items():
            month[key].append(stretched := Part(part.figures, [int(wait * stretch) for wait in part.waits]))
            yield _total(key, 0, day, stretched)
        if month_of(day + 1) != month_of(day) or day + 1 == first + DAYS:
            yield from (_total(key, 1, month_of(day), joined(parts)) for key, parts in month.items())
            month.clear()


def _total(key, monthly, start, part):
    whole = (key[0], monthly, start, *key[1:])
    return fingerprint(whole), *whole, *packed(part.figures), repack(b"", part.waits)


def _insert(model, columns, rows):
    into = f"{model._meta.db_table} ({', '.join(map(connection.ops.quote_name, columns))})"
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.executemany(f"INSERT INTO {into} VALUES ({', '.join(['%s'] * len(columns))})", rows)
            return
        with cursor.copy(f"COPY {into} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
