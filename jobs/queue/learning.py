"""Keeps a model for each pool that has enough history."""

import time
from datetime import timedelta

from django.utils import timezone

from jobs.queue.history import has_history, latest_attempts
from jobs.queue.models import OutlookSchedule, StoredModel
from jobs.queue.shared_pools import SharedPools
from jobs.queue.snapshot import Pool, Snapshot, hosts_of

ENOUGH_STARTS = 200  # the model's own figure, which is not worth loading NumPy for
RETRAIN_AFTER = timedelta(days=1)  # or once its history has doubled, as during an import
RETRY_AFTER = timedelta(hours=1)
REST_FACTOR = 10_000  # a history is read again after this many times the CPU time that reading it took
SHORTEST_REST = timedelta(minutes=1)


def stored_models(pools: SharedPools) -> dict[Pool, StoredModel]:
    """Those that are trained. Each new pool gets a row, which is due at once, and the rows of former pools go."""
    provider, keys = pools.snapshot.provider, {pool.key for pool in pools.all}
    rows = {Pool(row.partition, row.gpu_model): row for row in StoredModel.objects.filter(provider=provider)}
    if gone := [row.pk for key, row in rows.items() if key not in keys]:
        StoredModel.objects.filter(pk__in=gone).delete()
    new = [
        StoredModel(provider=provider, partition=key.partition, gpu_model=key.model, due_at=pools.snapshot.now)
        for key in sorted(keys - rows.keys())
    ]
    if new and has_history(pools):  # an exporter has pools too
        StoredModel.objects.bulk_create(new, ignore_conflicts=True)
    return {key: row for key, row in rows.items() if key in keys and row.data}


def drop_model(row: StoredModel) -> None:
    """For one that cannot be read, such as another release's."""
    StoredModel.objects.filter(pk=row.pk, trained_at=row.trained_at).update(data=None, due_at=timezone.now())


def review(row: StoredModel) -> bool:
    """Reads the pool's history, and trains if that is called for. True if it has stored another model, or none."""
    now, began, stored = timezone.now(), time.thread_time(), StoredModel.objects.filter(pk=row.pk)
    if not stored.filter(due_at=row.due_at).update(due_at=now + RETRY_AFTER):  # another worker has it
        return False
    pools = SharedPools(Snapshot(row.provider, now, hosts_of(row.provider), [], [], []))
    pool = next((pool for pool in pools.all if pool.key == (row.partition, row.gpu_model)), None)
    attempts = latest_attempts(pools, pool) if pool else []
    starts = sum(it.start is not None and it.eligible is not None for it in attempts)
    rest = min(max(timedelta(seconds=REST_FACTOR * (time.thread_time() - began)), SHORTEST_REST), RETRAIN_AFTER)
    is_new = row.trained_at is not None and now - row.trained_at < RETRAIN_AFTER
    if (is_new and starts < 2 * row.starts) if row.data else starts < ENOUGH_STARTS:
        stored.update(due_at=now + rest)
        return False
    from jobs.queue.predictions import learn, read_model

    model = learn(pool, attempts, now, read_model(row.data)) if pool else None
    stored.update(data=model and model.to_bytes(), starts=starts, trained_at=now, due_at=now + rest)
    OutlookSchedule.objects.filter(provider=row.provider).update(stamp=0)
    return True
