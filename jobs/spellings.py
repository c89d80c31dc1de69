"""The spellings of GPU models that have been seen, and an admin's changes to what they mean."""

import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import msgspec
from django.db import transaction
from django.db.models import Count, TextField
from django.db.models.functions import Cast

from fleet import audit, catalog
from fleet.actions.targets import Forbidden, Invalid
from fleet.capacity import group_identical_nodes
from fleet.catalog import NO_GPU, GpuModel, share_text
from fleet.models import GpuSpelling, Machine, Node
from fleet.permissions import Actor, Role
from fleet.providers.utils.text import clean
from jobs.models import Job
from jobs.usage.selections import seen_names

MAX_MEMORY_GIB = 10_000
LEAST_SHARE = 0.001


@dataclass(frozen=True)
class Seen:
    spelling: str
    model: GpuModel
    mapping: GpuSpelling | None
    gpus: int  # in nodes now
    cards: int  # as exporters and nvidia-smi name them
    jobs: int  # of those that are stored


class _Card(msgspec.Struct):
    model: str | None = None


def seen() -> list[Seen]:
    """Unknown spellings first. Spellings that differ only in case are one, as they are to a mapping."""
    known, mappings = catalog.current(), {row.spelling: row for row in GpuSpelling.objects.all()}
    spelled: dict[str, str] = {}
    gpus, cards, jobs = Counter[str](), Counter[str](), Counter[str]()

    def note(counts: Counter[str], text: str | None, count: int) -> None:
        for spelling in filter(None, map(str.strip, (text or "").split(","))):
            spelled.setdefault(spelling.casefold(), spelling)
            counts[spelling.casefold()] += count

    for node, ids in group_identical_nodes(Node.objects.current()):
        for gpu in node.gpus:
            note(gpus, gpu["model"], len(ids))
    for text in Machine.objects.values_list(Cast("gpus", TextField()), flat=True):
        for card in msgspec.json.decode(text, type=list[_Card]):
            note(cards, card.model, 1)
    for text, count in Job.objects.values_list("gpu_model").annotate(Count("pk")).order_by():
        note(jobs, text, count)
    for text in (*seen_names("model"), *mappings):
        note(jobs, text, 0)
    spelled.pop(NO_GPU.casefold(), None)
    found = [
        Seen(spelling, known.model(spelling), mappings.get(key), gpus[key], cards[key], jobs[key])
        for key, spelling in spelled.items()
    ]
    return sorted(found, key=lambda it: (it.model.known, it.model.label.casefold(), it.spelling.casefold()))


def parse_share(text: str) -> float | None:
    if not text.strip():
        return None
    if not re.fullmatch(r"[0-9]{1,4}/[1-9][0-9]{0,3}|[0-9]?\.[0-9]{1,20}|[0-9]", text := text.replace(" ", "")):
        raise Invalid("Give the share as a fraction, such as 1/7, or as a number, such as 0.25.")
    return float(Fraction(text))


def save_mapping(actor: Actor, spelling: str, name: str, memory_gib: int | None, share: float | None) -> GpuSpelling:
    """Replaces the mapping that the spelling had."""
    require_admin(actor)
    key, name = spelling.strip().casefold(), name.strip()
    for what, text, most in (("spelling", key, 255), ("model", name, 80)):
        if not text or len(text) > most or not text.isprintable():
            raise Invalid(f"Give the {what} as 1 to {most} printable characters.")
        if "," in text:
            raise Invalid(f"The {what} cannot hold a comma, which separates models. Map them one at a time.")
        if text.casefold() == NO_GPU.casefold():
            raise Invalid(f"'{NO_GPU}' stands for jobs that asked for none, so it cannot be the {what}.")
    if memory_gib is not None and not 1 <= memory_gib <= MAX_MEMORY_GIB:
        raise Invalid(f"Give the memory as 1 to {MAX_MEMORY_GIB:,} GB.")
    if share is not None and not LEAST_SHARE <= share <= 1:
        raise Invalid(f"A share of a card is at least {LEAST_SHARE} and at most 1.")
    with transaction.atomic():
        others = list(GpuSpelling.objects.exclude(spelling=key).values_list("name", flat=True))
        if len(others) >= GpuSpelling.MOST:
            raise Invalid(f"There can be at most {GpuSpelling.MOST:,} mappings. Remove one first.")
        # One model has one name, so a name that is in use is taken as it was first typed.
        name = next((other for other in others if other.casefold() == name.casefold()), name)
        old = GpuSpelling.objects.select_for_update().filter(spelling=key).first()
        values = {"name": name, "memory_gib": memory_gib, "share": share}
        row, _ = GpuSpelling.objects.update_or_create(spelling=key, defaults=values)
        audit.record(
            "change" if old else "add", "gpu_model", row, _audit_values(old) if old else None, _audit_values(row)
        )
        catalog.changed()
    return row


@transaction.atomic
def remove_mapping(actor: Actor, spelling: str) -> None:
    require_admin(actor)
    key = spelling.strip().casefold()
    row = GpuSpelling.objects.select_for_update().filter(spelling=key).first() if key.isprintable() else None
    if row is None:
        raise Invalid(f"'{clean(spelling, 80)}' has no mapping.")
    audit.record("remove", "gpu_model", row, _audit_values(row))
    row.delete()
    catalog.changed()


def require_admin(actor: Actor) -> None:
    if actor.role is not Role.ADMIN:
        raise Forbidden("Only admins can do this.")


def _audit_values(row: GpuSpelling) -> audit.Values:
    return audit.values_of(row, ("name", "memory_gib")) | {"share of a card": row.share and share_text(row.share)}
