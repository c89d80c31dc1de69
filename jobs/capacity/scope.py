"""The period and the part of the fleet that a capacity report is about, and the names of its rows."""

from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from typing import Literal, get_args

from django.conf import settings
from django.utils import timezone

from fleet import catalog
from fleet.catalog import NO_GPU
from fleet.models import Provider
from jobs.usage.periods import EARLIEST, midnight
from jobs.usage.selections import Selection, seen_names

Grouping = Literal["model", "partition", "site"]
GROUPINGS: tuple[str, ...] = get_args(Grouping)
USUAL_PERIOD = timedelta(days=29)


@dataclass(frozen=True)
class Scope:
    """Both days are included. An empty name selects all. A period that cannot be raises `BadPeriod`."""

    first: date
    last: date
    model: str = ""
    partition: str = ""
    site: str = ""

    def __post_init__(self) -> None:
        Selection(self.first, self.last)

    @classmethod
    def of(cls, first: date | None, last: date | None, model: str = "", partition: str = "", site: str = "") -> "Scope":
        """By default the 30 days up to today."""
        last = last or max(timezone.localdate(), first or EARLIEST)
        return cls(first or max(last, EARLIEST + USUAL_PERIOD) - USUAL_PERIOD, last, model, partition, site)

    @property
    def days(self) -> range:
        """As ordinals, up to today: time that has not passed counts for nothing."""
        return range(self.first.toordinal(), min(self.last, timezone.localdate()).toordinal() + 1)

    @property
    def edges(self) -> tuple[int, int]:
        """Its start and its end in the ledger's milliseconds. The end can lie in the future."""
        zone = settings.TIME_ZONE
        return midnight(self.first.toordinal(), zone), midnight(self.last.toordinal() + 1, zone)


class Keys:
    """Says what a scope covers, and names rows as the usage report does. It reads the database, so make one only."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.catalog = scope, catalog.current()
        self.providers = {it.pk: it for it in Provider.objects.defer("facts") if scope.site in ("", it.site)}

    def covers(self, provider_id: int, partition: str, model: str) -> bool:
        """`model` is a provider's spelling. Ask about a node for each of its partitions, or for "" if it has none."""
        wanted = self.scope
        return (
            provider_id in self.providers
            and model != NO_GPU
            and wanted.partition.casefold() in ("", partition.casefold())
            and (not wanted.model or self.catalog.may_match(wanted.model, model))
        )

    def key(self, by: str, provider_id: int, partition: str, model: str) -> str:
        """It is empty for what has no partition or no known model."""
        if by == "site":
            return self.providers[provider_id].site
        if by == "model":
            return self.catalog.model(model).name
        return self._partitions.setdefault(partition.casefold(), partition)

    @cached_property
    def _partitions(self) -> dict[str, str]:
        return {name.casefold(): name for name in seen_names("partition")}
