"""CPU time and queries of each step of evaluating alerts, on a troubled fleet.

    .venv/bin/python -m benchmarks.alerts_evaluation [NODES]

Each node has eight GPUs, eight running jobs, two waiting ones and one that has just ended. One in twenty running jobs
is idle under a trial policy, and as many are near their deadline. One in a hundred nodes is down, and as many are hot.
It works in a database of its own: SQLite, or one made on the server that GPUDECK_TEST_DATABASE_URL names.
"""

import os
import sys
import time
from datetime import timedelta

import django


def add_fleet(nodes):
    from django.utils import timezone

    from dashboard.accounts.models import User
    from dashboard.alerts.models import Watch, Watched
    from dashboard.reclaim.models import IndexOrder, Policy
    from fleet import config
    from fleet.models import Feed, Node, Provider
    from fleet.providers.reports import Holding, JobReport, JobState
    from jobs.sync.ingest import store_jobs
    from jobs.usage.models import Budget
    from tests.support.readings import card, store_readings

    slow = {"site": "hpc", "interval": 3600}
    slurm = {"url": "http://127.0.0.1:1", "user": "gpudeck", "same_usernames": True}
    config.save_provider("hpc", config.adapter_for("slurm"), slurm | slow)
    config.save_provider("gpus", config.adapter_for("exporter"), {"targets": []} | slow)
    exporter, cluster = Provider.objects.all()
    now, hour = timezone.now(), timedelta(hours=1)
    slots = [{"index": index, "model": "a100", "state": "allocated"} for index in range(8)]
    Node.objects.bulk_create(
        Node(provider=cluster, name=f"n{n}", state="allocated" if n % 100 else "down", gpus=slots, observed_at=now)
        for n in range(nodes)
    )

    def job(number, state, **fields):
        people = {"owner": f"user{number % 500}", "project": f"project{number % 50}", "submitted_at": now - 4 * hour}
        return JobReport(native_id=f"{state}{number}", state=JobState(state), gpus=1, **people, **fields)

    def running(number):
        held = (Holding(f"n{number // 8}", 1, number % 8),)
        deadline = now + (hour / 4 if number % 20 == 1 else 9 * hour)
        return job(number, "running", holdings=held, started_at=now - 1.6 * hour, deadline=deadline)

    reports = [*map(running, range(8 * nodes)), *(job(number, "queued") for number in range(2 * nodes))]
    reports += [job(n, "succeeded" if n % 5 else "failed", started_at=now - hour, ended_at=now) for n in range(nodes)]
    store_jobs(cluster, reports, now)
    Feed.objects.update(succeeded_at=now)
    cards = {
        f"n{n}": [card(i, 90.0 if (8 * n + i) % 20 else 0.0, temp_c=60.0 if n % 100 else 95.0) for i in range(8)]
        for n in range(nodes)
    }
    for at in (now - 1.5 * hour, now):
        store_readings(exporter, cards, at)
    users = User.objects.bulk_create(User(username=f"user{n}", email=f"user{n}@example.org") for n in range(500))
    Watch.objects.create(user=users[0], model="a100", gpus=8, expires_at=now + hour)
    Budget.objects.bulk_create(Budget(project=f"project{n}", gpu_hours=100) for n in range(10))
    Watched.objects.create(provider=cluster, since=now - hour)
    IndexOrder.objects.create(provider=cluster)
    Policy.objects.create(provider=cluster)


def measure(connection):
    from django.test.utils import CaptureQueriesContext

    from dashboard.alerts.context import EvaluationContext, EvaluationLease
    from dashboard.alerts.evaluation import all_steps

    lease, context, costs = EvaluationLease.take(), EvaluationContext(), {}
    for step in all_steps():
        with CaptureQueriesContext(connection) as queries:
            began = time.process_time()
            step.run(lease, context)
            costs[step.name] = (time.process_time() - began, len(queries))
    lease.release()
    return costs | {"all": tuple(map(sum, zip(*costs.values(), strict=True)))}


def run(connection, nodes):
    from dashboard.alerts import evaluation
    from dashboard.alerts.models import Alert, Evaluator
    from dashboard.reclaim.models import Case

    add_fleet(nodes)
    Evaluator.objects.create(pk=1)
    first, again = measure(connection), measure(connection)
    print(f"{nodes:,} nodes, {Alert.objects.count():,} alerts, {Case.objects.count():,} idle jobs, {connection.vendor}")
    print("| Step | First: CPU s | Queries | Again: CPU s | Queries |\n|---|---|---|---|---|")
    for name, (seconds, queries) in first.items():
        print(f"| {name} | {seconds:.3f} | {queries} | {again[name][0]:.3f} | {again[name][1]} |")
    evaluation.AT_LEAST_EVERY = 10**9
    evaluation.evaluate()
    began = time.process_time()
    for _ in range(100):
        evaluation.evaluate()
    print(f"With nothing due: {10 * (time.process_time() - began):.1f} ms")


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from django.conf import settings
    from django.db import connection

    settings.EMAIL_HOST = "127.0.0.1"  # so that messages are stored; none is sent
    if connection.vendor == "postgresql":
        settings.DATABASES["default"]["TEST"]["NAME"] = "gpudeck_alerts_benchmark"
    before = connection.settings_dict["NAME"]
    connection.creation.create_test_db(verbosity=0, autoclobber=True, serialize=False)
    try:
        run(connection, int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
    finally:
        connection.creation.destroy_test_db(before, verbosity=0)


if __name__ == "__main__":
    main()
