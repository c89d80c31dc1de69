"""How many GPUs a job has. Its record counts shards, MPS and MIG slices too, and its nodes say how large those are."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from fleet.providers.reports import Holding
from fleet.providers.slurm import schemas
from fleet.providers.slurm.schemas import (
    MAX_GPUS_PER_JOB,
    Gpus,
    Gres,
    gpu_entries,
    gres_entries,
    number,
    sum_gpus,
    tres_total,
)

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


Units = tuple[tuple[Unit, ...], ...]  # for each of a job's nodes


class Size(NamedTuple):
    gpus: int | None
    model: str
    holdings: tuple[Holding, ...]
    cards: float | None = None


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


class _Request(NamedTuple):
    """All that a job's record says of its GPUs. Most jobs of a cluster share one of a few."""

    details: tuple[str, ...]  # for each node
    totals: tuple[str | None, ...]
    parts: tuple[tuple[str | None, int], ...]  # what it asks for each of so many


def live_size(job: schemas.Job, nodes: list[str], units: Units) -> Size:
    count = number(job.node_count) or 1
    parts = (
        (job.tres_per_job, 1),
        (job.tres_per_node, count),
        (job.tres_per_task, number(job.tasks) or 1),
        (job.tres_per_socket, count * (number(job.sockets_per_node) or 1)),
    )
    gpus, shared = _requested(_Request(tuple(job.gres_detail or ()), (job.tres_alloc_str, job.tres_req_str), parts))
    return _size(nodes, job.gres_detail or [], gpus, [shared] if shared else [], units)


@lru_cache(maxsize=4096)
def _requested(request: _Request) -> tuple[Gpus, Gres | None]:
    """The GPUs, and if there are none, the shards or MPS."""
    gpus = _live_total(request, gpu_entries)
    if not gpus.total:
        texts = (*request.details, *request.totals, *(text for text, _ in request.parts[:-1]))
        if first := next((entry for text in texts for entry in shared_entries(text)), None):
            total = _live_total(request, shared_entries)
            return gpus, Gres(first.name, total.model, total.total, "")
    return gpus, None


def past_size(job: schemas.PastJob, nodes: list[str], units: Units) -> Size:
    entries = gpu_tres(job.tres.allocated) or gpu_tres(job.tres.requested)
    shared = [item for item in _tres(job.tres.allocated or job.tres.requested, SHARED) if item.amount]
    return _size(nodes, [], tres_total(entries) if entries else None, shared, units)


def _size(nodes: list[str], details: list[str], gpus: Gpus | None, shared: list[Gres], units: Units) -> Size:
    units = units or ((),) * len(nodes)
    if shared and not (gpus and gpus.total):
        return _shared_size(nodes, details, shared, units)
    if gpus and gpus.total and not gpus.model and any(units):
        model = slice_model(units)
        gpus = None if model is None else Gpus(gpus.total, model)
    return Size(gpus.total if gpus else None, gpus.model if gpus else "", _holdings(nodes, details, gpus))


def _shared_size(nodes: list[str], details: list[str], shared: list[Gres], units: Units) -> Size:
    by_node = [shared_entries(detail) for detail in details]
    if nodes and len(by_node) == len(nodes) and all(by_node):
        held = tuple(share(each, [its], node) for node, each, its in zip(nodes, by_node, units, strict=True))
        model = ", ".join(sorted({item.model for item in held} - {""}))
        if not all(item.cards for item in held):
            return Size(None, model, held)
        return Size(sum(item.gpus or 0 for item in held), model, held, sum(item.cards or 0 for item in held))
    whole = share(shared, units, nodes[0] if nodes else "")
    held = (whole,) if len(nodes) == 1 else tuple(Holding(node, model=whole.model) for node in nodes)
    return Size(whole.gpus, whole.model, held, whole.cards)


def _live_total(request: _Request, entries_of: Callable[[str | None], list[Gres]]) -> Gpus:
    held = sum_gpus(entry for detail in request.details for entry in entries_of(detail))
    if held.total:
        return held
    for tres in request.totals:
        if entries := entries_of(tres):
            return tres_total(entries)
    # Sites that do not track GPUs in accounting leave only the request.
    for text, times in request.parts:
        if entries := entries_of(text):
            return sum_gpus(entries, times)
    return held


def gpu_tres(listed: list[schemas.Tres] | None) -> list[Gres]:
    return _tres(listed, ("gpu",))


def _tres(listed: list[schemas.Tres] | None, names: tuple[str, ...]) -> list[Gres]:
    named = (((tres.name or "").partition(":"), tres) for tres in listed or [] if tres.type == "gres")
    return [Gres(name, model, number(tres.count) or 0, "") for (name, _, model), tres in named if name in names]


def _holdings(nodes: list[str], details: list[str], gpus: Gpus | None) -> tuple[Holding, ...]:
    if len(details) != len(nodes):  # then the strings cannot be matched to nodes
        each = gpus.total if gpus and (len(nodes) == 1 or not gpus.total) else None
        return tuple(Holding(node, each, None, gpus.model if gpus else "") for node in nodes)
    holdings: list[Holding] = []
    for node, detail in zip(nodes, details, strict=True):
        holdings += [Holding(node, *slot) for slot in _slots(detail)]
    return tuple(holdings)


@lru_cache(maxsize=4096)
def _slots(detail: str) -> tuple[tuple[int, int | None, str], ...]:
    """What one node gives a job: the count, index and model of each holding."""
    slots: list[tuple[int, int | None, str]] = []
    for entry in gpu_entries(detail):
        if entry.amount:
            slots += [(1, index, entry.model) for index in entry.indices()] or [(entry.amount, None, entry.model)]
    return tuple(slots) or ((0, None, ""),)
