"""What a person may see. Every page and API route reads its rows through here."""

from django.db.models import Q, QuerySet

from dashboard.alerts.kinds import KINDS
from dashboard.alerts.models import Alert, Case, ExtensionRequest
from dashboard.alerts.models.alerts import AlertQuerySet
from fleet.permissions import Actor

_ABOUT_MACHINES = [name for name, kind in KINDS.items() if not kind.personal]


def visible_alerts(actor: Actor) -> AlertQuerySet:
    if actor.sees_everyone:
        return Alert.objects.raised()
    theirs = Alert.people.through.objects.filter(user=actor.user_id).values("alert")
    return Alert.objects.raised().filter(Q(kind__in=_ABOUT_MACHINES) | Q(pk__in=theirs))


def visible_requests(actor: Actor) -> QuerySet[ExtensionRequest]:
    """A reason is written for operators."""
    return ExtensionRequest.objects.filter(Q() if actor.is_operator else Q(user=actor.user_id))


def visible_cases(actor: Actor) -> QuerySet[Case]:
    """Others see those in which they were warned."""
    return Case.objects.filter(Q() if actor.is_operator else Q(first_warning__user=actor.user_id))
