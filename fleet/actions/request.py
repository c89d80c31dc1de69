"""Offering and accepting actions. Pages, bulk selections, Django admin, the API and policies all come through here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from django.db import IntegrityError, models, transaction
from django.utils import timezone

from fleet.actions.engine import SWEEP_AFTER
from fleet.actions.targets import Forbidden, Invalid, KeyReused, Refusal, Subject, Targets, Verb, require, targets_of
from fleet.broker import enqueue_action
from fleet.db import CHUNK
from fleet.models import Action, ActionPart, ActionState, ChangeCounter, Provider
from fleet.permissions import Actor
from fleet.providers.base import Ability, Adapter, Param
from fleet.providers.errors import told
from fleet.providers.registry import kinds
from fleet.providers.utils.text import clean

MAX_REASON = 500
MAX_KEY = 200
_SAME = ("target_type", "target_id", "verb", "params")  # what makes two requests alike


class Offer(msgspec.Struct, frozen=True):
    """One button: enabled, or disabled with the reason."""

    verb: Verb
    blocked: str
    consequence: str = ""
    own_label: str = ""
    spends: bool = False
    params: tuple[Param, ...] = ()
    shown: bool = True  # as a button

    @property
    def label(self) -> str:
        return self.own_label or self.verb.label


def offers(actor: Actor, target: models.Model) -> list[Offer]:
    return offers_on_each(actor, [target])[0]


def offers_on_each(actor: Actor, rows: Sequence[models.Model]) -> list[list[Offer]]:
    """The rows are of one model."""
    if not rows:
        return []
    targets, adapter_of = targets_of(rows[0]), cache(Provider.offline_adapter)
    targets.prefetch(rows)
    found = []
    for row in rows:
        subject = targets.subject(row)
        found.append(_offers(actor, targets, row, subject, _abilities(row, subject.provider, adapter_of)))
    return found


def _offers(
    actor: Actor, targets: Targets[Any], row: models.Model, subject: Subject, abilities: dict[str, Ability]
) -> list[Offer]:
    closed = targets.why_closed(row, subject.provider)

    def offer(verb: Verb, ability: Ability) -> Offer:
        forbidden = actor.why_forbidden(subject, spends=ability.spends and not ability.blocked)
        forbidden = forbidden or targets.why_forbidden(actor, row, verb.name)
        blocked = forbidden or closed or told(ability.blocked, admin=actor.is_admin)
        shown = not blocked or targets.applies(row, verb.name)
        return Offer(verb, blocked, ability.consequence, ability.label, ability.spends, ability.params, shown)

    return [offer(verb, abilities[verb.name]) for verb in targets.verbs if verb.name in abilities]


def _abilities(
    target: models.Model, provider: Provider, adapter_of: Callable[[Provider], Adapter] = Provider.offline_adapter
) -> dict[str, Ability]:
    return targets_of(target).abilities(adapter_of(provider), target) if provider.kind in kinds() else {}


def request_action(
    actor: Actor,
    target: models.Model,
    verb: str,
    *,
    source: str,
    params: Mapping[str, Any] | None = None,
    reason: str = "",
    attempt: str | None = None,
    key: str = "",
    enqueue: bool = True,
) -> Action:
    """Stores the action, or returns the one that this request repeats. `attempt` is what the person saw."""
    if len(key) > MAX_KEY or not key.isprintable():
        raise Invalid(f"An idempotency key is at most {MAX_KEY} printable characters.")
    if len(reason) > MAX_REASON:
        raise Invalid(f"A reason is at most {MAX_REASON} characters.")
    targets = targets_of(target)
    try:
        with transaction.atomic():
            target = targets.locked(target)
            subject = targets.subject(target)
            action = Action(
                provider=subject.provider,
                target_type=targets.name,
                target_id=target.pk,
                target_label=clean(subject.label),
                attempt=subject.attempt if attempt is None else clean(attempt),
                verb=verb,
                params=dict(params or {}),
                reason=clean(reason, MAX_REASON),
                user_id=actor.user_id,
                actor=actor.name,
                privileged=actor.is_operator,
                source=source,
                idempotency_key=key,
                message="Waiting for a worker.",
                due_at=timezone.now() + SWEEP_AFTER,
            )
            if forbidden := actor.why_forbidden(subject):
                raise Forbidden(forbidden)
            if earlier := _earlier_request(actor, action, targets.verb(verb)):
                return earlier
            _validate(actor, target, action)
            parts = targets.bind(actor, action, target)
            if outcome := targets.carry_out_here(action, target):
                action.state, action.message = ActionState.CONFIRMED, outcome
                action.finished_at, action.due_at = timezone.now(), None
            action.save()
            ActionPart.objects.bulk_create(parts, CHUNK)
            ChangeCounter.bump("actions")
    except IntegrityError:
        raise Refusal("This idempotency key was used for another request.") from None
    if enqueue and action.due_at:
        enqueue_action(action.pk)
    return action


def withdraw_action(action: Action, why: str) -> bool:
    """False if it has been sent. Taking the lease away stops even a worker that is about to send it."""
    unsent = Action.objects.filter(pk=action.pk, state=ActionState.REQUESTED)
    ended = {"state": ActionState.FAILED, "finished_at": timezone.now(), "due_at": None}
    if not unsent.update(**ended, message=f"Withdrawn. {why} Nothing was sent.", lease="", leased_until=None):
        return False
    ChangeCounter.bump("actions")
    return True


def _validate(actor: Actor, target: models.Model, action: Action) -> None:
    targets = targets_of(target)
    subject = targets.subject(target)
    if forbidden := targets.why_forbidden(actor, target, action.verb):
        raise Forbidden(forbidden)
    if closed := targets.why_closed(target, subject.provider):
        raise Refusal(closed)
    ability = require(_abilities(target, subject.provider), action.verb, admin=actor.is_admin)
    if forbidden := actor.why_forbidden(subject, spends=ability.spends):
        raise Forbidden(forbidden)
    verb = targets.verb(action.verb)
    action.verb_label = ability.label or (verb.label if verb else "")
    if action.attempt != subject.attempt and not (verb and verb.whole_group):
        raise Refusal("It has changed since you looked, so nothing was done. Look again.")
    if verb and verb.needs_reason and not action.reason:
        raise Invalid("Give a reason.")
    check_params(ability.params, action.params, also=verb.own_params if verb else ())
    targets.validate(actor, target, action.verb, action.params)
    if ability.spends and not (verb and verb.adds_up):
        _refuse_paying_twice(action)


def _refuse_paying_twice(action: Action) -> None:
    same = {name: getattr(action, name) for name in _SAME}
    if earlier := Action.objects.filter(due_at__isnull=False, **same).first():
        status = "is under way" if earlier.is_open else "may yet take effect"
        raise Refusal(f"The same request by {earlier.actor} {status}, and a second would spend money again.")


def _earlier_request(actor: Actor, action: Action, verb: Verb | None) -> Action | None:
    theirs = Action.objects.filter(user=actor.user_id)
    same = {name: getattr(action, name) for name in _SAME}
    if action.idempotency_key:
        if earlier := theirs.filter(idempotency_key=action.idempotency_key).first():
            if any(getattr(earlier, name) != value for name, value in same.items()):
                raise KeyReused(earlier)
            return earlier
        if verb and verb.adds_up:
            return None
    return theirs.filter(state__in=Action.OPEN_STATES, attempt=action.attempt, **same).first()


def check_params(declared: Sequence[Param], given: Mapping[str, Any], also: Collection[str] = ()) -> None:
    """Checks the values that an adapter asks for with an action. `also` names those that are checked elsewhere."""
    names = [param.name for param in declared]
    for name in given.keys() - {*names, *also}:
        raise Invalid(f"This action takes no '{clean(name, 40)}'. It takes: {', '.join([*names, *also]) or 'nothing'}.")
    for param in declared:
        value = given.get(param.name)
        if value is None and (param.type == "flag" or not param.required):
            continue
        if problem := _param_problem(param, value):
            raise Invalid(f"{param.label} ({param.name}): {problem}")


def _param_problem(param: Param, value: Any) -> str:
    """Empty if the value is good."""
    if param.type == "integer":
        good = type(value) is int and param.minimum <= value <= param.maximum
        return "" if good else f"give a whole number from {param.minimum:,} to {param.maximum:,}."
    if param.type == "choice":
        choices = [choice for choice, _ in param.choices]
        return "" if value in choices else f"choose one of {', '.join(choices[:20])}."
    if param.type == "typed":
        return "" if value == param.expected else f"type {param.expected} exactly."
    return "" if isinstance(value, bool) else "give true or false."
