"""Looks at each provider's queue when it has changed, and stores the outlook."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Count, F, Sum
from django.utils import timezone

from fleet import leases
from fleet.batches import give_way
from fleet.cache import shared
from fleet.db import fingerprint
from fleet.models import ChangeCounter, Node, Partition, Provider, Reservation
from fleet.polling.engine import LeaseLost
from fleet.polling.freshness import current_providers, freshness
from jobs.models import Job, QueueOrder
from jobs.queue import learning, scoring
from jobs.queue.blockers import Blocker, find_blockers
from jobs.queue.models import OutlookSchedule, StoredModel, StoredOutlook
from jobs.queue.outlook import (
    QUEUE_TOPIC,
    Forecast,
    JobOutlook,
    Outlook,
    RequestWaits,
    TrackRecord,
    scheduler_forecast,
)
from jobs.queue.pools import summarize_pools
from jobs.queue.shared_pools import SharedPools
from jobs.queue.signals import blockers_found
from jobs.queue.snapshot import Snapshot, take_snapshot

logger = logging.getLogger(__name__)

LEASE_SECONDS = 90  # each batch renews it
REST_FACTOR = 50  # a queue rests for this many times the CPU time that it took
LONGEST_REST = timedelta(minutes=1)
# Time alone changes an outlook: forecasts move on, and reservations begin and end.
WITH_WAITING_JOBS, WITHOUT = timedelta(minutes=1), timedelta(minutes=5)
SCORE_EVERY = timedelta(minutes=10)
MAX_REVIEWS = 20  # of histories in one run, of which one at most is trained on

_read_record: Callable[[str], TrackRecord | None] = msgspec.json.Decoder(TrackRecord | None).decode
_training = threading.Lock()  # one pool at a time, for the sake of memory and polls


def update_outlooks() -> None:
    sources, now = freshness(), timezone.now()
    schedules = {row.provider_id: row for row in OutlookSchedule.objects.all()}
    stamps, current = _stamps(), {item.provider.pk for item in sources if not item.stale}
    for pk, name in ((item.provider.pk, item.provider.name) for item in sources):
        stamp = fingerprint((stamps.get(pk), pk in current))
        if pk not in schedules or _is_due(schedules[pk], stamp, now):
            try:
                _look_if_free(pk, stamp, current=pk in current)
            except LeaseLost:
                logger.warning("Looking at the queue of %s took too long, and another worker has taken over.", name)
            except Exception:
                logger.exception("Looking at the queue of %s failed", name)
    _review_one_model(current)


def update_outlook(provider: Provider) -> None:
    """At once, and with all the training that is due."""
    current = provider.pk in current_providers()
    schedule = OutlookSchedule.objects.get_or_create(provider=provider)[0]
    snapshot = take_snapshot(provider)
    learning.stored_models(SharedPools(snapshot))
    for row in StoredModel.objects.filter(provider=provider, due_at__lte=snapshot.now) if current else ():
        learning.review(row)
    schedule.scored_at = None
    _look(snapshot, schedule, lambda: None, current=current)


@shared("jobs", "nodes")
def _stamps() -> dict[int, int]:
    """By provider id, a fingerprint of all that an outlook is made from. The counters are for all at once."""
    total = Sum(F("fingerprint") % 2**40)
    jobs, nodes = Job.objects.filter(listed=True), Node.objects.filter(retired_at=None)
    rows: list[Any] = [
        *jobs.values_list("provider").annotate(Count("pk"), Count("missing_since"), total=total).order_by(),
        *nodes.values_list("provider").annotate(Count("pk"), total=total).order_by(),
        *QueueOrder.objects.values_list("provider", "text"),
        *Partition.objects.order_by("name").values_list("provider", "name", "accepts_jobs", "max_minutes"),
        *((row.provider_id, row.listed, row.as_report()) for row in Reservation.objects.order_by("pk")),
    ]
    found = defaultdict(list)
    for provider_id, *values in rows:
        found[provider_id].append(values)
    return {provider_id: fingerprint(values) for provider_id, values in found.items()}


def _is_due(schedule: OutlookSchedule, stamp: int, now: datetime) -> bool:
    """A time that is further off than we ever set it is from before the clock was put back."""
    if schedule.rests_until and now < schedule.rests_until <= now + 2 * LONGEST_REST:
        return False
    return schedule.stamp != stamp or not (schedule.due_at and now < schedule.due_at <= now + 2 * WITHOUT)


def _look_if_free(provider_id: int, stamp: int, *, current: bool) -> None:
    """The stamp was read before the rows are, so a change in between leads to another look."""
    schedule = OutlookSchedule.objects.select_related("provider").get_or_create(provider_id=provider_id)[0]
    row = OutlookSchedule.objects.filter(pk=schedule.pk)
    if not _is_due(schedule, stamp, timezone.now()):  # another worker has just done it
        return
    if (lease := leases.claim(row.filter(leases.unleased(), due_at=schedule.due_at), LEASE_SECONDS)) is None:
        return
    leased, began = row.filter(lease=lease), time.thread_time()

    def renew() -> None:
        if not leases.renew(leased, LEASE_SECONDS):
            raise LeaseLost

    rest = good_for = LONGEST_REST  # after a failure
    try:
        leased.update(stamp=stamp, due_at=timezone.now())  # still due, should this process die
        snapshot = take_snapshot(schedule.provider)
        _look(snapshot, schedule, renew, current=current)
        rest = min(timedelta(seconds=REST_FACTOR * (time.thread_time() - began)), LONGEST_REST)
        good_for = WITH_WAITING_JOBS if snapshot.queued and current else WITHOUT
    finally:
        now = timezone.now()
        leased.update(lease="", leased_until=None, rests_until=now + rest, due_at=now + good_for)


def _look(snapshot: Snapshot, schedule: OutlookSchedule, lock: Callable[[], None], *, current: bool) -> None:
    """The rows of a provider that is not current still say what held its jobs, but not when they will start."""
    blockers, now = find_blockers(snapshot), snapshot.now
    forecasts, requests = _from_history(snapshot, blockers) if current else ({}, [])
    jobs = {}
    for job in snapshot.queued:
        blocker = blockers[job.pk]
        forecast = forecasts.get(job.pk) or (scheduler_forecast(job.estimated_start, blocker, now) if current else None)
        jobs[job.pk] = JobOutlook(job.attempt, blocker, forecast)
    record = _track_record(snapshot, schedule, current=current)
    _store(snapshot.provider, Outlook(now, jobs, summarize_pools(snapshot, blockers), requests, record), lock)
    if current and jobs:
        scoring.store_forecasts(snapshot, jobs, lock)
    blockers_found.send(Snapshot, snapshot=snapshot, blockers=blockers, current=current)


def _from_history(
    snapshot: Snapshot, blockers: Mapping[int, Blocker]
) -> tuple[dict[int, Forecast], list[RequestWaits]]:
    pools = SharedPools(snapshot)
    if not (stored := learning.stored_models(pools)):
        return {}, []
    try:
        from jobs.queue.predictions import forecast_pools, read_model  # NumPy, which a site without a queue never needs

        models = {key: model for key, row in stored.items() if (model := read_model(row.data))}
        for key in stored.keys() - models.keys():
            learning.drop_model(stored[key])
        return forecast_pools(pools, blockers, models)
    except Exception:
        logger.exception("Forecasting for %s failed, so its jobs get the scheduler's estimates", snapshot.provider)
        return {}, []


def _track_record(snapshot: Snapshot, schedule: OutlookSchedule, *, current: bool) -> TrackRecord | None:
    """Only a current provider shows that a job still waits."""
    now = snapshot.now
    if current and not (schedule.scored_at and timedelta(0) <= now - schedule.scored_at < SCORE_EVERY):
        schedule.record = msgspec.json.encode(scoring.score(snapshot.provider, now)).decode()
        OutlookSchedule.objects.filter(pk=schedule.pk).update(record=schedule.record, scored_at=now)
    return _read_record(schedule.record or "null")


def _store(provider: Provider, outlook: Outlook, lock: Callable[[], None]) -> None:
    """Open pages are drawn again only if it differs, or if they had dropped it as too old."""
    mark = fingerprint((outlook.jobs, outlook.pools, outlook.requests, outlook.record))
    stored, made_at = StoredOutlook.objects.filter(provider=provider), outlook.made_at
    shown = stored.filter(fingerprint=mark, made_at__gt=made_at - 2 * WITHOUT)
    text = "" if shown.exists() else msgspec.json.encode(outlook).decode()
    give_way(to_actions=False)
    with transaction.atomic():
        lock()
        if not text:
            shown.update(made_at=made_at)
            return
        values = {"made_at": made_at, "text": text, "fingerprint": mark}
        if not stored.update(**values):
            StoredOutlook.objects.create(provider=provider, **values)
        ChangeCounter.bump(QUEUE_TOPIC)


def _review_one_model(provider_ids: Collection[int]) -> None:
    """Outlooks are made meanwhile, by the task's next runs."""
    if not _training.acquire(blocking=False):
        return
    try:
        due = StoredModel.objects.filter(provider__in=provider_ids, due_at__lte=timezone.now())
        for row in due.order_by("due_at", "pk")[:MAX_REVIEWS]:
            try:
                if learning.review(row):
                    break
            except Exception:
                logger.exception("Learning from the history of %s failed", row.provider)
    finally:
        _training.release()
