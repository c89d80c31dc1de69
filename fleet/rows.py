"""Helpers for writing many rows, and only those that changed."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from django.db import models

T = TypeVar("T")
M = TypeVar("M", bound=models.Model)

CHUNK = 500


def fingerprint(report: Any) -> int:
    return int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(report), digest_size=8).digest(), signed=True)


def storable(value: Any) -> Any:
    """An adapter's own notes as a JSON column takes them: PostgreSQL has no NUL, NaN or infinity there."""
    if isinstance(value, str):
        return value.replace("\0", "")
    if isinstance(value, dict):
        return {storable(key): storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    return finite(value) if isinstance(value, float) else value


def as_json(value: Any) -> Any:
    """Equal to what a JSON column gives back, so that an unchanged value is seen to be so."""
    return msgspec.json.decode(msgspec.json.encode(value))


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))


def save_all(model: type[M], rows: Sequence[M]) -> None:
    """Inserts the new rows and rewrites the others. An upsert, because `bulk_update` is many times slower."""
    stored = [row for row in rows if row.pk is not None]
    fields = [field.name for field in model._meta.fields if not field.primary_key]
    model._default_manager.bulk_create([row for row in rows if row.pk is None], batch_size=CHUNK)
    model._default_manager.bulk_create(
        stored, batch_size=CHUNK, update_conflicts=True, update_fields=fields, unique_fields=["pk"]
    )


def delete_in_steps(rows: "models.QuerySet[M]") -> int:
    """In short transactions, so that pruning never holds up a poll."""
    total = 0
    while ids := list(rows.values_list("pk", flat=True)[:CHUNK]):
        rows.model._default_manager.filter(pk__in=ids).delete()
        total += len(ids)
    return total
