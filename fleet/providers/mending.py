"""JSON as servers really write it. A strict decoder refuses a whole list for one flaw in one record's name."""

import codecs
import re
from collections.abc import Iterator

import msgspec

_STEP = 2**20
_START = re.compile(rb"\s*[{\[]")
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
_STRING_OR_NO_NUMBER = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|(NaN|-?Infinity)')
_CONTROLS = bytes(code for code in range(32) if code not in b"\t\n\r")
_AS_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))


def mended_json(body: bytearray) -> bytearray:
    """Invalid UTF-8 and lone surrogates become U+FFFD, and NaN and infinity null. What is not JSON stays as it is."""
    if not _START.match(body) or (_is_utf8(body) and _is_json(body)):
        return body
    mended = bytearray()
    for text in codecs.iterdecode(_pieces(body), "utf-8", "replace"):
        mended += text.encode().translate(_AS_SPACES)
    if not _is_json(mended):
        mended[:] = _ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], mended)
    if not _is_json(mended) and (b"NaN" in mended or b"Infinity" in mended):
        mended[:] = _STRING_OR_NO_NUMBER.sub(lambda found: b"null" if found[1] else found[0], mended)
    return mended if _is_json(mended) else body


def _is_utf8(body: bytearray) -> bool:
    if body.isascii():
        return True
    try:
        for _ in codecs.iterdecode(_pieces(body), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _is_json(body: bytearray) -> bool:
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _pieces(body: bytes | bytearray) -> Iterator[bytes]:
    return (bytes(body[at : at + _STEP]) for at in range(0, len(body), _STEP))
