"""What every live view goes by: the change counters, and how current each provider is."""

import hashlib
import threading
import time
from dataclasses import dataclass, field

from fleet.models import ChangeCounter
from fleet.polling.freshness import Freshness, freshness

REUSE_SECONDS = 0.2


def short_hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


@dataclass
class State:
    """Threads share it, so nothing in it may be changed."""

    read_at: float = field(default_factory=time.time)
    counters: dict[str, int] = field(default_factory=ChangeCounter.current)
    sources: list[Freshness] = field(default_factory=freshness)

    def __post_init__(self) -> None:
        self.statuses = {item.provider.pk: _status(item) for item in self.sources}
        polls = [item.as_of for item in self.sources]
        self.stamp = short_hash(sorted(self.counters.items()), self.statuses, polls)


def _status(source: Freshness) -> str:
    feeds = [(feed.stale, feed.offered, feed.error) for feed in source.feeds]
    return short_hash(source.why_stale, source.provider.token_expiring, feeds)


_latest: State | None = None
_reading = threading.Lock()


def read_state() -> State:
    global _latest
    _latest = state = State()
    return state


def recent_state(after: float) -> State:
    """One reading serves all the refreshes of a moment, but not one whose page has already been told of it."""
    with _reading:
        state = _latest
        if state and max(after, time.time() - REUSE_SECONDS) < state.read_at <= time.time():
            return state
        return read_state()
