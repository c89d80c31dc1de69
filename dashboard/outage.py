"""What people see while the database cannot be reached or written to."""

import sys

from django.db import OperationalError
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.views import defaults

DATABASE_FAILED = (
    "gpudeck's database is not answering, or its disk is full. "
    "If you asked for an action, look for it under Actions before you repeat it."
)


def server_error(request: HttpRequest) -> HttpResponse:
    if not isinstance(sys.exception(), OperationalError):
        return defaults.server_error(request)
    # Rendered without the request, since looking up its user would need the database.
    return HttpResponse(render_to_string("503.html", {"why": DATABASE_FAILED}), status=503)
