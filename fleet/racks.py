"""The `racks` setting, in which an admin says where nodes stand: a line `A1: gpu[01-04]` for each rack."""

import re
from collections.abc import Mapping
from functools import lru_cache

from fleet.providers.utils import hostlist

MAX_RACK_NAME = 64
EXAMPLE = "A1: gpu[01-04]"


@lru_cache(maxsize=32)
def racks_by_node(text: str) -> Mapping[str, str]:
    """Node names are in lower case. Raises ValueError for a line that cannot be read, or a node in two racks."""
    found: dict[str, str] = {}
    listed = 0
    for line in filter(str.strip, text.splitlines()):
        rack, _, hosts = (part.strip() for part in line.partition(":"))
        if not (rack and (nodes := hostlist.expand(hosts.lower())) and line.replace("\t", " ").isprintable()):
            raise ValueError(f"{line[:60]!r} is not a rack's name, a colon and its nodes. Example: {EXAMPLE}")
        if len(rack) > MAX_RACK_NAME:
            raise ValueError(f"a rack's name has {MAX_RACK_NAME} characters at most, and {rack[:30]!r}… has more")
        if (listed := listed + len(nodes)) > hostlist.MAX_HOSTS:
            raise ValueError(f"the racks name more than {hostlist.MAX_HOSTS:,} nodes")
        for node in nodes:
            if found.setdefault(node, rack) != rack:
                raise ValueError(f"{node} is in both {found[node]} and {rack}")
    return found


def in_natural_order(name: str) -> str:
    """A key that puts A2 before A10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name.casefold())
