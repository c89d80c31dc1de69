"""Numbering the runs of a serving or a pre-pull. Hydra keeps one record for all of them, with one creation time."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fleet.providers.reports import JobReport

SEEN_STEP = 10  # seconds: a poll and an action that see the same restart must give it the same time


@dataclass(frozen=True)
class Run:
    number: int
    submitted_at: datetime | None

    @classmethod
    def of(cls, known: JobReport | None, created_at: datetime | None) -> "Run":
        return cls(known.ref["run"], known.submitted_at) if known else cls(0, created_at)

    @classmethod
    def after(cls, known: JobReport, not_after: datetime | None = None) -> "Run":
        """It counts from when it was first seen."""
        now = datetime.now(UTC)
        seen = now.replace(second=now.second - now.second % SEEN_STEP, microsecond=0)
        earliest = [known.ended_at, known.submitted_at and known.submitted_at + timedelta(microseconds=1)]
        return cls(known.ref["run"] + 1, max([min(seen, not_after or seen), *filter(None, earliest)]))
