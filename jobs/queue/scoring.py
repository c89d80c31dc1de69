"""Stores each attempt's first forecast, and finds out how those turned out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from statistics import fmean, median
from typing import NamedTuple

from django.db.models import Case, Q, QuerySet, When

from fleet.batches import in_batches
from fleet.db import rewrite, write_rows
from fleet.models import Provider
from fleet.providers.reports import JobState
from jobs.models import Attempt
from jobs.queue.models import StoredForecast
from jobs.queue.outlook import Comparison, JobOutlook, TrackRecord, believable_estimate
from jobs.queue.snapshot import Snapshot

SCORED = timedelta(days=28)
KEPT = timedelta(days=90)
MAX_SCORED = 20_000  # the latest
ENOUGH_FORECASTS = 30
ESTIMATE_WITHIN = timedelta(minutes=10)  # of our forecast: a scheduler takes a while to plan a new job
_STORED = ("provider", "attempt", "made_at", "start_p50", "start_p90", "estimate", "time_limit")


def store_forecasts(snapshot: Snapshot, outlooks: Mapping[int, JobOutlook], lock: Callable[[], object]) -> None:
    """An array is left out: its forecast is for the next task, and its attempt is that of the last."""
    provider, now = snapshot.provider, snapshot.now
    jobs = {job.pk: job for job in snapshot.queued}
    waiting = Attempt.objects.filter(
        job__provider=provider, job__listed=True, job__state=JobState.QUEUED, started_at=None, ended_at=None
    )
    stands = _flag(Q(forecast__withdrawn_at=None))
    lacks_estimate = _flag(Q(forecast__estimate=None, forecast__made_at__gt=now - ESTIMATE_WITHIN))
    columns = ("pk", "job", "job__attempt", "forecast", "forecast__time_limit", stands, lacks_estimate)
    new, withdrawn, estimated = [], [], []
    for attempt, job_id, name, pk, time_limit, is_standing, has_no_estimate in waiting.values_list(*columns):
        if (job := jobs.get(job_id)) is None or job.attempt != name:
            continue
        outlook, estimate = outlooks[job_id], believable_estimate(job.estimated_start, now)
        if pk is None:
            if (made := outlook.forecast) and made.start_p90 and (job.tasks or 1) == 1:
                new.append((provider.pk, attempt, now, made.start_p50, made.start_p90, estimate, job.time_limit))
        elif is_standing and (not outlook.blocker.in_line or job.time_limit != time_limit):
            withdrawn.append((pk, now))
        elif is_standing and has_no_estimate and estimate:
            estimated.append((pk, estimate))
    in_batches(new, lambda rows: write_rows(StoredForecast, _STORED, rows), lock, light=True)
    in_batches(withdrawn, lambda rows: rewrite(StoredForecast, ["withdrawn_at"], rows), lock, light=True)
    in_batches(estimated, lambda rows: rewrite(StoredForecast, ["estimate"], rows), lock, light=True)


def _flag(condition: Q) -> Case:
    return Case(When(condition, then=True), default=False)


class _Outcome(NamedTuple):
    p50: datetime
    p90: datetime
    estimate: datetime | None
    waited_until: datetime
    started: bool  # False: it still waits, or was cancelled, held or changed, and so would have started later

    def tells_of(self, moment: datetime) -> bool:
        return self.started or self.waited_until > moment


def score(provider: Provider, now: datetime) -> TrackRecord | None:
    """Of the forecasts whose bound has passed. Counting early starts any sooner than late ones would flatter them."""
    forecasts = StoredForecast.objects.filter(provider=provider)
    due = forecasts.filter(start_p90__gt=now - SCORED, start_p90__lte=now).order_by("-start_p90")
    if not (outcomes := list(_outcomes(due[:MAX_SCORED], now))) and not forecasts.exists():
        return None
    by_p50, by_p90 = [it for it in outcomes if it.tells_of(it.p50)], [it for it in outcomes if it.tells_of(it.p90)]
    if len(by_p90) < ENOUGH_FORECASTS:
        return TrackRecord(SCORED.days, len(by_p90))
    medians = [(it, it.p50) for it in by_p50]
    p90_held = _held([(it, it.p90) for it in by_p90])
    return TrackRecord(SCORED.days, len(by_p90), _held(medians), p90_held, _error(medians), _compared(by_p90, now))


def _outcomes(forecasts: QuerySet[StoredForecast], now: datetime) -> Iterable[_Outcome]:
    columns = ("start_p50", "start_p90", "estimate", "withdrawn_at", "attempt__started_at", "attempt__ended_at")
    for p50, p90, estimate, withdrawn, start, end, limit, limit_now in forecasts.values_list(
        *columns, "time_limit", "attempt__job__time_limit"
    ):
        # A job that is shortened often starts before it is seen to wait with its new limit.
        changed = withdrawn is not None or (limit_now is not None and limit_now < (limit or limit_now + 1))
        yield _Outcome(p50, p90, estimate, min(filter(None, (withdrawn, start, end, now))), bool(start) and not changed)


def _compared(outcomes: Sequence[_Outcome], now: datetime) -> Comparison | None:
    estimates = [
        (it, it.estimate) for it in outcomes if it.estimate and it.estimate <= now and it.tells_of(it.estimate)
    ]
    if len(estimates) < ENOUGH_FORECASTS:
        return None
    medians, bounds = [(it, it.p50) for it, _ in estimates], [(it, it.p90) for it, _ in estimates]
    return Comparison(len(estimates), _error(medians), _error(estimates), _held(bounds), _held(estimates))


def _held(pairs: Sequence[tuple[_Outcome, datetime]]) -> float:
    """To the minute, as both kinds of time are shown."""
    return round(fmean(it.started and (it.waited_until - at).total_seconds() < 60 for it, at in pairs), 3)


def _error(pairs: Sequence[tuple[_Outcome, datetime]]) -> float:
    """A job that has not started counts with its delay so far."""
    return round(median(abs((it.waited_until - at).total_seconds()) for it, at in pairs))


def expired_forecasts(now: datetime) -> QuerySet[StoredForecast]:
    """That of a job which still waits stays, or its next forecast would pass for its first."""
    return StoredForecast.objects.filter(start_p90__lt=now - KEPT).exclude(
        attempt__started_at=None, attempt__ended_at=None
    )
