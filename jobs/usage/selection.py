"""What a report is about."""

from dataclasses import dataclass
from datetime import date

from django.utils import timezone

from jobs.usage.days import EARLIEST, LATEST

FILTERS = ("provider", "owner", "project", "model")


class BadPeriod(ValueError):
    pass


@dataclass(frozen=True)
class Selection:
    """Both days are included. An empty name selects all."""

    first: date
    last: date
    provider: str = ""
    owner: str = ""
    project: str = ""
    model: str = ""

    def __post_init__(self) -> None:
        if not all(EARLIEST <= day <= LATEST for day in (self.first, self.last)):
            raise BadPeriod(f"A period lies between {EARLIEST} and {LATEST}.")
        if self.first > self.last:
            raise BadPeriod(f"The period ends before it begins: from {self.first} to {self.last}.")

    @classmethod
    def of(cls, first: date | None, last: date | None, **names: str) -> "Selection":
        """By default up to today, and from the first of the last day's month."""
        last = last or max(timezone.localdate(), first or EARLIEST)
        return cls(first or last.replace(day=1), last, **names)

    @property
    def names(self) -> dict[str, str]:
        return {name: value for name in ("owner", "project", "model") if (value := getattr(self, name))}
