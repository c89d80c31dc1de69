"""The parts of live pages: each is drawn once for each version of its data, and kept in Django's cache.

Each process has its own, which answers a refresh without waiting for anything. Behind it is one that processes share.
"""

import gzip
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
from django.core.cache import caches
from django.core.cache.backends.base import BaseCache
from django.http import HttpRequest

from dashboard.live.state import latest_version, short_hash, state_for
from dashboard.runtime.lanes import arrived_at, make_way
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness

logger = logging.getLogger(__name__)

Context = dict[str, Any]

LONGEST_DRAW = 3  # seconds for which others wait for a drawing, before they draw for themselves
SHORTEST_REUSE = 1  # seconds for which a drawing serves those who were already waiting, whatever has changed since
OVERDUE = 4  # seconds. Who has waited so long takes any drawing made meanwhile, or redrawing would use up all the time
BUSY = 0.3  # seconds. Once refreshes wait so long, what can wait is left for the next
WITHOUT_REDIS = 30  # seconds for which a process keeps to its own memory after Redis has failed

_TIME_TEXT = re.compile(r"(<time[^>]*>)[^<]*")
_redis_failed_at = float("-inf")


@dataclass(frozen=True)
class Subject:
    """The few rows that a fragment is about. A change to one of the topics outdates it only if `version` changes."""

    topics: Sequence[str]
    version: Callable[[], object]


@dataclass(frozen=True)
class Fragment:
    """A `common` one is drawn for someone with the reader's role and no name, and goes to everyone of that role."""

    topics: Sequence[str]  # any change to one of them outdates it
    content: Callable[[Actor, list[Freshness]], Context]
    common: bool = False
    variant: object = None  # what else it shows of its reader. It is shared only where that is equal
    subject: Subject | None = None
    depends_on: object = None  # what outdates it and has no topic
    seconds: int = 60  # for what changes with time alone
    can_wait: bool = False  # it is costly, and adds only detail to the rest of its page


class Drawing(msgspec.Struct, array_like=True):
    stamp: str  # of the providers, and of what else it depends on
    counters: dict[str, int]  # of its topics, and of its subject's
    subject_version: str
    read_at: float  # epoch of the counters
    until: float
    digest: str
    packed: bytes  # the HTML, compressed

    @property
    def html(self) -> str:
        return gzip.decompress(self.packed).decode()


class Serializer:
    """For Redis. With pickle, whoever can write there could run code here."""

    dumps = staticmethod(msgspec.msgpack.encode)
    loads = staticmethod(msgspec.msgpack.decode)


def pack(html: str) -> bytes:
    return gzip.compress(html.encode(), compresslevel=2, mtime=0)


def current_drawing(
    request: HttpRequest, key: str, fragment: Fragment, statuses: object, draw: Callable[[], str], *, anew: bool = False
) -> Drawing:
    """Counters and versions are read before the data, so a drawing is never older than they say."""
    state, subject = state_for(request), fragment.subject
    stamp = short_hash(state.counters.get("providers"), statuses, fragment.depends_on)
    counters = {
        topic: state.counters.get(topic, 0) for topic in (*fragment.topics, *(subject.topics if subject else ()))
    }

    def has_all(drawing: Drawing, topics: Iterable[str]) -> bool:
        return all(drawing.counters.get(topic, 0) >= counters[topic] for topic in topics)

    def usable(found: Any) -> Drawing | None:
        drawing = Drawing(*found) if found and not anew else None
        if not drawing or drawing.stamp != stamp or drawing.until <= time.time():
            return None
        if has_all(drawing, counters):
            return drawing
        if subject and has_all(drawing, fragment.topics) and drawing.subject_version == short_hash(subject.version()):
            return drawing
        # While a long poll commits batch after batch, each reader in the lane would otherwise draw anew.
        arrived, now = arrived_at(request), time.time()
        waited_for = arrived < drawing.read_at <= now and (
            now - drawing.read_at < SHORTEST_REUSE or now - arrived > OVERDUE
        )
        put_off = fragment.can_wait and now - arrived > BUSY
        return msgspec.structs.replace(drawing, until=0) if waited_for or put_off else None

    def of_another_process() -> Drawing | None:
        if kept := usable(theirs := _ask_shared(lambda cache: cache.get(key))):
            _keep(key, Drawing(*theirs), shared=False)
        return kept

    with latest_version(request):
        if kept := usable(caches["default"].get(key)):
            return kept
        if fragment.common and (kept := of_another_process()):
            return kept
        with _drawing_alone(request, key) if fragment.common else nullcontext():
            if fragment.common and (kept := of_another_process()):
                return kept
            version = short_hash(subject.version()) if subject else ""
            until, html = time.time() + fragment.seconds, draw()
            digest = short_hash(_TIME_TEXT.sub(r"\1", html))  # the browser keeps the texts of times current by itself
            drawing = Drawing(stamp, counters, version, state.read_at, until, digest, pack(html))
            return _keep(key, drawing, shared=fragment.common)


def _keep(key: str, drawing: Drawing, *, shared: bool) -> Drawing:
    """In place of the last one, so that old versions take no room. What is personal never leaves this process."""
    entry = key, msgspec.structs.astuple(drawing), drawing.until - time.time() + 1
    caches["default"].set(*entry)
    if shared:
        _ask_shared(lambda cache: cache.set(*entry))
    return drawing


@contextmanager
def _drawing_alone(request: HttpRequest, key: str) -> Iterator[None]:
    """Across threads and processes."""
    lock, give_up = f"{key}:drawing", time.monotonic() + LONGEST_DRAW
    while not _ask_shared(lambda cache: cache.add(lock, True, LONGEST_DRAW)) and time.monotonic() < give_up:
        make_way(request)
        time.sleep(0.01)
    try:
        yield
    finally:
        _ask_shared(lambda cache: cache.delete(lock))


def _ask_shared(ask: Callable[[BaseCache], Any]) -> Any:
    """Pages must go on while Redis is away: they are what says so."""
    global _redis_failed_at
    if time.monotonic() - _redis_failed_at > WITHOUT_REDIS:
        try:
            return ask(caches["shared"])
        except Exception as error:  # naming its errors would load the library in embedded mode too
            _redis_failed_at = time.monotonic()
            logger.warning("Redis failed, so this process keeps its own pages for now: %s", error)
    return ask(caches["default"])
