"""Creating, moving and cancelling reservations: what is refused beforehand, what is sent, and reading it back."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from msgspec.structs import replace

from fleet.providers.base import NAME_PATTERN, Ability, Evidence, Order, Plan
from fleet.providers.errors import Cause, Message, ProviderError
from fleet.providers.reports import ReservationReport
from fleet.providers.slurm import schemas
from fleet.providers.slurm.actions import USE_COMMANDS
from fleet.providers.slurm.client import Cluster
from fleet.providers.slurm.client.changes import ReservationChange
from fleet.providers.slurm.client.commands import OWNER_PATTERN, Commands
from fleet.providers.slurm.client.rest import Rest
from fleet.providers.slurm.nodes import reservation_reports
from fleet.providers.utils import hostlist

VERBS = ("reserve", "move_reservation", "cancel_reservation")
FIRST_WITH_ROUTES = 43  # the API version of Slurm 25.05
MAX_LIST_LENGTH = 30_000  # characters of the nodes, the users or the accounts. Over ssh a command is one argument
MAX_NAMED = 5  # in a message
JUST_NOW = timedelta(minutes=10)  # a start this recent means "at once", since the form and the action take time
LAST_END = datetime.fromtimestamp(2**32 - 3, UTC)  # Slurm keeps the two seconds above as markers
EVERY_REPEAT = timedelta(days=15)  # two reservations that repeat meet within this time, or never

_NOBODY = ["root"]  # Slurm wants a reservation to be for somebody, even one for maintenance
_NODE_PATTERN = r"\w[\w.-]*"
# slurmrestd takes these in an address for other values. Asked to delete 007, it deletes the reservation named 7.
_NOT_A_WORD = re.compile(
    r"(?i)[-+]?([0-9.]+(e[-+]?[0-9]*)?|0x[0-9a-f.p+-]*|inf|infinity|nan)|~.*|null|true|false|yes|no|on|off|[tfyn]"
)
# What Slurm alone can decide without a race, by its own words for each.
_REFUSALS = {
    "reservation is in use": "Jobs run in this reservation, or wait for it. Stop them or let them end first.",
    "nodes are busy": "Jobs on these nodes may still be running at its start. Choose a later start, or other nodes.",
    "overlaps with another": "It would overlap another reservation on the same nodes. Choose another time or nodes.",
    "invalid account": "Slurm does not know one of these accounts, or one of these users is not in it.",
}


def rest_can_reserve(cluster: Cluster) -> bool:
    return cluster.api >= FIRST_WITH_ROUTES


def abilities(cluster: Cluster) -> dict[str, Ability]:
    blocked = ""
    if not (rest_can_reserve(cluster) or cluster.has_commands):
        blocked = Message(
            "gpudeck cannot change reservations here. Use scontrol on the cluster, or ask an admin to turn this on.",
            f"slurmrestd can only from Slurm 25.05. {USE_COMMANDS}",
        )
    consequences = {
        "reserve": "Slurm starts no other job on these nodes unless it would end before the reservation begins. "
        "Jobs that already run are not stopped.",
        "move_reservation": "Waiting jobs may start in the time that it leaves, so it may not be possible to go back.",
        "cancel_reservation": "Waiting jobs may start on its nodes at once.",
    }
    return {verb: Ability(blocked, consequence) for verb, consequence in consequences.items()}


def command_line(verb: str, wanted: ReservationReport) -> str:
    """For a shell on the cluster. Empty if Slurm could misread one of the names."""
    try:
        if verb == "cancel_reservation":
            return shlex.join(["scontrol", "delete", f"ReservationName={_listed_name(wanted)}"])
        change = _creation(wanted) if verb == "reserve" else _move(wanted, with_nodes=wanted.whole_nodes)
    except ProviderError:
        return ""
    if verb != "reserve" and wanted.starts_at <= datetime.now(UTC):
        change = replace(change, start_time=None, node_list=None)
    options = change.options(lambda epoch: f"{datetime.fromtimestamp(epoch, UTC):%Y-%m-%dT%H:%M:%S}")
    words = ("create", "reservation") if verb == "reserve" else ("update",)
    return shlex.join(["env", "TZ=UTC", "scontrol", *words, *options])


def plan(cluster: Cluster, order: Order, wanted: ReservationReport) -> Plan:
    if blocked := abilities(cluster)[order.verb].blocked:
        raise ProviderError(Cause.NOT_OFFERED, blocked)
    records = cluster.ask(lambda source: source.reservations())
    if order.verb == "cancel_reservation":
        _existing(order, records, wanted.name, ())
        return Plan(partial(_send, _route(cluster, wanted.name).delete_reservation, _listed_name(wanted)))
    nodes = cluster.ask(lambda source: source.nodes())
    if order.verb == "reserve":
        current, change = None, _creation(wanted := _from_now_on(wanted))
        send = partial(_create, cluster, _route(cluster, wanted.name), change)
        # slurmrestd ignores case here, and would take the request for a change to the other one.
        if any(record.name.lower() == wanted.name.lower() for record in records):
            raise _refusal(f"Slurm already has a reservation named {wanted.name}. Choose another name.")
    else:
        current = _existing(order, records, wanted.name, nodes.items)
        wanted, change = _moved(current, wanted)
        send = partial(_send, _route(cluster).update_reservation, change)
    known = {node.name for node in nodes.items} | nodes.unreadable
    if change.node_list and (unknown := set(wanted.nodes) - known):
        raise _refusal(f"Slurm has no node named {_some(unknown)}.")
    _refuse_overlaps(wanted, current, reservation_reports(records))
    return Plan(send, {"start": change.start_time, "sets_nodes": bool(change.node_list)})


def check(cluster: Cluster, order: Order, wanted: ReservationReport, expect: Mapping[str, Any]) -> Evidence:
    records = cluster.ask(lambda source: source.reservations())
    nodes = cluster.ask(lambda source: source.nodes()).items if records else []
    everything = reservation_reports(records, nodes=nodes)
    found = _named(records, wanted.name, nodes)
    if order.verb == "cancel_reservation":
        done, message = (None, "Slurm still lists it.") if found else (True, "The reservation is cancelled.")
    elif found is None:
        done, message = None, "Slurm does not list the reservation."
    elif other := _difference(found, wanted, expect, is_new=order.verb == "reserve"):
        done, message = None, f"Slurm lists the reservation with {other}."
    else:
        done, message = True, "The nodes are reserved." if order.verb == "reserve" else "The reservation is moved."
    return Evidence(done, message, reservations=everything)


def _difference(found: ReservationReport, wanted: ReservationReport, expect: Mapping[str, Any], *, is_new: bool) -> str:
    # Slurm sets the start of one that has begun to the time of its last change.
    start, listed = expect.get("start"), found.starts_at.timestamp()
    if found.ends_at != _whole_second(wanted.ends_at):
        return "another end"
    if start and start != listed and not start < listed <= datetime.now(UTC).timestamp():
        return "another start"
    if expect.get("sets_nodes") and set(found.nodes) != set(wanted.nodes):
        return "other nodes"
    return "another purpose" if is_new and found.maintenance != wanted.maintenance else ""


def _route(cluster: Cluster, name: str | None = None) -> Rest | Commands:
    """With a name, one that can also delete the reservation of that name."""
    if rest_can_reserve(cluster) and (name is None or not _NOT_A_WORD.fullmatch(name)):
        return cluster.rest
    if cluster.has_commands:
        return cluster.commands
    words = f"Slurm would misread the name {name} here, as it does numbers. Use another name, or scontrol."
    raise _refusal(Message(words, f"That is a fault of slurmrestd. {USE_COMMANDS}"))


def _create(cluster: Cluster, route: Rest | Commands, change: ReservationChange) -> str:
    try:
        return _send(route.create_reservation, change)
    except ProviderError as error:
        if change.users in (None, _NOBODY):
            raise
        if "Invalid user id" in str(error):  # its words for a missing right too
            words = "Slurm does not know one of these users, or gpudeck may not make reservations there."
            raise _refusal(Message(words, str(error))) from None
        # All that Slurm 26.05 says of an unknown user. Since it can also mean a failure, we look.
        if "Unspecified error" in str(error) and _is_absent(cluster, change.name):
            raise _refusal("Slurm refused it with no reason, as it does for a user that it does not know.") from None
        raise


def _is_absent(cluster: Cluster, name: str) -> bool:
    try:
        return all(record.name != name for record in cluster.ask(lambda source: source.reservations()))
    except ProviderError:
        return False


def _send(call: Callable[[Any], str], what: object) -> str:
    try:
        return call(what)
    except ProviderError as error:
        words = next((words for sign, words in _REFUSALS.items() if sign in str(error).lower()), "")
        if words:
            raise _refusal(Message(words, str(error))) from None
        raise


def _refusal(why: str) -> ProviderError:
    return ProviderError(Cause.REFUSED, why)


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - MAX_NAMED:,} more" if len(listed) > MAX_NAMED else ""
    return ", ".join(name[:64] for name in listed[:MAX_NAMED]) + more


# What is there now, and whether the wanted times and nodes can be had.


def _named(
    records: Iterable[schemas.Reservation], name: str, nodes: Sequence[schemas.Node]
) -> ReservationReport | None:
    return next(iter(reservation_reports((it for it in records if it.name == name), name, nodes)), None)


def _existing(
    order: Order, records: Iterable[schemas.Reservation], name: str, nodes: Sequence[schemas.Node]
) -> ReservationReport:
    """`was` holds the start and the end that the person saw."""
    found = _named(records, name, nodes)
    if found is None:
        raise _refusal(f"Slurm no longer lists the reservation {name}.")
    times = [at and at.timestamp() for at in (found.starts_at, found.ends_at)]
    if not found.floating and list(order.params.get("was", times)) != times:
        raise _refusal("The reservation's times have changed in Slurm meanwhile. Look at it again.")
    return found


def _whole_second(at: datetime | None) -> datetime | None:
    return at and at.replace(microsecond=0)


def _from_now_on(wanted: ReservationReport) -> ReservationReport:
    now = datetime.now(UTC)
    if wanted.starts_at < now - JUST_NOW:
        raise _refusal("Its start has passed. Choose a time in the future.")
    if wanted.ends_at and wanted.starts_at < wanted.ends_at <= now:
        raise _refusal("Its end has passed. Choose a time in the future.")
    return replace(wanted, starts_at=max(wanted.starts_at, now))


def _moved(current: ReservationReport, wanted: ReservationReport) -> tuple[ReservationReport, ReservationChange]:
    """The reservation as it will be, and the request. That names only what differs, so that Slurm keeps the rest."""
    same_start = _whole_second(wanted.starts_at) == current.starts_at
    same_nodes = not wanted.nodes or set(wanted.nodes) == set(current.nodes)
    if current.floating:
        raise _refusal("This reservation always stays the same time ahead, so it has no start to move.")
    if not (same_nodes or current.whole_nodes):
        raise _refusal("This reservation holds only a part of its nodes, and Slurm cannot give it others.")
    moved = replace(current, starts_at=wanted.starts_at, ends_at=wanted.ends_at, nodes=wanted.nodes or current.nodes)
    if current.starts_at > datetime.now(UTC):
        moved = _from_now_on(moved)
        return moved, _move(moved, with_nodes=not same_nodes)
    # An earlier end would kill the jobs that run in it.
    if not (same_start and same_nodes and current.ends_at and wanted.ends_at and wanted.ends_at > current.ends_at):
        raise _refusal("The reservation has begun, so it can only be given a later end, or be cancelled.")
    return moved, replace(_move(moved, with_nodes=False), start_time=None)


def _refuse_overlaps(
    wanted: ReservationReport, current: ReservationReport | None, listed: Iterable[ReservationReport]
) -> None:
    """Slurm lets maintenance overlap anything. An overlap that is there already was somebody's choice, and may stay."""
    for other in listed:
        if other.name != wanted.name and _overlap(wanted, other) and not (current and _overlap(current, other)):
            shared = _some(set(wanted.nodes).intersection(other.nodes))
            raise _refusal(f"It would overlap the reservation {other.name} on {shared}. Choose another time or nodes.")


