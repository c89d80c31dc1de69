"""Notifications: who gets which topic, storing messages, and sending them.

A message is stored in the transaction of the change that causes it, and sent afterwards. So a crash can repeat a
message, but never loses one.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from functools import cached_property

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts.kinds import TOPICS
from dashboard.alerts.models import (
    Alert,
    Delivery,
    DeliveryState,
    Destination,
    Phase,
    Preference,
    Severity,
    format_time,
)
from dashboard.alerts.secret_links import secret_links
from dashboard.alerts.transports import (
    EMAIL,
    READ_BY_PEOPLE,
    NotDelivered,
    Notification,
    Unanswered,
    Unavailable,
    escape_for_chat,
    send_mail,
    send_to_service,
)
from dashboard.links import link, site_address
from fleet import broker, encryption, leases
from fleet.actions.targets import Refusal
from fleet.db import release_connection
from fleet.models import ChangeCounter, Identity, Provider
from fleet.providers.errors import ProviderError
from fleet.providers.reports import JobKind
from fleet.providers.utils.text import clean
from jobs.models import Job

logger = logging.getLogger(__name__)

TEST = "test"
TESTS_AN_HOUR = 10
TO_PEOPLE = Q(destination=None) | Q(destination__service__in=READ_BY_PEOPLE)  # the rest go to machine receivers
RETRY_AFTER = (30, 120, 600, 1800)  # seconds
LATE = timedelta(minutes=15)  # from then on a message says when it was written
LEASE_SECONDS = 120
SEND_FOR_SECONDS = 30  # after which a sender frees its worker
SENDERS = 4
IN_ONE_MAIL = 200
LISTED_IN_CHAT = 5  # the rest are counted, so that a burst does not flood the room

NO_PASSWORD = (
    "You get this mail because an admin has linked your address to your jobs. You have no password for gpudeck, so "
    "you cannot sign in yet. Use your invitation if you have one, or else ask the admins of the GPUs for one."
)

Recipient = User | Destination

_stop_links: dict[str, Callable[[User], str]] = {}


def register_stop_link(topic: str, path_for: Callable[[User], str]) -> None:
    """A person's mails on that topic end with this link, which is made at sending and never stored."""
    _stop_links[topic] = path_for


def why_unreachable(user: User) -> str:
    if not settings.EMAIL_HOST:
        return "No mail server is set up."
    if not user.is_active:
        return f"The account {user.username} is switched off."
    return "" if user.email else f"{user.username} has no e-mail address."


class Audience:
    """Reads people and destinations once, however many alerts there are."""

    @cached_property
    def users(self) -> dict[int, User]:
        return User.objects.filter(is_active=True).in_bulk()

    @cached_property
    def _operators(self) -> list[User]:
        return [user for user in self.users.values() if user.is_staff]

    @cached_property
    def _by_name(self) -> dict[str, User]:
        return {user.username: user for user in self.users.values()}

    @cached_property
    def _links(self) -> dict[tuple[int, str], int]:
        return {(pk, name): user for pk, name, user in Identity.objects.values_list("provider", "username", "user")}

    @cached_property
    def _choices(self) -> dict[int, dict[str, bool]]:
        return dict(Preference.objects.values_list("user", "choices"))

    @cached_property
    def _destinations(self) -> list[Destination]:
        return list(Destination.objects.filter(enabled=True))

    def owner(self, provider: Provider, name: str) -> User | None:
        """The reverse of `Actor.names_at`."""
        if linked := self._links.get((provider.pk, name)):
            return self.users.get(linked)
        return self._by_name.get(name) if provider.settings.get("same_usernames") else None

    def is_subscribed(self, user: User, topic: str) -> bool:
        kind = TOPICS[topic]
        default = self.is_subscribed(user, kind.follows) if kind.follows else kind.subscribed
        return self._choices.get(user.pk, {}).get(topic, default)

    def recipients(self, topic: str, concerned: Iterable[User] = ()) -> list[Recipient]:
        people = concerned if TOPICS[topic].personal else self._operators
        destinations = [destination for destination in self._destinations if topic in destination.topics]
        return [*(user for user in people if self.is_subscribed(user, topic)), *destinations]


# Storing messages.


@dataclass(frozen=True)
class Anonymous:
    """A message in words that name no person, project or job."""

    subject: str
    body: str = ""
    path: str = ""


