"""Hydra's times, durations and counts, where they can be believed."""

import re

from fleet.providers.hydra.wire import Resources

MAX_COUNT = 2**31 - 1

_CLOCK = re.compile(r"(?:(\d{1,4}) days?, )?(\d{1,6}):(\d\d):(\d\d(?:\.\d+)?)")
_UNITS = re.compile(r"(?:(\d{1,4})d)?(?:(\d{1,6})h)?(?:(\d{1,7})m)?(?:(\d{1,9}(?:\.\d+)?)s)?")


def seconds(text: str | None) -> float | None:
    """The format is not published. LLaMA-Factory writes `1 day, 2:03:04`, and Go `26h3m4s`."""
    match = _CLOCK.fullmatch(text or "") or _UNITS.fullmatch(text or "")
    if not match or not text:
        return None
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def count(number: int) -> int | None:
    return number if 0 <= number <= MAX_COUNT else None


def percent(number: float | None) -> float | None:
    return number if number is not None and 0 <= number <= 100 else None


def stated(details: dict[str, object]) -> dict[str, str]:
    return {label: str(value) for label, value in details.items() if value}


def resource_details(resources: Resources | None) -> dict[str, object]:
    """As plain numbers, since their units are not published."""
    asked = resources or Resources()
    return {
        "GPU type": asked.gpu_type,
        "GPU cores asked for": asked.gpu_cores,
        "Memory asked for on each GPU": asked.per_gpu_memory,
        "CPU asked for": asked.cpu,
        "Memory asked for": asked.memory,
    }
