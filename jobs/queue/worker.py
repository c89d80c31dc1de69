"""Looks at each provider's queue, and stores the outlook."""

import msgspec

from fleet.models import ChangeCounter, Provider
from jobs.queue.blockers import find_blockers
from jobs.queue.models import StoredOutlook
from jobs.queue.outlook import QUEUE_TOPIC, JobOutlook, Outlook
from jobs.queue.pools import summarize_pools
from jobs.queue.snapshot import take_snapshot


def update_outlook(provider: Provider) -> None:
    snapshot = take_snapshot(provider)
    blockers = find_blockers(snapshot)
    jobs = {job.pk: JobOutlook(job.attempt, blockers[job.pk]) for job in snapshot.queued}
    text = msgspec.json.encode(Outlook(snapshot.now, jobs, summarize_pools(snapshot, blockers))).decode()
    StoredOutlook.objects.update_or_create(provider=provider, defaults={"made_at": snapshot.now, "text": text})
    ChangeCounter.bump(QUEUE_TOPIC)


def update_outlooks() -> None:
    for provider in Provider.objects.filter(archived_at=None):
        update_outlook(provider)
