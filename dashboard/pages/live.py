"""Views that refresh themselves.

A page and its refresh share one partial. The browser sends back the version that it shows, `stamp.digest`. If the
stamp, a hash of change counters, still stands, nothing is rendered. If the HTML's digest does, nothing is sent.
"""

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string

from dashboard.accounts.access import SignedInRequest
from fleet.freshness import Freshness, freshness
from fleet.models import ChangeCounter

Context = dict[str, Any]

_TICKING = re.compile(r"(<time[^>]*>)[^<]*")  # the browser keeps these texts current by itself


def live_view(
    request: SignedInRequest,
    name: str,
    topics: Sequence[str],
    content: Callable[[list[Freshness]], Context],
    frame: Callable[[], Context] = dict,
    *,
    site: str | None = None,
    depends_on: object = None,
) -> HttpResponse:
    """Renders `{name}.html` with `frame`, around `{name}_live.html` with `content`."""
    sources = [item for item in freshness() if site in (None, item.provider.site)]
    counters = list(ChangeCounter.objects.filter(topic__in=[*topics, "providers"]).order_by("topic").values_list())
    standing = [(item.provider.pk, item.why_stale, item.error, item.provider.token_expiring) for item in sources]
    viewer = (request.user.pk, request.user.role, request.get_full_path())
    # The minute is there for what changes with time alone, such as the jobs that are about to end.
    stamp = _hash(repr((counters, standing, viewer, depends_on, int(time.time() // 60))))
    as_of = min((item.as_of for item in sources if item.as_of), default=None)
    status = {"as_of": as_of.isoformat() if as_of else "", "now": f"{time.time():.1f}"}
    seen = request.headers.get("X-Live-Version", "") if request.htmx else ""
    if seen.partition(".")[0] == stamp:
        return _refresh("", seen, status)
    context = {"sources": sources, **_shape(sources), **content(sources)}
    html = render_to_string(f"{name}_live.html", context, request)
    digest = _hash(_TICKING.sub(r"\1", html))
    version = f"{stamp}.{digest}"
    if request.htmx:
        return _refresh("" if seen.endswith(f".{digest}") else html, version, status)
    live = {"html": html, "version": version, **status}
    return render(request, f"{name}.html", {**context, **frame(), "live": live})


def _shape(sources: list[Freshness]) -> Context:
    """What decides which columns a page needs."""
    return {
        "measured": any(item.measures for item in sources),
        "several": len({item.provider.site for item in sources}) > 1,
    }


def _refresh(html: str, version: str, status: dict[str, str]) -> HttpResponse:
    headers = {"X-Live-Version": version, "X-Live-As-Of": status["as_of"], "X-Live-Now": status["now"]}
    return HttpResponse(html, status=200 if html else 204, headers=headers)


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
