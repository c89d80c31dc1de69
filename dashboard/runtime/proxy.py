"""Running behind a proxy, which may end TLS and put gpudeck under a path. GPUDECK_URL says both."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.conf import settings
from django.urls import get_script_prefix


def as_people_reach_it(application: WSGIApplication) -> WSGIApplication:
    """The prefix is optional, so that a proxy may strip it and a probe may ask the port for /healthz."""
    prefix, tls = settings.PATH_PREFIX, settings.PUBLIC_URL.startswith("https:")

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if prefix and f"{environ['PATH_INFO']}/".startswith(f"{prefix}/"):
            environ["PATH_INFO"] = environ["PATH_INFO"][len(prefix) :] or "/"
        # Only a proxy's word that it was plain HTTP leads to a redirect: one that says nothing would loop for ever.
        if tls and environ.get("HTTP_X_FORWARDED_PROTO") != "http":
            environ["wsgi.url_scheme"] = "https"
        return application(environ, start_response)

    return serve


def with_prefix(stored_path: str) -> str:
    """Paths are stored without it, so that they can follow GPUDECK_URL in a message, and outlast a move."""
    return stored_path and get_script_prefix() + stored_path.lstrip("/")
