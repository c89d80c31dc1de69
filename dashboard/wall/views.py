"""The wall itself. Its templates get no request, so it is the same whoever is signed in, and sets no cookie."""

import time
from functools import cache
from importlib.metadata import version as package_version

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.safestring import mark_safe
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_safe

from dashboard.wall.models import SEEN_EVERY, Display
from dashboard.wall.picture import picture_of, short_hash

RELOAD_SECONDS = 15


@cache
def release() -> str:
    """Changes with an upgrade: the version, or the page around the picture, which names its files by digest."""
    return short_hash(package_version("gpudeck"), render_to_string("wall/page.html"))


@login_not_required
@csrf_exempt  # so that a POST gets a plain 405
@require_safe
def wall(request: HttpRequest, secret: str) -> HttpResponse:
    """The page, or with X-Wall-Version its refresh: 204 if that version still stands."""
    display = Display.opened_by(secret.removesuffix("/"))
    if display is None:
        return HttpResponse(render_to_string("wall/page.html"), status=404, headers={"X-Wall-Gone": "1"})
    _note_visit(display)
    picture = picture_of(display)
    status = {
        "version": short_hash(picture.digest, display.name, display.theme, display.rotate_seconds, release()),
        "release": release(),
        "data": picture.as_of.isoformat() if picture.as_of else "",
        "now": f"{time.time():.1f}",
    }
    headers = {f"X-Wall-{name.capitalize()}": value for name, value in status.items()}
    seen = request.headers.get("X-Wall-Version")
    if seen == status["version"]:
        return HttpResponse(status=204, headers=headers)
    if seen is None and request.GET.get("release") == release():
        # A display fetches this before it reloads, and then finds it in its cache even if we have gone away.
        headers["Cache-Control"] = f"private, max-age={RELOAD_SECONDS}"
    context = {"display": display, "picture": mark_safe(picture.html), "status": status, "simulated": settings.DEMO}
    return HttpResponse(render_to_string(f"wall/{'page' if seen is None else 'frame'}.html", context), headers=headers)


def _note_visit(display: Display) -> None:
    now = timezone.now()
    if display.seen_at is None or now - display.seen_at > SEEN_EVERY:
        Display.objects.filter(pk=display.pk).update(seen_at=now)
