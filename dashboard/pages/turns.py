"""Whose refresh is rendered now.

One poll outdates every open page at once. So refreshes take turns, and one that comes out of turn is put off until its
browser asks again. Such a page goes on showing the age of the data that it has.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

# In seconds since a page was last known to be current:
CROWDED_WAIT = 8  # in a crowd, until then it leaves the turn to others
LONG_WAIT = 20  # from then on it may take a second turn, which is kept for these
CROWD = 20  # refreshes a second that find the turn taken

_turn, _second_turn = threading.Lock(), threading.Lock()
_turned_away: deque[float] = deque(maxlen=CROWD)


def must_wait(waited: float) -> bool:
    """Asked before any work is done for a refresh."""
    if waited >= LONG_WAIT:
        return _turn.locked() and _second_turn.locked()
    now = time.monotonic()
    if _turn.locked():
        _turned_away.append(now)
        return True
    return waited < CROWDED_WAIT and len(_turned_away) == CROWD and now - _turned_away[0] < 1


@contextmanager
def turn(waited: float) -> Iterator[bool]:
    """Gives whether it has one."""
    open_to_it = (_turn, _second_turn) if waited >= LONG_WAIT else (_turn,)
    held = next((lock for lock in open_to_it if lock.acquire(blocking=False)), None)
    try:
        yield held is not None
    finally:
        if held:
            held.release()
