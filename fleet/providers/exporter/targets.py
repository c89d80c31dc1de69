"""The `targets` setting, with its ranges written out."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fleet.providers.utils import hostlist

MAX_TARGETS = 5_000

_RANGE = re.compile(r"(\[[^\[\]:]*\])")  # brackets with a colon inside are an IPv6 address
_TOO_MANY = f"That is more than {MAX_TARGETS:,} targets. Split them between providers of one site."


class Target(NamedTuple):
    url: str
    node: str = ""


def expand_targets(entries: Iterable[str | Mapping[str, str]]) -> list[Target]:
    """Raises ValueError, with a message for whoever wrote the entries."""
    targets: dict[str, Target] = {}
    for entry in entries:
        pattern, node = (entry, "") if isinstance(entry, str) else (entry["url"], entry["node"])
        urls, nodes = _expand(pattern), _expand(node)
        if node and len(nodes) != len(urls):
            raise ValueError(f"The node {node!r} must be a range of {len(urls):,}, one name for each address.")
        for url, name in zip(urls, itertools.cycle(nodes)):
            address = url if "/" in url.partition("://")[2] else f"{url}/metrics"
            if name or address not in targets:
                targets[address] = Target(address, name)
        if len(targets) > MAX_TARGETS:
            raise ValueError(_TOO_MANY)
    return list(targets.values())


def _expand(text: str) -> list[str]:
    pieces = _RANGE.split(text)
    if any(re.search(r"[\[\]]", re.sub(r"(?<=://)\[[^\[\]]*\]", "", piece)) for piece in pieces[::2]):
        raise ValueError(f"{text[:80]!r} has unbalanced brackets.")
    choices: list[list[str]] = []
    for position, piece in enumerate(pieces):
        try:
            choices.append(hostlist.expand(piece) if position % 2 else [piece])
        except ValueError as error:
            raise ValueError(f"In {text[:80]!r}, {error}.") from None
        if math.prod(map(len, choices)) > MAX_TARGETS:
            raise ValueError(_TOO_MANY)
    return ["".join(combination) for combination in itertools.product(*choices)]
