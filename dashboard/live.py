"""Views that refresh themselves.

A page and its refresh share one partial. The browser sends back the version that it shows. If that version's stamp, a
hash of change counters, is still current, nothing is rendered. If its digest of the HTML is, nothing is sent.

One poll outdates every open page at once, so refreshes are rendered one at a time, from a short queue. A refresh that
finds the queue full is deferred until its browser asks again, and its page goes on showing the age of its data.
"""

import gzip
import hashlib
import re
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from typing import Any, NamedTuple

from cachetools import TTLCache, cached
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string

from dashboard.accounts.permissions import SignedInRequest
from fleet.cache import one_version, version_of
from fleet.polling.freshness import Freshness, freshness

Context = dict[str, Any]

_TIME_TEXT = re.compile(r"(<time[^>]*>)[^<]*")

# Both are in seconds since a page was last known to be current. The older a page, the longer the queue that it may
# join. The queue has fewer places than a web process has threads, so that a click always finds a free thread.
PLACES_OPEN_AFTER = (0, 4, 8, 14)
OVERDUE_AFTER = 20  # such a refresh does not wait behind a slow one, but takes a second slot
MAX_QUEUE_WAIT = 0.15  # seconds

_slot, _overdue_slot = threading.Lock(), threading.Lock()
_queue: set[int] = set()  # of threads, including the one that is rendering


class Version(NamedTuple):
    stamp: str = ""
    digest: str = ""
    checked_at: int = 0  # epoch; 0 for a view that is never deferred
    as_of: int = 0  # epoch of its data; 0 for none

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Version":
        found = re.fullmatch(r"([0-9a-f]{16})\.([0-9a-f]{16})\.([0-9]{1,10})\.([0-9]{1,10})", text)
        return cls(found[1], found[2], int(found[3]), int(found[4])) if found else cls()

    def status(self) -> dict[str, str]:
        as_of = datetime.fromtimestamp(self.as_of, UTC).isoformat() if self.as_of else ""
        return {"version": str(self), "as_of": as_of, "now": f"{time.time():.1f}"}


class _Partial(NamedTuple):
    context: Context
    html: str
    digest: str


@cached(TTLCache(maxsize=16, ttl=10), key=lambda key, draw: key, condition=threading.Condition())
def _shared_partial(key: Hashable, draw: Callable[[], _Partial]) -> _Partial:
    """Of simultaneous viewers, one draws it and the others wait."""
    return draw()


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
        if _slot.acquire(timeout=MAX_QUEUE_WAIT):
            held = _slot
        elif age >= OVERDUE_AFTER and _overdue_slot.acquire(blocking=False):
            held = _overdue_slot
        yield held is not None
    finally:
        _queue.discard(threading.get_ident())
        if held:
            held.release()


def defer_refreshes(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Middleware. Its reply only repeats what the browser sent, so it can come before the cost of authentication."""

    def handle(request: HttpRequest) -> HttpResponse:
        seen = Version.parse(request.META.get("HTTP_X_LIVE_VERSION", ""))
        if request.method == "GET" and seen.checked_at and must_defer(abs(time.time() - seen.checked_at)):
            return _refresh_response(request, "", seen)
        return get_response(request)

    return handle


@one_version()
def live_view(
    request: SignedInRequest,
    name: str,
    topics: Sequence[str],
    content: Callable[[list[Freshness]], Context],
    frame: Callable[[], Context] = dict,
    *,
    site: str | None = None,
    depends_on: object = None,
    shareable: bool = False,
    urgent: bool = False,
) -> HttpResponse:
    """Renders `{name}.html` with `frame`, around `{name}_live.html` with `content`.

    A `shareable` partial names no job or person, so everyone of one role gets the same. An `urgent` one is never
    deferred.
    """
    now = int(time.time())
    admin = request.user.is_admin
    sources = [item.shown_to(admin=admin) for item in freshness() if site in (None, item.provider.site)]
    statuses = [(item.provider.pk, item.why_stale, item.error, item.provider.token_expiring) for item in sources]
    state = repr((version_of(topics), statuses, depends_on))
    view = (request.user.role, request.get_full_path())
    # For what changes with time alone, such as the jobs about to end. It advances at another second for each user.
    minute = (now + 37 * request.user.pk) // 60
    as_of = min((int(item.as_of.timestamp()) for item in sources if item.as_of), default=0)
    seen = Version.parse(request.headers.get("X-Live-Version", "") if request.htmx else "")
    version = Version(_hash(repr((state, view, request.user.pk, minute))), seen.digest, 0 if urgent else now, as_of)
    if seen.stamp == version.stamp:
        return _refresh_response(request, "", version)

    def draw() -> _Partial:
        context = {"sources": sources, **_column_flags(sources), **content(sources)}
        html = render_to_string(f"{name}_live.html", context, request)
        return _Partial(context, html, html_digest(html))

    queues = seen.checked_at and not (shareable and (view, state) in _shared_partial.cache)
    with render_slot(abs(now - seen.checked_at)) if queues else nullcontext(True) as may_draw:
        if not may_draw:
            return _refresh_response(request, "", seen)
        partial = _shared_partial((view, state), draw) if shareable else draw()
    version = version._replace(digest=partial.digest)
    if request.htmx:
        return _refresh_response(request, "" if seen.digest == partial.digest else partial.html, version)
    live = {"html": partial.html, **version.status()}
    return render(request, f"{name}.html", {**partial.context, **frame(), "live": live})


def _column_flags(sources: list[Freshness]) -> Context:
    """What decides which columns a page needs."""
    return {
        "measured": any(item.measures for item in sources),
        "several": len({item.provider.site for item in sources}) > 1,
    }


def _refresh_response(request: HttpRequest, html: str, version: Version) -> HttpResponse:
    status = version.status()
    headers = {"X-Live-Version": status["version"], "X-Live-As-Of": status["as_of"], "X-Live-Now": status["now"]}
    body = html.encode()
    # Whole pages stay as they are: another site can have a browser ask for one, and learn from its compressed length.
    if body and "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=2), "gzip"
    return HttpResponse(body, status=200 if body else 204, headers=headers)


def html_digest(html: str) -> str:
    """Ignores the texts of times, which the browser keeps current by itself."""
    return _hash(_TIME_TEXT.sub(r"\1", html))


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
