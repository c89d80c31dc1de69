"""Times a what-if from its question to its stored answer: `python -m benchmarks.replay_speed [--size S] [--embedded]`.

The year is congested, every node has outages, and a fifth of the jobs can use either of two models. The ledger's waits
are those of our own scheduler at its largest slack, so that all policies are tried and both fleets are replayed.
"""

import resource
import time
from datetime import timedelta

import numpy as np

from benchmarks.reliability_report import intervals
from benchmarks.table import print_table
from benchmarks.usage_report import filled

TARGET_SECONDS, LOAD, YEAR = 60, 0.84, 365 * 86_400
MODELS = ("h100", "a100")
SIZES = {1: 0.45, 2: 0.15, 4: 0.15, 8: 0.17, 16: 0.05, 32: 0.02, 64: 0.009, 256: 0.001}
OWNERS = 500
chance = np.random.default_rng(7)


def workload(count, gpus, since):
    from jobs.capacity.replay.workload import Workload

    size = chance.choice(list(SIZES), count, p=list(SIZES.values())).astype(float).clip(max=gpus // 8)
    limit = chance.integers(1, 97, count).astype(float)
    run = limit * chance.beta(0.6, 2, count)
    unit = np.ceil(LOAD * gpus * YEAR / (size @ run) / 60) * 60
    came, wave = np.sort(chance.uniform(0, YEAR - 3600, count)), 14 * 86_400 / (2 * np.pi)
    came = since + np.floor(came + 0.7 * wave * np.sin(came / wave)).clip(0, YEAR - 3600)
    request, zeros = chance.choice(3, count, p=(0.4, 0.4, 0.2)), np.zeros(count)
    user = chance.integers(0, OWNERS, count)
    return Workload(
        came, size, limit * unit, np.ceil(run * unit), zeros + np.inf, zeros, zeros, zeros > 0, user, request
    )


def store(model, columns):
    """Columns that are not given are empty or zero."""
    from fleet.db import write_rows

    rest = [it for it in model._meta.fields if not (it.name in columns or it.null or it.primary_key)]
    columns |= {it.name: it.to_python(0) if it.get_default() is None else it.get_default() for it in rest}
    arrays = np.broadcast_arrays(*(np.asarray(column, object) for column in columns.values()))
    for first in range(0, len(arrays[0]), 20_000):
        rows = list(zip(*(array[first : first + 20_000].tolist() for array in arrays), strict=True))
        write_rows(model, list(columns), rows, new=True)


def store_runs(provider, jobs, made, now):
    from jobs.usage.models import UsageInterval, UsageRun
    from jobs.usage.periods import EPOCH

    def stamps(seconds):
        return np.where(seconds <= now, np.nan_to_num(1000 * seconds).astype(np.int64), None)

    def days(seconds):
        return (np.fmin(seconds, now) // 86_400).astype(int) + EPOCH.toordinal()

    ids, ran, ended = np.arange(1, len(jobs) + 1), ~np.isnan(made.start), made.start + jobs.run
    asked = np.array([*MODELS, ""], object)[jobs.request]
    model = np.where(ran, np.array(MODELS, object)[made.pool], asked)
    about = {"provider": provider.pk, "kind": "batch", "partition": "gpu"}
    run = {"id": ids, "model": model, "owner": jobs.user.astype(str), "outcome": "succeeded", "tallied": True}
    run |= {"eligible": stamps(jobs.came), "started": stamps(made.start), "until": stamps(ended), "cause": "hardware"}
    run |= {
        "asked": jobs.size,
        "asked_model": asked,
        "asked_partition": "gpu",
        "time_limit": jobs.limit.astype(int) // 60,
    }
    store(UsageRun, about | run | {"first_day": days(jobs.came), "last_day": days(ended)})
    held = {"run": ids, "model": model, "since": stamps(made.start), "until": stamps(ended), "gpus": jobs.size}
    store(UsageInterval, about | {name: column[ran] for name, column in held.items()} | {"condition": "held"})


def fill(size):
    from django.core.management import call_command
    from django.db import connection, transaction
    from django.utils import timezone

    from fleet.db import save_all
    from fleet.models import Feed, NodeInterval, Provider
    from jobs.capacity.replay.hardware import NO_CHANGE, Hardware, longest_known
    from jobs.capacity.replay.results import Policy
    from jobs.capacity.replay.scheduler import schedule
    from jobs.capacity.replay.study import SLACKS
    from jobs.capacity.replay.workload import Fleet
    from jobs.capacity.supply import spans

    call_command("migrate", verbosity=0)
    provider, now = Provider.objects.create(name="hpc", kind="slurm", site="hpc"), timezone.now()
    for name, kinds in (("nodes", []), ("jobs", ["batch"])):
        Feed.objects.create(provider=provider, name=name, interval=3600, succeeded_at=now, due_at=now, job_kinds=kinds)
    each = (intervals(provider, f"gpu{number:04}", MODELS[number % 2], now) for number in range(size.nodes))
    save_all(NodeInterval, [row for rows in each for row in rows])
    NodeInterval.objects.update(partitions=["gpu"])
    found = spans(0, 2**42, [provider.pk])
    hardware = Hardware(provider, found, known := longest_known(found))
    pools = [hardware.supply(hardware.open_to((), model)[0], NO_CHANGE, np.empty((0, 3))) for model in MODELS]
    jobs = workload(size.ended, 8 * size.nodes, known.since)
    made = schedule(jobs, Fleet(pools, [(0,), (1,), (0, 1)]), Policy(slack=SLACKS[-1]), known.until)
    with transaction.atomic():
        if connection.vendor == "postgresql":
            connection.cursor().execute("SET LOCAL session_replication_role = replica")  # no check of each row's keys
        store_runs(provider, jobs, made, known.until)
    connection.cursor().execute("VACUUM ANALYZE" if connection.vendor == "postgresql" else "ANALYZE")


def measure():
    from django.utils import timezone

    from dashboard.accounts.models import User
    from dashboard.capacity.replay import wording, worker
    from jobs.capacity.replay.questions import ask

    actor, today = User.objects.create(username="bench", role="operator").as_actor(), timezone.localdate()
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    replay = ask(actor, today - timedelta(days=365), today, add_gpus=16, model=MODELS[0])
    worker.work_off()
    took, after = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    replay.refresh_from_db()
    if not (answer := replay.result and replay.result.answer):
        raise SystemExit(replay.error or wording.summary(replay.result))
    yield "Jobs replayed", f"{answer.jobs:,}", "", None
    yield "Jobs waiting, on average", f"{answer.mean.before * answer.jobs / YEAR:,.0f}", "", None
    yield "From the question to the answer", f"{took:.1f} s", f"{TARGET_SECONDS} s", took <= TARGET_SECONDS
    yield "CPU time of the replay's process", f"{sum(after[:2]) - sum(before[:2]):.1f} s", "", None


def main():
    with filled(__doc__, fill) as (size, name):
        print(f"\nA what-if for a year on {name}: {size.nodes:,} nodes and {size.ended:,} jobs\n")
        print_table(("Measured",), measure())


if __name__ == "__main__":
    main()
