"""Gives the runs from before an upgrade what they asked for and their peaks, as far as their jobs are still stored.

Only the reports of demand wait for it. What kept those runs waiting was never recorded, and stays unknown.
"""

import math
import time
from collections.abc import Sequence
from operator import attrgetter

from django.db.models import F, Q
from msgspec.structs import replace

from fleet import catalog
from fleet.batches import in_batches
from fleet.db import CHUNK, rewrite
from fleet.models import Provider
from fleet.providers.reports import JobState
from jobs.models import Attempt, Job
from jobs.usage import ledger
from jobs.usage.demand import DemandChanges
from jobs.usage.models import UsageRun
from jobs.usage.runs import Run
from jobs.usage.sightings import MOST_CARDS, note_size

_FILLED = ("asked", "nodes", "time_limit", "peak_mib", "card_mib", "peak_shared", "tallied")
_filled = attrgetter(*_FILLED)


def tally_older_runs(seconds: float = math.inf) -> bool:
    """False if it is not done in time. With a negative time, it only tells."""
    stop_at, left = time.monotonic() + seconds, UsageRun.objects.filter(tallied=None).order_by("-pk")
    while ids := list(left.values_list("pk", flat=True)[: 10 * CHUNK if seconds >= 0 else 1]):
        if not in_batches(ids, _tally, Provider.lock_all, stop_at):
            return False
    return True


def _tally(ids: Sequence[int]) -> None:
    runs, demand = ledger.load(Q(pk__among=set(ids), tallied=None)), DemandChanges()
    _take_requests(runs)
    # Into copies, since other readings would change the totals of usage, which are not touched here.
    read = {pk: replace(run) for pk, run in runs.items() if run.peak_mib is None}
    ledger.take_readings(read)
    for pk, copy in read.items():
        runs[pk].peak_mib, runs[pk].card_mib, runs[pk].peak_shared = copy.peak_mib, copy.card_mib, copy.peak_shared
    for run in runs.values():
        note_size(run)
        run.tallied = True
        demand.replace(None, run)
    rewrite(UsageRun, _FILLED, [(pk, *_filled(run)) for pk, run in runs.items()])
    demand.save()
    # The next poll then reads the waiting jobs anew, with what they ask for and why they wait.
    if waiting := {pk for pk, run in runs.items() if run.outcome == "waiting"}:
        Job.objects.filter(attempts__id__among=waiting, listed=True, state=JobState.QUEUED).update(fingerprint=0)


def _take_requests(runs: dict[int, Run]) -> None:
    """A job has the nodes and the limit of its latest attempt alone."""
    models, attempts = catalog.current(), Attempt.objects.filter(pk__among=set(runs))
    for pk, gpus in attempts.filter(gpus__range=(0, MOST_CARDS)).values_list("pk", "gpus"):
        if runs[pk].asked is None and gpus is not None:
            runs[pk].asked = gpus * models.model(runs[pk].model).share
    latest = attempts.filter(queued_at=F("job__queued_at"))
    for pk, nodes, limit in latest.values_list("pk", "job__nodes", "job__time_limit"):
        runs[pk].nodes, runs[pk].time_limit = runs[pk].nodes or len(nodes) or None, runs[pk].time_limit or limit
