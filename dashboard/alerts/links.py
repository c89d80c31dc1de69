"""Paths for messages. Django's `reverse` would load every page, and the API's libraries, into the worker."""

from urllib.parse import urlencode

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
