"""The periodic evaluation: running the checks, and raising, escalating and resolving alerts from their findings.

A step runs when what it reads has changed, and otherwise twice a minute.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.utils import timezone

from dashboard.alerts import extensions, notifications, watches
from dashboard.alerts.checks import deadlines, events, idle, limits, machines, recency, waiting
from dashboard.alerts.checks.findings import Check, Detail, Finding
from dashboard.alerts.context import EvaluationContext, EvaluationLease, LeaseLost
from dashboard.alerts.models import (
    SETTINGS_TOPIC,
    Alert,
    Delivery,
    DeliveryState,
    Evaluator,
    Phase,
    RuleSettings,
    Severity,
    Watched,
)
from dashboard.alerts.notifications import Anonymous, Message
from dashboard.alerts.registry import Step, registered_steps
from dashboard.alerts.repeats import without_repeats
from dashboard.links import link
from fleet.batches import in_batches
from fleet.cache import one_version
from fleet.db import chunks, fingerprint
from fleet.models import ChangeCounter
from fleet.providers.utils.text import clean
from jobs.failures.models import TOPIC as FAILURES_TOPIC
from jobs.failures.suspects.models import SUSPECTS_TOPIC
from jobs.queue.outlook import QUEUE_TOPIC

logger = logging.getLogger(__name__)

AT_LEAST_EVERY = 30  # seconds
REST_FACTOR = 100  # a step rests for this many times the CPU time that it took, so it needs 1% of a core at most
LONGEST_REST = 60
OUTAGE_AFTER = timedelta(minutes=3)  # a pause after which nobody knows whether a condition lasted
MAX_DETAIL = 2000
MAX_GPUS = 2**31 - 1  # an array's tasks times their size can pass what a column holds
SEVERITY_ORDER = ["", Severity.NOTICE, Severity.WARNING, Severity.CRITICAL]
MAY_HAVE_ARRIVED = (DeliveryState.DELIVERED, DeliveryState.COUNTED, DeliveryState.UNCONFIRMED)

CHECKS: dict[str, tuple[Check, tuple[str, ...]]] = {  # each with the change counters of what it reads
    "provider_stale": (machines.stale_providers, ()),
    "node_down": (machines.down_nodes, ("nodes",)),
    "gpu_fault": (machines.gpu_faults, ("metrics",)),
    "suspect_node": (machines.suspect_nodes, (SUSPECTS_TOPIC, "nodes")),
    "never_starts": (waiting.never_starting, (QUEUE_TOPIC,)),
    "overheating": (machines.hot_gpus, ()),  # these four watch slow things, and read many rows
    "idle": (idle.idle_jobs, ()),
    "deadline": (deadlines.near_deadlines, ()),
    "late": (deadlines.late_jobs, ()),
    "job_failed": (events.failed_jobs, ("jobs", FAILURES_TOPIC)),
    "job_finished": (events.finished_jobs, ("jobs",)),
    "server_ready": (events.ready_servers, ("jobs",)),
    "server_failed": (events.failed_servers, ("jobs", FAILURES_TOPIC)),
    "quota": (limits.full_quotas, ("quotas",)),
    "budget": (limits.spent_budgets, ()),
}


def _alerts_of(kind: str, check: Check) -> Callable[[EvaluationLease, EvaluationContext], None]:
    return lambda lease, context: apply_check(lease, context, context.rules[kind], check)


STEPS = [
    Step("requests", ("jobs", "actions"), extensions.follow_up),
    Step("watches", ("nodes",), watches.check_watches),
    *(Step(kind, topics, _alerts_of(kind, check)) for kind, (check, topics) in CHECKS.items()),
]


def all_steps() -> list[Step]:
    return [*registered_steps.values(), *STEPS]


def evaluate(*, everything: bool = False) -> None:
    counters = dict(ChangeCounter.objects.values_list())
    evaluator = Evaluator.objects.get_or_create(pk=1)[0]
    context, steps = EvaluationContext(), all_steps()
    now, seen = context.now.timestamp(), evaluator.stamps
    common = (sorted(context.sources), sorted(context.feeds), int(now // AT_LEAST_EVERY))
    stamps = {
        step.name: fingerprint((common, [counters.get(topic) for topic in (*step.topics, SETTINGS_TOPIC)]))
        for step in steps
    }

    def is_due(step: Step) -> bool:
        stamp, rests_until = seen.get(step.name, (None, 0))
        return everything or (stamp != stamps[step.name] and not now < rests_until <= now + LONGEST_REST)

    due = list(filter(is_due, steps))
    if not due or (lease := EvaluationLease.take()) is None:
        return
    try:
        _catch_up(lease, context, evaluator)
        for step in due:
            began = time.thread_time()
            _run_step(step, lease, context)
            seen[step.name] = (stamps[step.name], now + min(LONGEST_REST, REST_FACTOR * (time.thread_time() - began)))
    except LeaseLost:
        logger.warning("Evaluating alerts took too long, and another worker has taken over.")
    finally:
        lease.release(stamps=seen, ran_at=context.now)


def last_run_if_overdue() -> datetime | None:
    return Evaluator.objects.filter(ran_at__lt=timezone.now() - OUTAGE_AFTER).values_list("ran_at", flat=True).first()


def _catch_up(lease: EvaluationLease, context: EvaluationContext, evaluator: Evaluator) -> None:
    """Follows providers that were added or archived, and restarts the alerts' timers after an outage."""
    watched = Watched.objects.in_bulk()
    for item in watched.values():
        recency.record_watched_minute(context, item)
    new, archived = context.sources.keys() - watched.keys(), watched.keys() - context.sources.keys()
    outage = evaluator.ran_at is not None and context.now - evaluator.ran_at > OUTAGE_AFTER
    if not (new or archived or outage):
        return
    with lease.writing():
        # Providers give whole seconds, so what happens later in this one must not seem to come before it.
        since = context.now.replace(microsecond=0)
        for item in Watched.objects.bulk_create(Watched(provider_id=pk, since=since) for pk in new):
            recency.record_watched_minute(context, item)
        Watched.objects.filter(pk__in=archived).delete()
        if outage:
            Alert.objects.filter(resolved_at=None, raised_at=None).delete()
            Alert.objects.filter(resolved_at=None).update(clear_since=None, milder_since=None)


