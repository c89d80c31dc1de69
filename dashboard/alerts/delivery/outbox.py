"""Messages are stored with the change that causes them, and sent afterwards."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts.delivery.audience import Recipient, why_unreachable
from dashboard.alerts.delivery.services import READ_BY_PEOPLE
from dashboard.alerts.models import Alert, Delivery, DeliveryState, Destination, Phase
from fleet import broker
from fleet.actions.targets import Refusal
from fleet.models import ChangeCounter
from fleet.providers.utils.text import clean

TEST = "test"
TESTS_AN_HOUR = 10
TO_PEOPLE = Q(destination=None) | Q(destination__service__in=READ_BY_PEOPLE)  # the rest go to machine receivers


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
    key: str = ""  # from `key_of`, for what is told of more than once
    phase: Phase = Phase.EVENT
    anonymous: Anonymous = Anonymous("A message from gpudeck")


def key_of(noun: str, pk: int, began: datetime) -> str:
    """The time tells it from its namesake at another site, or from before a restore."""
    return f"gpudeck-{noun}-{pk}-{int(began.timestamp())}"


def post(message: Message, recipients: Iterable[Recipient]) -> list[Delivery]:
    return post_all([(message, recipients)])


def post_all(letters: Iterable[tuple[Message, Iterable[Recipient]]]) -> list[Delivery]:
    """People who cannot be reached are left out."""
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
            due_at=timezone.now(),
        )
        for message, recipients in letters
        for recipient in dict.fromkeys(recipients)
        if not (isinstance(recipient, User) and why_unreachable(recipient))
    )


def machines_told(keys: Iterable[str]) -> Mapping[str, list[Destination]]:
    """By key: the machine receivers that may have it open. Even a try that failed can have arrived."""
    never_sent = Q(state=DeliveryState.DROPPED, tries=0, lease="")
    sent = Delivery.objects.filter(~never_sent, key__in=keys, destination__enabled=True)
    found: dict[str, list[Destination]] = {}
    for delivery in sent.exclude(TO_PEOPLE).select_related("destination"):
        assert delivery.destination
        found.setdefault(delivery.key, []).append(delivery.destination)
    return found


def drop(deliveries: QuerySet[Delivery], why: str) -> int:
    return deliveries.filter(state=DeliveryState.WAITING).update(state=DeliveryState.DROPPED, error=why, due_at=None)


def nudge_sender() -> None:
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
    transaction.on_commit(nudge_sender)
    return delivery