def _overlap(one: ReservationReport, other: ReservationReport) -> bool:
    if other.floating or set(one.nodes).isdisjoint(other.nodes):
        return False
    since = max(one.starts_at, other.starts_at)
    for start, end in one.occurrences(since):
        if start > since + EVERY_REPEAT:
            break
        theirs = next(other.occurrences(start), None)
        if theirs and (end is None or theirs[0] < end):
            return True
    return False


# The requests. Slurm reads commas, brackets, a leading sign and the word ALL in their values, so no name may have one.


def _creation(wanted: ReservationReport) -> ReservationChange:
    if not re.fullmatch(NAME_PATTERN, wanted.name):
        raise _refusal(
            "A reservation's name has up to 64 letters, digits, dots, dashes and underscores, "
            "and begins with a letter or a digit."
        )
    special = wanted.groups or wanted.repeats or wanted.floating or wanted.flexible or wanted.overlaps
    if special or not wanted.whole_nodes:
        raise _refusal("gpudeck reserves only whole nodes, once, for maintenance or for users and accounts.")
    if not (wanted.maintenance or wanted.users or wanted.accounts):
        raise _refusal("Name the users or the accounts that the reservation is for.")
    users = wanted.users or ([] if wanted.accounts else _NOBODY)
    return replace(
        _move(wanted, with_nodes=True),
        users=_plain_names(users, "user", OWNER_PATTERN) or None,
        accounts=_plain_names(wanted.accounts, "account", OWNER_PATTERN) or None,
        flags=["MAINT", "IGNORE_JOBS"] if wanted.maintenance else None,
    )


