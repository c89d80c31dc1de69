"""Single values as nvidia-smi prints them. Anything else, such as "N/A", is None."""

import re
from collections.abc import Iterable

from fleet.providers.reports import believable
from fleet.providers.utils.text import clean

_NUMBER = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(.*)")
_UNITS = {"util_pct": "%", "mem_mib": "MiB", "temp_c": "C", "power_w": "W", "count": ""}
_FLAGS = {"Yes": True, "Active": True, "No": False, "Not Active": False}
_NO_VALUE = ("", "N/A", "Not Supported", "Insufficient Permissions")

# NVML's words for a card that does not answer at all, and for a single query that failed.
CARD_ERRORS = ("GPU is lost", "GPU requires reset")
QUERY_ERRORS = ("Unknown Error", "ERR!")


def bare(text: str | None) -> str:
    """Some drivers put brackets around their markers."""
    return (text or "").strip().removeprefix("[").removesuffix("]")


def measure(kind: str, text: str | None) -> float | None:
    match = _NUMBER.fullmatch(bare(text))
    return believable(kind, float(match[1])) if match and match[2] == _UNITS[kind] else None


def count(text: str | None) -> int | None:
    number = measure("count", text)
    return int(number) if number is not None and number.is_integer() else None


def total(texts: Iterable[str | None]) -> int | None:
    """The sum of the counts that the card keeps."""
    known = [number for number in map(count, texts) if number is not None]
    return sum(known) if known else None


def flag(text: str | None) -> bool | None:
    return _FLAGS.get(bare(text))


def label(text: str | None) -> str | None:
    return None if bare(text).startswith(CARD_ERRORS + QUERY_ERRORS) or bare(text) in _NO_VALUE else clean(text or "")


def executable(command_line: str) -> str:
    """The program's name alone, since arguments can hold secrets."""
    words = command_line.split(maxsplit=1)
    name = re.split(r"[/\\]", words[0])[-1] if words and label(command_line) else ""
    return clean(name, 100)
