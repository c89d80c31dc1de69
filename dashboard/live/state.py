"""What every live view goes by: the change counters, how current each provider is, and what a browser shows."""

import hashlib
import re
import threading
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from django.http import HttpRequest

from dashboard.runtime.lanes import VERSION_HEADERS
from fleet.cache import one_version
from fleet.models import ChangeCounter
from fleet.polling.freshness import Freshness, freshness

REUSE_SECONDS = 0.2


def short_hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


class Version(NamedTuple):
    """Of what a browser shows. It sends this back with each refresh."""

    digest: str = ""  # of the HTML
    stamp: str = ""  # of the whole site. While that stays, and until `until`, no view need be asked
    until: int = 0  # epoch
    as_of: int = 0  # epoch of its data; 0 for none
    told_at: int = 0  # epoch, in microseconds

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def seen(cls, request: HttpRequest) -> "Version":
        text = "".join(request.META.get(header, "") for header in VERSION_HEADERS)
        found = re.fullmatch(r"([0-9a-f]{16})\.([0-9a-f]{16})\.([0-9]{1,10})\.([0-9]{1,10})\.([0-9]{1,16})", text)
        return cls(found[1], found[2], int(found[3]), int(found[4]), int(found[5])) if found else cls()

    def status(self) -> dict[str, str]:
        now = time.time()
        as_of = datetime.fromtimestamp(self.as_of, UTC).isoformat() if self.as_of else ""
        return {"version": str(self._replace(told_at=int(now * 1e6))), "as_of": as_of, "now": f"{now:.1f}"}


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

    def site_of(self, provider_id: int) -> str:
        """Empty for an archived one."""
        return next((item.provider.site for item in self.sources if item.provider.pk == provider_id), "")


def _status(source: Freshness) -> str:
    feeds = [(feed.stale, feed.offered, feed.error) for feed in source.feeds]
    return short_hash(source.why_stale, source.provider.token_expiring, feeds)


_latest: State | None = None
_reading = threading.Lock()


def _read_state() -> State:
    global _latest
    _latest = state = State()
    return state


def _usable_state(after: float) -> State | None:
    """One reading serves all the refreshes of a moment, but not one whose page has already been told of it."""
    state = _latest
    return state if state and max(after, time.time() - REUSE_SECONDS) < state.read_at <= time.time() else None


def _recent_state(after: float) -> State:
    with _reading:
        return _usable_state(after) or _read_state()


def has_state(request: HttpRequest) -> bool:
    """Whether `state_for` will answer this refresh from memory."""
    told_at = Version.seen(request).told_at
    if state := told_at and _usable_state(told_at / 1e6):
        vars(request)["live_state"] = state
    return bool(state)


def state_for(request: HttpRequest) -> State:
    if "live_state" not in vars(request):
        told_at = Version.seen(request).told_at
        vars(request)["live_state"] = _recent_state(told_at / 1e6) if told_at else _read_state()
    state: State = vars(request)["live_state"]
    return state


def latest_version(request: HttpRequest) -> AbstractContextManager[dict[str, int]]:
    """Within it, shared summaries go by the request's own reading of the counters."""
    return one_version(state_for(request).counters)
