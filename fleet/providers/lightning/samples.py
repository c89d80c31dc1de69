"""Lightning's metrics are time series, of which only the recent end counts."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from fleet.providers.lightning import wire

S = TypeVar("S", bound=wire.Sample)

RECENT = timedelta(minutes=5)


def recent_span() -> dict[str, str]:
    now = datetime.now(UTC)
    return {"start": wire.stamp(now - RECENT), "end": wire.stamp(now + timedelta(seconds=1))}


def recent(samples: Iterable[S] | None) -> list[tuple[datetime, S]]:
    """Oldest first. A sample from a clock that runs ahead is dated now."""
    now = datetime.now(UTC)
    dated = [(at, sample) for sample in samples or () if (at := wire.moment(sample.timestamp))]
    dated.sort(key=lambda pair: pair[0])
    return [(min(at, now), sample) for at, sample in dated if abs(now - at) <= RECENT]
