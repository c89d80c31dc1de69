"""The time and the providers that a report covers."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import Case, F, QuerySet, When, Window
from django.db.models.functions import Coalesce, RowNumber

from fleet.models import Provider
from jobs.failures.kinds import Kind
from jobs.failures.models import Failure
from jobs.usage.periods import midnight, milliseconds, moment_of
from jobs.usage.selections import Selection


@dataclass(frozen=True)
class Scope:
    start: datetime
    end: datetime
    now: datetime
    providers: dict[int, Provider]
    partial: bool  # there are other providers

    @classmethod
    def of(cls, selection: Selection, now: datetime) -> "Scope":
        """A provider stands for its cluster, since the ledger counts each run and node under only one of those."""
        every = Provider.objects.defer("facts").in_bulk()
        clusters = {it.cluster for it in every.values() if selection.provider in ("", it.name)}
        chosen = {pk: it for pk, it in every.items() if it.cluster in clusters}
        days = selection.first.toordinal(), selection.last.toordinal() + 1
        start, end = (moment_of(midnight(day, settings.TIME_ZONE)) for day in days)
        return cls(start, end, now, chosen, len(chosen) < len(every))

    @property
    def only(self) -> dict[str, list[int]]:
        return {"provider__in": list(self.providers)} if self.partial else {}

    @property
    def edges(self) -> tuple[int, int]:
        """In the milliseconds of the usage ledger."""
        return milliseconds(self.start), milliseconds(self.end)

    def of_jobs(self) -> "Scope | None":
        """The part whose jobs are still kept. The ledger has older hours, but not why their jobs ended."""
        kept_since = self.now - timedelta(days=settings.RETENTION_DAYS)
        return replace(self, start=max(self.start, kept_since)) if kept_since < self.end else None

    def failures(self) -> QuerySet[Any]:
        """Those that ended from the start on, each with its `run` in the ledger, and one for each run."""
        rows = Failure.objects.filter(ended_at__gte=self.start, **self.only)
        rows = rows.annotate(run=Coalesce("attempt__counted_as", "attempt_id", output_field=Failure._meta.pk))
        if len({it.cluster for it in self.providers.values()}) == len(self.providers):
            return rows
        best_known = (Case(When(kind=Kind.UNKNOWN, then=1), default=0), F("pk"))
        ranked = rows.annotate(place=Window(RowNumber(), partition_by="run", order_by=best_known))
        return rows.filter(pk__in=ranked.filter(place=1).values("pk"))
