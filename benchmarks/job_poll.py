"""What a poll of a large Slurm cluster costs, fetched over HTTP and stored in PostgreSQL.

    .venv/bin/python -m benchmarks.job_poll [--jobs 20000] [--nodes 2000] [--ended 1000000] [--rounds 3]

It measures at a tenth of that size, and then at that size. In each round 2% of the jobs change, and every record
differs in fields that gpudeck does not read. The jobs are polled, `json.loads` reads the same reply in another
process, and the nodes are polled. Times are CPU seconds, and medians of the rounds.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path

import httpx
import psycopg

from benchmarks import services
from benchmarks.simulated_slurm import SimulatedSlurm
from benchmarks.table import print_table

JOBS = "jobs_job"
BOOKKEEPING = "fleet_feed"  # its lease and its time of success are written by every poll


@dataclass
class Cost:
    cpu: float
    database_cpu: float
    rows: Counter


@dataclass
class Figures:
    first: Cost | None = None
    restarted: Cost | None = None
    unchanged: Cost | None = None
    all_feeds: Cost | None = None
    jobs: list[Cost] = field(default_factory=list)
    nodes: list[Cost] = field(default_factory=list)
    loads: list[float] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    reply_mb: float = 0
    first_mb: float = 0
    peak_mb: float = 0
    all_feeds_mb: float = 0


def start_worker(environment, settings):
    os.environ.clear()
    os.environ.update(environment)
    from dashboard.cli.startup import start_django

    start_django()
    from django.db import connection

    from dashboard.celery import app
    from fleet import config

    app.loader.import_default_modules()  # so that it is as large as a real worker
    adapter = config.adapter_for("slurm")
    config.save_provider("hpc", adapter, config.validate("hpc", adapter, settings, Path(), {}))
    connection.close()


def poll(*names):
    """Each feed in a thread, as in a worker. The quotas follow the jobs."""
    from django.db import connection

    from fleet.models import Provider
    from fleet.polling import engine, rounds

    def run(leader):
        for feed, downloads in rounds.of(leader, feeds):
            engine.poll(feed.pk, force=True, downloads=downloads)
            feed.refresh_from_db()
            connection.close()
            if feed.error or feed.notices:
                raise RuntimeError(f"The {feed.name} feed says: {feed.error or feed.notices}")

    feeds = Provider.objects.get().feeds.filter(name__in=names)
    leaders = list(feeds.exclude(name="quotas"))
    connection.close()
    began = time.process_time()
    with ThreadPoolExecutor() as threads:
        list(threads.map(run, leaders))
    return time.process_time() - began


def time_loads(url):
    body = httpx.get(url, timeout=120, trust_env=False).content
    began = time.process_time()
    tree = json.loads(body)
    took = time.process_time() - began
    assert tree["jobs"]
    return took, len(body) / 1e6


def another_process(*setup):
    return ProcessPoolExecutor(1, get_context("spawn"), *setup)


def rows_written(database):
    """A backend hands in its statistics as it leaves."""
    others = "SELECT 1 FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    while database.execute(others).fetchone():
        time.sleep(0.02)
    written = "SELECT relname, n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_user_tables WHERE relname <> %s"
    return Counter(dict(database.execute(written, [BOOKKEEPING]).fetchall()))


def add_ended_jobs(database, count):
    """Copies of one that has ended, each with an attempt and an allocation, under ids below those in use."""
    job, attempt = database.execute("SELECT job_id, id FROM jobs_attempt WHERE ended_at IS NOT NULL").fetchone()
    earlier = {name: f"{name} - n * interval '30 s'" for name in ("started_at", "ended_at")}
    ids = {"id": "-n", "job_id": "-n", "attempt_id": "-n", "native_id": "n::text", "listed": "false"}
    for table, original in ((JOBS, f"id = {job}"), ("jobs_attempt", f"id = {attempt}"), ("jobs_allocation", "")):
        original = original or f"id = (SELECT min(id) FROM {table} WHERE attempt_id = {attempt})"
        columns = [column.name for column in database.execute(f"SELECT * FROM {table} LIMIT 0").description]
        values = ", ".join((earlier | ids).get(name, f'"{name}"') for name in columns)
        indexes = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = %s AND indexdef NOT LIKE '%%UNIQUE%%'"
        indexes = database.execute(indexes, [table]).fetchall()
        for name, _ in indexes:  # building them afterwards is quicker
            database.execute(f'DROP INDEX "{name}"')
        database.execute("SET session_replication_role = replica")  # no checks of foreign keys
        database.execute(
            f"INSERT INTO {table} SELECT {values} FROM {table}, generate_series(1, {count}) n WHERE {original}"
        )
        for _, definition in indexes:
            database.execute(definition)
    database.execute("VACUUM ANALYZE")
    database.execute("CHECKPOINT")
    database.execute("SELECT pg_stat_force_next_flush()")


def measure(jobs, nodes, ended, rounds):
    figures = Figures()
    with (
        services.postgres(max_wal_size="4GB") as postgres,
        psycopg.connect(postgres.url, autocommit=True) as database,
        SimulatedSlurm(jobs, nodes) as slurm,
        tempfile.TemporaryDirectory(prefix="gpudeck-bench-") as home,
    ):
        setup = (start_worker, (services.environment(home, postgres.url), slurm.settings))

        def cost(worker, *feeds):
            rows, database_cpu = rows_written(database), services.family_cpu_seconds(postgres.pid)
            cpu = worker.submit(poll, *feeds).result()
            rows = rows_written(database) - rows
            return Cost(cpu, services.family_cpu_seconds(postgres.pid) - database_cpu, rows)

        with another_process(*setup) as worker:
            pid = worker.submit(os.getpid).result()
            cost(worker, "nodes")
            figures.first = cost(worker, "jobs")
            figures.first_mb = services.peak_mb(pid)
        add_ended_jobs(database, ended)
        with another_process(*setup) as worker, another_process() as reference:
            pid = worker.submit(os.getpid).result()
            figures.restarted = cost(worker, "jobs")
            cost(worker, "nodes")
            for _ in range(rounds):
                figures.jobs.append(cost(worker, "jobs"))
                figures.changed.append(len(slurm.changed()))
                loads, figures.reply_mb = reference.submit(time_loads, slurm.replay_url).result()
                figures.loads.append(loads)
                figures.nodes.append(cost(worker, "nodes"))
            slurm.set_churn(0)
            figures.unchanged = cost(worker, "jobs")
            figures.peak_mb = services.peak_mb(pid)
            figures.all_feeds = cost(worker, "jobs", "nodes", "history", "quotas")
            figures.all_feeds_mb = services.peak_mb(pid)
    return figures


def median(costs, name="cpu"):
    return statistics.median(getattr(cost, name) for cost in costs)


def ratio(figures):
    return statistics.median(cost.cpu / loads for cost, loads in zip(figures.jobs, figures.loads, strict=True))


def job_rows(figures):
    return sum(cost.rows[JOBS] for cost in figures.jobs), sum(figures.changed)


def both(*costs):
    return f"{median(costs):.2f} s ({median(costs, 'database_cpu'):.2f} s)"


def report(small, large, jobs):
    def row(name, show, target="", met=None):
        return name, show(small), show(large), target, met

    def growth(name, value):
        times = value(large) / value(small)
        return f"Growth of {name}", "", f"{times:.1f} times", "at most 12", times <= 12

    print_table(
        (f"{jobs // 10:,} jobs", f"{jobs:,} jobs"),
        [
            row("Reply", lambda it: f"{it.reply_mb:.0f} MB"),
            row("`json.loads` of it", lambda it: f"{statistics.median(it.loads):.2f} s"),
            row("Job poll, 2% changed (database)", lambda it: both(*it.jobs)),
            row("As a share of `json.loads`", lambda it: f"{ratio(it):.2f}", "at most 0.4", ratio(large) <= 0.4),
            row("Peak memory", lambda it: f"{it.peak_mb:.0f} MB", "450 MB", large.peak_mb <= 450),
            row(
                "Job rows written / jobs changed, all rounds",
                lambda it: "{:,} / {:,}".format(*job_rows(it)),
                "the same",
                job_rows(large)[0] == job_rows(large)[1],
            ),
            row("Rows written in all tables, one poll", lambda it: f"{it.jobs[-1].rows.total():,}"),
            row("Job poll, none changed (database)", lambda it: both(it.unchanged)),
            row("Rows that it writes", lambda it: f"{it.unchanged.rows.total():,}", "0", not large.unchanged.rows),
            row("Job poll after a restart (database)", lambda it: both(it.restarted)),
            row("First job poll ever (database)", lambda it: both(it.first), "5 s", large.first.cpu <= 5),
            row("Its peak memory", lambda it: f"{it.first_mb:.0f} MB"),
            row("Node poll (database)", lambda it: both(*it.nodes)),
            row("All four feeds at once (database)", lambda it: f"{both(it.all_feeds)}, {it.all_feeds_mb:.0f} MB"),
            growth("the job poll", lambda it: median(it.jobs)),
            growth("the node poll", lambda it: median(it.nodes)),
            growth("peak memory", lambda it: it.peak_mb),
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in (("jobs", 20_000), ("nodes", 2_000), ("ended", 1_000_000), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    if size.jobs < 2_000 or size.nodes < 200 or size.ended < 0 or size.rounds < 1:
        parser.error("give at least 2,000 jobs, 200 nodes and 1 round.")
    small = measure(size.jobs // 10, size.nodes // 10, size.ended // 10, size.rounds)
    report(small, measure(size.jobs, size.nodes, size.ended, size.rounds), size.jobs)


if __name__ == "__main__":
    main()
