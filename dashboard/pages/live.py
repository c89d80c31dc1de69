"""Views that refresh themselves.

A page and its refresh share one partial. The browser sends back the version that it shows. If its stamp, a hash of
change counters, still stands, nothing is rendered. If its digest of the HTML does, nothing is sent.

One poll outdates every open page at once. So refreshes are rendered one at a time, and those that come meanwhile are
put off until their browser asks again. Such a page goes on showing the age of the data that it has.
"""

import gzip
import hashlib
import re
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from django.http import HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string

from dashboard.accounts.access import SignedInRequest
from fleet.freshness import Freshness, freshness
from fleet.summaries import Shelf, version_of

Context = dict[str, Any]

LONGEST_WAIT = 10  # seconds since a page was last known to be current, after which its refresh is not put off
_TICKING = re.compile(r"(<time[^>]*>)[^<]*")  # the browser keeps these texts current by itself
_rendering = threading.Lock()
_partials = Shelf(size=16, seconds=10)


class Version(NamedTuple):
    stamp: str = ""
    digest: str = ""
    checked_at: int = 0  # epoch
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
    sources = [item for item in freshness() if site in (None, item.provider.site)]
    standing = [(item.provider.pk, item.why_stale, item.error, item.provider.token_expiring) for item in sources]
    state = repr((version_of(topics), standing, depends_on))
    view = (request.user.role, request.get_full_path())
    # For what changes with time alone, such as the jobs about to end. It turns at another time for each person.
    minute = (now + 37 * request.user.pk) // 60
    as_of = min((int(item.as_of.timestamp()) for item in sources if item.as_of), default=0)
    seen = Version.parse(request.headers.get("X-Live-Version", "") if request.htmx else "")
    version = Version(_hash(repr((state, view, request.user.pk, minute))), seen.digest, now, as_of)
    if seen.stamp == version.stamp:
        return _refresh(request, "", version)

    def draw() -> _Partial:
        context = {"sources": sources, **_shape(sources), **content(sources)}
        html = render_to_string(f"{name}_live.html", context, request)
        return _Partial(context, html, _hash(_TICKING.sub(r"\1", html)))

    takes_turn = bool(seen.stamp) and not urgent and not (impersonal and _partials.has(view, state))
    has_turn = takes_turn and _rendering.acquire(blocking=False)
    if takes_turn and not has_turn and 0 <= now - seen.checked_at < LONGEST_WAIT:
        return _refresh(request, "", seen)
    try:
        partial = _partials.get(view, state, draw) if impersonal else draw()
    finally:
        if has_turn:
            _rendering.release()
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


def _refresh(request: SignedInRequest, html: str, version: Version) -> HttpResponse:
    status = version.status()
    headers = {"X-Live-Version": status["version"], "X-Live-As-Of": status["as_of"], "X-Live-Now": status["now"]}
    body = html.encode()
    # Whole pages stay as they are: another site can have a browser ask for one, and learn from its packed length.
    if body and "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=2), "gzip"
    return HttpResponse(body, status=200 if body else 204, headers=headers)


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
