"""Making, moving and cancelling a reservation, as audited actions."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.actions.request import request_action, withdraw_action
from fleet.actions.targets import Forbidden, KeyReused, Refusal, Subject, Targets, Verb
from fleet.broker import enqueue_action
from fleet.models import Action, ActionState, ChangeCounter, Provider, Reservation
from fleet.node_intervals import KEPT
from fleet.permissions import Actor
from fleet.polling.stores import store_reservations
from fleet.providers.base import Ability, Adapter, Evidence, Order, Plan
from fleet.providers.utils import hostlist
from fleet.providers.utils.text import clean
from fleet.reservations.checks import Wanted, check_new, exact_time, moved
from fleet.reservations.orders import (
    CANCEL,
    MOVE,
    RESERVE,
    TARGET_TYPE,
    as_params,
    epochs_seen,
    pending_actions,
    times_asked,
    times_seen,
    wanted_by,
)

CORDON_SOURCE = "maintenance"  # of the drains that gpudeck asks for ahead of a window


def require_operator(actor: Actor) -> None:
    if forbidden := actor.why_forbidden(None):
        raise Forbidden(forbidden)


@transaction.atomic
def reserve(actor: Actor, wanted: Wanted, *, source: str, reason: str = "", key: str = "") -> Action:
    """The action's target is a new row, which nothing takes for real until the provider shows it."""
    require_operator(actor)
    Provider.lock_all(Q(pk=wanted.provider.pk))
    row = wanted.as_row()
    asked = {
        "name": row.name,
        "nodes": hostlist.compress(row.nodes),
        "starts_at": wanted.starts_at and row.starts_at,
        "ends_at": row.ends_at,
        "maintenance": row.maintenance,
        "users": ",".join(row.users),
        "projects": ",".join(row.accounts),
        "cordon_minutes": row.cordon_minutes,
    }
    params = as_params(asked)
    theirs = Action.objects.filter(user=actor.user_id)
    if key.isprintable() and key and (earlier := theirs.filter(idempotency_key=key).first()):
        if (earlier.verb, earlier.provider_id, earlier.params) != (RESERVE, row.provider_id, params):
            raise KeyReused(earlier)
        return earlier
    for earlier in pending_actions().filter(user=actor.user_id, provider=row.provider, state__in=Action.OPEN_STATES):
        if (earlier.verb, earlier.params) == (RESERVE, params):
            return earlier
    check_new(row)  # before it is saved, so that no database is given a value that it cannot hold
    row.reason, row.planned_by, row.planned_at = clean(reason, 1000), actor.name, timezone.now()
    row.save()
    action = request_action(actor, row, RESERVE, source=source, params=params, reason=reason, key=key, enqueue=False)
    if action.due_at:
        transaction.on_commit(partial(enqueue_action, action.pk))
    return action


def move(actor: Actor, row: Reservation, starts_at: datetime | None, ends_at: datetime | None, **how: Any) -> Action:
    """None keeps a time. `how` is for `request_action`."""
    require_operator(actor)
    given = {"starts_at": starts_at, "ends_at": ends_at}
    params = as_params({name: moment and exact_time(moment, name) for name, moment in given.items()})
    return request_action(actor, row, MOVE, params=params, **how)


def ability_of(row: Reservation, verb: str) -> Ability:
    """For a preview, where the row may be unsaved."""
    targets = ReservationTargets()
    ability = targets.abilities(row.provider.offline_adapter(), row)[verb]
    return msgspec.structs.replace(ability, blocked=targets.why_closed(row, row.provider) or ability.blocked)


def command_for(row: Reservation, verb: str) -> str:
    """What to type on the cluster instead, to make it as `row` has it."""
    return row.provider.offline_adapter().reservation_command(verb, row.as_report()) if row.listed else ""


def cordon_key(row: Reservation) -> str:
    """How the idempotency keys of a window's drains begin."""
    return f"window {row.pk}:"


