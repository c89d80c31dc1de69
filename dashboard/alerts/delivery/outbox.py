"""Messages are stored with the change that causes them, and sent afterwards."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts.delivery.audience import Recipient, why_unreachable
from dashboard.alerts.models import Alert, Delivery, DeliveryState
from fleet import broker
from fleet.actions.targets import Refusal
from fleet.models import ChangeCounter
from fleet.providers.text import clean

TEST = "test"
TESTS_AN_HOUR = 10


@dataclass(frozen=True)
class Message:
    topic: str
    subject: str
    body: str
    path: str = ""
    path_label: str = ""
    alert: Alert | None = None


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


def drop(deliveries: QuerySet[Delivery], why: str) -> int:
    return deliveries.filter(state=DeliveryState.WAITING).update(state=DeliveryState.DROPPED, error=why, due_at=None)


def nudge_sender() -> None:
    broker.nudge("dashboard.alerts.tasks.deliver", broker.POLL_QUEUE)


@transaction.atomic
def post_test(recipient: Recipient, sender: User) -> Delivery:
    if isinstance(recipient, User) and (why := why_unreachable(recipient)):
        raise Refusal(why)
    recent = recipient.deliveries.filter(topic=TEST, created_at__gt=timezone.now() - timedelta(hours=1))
    if recent.count() >= TESTS_AN_HOUR:
        raise Refusal(f"At most {TESTS_AN_HOUR} tests go to one address in an hour.")
    (delivery,) = post(Message(TEST, "Test message", f"{sender} sent this test. Messages arrive here."), [recipient])
    ChangeCounter.bump("deliveries")
    transaction.on_commit(nudge_sender)
    return delivery
