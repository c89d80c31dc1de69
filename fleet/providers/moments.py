"""A provider's times, where they can be believed."""

from datetime import UTC, datetime

_YEARS = range(2001, 2200)  # an unset time comes as the year 1, 1970 or 9999


def moment(given: str | datetime | None) -> datetime | None:
    """In UTC. None for text that is no time, a time without a zone, or a date that cannot be meant."""
    try:
        at = given if isinstance(given, datetime) else datetime.fromisoformat(given or "")
    except ValueError:
        return None
    return at.astimezone(UTC) if at.tzinfo and at.year in _YEARS else None