class ReservationTargets(Targets[Reservation]):
    name = TARGET_TYPE
    model = Reservation
    verbs = (
        Verb(
            RESERVE,
            "Reserve",
            in_bulk=False,
            own_params=("name", "nodes", "starts_at", "ends_at", "maintenance", "users", "projects", "cordon_minutes"),
        ),
        Verb(MOVE, "Move", in_bulk=False, own_params=("starts_at", "ends_at")),
        Verb(CANCEL, "Cancel reservation", destructive=True, in_bulk=False),
    )

    def locked(self, target: Reservation) -> Reservation:
        Provider.lock_all(Q(pk=target.provider_id))  # two reservations can overlap, so theirs is the lock that counts
        return super().locked(target)

    def why_closed(self, target: Reservation, provider: Provider) -> str:
        """A window that only gpudeck keeps can be cancelled while its provider is paused, and so stop its cordons."""
        return provider.why_no_actions if target.listed or provider.archived_at else ""

    def subject(self, target: Reservation) -> Subject:
        return Subject(target.provider, target.name, owner=None, project="", attempt=times_seen(target))

    def abilities(self, adapter: Adapter, target: Reservation) -> dict[str, Ability]:
        offered = adapter.reservation_abilities() if target.listed else {}
        absent = Ability(f"gpudeck cannot change the reservations of {adapter.title}." if target.listed else "")
        found = {verb.name: offered.get(verb.name, absent) for verb in self.verbs}
        if not target.confirmed:
            return found | dict.fromkeys((MOVE, CANCEL), Ability("It has not been made."))
        del found[RESERVE]
        if not target.stands:
            return dict.fromkeys(found, Ability("It is over."))
        if (target.repeats or target.floating) and not found[MOVE].blocked:
            found[MOVE] = Ability(
                f"It {'repeats' if target.repeats else 'floats'}, so move it with {adapter.title} itself."
            )
        return found

    def validate(self, actor: Actor, target: Reservation, verb: str, params: Mapping[str, Any]) -> None:
        if under_way := pending_actions().filter(target_id=target.pk, state__in=Action.OPEN_STATES).first():
            raise Refusal(f"A request about it by {under_way.actor} is under way. Wait for its outcome.")
        if verb == MOVE:
            moved(target, *times_asked(params))

    def carry_out_here(self, action: Action, target: Reservation) -> str:
        if target.listed:
            return ""
        row = moved(target, *times_asked(action.params)) if action.verb == MOVE else target
        row.confirmed = True
        row.ended_at = timezone.now() if action.verb == CANCEL else None
        row.save()
        if row.ended_at or row.cordon_at != target.cordon_at:
            unsent = Action.objects.filter(due_at__isnull=False, state=ActionState.REQUESTED, source=CORDON_SOURCE)
            for drain in unsent.filter(idempotency_key__startswith=cordon_key(row)):
                withdraw_action(drain, f"The maintenance was {'cancelled' if row.ended_at else 'moved'}.")
        ChangeCounter.bump("nodes")
        done = {RESERVE: "planned", MOVE: "moved", CANCEL: "cancelled"}[action.verb]
        return f"The window is {done}. It is kept in gpudeck, since {row.provider} has no reservations."

    def plan(self, adapter: Adapter, action: Action, order: Order, target: Reservation) -> Plan:
        if action.verb != RESERVE:
            if not target.stands:
                raise Refusal("It is over.")
            if action.attempt != times_seen(target):
                raise Refusal("It has been moved since you looked.")
            order = order if target.floating else replace(order, params={**order.params, "was": epochs_seen(action)})
        return adapter.plan_reservation(order, wanted_by(action, target))

    def check(self, adapter: Adapter, action: Action, order: Order, target: Reservation) -> Evidence:
        return adapter.check_reservation(order, wanted_by(action, target), action.expect)

    @transaction.atomic
    def store(self, provider: Provider, evidence: Evidence, observed_at: datetime) -> None:
        provider.lock()
        read = evidence.reservations
        if read is not None and store_reservations(provider, read, observed_at, by_action=True):
            ChangeCounter.bump("nodes")

    @transaction.atomic
    def note_effect(self, action: Action, evidence: Evidence) -> None:
        """For an adapter that confirms a new one without listing them all."""
        if action.verb == RESERVE and evidence.reservations is None:
            action.provider.lock()
            asked = Reservation.records.filter(pk=action.target_id, confirmed=False)
            if asked.update(confirmed=True, observed_at=timezone.now()):
                ChangeCounter.bump("nodes")


def expired_rows(cutoff: datetime) -> QuerySet[Reservation]:
    """Maintenance stays as long as the ledger of nodes does, or the time that they were out would turn into outages."""
    never_made = Q(confirmed=False, planned_at__lt=cutoff)
    over = Q(ended_at__lt=cutoff) | Q(listed=False, ends_at__lt=cutoff)
    in_ledger = Q(maintenance=True, starts_at__gte=timezone.now() - KEPT)
    return Reservation.records.filter(never_made | (over & ~in_ledger))