def _run_step(step: Step, lease: EvaluationLease, context: EvaluationContext) -> None:
    try:
        step.run(lease, context)
    except LeaseLost:
        raise
    except Exception:  # one step's fault must not silence the others
        logger.exception("Evaluating %s failed", step.name)


# From a check's findings to alerts, with one notification for each start, escalation and end.


@dataclass
class _Change:
    alert: Alert
    values: dict[str, object] = field(default_factory=dict)
    announce: Finding | None = None  # to be notified
    recovered: bool = False
    silenced: bool = False

    def set(self, **values: object) -> "_Change":
        """Only what differs is written, so that an operator's acknowledgement meanwhile is kept."""
        for name, value in values.items():
            if getattr(self.alert, name) != value:
                setattr(self.alert, name, value)
                self.values[name] = value
        return self


def apply_check(lease: EvaluationLease, context: EvaluationContext, rule: RuleSettings, check: Check) -> None:
    unresolved = {alert.key: alert for alert in Alert.objects.filter(kind=rule.kind.name, resolved_at=None)}
    with one_version():  # or each look at a shared summary would read the counters again
        results = list(check(context, rule, unresolved)) if rule.enabled else []
    found = {item.key: item for item in reversed(results) if isinstance(item, Finding)}
    unknown = {item.key for item in results} - found.keys()
    if rule.kind.event:
        for keys in chunks(list(found)):
            for key in Alert.objects.filter(kind=rule.kind.name, key__in=keys).values_list("key", flat=True):
                found.pop(key, None)
    changes = [_present(context, rule, item, unresolved.get(item.key)) for item in reversed(found.values())]
    changes += [_absent(context, rule, alert, key in unknown) for key, alert in unresolved.items() if key not in found]

    def write(some: Sequence[_Change]) -> None:
        with lease.writing():
            _write(context, rule, some)

    in_batches([change for change in changes if change.values], write)


