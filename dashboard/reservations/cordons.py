"""Taking nodes out of service ahead of a window that only gpudeck knows. It never puts one back."""

from functools import partial

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from dashboard.alerts import notifications
from dashboard.alerts.context import EvaluationContext, EvaluationLease
from dashboard.alerts.kinds import CORDONS
from dashboard.alerts.models import format_time
from dashboard.alerts.notifications import Anonymous, Message
from dashboard.links import link
from dashboard.reservations.models import Cordon
from fleet.actions.request import MAX_REASON, request_action
from fleet.actions.targets import NODE_LEFT, Refusal
from fleet.broker import enqueue_action
from fleet.models import Action, Node, Provider, Reservation
from fleet.permissions import Actor, Role
from fleet.providers.reports import NodeState
from fleet.providers.utils.text import clean, counted
from fleet.reservations import CORDON_SOURCE, cordon_key, few

PLANNER = Actor(None, "Maintenance plan", Role.OPERATOR)  # no person can have a name with a space
AT_ONCE = 100  # an action that waits for five minutes is dropped, so a large window goes in parts
LISTED = 20
TAKEN_OUT = (NodeState.DRAINED, NodeState.DRAINING)


def cordon_ahead(lease: EvaluationLease, context: EvaluationContext) -> None:
    for window in _due():
        assert window.cordon_at
        tried = set(window.cordons.filter(due_at=window.cordon_at).values_list("node", flat=True))
        if not (untried := [name for name in window.nodes if name not in tried]):
            continue
        room = AT_ONCE - Action.objects.filter(source=CORDON_SOURCE, due_at__isnull=False).count()
        for place, name in enumerate(untried[: max(0, room)]):
            with lease.writing("actions"):
                Provider.lock_all(Q(pk=window.provider_id))  # as a move or a cancellation does
                if _due().filter(pk=window.pk, cordon_at=window.cordon_at).exists():
                    _cordon(window, name, enqueue=place < 4)  # each action that ends enqueues the next
    _report_failures(lease, context)


def _due() -> QuerySet[Reservation]:
    return Reservation.objects.filter(listed=False, cordon_at__lte=timezone.now())


def _cordon(window: Reservation, name: str, *, enqueue: bool) -> None:
    assert window.cordon_at
    cordon, new = Cordon.objects.get_or_create(reservation=window, due_at=window.cordon_at, node=name)
    if not new:
        return
    node = window.provider.nodes.filter(name=name).first()
    if node is None:
        cordon.refusal = NODE_LEFT
    elif node.state in TAKEN_OUT:  # its reason is someone else's to change
        cordon.needless = True
    else:
        reason = clean(f"Maintenance {window.name}" + f": {window.reason}" * bool(window.reason), MAX_REASON)
        key = f"{cordon_key(window)}{cordon.pk}"
        try:
            action = request_action(PLANNER, node, "drain", source=CORDON_SOURCE, reason=reason, key=key, enqueue=False)
        except Refusal as refusal:
            cordon.refusal = str(refusal)
        else:
            cordon.action = action
            if enqueue:
                transaction.on_commit(partial(enqueue_action, action.pk))
    cordon.save()


def skip_due_cordons(why: str) -> None:
    """The nodes that are due and untried count as failed, so operators hear of them."""
    for window in _due():
        assert window.cordon_at
        rows = (Cordon(reservation=window, due_at=window.cordon_at, node=name, refusal=why) for name in window.nodes)
        Cordon.objects.bulk_create(rows, ignore_conflicts=True)


def check_cordon(action: Action) -> None:
    cordon = Cordon.objects.filter(action=action).first()
    if not (cordon and _due().filter(pk=cordon.reservation_id, cordon_at=cordon.due_at).exists()):
        raise Refusal("The maintenance is over, or has been moved.")


def _report_failures(lease: EvaluationLease, context: EvaluationContext) -> None:
    """In one message for all that were under way together."""
    unreported = Cordon.objects.filter(reported=False)
    for window in Reservation.records.filter(pk__in=unreported.values("reservation")):
        cordons = list(unreported.filter(reservation=window).select_related("action").order_by("pk"))
        if any(item.action and item.action.due_at for item in cordons):
            continue
        failed = [item for item in cordons if item.problem and item.due_at == window.cordon_at and window.stands]
        with lease.writing("deliveries"):
            unreported.filter(reservation=window, pk__lte=cordons[-1].pk).update(reported=True)
            if failed:
                lines = [f"{item.node}: {item.problem}" for item in failed[:LISTED]]
                lines += [f"{len(failed) - LISTED:,} more."] * (len(failed) > LISTED)
                advice = (
                    f"It starts on {format_time(window.starts_at)}. gpudeck does not try again, so drain them yourself."
                )
                subject = f"Could not cordon {counted(len(failed), 'node')} for the maintenance {window.name}"
                _tell_operators(context, window, subject, "\n".join([advice, "", *lines]))


def still_cordoned(window: Reservation) -> list[Node]:
    """Those that are out of service by this window's drain, and not by anyone's since."""
    if window.cordon_minutes is None:
        return []
    ours = set(window.cordons.exclude(action=None).values_list("node", "action__reason"))
    nodes = window.provider.nodes.filter(retired_at=None, drained_by=PLANNER.name).order_by("sort_name")
    return [node for node in nodes if (node.name, node.drain_reason) in ours]


def remind_to_resume(context: EvaluationContext, window: Reservation, why: str) -> None:
    if names := [node.name for node in still_cordoned(window)]:
        subject = f"Still cordoned: {counted(len(names), 'node')} of the maintenance {window.name}"
        body = f"{why} gpudeck does not resume nodes by itself. Once they are ready, resume {few(names, LISTED)}."
        _tell_operators(context, window, subject, body)


def _tell_operators(context: EvaluationContext, window: Reservation, subject: str, body: str) -> None:
    path = link("reservation", window.pk)
    message = Message(CORDONS.name, subject, body, path, anonymous=Anonymous(subject, body, path))
    notifications.post(message, context.audience.recipients(CORDONS.name))
