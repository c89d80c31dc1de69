"""Hiding a job's own secrets where its log or its error messages repeat them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

SHORTEST = 6  # masking "1" or "true" would only ruin the text
MASK = "[hidden]"
_SECRET_KEY = re.compile(r"^env$|^iam$|auth|secret|password|token|key", re.IGNORECASE)


def mask(text: str, documents: Iterable[msgspec.Raw]) -> str:
    """`documents` are the job's definitions and results."""
    try:
        values = {value for document in documents for value in _secrets(msgspec.json.decode(document), False)}
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return MASK
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, MASK)
    return text


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if secret or key != "logs":
                yield from _secrets(item, secret or bool(_SECRET_KEY.search(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, secret)
    elif secret:  # line by line, since a log may put a prefix before each line of a key
        yield from (line for line in map(str.strip, str(value).splitlines()) if len(line) >= SHORTEST)