def _present(context: EvaluationContext, rule: RuleSettings, finding: Finding, alert: Alert | None) -> _Change:
    alert = alert or Alert(kind=rule.kind.name, key=finding.key, seen_at=context.now)
    change = _Change(alert).set(
        severity=finding.severity,
        title=clean(finding.title),
        anonymous_title=clean(finding.anonymous_title),
        **_detail_fields(finding.detail),
        path=finding.path,
        provider_id=finding.provider_id,
        job_id=finding.job_id,
        sweep_id=finding.sweep_id,
        node_id=finding.node_id,
        gpus=None if finding.gpus is None else min(finding.gpus, MAX_GPUS),
        clear_since=None,
        unknown=False,
    )
    if alert.raised_at is None and context.now - alert.seen_at >= rule.span("raise_after"):
        change.set(raised_at=context.now, resolved_at=context.now if rule.kind.event else None)
    if alert.raised_at and SEVERITY_ORDER.index(finding.severity) > SEVERITY_ORDER.index(alert.told_severity):
        change.set(told_severity=finding.severity, acknowledged_at=None, acknowledged_by="")
        change.announce = finding
    elif alert.untold and not alert.silenced:
        change.announce = finding
    if change.announce:
        change.set(untold=False)
    return _deescalate(context, rule, change)


def _detail_fields(detail: Detail) -> dict[str, object]:
    """The time is cut to the minute that is shown, so that a shift of some seconds costs no write."""
    return {
        "detail": clean(detail.text + detail.rest, MAX_DETAIL),
        "detail_time": detail.time and detail.time.replace(second=0, microsecond=0),
        "detail_time_index": len(clean(detail.text, MAX_DETAIL)) if detail.time else None,
    }


def _deescalate(context: EvaluationContext, rule: RuleSettings, change: _Change) -> _Change:
    """After it has been less severe, or clear, for as long as it takes to resolve, a new escalation is notified."""
    alert = change.alert
    if not alert.clear_since and SEVERITY_ORDER.index(alert.severity) >= SEVERITY_ORDER.index(alert.told_severity):
        return change.set(milder_since=None)
    since = alert.milder_since or context.now
    if context.now - since < rule.span("resolve_after"):
        return change.set(milder_since=since)
    return change.set(milder_since=None, told_severity=alert.severity)


def _absent(context: EvaluationContext, rule: RuleSettings, alert: Alert, unknown: bool) -> _Change:
    change = _Change(alert)
    archived = alert.provider_id is not None and alert.provider_id not in context.sources
    if alert.raised_at is None or archived or not rule.enabled:
        return change.set(resolved_at=context.now)
    if unknown or (alert.provider_id is not None and alert.provider_id not in context.current):
        return change.set(unknown=True, clear_since=None, milder_since=None)
    since = alert.clear_since or context.now
    change.recovered = context.now - since >= rule.span("resolve_after")
    change.set(unknown=False, clear_since=since, resolved_at=context.now if change.recovered else None)
    return _deescalate(context, rule, change)


