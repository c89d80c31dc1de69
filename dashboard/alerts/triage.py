"""Finding, acknowledging and silencing alerts."""

from datetime import timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from dashboard.alerts import notifications
from dashboard.alerts.models import TOPIC, Alert
from dashboard.alerts.permissions import may_handle, visible_alerts
from fleet import audit
from fleet.actions.targets import Forbidden, Invalid, Refusal
from fleet.models import ChangeCounter
from fleet.permissions import Actor

LONGEST_SILENCE = 30 * 1440  # minutes
MOST_AT_ONCE = 200  # alerts of one problem that a button handles


def filter_alerts(actor: Actor, *, state: str, q: str, kind: str, provider: str, mine: bool) -> QuerySet[Alert]:
    alerts = visible_alerts(actor)
    if state in ("open", "silenced"):
        alerts = alerts.open() if state == "open" else alerts.open().filter(silenced_until__gt=timezone.now())
    elif state == "resolved":
        alerts = alerts.filter(resolved_at__isnull=False)
    wanted = {"title__icontains": q, "kind": kind, "provider__name": provider, "people": mine and actor.user_id}
    return alerts.filter(**{column: value for column, value in wanted.items() if value})


def _require_open(actor: Actor, alert: Alert) -> None:
    if not may_handle(actor, alert):
        raise Forbidden("Only operators, and the owner or a lead of the alert's job, can do this.")
    if alert.resolved_at:
        raise Refusal("This alert is resolved already.")


@transaction.atomic
def acknowledge(actor: Actor, alert: Alert) -> None:
    _require_open(actor, alert)
    unclaimed = Alert.objects.filter(pk=alert.pk, acknowledged_at=None)
    with audit.changing("alert", alert, _audit_values, "acknowledge"):
        unclaimed.update(acknowledged_at=timezone.now(), acknowledged_by=actor.name)
    ChangeCounter.bump(TOPIC)


@transaction.atomic
def silence(actor: Actor, alert: Alert, minutes: int) -> None:
    """Zero minutes ends the silence."""
    _require_open(actor, alert)
    if not 0 <= minutes <= LONGEST_SILENCE:
        raise Invalid(f"Give the minutes of silence: a whole number from 0 to {LONGEST_SILENCE:,}.")
    with audit.changing("alert", alert, _audit_values, "silence" if minutes else "end_silence"):
        _set_silence(actor, alert, minutes)
    ChangeCounter.bump(TOPIC)


def _set_silence(actor: Actor, alert: Alert, minutes: int) -> None:
    earlier = Alert.objects.filter(kind=alert.kind, key=alert.key, silenced_until__isnull=False)
    earlier.update(silenced_until=None, silenced_by="")
    if minutes:
        until = timezone.now() + timedelta(minutes=minutes)
        Alert.objects.filter(pk=alert.pk).update(silenced_until=until, silenced_by=actor.name)
        if notifications.drop(alert.deliveries.all(), "The alert was silenced first."):
            Alert.objects.filter(pk=alert.pk).update(untold=True)


def _audit_values(alert: Alert) -> audit.Values:
    return {
        "acknowledged by": alert.acknowledged_by,
        "silenced until": alert.silenced_until if alert.silenced else None,
    }
