"""A cluster whose nodes, jobs and past are stored as a poll would store them."""

import heapq
from datetime import timedelta
from itertools import count
from random import Random

from django.utils import timezone

from fleet.models import ChangeCounter, Feed
from fleet.polling.stores import store_nodes, store_reservations
from fleet.providers.reports import (
    GpuReport,
    GpuState,
    Holding,
    JobReport,
    JobState,
    NodeReport,
    NodeState,
    ReservationReport,
    WaitCause,
    Waiting,
)
from jobs.queue.models import OutlookSchedule
from jobs.queue.outlook import outlook_of
from jobs.sync.ingest import store_jobs

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)


def node(name, model="a100", partitions=("gpu",), state="allocated", gpus=4):
    slots = tuple(GpuReport(n, model, GpuState.FREE if state == "idle" else GpuState.ALLOCATED) for n in range(gpus))
    return NodeReport(name=name, state=NodeState(state), partitions=partitions, gpus=slots)


def past_jobs(jobs, gpus, until, nodes=("n1",), seed=1, **fields):
    """First come, first served, on so many GPUs that are nine tenths busy. All have ended by then."""
    random, free, at, runs = Random(seed), [0.0] * gpus, 0.0, []
    for _ in range(jobs):
        at += random.expovariate(0.9 * gpus / (2 * 3600))
        size, seconds = random.choice((1, 1, 2, 4)), random.uniform(600, 6600)
        start = max(at, *(heapq.heappop(free) for _ in range(size)))
        for _ in range(size):
            heapq.heappush(free, start + seconds)
        runs.append((size, at, start, start + seconds))
    began = until - timedelta(seconds=max(free))
    return [
        JobReport(
            native_id=f"past-{seed}-{number}",
            state=JobState.SUCCEEDED,
            listed=False,
            owner=f"user{random.randrange(20)}",
            gpus=size,
            time_limit=120,
            holdings=(Holding(random.choice(nodes), size),),
            **{name: began + timedelta(seconds=it) for name, it in zip(_TIMES, times, strict=True)},
            **{"partition": "gpu"} | fields,
        )
        for number, (size, *times) in enumerate(runs)
    ]


_TIMES = ("submitted_at", "started_at", "ended_at")


class Cluster:
    def __init__(self, provider):
        self.provider, self.now, self.ids = provider, timezone.now().replace(microsecond=0), count(1)
        Feed.objects.filter(provider=provider).update(succeeded_at=self.now)

    def add_nodes(self, *nodes):
        store_nodes(self.provider, nodes, timezone.now(), "nodes")
        ChangeCounter.bump("nodes")

    def reserve(self, *reservations):
        store_reservations(self.provider, reservations, timezone.now())
        ChangeCounter.bump("nodes")

    def reservation(self, name, start, end, nodes, **fields):
        """In hours from now."""
        return ReservationReport(name, self.now + start * HOUR, end and self.now + end * HOUR, nodes, False, **fields)

    def store(self, *reports):
        store_jobs(self.provider, reports, timezone.now())
        ChangeCounter.bump("jobs")
        return self.provider.jobs.get(native_id=reports[-1].native_id)

    def add_past(self, jobs=300, **fields):
        self.store(*past_jobs(jobs, 8, self.now - HOUR, **fields))

    def report(self, native_id=None, state="queued", **fields):
        usual = {"owner": "alice", "partition": "gpu", "gpus": 4, "time_limit": 120, "submitted_at": self.now - HOUR}
        return JobReport(native_id=native_id or str(next(self.ids)), state=JobState(state), **usual | fields)

    def submit(self, native_id=None, wait=None, **fields):
        waiting = Waiting(**{"cause": WaitCause.RESOURCES} | (wait or {}))
        return self.store(self.report(native_id, waiting=waiting, **fields))

    def run(self, *nodes, native_id=None, gpus_each=4, **fields):
        usual = {"started_at": self.now - 10 * MINUTE, "deadline": self.now + 110 * MINUTE}
        held = {"holdings": tuple(Holding(name, gpus_each) for name in nodes), "gpus": gpus_each * len(nodes)}
        return self.store(self.report(native_id, "running", **usual | held | fields))

    def end_rest(self):
        OutlookSchedule.objects.update(rests_until=None)


def forecast_of(job):
    return outlook_of(job).forecast