def _write(context: EvaluationContext, rule: RuleSettings, changes: Sequence[_Change]) -> None:
    """Stores the changes and their messages in a few queries, however many there are."""
    brief = {change.alert.pk for change in changes if change.alert.resolved_at and not change.alert.raised_at}
    Alert.objects.filter(pk__in=brief).delete()
    changes = [change for change in changes if change.alert.pk not in brief]
    if not rule.kind.event:
        _inherit_silences(context, rule, [change for change in changes if change.announce or change.recovered])
    by_fields = defaultdict(list)
    for change in changes:
        if change.alert.pk:
            by_fields[tuple(sorted(change.values))].append(change.alert)
    for fields, alerts in by_fields.items():
        Alert.objects.bulk_update(alerts, fields)
    Alert.objects.bulk_create(change.alert for change in changes if not change.alert.pk)
    _notify_of_start(context, changes)
    if not rule.kind.event and (over := [change for change in changes if change.alert.resolved_at]):
        _notify_of_end(context, rule, over)


def _inherit_silences(context: EvaluationContext, rule: RuleSettings, changes: Sequence[_Change]) -> None:
    """A silence is about the condition, so it covers its next occurrence too."""
    by_key = {change.alert.key: change for change in changes}
    occurrences = Alert.objects.filter(kind=rule.kind.name, key__in=by_key, silenced_until__gt=context.now)
    for key, until, by in occurrences.values_list("key", "silenced_until", "silenced_by"):
        change = by_key[key]
        change.set(silenced_until=until, silenced_by=by, untold=change.announce is not None).silenced = True


def _notify_of_start(context: EvaluationContext, changes: Sequence[_Change]) -> None:
    audience, links, messages = context.audience, [], []
    for change in changes:
        if change.announce is None:
            continue
        alert = change.alert
        concerned = [audience.users[pk] for pk in change.announce.people if pk in audience.users]
        links += [Alert.people.through(alert=alert, user=user) for user in concerned]
        concerned += [audience.users[pk] for pk in change.announce.leads if pk not in change.announce.people]
        if not change.silenced:
            phase = Phase.EVENT if alert.is_event else Phase.OPEN
            message = _message(
                alert, phase, alert.full_detail, change.announce.anonymous_detail, change.announce.path_label
            )
            topics = (alert.kind, *change.announce.topics)
            messages.append((message, [it for topic in topics for it in audience.recipients(topic, concerned)]))
    Alert.people.through.objects.bulk_create(links, ignore_conflicts=True)
    notifications.post_all(without_repeats(messages, context.now))


def _notify_of_end(context: EvaluationContext, rule: RuleSettings, changes: Sequence[_Change]) -> None:
    """People are notified of a recovery if they were of the trouble. Machine receivers are notified of every end."""
    to_people = Delivery.objects.filter(notifications.TO_PEOPLE, alert__in=[item.alert for item in changes])
    notifications.drop(to_people, "The alert was resolved first.")
    arrived = to_people.filter(state__in=MAY_HAVE_ARRIVED).select_related("user", "destination")
    notified = set() if rule.kind.personal else {(item.alert_id, item.user or item.destination) for item in arrived}
    machines = notifications.notified_receivers([_key(change.alert) for change in changes])
    messages = []
    for change in changes:
        alert = change.alert
        audience = context.audience.recipients(alert.kind) if change.recovered and not change.silenced else []
        people = [recipient for recipient in audience if (alert.pk, recipient) in notified]
        body = "This is over." if change.recovered else "Its rule was switched off, or its provider was archived."
        messages.append((_message(alert, Phase.RESOLVED, body, body), [*people, *machines.get(_key(alert), ())]))
    notifications.post_all(messages)


def _key(alert: Alert) -> str:
    return notifications.key_of("alert", alert.pk, alert.seen_at)


def _message(alert: Alert, phase: Phase, body: str, anonymous_body: str, path_label: str = "") -> Message:
    prefix = "Resolved: " if phase == Phase.RESOLVED else ""
    label = "" if prefix else path_label
    anonymous_path = link("quotas") if alert.kind in ("quota", "budget") else alert.path  # their paths hold a name
    anonymous = Anonymous(prefix + alert.anonymous_title, anonymous_body, anonymous_path)
    return Message(alert.kind, prefix + alert.title, body, alert.path, label, alert, _key(alert), phase, anonymous)
