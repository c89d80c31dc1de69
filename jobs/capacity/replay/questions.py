"""Asking a what-if and cancelling one, for the page and the API alike. Anyone who is signed in may read them."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from fleet import audit, broker, catalog
from fleet.actions.targets import Forbidden, Invalid, Refusal
from fleet.db import chunks
from fleet.models import ChangeCounter, NodeInterval, Provider
from fleet.permissions import Actor
from fleet.providers.utils import hostlist
from jobs.capacity.replay.models import OPEN, Replay, State
from jobs.capacity.replay.pools import Place, places
from jobs.capacity.scope import Scope
from jobs.usage.periods import moment_of
from jobs.usage.selections import BadPeriod

MOST_GPUS, MOST_NODES, MOST_CHARACTERS = 100_000, 10_000, 10_000
OPEN_FOR_EACH, OPEN_IN_ALL, DAILY_FOR_EACH = 3, 10, 100
TASK = "dashboard.capacity.replay.tasks.replay"
_NAMED = 5  # in a message


class TooMany(Refusal):
    status = 429


def may_ask(actor: Actor) -> bool:
    """One costs up to a minute of CPU on the machine that polls."""
    return actor.is_operator


def ask(
    actor: Actor,
    first: date | None,
    last: date | None,
    *,
    provider: str = "",
    add_gpus: int = 0,
    model: str = "",
    partition: str = "",
    remove_nodes: str = "",
) -> Replay:
    """The provider and the partition are needed only where the rest leaves a choice."""
    require_right(actor)
    scope, names, known = _period(first, last), _node_names(remove_nodes), places()
    if not 0 <= add_gpus <= MOST_GPUS:
        raise Invalid(f"Add between 1 and {MOST_GPUS:,} GPUs.")
    if not add_gpus and (model or partition or not names):
        raise Invalid("Say how many GPUs to add, or which nodes to remove.")
    if not known:
        raise Invalid("No provider has both a queue and nodes with GPUs, so there is nothing to replay.")
    if not (choices := [it for it in known if provider in ("", it.provider.name)]):
        having = _listed(sorted({it.provider.name for it in known}))
        raise Invalid(f"No provider named {provider[:60]!r} has a queue for GPUs. These do: {having}.")
    if names:
        owner = _owner_of(names, list({it.provider.pk: it.provider for it in choices}.values()), scope)
        choices = [it for it in choices if it.provider == owner]
    replay = Replay(provider=choices[0].provider, first_day=scope.first, last_day=scope.last, remove_nodes=names)
    if add_gpus:
        place = _place_of(model, partition, choices)
        replay.provider, replay.add_gpus, replay.model = place.provider, add_gpus, place.model
        replay.partition, replay.pool_label = partition or "".join(place.partitions[:1]), place.label
    replay.asked_by_id = actor.user_id
    with transaction.atomic():
        ChangeCounter.bump("replays")  # its lock makes two who ask at once take turns at the limits
        _require_room(actor)
        replay.save()
        audit.record("ask", "replay", replay, after={"from": str(scope.first), "to": str(scope.last)})
        transaction.on_commit(partial(broker.enqueue, TASK, broker.POLL_QUEUE))
    return replay


@transaction.atomic
def cancel(actor: Actor, replay: Replay) -> None:
    """Its worker finds out at its next report of progress."""
    require_right(actor)
    if not Replay.objects.filter(pk=replay.pk, state__in=OPEN).update(state=State.CANCELLED, ended_at=timezone.now()):
        raise Refusal("This replay is already over.")
    audit.record("cancel", "replay", replay, concerns=replay.asked_by_id)
    replay.refresh_from_db()


def require_right(actor: Actor) -> None:
    if not may_ask(actor):
        raise Forbidden("Only operators can start or cancel a replay.")


def _require_room(actor: Actor) -> None:
    own = Replay.objects.filter(asked_by=actor.user_id)
    if own.filter(state__in=OPEN).count() >= OPEN_FOR_EACH:
        raise TooMany(f"You have {OPEN_FOR_EACH} replays under way. Wait for one, or cancel it.")
    if Replay.objects.filter(state__in=OPEN).count() >= OPEN_IN_ALL:
        raise TooMany(f"{OPEN_IN_ALL} replays are under way. Try again in a few minutes.")
    if own.filter(asked_at__gt=timezone.now() - timedelta(days=1)).count() >= DAILY_FOR_EACH:
        raise TooMany(f"You have asked {DAILY_FOR_EACH} questions within a day, which is the limit.")


def _period(first: date | None, last: date | None) -> Scope:
    try:
        scope = Scope.of(first, last)
    except BadPeriod as error:
        raise Invalid(str(error)) from None
    if not scope.days:
        raise Invalid("The period has not begun. A replay needs jobs that have run.")
    return Scope(scope.first, date.fromordinal(scope.days[-1]))


def _node_names(text: str) -> list[str]:
    if len(text) > MOST_CHARACTERS:
        raise Invalid(f"The list of nodes has more than {MOST_CHARACTERS:,} characters. Write it as gpu[01-16].")
    if "\0" in text:
        raise Invalid("The list of nodes is not plain text.")
    try:
        return sorted(set(hostlist.expand(" ".join(text.split()), MOST_NODES)))
    except ValueError as error:
        raise Invalid(f"The nodes cannot be read: {error}.") from None


def _owner_of(names: list[str], providers: Sequence[Provider], scope: Scope) -> Provider:
    start, end = map(moment_of, scope.edges)
    rows = NodeInterval.objects.filter(Q(ended_at=None) | Q(ended_at__gt=start), started_at__lt=end)
    rows = rows.filter(provider__cluster__in={it.cluster for it in providers}, duplicate=False, gpus__gt=0)
    had: dict[str, set[str]] = defaultdict(set)
    for some in chunks(names):
        for cluster, node in rows.filter(node__in=some).values_list("provider__cluster", "node").distinct():
            had[cluster].add(node)
    if unknown := set(names).difference(*had.values()):
        at = f" at {providers[0].name}" if len(providers) == 1 else ""
        raise Invalid(f"In this period gpudeck knew no node with GPUs{at} named {_listed(sorted(unknown))}.")
    owners = list({it.cluster: it for it in providers if len(had[it.cluster]) == len(names)}.values())
    if not owners:
        raise Invalid("These nodes belong to different providers. Ask about one at a time.")
    if len(owners) > 1:
        raise Invalid(f"Say which provider is meant. These have such nodes: {_listed([it.name for it in owners])}.")
    return owners[0]


def _place_of(model: str, partition: str, choices: Sequence[Place]) -> Place:
    """A provider's own spelling means that model alone."""
    models, there = catalog.current(), [it for it in choices if partition in ("", *it.partitions)]
    found = [it for it in there if it.model == model.lower()]
    found = found or [it for it in there if not model or models.may_match(model, it.model)]
    if len(found) == 1:
        return found[0]
    named = _listed([f"{it.label} at {it.provider.name}" for it in found or choices], "; ")
    if found:
        raise Invalid(f"Say by provider, model and partition which GPUs are meant: {named}.")
    where = f" in {partition[:60]!r}" if partition else ""
    raise Invalid(f"There is no {repr(model[:60]) if model else 'GPU'}{where} to add to. There are: {named}.")


def _listed(names: Sequence[str], between: str = ", ") -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return between.join(name[:80] for name in names[:_NAMED]) + more
