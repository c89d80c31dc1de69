"""Decoding a long list while it arrives, so that a reply of hundreds of megabytes is never held whole."""

import re
from collections.abc import Callable

import msgspec

PIECE_BYTES = 2**19


class Skimmer:
    """Takes whole records off the front of a reply's list. What it leaves is the same reply with a shorter list.

    Where a record ends is guessed from how the first one begins. A guess counts only if what lies before it is a
    JSON list of its own, which it cannot be if the guess is inside a record or past the end of the list.
    """

    def __init__(self, key: str, take: Callable[[bytes], bool]) -> None:
        """`take` gets the records as a JSON list, and says whether it could read that."""
        self._list = re.compile(rb'"%s"\s*:\s*\[(?=\s*(\{\s*"\w+"))' % re.escape(key.encode()))
        self._take = take
        self._start = 0
        self._opening = b""
        self._enough = PIECE_BYTES

    def skim(self, body: bytearray) -> None:
        if len(body) >= self._enough:
            self._cut(body)
            self._enough = max(PIECE_BYTES, 2 * len(body))  # so that guesses which keep failing cost little

    def _cut(self, body: bytearray) -> None:
        if not (self._start or self._find_list(body)):
            return
        following = body.rfind(self._opening, self._start)
        comma = body.rfind(b",", self._start, max(0, following))
        if comma < 0 or body[comma + 1 : following].strip():
            return
        with memoryview(body) as view:
            piece = b"".join((b"[", view[self._start : comma], b"]"))
        if self._take(piece):
            del body[self._start : comma + 1]

    def _find_list(self, body: bytearray) -> bool:
        found = self._list.search(body, 0, PIECE_BYTES)
        if found is None:
            return False
        try:  # it has to be the reply's own list, not one within something else
            msgspec.json.decode(body[: found.end()] + b"]}", type=msgspec.Raw)
        except (ValueError, RecursionError):
            return False
        self._start, self._opening = found.end(), bytes(found[1])
        return True
