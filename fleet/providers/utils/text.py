"""Text from providers: made safe to store and show, with secrets redacted. Also times and durations as text."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

MASK = "[hidden]"
SHORT = 255  # characters of a name
SHORTEST_SECRET = 6  # hiding every "1" and "true" would ruin the text, and give them away

_YEARS = range(2001, 2200)  # an unset time comes as the year 1, 1970 or 9999

# Control characters, lone surrogates and the marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")
# Colours and cursor moves; titles and links; other two-character escapes.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]")
# The same as _UNSAFE, less the backspace, the tab and the line breaks.
_UNSAFE_IN_LOGS = re.compile("[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str, limit: int = SHORT) -> str:
    if len(text) <= limit and text.isprintable():  # nearly always, and far quicker
        return text.strip()
    cleaned = _UNSAFE.sub(" ", text[: limit + 1]).strip()
    return cleaned if len(text) <= limit else cleaned[: limit - 1] + "…"


def are_clean(texts: tuple[str, ...]) -> bool:
    """True only if `clean` would change none of them. For a few short ones, it is far quicker than cleaning each."""
    whole = "".join(texts)
    return len(whole) <= SHORT and whole.isprintable() and (" " not in whole or texts == tuple(map(str.strip, texts)))


def web_address(text: str) -> str:
    """Empty unless it is safe to link to."""
    return (
        text
        if len(text) <= 2000 and re.fullmatch(r"https?://[^\s/@\\]+(/[!-~]*)?", text) and text.isprintable()
        else ""
    )


def clean_details(details: Mapping[str, str]) -> dict[str, str]:
    if are_clean((*details, *details.values())):
        return dict(details)
    return {clean(label): clean(value, 1000) for label, value in details.items()}


def redact_secrets(text: str, secrets: Iterable[str], mask: str = MASK) -> str:
    """Line by line, since a log may put a prefix before each line of a key, and also as JSON quotes them."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    forms = {form for line in lines if len(line) >= SHORTEST_SECRET for form in (line, json.dumps(line)[1:-1])}
    for form in sorted(forms, key=lambda form: (-len(form), form)):
        text = text.replace(form, mask)
    return text


def screen_lines(text: str) -> list[str]:
    """Output as a terminal would have left it on the screen."""
    plain = _UNSAFE_IN_LOGS.sub("", _ESCAPES.sub("", text))
    return [_redrawn(line) for line in plain.removesuffix("\n").split("\n")] if plain else []


def _redrawn(line: str) -> str:
    """A progress bar draws itself again after a carriage return or backspaces: only its last picture counts."""
    last = next((picture for picture in reversed(line.split("\r")) if picture.strip("\b ")), "")
    if "\b" not in last:
        return last
    kept: list[str] = []
    for character in last.rstrip("\b"):
        if character != "\b":
            kept.append(character)
        elif kept:
            kept.pop()
    return "".join(kept)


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


def parse_time(given: str | datetime | None) -> datetime | None:
    """In UTC. None for text that is no time, a time without a zone, or a date that cannot be meant."""
    try:
        at = given if isinstance(given, datetime) else datetime.fromisoformat(given or "")
    except ValueError:
        return None
    return at.astimezone(UTC) if at.tzinfo and at.year in _YEARS else None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def gpu_hours(value: float, like: float | None = None) -> str:
    """GPU time, without its unit. Its precision is that of `like`, if given, so that neighbouring figures agree."""
    if (like or value) >= 1000:
        return "<1" if 0 < value <= 0.5 else f"{value:,.0f}"
    return "<0.1" if 0 < value < 0.05 else f"{value:,.1f}"
