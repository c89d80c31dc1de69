"""Reservations and maintenance windows: who sees what of them, and making, moving and cancelling one."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from fleet.actions.request import request_action, withdraw_action
from fleet.actions.targets import Forbidden, Invalid, KeyReused, Refusal, Subject, Targets, Verb
from fleet.broker import enqueue_action
from fleet.db import chunks
from fleet.models import Action, ActionState, ChangeCounter, Node, Provider, Reservation
from fleet.permissions import Actor
from fleet.polling.stores import store_reservations
from fleet.providers.base import NAME_PATTERN, Ability, Adapter, Evidence, Order, Plan
from fleet.providers.reports import ReservationReport
from fleet.providers.utils import hostlist
from fleet.providers.utils.text import clean

RESERVE, MOVE, CANCEL = "reserve", "move_reservation", "cancel_reservation"
CORDON_SOURCE = "maintenance"  # of the drains that gpudeck asks for ahead of a window

MAX_NODES = 10_000
MAX_PEOPLE = 100  # users, and projects
MAX_CORDON_MINUTES = 30 * 1440
SHORTEST, LONGEST = timedelta(minutes=1), timedelta(days=364)  # Slurm takes a year to mean no end
FURTHEST = timedelta(days=3653)
JUST_NOW = timedelta(minutes=5)  # a start that passed while its form was being filled in
_PERSON = re.compile(r"\w[\w.@$-]{0,63}", re.ASCII)


class BadValue(Invalid):
    """`field` is the value's name in the API and the form."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


# Who sees what.


@dataclass(frozen=True)
class Shown:
    """A reservation as one viewer may see it. Its times and nodes, in `row`, are for everyone."""

    row: Reservation
    name: str = ""  # empty if it is hidden
    reason: str = ""
    planned_by: str = ""
    users: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    mine: bool = False  # it takes the viewer's jobs

    @property
    def title(self) -> str:
        kind = "Maintenance" if self.row.maintenance else "Reserved"
        return f"{kind}: {self.name}" if self.name else kind


def shown_to(actor: Actor, rows: Iterable[Reservation]) -> list[Shown]:
    """The privacy rule. Maintenance has a public name and reason. Others show their name only to their own people."""
    providers: dict[int, Provider] = {}
    accounts_at = cache(lambda pk: providers[pk].offline_adapter().accounts())
    found = []
    for row in rows:
        names: set[str] = set()
        if actor.name and (row.users or row.accounts):
            if row.provider_id not in providers:
                providers[row.provider_id] = row.provider
            names = actor.names_at(providers[row.provider_id])
        chains: dict[str, Sequence[Sequence[str]]] = {
            name: accounts_at(row.provider_id).get(name, ()) if row.accounts else [[]] for name in names
        }
        report = row.as_report()
        mine = any(report.admits(name, chain) for name in names for chain in chains[name])
        if actor.sees_everyone:
            people = tuple(row.users), tuple(row.accounts), tuple(row.groups)
            found.append(Shown(row, row.name, row.reason, row.planned_by, *people, mine=mine))
        elif mine or row.maintenance:
            own = {account for name in names for chain in chains[name] for account in chain}
            users, accounts = (
                tuple(filter(names.__contains__, row.users)),
                tuple(filter(own.__contains__, row.accounts)),
            )
            found.append(Shown(row, row.name, row.reason if row.maintenance else "", "", users, accounts, mine=mine))
        else:
            found.append(Shown(row))
    return found


# What may be asked for.


@dataclass(frozen=True)
class Wanted:
    """A reservation that does not exist yet."""

    provider: Provider
    name: str
    nodes: Sequence[str]
    starts_at: datetime | None  # None for now
    ends_at: datetime
    maintenance: bool
    users: Sequence[str] = ()
    projects: Sequence[str] = ()
    cordon_minutes: int | None = None

    def as_row(self) -> Reservation:
        """Unsaved."""
        starts_at = _start_or_now(self.starts_at)
        return Reservation(
            provider=self.provider,
            name=self.name,
            nodes=list(self.nodes),
            starts_at=starts_at,
            ends_at=exact_time(self.ends_at, "ends_at"),
            maintenance=self.maintenance,
            users=list(dict.fromkeys(self.users)),
            accounts=list(dict.fromkeys(self.projects)),
            listed=has_reservations(self.provider),
            confirmed=False,
            cordon_minutes=self.cordon_minutes,
            cordon_at=_cordon_time(starts_at, self.cordon_minutes),
        )


