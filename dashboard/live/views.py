"""A live page and its refreshes, put together from fragments."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.template.loader import render_to_string
from django.utils.safestring import mark_safe

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest
from dashboard.live.fragments import Context, Drawing, Fragment, current_drawing, pack
from dashboard.live.state import Version, latest_version, short_hash, state_for
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness


def reader_of(request: SignedInRequest) -> Actor:
    """One for the whole request, so that their user names are looked up once."""
    reader: Actor = vars(request).setdefault("live_reader", request.user.as_actor())
    return reader


def site_stamp(request: HttpRequest, user: User) -> str:
    return short_hash(state_for(request).stamp, request.path, request.META.get("QUERY_STRING"), user.pk, user.role)


def live_view(
    request: SignedInRequest,
    name: str,
    main: Fragment,
    frame: Callable[[], Context] = dict,
    *,
    site: str | None = None,
    inserts: Mapping[str, Fragment] = {},
) -> HttpResponse:
    """Renders `{name}.html` with `frame`, around `{name}_live.html` with `main`.

    That says `{{ inserts.KEY }}` where one of the `inserts` goes, whose template is `KEY.html` in the same folder.
    """
    state, user = state_for(request), request.user
    sources = [item for item in state.sources if site in (None, item.provider.site)]
    statuses = [state.statuses[item.provider.pk] for item in sources]
    places = {key: mark_safe(f"<!--{key}-->") for key in inserts}  # users' text is escaped, so it cannot look like one
    seen = Version.seen(request) if request.htmx else Version()

    def drawing_of(template: str, fragment: Fragment) -> Drawing:
        audience = (user.role, user.is_staff, user.sees_everyone, None if fragment.common else user.pk)
        key = short_hash(template, request.get_full_path(), audience, fragment.variant)
        draw = partial(_draw, request, template, fragment, sources, places)
        # Whoever opens a page may just have changed something of their own.
        return current_drawing(request, key, fragment, statuses, draw, anew=not (seen.digest or fragment.common))

    with latest_version(request):
        outer, folder = drawing_of(f"{name}_live.html", main), name.rpartition("/")[0]
        inner = {places[key]: drawing_of(f"{folder}/{key}.html", fragment) for key, fragment in inserts.items()}
        drawings = [outer, *inner.values()]
        always_asked = any(fragment.depends_on is not None for fragment in (main, *inserts.values()))
        until = 0 if always_asked else int(min(drawing.until for drawing in drawings))
        digest = short_hash([drawing.digest for drawing in drawings])
        version = Version(digest, site_stamp(request, user), until, oldest_data(sources))
        if seen.digest == digest:
            return refresh_response(request, version)
        if request.htmx and not inner:
            return refresh_response(request, version, outer)
        html = outer.html
        for place, drawing in inner.items():
            html = html.replace(place, drawing.html)
        if request.htmx:
            return refresh_response(request, version, html)
        live = {"html": mark_safe(html), **version.status()}
        return render(request, f"{name}.html", {**_column_flags(sources), **frame(), "live": live})


def oldest_data(sources: list[Freshness]) -> int:
    return min((int(moment.timestamp()) for item in sources if (moment := item.as_of)), default=0)


def _draw(
    request: SignedInRequest, template: str, fragment: Fragment, sources: list[Freshness], places: Context
) -> str:
    with _nameless(request) if fragment.common else nullcontext():
        sources = [item.shown_to(admin=request.user.is_admin) for item in sources]
        content = fragment.content(request.user.as_actor() if fragment.common else reader_of(request), sources)
        context = {"sources": sources, "inserts": places, **_column_flags(sources), **content}
        if fragment.common:
            context["csrf_token"] = "NOTPROVIDED"  # Django's word for none. htmx sends the page's own
        return render_to_string(template, context, request)


@contextmanager
def _nameless(request: SignedInRequest) -> Iterator[None]:
    """What does not know its reader cannot show anything of theirs to the next."""
    user = request.user
    request.user = User(pk=0, role=user.role, is_staff=user.is_staff)
    try:
        yield
    finally:
        request.user = user


def _column_flags(sources: list[Freshness]) -> Context:
    """What decides which columns a page needs."""
    return {
        "measured": any(item.measures for item in sources),
        "several": len({item.provider.site for item in sources}) > 1,
    }


def refresh_response(request: HttpRequest, version: Version, news: Drawing | str | None = None) -> HttpResponse:
    status = version.status()
    headers = {"X-Live-Version": status["version"], "X-Live-As-Of": status["as_of"], "X-Live-Now": status["now"]}
    if news is None:
        return HttpResponse(status=204, headers=headers)
    # Whole pages stay as they are: another site can have a browser ask for one, and learn from its compressed length.
    if "gzip" in request.META.get("HTTP_ACCEPT_ENCODING", ""):
        headers["Content-Encoding"] = "gzip"
        return HttpResponse(pack(news) if isinstance(news, str) else news.packed, headers=headers)
    return HttpResponse(news if isinstance(news, str) else news.html, headers=headers)
