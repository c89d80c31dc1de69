"""Which pages a person is led to. A new page gets an `Entry` here and, if it is in `MAIN`, an icon in static/icons.svg.

An entry only shows the way. Its view decides who may open the page.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.urls import get_script_prefix, reverse

from fleet.cache import shared
from fleet.models import Provider, Quota
from fleet.permissions import Role
from fleet.providers.registry import kinds
from fleet.providers.reports import JobKind
from jobs.models import Job
from jobs.usage.models import Budget, Price, Statement

EVERYONE = frozenset(Role)
ADMINS = frozenset({Role.ADMIN})
STAFF = ADMINS | {Role.OPERATOR}


class Entry(NamedTuple):
    route: str
    label: str
    roles: frozenset[Role] = EVERYONE
    needs: str = ""  # one of `site_features`
    also: tuple[str, ...] = ()  # routes that belong to it, besides those under its address


_GPU_REQUESTS = ("reservation_requests", "reservation_request", "ask_for_gpus", "review_gpu_request")
_RESERVATIONS = ("reservations", "reservation", "plan_reservation", "move_reservation", "cancel_reservation")
_PROJECT_SETTINGS = ("add_project", "edit_project", "join_projects", "separate_project", "remove_project")
MAIN = {
    "": (
        Entry("overview", "Overview"),
        Entry("find", "Find GPUs", needs="nodes"),
    ),
    "Work": (
        Entry("jobs", "Jobs", needs="jobs", also=("sweep", "sweep_rerun")),
        Entry("queue", "Queue", needs="queue"),
        Entry("servers", "Servers", needs="servers"),
        Entry("extension_requests", "Requests", EVERYONE - {Role.VIEWER}, "jobs", also=_GPU_REQUESTS),
        Entry("reclaim", "Reclaim", STAFF, "jobs"),
    ),
    "Fleet": (
        Entry("nodes", "Nodes", needs="nodes"),
        Entry("calendar", "Calendar", needs="nodes", also=_RESERVATIONS),
        Entry("reliability", "Reliability", needs="nodes"),
        Entry("capacity", "Capacity", needs="nodes"),
        Entry("alerts", "Alerts"),
        Entry("providers", "Providers", STAFF),
    ),
    "Accounting": (
        Entry("projects", "Projects", needs="usage", also=_PROJECT_SETTINGS),
        Entry("quotas", "Quotas", needs="quotas"),
        Entry("usage", "Usage", needs="usage"),
        Entry("owners", "People", needs="usage"),
        Entry("statements", "Statements", needs="usage"),
        Entry("prices", "Prices", EVERYONE - ADMINS, "prices"),  # admins have these two in the settings
        Entry("budgets", "Budgets", EVERYONE - ADMINS, "budgets"),
    ),
    "Site": (
        Entry("actions", "Audit log", STAFF),
        Entry("outbox", "Outbox", needs="demo"),
        Entry("settings", "Settings", ADMINS),
    ),
}
SETTINGS = (
    Entry("settings", "All settings", ADMINS),
    Entry("providers", "Providers", ADMINS),
    Entry("people", "People", ADMINS),
    Entry("displays", "Wall displays", ADMINS),
    Entry("announcement", "Announcement", ADMINS),
    Entry("gpu_models", "GPU models", ADMINS),
    Entry("cause_rules", "Causes", ADMINS),
    Entry("prices", "Prices", ADMINS),
    Entry("budgets", "Budgets", ADMINS),
    Entry("tariffs", "Energy", ADMINS),
    Entry("alert_rules", "Alert rules", ADMINS),
    Entry("destinations", "Destinations", ADMINS),
    Entry("policies", "Reclaim policies", ADMINS, also=("add_policy", "edit_policy")),
    Entry("admin:index", "Django admin", ADMINS),
)
PERSONAL = (
    Entry("account", "Your account and tokens"),
    Entry("notifications", "Your notifications"),
    Entry("digest", "Your weekly digest"),
    Entry("admin:index", "Django admin", STAFF - ADMINS),
)


class Link(NamedTuple):
    route: str
    label: str
    address: str
    current: str  # for aria-current: "page", "true" for the area that the page is in, or "false"


class Navigation(NamedTuple):
    main: dict[str, list[Link]]  # by the title of their group
    settings: list[Link]  # empty outside the settings area
    personal: list[Link]


@shared("quotas")
def site_features() -> frozenset[str]:
    """What this site has or can have: by what its providers declare, and by what is stored."""
    found: set[str] = set()
    for kind in set(Provider.objects.filter(archived_at=None).values_list("kind", flat=True)) & kinds().keys():
        adapter = kinds()[kind]
        found |= {"jobs", "nodes", "quotas"} & {*adapter.support.shows, *(feed.name for feed in adapter.feeds)}
        # Other kinds can list servers too, but few of their installations have any.
        if adapter.fronts_jobs or "start_server" in adapter.support.verbs:
            found.add("servers")
    stored = {
        "jobs": Job.objects.all(),
        "servers": Job.objects.filter(kind=JobKind.SERVER),
        "quotas": Quota.objects.all(),
        "prices": Price.objects.all(),
        "budgets": Budget.objects.all(),
        "usage": Statement.objects.all(),
    }
    found |= {feature for feature, rows in stored.items() if feature not in found and rows.exists()}
    implied = {"usage": "jobs" in found, "quotas": "budgets" in found, "demo": settings.DEMO}
    implied["queue"] = {"jobs", "nodes"} <= found
    return frozenset(found | {feature for feature, holds in implied.items() if holds})


def navigation_for(role: str, path: str, route: str) -> Navigation:
    return _navigation(role, site_features(), _route_of_entry(path, route), get_script_prefix())


@lru_cache(maxsize=8)
def _entries(prefix: str) -> list[tuple[str, Entry]]:
    """With their addresses, the longest first."""
    every = [*(entry for group in MAIN.values() for entry in group), *SETTINGS, *PERSONAL]
    return sorted(((reverse(entry.route), entry) for entry in every), key=lambda pair: -len(pair[0]))


def _route_of_entry(path: str, route: str) -> str:
    """Of the entry that a page belongs to. It is empty for one that has none, such as the search."""
    root = get_script_prefix()
    for _, entry in _entries(root):
        if route in (entry.route, *entry.also):
            return entry.route
    return next((entry.route for address, entry in _entries(root) if address != root and path.startswith(address)), "")


@lru_cache(maxsize=256)
def _navigation(role: str, features: frozenset[str], here: str, prefix: str) -> Navigation:
    def links(entries: Iterable[Entry], area: str = "") -> list[Link]:
        marks = {area: "true", here: "page"}
        return [
            Link(entry.route, entry.label, reverse(entry.route), marks.get(entry.route, "false"))
            for entry in entries
            if role in entry.roles and (not entry.needs or entry.needs in features or entry.route == here)
        ]

    in_settings = any(entry.route == here for entry in SETTINGS)
    in_main = any(entry.route == here and role in entry.roles for group in MAIN.values() for entry in group)
    area = "settings" if in_settings and not in_main else ""
    main = {title: shown for title, group in MAIN.items() if (shown := links(group, area))}
    return Navigation(main, links(SETTINGS) if in_settings else [], links(PERSONAL))
