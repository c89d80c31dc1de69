"""For the tables that lists and polls load by the thousand."""

from collections.abc import Collection
from typing import Any, Self

import msgspec
from django.db import models
from django.db.models.base import ModelState


class QuickJsonField(models.JSONField):
    """Read several times faster. Migrations see a plain JSONField."""

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        if isinstance(value, str):
            try:
                return msgspec.json.decode(value)
            except (msgspec.DecodeError, ValueError):  # half a surrogate pair, or the bare text of one key on SQLite
                pass
        return super().from_db_value(value, expression, connection)

    def deconstruct(self) -> Any:
        name, _, arguments, options = super().deconstruct()
        return name, "django.db.models.JSONField", arguments, options


class QuickModel(models.Model):
    """Its rows are loaded without `__init__`, which takes longer than their query. So they send no init signals."""

    class Meta:
        abstract = True

    @classmethod
    def from_db(cls, db: str | None, field_names: Collection[str], values: Collection[Any]) -> Self:  # type: ignore[override]
        row, state = cls.__new__(cls), ModelState()
        state.adding, state.db = False, db
        row.__dict__.update(zip(field_names, values, strict=True), _state=state)
        return row
