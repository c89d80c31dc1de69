"""The progress feed runs only while its provider has a job that is starting."""

from django.utils import timezone

from fleet.models import Provider
from fleet.models.providers import REST
from fleet.providers.base import PROGRESS_FEED
from jobs.models import STARTING


def watch_starts(provider: Provider) -> None:
    if PROGRESS_FEED not in provider.adapter_class.feeds:
        return
    now = timezone.now()
    feed = provider.feeds.filter(name=PROGRESS_FEED.name)
    if provider.jobs.filter(STARTING, listed=True).exists():
        feed.filter(due_at__gt=now + REST / 2).update(due_at=now)
    else:
        # One that is under way puts itself to rest when it is stored.
        feed.filter(due_at__lt=now + REST / 2, lease="").update(due_at=now + REST, failures=0, error="")