def _move(wanted: ReservationReport, *, with_nodes: bool) -> ReservationChange:
    if wanted.ends_at is None or wanted.ends_at > LAST_END:
        raise _refusal(f"A reservation needs an end, before the year {LAST_END.year}.")
    start, end = int(wanted.starts_at.timestamp()), int(wanted.ends_at.timestamp())
    if end <= start:
        raise _refusal("Its end must come after its start.")
    if with_nodes and not wanted.nodes:
        raise _refusal("Choose at least one node.")
    nodes = _plain_names(wanted.nodes, "node", _NODE_PATTERN, hostlist.compress) if with_nodes else None
    return ReservationChange(name=_listed_name(wanted), start_time=start, end_time=end, node_list=nodes)


def _listed_name(wanted: ReservationReport) -> str:
    """One that was made outside gpudeck can have any name. Slurm takes it as it is, but an empty one as none."""
    if not (wanted.name and wanted.name.isprintable()):
        raise _refusal("This reservation's name cannot be passed to Slurm safely.")
    return wanted.name


def _plain_names(names: list[str], what: str, pattern: str, join: Callable[[list[str]], str] = ",".join) -> list[str]:
    for name in names:
        if not re.fullmatch(pattern, name, re.ASCII) or name.upper() == "ALL" or len(name) > hostlist.MAX_NAME:
            raise _refusal(f"Slurm could take the {what} name {name[:64]!r} for something else.")
    if len(join(names)) > MAX_LIST_LENGTH:
        raise _refusal(f"The list of {what}s is longer than {MAX_LIST_LENGTH:,} characters. Split the reservation.")
    return list(dict.fromkeys(names))
