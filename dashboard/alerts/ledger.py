"""From what a check finds to alerts: raising, escalating and resolving them, and telling people once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from dashboard.alerts.checks.findings import Check, Finding
from dashboard.alerts.delivery import outbox
from dashboard.alerts.delivery.outbox import Anonymous, Message
from dashboard.alerts.models import Alert, Delivery, DeliveryState, Phase, Severity
from dashboard.alerts.rules import Setting
from dashboard.alerts.scene import Scene
from dashboard.alerts.turn import Turn
from dashboard.links import link
from fleet.db import chunks
from fleet.providers.utils.text import clean

GRAVITY = ["", Severity.NOTICE, Severity.WARNING, Severity.CRITICAL]
MAY_HAVE_ARRIVED = (DeliveryState.DELIVERED, DeliveryState.COUNTED, DeliveryState.UNCONFIRMED)


@dataclass
class _Change:
    alert: Alert
    values: dict[str, object] = field(default_factory=dict)
    announce: Finding | None = None
    recovered: bool = False
    silenced: bool = False

    def set(self, **values: object) -> "_Change":
        """Only what differs is written, so that an operator's acknowledgement meanwhile is kept."""
        for name, value in values.items():
            if getattr(self.alert, name) != value:
                setattr(self.alert, name, value)
                self.values[name] = value
        return self


def settle(turn: Turn, scene: Scene, setting: Setting, check: Check) -> None:
    standing = {alert.key: alert for alert in Alert.objects.filter(kind=setting.kind.name, resolved_at=None)}
    results = list(check(scene, setting, standing)) if setting.enabled else []
    found = {item.key: item for item in reversed(results) if isinstance(item, Finding)}
    unknown = {item.key for item in results} - found.keys()
    if setting.kind.event:
        for keys in chunks(list(found)):
            for key in Alert.objects.filter(kind=setting.kind.name, key__in=keys).values_list("key", flat=True):
                found.pop(key, None)
    changes = [_present(scene, setting, item, standing.get(item.key)) for item in reversed(found.values())]
    changes += [_absent(scene, setting, alert, key in unknown) for key, alert in standing.items() if key not in found]
    for some in chunks([change for change in changes if change.values]):
        with turn.writing():
            _write(scene, setting, some)


def _present(scene: Scene, setting: Setting, finding: Finding, alert: Alert | None) -> _Change:
    alert = alert or Alert(kind=setting.kind.name, key=finding.key, seen_at=scene.now)
    change = _Change(alert).set(
        severity=finding.severity,
        title=clean(finding.title),
        anonymous_title=clean(finding.anonymous_title),
        detail=clean(finding.detail, 2000),
        path=finding.path,
        provider_id=finding.provider_id,
        job_id=finding.job_id,
        clear_since=None,
        unknown=False,
    )
    if alert.raised_at is None and scene.now - alert.seen_at >= setting.span("raise_after"):
        change.set(raised_at=scene.now, resolved_at=scene.now if setting.kind.event else None)
    if alert.raised_at and GRAVITY.index(finding.severity) > GRAVITY.index(alert.told_severity):
        change.set(told_severity=finding.severity, acknowledged_at=None, acknowledged_by="")
        change.announce = finding
    elif alert.untold and not alert.silenced:
        change.announce = finding
    if change.announce:
        change.set(untold=False)
    return _ease(scene, setting, change)


def _ease(scene: Scene, setting: Setting, change: _Change) -> _Change:
    """Once it has been milder, or clear, for as long as it takes to resolve, growing grave again is news."""
    alert = change.alert
    if not alert.clear_since and GRAVITY.index(alert.severity) >= GRAVITY.index(alert.told_severity):
        return change.set(milder_since=None)
    since = alert.milder_since or scene.now
    if scene.now - since < setting.span("resolve_after"):
        return change.set(milder_since=since)
    return change.set(milder_since=None, told_severity=alert.severity)


def _absent(scene: Scene, setting: Setting, alert: Alert, unknown: bool) -> _Change:
    change = _Change(alert)
    archived = alert.provider_id is not None and alert.provider_id not in scene.sources
    if alert.raised_at is None or archived or not setting.enabled:
        return change.set(resolved_at=scene.now)
    if unknown or (alert.provider_id is not None and alert.provider_id not in scene.current):
        return change.set(unknown=True, clear_since=None, milder_since=None)
    since = alert.clear_since or scene.now
    change.recovered = scene.now - since >= setting.span("resolve_after")
    change.set(unknown=False, clear_since=since, resolved_at=scene.now if change.recovered else None)
    return _ease(scene, setting, change)


