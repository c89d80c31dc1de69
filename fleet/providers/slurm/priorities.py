"""The priorities feed: what the priority of each waiting job is made of. Only sprio says."""

import re
from collections.abc import Iterable, Mapping

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import Priorities
from fleet.providers.slurm.client import Cluster

# Each part's letter in sprio's format, and its weight's name in slurm.conf. The part for resources must come last.
_PARTS = {
    "age": ("A", "Age"),
    "association": ("B", "Assoc"),
    "fair_share": ("F", "FairShare"),
    "size": ("J", "JobSize"),
    "partition": ("P", "Partition"),
    "qos": ("Q", "QOS"),
    "site": ("S", ""),
    "nice": ("N", ""),
    "resources": ("T", "TRES"),
}
FORMAT = "|".join(["%i", "%Y", *(f"%{letter}" for letter, _ in _PARTS.values())])

_NUMBER = r"-?[0-9]{1,12}"
_ROW = re.compile(rf"([0-9]{{1,12}})((?:\|{_NUMBER}){{{len(_PARTS)}}})\|(\S*)")
_AMOUNT = re.compile(rf"(?:^|=)({_NUMBER}(?:\.[0-9]+)?)(?=,|$)")  # alone, or as in cpu=1,gres/gpu=1333


def fetch_priorities(cluster: Cluster) -> Priorities:
    # `sprio --weights` would make the controller list every job again.
    config = cluster.commands.configuration()
    if config.get("PriorityType") != "priority/multifactor":
        raise ProviderError(Cause.NOT_OFFERED, "Priorities have parts only with PriorityType=priority/multifactor.")
    try:
        text = cluster.commands.priorities(FORMAT)
    except ProviderError as error:
        if error.cause in (Cause.SETTINGS, Cause.REFUSED):  # scontrol has just worked, so sprio is missing or barred
            raise ProviderError(Cause.NOT_OFFERED, str(error)) from None
        raise
    return Priorities(parts=read_parts(text.splitlines()), weights=read_weights(config))


def read_weights(config: Mapping[str, str]) -> dict[str, float]:
    given = {part: config.get(f"PriorityWeight{name}", "") for part, (_, name) in _PARTS.items() if name}
    weights = {part: sum(max(0.0, amount) for amount in _amounts(text)) for part, text in given.items()}
    return {part: weight for part, weight in weights.items() if weight}


def read_parts(lines: Iterable[str]) -> dict[str, dict[str, float]]:
    """Parts of 0 are left out. An array's waiting tasks have one row, under the id that the jobs feed gives them.

    A job has a priority in each of its partitions, and this gives the parts of the highest.
    """
    found: dict[str, dict[str, float]] = {}
    highest: dict[str, float] = {}
    for row in filter(None, map(_ROW.fullmatch, lines)):
        total, *points = map(float, row[2][1:].split("|"))
        if total <= highest.get(row[1], 0):
            continue
        highest[row[1]], resources = total, _amounts(row[3])
        parts = {part: amount for part, amount in zip(_PARTS, [*points, sum(resources)], strict=True) if amount}
        if "nice" in parts:
            parts["nice"] *= -1
        # Each figure is rounded. If they are further from the total than that, an admin has set it directly.
        if abs(max(1, sum(parts.values())) - total) <= len(_PARTS) + len(resources):
            found[row[1]] = parts
    return found


def _amounts(text: str) -> list[float]:
    return [float(amount) for amount in _AMOUNT.findall(text)]
