"""Fills an empty installation. What is live comes through the real adapter and stores. Needs Django."""

import random
import time
from datetime import timedelta

from django.conf import settings
from django.db import connection, transaction
from django.test import Client
from django.utils import timezone

from benchmarks.simulated_slurm.accounts import department_of
from benchmarks.simulated_slurm.records import GPUS_PER_NODE, LAB_SIZE, MODELS, PEOPLE, lab_of, user_name
from benchmarks.site.history import YEAR, add_history
from benchmarks.usage_ledger import add_year, ended
from dashboard.accounts.models import User
from fleet import config
from fleet.metrics import history
from fleet.metrics.frames import machine_frame
from fleet.models import ChangeCounter, Feed, Machine, Node, ProjectSettings, Provider, Series
from fleet.polling.engine import poll
from fleet.projects import rights_changed
from jobs.models import GpuUse
from jobs.queue.outlook import QUEUE_TOPIC
from jobs.queue.worker import update_outlook
from jobs.usage import ledger
from jobs.usage.models import Budget, Price, Statement, StatementLine
from jobs.usage.statements import lines_of
from tests.support.ports import free_port
from tests.support.readings import card, store_readings

LEDGER_SHARE = 100  # the ledger is written by Python, so it gets one ended job in this many
LASTING = 100_000  # seconds
NODE_WITH_HISTORY = "gpu0001"
LEAD = "user012"  # of the first department
RACK_NODES = 16
RESERVATIONS = 20

chance = random.Random(1)


