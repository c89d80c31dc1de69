"""Summaries of the whole fleet, computed once for each change and shared by all viewers of this process.

Every viewer gets the same object, so it must not be changed, and must show no names of jobs or people. Django's cache
would unpickle a copy for each of them, and would let simultaneous viewers each compute their own.
"""

import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from cachetools import LRUCache, TTLCache, cached

from fleet.db import chunks
from fleet.models import ChangeCounter

P = ParamSpec("P")
T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

MAX_RESULTS = 16  # of each function and version
KEPT_VERSIONS = 2  # the present one, and that of requests which began before the last change
MAX_WATCHED, WATCHED_SECONDS = 5000, 40

_counters: ContextVar[dict[str, int] | None] = ContextVar("counters", default=None)


@contextmanager
def one_version(counters: dict[str, int] | None = None) -> Iterator[dict[str, int]]:
    """For a request that changes nothing: all its summaries go by one reading of the counters."""
    token = _counters.set(counters := counters or _counters.get() or ChangeCounter.current())
    try:
        yield counters
    finally:
        _counters.reset(token)


def version_of(topics: Sequence[str]) -> tuple[int | None, ...]:
    """A change to the providers counts as one to everything."""
    counters = _counters.get() or ChangeCounter.current()
    return tuple(counters.get(topic) for topic in ("providers", *topics))


def shared(*topics: str, seconds: float = 60) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Caches a result until one of the topics changes, and for `seconds` at most. The arguments must be hashable.

    Of simultaneous callers, one computes it and the others wait.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @cached(LRUCache(KEPT_VERSIONS), lock=threading.Lock())
        def cached_for(version: Hashable) -> Callable[P, T]:
            return cached(TTLCache(MAX_RESULTS, seconds, time.monotonic), condition=threading.Condition())(function)

        @wraps(function)
        def call(*arguments: P.args, **named: P.kwargs) -> T:
            # The version is read first, so a result is never older than the version that it is kept under.
            return cached_for(version_of(topics))(*arguments, **named)

        return call

    return decorate


def watched(*topics: str) -> Callable[[Callable[[Collection[K]], Iterable[tuple[K, T]]]], Callable[[K], T | None]]:
    """Makes a lookup of one key from a function of many. After a change, it reads all that were lately asked for.

    So a thousand pages that each watch something else cost a few queries for each change, and not a thousand.
    """

    def decorate(read: Callable[[Collection[K]], Iterable[tuple[K, T]]]) -> Callable[[K], T | None]:
        lately: TTLCache[K, None] = TTLCache(MAX_WATCHED, WATCHED_SECONDS)
        lock = threading.Lock()

        @shared(*topics)
        def found() -> dict[K, T | None]:
            return {}

        def look_up(key: K) -> T | None:
            with lock:
                lately[key] = None
                if key not in (known := found()):
                    for keys in chunks([other for other in lately if other not in known]):
                        known |= dict.fromkeys(keys) | dict(read(set(keys)))
                return known[key]

        return look_up

    return decorate
