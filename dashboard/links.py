"""Links for messages and stored rows, which a worker makes with no request at hand."""

import os
from urllib.parse import urlencode

from django.conf import settings
from django.urls import get_script_prefix, reverse

from dashboard.runtime.environment import LISTENING_AT


def link(name: str, *args: object, **query: object) -> str:
    """A page's path without the prefix of GPUDECK_URL, so that a stored one still works after that changes."""
    path = reverse(name, urlconf=settings.PAGES_URLCONF, args=args).removeprefix(get_script_prefix())
    return f"/{path}?{urlencode(query)}" if query else f"/{path}"


def with_prefix(stored_path: str) -> str:
    """The path that a page shows for a `link`."""
    return stored_path and get_script_prefix() + stored_path.lstrip("/")


def site_address() -> str:
    """What goes before a `link` in a message."""
    return settings.PUBLIC_URL or os.environ.get(LISTENING_AT, "http://127.0.0.1:8000")
