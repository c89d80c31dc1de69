"""What the worker last found about each queue. Pages and the API only read it."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import Literal

import msgspec
from django.utils import timezone
from msgspec import Struct

from fleet.cache import shared
from jobs.models import Job
from jobs.queue.blockers import Blocker
from jobs.queue.models import StoredOutlook
from jobs.queue.pools import PoolOutlook
from jobs.queue.snapshot import Pool

QUEUE_TOPIC = "queue"
TOO_OLD = timedelta(minutes=15)  # for its forecasts to be shown
FURTHEST = timedelta(days=180)  # no start is forecast beyond it


class Forecast(Struct, frozen=True, gc=False):
    start_p50: datetime
    start_p90: datetime | None  # None for the scheduler's estimate, which has no range
    source: Literal["history", "scheduler"]


class JobOutlook(Struct, omit_defaults=True, gc=False):
    attempt: str
    blocker: Blocker
    forecast: Forecast | None = None


class RequestWaits(Struct):
    """How long a new request would wait in one pool, for some sizes and time limits."""

    pool: Pool
    gpus: list[int]
    minutes: list[int]
    waits: list[list[tuple[int, int] | None]]  # by size and then by limit: the median and the bound, in minutes


class Comparison(Struct, frozen=True):
    """Our forecasts beside the scheduler's estimates, on the jobs that had both."""

    jobs: int
    error: float  # seconds: the median distance of the start from `start_p50`
    scheduler_error: float
    p90_held: float
    scheduler_held: float  # the share that had started by its estimate


class TrackRecord(Struct, frozen=True):
    """How each job's first forecast turned out. The figures are None while there is not enough history."""

    days: int
    forecasts: int = 0  # whose time has come
    p50_held: float | None = None  # from 0 to 1: the share that had started by then
    p90_held: float | None = None
    error: float | None = None  # seconds: the median distance of the start from `start_p50`
    scheduler: Comparison | None = None


class Outlook(Struct):
    made_at: datetime
    jobs: Mapping[int, JobOutlook]
    pools: list[PoolOutlook]
    requests: list[RequestWaits] = []
    record: TrackRecord | None = None


def believable_estimate(estimate: datetime | None, now: datetime) -> datetime | None:
    """Slurm leaves a past one standing, and plans a job that waits for one without a limit a year after that began."""
    return estimate if estimate and now < estimate < now + FURTHEST else None


def scheduler_forecast(estimate: datetime | None, blocker: Blocker, now: datetime) -> Forecast | None:
    if not (blocker.in_line and (estimate := believable_estimate(estimate, now))):
        return None
    return Forecast(max(estimate, blocker.not_before or estimate), None, "scheduler")


class _Undecoded(Struct):
    """An `Outlook` as it is stored."""

    jobs: dict[int, msgspec.Raw]
    pools: list[PoolOutlook]
    requests: list[RequestWaits] = []
    record: TrackRecord | None = None


class _StoredJobs(Mapping[int, JobOutlook]):
    """Decodes each when it is asked for, since a page shows a few of many thousands."""

    _decode = msgspec.json.Decoder(JobOutlook).decode

    def __init__(self, texts: dict[int, msgspec.Raw], *, with_forecasts: bool) -> None:
        self._texts, self._with_forecasts = texts, with_forecasts

    def __getitem__(self, pk: int) -> JobOutlook:
        try:
            found = self._decode(self._texts[pk])
        except msgspec.DecodeError:
            raise KeyError(pk) from None
        return found if self._with_forecasts else JobOutlook(found.attempt, found.blocker)

    def __iter__(self) -> Iterator[int]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


@shared(QUEUE_TOPIC)
def outlooks() -> dict[int, Outlook]:
    """By provider id. What cannot be decoded is another release's, which the worker is about to replace."""
    found, rows = {}, StoredOutlook.objects.filter(provider__archived_at=None)
    # The row has the time, since one that is found again as it was is not written again.
    for provider, made_at, text in rows.values_list("provider", "made_at", "text"):
        try:
            stored = msgspec.json.decode(text, type=_Undecoded)
        except msgspec.DecodeError:
            continue
        fresh = made_at >= timezone.now() - TOO_OLD
        jobs = _StoredJobs(stored.jobs, with_forecasts=fresh)
        found[provider] = Outlook(made_at, jobs, stored.pools, stored.requests if fresh else [], stored.record)
    return found


def outlook_of(job: Job) -> JobOutlook | None:
    """None unless it still waits as it did when the worker looked."""
    if job.state != "queued" or not (outlook := outlooks().get(job.provider_id)):
        return None
    found = outlook.jobs.get(job.pk)
    return found if found and found.attempt == job.attempt else None


def request_forecast(provider_id: int, pool: Pool, gpus: int, minutes: int | None) -> Forecast | None:
    """For a job that someone submits now: that of the next larger size and limit. No limit counts as the longest."""
    outlook = outlooks().get(provider_id)
    grid = next((item for item in outlook.requests if item.pool == pool), None) if outlook else None
    if grid is None:
        return None
    row, column = bisect_left(grid.gpus, gpus), bisect_left(grid.minutes, minutes or grid.minutes[-1])
    if row == len(grid.gpus) or column == len(grid.minutes) or not (waits := grid.waits[row][column]):
        return None
    now = timezone.now().replace(second=0, microsecond=0)
    return Forecast(now + timedelta(minutes=waits[0]), now + timedelta(minutes=waits[1]), "history")


def track_record() -> dict[int, TrackRecord]:
    """By provider id, for those that have had forecasts."""
    return {provider: outlook.record for provider, outlook in outlooks().items() if outlook.record}
