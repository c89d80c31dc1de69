"""The value by which a column of a list is sorted."""

from dataclasses import dataclass
from typing import Any

from django.db.models import Case, CharField, F, Func, Q, When
from django.db.models.functions import Coalesce, Lower


@dataclass(frozen=True)
class Sort:
    """The value that a column shows, and null where it shows a dash.

    No index can hold a value that changes with time or lies in another table. So the `few` rows that have such a value
    are sorted apart, and merged with the others, which are read along an index. Merged values must be numbers or times.
    """

    value: Any  # an expression, or None if only the few have one
    few: Q | None = None
    value_of_few: Any = None

    @property
    def of_any_row(self) -> Any:
        return self.value if self.few is None else Case(When(self.few, then=self.value_of_few), default=self.value)


def alphabetical(*fields: str) -> Lower:
    """The first of these texts that is not empty, whatever its case."""
    # Not NullIf with a Value: SQLite takes an index only for the same expression, and a parameter is never the same.
    texts = [Func(F(name), template="NULLIF(%(expressions)s, '')", output_field=CharField()) for name in fields]
    return Lower(Coalesce(*texts) if len(texts) > 1 else texts[0])
