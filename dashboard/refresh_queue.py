"""Whose refresh is rendered now.

One poll outdates every open page at once. So refreshes are rendered one at a time, from a short line. One that finds no
place in it is put off until its browser asks again, and its page goes on showing the age of the data that it has.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

# In seconds since a page was last known to be current:
PLACES_OPEN_AFTER = (0, 4, 8, 14)  # fewer places than a web process has threads, so that clicks always find one
LONG_WAIT = 20  # from then on it does not wait behind a slow page, but takes a second turn
PATIENCE = 0.15  # seconds in the line

_turn, _second_turn = threading.Lock(), threading.Lock()
_line: set[int] = set()  # of threads, with the one that has the turn


def must_wait(waited: float) -> bool:
    """Asked before any work is done for a refresh."""
    return len(_line) >= bisect_right(PLACES_OPEN_AFTER, waited) and (waited < LONG_WAIT or _second_turn.locked())


@contextmanager
def turn(waited: float) -> Iterator[bool]:
    """Gives whether it has one."""
    if must_wait(waited):
        yield False
        return
    held = None
    _line.add(threading.get_ident())
    try:
        if _turn.acquire(timeout=PATIENCE):
            held = _turn
        elif waited >= LONG_WAIT and _second_turn.acquire(blocking=False):
            held = _second_turn
        yield held is not None
    finally:
        _line.discard(threading.get_ident())
        if held:
            held.release()
