"""What a usage report is about: its days, its filters and its groupings."""

from dataclasses import dataclass
from datetime import date
from typing import Any, Literal, get_args

from django.utils import timezone

from fleet.catalog import NO_GPU
from fleet.projects import Project
from jobs.usage.models import SeenName
from jobs.usage.periods import EARLIEST, LATEST
from jobs.usage.totals import NAMES

Grouping = Literal["owner", "project", "tree", "cost_centre", "provider", "model", "partition", "qos", "day", "month"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)
AS_BILLED = "name"  # groups by the providers' names for projects, whatever has been joined
FILTERS = ("provider", *NAMES, "person", "cost_centre")
IN_TIME = ("day", "month")


class BadPeriod(ValueError):
    pass


@dataclass(frozen=True)
class Selection:
    """What a report is about. Both days are included. An empty name selects all."""

    first: date
    last: date
    provider: str = ""
    owner: str = ""  # a user name at any provider, or a person
    project: str = ""  # with the names that are joined to it, and all below it
    model: str = ""
    partition: str = ""
    qos: str = ""
    person: str = ""  # see `People.find`
    cost_centre: str = ""
    alone: bool = False  # leaves out what is below the project
    project_keys: frozenset[str] | None = None  # the providers' names, casefolded, whatever the tree says of them

    def __post_init__(self) -> None:
        if not all(EARLIEST <= day <= LATEST for day in (self.first, self.last)):
            raise BadPeriod(f"A period lies between {EARLIEST} and {LATEST}.")
        if self.first > self.last:
            raise BadPeriod(f"The period ends before it begins: from {self.first} to {self.last}.")

    @classmethod
    def of(cls, first: date | None, last: date | None, **names: Any) -> "Selection":
        """By default up to today, and from the first of the last day's month."""
        last = last or max(timezone.localdate(), first or EARLIEST)
        return cls(first or last.replace(day=1), last, **names)

    @property
    def names(self) -> dict[str, str]:
        return {name: value for name in NAMES if (value := getattr(self, name))}


def keys_within(project: Project) -> set[str]:
    """The casefolded names of all that rolls up into it."""
    return {key for item in project.subtree() for key in item.keys}


def seen_names(kind: str) -> list[str]:
    return all_seen_names(kind)[kind]


def all_seen_names(*kinds: str) -> dict[str, list[str]]:
    """The owners, projects, models, partitions and QOS names in the ledger, as their providers spell them."""
    seen = sorted(set(SeenName.objects.filter(kind__in=kinds or NAMES).values_list("kind", "name")))
    return {kind: [name for its, name in seen if its == kind and name != NO_GPU] for kind in kinds or NAMES}
