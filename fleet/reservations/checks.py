"""What may be asked for: the nodes, times and people of a new or moved reservation, and what it must not overlap."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.utils import timezone

from fleet.actions.targets import Invalid, Refusal
from fleet.db import chunks
from fleet.models import Node, Provider, Reservation
from fleet.providers.base import NAME_PATTERN
from fleet.providers.reports import ReservationReport
from fleet.providers.utils import hostlist
from fleet.providers.utils.text import clean
from fleet.reservations.orders import (
    MOVE,
    RESERVE,
    pending_actions,
    wanted_by,
)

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
    pending = pending_actions().filter(provider=row.provider_id, verb__in=(RESERVE, MOVE))
    for action in pending:
        if action.target_id != row.pk and (target := Reservation.records.filter(pk=action.target_id).first()):
            yield wanted_by(action, target)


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
