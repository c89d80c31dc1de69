"""Which alerts and requests a person may see and handle. Every page and API route goes through here."""

from django.db.models import Exists, OuterRef, Q, QuerySet

from dashboard.alerts.kinds import KINDS
from dashboard.alerts.models import Alert, AlertQuerySet, ExtensionRequest
from fleet.permissions import Actor
from jobs.models import Job, Sweep
from jobs.permissions import owned_or_led, points_at_led
from jobs.usage.budgets import led_budgets

_ABOUT_MACHINES = [name for name, kind in KINDS.items() if not kind.personal]


def about_led(actor: Actor) -> Q:
    """The alerts about the jobs, sweeps and budgets of the projects that they lead."""
    found = points_at_led(Job, "job", actor) | points_at_led(Sweep, "sweep", actor)
    for pk, project in led_budgets(actor):  # a budget may have been another project's when an alert was raised
        found |= Q(kind="budget", key__startswith=f"{pk} ", key__endswith=f" project {project}")
    return found


def visible_alerts(actor: Actor) -> AlertQuerySet:
    if actor.sees_everyone:
        return Alert.objects.raised()
    theirs = Alert.people.through.objects.filter(user=actor.user_id).values("alert")
    return Alert.objects.raised().filter(Q(kind__in=_ABOUT_MACHINES) | Q(pk__in=theirs) | about_led(actor))


def visible_requests(actor: Actor) -> QuerySet[ExtensionRequest]:
    """A reason is written for operators. A job has one request at a time, so those who act on it see that too."""
    if actor.is_operator:
        return ExtensionRequest.objects.all()
    on_theirs = Job.objects.filter(owned_or_led(actor), pk=OuterRef("job")) if actor.can_act else Job.objects.none()
    return ExtensionRequest.objects.filter(Q(user=actor.user_id) | Exists(on_theirs))


def may_handle(actor: Actor, alert: Alert) -> bool:
    """A researcher handles the alerts of the jobs that they own or lead. The rest concern other people too."""
    return not actor.why_forbidden(alert.job)
