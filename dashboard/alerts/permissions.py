"""Which alerts and requests a person may see and handle. Every page and API route goes through here."""

from django.db.models import Q, QuerySet

from dashboard.alerts.kinds import KINDS
from dashboard.alerts.models import Alert, AlertQuerySet, ExtensionRequest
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


def may_handle(actor: Actor, alert: Alert) -> bool:
    """A researcher handles the alerts of their own jobs. The rest concern other people too."""
    job = alert.job
    return not (actor.why_forbidden(job) if job else actor.why_forbidden(None))
