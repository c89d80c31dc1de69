"""Summaries of the whole fleet, worked out once for each change and shared by all who look.

Every viewer gets the same object, so it must not be changed, and must show no names of jobs or people.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from fleet.models import ChangeCounter

P = ParamSpec("P")
T = TypeVar("T")

_counters: ContextVar[dict[str, int] | None] = ContextVar("counters", default=None)


@dataclass
class _Entry:
    turn: threading.Lock = field(default_factory=threading.Lock)
    version: Hashable = None
    until: float = 0
    value: Any = None


class Shelf:
    """The latest values of at most `size` keys, in this process. Of those who ask at once, one does the work."""

    def __init__(self, size: int, seconds: float) -> None:
        self._size, self._seconds = size, seconds
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def has(self, key: Hashable, version: Hashable) -> bool:
        entry = self._entries.get(key)
        return entry is not None and entry.version == version and entry.until > time.monotonic()

    def get(self, key: Hashable, version: Hashable, work: Callable[[], T]) -> T:
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        with entry.turn:
            if entry.version != version or entry.until <= time.monotonic():
                entry.value = work()
                entry.version, entry.until = version, time.monotonic() + self._seconds
            value: T = entry.value
            return value


@contextmanager
def one_version() -> Iterator[None]:
    """For a request that changes nothing: all its summaries go by one reading of the counters."""
    token = _counters.set(_counters.get() or ChangeCounter.current())
    try:
        yield
    finally:
        _counters.reset(token)


def version_of(topics: Sequence[str]) -> tuple[int | None, ...]:
    """A change to the providers counts as one to everything."""
    counters = _counters.get() or ChangeCounter.current()
    return tuple(counters.get(topic) for topic in ("providers", *topics))


def shared(*topics: str, seconds: float = 60) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keeps a result until one of the topics changes, and `seconds` at most. The arguments must be hashable."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        shelf = Shelf(16, seconds)

        @wraps(function)
        def kept(*arguments: P.args, **named: P.kwargs) -> T:
            # The version is read first, so what is kept under it is never older than it.
            return shelf.get((arguments, *named.items()), version_of(topics), lambda: function(*arguments, **named))

        return kept

    return decorate
