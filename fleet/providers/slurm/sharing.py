"""Parts of cards: shards, MPS and MIG slices. A job's record counts them, and its nodes say how large they are."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from fleet.providers.reports import Holding
from fleet.providers.slurm import schemas
from fleet.providers.slurm.schemas import MAX_GPUS_PER_JOB, Gres, gpu_entries, gres_entries, tres_total

T = TypeVar("T")

FACT = "sharing"
SHARED = ("shard", "mps")

_MIG_PROFILE = re.compile(r"[0-9]g\.[0-9]+gb")
_OF_A_CARD = re.compile(r"([0-9]{1,9})/([0-9]{1,9})")  # as in 3/4,0/4


class Unit(NamedTuple):
    """What a node hands out."""

    name: str
    model: str
    per_card: int  # 0 where that is not known


def divided_nodes(nodes: Iterable[schemas.Node]) -> list[list[Any]]:
    """For the facts: each unit, followed by the nodes that have it. Nodes with only whole cards are left out."""
    having = defaultdict(list)
    for node in nodes:
        for unit in _units(node.gres, node.gres_used):
            having[unit].append(node.name)
    return [[*unit, ",".join(sorted(names))] for unit, names in sorted(having.items())]


@lru_cache(maxsize=256)
def _units(gres: str | None, used: str | None) -> frozenset[Unit]:
    gpus, units = gpu_entries(gres), set()
    if any(_MIG_PROFILE.search(gpu.model) for gpu in gpus):
        units = {Unit("gpu", gpu.model, 1) for gpu in gpus}
    for entry in shared_entries(gres):
        cards = [gpu for gpu in gpus if entry.model in ("", gpu.model)]
        notes = [item.note for item in gres_entries(used) if item.name == entry.name and item.model == entry.model]
        sizes = {int(size) for _, size in _OF_A_CARD.findall(",".join(notes))} - {0}
        if not sizes:  # Slurm 22.05 gives only the node's total, which it spreads evenly unless gres.conf says how
            each, left = divmod(entry.amount, sum(gpu.amount for gpu in cards) or entry.amount + 1)
            sizes = {0 if left else each}
        units |= {Unit(entry.name, gpu.model, size) for gpu in cards for size in sizes}
    return frozenset(units)


def units_on(facts: Mapping[str, Any], nodes: Sequence[str]) -> tuple[tuple[Unit, ...], ...]:
    """For each of the nodes."""
    known = [(Unit(*row[:3]), _names(row[3])) for row in facts.get(FACT) or ()]
    return tuple(tuple(unit for unit, names in known if node in names) for node in nodes)


@lru_cache(maxsize=256)
def _names(text: str) -> frozenset[str]:
    return frozenset(text.split(","))


def shared_entries(text: str | None) -> list[Gres]:
    return [entry for entry in gres_entries(text) if entry.name in SHARED and entry.amount]


def share(entries: list[Gres], units: Sequence[Sequence[Unit]], node: str = "") -> Holding:
    """Shards or MPS on the nodes that have these units. It has no size where the nodes disagree or do not say."""
    name, (amount, model) = entries[0].name, tres_total(entries)
    fitting = [[unit for unit in each if unit.name == name and model in ("", unit.model)] for each in units]
    model = model or _only({unit.model for each in fitting for unit in each}, "")
    size = _only({unit.per_card for each in fitting for unit in each}, 0) if all(fitting) else 0
    parts = [int(held) / int(of) for entry in entries for held, of in _OF_A_CARD.findall(entry.note) if int(of)]
    if cards := sum(parts):
        devices = sum(map(bool, parts))
    else:
        cards = amount / size if size else 0
        devices = max(len(units), math.ceil(cards))
    return Holding(node, devices, None, model, cards) if 0 < cards <= MAX_GPUS_PER_JOB else Holding(node, model=model)


def slice_model(units: Sequence[Sequence[Unit]]) -> str | None:
    """The model of GPUs that a record leaves untyped: empty for whole cards, and None if they may be either."""
    models = [{unit.model for unit in each if unit.name == "gpu"} for each in units]
    if not any(models):
        return ""
    found = set().union(*models)
    return found.pop() if all(models) and len(found) == 1 else None


def _only(values: set[T], otherwise: T) -> T:
    return next(iter(values)) if len(values) == 1 else otherwise