def has_reservations(provider: Provider) -> bool:
    return bool(provider.offline_adapter().reservation_abilities())


def exact_time(moment: datetime, field: str) -> datetime:
    """In UTC and whole seconds. One without an offset is in the site's zone, and must be there exactly once."""
    if not 2000 <= moment.year <= 2999:
        raise BadValue(field, f"The year {moment.year} cannot be right.")
    if moment.tzinfo is None:
        zone = timezone.get_default_timezone()
        first, second = (moment.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
        if first != second:
            how = "comes twice" if first < second else "does not exist"
            raise BadValue(
                field, f"{moment:%H:%M on %d %b %Y} {how} in {zone}, as the clocks change. Choose another time."
            )
        moment = first
    return moment.astimezone(UTC).replace(microsecond=0)


def _start_or_now(start: datetime | None) -> datetime:
    return exact_time(start or timezone.now(), "starts_at")


def _cordon_time(start: datetime, minutes: int | None) -> datetime | None:
    if minutes is not None and not 0 <= minutes <= MAX_CORDON_MINUTES:
        raise BadValue("cordon_minutes", f"Cordon from 0 to {MAX_CORDON_MINUTES:,} minutes (30 days) ahead.")
    return None if minutes is None else start - timedelta(minutes=minutes)


def find_nodes(
    host_lists: Iterable[str], racks: Collection[str] = (), provider: str = ""
) -> tuple[Provider, list[str]]:
    """The nodes of the host lists and the racks together, and the one provider that has them all."""
    try:
        named = set(hostlist.expand(",".join(host_lists), MAX_NODES))
    except ValueError as problem:
        raise BadValue("nodes", f"Cannot read the nodes: {clean(str(problem))}.") from None
    if not (named or racks):
        raise BadValue("nodes", "Name at least one node, as in gpu[01-04], or a rack.")
    providers = {item.pk: item for item in Provider.objects.filter(archived_at=None) if provider in ("", item.name)}
    if provider and not providers:
        raise BadValue("provider", f"There is no provider '{clean(provider, 64)}'.")
    found: dict[int, list[str]] = {}
    seen_racks: dict[int, set[str]] = {}
    primary = set()
    nodes = Node.objects.filter(provider__in=providers, retired_at=None).order_by("sort_name")
    for pk, name, reported, duplicate in nodes.values_list("provider", "name", "reported_rack", "duplicate"):
        rack = providers[pk].rack_of(name, reported) if racks else ""
        if name in named or (rack and rack in racks):
            found.setdefault(pk, []).append(name)
            seen_racks.setdefault(pk, set()).add(rack)
            primary |= set() if duplicate else {pk}
    where = f" on {provider}" if provider else ""
    if unknown := named.difference(*found.values()):
        raise BadValue("nodes", f"Unknown node{'s' * (len(unknown) > 1)}{where}: {few(sorted(unknown))}.")
    if unknown := set(racks).difference(*seen_racks.values()):
        raise BadValue("racks", f"Unknown rack{'s' * (len(unknown) > 1)}{where}: {few(sorted(unknown))}.")
    whole = [pk for pk in found if named.issubset(found[pk]) and seen_racks[pk].issuperset(racks)]
    whole = [pk for pk in whole if pk in primary] or whole  # an exporter lists a scheduler's nodes too
    names = few(sorted(providers[pk].name for pk in whole or found))
    if not whole:
        raise BadValue("nodes", f"These nodes belong to several providers ({names}). Plan for one at a time.")
    if len(whole) > 1:
        raise BadValue("provider", f"Several providers have such nodes ({names}). Say which one.")
    if len(found[whole[0]]) > MAX_NODES:
        raise BadValue("nodes", f"A reservation takes at most {MAX_NODES:,} nodes.")
    return providers[whole[0]], found[whole[0]]


def few(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(clean(name, 64) for name in names[:most]) + rest


def check_new(row: Reservation) -> None:
    """Raises a Refusal if it cannot be had. Whether its provider can be told is for `ability_of` to say."""
    if not re.fullmatch(NAME_PATTERN, row.name):
        problem = "A name is up to 64 letters, digits, dots, dashes and underscores, and starts with a letter or digit."
        raise BadValue("name", problem)
    _check_times(row, starts_anew=True)
    _check_people(row)
    present = row.provider.nodes.filter(retired_at=None)
    nodes = [node for names in chunks(row.nodes) for node in present.filter(name__in=names)]
    if not row.nodes or len(nodes) < len(row.nodes):
        unknown = sorted(set(row.nodes) - {node.name for node in nodes})
        raise BadValue("nodes", f"Unknown on {row.provider}: {few(unknown)}." if unknown else "Name each node once.")
    if row.cordon_minutes is not None and (why := _why_no_cordon(row, nodes)):
        raise BadValue("cordon_minutes", why)
    others = list(_claims(row))
    if any(other.name.lower() == row.name.lower() for other in others):
        raise Refusal(f"{row.provider} has a reservation called {row.name} already. Choose another name.")
    _check_overlaps(row, others)


def moved(row: Reservation, starts_at: datetime | None, ends_at: datetime | None) -> Reservation:
    """A copy at the new times, or a Refusal if it cannot have them. None keeps a time."""
    new = Reservation(**{field.attname: getattr(row, field.attname) for field in row._meta.concrete_fields})
    new.starts_at = exact_time(starts_at, "starts_at") if starts_at else row.starts_at
    new.ends_at = exact_time(ends_at, "ends_at") if ends_at else row.ends_at
    if (new.starts_at, new.ends_at) == (row.starts_at, row.ends_at):
        raise BadValue("ends_at", "These are the times that it has. Give another start or end.")
    if row.has_begun and new.starts_at != row.starts_at:
        raise BadValue("starts_at", "It has begun, so only its end can move.")
    if row.has_begun and row.listed and new.ends_at and (row.ends_at is None or new.ends_at < row.ends_at):
        raise BadValue("ends_at", "It has begun, and an earlier end could end jobs in it. To end it now, cancel it.")
    _check_times(new, starts_anew=new.starts_at != row.starts_at)
    # An overlap that was made on purpose elsewhere must not keep it from being shortened.
    _check_overlaps(new, [other for other in _claims(row) if not _overlap(row, other)])
    if row.cordon_at and (due := _cordon_time(new.starts_at, row.cordon_minutes)):
        # Cordoning that has begun, and is due at the new times too, is not done again.
        new.cordon_at = due if max(due, row.cordon_at) > timezone.now() else row.cordon_at
    return new


def _check_times(row: Reservation, *, starts_anew: bool) -> None:
    now = timezone.now()
    if row.ends_at is None:
        raise BadValue("ends_at", "Give an end.")
    if row.ends_at - row.starts_at < SHORTEST:
        raise BadValue("ends_at", "The end must be at least a minute after the start.")
    if starts_anew and row.starts_at < now - JUST_NOW:
        raise BadValue("starts_at", f"The start, {_local(row.starts_at)}, is in the past.")
    if row.ends_at <= now:
        raise BadValue("ends_at", f"The end, {_local(row.ends_at)}, is in the past.")
    if row.starts_at > now + FURTHEST:
        raise BadValue("starts_at", "The start is more than ten years away.")
    if row.ends_at - max(row.starts_at, now) > LONGEST:
        raise BadValue("ends_at", f"A reservation lasts at most {LONGEST.days} days.")


def _check_people(row: Reservation) -> None:
    for field, names in (("users", row.users), ("projects", row.accounts)):
        if len(names) > MAX_PEOPLE:
            raise BadValue(field, f"Name at most {MAX_PEOPLE} {field}.")
        for name in names:
            if not _PERSON.fullmatch(name):
                raise BadValue(field, f"'{clean(name, 64)}' cannot be the name of a {field.removesuffix('s')}.")
    for_people = bool(row.users or row.accounts)
    if not row.listed and (for_people or not row.maintenance):
        problem = (
            f"{row.provider} has no reservations, so it cannot keep nodes for people. Only maintenance can be planned."
        )
        raise BadValue("maintenance", problem)
    if not (row.maintenance or for_people):
        raise BadValue("projects", "Name the projects or users that it is for, or make it maintenance.")


def _why_no_cordon(row: Reservation, nodes: Iterable[Node]) -> str:
    if row.listed:
        return f"{row.provider} keeps jobs out of a reservation by itself, so its nodes need no cordon."
    adapter = row.provider.offline_adapter()
    if not all("drain" in adapter.node_abilities(node.as_report()) for node in nodes):
        return f"gpudeck cannot take the nodes of {row.provider} out of service."
    return row.provider.why_no_actions


def _claims(row: Reservation) -> Iterator[ReservationReport]:
    """The provider's other reservations, and those that requests under way may yet make of them."""
    for other in Reservation.objects.filter(provider=row.provider_id).exclude(pk=row.pk):
        yield other.as_report()
    pending = _pending().filter(provider=row.provider_id, verb__in=(RESERVE, MOVE))
    for action in pending:
        if action.target_id != row.pk and (target := Reservation.records.filter(pk=action.target_id).first()):
            yield _wanted_by(action, target)


def _pending() -> QuerySet[Action]:
    return Action.objects.filter(target_type=ReservationTargets.name, due_at__isnull=False)


def _overlap(row: Reservation, other: ReservationReport) -> tuple[list[str], datetime, datetime | None] | None:
    """The nodes that both take, and the times of the other."""
    start, end = next(other.occurrences(row.starts_at), (None, None))
    if start is None or (row.ends_at and row.ends_at <= start):
        return None
    both = list(filter(set(other.nodes).__contains__, row.nodes))
    return (both, start, end) if both else None


def _check_overlaps(row: Reservation, others: Iterable[ReservationReport]) -> None:
    for other in others:
        if found := _overlap(row, other):
            nodes, start, end = found
            until = f" to {_local(end)}" if end else ""
            raise Refusal(f"It would overlap {other.name}, which takes {few(nodes)} from {_local(start)}{until}.")


def _local(moment: datetime) -> str:
    return f"{timezone.localtime(moment):%d %b %Y, %H:%M %Z}"


# Asking for it.


def require_operator(actor: Actor) -> None:
    if forbidden := actor.why_forbidden(None, None):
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
    params = _params(asked)
    theirs = Action.objects.filter(user=actor.user_id)
    if key.isprintable() and key and (earlier := theirs.filter(idempotency_key=key).first()):
        if (earlier.verb, earlier.provider_id, earlier.params) != (RESERVE, row.provider_id, params):
            raise KeyReused(earlier)
        return earlier
    for earlier in _pending().filter(user=actor.user_id, provider=row.provider, state__in=Action.OPEN_STATES):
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
    params = _params({name: moment and exact_time(moment, name) for name, moment in given.items()})
    return request_action(actor, row, MOVE, params=params, **how)


def _params(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in given.items()}


def _times(params: Mapping[str, Any]) -> tuple[datetime | None, datetime | None]:
    start, end = (params.get(name) for name in ("starts_at", "ends_at"))
    return start and datetime.fromisoformat(start), end and datetime.fromisoformat(end)


def times_seen(row: Reservation) -> str:
    """A move or a cancellation is bound to the times that the person saw, as a job's action is to an attempt."""
    if row.floating:
        return "floating"
    return f"{int(row.starts_at.timestamp())}-{int(row.ends_at.timestamp()) if row.ends_at else ''}"


def _was(action: Action) -> list[int | None]:
    return [int(part) if part.isdigit() else None for part in action.attempt.partition("-")[::2]]


def _wanted_by(action: Action, row: Reservation) -> ReservationReport:
    """From the action itself, since a poll can change the row while the action is under way."""
    if action.verb == CANCEL:
        return row.as_report()
    seen = [datetime.fromtimestamp(epoch, UTC) if epoch else None for epoch in _was(action)]
    start, end = (asked or was for asked, was in zip(_times(action.params), seen, strict=True))
    assert start
    if action.verb == MOVE:
        return msgspec.structs.replace(row.as_report(), starts_at=start, ends_at=end)
    params = action.params
    users, accounts = (list(filter(None, params.get(name, "").split(","))) for name in ("users", "projects"))
    nodes = hostlist.expand(params["nodes"])
    return ReservationReport(params["name"], start, end, nodes, params["maintenance"], users, accounts)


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
    name = "reservation"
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
        return Subject(target.provider, target.name, owner=None, attempt=times_seen(target))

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
        if under_way := _pending().filter(target_id=target.pk, state__in=Action.OPEN_STATES).first():
            raise Refusal(f"A request about it by {under_way.actor} is under way. Wait for its outcome.")
        if verb == MOVE:
            moved(target, *_times(params))

    def carry_out_here(self, action: Action, target: Reservation) -> str:
        if target.listed:
            return ""
        row = moved(target, *_times(action.params)) if action.verb == MOVE else target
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
            order = order if target.floating else replace(order, params={**order.params, "was": _was(action)})
        return adapter.plan_reservation(order, _wanted_by(action, target))

    def check(self, adapter: Adapter, action: Action, order: Order, target: Reservation) -> Evidence:
        return adapter.check_reservation(order, _wanted_by(action, target), action.expect)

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
    never_made = Q(confirmed=False, planned_at__lt=cutoff)
    return Reservation.records.filter(never_made | Q(ended_at__lt=cutoff) | Q(listed=False, ends_at__lt=cutoff))