@dataclass(frozen=True)
class Message:
    topic: str
    subject: str
    body: str
    path: str = ""
    path_label: str = ""
    alert: Alert | None = None
    key: str = ""  # from `key_of`, for a subject that gets several messages
    phase: Phase = Phase.EVENT
    anonymous: Anonymous = Anonymous("A message from gpudeck")


def job_noun(job: Job) -> str:
    return "server" if job.kind == JobKind.SERVER else "job"


def job_title(job: Job) -> str:
    return f"{job_noun(job).capitalize()} {clean(str(job), 100)}"


def key_of(noun: str, pk: int, began: datetime) -> str:
    """The time keeps it apart from a row with the same id at another site, or from before a restore."""
    return f"gpudeck-{noun}-{pk}-{int(began.timestamp())}"


def post(message: Message, recipients: Iterable[Recipient]) -> list[Delivery]:
    return post_all([(message, recipients)])


def post_all(messages: Iterable[tuple[Message, Iterable[Recipient]]], apart: timedelta = timedelta()) -> list[Delivery]:
    """People who cannot be reached are left out. Each message is due that long after the one before."""
    return Delivery.objects.bulk_create(
        Delivery(
            user=recipient if isinstance(recipient, User) else None,
            destination=None if isinstance(recipient, User) else recipient,
            recipient=str(recipient),
            topic=message.topic,
            alert=message.alert,
            key=message.key or f"gpudeck-message-{uuid.uuid4().hex}",
            phase=message.phase,
            anonymous={} if isinstance(recipient, User) else asdict(message.anonymous),
            subject=clean(" ".join(message.subject.split()), 200),
            body=message.body,
            path=message.path,
            path_label=message.path_label,
            due_at=timezone.now() + place * apart,
        )
        for place, (message, recipients) in enumerate(messages)
        for recipient in dict.fromkeys(recipients)
        if not (isinstance(recipient, User) and why_unreachable(recipient))
    )


def notified_receivers(keys: Iterable[str]) -> Mapping[str, list[Destination]]:
    """By key: the machine receivers that may have an incident open. Even a try that failed can have arrived."""
    never_sent = Q(state=DeliveryState.DROPPED, tries=0, lease="")
    sent = Delivery.objects.filter(~never_sent, key__in=keys, destination__enabled=True)
    found: dict[str, list[Destination]] = {}
    for delivery in sent.exclude(TO_PEOPLE).select_related("destination"):
        assert delivery.destination
        found.setdefault(delivery.key, []).append(delivery.destination)
    return found


def drop(deliveries: QuerySet[Delivery], why: str) -> int:
    return deliveries.filter(state=DeliveryState.WAITING).update(state=DeliveryState.DROPPED, error=why, due_at=None)


def enqueue_sender() -> None:
    broker.enqueue("dashboard.alerts.tasks.deliver", broker.POLL_QUEUE)


@transaction.atomic
def post_test(recipient: Recipient, sender: User) -> Delivery:
    if isinstance(recipient, User) and (why := why_unreachable(recipient)):
        raise Refusal(why)
    recent = recipient.deliveries.filter(topic=TEST, created_at__gt=timezone.now() - timedelta(hours=1))
    if recent.count() >= TESTS_AN_HOUR:
        raise Refusal(f"At most {TESTS_AN_HOUR} tests go to one address in an hour.")
    subject, body = "Test message", "sent this test. Messages arrive here."
    message = Message(TEST, subject, f"{sender} {body}", anonymous=Anonymous(subject, f"An admin {body}"))
    (delivery,) = post(message, [recipient])
    ChangeCounter.bump("deliveries")
    transaction.on_commit(enqueue_sender)
    return delivery


# Sending what is due: claim it, send outside any transaction, and record how it went.
# What waits for a person, mailing list or chat room on one topic goes as one message. A machine receiver gets each by
# itself.


def _under_way() -> QuerySet[Delivery]:
    return Delivery.objects.filter(leased_until__gt=timezone.now())


def _claimable() -> QuerySet[Delivery]:
    return Delivery.objects.filter(leases.unleased(), due_at__lte=timezone.now())


