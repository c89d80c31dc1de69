"""A machine's compute processes as jobs. One run of a shell tells who owns each, when it started and in what."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NotRequired, TypedDict

from fleet.providers.nvidia_smi.client import Machine
from fleet.providers.nvidia_smi.schemas import Card
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from fleet.providers.utils.aliases import CONTAINER_ID, cgroup_alias, process_alias
from fleet.providers.utils.text import clean

# Takes pids. The unquoted substitutions put each answer on one line, whatever a process calls itself.
_IDENTITY_SCRIPT = (
    "set -f; echo; echo clock $(getconf CLK_TCK) $(grep ^btime /proc/stat) $(cat /proc/sys/kernel/random/boot_id); "
    'for pid; do echo stat $(cat "/proc/$pid/stat"); echo cgroup $pid $(cat "/proc/$pid/cgroup"); done; '
    'ps -o pid= -o user:256= -p "$*" | sed "s/^/owner /"; '
    "echo parents $(ps -e -o pid= -o ppid=)"
)

_CLOCK = re.compile(r"^clock ([1-9][0-9]{0,5}) btime ([0-9]{1,10})\b ?(\S*)$", re.MULTILINE)
_STAT = re.compile(r"^stat ([0-9]{1,10}) \(.*\)(?: [^\s)]+){19} ([0-9]{1,11})(?: [^\s)]+)*$", re.MULTILINE)
_OWNER = re.compile(r"^owner +([0-9]{1,10}) +(\S.*)$", re.MULTILINE)
_CGROUP = re.compile(r"^cgroup ([0-9]{1,10}) (.*)$", re.MULTILINE)
_SERVICE = re.compile(r"/([^/\s]{1,200})\.service(?![^/\s])")
_PARENTS = re.compile(r"^parents ([0-9 ]+)$", re.MULTILINE)
MAX_ANCESTORS = 20


class Identity(TypedDict):
    birth: str  # the boot and the clock tick: exact, and different for a reused pid
    started: int  # Unix time
    owner: str
    aliases: NotRequired[list[str]]


@dataclass(frozen=True)
class ProcessListing:
    jobs: list[JobReport]
    unreadable: set[str]  # ids of processes that still run, perhaps on a card in error
    known: dict[str, Identity]  # by pid, for the next poll


def list_processes(machine: Machine, known: Mapping[str, Identity]) -> ProcessListing:
    report = machine.query_gpus()
    held: dict[str, list[Card]] = {}
    for card in report.cards:
        for number in card.processes:
            held.setdefault(str(number), []).append(card)
    unlisted = [pid for pid in known if pid not in held] if report.faults else []
    pids = [*held, *unlisted]
    seen = parse_identities(machine.run_script(_IDENTITY_SCRIPT, *pids), known) if pids else {}
    unreadable = [pid for pid in unlisted if pid in seen and seen[pid]["birth"] == known[pid]["birth"]]
    # A process that exited just now, or a script that failed, must not turn a known job into another.
    kept = {pid: identity for pid in [*held, *unreadable] if (identity := seen.get(pid) or known.get(pid))}
    jobs = [_job(machine.node, pid, cards, kept.get(pid)) for pid, cards in held.items()]
    return ProcessListing(jobs, {f"{machine.node}:{pid}" for pid in unreadable}, kept)


def _job(node: str, pid: str, cards: Sequence[Card], identity: Identity | None) -> JobReport:
    started = datetime.fromtimestamp(identity["started"], UTC) if identity else None
    # The report does not name the profile of a MIG slice, so a process on one has no known size.
    holdings = tuple(
        Holding(node, None if card.reading.mig else 1, card.reading.index, card.reading.model or "") for card in cards
    )
    return JobReport(
        native_id=f"{node}:{pid}",
        attempt=str(identity["started"]) if identity else "",
        kind=JobKind.PROCESS,
        name=cards[0].processes[int(pid)],
        owner=identity["owner"] if identity else "",
        state=JobState.RUNNING,
        gpus=len(holdings) if all(holding.gpus for holding in holdings) else None,
        gpu_model=", ".join(dict.fromkeys(holding.model for holding in holdings if holding.model)),
        holdings=holdings,
        submitted_at=started,
        started_at=started,
        stints=(),  # nothing says when it took the card, which can be days after its start
        aliases=tuple(identity.get("aliases", ())) if identity else (),
        restarts=0,
    )


def parse_identities(text: str, known: Mapping[str, Identity]) -> dict[str, Identity]:
    """By pid, for the processes that the script saw.

    The kernel works out its boot time from the wall clock, so it moves when that is set.
    A known process therefore keeps the start time that it got first.
    """
    clock = _CLOCK.search(text)
    if not clock:
        return {}
    hz, booted, boot_id = int(clock[1]), int(clock[2]), clean(clock[3], 40)
    owners = {pid: clean(name) for pid, name in _OWNER.findall(text)}
    cgroups, numbers = dict(_CGROUP.findall(text)), " ".join(_PARENTS.findall(text)).split()
    parents, seen = dict(zip(numbers[::2], numbers[1::2], strict=False)), {}
    for pid, ticks in _STAT.findall(text):
        now = Identity(birth=f"{boot_id}:{ticks}", started=booted + int(ticks) // hz, owner=owners.get(pid, ""))
        if (before := known.get(pid)) and before["birth"] == now["birth"]:
            now["started"], now["owner"] = before["started"], now["owner"] or before["owner"]
        seen[pid] = now | {"aliases": _aliases(pid, now["owner"], parents, cgroups.get(pid, ""))}
    return seen


def _aliases(pid: str, owner: str, parents: Mapping[str, str], cgroups: str) -> list[str]:
    """Of all that the process runs in, any of which can be a hub's server."""
    line = [pid]
    while line[-1] in parents and len(line) <= MAX_ANCESTORS:
        line.append(parents[line[-1]])
    groups = dict.fromkeys([*CONTAINER_ID.findall(cgroups), *map(clean, _SERVICE.findall(cgroups))])
    return [*(process_alias(number, owner) for number in line if int(number) > 1), *map(cgroup_alias, groups)]
