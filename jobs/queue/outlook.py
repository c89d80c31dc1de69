"""What the worker last found about each queue. Pages and the API only read it."""

from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from fleet.cache import shared
from jobs.models import Job
from jobs.queue.blockers import Blocker
from jobs.queue.models import StoredOutlook
from jobs.queue.pools import PoolOutlook

QUEUE_TOPIC = "queue"


class Forecast(Struct, frozen=True, gc=False):
    start_p50: datetime
    start_p90: datetime | None  # None for the scheduler's estimate, which has no range
    source: Literal["history", "scheduler"]


class JobOutlook(Struct, omit_defaults=True, gc=False):
    attempt: str
    blocker: Blocker
    forecast: Forecast | None = None


class Outlook(Struct):
    made_at: datetime
    jobs: dict[int, JobOutlook]
    pools: list[PoolOutlook]


@shared(QUEUE_TOPIC)
def outlooks() -> dict[int, Outlook]:
    """By provider id."""
    rows = StoredOutlook.objects.values_list("provider", "text")
    return {provider: msgspec.json.decode(text, type=Outlook) for provider, text in rows}


def outlook_of(job: Job) -> JobOutlook | None:
    """None unless it still waits as it did when the worker looked."""
    if job.state != "queued" or not (outlook := outlooks().get(job.provider_id)):
        return None
    found = outlook.jobs.get(job.pk)
    return found if found and found.attempt == job.attempt else None
