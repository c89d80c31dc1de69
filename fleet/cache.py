"""Summaries of the whole fleet, computed once for each change and shared by all viewers of this process.

Every viewer gets the same object, so it must not be changed, and must show no names of jobs or people. Django's cache
would unpickle a copy for each of them, and would let simultaneous viewers each compute their own.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from cachetools import LRUCache, TTLCache, cached

from fleet.models import ChangeCounter

P = ParamSpec("P")
T = TypeVar("T")

MAX_RESULTS = 16  # of each function and version
KEPT_VERSIONS = 2  # the present one, and that of requests which began before the last change

_counters: ContextVar[dict[str, int] | None] = ContextVar("counters", default=None)


@contextmanager
def one_version(counters: dict[str, int] | None = None) -> Iterator[None]:
    """For a request that changes nothing: all its summaries go by one reading of the counters."""
    token = _counters.set(counters or _counters.get() or ChangeCounter.current())
    try:
        yield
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
