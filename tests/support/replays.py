"""A cluster's past, stored through the ledger's own code, whose waits can be worked out in one's head."""

from datetime import UTC, date, datetime, timedelta
from itertools import count, pairwise

import msgspec
from django.db import transaction

from fleet.models import Feed, NodeInterval, Provider
from fleet.providers.reports import JobReport, JobState
from jobs.capacity.replay.history import answer
from jobs.capacity.replay.models import State
from jobs.capacity.replay.questions import ask
from jobs.sync.ingest import store_jobs

FIRST, LAST, HOURS = date(2024, 3, 1), date(2024, 3, 10), 240
PERIOD = {"from": str(FIRST), "to": str(LAST)}
START, NEVER = datetime(2024, 3, 1, tzinfo=UTC), datetime(2999, 1, 1, tzinfo=UTC)


def hour(number):
    return START + timedelta(seconds=round(3600 * number))


class Past:
    """Times are hours from the period's start."""

    def __init__(self, name="hpc", kinds=("batch",)):
        self.provider = Provider.objects.create(name=name, kind="slurm", site=name, cluster=name)
        self.ids = count(1)
        polled = {"provider": self.provider, "interval": 60, "succeeded_at": hour(HOURS + 24), "due_at": NEVER}
        Feed.objects.create(name="nodes", **polled)
        Feed.objects.create(name="jobs", job_kinds=list(kinds), **polled)

    def node(self, name, gpus=4, model="h100", partitions=("gpu",), since=-48, changes=(), **fields):
        """`changes`: pairs of a time and the condition from then on."""
        about = {"provider": self.provider, "node": name, "feed": "nodes", "model": model, "slots": gpus, "gpus": gpus}
        about |= {"partitions": list(partitions), "models_since": hour(since), **fields}
        for (start, condition), (end, _) in pairwise([(since, "in service"), *changes, (None, "")]):
            times = {"started_at": hour(start), "ended_at": None if end is None else hour(end)}
            NodeInterval.objects.create(condition=condition, observed=condition != "not known", **about, **times)

    def job(self, came, start, end, gpus=4, **fields):
        usual = {"native_id": str(next(self.ids)), "owner": "alice", "project": "vision", "gpu_model": "h100"}
        usual |= {"partition": "gpu", "time_limit": 30, "listed": False, "gpus": gpus}
        times = {"submitted_at": came, "eligible_at": came, "started_at": start, "ended_at": end}
        usual |= {name: None if time is None else hour(time) for name, time in times.items()}
        state = JobState.QUEUED if start is None else JobState.RUNNING
        state = state if end is None else JobState.STOPPED if start is None else JobState.SUCCEEDED
        return JobReport(state=state, **usual | {"listed": end is None} | fields)

    def store(self, *reports, seen=HOURS + 24):
        with transaction.atomic():
            store_jobs(self.provider, reports, hour(seen))

    def pairs(self, hours=range(HOURS), wait=1 / 3, **fields):
        """Each hour two jobs of 20 minutes come together. On one node the mean wait is 10 minutes."""
        delays = (0, wait)
        self.store(*(self.job(at, at + delay, at + delay + 1 / 3, **fields) for at in hours for delay in delays))
        return self


def congested():
    past = Past()
    past.node("gpu01")
    return past.pairs()


def answered(user, first=FIRST, last=LAST, **change):
    """As a worker would leave it."""
    replay = ask(user.as_actor(), first, last, **change)
    replay.state, replay.stored_result = State.DONE, msgspec.json.encode(answer(replay)).decode()
    replay.save()
    return replay
