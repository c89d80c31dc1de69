"""Views that refresh themselves.

A page and its refresh share one partial. The browser sends back the version that it shows. If its stamp, a hash of
change counters, still stands, nothing is rendered. If its digest of the HTML does, nothing is sent.
"""

import gzip
import hashlib
import re
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import Any, NamedTuple

from cachetools import TTLCache, cached
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string

from dashboard import refresh_queue
from dashboard.accounts.permissions import SignedInRequest
from fleet.cache import one_version, version_of
from fleet.polling.freshness import Freshness, freshness

Context = dict[str, Any]

_TICKING = re.compile(r"(<time[^>]*>)[^<]*")  # the browser keeps these texts current by itself


class Version(NamedTuple):
    stamp: str = ""
    digest: str = ""
    checked_at: int = 0  # epoch; 0 for a view that is never put off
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


def put_off_refreshes(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Middleware. Its answer only repeats what the browser said, so it comes before the cost of knowing who asks."""

    def handle(request: HttpRequest) -> HttpResponse:
        seen = Version.parse(request.META.get("HTTP_X_LIVE_VERSION", ""))
        if request.method == "GET" and seen.checked_at and refresh_queue.must_wait(abs(time.time() - seen.checked_at)):
            return _refresh(request, "", seen)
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
    impersonal: bool = False,
    urgent: bool = False,
) -> HttpResponse:
    """Renders `{name}.html` with `frame`, around `{name}_live.html` with `content`.

    `impersonal`: the partial names no job or person, and all of one role share it. `urgent`: it is never put off.
    """
    now = int(time.time())
    sees_everyone = request.user.sees_everyone
    sources = [item.shown_to(sees_everyone) for item in freshness() if site in (None, item.provider.site)]
    standing = [(item.provider.pk, item.why_stale, item.error, item.provider.token_expiring) for item in sources]
    state = repr((version_of(topics), standing, depends_on))
    view = (request.user.role, request.get_full_path())
    # For what changes with time alone, such as the jobs about to end. It turns at another time for each person.
    minute = (now + 37 * request.user.pk) // 60
    as_of = min((int(item.as_of.timestamp()) for item in sources if item.as_of), default=0)
    seen = Version.parse(request.headers.get("X-Live-Version", "") if request.htmx else "")
    version = Version(_hash(repr((state, view, request.user.pk, minute))), seen.digest, 0 if urgent else now, as_of)
    if seen.stamp == version.stamp:
        return _refresh(request, "", version)

    def draw() -> _Partial:
        context = {"sources": sources, **_shape(sources), **content(sources)}
        html = render_to_string(f"{name}_live.html", context, request)
        return _Partial(context, html, _hash(_TICKING.sub(r"\1", html)))

    takes_turn = seen.checked_at and not (impersonal and (view, state) in _shared_partial.cache)
    with refresh_queue.turn(abs(now - seen.checked_at)) if takes_turn else nullcontext(True) as may_draw:
        if not may_draw:
            return _refresh(request, "", seen)
        partial = _shared_partial((view, state), draw) if impersonal else draw()
    version = version._replace(digest=partial.digest)
    if request.htmx:
        return _refresh(request, "" if seen.digest == partial.digest else partial.html, version)
    live = {"html": partial.html, **version.status()}
    return render(request, f"{name}.html", {**partial.context, **frame(), "live": live})


def _shape(sources: list[Freshness]) -> Context:
    """What decides which columns a page needs."""
    return {
        "measured": any(item.measures for item in sources),
        "several": len({item.provider.site for item in sources}) > 1,
    }


def _refresh(request: HttpRequest, html: str, version: Version) -> HttpResponse:
    status = version.status()
    headers = {"X-Live-Version": status["version"], "X-Live-As-Of": status["as_of"], "X-Live-Now": status["now"]}
    body = html.encode()
    # Whole pages stay as they are: another site can have a browser ask for one, and learn from its packed length.
    if body and "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=2), "gzip"
    return HttpResponse(body, status=200 if body else 204, headers=headers)


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
