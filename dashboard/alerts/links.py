"""Paths for messages. Django's `reverse` would load every page, and the API's libraries, into the worker."""

import os
from urllib.parse import urlencode

from django.conf import settings

_LISTENING_AT = "_GPUDECK_LISTENING_AT"  # no setting: only a parent process tells its children so

PATHS = {
    "overview": "/",
    "alerts": "/alerts/",
    "extension_requests": "/alerts/requests/",
    "job": "/jobs/{}/",
    "job_act": "/jobs/act/{}/",
    "node": "/nodes/{}/",
    "nodes": "/nodes/",
    "providers": "/providers/",
    "quotas": "/quotas/",
}


def link(name: str, *parts: object, **query: object) -> str:
    return PATHS[name].format(*parts) + (f"?{urlencode(query)}" if query else "")


def tell_children_of(address: str) -> None:
    os.environ[_LISTENING_AT] = address


def site_address() -> str:
    return settings.PUBLIC_URL or os.environ.get(_LISTENING_AT, "http://127.0.0.1:8000")
