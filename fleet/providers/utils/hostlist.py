"""Compressed host lists, such as `login,r1-[08-10,12]`."""

import itertools
import math
import re

MAX_HOSTS = 100_000
MAX_NAME = 255
_HOST = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")


class TooManyHosts(ValueError):
    pass


def expand(text: str, most: int = MAX_HOSTS) -> list[str]:
    """Raises ValueError for a malformed list, and for one above `most` before expanding it."""
    if "[" not in text and "]" not in text:
        names = text.replace(",", " ").split(maxsplit=most)
        _require_few(len(names), most, text)
        return names
    if _HOST.sub("", text).strip(", \t\n"):
        raise ValueError(f"the host list {text[:60]!r} has unbalanced brackets")
    hosts: list[str] = []
    for pattern in _HOST.findall(text):
        pieces = _BRACKETS.split(pattern)
        if sum(map(len, pieces[::2])) + len(pieces) // 2 > MAX_NAME:
            raise ValueError(f"the host list {text[:60]!r} has a name of more than {MAX_NAME} characters")
        groups = [[_range(item) for item in group.split(",")] for group in pieces[1::2]]
        _require_few(len(hosts) + math.prod(sum(len(span) for span, _ in group) for group in groups), most, text)
        numbers = [[str(n).zfill(width) for span, width in group for n in span] for group in groups]
        for combination in itertools.product(*numbers):
            pieces[1::2] = combination
            hosts.append("".join(pieces))
    return hosts


def _require_few(count: int, most: int, text: str) -> None:
    if count > most:
        raise TooManyHosts(f"the host list {text[:60]!r} names more than {most:,} hosts")


def _range(item: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(item.strip())
    span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not match or not span:
        raise ValueError(f"{item[:30]!r} in a host list is not a number or a rising range")
    return span, len(match[1])
