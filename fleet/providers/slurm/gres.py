"""GRES and TRES strings. Only the resource named exactly `gpu` is GPUs: shards, MPS and `gpumem` are not."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

MAX_GPUS_PER_NODE = 1024
MAX_GPUS_PER_JOB = 1_000_000

_ENTRY = re.compile(r"(?:[^,(]|\([^)]*\))+")
_NOTE = re.compile(r"\(([^)]*)\)")
_COUNT = re.compile(r"([0-9]{1,18})([KMGT]?)")
_SPAN = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")


class Resource(NamedTuple):
    name: str
    model: str
    amount: int
    note: str  # the bracketed suffix: IDX:0-1, S:0 or 2/8,0/8

    def indices(self) -> list[int]:
        found: list[int] = []
        if self.note.startswith("IDX:"):
            for span in filter(None, map(_SPAN.fullmatch, self.note[4:].split(","))):
                last = int(span[2] or span[1])
                if last >= MAX_GPUS_PER_NODE:
                    raise ValueError(f"GPU index {last} is impossible")
                found.extend(range(int(span[1]), last + 1))
        return found


class Gpus(NamedTuple):
    total: int
    model: str


@lru_cache(maxsize=4096)
def resources(text: str | None) -> tuple[Resource, ...]:
    """Reads `gpu:a100:4(S:0-1)`, `gres:gpu:2`, `gres/gpu:a100=2` and a bare `gres/gpu` alike."""
    found = []
    for entry in _ENTRY.findall(text or ""):
        notes = _NOTE.findall(entry.replace("(null)", ""))
        bare = _NOTE.sub("", entry).strip().removeprefix("gres/").removeprefix("gres:")
        name, *rest = (part for part in re.split("[:=]", bare))
        amount = _COUNT.fullmatch(rest[-1]) if rest else None
        model = ":".join(part for part in (rest[:-1] if amount else rest) if part and part != "no_consume")
        size = int(amount[1]) * 1024 ** " KMGT".index(amount[2] or " ") if amount else 1
        found.append(Resource(name, model, size, notes[-1] if notes else ""))
    return tuple(found)


def gpu_entries(text: str | None) -> list[Resource]:
    return [resource for resource in resources(text) if resource.name == "gpu"]


def summed(entries: Iterable[Resource], times: int = 1) -> Gpus:
    held = [entry for entry in entries if entry.amount]
    total = sum(entry.amount for entry in held) * times
    if total > MAX_GPUS_PER_JOB:
        raise ValueError(f"{total:,} GPUs is impossible")
    return Gpus(total, ", ".join(sorted({entry.model for entry in held if entry.model})))


def tres_total(entries: list[Resource]) -> Gpus:
    """In a TRES list the untyped entry, where there is one, already includes the typed ones."""
    untyped = summed(entry for entry in entries if not entry.model)
    typed = summed(entry for entry in entries if entry.model)
    return Gpus(max(untyped.total, typed.total), typed.model)
