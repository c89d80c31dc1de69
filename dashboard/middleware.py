"""What applies to every request: input limits, headers, the demo's notice, the audit author and the error page."""

import re
import sys
from collections.abc import Callable

from django.conf import settings
from django.db import OperationalError
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest
from django.template.loader import render_to_string
from django.templatetags.static import static
from django.views import csrf, defaults

from fleet import audit

DATABASE_FAILED = (
    "gpudeck's database is not answering, or its disk is full. "
    "If you asked for an action, look for it in the audit log before you repeat it."
)

_BODY = re.compile(rb"<body\b[^>]*>")
_HAS_NOTICE = b'class="simulated"'

MAX_QUERY = 16_000
CONTENT_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"


def response_policy(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Refuses queries that a database cannot take, and sets the security and caching headers."""

    def handle(request: HttpRequest) -> HttpResponse:
        if "\0" in request.COOKIES.get(settings.SESSION_COOKIE_NAME, ""):  # PostgreSQL would refuse to look it up
            request.COOKIES[settings.SESSION_COOKIE_NAME] = ""
        response: HttpResponse
        if "%00" in request.META.get("QUERY_STRING", ""):  # PostgreSQL cannot even compare such text
            response = HttpResponseBadRequest("The address holds a NUL character.", content_type="text/plain")
        elif len(request.META.get("QUERY_STRING", "")) > MAX_QUERY:  # SQLite refuses to search for very long text
            response = HttpResponse(f"A query is at most {MAX_QUERY:,} characters.", "text/plain", status=414)
        else:
            response = get_response(request)
        if settings.DEMO:
            _add_demo_notice(response)
        if request.path_info.startswith("/wall/"):  # the address is a secret, on an error page too
            response["Referrer-Policy"] = "no-referrer"
        response.setdefault("Content-Security-Policy", CONTENT_POLICY)
        # A page and its fragment share an address, so a cached one could be shown in place of the other.
        response.setdefault("Cache-Control", "no-store")
        return response

    return handle


def demo_context(request: HttpRequest) -> dict[str, bool]:
    """A context processor, for the templates that show the demo's notice."""
    return {"simulated": settings.DEMO}


def _add_demo_notice(response: HttpResponse) -> None:
    """For the pages whose templates lack the notice: Django's admin, the API's docs and error pages."""
    if (
        response.streaming
        or not response.get("Content-Type", "").startswith("text/html")
        or _HAS_NOTICE in response.content
    ):
        return
    sheet = f'<link rel="stylesheet" href="{static("css/demo.css")}">'
    notice = f'{sheet}<p class="simulated" role="note">Demo: everything here is simulated.</p>'.encode()
    response.content = _BODY.sub(lambda tag: tag[0] + notice, response.content, count=1)
    if "Content-Length" in response:
        response["Content-Length"] = len(response.content)


def audit_author(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Makes whoever sent a request the author of its audit entries."""

    def handle(request: HttpRequest) -> HttpResponse:
        with audit.acting_as(lambda: _author_of(request)):
            return get_response(request)

    return handle


def _author_of(request: HttpRequest) -> audit.Author:
    if holder := getattr(request, "auth", None):  # of an API token
        return audit.Author(holder.name, "api", holder.user_id)
    in_admin = request.resolver_match and request.resolver_match.namespace == "admin"
    return audit.Author(request.user.get_username(), "admin" if in_admin else "web", request.user.pk)


def server_error(request: HttpRequest) -> HttpResponse:
    """The handler of uncaught errors. It answers 503 while the database cannot be reached or written to."""
    if not isinstance(sys.exception(), OperationalError):
        return defaults.server_error(request)
    # Rendered without the request, since looking up its user would need the database.
    return HttpResponse(render_to_string("503.html", {"why": DATABASE_FAILED}), status=503)


def form_expired(request: HttpRequest, reason: str = "") -> HttpResponse:
    """The answer to a wrong CSRF token. Its header tells a page's script this from a lack of rights."""
    response = csrf.csrf_failure(request, reason)
    response["X-Form-Expired"] = "1"
    return response
