"""Made-up fleets of any size, put straight into the database."""

import math
import random
import time
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from fleet import config
from fleet.metrics import history
from fleet.models import ChangeCounter, Feed, Node, Provider, Quota, Series
from jobs.models import Attempt, Job
from jobs.usage import ledger
from jobs.usage.periods import milliseconds
from jobs.usage.runs import HELD, OBSERVED, Interval, Run
from tests.support.ports import free_port

NOWHERE = f"127.0.0.1:{free_port()}"
MODELS = ["NVIDIA H100 80GB HBM3", "a100", "l40s", "h200", "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"]
PEOPLE = ["alice", "bob", "chen", "maximiliane.oberhuber-schmidt@university.example"]
WORK = ["llama-sft", "vit-pretrain", "dpo-sweep", "a-very-long-name-with-every-hyperparameter-in-it-lr3e-4-bs512"]
MAX_ROWS = 300  # of running, of queued and of ended jobs: far more than a screen lists


def slots(model, size, chance):
    used = min(size, chance.randint(size // 2, 2 * size))
    return [{"index": index, "model": model, "state": "allocated" if index < used else "free"} for index in range(size)]


@transaction.atomic
def make_fleet(gpus, name="hpc"):
    """With long names, and from 1,000 GPUs with more of everything than a screen holds."""
    settings = {"url": f"http://{NOWHERE}", "user": "x", "token": "x", "interval": 3600}
    config.save_provider(name, config.adapter_for("slurm"), settings)
    provider, chance, now = Provider.objects.get(name=name), random.Random(gpus), timezone.now()
    Feed.objects.filter(provider=provider).update(succeeded_at=now)
    size, common = min(8, gpus), {"provider": provider, "observed_at": now}
    models = MODELS + [f"model-{number}" for number in range(25 * (gpus >= 1000))]
    nodes = []
    for number in range(gpus // size):
        model = models[int(len(models) * (number * size / gpus) ** 3)]
        node = Node(name=f"gpu{number:04}", sort_name=f"{number:04}", state="mixed", **common)
        node.gpus = slots(model, size, chance)
        if number % 40 == 7 or 300 < number < 330:
            node.state, node.reason_at = chance.choice(["down", "drained"]), now - timedelta(hours=number)
            node.reason = "XID 79 on GPU 5; the vendor comes on Thursday, see ticket 4412"
            node.gpus = [gpu | {"state": "unavailable"} for gpu in node.gpus]
        nodes.append(node)
    Node.objects.bulk_create(nodes)
    _add_jobs(gpus, chance, common)
    for number in range(1 + gpus // 100):
        about = {"subject": f"project-of-{chance.choice(PEOPLE)}", "scope": "project", "title": "GPU-hours"}
        used = {"unit": "GPU-hours", "limit": 250_000, "used": chance.uniform(0, 251_000)}
        Quota.objects.create(feed="quotas", key=number, **about, **used, **common)
    _add_readings(provider, gpus)
    ChangeCounter.bump("nodes")
    return provider


def _add_jobs(gpus, chance, common):
    now, jobs = common["observed_at"], []
    counts = {"running": gpus * 5 // 8, "queued": gpus * 5 // 8, "succeeded": gpus * 2, "starting": 1 + gpus // 200}
    for state, count in counts.items():
        for number in range(min(count, MAX_ROWS)):
            job = Job(native_id=len(jobs), label=len(jobs), state=state, kind="batch", gpus=1, tasks=1, **common)
            job.name, job.owner = f"{chance.choice(WORK)}-{number}", chance.choice(PEOPLE)
            job.queued_at = job.started_at = now - timedelta(seconds=chance.randint(60, 120_000))
            if state == "succeeded":
                job.ended_at = job.started_at + (now - job.started_at) * chance.random()
            elif state == "queued":
                job.started_at, job.gpus, job.reason = None, chance.choice([1, 8, 128]), "Waiting for free GPUs"
            elif state == "starting":
                job.kind, job.progress, job.started_at = "server", chance.choice([None, 35, 80]), None
                job.queued_at = now - timedelta(seconds=chance.randint(5, 400))
            jobs.append(job)
        if count > MAX_ROWS:  # the last row is an array of all the rest, and the last in its queue
            job.tasks = count - MAX_ROWS + 1
            job.queued_at = now if state == "queued" else job.queued_at
    attempts = Attempt.objects.bulk_create(
        Attempt(job=job, started_at=job.started_at, ended_at=job.ended_at, gpus=job.gpus * job.tasks)
        for job in Job.objects.bulk_create(jobs)
        if job.started_at
    )
    ledger.save({}, map(_run_of, attempts))


def _run_of(attempt):
    """It has no outcome, so no totals are made."""
    since, until = milliseconds(attempt.started_at), attempt.ended_at and milliseconds(attempt.ended_at)
    held = Interval(since, until, HELD, OBSERVED, "", "", "", "", "", attempt.gpus, attempt.gpus)
    return Run(attempt.pk, attempt.job.provider_id, 0, "", "batch", until=until, seen=since, intervals=[held])


def _add_readings(provider, gpus):
    now = int(time.time())
    frames = {at: [gpus, 60 + 25 * math.sin(at / 9000), 1.0] for at in range(now - 86_400, now, 300)}
    history.record({Series.objects.create(provider=provider): frames})
