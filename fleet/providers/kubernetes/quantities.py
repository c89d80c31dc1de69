"""Kubernetes quantities, and which resources are GPUs."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import lru_cache
from math import ceil

Amounts = Mapping[str, Fraction]

MAX_COUNT = 2**31 - 1
MIB = 2**20

_QUANTITY = re.compile(
    r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[numkMGTPE]))?"
)
_SUFFIXES = {
    **{letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
}


@lru_cache(maxsize=4096)
def quantity(text: str | int) -> Fraction:
    match = _QUANTITY.fullmatch(str(text))
    if not match:
        raise ValueError("not a quantity")
    number, exponent, suffix = match.groups()
    return Fraction(number) * Fraction(10) ** int(exponent or 0) * _SUFFIXES[suffix or " "]


def amounts(texts: Mapping[str, str | int] | None) -> dict[str, Fraction]:
    return {name: quantity(text) for name, text in (texts or {}).items()}


def count(amount: Fraction | int) -> int:
    if amount > MAX_COUNT:
        raise ValueError("not a believable count")
    return ceil(amount)


def words(setting: str | None) -> list[str]:
    return list(dict.fromkeys((setting or "").replace(",", " ").split()))


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def mig_profile(resource: str) -> str:
    match = re.search(r"/mig-([0-9]g\.[0-9]{1,4}gb)", resource)
    return match[1] if match else ""


def unit_of(resource: str) -> str:
    if profile := mig_profile(resource):
        return f"{profile} MIG slice"
    return "GPU share" if resource.endswith(".shared") else "GPU"


class GpuResources:
    def __init__(self, setting: str) -> None:
        self._patterns = words(setting)

    def __contains__(self, resource: str) -> bool:
        return any(fnmatchcase(resource, pattern) for pattern in self._patterns)

    def among(self, resources: Amounts) -> dict[str, int]:
        return {name: count(amount) for name, amount in sorted(resources.items()) if amount and name in self}
