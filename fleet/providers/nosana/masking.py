"""Hiding a job's own secrets where its log or a message repeats them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

SHORTEST = 6  # masking "1" or "true" would only ruin the text
MASK = "[hidden]"
_SECRET_KEY = re.compile(r"^env$|^iam$|auth|secret|password|token|key", re.IGNORECASE)
_PLAIN_KEYS = ("logs", "urlmode", "status", "opID")  # the last three sit beside a result's private addresses
_QUOTED_DEFINITION = re.compile(r"""[{,]\s*\\?["']?(ops|env|authentication|IAM|secrets)\\?["']?\s*:""")


class Masker:
    def __init__(self, documents: Iterable[msgspec.Raw]) -> None:
        """`documents` are a job's definitions and results."""
        self._values: list[str] | None
        try:
            values = {value for document in documents for value in _secrets(msgspec.json.decode(document), False)}
        except (msgspec.MsgspecError, ValueError, RecursionError):
            self._values = None
        else:
            self._values = sorted(values, key=lambda value: (-len(value), value))

    def __call__(self, text: str) -> str:
        if self._values is None:  # its secrets are not known, so any of the text could be one
            return MASK
        for value in self._values:
            text = text.replace(value, MASK)
        return text


def without_definition(message: str) -> str:
    """For messages that come with no definition to take the secret values from."""
    return message.partition("{")[0] + MASK if _QUOTED_DEFINITION.search(message) else message


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _PLAIN_KEYS:
                yield from _secrets(item, secret or bool(_SECRET_KEY.search(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, secret)
    elif secret:  # line by line, since a log may put a prefix before each line of a key
        yield from (line for line in map(str.strip, str(value).splitlines()) if len(line) >= SHORTEST)
