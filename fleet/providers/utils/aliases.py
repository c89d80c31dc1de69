"""Names that a hub and nvidia-smi can each work out alone, which tell whether a process runs inside a server."""

import re
from collections.abc import Collection

CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


def process_alias(pid: str, owner: str) -> str:
    return f"process:{pid} {owner}"


def cgroup_alias(name: str) -> str:
    """Of a container's id, or a systemd service's name."""
    return f"cgroup:{name}"


def may_run_inside(process: Collection[str], server: Collection[str], *, one_site: bool) -> bool:
    """Takes their aliases. Within a site it may, unless both have some and those have nothing in common."""
    if not one_site:  # every machine has the same pids, so the owners have to agree too
        return not set(process).isdisjoint(server)
    # Here the owner is enough: a process can detach itself, and a hub in a container has pids of its own.
    around, own = ({word for alias in aliases for word in alias.split(" ", 1)} for aliases in (process, server))
    return not (around and own and around.isdisjoint(own))
