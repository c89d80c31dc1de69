"""Sending what is due: claim it, send outside any transaction, and record how it went.

What waits for one recipient on one topic goes as one message. A crash can repeat it, and never loses it.
"""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from dashboard.alerts.delivery import outbox
from dashboard.alerts.delivery.audience import why_unreachable
from dashboard.alerts.delivery.errors import NotDelivered
from dashboard.alerts.delivery.mail import send_mail
from dashboard.alerts.delivery.services import EMAIL, inert, send_to_service
from dashboard.alerts.links import link, site_address
from dashboard.alerts.models import Delivery, DeliveryState, Severity
from fleet import encryption, leases
from fleet.models import ChangeCounter
from fleet.providers.errors import ProviderError

logger = logging.getLogger(__name__)

RETRY_AFTER = (30, 120, 600, 1800)  # seconds
OVERDUE = timedelta(minutes=15)
LEASE_SECONDS = 120
SHIFT_SECONDS = 30
SENDERS = 4
IN_ONE_MAIL = 200
LISTED_IN_CHAT = 5  # the rest are counted, since chat services cut long messages off
_LEVELS: dict[str, str] = {Severity.CRITICAL: "failure", Severity.WARNING: "warning"}


def _due() -> QuerySet[Delivery]:
    return Delivery.objects.filter(leases.unleased(), due_at__lte=timezone.now())


def needs_sender() -> bool:
    busy = Delivery.objects.filter(due_at__isnull=False, leased_until__gt=timezone.now())
    return _due().exists() and busy.values("lease").distinct().count() < SENDERS


def send_due() -> None:
    if outbox.drop(_due().filter(due_at__lt=timezone.now() - OVERDUE), "It was old news by the time a worker ran."):
        ChangeCounter.bump("deliveries")
    until = time.monotonic() + SHIFT_SECONDS
    while time.monotonic() < until and (first := _due().order_by("due_at", "pk").first()):
        alike = _due().filter(user=first.user_id, destination=first.destination_id, topic=first.topic)
        ids = list(alike.order_by("pk").values_list("pk", flat=True)[:IN_ONE_MAIL])
        if lease := leases.claim(_due().filter(pk__in=ids), LEASE_SECONDS):
            _send(Delivery.objects.filter(pk__in=ids, lease=lease))


def _send(ours: QuerySet[Delivery]) -> None:
    batch = list(ours.select_related("user", "destination", "alert").order_by("pk"))
    leases.release_connection()
    failure = None
    try:
        _hand_over(batch)
    except NotDelivered as error:
        failure = error
    except Exception as error:  # its text and traceback could hold the address
        logger.error("Sending message %s met a %s", batch[0].pk, type(error).__name__)
        failure = NotDelivered(f"gpudeck could not send this ({type(error).__name__}).")
    with transaction.atomic():
        for delivery in batch:
            _record(ours.filter(pk=delivery.pk), delivery, failure)
        ChangeCounter.bump("deliveries")


def _record(row: QuerySet[Delivery], delivery: Delivery, failure: NotDelivered | None) -> None:
    now, waiting = timezone.now(), row.filter(state=DeliveryState.WAITING)  # it may have been dropped meanwhile
    if failure is None:
        row.update(state=DeliveryState.DELIVERED, delivered_at=now, due_at=None, error="")
    elif failure.for_good or delivery.topic == outbox.TEST or delivery.tries >= len(RETRY_AFTER):
        waiting.update(state=DeliveryState.FAILED, due_at=None, error=str(failure))
    else:
        waiting.update(due_at=now + timedelta(seconds=RETRY_AFTER[delivery.tries]), error=str(failure))
    row.update(tries=delivery.tries + 1, lease="", leased_until=None)


def _hand_over(batch: Sequence[Delivery]) -> None:
    user, destination, alert = batch[0].user, batch[0].destination, batch[0].alert
    if user:
        if why := why_unreachable(user):
            raise NotDelivered(why, for_good=True)
        send_mail(user.email, *_compose(batch, len(batch), _unlinked))
        return
    if destination is None or not (destination.enabled or batch[0].topic == outbox.TEST):
        raise NotDelivered("Its recipient was removed or switched off.", for_good=True)
    try:
        address = encryption.decrypt(destination.secret)["address"]
    except ProviderError:
        raise NotDelivered("Its address was encrypted with another key. Enter it again.", for_good=True) from None
    if destination.service == EMAIL:
        send_mail(address, *_compose(batch, len(batch), _unlinked))
        return
    lasting = alert and (alert.is_event or not alert.resolved_at)
    level = _LEVELS.get(alert.severity, "info") if alert and lasting else "info"
    send_to_service(address, *_compose(batch, LISTED_IN_CHAT, lambda text: inert(_unlinked(text))), level)


def _unlinked(text: str) -> str:
    """Providers' text is in it, and only our own addresses are to be links."""
    return text.replace("://", "[:]//")


def _compose(batch: Sequence[Delivery], listed: int, safe: Callable[[str], str]) -> tuple[str, str]:
    several = len(batch) > 1
    parts = [
        "\n".join(filter(None, (safe(item.subject) if several else "", safe(item.body), _link(item))))
        for item in batch[:listed]
    ]
    if len(batch) > listed:
        parts.append(f"{len(batch) - listed} more: {site_address()}{link('alerts')}")
    subject = safe(batch[0].subject) + (f" (and {len(batch) - 1} more)" if several else "")
    return subject, "\n\n".join(parts) or subject


def _link(delivery: Delivery) -> str:
    return f"{delivery.path_label or 'See'}: {site_address()}{delivery.path}" if delivery.path else ""
