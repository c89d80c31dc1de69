"""CPU time of a worker's whole pass over a long queue, from reading the rows to storing the forecasts.

    .venv/bin/python -m benchmarks.queue_outlook [--nodes 2000] [--waiting 10000] [--past 20000]

The nodes have eight GPUs of one of four models, and jobs of one to eight GPUs fill them all. Every node is in two
partitions, and a tenth are reserved for maintenance. Of the waiting jobs, one in five takes any model, one in twenty is
held and one in a hundred is an array. A hundred of the 500 users are at their quotas. Fifty jobs come between passes.
It works in a database of its own: SQLite, or one made on the server that GPUDECK_TEST_DATABASE_URL names.
"""

import argparse
import os
import time
from random import Random
from statistics import median

import django

from benchmarks.table import print_table
from dashboard.cli.startup import without_garbage_collection

MODELS = ("a100", "h100", "l40s", "v100")
LIMITS = (30, 60, 120, 240, 360, 480, 720, 1440, 2880)
AT_QUOTA = [f"user{n}" for n in range(100)]
TARGET = 2  # CPU s


def quota_key(user):
    return f"qos=normal,user={user}/MaxTRESPerUser"


def add_quotas(cluster):
    from django.db.models import Sum

    from fleet.polling.stores import store_quotas
    from tests.support.scripted import quota

    used = dict(cluster.provider.jobs.filter(state="running").values_list("owner").annotate(Sum("gpus")))
    full = [
        quota(quota_key(user), limit=max(used.get(user, 0), 16), used=used.get(user, 0), members=(user,))
        for user in AT_QUOTA
    ]
    store_quotas(cluster.provider, full, cluster.now)


def waiting_jobs(cluster, jobs, random):
    from fleet.providers.reports import WaitCause, Waiting
    from tests.jobs.queue.cluster import HOUR

    for _ in range(jobs):
        held = random.random() < 0.05
        cause = {"cause": WaitCause.HELD, "held_by": "owner"} if held else {"cause": WaitCause.PRIORITY}
        owner = f"user{random.randrange(500)}"
        yield cluster.report(
            owner=owner,
            waits_on=quota_key(owner) if owner in AT_QUOTA and not held else "",
            partition=random.choice(("gpu", "long")),
            gpu_model=random.choice((*MODELS, "")),
            gpus=random.choice((1, 1, 1, 2, 4, 8, 16)),
            tasks=20 if random.random() < 0.01 else None,
            time_limit=random.choice(LIMITS),
            submitted_at=cluster.now - random.uniform(0, 6) * HOUR,
            estimated_start=cluster.now + random.uniform(1, 48) * HOUR if random.random() < 0.2 else None,
            blocked=held,
            waiting=Waiting(priority=random.randrange(10_000), cpus=random.choice((4, 8, 16)), **cause),
        )


def running_jobs(cluster, nodes, random):
    from fleet.providers.reports import Holding
    from tests.jobs.queue.cluster import MINUTE

    for name, model in nodes.items():
        first = 0
        for size in random.choice(((8,), (4, 4), (4, 2, 1, 1), (2, 2, 2, 2))):
            limit = random.choice(LIMITS)
            start = cluster.now - random.uniform(0, 0.8) * limit * MINUTE
            yield cluster.report(
                state="running",
                owner=f"user{random.randrange(500)}",
                qos="normal",
                gpus=size,
                gpu_model=model,
                holdings=tuple(Holding(name, 1, first + index, model) for index in range(size)),
                time_limit=limit,
                submitted_at=start - random.uniform(0, 300) * MINUTE,
                started_at=start,
                deadline=start + limit * MINUTE,
            )
            first += size


