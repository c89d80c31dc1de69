"""A wall's picture: its panels arranged on screens, drawn once for all the displays that show the same things."""

import re
from collections.abc import Callable, Sequence

from django.http import HttpRequest
from django.template.loader import render_to_string

from dashboard.announcements import models as announcements
from dashboard.attention import listing
from dashboard.live import Context, Fragment, state_for
from dashboard.live.fragments import Drawing, current_drawing
from dashboard.live.state import short_hash
from dashboard.wall import panels
from dashboard.wall.models import Display, Panel
from dashboard.wall.panels import Scope
from fleet.polling.freshness import Freshness

MAX_PANELS_ON_A_SCREEN = 3
SHORT_LIST = 2
_GROUPS = ((Panel.FREE, Panel.GRID, Panel.USE), (Panel.JOBS,), (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS))
_COLUMNS = ((Panel.FREE,), (Panel.GRID, Panel.USE, Panel.JOBS), (Panel.SERVERS, Panel.QUOTAS), (Panel.ALERTS,))
_BESIDE_JOBS = ((Panel.FREE,), (Panel.GRID, Panel.USE, Panel.JOBS), (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS))
_CROWDED = ((Panel.FREE, Panel.QUOTAS), (Panel.GRID, Panel.JOBS), (Panel.USE, Panel.SERVERS, Panel.ALERTS))

Screen = list[list[Panel]]  # its columns

REDRAW_EVERY = 30  # seconds, for what changes with time alone, such as a start that becomes slow
TOPICS = ("quotas", announcements.TOPIC, *listing.TOPICS)
_PANELS: dict[str, Callable[[Scope], Context]] = {
    Panel.FREE: panels.free_panel,
    Panel.GRID: panels.grid_panel,
    Panel.USE: panels.use_panel,
    Panel.JOBS: panels.jobs_panel,
    Panel.SERVERS: panels.servers_panel,
    Panel.QUOTAS: panels.quotas_panel,
    Panel.ALERTS: panels.alerts_panel,
}


def screens(shown: Sequence[str], *, rotating: bool, short_lists: bool) -> list[Screen]:
    """Which panels share each screen. With `short_lists`, servers, quotas and alerts are too few to fill one."""
    if len(shown) <= MAX_PANELS_ON_A_SCREEN:
        return [_screen(shown)]
    if not rotating:
        return [_screen(shown, crowded=True)]
    fleet, jobs, lists = ([panel for panel in group if panel in shown] for group in _GROUPS)
    groups = [fleet, jobs + lists] if short_lists else [fleet, jobs, lists]
    return [_screen(group) for group in groups if group]


def _screen(shown: Sequence[str], *, crowded: bool = False) -> Screen:
    wide = Panel.JOBS in shown or Panel.GRID in shown
    plan = _CROWDED if crowded else _BESIDE_JOBS if wide else _COLUMNS
    columns = ([panel for panel in column if panel in shown] for column in plan)
    return [column for column in columns if column]


def picture_of(request: HttpRequest, display: Display) -> tuple[Drawing, list[Freshness]]:
    """With the providers that it shows."""
    state = state_for(request)
    sources = state.sources
    if not display.all_providers:
        provider_ids = set(display.providers.values_list("pk", flat=True))
        sources = [item for item in sources if item.provider.pk in provider_ids]
    scope = Scope(sources, display.all_providers, display.hides_names)
    chosen, rotating = [panel for panel in Panel.values if panel in display.panels], display.rotate_seconds > 0
    statuses = {item.provider.pk: state.statuses[item.provider.pk] for item in sources}
    key = short_hash("wall", list(statuses), scope.everything, scope.hide_names, chosen, rotating)
    fragment = Fragment(TOPICS, lambda *_: {}, common=True, seconds=REDRAW_EVERY)
    return current_drawing(request, key, fragment, statuses, lambda: _draw(scope, chosen, rotating)), sources


def _draw(scope: Scope, chosen: list[str], rotating: bool) -> str:
    contents = {name: _PANELS[name](scope) for name in chosen}
    # A panel with nothing to say leaves its room to the others.
    shown = [name for name in chosen if not contents[name].get("empty")] or chosen
    if not scope.whole.total:
        shown = [name for name in shown if name not in (Panel.FREE, Panel.GRID)] or shown
    lengths = [contents[name]["total"] for name in shown if name in (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS)]
    short_lists = max(lengths, default=0) <= SHORT_LIST
    arranged = [
        [[(name, f"wall/{name}.html", contents[name]) for name in column] for column in screen]
        for screen in screens(shown, rotating=rotating, short_lists=short_lists)
    ]
    stale_providers = [item for item in scope.sources if item.stale]
    context = {
        "screens": arranged,
        "crowded": not rotating and len(shown) > MAX_PANELS_ON_A_SCREEN,
        "any_provider": bool(scope.sources),
        "whole": scope.whole if scope.whole.total and {Panel.FREE, Panel.GRID}.intersection(chosen) else None,
        "jobs": contents.get(Panel.JOBS),
        "problems": contents.get(Panel.ALERTS),
        "coming": panels.coming(scope),
        "posted": announcements.posted().for_walls(),
        "stale_providers": [item.provider.name + " (paused)" * item.provider.paused for item in stale_providers],
        "stale_since": min((item.as_of for item in stale_providers if item.as_of), default=None),
    }
    return re.sub(r"\n\s*", "\n", render_to_string("wall/picture.html", context))
