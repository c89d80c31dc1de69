"""What a person may see. Every page and API route reads its rows through here."""

from django.db.models import Q, QuerySet

from dashboard.alerts.models import Alert, Case, ExtensionRequest
from dashboard.alerts.models.alerts import AlertQuerySet
from fleet.people import Actor


def visible_alerts(actor: Actor) -> AlertQuerySet:
    """All of them, as everyone sees all jobs. `Alert.people` says whose each is, for the kinds that are `personal`."""
    return Alert.objects.raised()


def visible_requests(actor: Actor) -> QuerySet[ExtensionRequest]:
    """A reason is written for operators."""
    return ExtensionRequest.objects.filter(Q() if actor.is_operator else Q(user=actor.user_id))


def visible_cases(actor: Actor) -> QuerySet[Case]:
    """Others see those in which they were warned."""
    return Case.objects.filter(Q() if actor.is_operator else Q(first_warning__user=actor.user_id))