def _due() -> QuerySet[Delivery]:
    """A destination takes one sender at a time, and never gets an alert's end before its start."""
    same = Delivery.objects.filter(destination=OuterRef("destination"), key=OuterRef("key"))
    earlier = same.filter(pk__lt=OuterRef("pk"), due_at__isnull=False)
    busy = _under_way().filter(destination=OuterRef("destination"))
    return _claimable().filter(~Exists(earlier), ~Exists(busy))


def needs_sender() -> bool:
    return _due().exists() and _under_way().values("lease").distinct().count() < SENDERS


def send_due() -> None:
    until = time.monotonic() + SEND_FOR_SECONDS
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
        listed = _transmit(batch)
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
    return destination.enabled or delivery.topic == TEST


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
    elif failure.permanent or delivery.topic == TEST or delivery.tries >= len(RETRY_AFTER):
        state = DeliveryState.UNCONFIRMED if isinstance(failure, Unanswered) else DeliveryState.FAILED
        waiting.update(state=state, due_at=None, error=str(failure))
    else:
        waiting.update(due_at=now + timedelta(seconds=RETRY_AFTER[delivery.tries]), error=str(failure))
    row.update(tries=delivery.tries + 1, lease="", leased_until=None)


def _transmit(batch: Sequence[Delivery]) -> int:
    """Returns how many of them the message listed in full."""
    first, destination = batch[0], batch[0].destination
    if first.user:
        if why := why_unreachable(first.user):
            raise NotDelivered(why, permanent=True)
        return _mail_person(first.user, batch)
    if destination is None or not _is_tried(destination, first):
        raise NotDelivered("Its recipient was removed or switched off.", permanent=True)
    try:
        address = encryption.decrypt(destination.secret)["address"]
    except ProviderError:
        raise NotDelivered("Its address was encrypted with another key. Enter it again.", permanent=True) from None
    if not destination.gets_names:  # decided now, so that a change of the setting covers what already waits
        for delivery in batch:
            delivery.subject, delivery.body, delivery.path = (
                delivery.anonymous[part] for part in ("subject", "body", "path")
            )
    if destination.service == EMAIL:
        return _mail(address, batch)
    subject, body = _compose(batch, LISTED_IN_CHAT, lambda text: escape_for_chat(_break_links(text)))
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


def _mail_person(user: User, batch: Sequence[Delivery]) -> int:
    topic, endings, stop_url = batch[0].topic, [], ""
    if not user.can_sign_in and any(delivery.path for delivery in batch):
        endings.append(NO_PASSWORD)
    if topic in secret_links:
        for delivery in batch:
            delivery.path = delivery.path or secret_links[topic](delivery)
    if topic in _stop_links:
        stop_url = site_address() + _stop_links[topic](user)
        endings.append(f"Stop these mails: {stop_url}")
    return _mail(user.email, batch, endings, stop_url)


def _mail(address: str, batch: Sequence[Delivery], endings: Sequence[str] = (), stop_url: str = "") -> int:
    message_id = uuid.uuid5(uuid.NAMESPACE_URL, " ".join(f"{item.key}/{item.pk}" for item in batch)).hex
    subject, body = _compose(batch, len(batch), _break_links)
    send_mail(address, subject, "\n\n".join([body, *endings]), message_id, stop_url)
    return len(batch)


def _break_links(text: str) -> str:
    """Providers' text is in it, and only our own addresses are to be links."""
    return text.replace("://", "[:]//")


def _compose(batch: Sequence[Delivery], listed: int, safe: Callable[[str], str]) -> tuple[str, str]:
    several = len(batch) > 1
    parts = [
        "\n".join(
            filter(None, (safe(item.subject) if several else "", safe(item.body), _delay_line(item), _link_line(item)))
        )
        for item in batch[:listed]
    ]
    if len(batch) > listed:
        parts.append(f"{len(batch) - listed} more: {site_address()}{link('alerts')}")
    subject = safe(batch[0].subject) + (f" (and {len(batch) - 1} more)" if several else "")
    return subject, "\n\n".join(parts) or subject


def _delay_line(delivery: Delivery) -> str:
    late = timezone.now() - delivery.created_at > LATE
    return f"This message was delayed. It was written on {format_time(delivery.created_at)}." if late else ""


def _link_line(delivery: Delivery) -> str:
    return f"{delivery.path_label or 'See'}: {site_address()}{delivery.path}" if delivery.path else ""
