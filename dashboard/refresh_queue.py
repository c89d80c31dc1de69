"""Decides which refresh of a live page is rendered now, and which are deferred.

One poll outdates every open page at once, so refreshes are rendered one at a time, from a short queue. A refresh that
finds the queue full is deferred until its browser asks again, and its page goes on showing the age of its data.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

# Both are in seconds since a page was last known to be current. The older a page, the longer the queue that it may
# join. The queue has fewer places than a web process has threads, so that a click always finds a free thread.
PLACES_OPEN_AFTER = (0, 4, 8, 14)
OVERDUE_AFTER = 20  # such a refresh does not wait behind a slow one, but takes a second slot
MAX_WAIT = 0.15  # seconds in the queue

_slot, _overdue_slot = threading.Lock(), threading.Lock()
_queue: set[int] = set()  # of threads, including the one that is rendering


def must_defer(age: float) -> bool:
    """Cheap enough to ask before any work is done for a refresh."""
    return len(_queue) >= bisect_right(PLACES_OPEN_AFTER, age) and (age < OVERDUE_AFTER or _overdue_slot.locked())


@contextmanager
def render_slot(age: float) -> Iterator[bool]:
    """Yields whether the refresh got a slot, and so may be rendered."""
    if must_defer(age):
        yield False
        return
    held = None
    _queue.add(threading.get_ident())
    try:
        if _slot.acquire(timeout=MAX_WAIT):
            held = _slot
        elif age >= OVERDUE_AFTER and _overdue_slot.acquire(blocking=False):
            held = _overdue_slot
        yield held is not None
    finally:
        _queue.discard(threading.get_ident())
        if held:
            held.release()
