"""Provider text made safe to store and show, and durations in words."""

import re
from collections.abc import Mapping

# Control characters, lone surrogates and the marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")


def clean(text: str, limit: int = 255) -> str:
    cleaned = _UNSAFE.sub(" ", text[: limit + 1]).strip()
    return cleaned if len(text) <= limit else cleaned[: limit - 1] + "…"


def duration(seconds: float) -> str:
    """The two largest units, as in `2 d 4 h`; never negative."""
    left = max(0, int(seconds))
    if left < 60:
        return f"{left} s"
    days, hours, minutes = left // 86400, left % 86400 // 3600, left % 3600 // 60
    parts = [(days, "d"), (hours, "h")] if days else [(hours, "h"), (minutes, "min")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count)


def exact_minutes(minutes: int) -> str:
    """Every unit, for limits that people must be able to check."""
    parts = [(minutes // 1440, "d"), (minutes % 1440 // 60, "h"), (minutes % 60, "min")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count) or "0 min"


def web_address(text: str) -> str:
    """Empty unless it is safe to link to."""
    return (
        text
        if len(text) <= 2000 and re.fullmatch(r"https?://[^\s/@\\]+(/[!-~]*)?", text) and text.isprintable()
        else ""
    )


def clean_details(details: Mapping[str, str]) -> dict[str, str]:
    return {clean(label): clean(value, 1000) for label, value in details.items()}
