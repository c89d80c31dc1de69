"""Compressed host lists, such as `login,r1-[08-10,12]`."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

MAX_HOSTS = 100_000
MAX_NAME = 255
_HOST = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,12})")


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


def compress(names: Iterable[str]) -> str:
    """The reverse of `expand`, sorted. It joins only the numbers that end names, and only those of one width."""
    numbers: dict[tuple[str, int], list[int]] = defaultdict(list)
    lists = []
    for name in set(names):
        if found := _NUMBERED.fullmatch(name):
            numbers[found[1], len(found[2])].append(int(found[2]))
        else:
            lists.append(name)
    for (prefix, width), group in numbers.items():
        runs = itertools.groupby(enumerate(sorted(group)), lambda pair: pair[1] - pair[0])
        spans = ([f"{number:0{width}}" for _, number in run] for _, run in runs)
        text = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else span[0] for span in spans)
        lists.append(f"{prefix}[{text}]" if group[1:] else prefix + text)
    return ",".join(sorted(lists))


def _require_few(count: int, most: int, text: str) -> None:
    if count > most:
        raise TooManyHosts(f"the host list {text[:60]!r} names more than {most:,} hosts")


def _range(item: str) -> tuple[range, int]:
    match = _RANGE.fullmatch(item.strip())
    span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not match or not span:
        raise ValueError(f"{item[:30]!r} in a host list is not a number or a rising range")
    return span, len(match[1])