def seed(size, slurm, people=0):
    values = {**slurm.settings, "same_usernames": True, "racks": _racks(size.nodes)}
    config.save_provider("hpc", config.adapter_for("slurm"), values)
    scheduler = Provider.objects.get()
    add_history(scheduler, size.ended, size.nodes, people or PEOPLE)
    if people:
        _add_people(scheduler, size.ended, people)
    else:
        _add_usage(scheduler, size.ended // LEDGER_SHARE)
    for feed in scheduler.feeds.all():
        poll(feed.pk, force=True)
    if errors := list(scheduler.feeds.exclude(error="").values_list("error", flat=True)):
        raise SystemExit(f"The first poll failed: {errors}")
    if people:
        close_months()
    _add_readings()
    _add_reservations(scheduler)
    keep_current()
    update_outlook(scheduler)
    installed = timezone.now() - timedelta(days=365)
    scheduler.node_intervals.update(started_at=installed, models_since=installed)
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("VACUUM ANALYZE")  # as autovacuum would have over the year
            cursor.execute("CHECKPOINT")


def keep_current():
    """Where nothing polls, the data must not turn stale, which would change what pages have to do."""
    Feed.objects.update(succeeded_at=timezone.now(), duration=LASTING)


def as_if_polled():
    """Outdates all that is shared between requests."""
    for topic in ("jobs", "nodes", "metrics", "quotas", "actions", "alerts", QUEUE_TOPIC):
        ChangeCounter.bump(topic)


def signed_in(name, role):
    """The Cookie header of a new session."""
    client = Client()
    client.force_login(User.objects.update_or_create(username=name, defaults={"role": role})[0])
    return f"{settings.SESSION_COOKIE_NAME}={client.cookies[settings.SESSION_COOKIE_NAME].value}"


def _racks(nodes):
    firsts = enumerate(range(1, nodes + 1, RACK_NODES), 1)
    return "\n".join(f"R{rack}: gpu[{first:04}-{first + RACK_NODES - 1:04}]" for rack, first in firsts)


def _add_reservations(provider):
    """Maintenance of every node in two days, and reservations of 24 nodes each, of which some repeat."""
    names, now = list(provider.nodes.order_by("name").values_list("name", flat=True)), timezone.now()

    def add(name, nodes, hours_ahead, **fields):
        start = now + timedelta(hours=hours_ahead)
        provider.reservations.create(
            name=name, nodes=nodes, starts_at=start, ends_at=start + timedelta(hours=8), **fields
        )

    add("upgrade", names, 48, maintenance=True)
    for number in range(RESERVATIONS):
        nodes, repeats = names[number * len(names) // RESERVATIONS :][:24], "" if number % 4 else "daily"
        add(f"course{number}", nodes, 3 + 7 * number, maintenance=False, users=[f"user{number:03}"], repeats=repeats)


def _cards(node):
    """One GPU in twenty is idle, and one node in a hundred has a fault."""
    uses = [chance.randint(30, 100) * ((node + index) % 20 > 0) for index in range(GPUS_PER_NODE)]
    health = {"throttle": 0, "xid": 0, "ecc_uncorrected": 0, "remap_failed": False, "remap_pending": False}
    cards = [card(index, use, uuid=f"GPU-{node:032}-{index}", **health) for index, use in enumerate(uses)]
    cards[0].remap_failed = node % 100 == 99
    return cards


def _add_readings():
    values = {"targets": [f"http://127.0.0.1:{free_port()}/metrics"], "site": "hpc"}
    config.save_provider("gpus", config.adapter_for("exporter"), values)
    exporter, now = Provider.objects.get(name="gpus"), timezone.now()
    interval = exporter.feeds.get().interval
    exporter.feeds.update(interval=LASTING)
    keep_current()
    names = list(Node.objects.order_by("name").values_list("name", flat=True))
    for ago in (30, 0):
        cards = {name: _cards(number) for number, name in enumerate(names)}
        store_readings(exporter, cards, now - timedelta(seconds=ago))
    exporter.feeds.update(interval=interval)
    line = {}
    for step in reversed(range(history.SPARKLINE_POINTS)):
        line = history.advance_sparkline(
            line, now - timedelta(seconds=step * history.SPARKLINE_STEP), chance.randint(30, 100)
        )
    Machine.objects.update(spark=line)
    GpuUse.objects.current().update(spark=line)
    end = int(now.timestamp()) - 60
    times = [*range(end - YEAR, end - 86_400, 3600), *range(end - 86_400, end, interval)]
    frames = [machine_frame(_cards(0), None) for _ in range(100)]
    fleet = {at: [len(names) * GPUS_PER_NODE, chance.uniform(50, 90), chance.uniform(4000, 5000)] for at in times}
    node = {at: chance.choice(frames) for at in times}
    history.record({Series.objects.get(provider=exporter): fleet})
    history.record({Series.objects.get(machine__name=NODE_WITH_HISTORY): node})


def _add_usage(provider, count):
    first, runs = int(time.time()) - YEAR, []
    for number in range(count):
        person, end = chance.randrange(PEOPLE), 1000 * (first + YEAR * number // count)
        runs.append(ended(number, end, provider.pk, user_name(person), lab_of(person, PEOPLE), chance.choice(MODELS)))
    with transaction.atomic():
        ledger.save({}, runs)


def _add_people(provider, count, people):
    """One person in ten has no account. Every lab has a budget, and every department a cost centre."""

    def names(person):
        return user_name(person % people), lab_of(person, people)

    add_year(count, [provider.pk], timezone.localdate() - timedelta(days=1), names)
    accounts = (user_name(person) for person in range(people) if person % 10 != 9)
    User.objects.bulk_create(User(username=name, email=f"{name}@example.org", role="researcher") for name in accounts)
    labs = range(people // LAB_SIZE)
    Budget.objects.bulk_create(Budget(project=lab_of(lab, people), gpu_hours=2000) for lab in labs)
    Price.objects.bulk_create(Price(model=model, per_hour=2, currency="EUR") for model in MODELS)
    for number, name in enumerate(dict.fromkeys(map(department_of, labs))):
        ProjectSettings.objects.create(key=name, name=name, cost_centre=f"4{number:03}")
        Budget.objects.create(project=name, gpu_hours=50_000)
    ProjectSettings.objects.get(key=department_of(0)).leads.create(user=User.objects.get(username=LEAD))
    rights_changed()


def close_months(count=12):
    """Only their lines are stored: listing each month's runs, as a real closing does, would take minutes."""
    months = [timezone.localdate().replace(day=1)]
    for _ in range(count):
        months.insert(0, (months[0] - timedelta(days=1)).replace(day=1))
    for number, month in enumerate(months[:-1], 1):
        lines, about = lines_of(month), {"time_zone": settings.TIME_ZONE, "closed_at": timezone.now()}
        statement = Statement.objects.create(month=month, number=number, closed_by="admin", **about)
        for line in lines:
            line.statement = statement
        StatementLine.objects.bulk_create(lines)
