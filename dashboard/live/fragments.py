"""The parts of live pages: each is drawn once for each version of its data, and kept in Django's cache.

Each process has its own, which answers a refresh without waiting for anything. Behind it is one that processes share.
"""

import gzip
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
from django.core.cache import caches
from django.core.cache.backends.base import BaseCache
from django.http import HttpRequest

from dashboard.live.state import latest_version, short_hash, state_for
from dashboard.runtime.lanes import Lane, is_drawing, require_lane
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness

logger = logging.getLogger(__name__)

Context = dict[str, Any]

LONGEST_DRAW = 3  # seconds for which others wait for a drawing, before they draw for themselves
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


class Drawing(msgspec.Struct, array_like=True):
    stamp: str  # of the providers, and of what else it depends on
    counters: dict[str, int]  # of its topics, and of its subject's when that was last found unchanged
    subject_version: str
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
    """One that has every change that was known when the request came.

    It need not have later ones, or while a long poll commits batch after batch, each reader would draw anew.
    """
    subject, wanted = fragment.subject, state_for(request).counters
    stamp = short_hash(wanted.get("providers"), statuses, fragment.depends_on)
    topics = [*fragment.topics, *(subject.topics if subject else ())]

    def has_all(drawing: Drawing, of: Sequence[str]) -> bool:
        return all(drawing.counters.get(topic, 0) >= wanted.get(topic, 0) for topic in of)

    def kept_in(cache: Callable[[str], Any]) -> Drawing | None:
        drawing = None if anew or not (found := cache(key)) else Drawing(*found)
        usable = drawing and drawing.stamp == stamp and drawing.until > time.time()
        return drawing if usable and has_all(drawing, fragment.topics) else None

    if (kept := kept_in(caches["default"].get)) and has_all(kept, topics):
        return kept
    if kept and subject and not is_drawing(request) and kept.subject_version == short_hash(subject.version()):
        counters = {topic: max(wanted.get(topic, 0), kept.counters[topic]) for topic in topics}
        return _keep(key, msgspec.structs.replace(kept, counters=counters), shared=False)

    require_lane(request, Lane.MANY_READERS if fragment.common and not subject else Lane.FEW_READERS)
    with _drawing_alone(key) if fragment.common else nullcontext():
        theirs = fragment.common and kept_in(lambda key: _ask_shared(lambda cache: cache.get(key)))
        if theirs and has_all(theirs, topics):
            return _keep(key, theirs, shared=False)
        # Counters and versions are read before the data, so a drawing is never older than they say.
        with latest_version(request) as latest:
            version = short_hash(subject.version()) if subject else ""
            until, html = time.time() + fragment.seconds, draw()
        digest = short_hash(_TIME_TEXT.sub(r"\1", html))  # the browser keeps the texts of times current by itself
        counters = {topic: latest.get(topic, 0) for topic in topics}
        return _keep(key, Drawing(stamp, counters, version, until, digest, pack(html)), shared=fragment.common)


def _keep(key: str, drawing: Drawing, *, shared: bool) -> Drawing:
    """In place of the last one, so that old versions take no room. What is personal never leaves this process."""
    entry = key, msgspec.structs.astuple(drawing), drawing.until - time.time() + 1
    caches["default"].set(*entry)
    if shared:
        _ask_shared(lambda cache: cache.set(*entry))
    return drawing


@contextmanager
def _drawing_alone(key: str) -> Iterator[None]:
    """Across threads and processes."""
    lock, give_up = f"{key}:drawing", time.monotonic() + LONGEST_DRAW
    while not _ask_shared(lambda cache: cache.add(lock, True, LONGEST_DRAW)) and time.monotonic() < give_up:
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
