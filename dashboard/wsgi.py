import gc
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.conf import settings
from django.core.wsgi import get_wsgi_application

from dashboard.runtime.lanes import in_lanes


def _behind_proxy(application: WSGIApplication) -> WSGIApplication:
    """A proxy may end TLS and put gpudeck under a path, as GPUDECK_URL says.

    Requests need not have that prefix, so that a proxy may strip it and a probe may ask the port for /healthz.
    """
    prefix, tls = settings.PATH_PREFIX, settings.PUBLIC_URL.startswith("https:")

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if prefix and f"{environ['PATH_INFO']}/".startswith(f"{prefix}/"):
            environ["PATH_INFO"] = environ["PATH_INFO"][len(prefix) :] or "/"
        # Redirect only if the proxy says that it was plain HTTP. Behind one that says nothing, it would never end.
        if tls and environ.get("HTTP_X_FORWARDED_PROTO") != "http":
            environ["wsgi.url_scheme"] = "https"
        return application(environ, start_response)

    return serve


def _application() -> WSGIApplication:
    django = get_wsgi_application()
    from dashboard.unchanged import answer_unchanged  # it needs the models

    return _behind_proxy(answer_unchanged(in_lanes(django)))


os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
settings.DATABASES["default"]["CONN_MAX_AGE"] = 300  # the lanes' threads are few and busy; workers' are many and idle
application = _application()
import_module(settings.ROOT_URLCONF)
gc.freeze()  # or some request would pay for a search through all that has been imported
sys.setswitchinterval(0.001)  # beside a thread that renders, another waits this long after each of its queries