def add_cluster(size, random):
    from fleet import config
    from fleet.models import Provider
    from tests.jobs.queue.cluster import HOUR, Cluster, node, past_jobs

    slurm = {"url": "http://127.0.0.1:1", "user": "gpudeck", "interval": 3600}
    config.save_provider("hpc", config.adapter_for("slurm"), slurm)
    cluster, nodes = Cluster(Provider.objects.get()), {f"n{n}": MODELS[n % 4] for n in range(size.nodes)}
    cluster.add_nodes(*(node(name, model, ("gpu", "long"), gpus=8) for name, model in nodes.items()))
    cluster.reserve(cluster.reservation("maintenance", 20, 28, list(nodes)[: size.nodes // 10]))
    for seed, model in enumerate(MODELS):
        names = [name for name in nodes if nodes[name] == model]
        cluster.store(*past_jobs(size.past // 4, 8 * len(names), cluster.now - HOUR, names, seed, gpu_model=model))
    cluster.store(*running_jobs(cluster, nodes, random), *waiting_jobs(cluster, size.waiting, random))
    add_quotas(cluster)
    return cluster


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def run(connection, size):
    from jobs.queue import learning
    from jobs.queue.models import StoredModel
    from jobs.queue.outlook import outlooks
    from jobs.queue.shared_pools import SharedPools
    from jobs.queue.snapshot import take_snapshot
    from jobs.queue.worker import update_outlooks

    cluster = add_cluster(size, random := Random(1))
    learning.stored_models(SharedPools(snapshot := take_snapshot(cluster.provider)))
    training = max(cpu_seconds(lambda row=row: learning.review(row)) for row in StoredModel.objects.all())
    first, later = cpu_seconds(update_outlooks), []
    for _ in range(3):
        cluster.store(*waiting_jobs(cluster, 50, random))
        cluster.end_rest()
        later.append(cpu_seconds(update_outlooks))
    cluster.end_rest()
    idle = median(cpu_seconds(update_outlooks) for _ in range(51))
    reading = cpu_seconds(outlooks)
    jobs = outlooks()[cluster.provider.pk].jobs.values()
    in_line = [job for job in jobs if job.blocker.in_line]
    forecast = sum(bool(it.forecast and it.forecast.source == "history") for it in in_line)
    if len(jobs) != size.waiting + 150 or forecast < 0.95 * len(in_line):
        raise SystemExit(f"Only {forecast:,} jobs got a forecast from history, so the figures would mean nothing.")
    running = len(snapshot.running)
    print(f"{size.waiting:,} waiting and {running:,} running jobs on {size.nodes:,} nodes, {connection.vendor}")
    print(f"{forecast:,} of the {len(in_line):,} jobs in line got a forecast from history\n")
    print_table(
        ("CPU time",),
        [
            ("The first pass, which stores every first forecast", f"{first:.2f} s", f"{TARGET} s", first <= TARGET),
            ("A later pass (the slowest of 3)", f"{max(later):.2f} s", f"{TARGET} s", max(later) <= TARGET),
            ("A run with nothing to do", f"{1000 * idle:.1f} ms", "", None),
            (f"Training one pool on {size.past // 4:,} past jobs", f"{training:.1f} s", "", None),
            ("A web process reads the outlook, once for each change", f"{1000 * reading:.0f} ms", "", None),
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--past", type=int, default=20_000, help="ended jobs, of all four pools")
    size = parser.parse_args()
    os.environ |= {"DJANGO_SETTINGS_MODULE": "tests.settings", "OPENBLAS_NUM_THREADS": "1"}
    with without_garbage_collection():  # as a worker starts
        django.setup()
    from django.conf import settings
    from django.db import connection

    if connection.vendor == "postgresql":
        settings.DATABASES["default"]["TEST"]["NAME"] = "gpudeck_queue_benchmark"
    before = connection.settings_dict["NAME"]
    connection.creation.create_test_db(verbosity=0, autoclobber=True, serialize=False)
    try:
        run(connection, size)
    finally:
        connection.creation.destroy_test_db(before, verbosity=0)


if __name__ == "__main__":
    main()
