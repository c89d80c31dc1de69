"""The physical cards behind what a node advertises, which may be MIG slices or time-sliced shares of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

from fleet.providers.kubernetes.quantities import mig_profile

MAX_CARDS = 128  # more units than this on one node are not cards

_MODEL_LABELS = (".product", ".product-name")
_GKE_MODEL = "cloud.google.com/gke-accelerator"
_GKE_REPLICAS = "cloud.google.com/gke-max-shared-clients-per-gpu"
_GKE_PROFILE = "cloud.google.com/gke-gpu-partition-size"


@dataclass(frozen=True)
class Bank:
    """Cards that are offered together."""

    resources: tuple[str, ...]
    cards: int | None
    model: str
    part: str = ""  # what one unit is, where it is not a whole card


def banks_of(labels: Mapping[str, str], capacity: Mapping[str, int]) -> list[Bank]:
    """`capacity` has the node's GPU resources that are above zero."""
    by_family: dict[str, dict[str, int]] = {}
    for resource, units in capacity.items():
        family = "nvidia.com/gpu" if mig_profile(resource) else resource.removesuffix(".shared")
        by_family.setdefault(family, {})[resource] = units
    return [bank for family, units in by_family.items() for bank in family_banks(labels, family, units)]


def family_banks(labels: Mapping[str, str], family: str, capacity: Mapping[str, int]) -> list[Bank]:
    model = next((labels[family + end] for end in _MODEL_LABELS if family + end in labels), labels.get(_GKE_MODEL, ""))
    stated = _number(labels, f"{family}.count")
    replicas = _number(labels, f"{family}.replicas") or _number(labels, _GKE_REPLICAS) or 1
    slices = {name: units for name, units in capacity.items() if mig_profile(name)}
    whole = tuple(name for name in capacity if name not in slices) or (family,)
    units = sum(capacity.get(name, 0) for name in whole)
    # With MIG's "single" strategy, the plain resource and the count label both count slices.
    card, _, profile = model.removesuffix("-SHARED").partition("-MIG-")
    if profile := mig_profile(f"/mig-{profile or labels.get(_GKE_PROFILE, '')}"):
        cards = ceil((stated or units / replicas) / _slices_per_card(card, profile))
        return [_bank(whole, cards, f"{card} MIG", "MIG slice")]
    # Once shares have a name of their own, what keeps the plain name is whole cards.
    renamed = capacity.get(f"{family}.shared", 0)
    cards = units - renamed + ceil(renamed / replicas) if renamed else ceil(units / replicas)
    if stated:
        cards = min(cards, stated) if slices else stated if units > stated or not units else max(stated, cards)
    banks = [_bank(whole, cards, model, "share" if units > cards else "")] if cards else []
    if slices:
        least = ceil(sum(_cards_under(labels, model, name, number) for name, number in slices.items()) - 1e-9)
        banks.append(_bank(tuple(slices), stated - cards if stated > cards else least, f"{model} MIG", "MIG slice"))
    return banks


def _bank(resources: tuple[str, ...], cards: int, model: str, part: str) -> Bank:
    if cards > MAX_CARDS:
        return Bank(resources, None, model.strip(), part or "unit")
    return Bank(resources, cards, model.strip(), part)


def _number(labels: Mapping[str, str], name: str) -> int:
    text = labels.get(name, "")
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else 0


def _compute_slices(model: str) -> int:
    return 4 if re.search(r"\bA30\b|RTX-PRO", model, re.IGNORECASE) else 7


def _slices_per_card(model: str, profile: str) -> int:
    compute, memory = (max(1, int(number)) for number in re.findall(r"[0-9]+", profile))
    card_memory = re.search(r"([0-9]{1,4})GB", model, re.IGNORECASE)
    most = _compute_slices(model) // compute
    return max(1, min(most, int(card_memory[1]) // memory) if card_memory else most)


def _cards_under(labels: Mapping[str, str], model: str, resource: str, units: int) -> float:
    replicas = _number(labels, f"{resource.removesuffix('.shared')}.replicas") or 1
    return units / replicas * int(mig_profile(resource)[0]) / _compute_slices(model)