def _write(scene: Scene, setting: Setting, changes: Sequence[_Change]) -> None:
    """A few queries for them all."""
    brief = {change.alert.pk for change in changes if change.alert.resolved_at and not change.alert.raised_at}
    Alert.objects.filter(pk__in=brief).delete()
    changes = [change for change in changes if change.alert.pk not in brief]
    if not setting.kind.event:
        _inherit_silences(scene, setting, [change for change in changes if change.announce or change.recovered])
    by_fields = defaultdict(list)
    for change in changes:
        if change.alert.pk:
            by_fields[tuple(sorted(change.values))].append(change.alert)
    for fields, alerts in by_fields.items():
        Alert.objects.bulk_update(alerts, fields)
    Alert.objects.bulk_create(change.alert for change in changes if not change.alert.pk)
    _announce(scene, changes)
    if not setting.kind.event and (over := [change for change in changes if change.alert.resolved_at]):
        _tell_of_end(scene, setting, over)


def _inherit_silences(scene: Scene, setting: Setting, changes: Sequence[_Change]) -> None:
    """A silence is about the condition, so it covers the next spell of it too."""
    by_key = {change.alert.key: change for change in changes}
    spells = Alert.objects.filter(kind=setting.kind.name, key__in=by_key, silenced_until__gt=scene.now)
    for key, until, by in spells.values_list("key", "silenced_until", "silenced_by"):
        change = by_key[key]
        change.set(silenced_until=until, silenced_by=by, untold=change.announce is not None).silenced = True


def _announce(scene: Scene, changes: Sequence[_Change]) -> None:
    audience, links, letters = scene.audience, [], []
    for change in changes:
        if change.announce is None:
            continue
        alert = change.alert
        concerned = [audience.users[pk] for pk in change.announce.people if pk in audience.users]
        links += [Alert.people.through(alert=alert, user=user) for user in concerned]
        if not change.silenced:
            phase = Phase.EVENT if alert.is_event else Phase.OPEN
            message = _message(alert, phase, alert.detail, change.announce.anonymous_detail)
            letters.append((message, audience.of(alert.kind, concerned)))
    Alert.people.through.objects.bulk_create(links, ignore_conflicts=True)
    outbox.post_all(letters)


def _tell_of_end(scene: Scene, setting: Setting, changes: Sequence[_Change]) -> None:
    """People hear of a recovery if they heard of the trouble. Machine receivers hear of every end."""
    to_people = Delivery.objects.filter(outbox.TO_PEOPLE, alert__in=[item.alert for item in changes])
    outbox.drop(to_people, "The alert was resolved first.")
    heard = to_people.filter(state__in=MAY_HAVE_ARRIVED).select_related("user", "destination")
    told = set() if setting.kind.personal else {(item.alert_id, item.user or item.destination) for item in heard}
    machines = outbox.machines_told([_key(change.alert) for change in changes])
    letters = []
    for change in changes:
        alert = change.alert
        audience = scene.audience.of(alert.kind) if change.recovered and not change.silenced else []
        people = [recipient for recipient in audience if (alert.pk, recipient) in told]
        body = "This is over." if change.recovered else "Its rule was switched off, or its provider was archived."
        letters.append((_message(alert, Phase.RESOLVED, body, body), [*people, *machines.get(_key(alert), ())]))
    outbox.post_all(letters)


def _key(alert: Alert) -> str:
    return outbox.key_of("alert", alert.pk, alert.seen_at)


def _message(alert: Alert, phase: Phase, body: str, anonymous_body: str) -> Message:
    prefix = "Resolved: " if phase == Phase.RESOLVED else ""
    label = "Extend it" if alert.kind == "deadline" and not prefix else ""
    anonymous_path = link("quotas") if alert.kind in ("quota", "budget") else alert.path  # theirs search for a name
    anonymous = Anonymous(prefix + alert.anonymous_title, anonymous_body, anonymous_path)
    return Message(alert.kind, prefix + alert.title, body, alert.path, label, alert, _key(alert), phase, anonymous)
