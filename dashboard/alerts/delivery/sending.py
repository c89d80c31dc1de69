"""Sending what is due: claim it, send outside any transaction, and record how it went.

What waits for a person, mailing list or chat room on one topic goes as one message. A machine receiver gets each by
itself. A crash can repeat a message, and never loses it.
"""

import logging
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from dashboard.alerts.delivery import outbox
from dashboard.alerts.delivery.audience import why_unreachable
from dashboard.alerts.delivery.errors import NotDelivered, Unanswered, Unavailable
from dashboard.alerts.delivery.mail import send_mail
from dashboard.alerts.delivery.services import EMAIL, READ_BY_PEOPLE, Notification, inert, send_to_service
from dashboard.alerts.models import Delivery, DeliveryState, Destination, Severity
from dashboard.alerts.moments import clock
from dashboard.links import link, site_address
from fleet import encryption, leases
from fleet.db import release_connection
from fleet.models import ChangeCounter
from fleet.providers.errors import ProviderError

logger = logging.getLogger(__name__)

RETRY_AFTER = (30, 120, 600, 1800)  # seconds
LATE = timedelta(minutes=15)  # from then on a message says when it was written
LEASE_SECONDS = 120
SHIFT_SECONDS = 30
SENDERS = 4
IN_ONE_MAIL = 200
LISTED_IN_CHAT = 5  # the rest are counted, so that a burst does not flood the room


def _under_way() -> QuerySet[Delivery]:
    return Delivery.objects.filter(leased_until__gt=timezone.now())


def _claimable() -> QuerySet[Delivery]:
    return Delivery.objects.filter(leases.unleased(), due_at__lte=timezone.now())


def _due() -> QuerySet[Delivery]:
    """A destination takes one sender at a time, and hears of an alert in order: never of its end before its start."""
    same = Delivery.objects.filter(destination=OuterRef("destination"), key=OuterRef("key"))
    earlier = same.filter(pk__lt=OuterRef("pk"), due_at__isnull=False)
    busy = _under_way().filter(destination=OuterRef("destination"))
    return _claimable().filter(~Exists(earlier), ~Exists(busy))


def needs_sender() -> bool:
    return _due().exists() and _under_way().values("lease").distinct().count() < SENDERS


def send_due() -> None:
    until = time.monotonic() + SHIFT_SECONDS
    while time.monotonic() < until and (first := _due().order_by("due_at", "pk").first()):
        ids = [first.pk]
        if first.destination is None or first.destination.service in READ_BY_PEOPLE:
            alike = _due().filter(user=first.user_id, destination=first.destination_id, topic=first.topic)
            ids = list(alike.order_by("pk").values_list("pk", flat=True)[:IN_ONE_MAIL])
        if lease := leases.claim(_claimable().filter(pk__in=ids), LEASE_SECONDS):
            _send(Delivery.objects.filter(pk__in=ids, lease=lease))


def _send(ours: QuerySet[Delivery]) -> None:
    batch = list(ours.select_related("user", "destination", "alert").order_by("pk"))
    release_connection()
    listed, failure = len(batch), None
    try:
        listed = _hand_over(batch)
    except NotDelivered as error:
        failure = error
    except Exception as error:  # its text and traceback could hold the address
        logger.error("Sending message %s met a %s", batch[0].pk, type(error).__name__)
        failure = NotDelivered(f"gpudeck could not send this ({type(error).__name__}).")
    with transaction.atomic():
        if (destination := batch[0].destination) and _is_tried(destination, batch[0]):
            _record_destination(destination, failure)
        for place, delivery in enumerate(batch):
            _record(ours.filter(pk=delivery.pk), delivery, failure, listed=place < listed)
        ChangeCounter.bump("deliveries")


def _is_tried(destination: Destination, delivery: Delivery) -> bool:
    return destination.enabled or delivery.topic == outbox.TEST


