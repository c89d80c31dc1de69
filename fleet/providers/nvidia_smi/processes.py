"""Who owns a process and when it started, from one run of a shell."""

import re
from collections.abc import Mapping
from typing import TypedDict

from fleet.providers.utils.text import clean

# Takes pids. The unquoted substitutions put each answer on one line, whatever a process calls itself.
SCRIPT = (
    "set -f; echo; echo clock $(getconf CLK_TCK) $(grep ^btime /proc/stat) $(cat /proc/sys/kernel/random/boot_id); "
    'for pid; do echo stat $(cat "/proc/$pid/stat"); done; '
    'ps -o pid= -o user:256= -p "$*" | sed "s/^/owner /"'
)

_CLOCK = re.compile(r"^clock ([1-9][0-9]{0,5}) btime ([0-9]{1,10})\b ?(\S*)$", re.MULTILINE)
_STAT = re.compile(r"^stat ([0-9]{1,10}) \(.*\)(?: [^\s)]+){19} ([0-9]{1,11})(?: [^\s)]+)*$", re.MULTILINE)
_OWNER = re.compile(r"^owner +([0-9]{1,10}) +(\S.*)$", re.MULTILINE)


class Identity(TypedDict):
    birth: str  # the boot and the clock tick: exact, and different for a reused pid
    started: int  # Unix time
    owner: str


def identities(text: str, known: Mapping[str, Identity]) -> dict[str, Identity]:
    """By pid, for the processes that the script saw.

    The kernel works out its boot time from the wall clock, so it moves when that is set.
    A known process therefore keeps the start time that it got first.
    """
    clock = _CLOCK.search(text)
    if not clock:
        return {}
    hz, booted, boot_id = int(clock[1]), int(clock[2]), clean(clock[3], 40)
    owners = {pid: clean(name) for pid, name in _OWNER.findall(text)}
    seen = {}
    for pid, ticks in _STAT.findall(text):
        now = Identity(birth=f"{boot_id}:{ticks}", started=booted + int(ticks) // hz, owner=owners.get(pid, ""))
        if (before := known.get(pid)) and before["birth"] == now["birth"]:
            now["started"], now["owner"] = before["started"], now["owner"] or before["owner"]
        seen[pid] = now
    return seen
