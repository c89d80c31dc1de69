"""Most refreshes find that nothing has changed. Those are answered from memory, before any lane or middleware."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpResponse

from dashboard.live.middleware import unchanged_page
from dashboard.live.state import has_state
from dashboard.runtime.lanes import is_refresh
from dashboard.wall.views import unchanged_wall


def answer_unchanged(application: WSGIApplication) -> WSGIApplication:
    """It runs in the web server's threads, which must never reach for the database."""

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not (response := _unchanged(environ)):
            return application(environ, start_response)
        start_response("204 No Content", [*response.items(), ("Cache-Control", "no-store")])
        return []

    return serve


def _unchanged(environ: WSGIEnvironment) -> HttpResponse | None:
    if is_refresh(environ) and has_state(request := WSGIRequest(dict(environ))):
        return unchanged_page(request) or unchanged_wall(request)
    return None
