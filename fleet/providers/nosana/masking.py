"""Hiding a job's own secrets where its log or a message repeats them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from fleet.providers.utils.text import MASK, redact_secrets

_SECRET_KEY = re.compile(r"^env$|^iam$|auth|secret|password|token|key", re.IGNORECASE)
_PLAIN_KEYS = ("logs", "urlmode", "status", "opID")  # the last three sit beside a result's private addresses
_QUOTED_DEFINITION = re.compile(r"""[{,]\s*\\?["']?(ops|env|authentication|IAM|secrets)\\?["']?\s*:""")


class Masker:
    def __init__(self, documents: Iterable[msgspec.Raw]) -> None:
        """`documents` are a job's definitions and results."""
        self._values: set[str] | None
        try:
            self._values = {value for raw in documents for value in _secrets(msgspec.json.decode(raw), False)}
        except (msgspec.MsgspecError, ValueError, RecursionError):
            self._values = None

    def __call__(self, text: str) -> str:
        """Where its secrets are not known, any of the text could be one."""
        return MASK if self._values is None else redact_secrets(text, self._values)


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
    elif secret:
        yield str(value)
