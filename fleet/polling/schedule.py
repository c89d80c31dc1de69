"""Beat's part: telling the workers which feeds are due."""

from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from fleet import leases
from fleet.broker import POLL_QUEUE, drop_oldest, nudge_feed
from fleet.models import Feed

POLL_SLOTS = 128  # threads of one poll worker; they start only when needed
RESEND_AFTER = timedelta(seconds=10)
SPARE_NUDGES = 100  # kept in the queue, beyond two for each feed


def dispatch_due_feeds() -> int:
    now = timezone.now()
    unsent = Q(dispatched_at=None) | Q(dispatched_at__lte=now - RESEND_AFTER)
    due = Feed.objects.filter(leases.unleased(), unsent, due_at__lte=now)
    sent, again = 0, False
    retry_slots: int | None = None
    for feed_id, failures, sent_before in due.order_by("due_at").values_list("pk", "failures", "dispatched_at"):
        if failures:
            # Feeds that fail get half the slots at most, so that hanging providers never crowd out sound ones.
            if retry_slots is None:
                retry_slots = POLL_SLOTS // 2 - Feed.objects.filter(failures__gt=0, leased_until__gt=now).count()
            if retry_slots <= 0:
                continue
            retry_slots -= 1
        if due.filter(pk=feed_id).update(dispatched_at=now):  # a second beat finds it taken
            if not nudge_feed(feed_id):
                break
            sent += 1
            again |= sent_before is not None
    if again:
        drop_oldest(POLL_QUEUE, keep=2 * Feed.objects.count() + SPARE_NUDGES)
    return sent