def _record_destination(destination: Destination, failure: NotDelivered | None) -> None:
    Destination.objects.filter(pk=destination.pk, secret=destination.secret).update(error=str(failure or ""))
    if isinstance(failure, Unavailable):  # or its backlog would keep the senders from everyone else's messages
        later = timezone.now() + timedelta(seconds=RETRY_AFTER[0])
        destination.deliveries.filter(due_at__lt=later).update(due_at=later)


def _record(row: QuerySet[Delivery], delivery: Delivery, failure: NotDelivered | None, *, listed: bool) -> None:
    now, waiting = timezone.now(), row.filter(state=DeliveryState.WAITING)  # it may have been dropped meanwhile
    if failure is None and listed:
        row.update(state=DeliveryState.DELIVERED, delivered_at=now, due_at=None, error="")
    elif failure is None:
        row.update(state=DeliveryState.COUNTED, due_at=None, error="The message gave only the number of these.")
    elif failure.for_good or delivery.topic == outbox.TEST or delivery.tries >= len(RETRY_AFTER):
        state = DeliveryState.UNCONFIRMED if isinstance(failure, Unanswered) else DeliveryState.FAILED
        waiting.update(state=state, due_at=None, error=str(failure))
    else:
        waiting.update(due_at=now + timedelta(seconds=RETRY_AFTER[delivery.tries]), error=str(failure))
    row.update(tries=delivery.tries + 1, lease="", leased_until=None)


def _hand_over(batch: Sequence[Delivery]) -> int:
    """Returns how many of them the message spelled out."""
    first, destination = batch[0], batch[0].destination
    if first.user:
        if why := why_unreachable(first.user):
            raise NotDelivered(why, for_good=True)
        return _mail(first.user.email, batch)
    if destination is None or not _is_tried(destination, first):
        raise NotDelivered("Its recipient was removed or switched off.", for_good=True)
    try:
        address = encryption.decrypt(destination.secret)["address"]
    except ProviderError:
        raise NotDelivered("Its address was encrypted with another key. Enter it again.", for_good=True) from None
    if not destination.gets_names:  # decided now, so that a change of the setting covers what already waits
        for delivery in batch:
            delivery.subject, delivery.body, delivery.path = (
                delivery.anonymous[part] for part in ("subject", "body", "path")
            )
    if destination.service == EMAIL:
        return _mail(address, batch)
    subject, body = _compose(batch, LISTED_IN_CHAT, lambda text: inert(_unlinked(text)))
    notification = Notification(
        subject=subject,
        body=body,
        key=first.key,
        phase=first.phase,
        topic=first.topic,
        severity=first.alert.severity if first.alert else Severity.NOTICE.value,
        url=site_address() + (first.path or link("alerts")),
    )
    send_to_service(address, notification)
    return LISTED_IN_CHAT


def _mail(address: str, batch: Sequence[Delivery]) -> int:
    message_id = uuid.uuid5(uuid.NAMESPACE_URL, " ".join(f"{item.key}/{item.pk}" for item in batch)).hex
    send_mail(address, *_compose(batch, len(batch), _unlinked), message_id)
    return len(batch)


def _unlinked(text: str) -> str:
    """Providers' text is in it, and only our own addresses are to be links."""
    return text.replace("://", "[:]//")


def _compose(batch: Sequence[Delivery], listed: int, safe: Callable[[str], str]) -> tuple[str, str]:
    several = len(batch) > 1
    parts = [
        "\n".join(filter(None, (safe(item.subject) if several else "", safe(item.body), _delay(item), _link(item))))
        for item in batch[:listed]
    ]
    if len(batch) > listed:
        parts.append(f"{len(batch) - listed} more: {site_address()}{link('alerts')}")
    subject = safe(batch[0].subject) + (f" (and {len(batch) - 1} more)" if several else "")
    return subject, "\n\n".join(parts) or subject


def _delay(delivery: Delivery) -> str:
    late = timezone.now() - delivery.created_at > LATE
    return f"This message was delayed. It was written on {clock(delivery.created_at)}." if late else ""


def _link(delivery: Delivery) -> str:
    return f"{delivery.path_label or 'See'}: {site_address()}{delivery.path}" if delivery.path else ""
